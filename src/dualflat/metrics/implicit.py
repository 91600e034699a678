"""Derivatives of a metric's solve, by implicit differentiation of the equation G x = v.

Some forms solve through an eigendecomposition or an SVD. Autodiff through those gives NaN wherever
two eigenvalues are equal, although the solution is smooth there. So the decomposition is held
constant, and only the product G x is differentiated, by `jax.lax.custom_linear_solve`.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from dualflat.execution.policy import lazy_jit
from dualflat.metrics.base import Metric, Solve
from dualflat.numerics.control import is_concrete
from dualflat.numerics.derivatives import differentiated_as
from dualflat.numerics.linalg import or_one

M = TypeVar("M", bound=Metric)


def differentiated_implicitly(
    solver: Callable[[M, ArrayLike], Solve],
) -> Callable[[M, Array, ArrayLike], Array]:
    """Make a method `solve(metric, v, damping)` with implicit derivatives of every order.

    `solver(metric, damping)` returns the map from v to the solution. It is never differentiated.
    """

    def solve(metric: M, v: Array, damping: ArrayLike) -> Array:
        smooth = partial(_perturbed, solver, is_concrete(damping) and bool(np.greater(damping, 0)))
        plain = differentiated_as(smooth)(lambda metric, v, damping: solver(metric, damping)(v))
        return plain(metric, v, 1.0 * damping)

    return solve


@lazy_jit
def _perturbed(
    solver: Callable[[M, ArrayLike], Solve], is_definite: bool, metric: M, v: Array, damping: Array
) -> Array:
    """Solve with the pseudo-inverse of G + Δ, where autodiff sees only the perturbation Δ.

    Δ is 0 in value, and the rank is taken to stay constant. In units that give G a unit diagonal,
    the pseudo-inverse is (I + L) W C W (I + Lᵀ), to all orders in Δ. Here:

    - C inverts G + Δ on the range of G (`on_range`);
    - N projects onto the null space of G (`on_null`);
    - L = N Δ C is how far the range tilts into that null space (`tilt`, and `tilt_transposed`);
    - W = (I + LᵀL)⁻¹ (`shrink`).

    If the damped matrix `is_definite`, this is just C.
    """

    def units(metric: M) -> Array:
        return jnp.sqrt(or_one(metric.diagonal()))

    def product(metric: M, damping: Array, u: Array) -> Array:
        u /= units(metric)  # The gradient below symmetrises G, as a decomposition does.
        image = jax.grad(lambda u: jnp.sum(u * metric.mv(u)) / 2)(u)
        return (image + damping.astype(u.dtype) * u) / units(metric)

    def solved(linear: Solve, inverse: Solve) -> Solve:
        return lambda u: jax.lax.custom_linear_solve(
            linear, u, lambda _, u: inverse(u), symmetric=True
        )

    fixed = jax.lax.stop_gradient((metric, damping))
    perturbed, unperturbed = (jax.jit(partial(product, *at)) for at in ((metric, damping), fixed))
    solve, scale = solver(*fixed), units(fixed[0])
    inverse = jax.jit(lambda u: scale * solve(scale * u).astype(u.dtype))
    on_range = jax.jit(solved(perturbed, inverse))
    v /= units(metric)
    if is_definite:
        return on_range(v) / units(metric)

    def on_null(u: Array) -> Array:
        return jnp.where(damping > 0, 0, u - unperturbed(inverse(u)))

    def tilt(u: Array) -> Array:
        x = on_range(u)
        return on_null(perturbed(x) - unperturbed(x))

    def tilt_transposed(u: Array) -> Array:
        z = on_null(u)
        return on_range(perturbed(z) - unperturbed(z))

    shrink = jax.jit(solved(lambda u: u + tilt_transposed(tilt(u)), lambda u: u))
    x = shrink(on_range(shrink(v + tilt_transposed(v))))
    return (x + tilt(x)) / units(metric)
