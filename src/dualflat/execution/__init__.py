"""How a traced program (a jaxpr) runs: interpreted on NumPy at first, and compiled once that pays.

XLA takes tens of milliseconds or more to compile a program that a small fit then runs for
microseconds. Start with `policy.py`, whose `lazy_jit` replaces `jax.jit` in the library.
`interpreter.py` and `rules` run a jaxpr on NumPy, and `costs.py` decides when to stop doing so.
`primitives.py`, `equations.py` and `marks.py` are the tools for reading a jaxpr, which the analyses
in `staging` use too.
"""

from dualflat.execution.lapack import avoid_deadlock

avoid_deadlock()
