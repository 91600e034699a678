"""The derivatives of a solve, from the equation that it solves."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from dualflat.metrics.base import Metric
from dualflat.numerics.linalg import or_one

M = TypeVar("M", bound=Metric)
DampedSolve = Callable[[M, Array, ArrayLike], Array]


def differentiated_implicitly(solve: DampedSolve[M]) -> DampedSolve[M]:
    """Decorate a solve by a spectrum, whose own derivatives are NaN wherever values tie."""
    wrapped = jax.custom_jvp(solve)

    @wrapped.defjvp
    def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
        (metric, v, damping), (d_metric, dv, d_damping) = primals, tangents
        units, d_units = jax.jvp(lambda g: or_one(g.diagonal()), (metric,), (d_metric,))

        def inverse(u: Array) -> Array:
            return wrapped(metric, u, damping)

        def change(u: Array) -> Array:
            """dG u, for the symmetric part of dG: a spectrum sees no other."""
            product = jax.grad(lambda u, g: jnp.sum(u * g.mv(u)) / 2)
            return jax.jvp(lambda g: product(u, g), (metric,), (d_metric,))[1]

        def split(u: Array) -> tuple[Array, Array]:
            """The solution, and the part of u that it leaves unsolved."""
            x = inverse(u)
            return x, jnp.where(damping > 0, 0, u - metric.mv(x)) / units

        x, null = split(v)
        # `turned` and `lost` follow a null space as it turns, at a constant rank.
        turned = units * inverse(change(null)) - d_units * null
        _, lost = split(change(inverse(units * x)) - d_units * x)
        return x, inverse(dv - change(x) - jnp.asarray(d_damping, x.dtype) * x + turned) + lost

    return lambda metric, v, damping: wrapped(metric, v, 1.0 * damping)
