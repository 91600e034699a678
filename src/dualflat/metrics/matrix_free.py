"""A metric that is known only through its products, and solved by conjugate gradients."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from dualflat.execution.policy import lazy_jit
from dualflat.metrics.dense import DenseFallback
from dualflat.numerics.control import is_concrete, select
from dualflat.numerics.domains import poison
from dualflat.numerics.errors import ConvergenceError
from dualflat.numerics.krylov import Linear, conjugate_gradient, estimate_diagonal
from dualflat.numerics.linalg import epsilon, norm, or_one
from dualflat.numerics.tolerances import acceptance_tolerance, solve_tolerance

_MAX_PRODUCTS = 5000
"""One run of conjugate gradients takes at most this many products, which bounds a failure's time.
"""
_MAX_ROUNDS = 6
"""Iterative refinement makes at most this many such runs."""


class MatrixFreeMetric(DenseFallback):
    """A metric given by the function `product`, which maps v to G v for vectors of this `size`.

    `diagonal` and `trace` take one product for each coordinate, and `log_det` forms the matrix.
    """

    product: Callable[[Array], Array] = eqx.field(repr=False)
    size: int = eqx.field(static=True)
    dtype: jnp.dtype = eqx.field(static=True)

    @property
    def vector(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.size,), self.dtype)

    def mv(self, v: Array) -> Array:
        return self.product(v)

    @lazy_jit
    def diagonal(self) -> Array:
        def entry(i: Array) -> Array:
            return self.product(jax.nn.one_hot(i, self.size, dtype=self.dtype))[i]

        return jax.lax.map(entry, jnp.arange(self.size))

    def solve(self, v: Array, *, damping: ArrayLike = 0.0) -> Array:
        """Solve by conjugate gradients. The relative error is 5e-7 or better (2e-3 in float32).

        That holds both in the given units and in those of `norms()`, which are estimated. An
        error that is larger is no more than the rounding of `v` causes.
        """
        solution = self._solve(jnp.asarray(v, self.dtype), jnp.asarray(damping, self.dtype))
        if is_concrete(solution) and jnp.isnan(solution).any():
            raise ConvergenceError(
                "Conjugate gradients did not converge: the operator is singular, indefinite or too "
                "ill-conditioned for this precision. Raise `damping`, or cast to a wider dtype."
            )
        return solution

    @lazy_jit
    def _solve(self, v: Array, damping: Array) -> Array:
        def damped(v: Array) -> Array:
            return self.product(v) + damping * v

        # Derivatives solve the same system. Those of the iterations would not have converged.
        return jax.lax.custom_linear_solve(damped, v, _refined_solve, symmetric=True)


class _Refinement(NamedTuple):
    """The state of iterative refinement. `is_scaled` says whether it is now preconditioned."""

    solution: Array
    residual: Array
    is_scaled: Array
    is_done: Array
    rounds: Array


def _refined_solve(operator: Linear, v: Array) -> Array:
    """Solve `operator(x) = v` by conjugate gradients with iterative refinement, or return NaN.

    A small residual can hide a large error. So the residual is solved for in turn, until that
    correction is small too. If the first run fails, it restarts with a diagonal preconditioner.
    """
    eps, max_steps = epsilon(v), min(_MAX_PRODUCTS, 20 + 10 * v.size)
    # Both v and v / norms get a largest entry of 1, which keeps their squares in range.
    size = or_one(jnp.abs(v).max())
    norms = or_one(jnp.sqrt(estimate_diagonal(operator, v)))
    v /= size
    norms *= or_one(jnp.abs(v / norms).max())

    def relative_size(part: Array, whole: Array, units: Array) -> Array:
        """Return |part| / |whole|, in the given units or times `units`, whichever is larger.

        The plain length alone would miss an error in coordinates with small units.
        """
        pair = jnp.stack([part, whole])
        pair = jnp.stack([pair, pair * units], axis=1)
        left, total = norm(pair / or_one(jnp.abs(pair[1]).max(1, keepdims=True)))
        return jnp.max(left / or_one(total))

    def refine(now: _Refinement) -> _Refinement:
        """Solve for the residual, add that correction, and decide whether to stop or restart."""
        scale = jnp.where(now.is_scaled, norms, 1)
        rhs = now.residual / scale
        run = conjugate_gradient(
            lambda z: operator(z / scale) / scale,
            rhs,
            lambda r: r,
            # What lies below the rounding of v is noise.
            tolerance=jnp.maximum(solve_tolerance(v), eps * norm(v / scale) / norm(rhs)),
            max_steps=max_steps,
        )
        solution = now.solution + run.solution / scale
        residual = v - operator(solution)
        left = relative_size(residual, v, 1 / norms)
        change = relative_size(run.solution / scale, solution, norms)
        is_small = left <= 30 * solve_tolerance(v)
        is_done = (left <= 4 * eps) | (is_small & (change <= acceptance_tolerance(v)))
        # Scaling is the second choice, since it spreads the eigenvalues that damping has clustered.
        restarts = ~is_small & ~now.is_scaled
        solution, residual = select(restarts, (0 * v, v), (solution, residual))
        rounds = jnp.where(is_small | restarts, now.rounds + 1, _MAX_ROUNDS)
        return _Refinement(solution, residual, now.is_scaled | restarts, is_done, rounds)

    no = jnp.array(False)
    first = _Refinement(0 * v, v, no, no, jnp.int32(0))
    last = jax.lax.while_loop(lambda now: ~now.is_done & (now.rounds < _MAX_ROUNDS), refine, first)
    return poison(size * last.solution, last.is_done)
