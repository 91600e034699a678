"""A metric that is known only through its products."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from dualflat.metrics.base import Metric
from dualflat.numerics.domains import poison
from dualflat.numerics.errors import ConvergenceError
from dualflat.numerics.krylov import conjugate_gradient
from dualflat.numerics.linalg import epsilon, norm
from dualflat.numerics.tracing import is_concrete

_MAX_PRODUCTS = 5000


class MatrixFreeMetric(Metric):
    """`diagonal` and `trace` take a product for each coordinate. `log_det` forms the matrix."""

    product: Callable[[Array], Array] = eqx.field(repr=False)
    size: int = eqx.field(static=True)
    dtype: jnp.dtype = eqx.field(static=True)

    @property
    def vector(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.size,), self.dtype)

    def mv(self, v: Array) -> Array:
        return self.product(v)

    @eqx.filter_jit
    def diagonal(self) -> Array:
        def entry(i: Array) -> Array:
            return self.product(jax.nn.one_hot(i, self.size, dtype=self.dtype))[i]

        return jax.lax.map(entry, jnp.arange(self.size))

    def solve(self, v: Array, *, damping: ArrayLike = 0.0) -> Array:
        """By conjugate gradients, to a relative residual of 1e-8 or better (2e-3 in float32)."""
        solution = self._solve(jnp.asarray(v, self.dtype), jnp.asarray(damping, self.dtype))
        if is_concrete(solution) and jnp.isnan(solution).any():
            raise ConvergenceError(
                "Conjugate gradients did not converge: the operator is singular, indefinite or too "
                "ill-conditioned for this precision. Raise `damping`, or cast to a wider dtype."
            )
        return solution

    @eqx.filter_jit
    def _solve(self, v: Array, damping: Array) -> Array:
        def damped(v: Array) -> Array:
            return self.product(v) + damping * v

        tolerance, most = epsilon(v) ** 0.6, min(_MAX_PRODUCTS, 20 + 10 * self.size)
        found = conjugate_gradient(damped, v, lambda r: r, tolerance=tolerance, max_steps=most)
        return poison(found.solution, norm(damped(found.solution) - v) <= 30 * tolerance * norm(v))
