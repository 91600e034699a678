"""Tracing users' functions to jaxprs, and the analyses and rewrites of those jaxprs.

A jaxpr is JAX's record of a function: a list of equations, each of which applies one primitive,
such as `add` or `gather`. Users annotate nothing, so the library learns a model's structure from
its jaxpr. Start with `tracing.py`. Each other file answers one question about a traced function:

- `fingerprint`, `numbers`, `reuse`: can it share work with an earlier one?
- `indices`, `lookups`, `taint`: does it use an index out of range?
- `widening`: does it mean the same with its integer inputs as floats?
- `normalisation`: does it hold batch normalisation?
- `slots`, `predictors`: which parameters does a row read, and through which linear predictors?
- `modes`, `rowwise`, `singularities`: how can its derivatives be had, quickly and without NaN?
- `poles`: does it have a pole between two points?
"""
