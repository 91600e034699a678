"""The numerical building blocks that every other layer uses.

- Inputs and outputs: `arrays`, `containers`, `frames`, `domains`, `errors`, `text`.
- Working with JAX: `control`, `derivatives`, `batches`, `sharding`, `flags`, `threads`.
- Special functions and integrals: `special`, `quadrature`, `tails`, `partial_sums`, `kinks`.
- Dense linear algebra and solvers: `linalg`, `matrices`, `krylov`, `newton`, `line_search`,
  `tolerances`.
- Sparse factorisations: `plans`, `elimination`, `separators`, `multifrontal`, `probing`, `lanczos`.
"""
