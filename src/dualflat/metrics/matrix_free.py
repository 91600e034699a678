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
from dualflat.numerics.krylov import conjugate_gradient, estimate_diagonal
from dualflat.numerics.linalg import epsilon, norm, or_one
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
        """By conjugate gradients, to a relative residual of 1e-8 or better (2e-3 in float32).

        That holds both in the given units and in those of `norms()`, which are estimated.
        """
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
        # Both forms of the right-hand side get size 1, which keeps their squares in range.
        size = jax.lax.stop_gradient(or_one(jnp.abs(v).max()))
        norms = jax.lax.stop_gradient(or_one(jnp.sqrt(estimate_diagonal(damped, v))))
        v /= size
        norms *= jax.lax.stop_gradient(or_one(jnp.abs(v / norms).max()))

        def is_solved(x: Array) -> Array:
            # The plain residual alone is blind to coordinates in small units.
            pair = jnp.stack([damped(x) - v, v])
            left, whole = norm(jnp.stack([pair, pair / norms], axis=1))
            return (left <= 30 * tolerance * whole).all()

        def attempt(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            # Scaling comes second, as it spreads the eigenvalues that damping has gathered.
            scale = jnp.where(carry[0] == 0, 1, norms)
            found = conjugate_gradient(
                lambda z: damped(z / scale) / scale,
                v / scale,
                lambda r: r,
                tolerance=tolerance,
                max_steps=most,
            )
            return carry[0] + 1, found.solution / scale, is_solved(found.solution / scale)

        _, solution, is_done = jax.lax.while_loop(
            lambda carry: (carry[0] < 2) & ~carry[2], attempt, (jnp.int32(0), v, jnp.array(False))
        )
        return poison(size * solution, is_done)
