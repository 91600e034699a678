"""The Bregman divergence of any convex function, without cancellation."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.numerics.derivatives import batched_value_and_gradient, with_value
from dualflat.numerics.domains import poison
from dualflat.numerics.linalg import epsilon
from dualflat.numerics.tolerances import acceptance_tolerance, rounding_tolerance, solve_tolerance

_NODES = (1 - np.cos(np.linspace(0, np.pi, 17))) / 2
"""The 17 nodes of the Clenshaw-Curtis rule on [0, 1]. Each costs one product with the Hessian."""


def _weights(stride: int) -> np.ndarray:
    """Return the weights of the interpolatory rule on [0, 1] that uses every `stride`-th node."""
    nodes, weights = _NODES[::stride], np.zeros(len(_NODES))
    basis = np.polynomial.legendre.legvander(2 * nodes - 1, len(nodes) - 1)
    weights[::stride] = np.linalg.inv(basis)[0]
    return weights


_RULES = np.stack([_weights(1) * (1 - _NODES), _weights(2) * (1 - _NODES), _weights(1)])
"""Weights for ∫ (1 − t) f(t) dt on all the nodes and on half of them, and for ∫ f(t) dt."""


def bregman(psi: Callable[[Array], Array], x: Array, y: Array, ndim: int) -> Array:
    """Return ψ(x) − ψ(y) − ⟨∇ψ(y), x − y⟩ for batches, or NaN where ψ is not convex between them.

    That formula cancels for close points. By Taylor's theorem it equals an integral that does not:
    ∫₀¹ (1 − t) dᵀ∇²ψ(y + t d) d dt, with d = x − y. `ndim` is the number of axes of one point.
    """
    x, y = jnp.broadcast_arrays(x, y)
    accurate = _accurate_value(psi, jax.lax.stop_gradient(x), jax.lax.stop_gradient(y), ndim)
    # The derivatives come from the definition, which is simpler to differentiate.
    values, slopes = jax.vmap(lambda end: jax.jvp(psi, (end,), (x - y,)))(jnp.stack([x, y]))
    direct = values[0] - values[1] - slopes[1]
    return poison(with_value(accurate, direct), ~jnp.isnan(accurate))


def _accurate_value(psi: Callable[[Array], Array], x: Array, y: Array, ndim: int) -> Array:
    """Return the integral where its quadrature has converged, and the definition elsewhere."""
    d = x - y
    axes = tuple(range(-ndim, 0))
    eps = epsilon(x)
    between = y + _NODES[1:-1].astype(x.dtype).reshape(-1, *[1] * x.ndim) * d
    (values, gradients), (_, hessian_products) = jax.vmap(
        lambda point: jax.jvp(batched_value_and_gradient(psi), (point,), (d,))
    )(jnp.concatenate([y[None], between, x[None]]))
    ends, curvatures = np.array([-1, 0]), jnp.sum(hessian_products * d, axes)
    values, terms = values[ends], gradients[ends] * d
    slopes, slope_size = terms.sum(axes), jnp.abs(terms).sum(axes).max(0)
    direct = values[0] - values[1] - slopes[1]
    rounding = eps * (jnp.abs(values).sum(0) + slope_size)

    fine, coarse, slope_change = jnp.tensordot(
        _RULES.astype(x.dtype), curvatures, 1, precision="highest"
    )
    has_converged = jnp.abs(fine - coarse) <= jnp.maximum(rounding, solve_tolerance(x) * fine)
    # A kink between two nodes shows only in the slopes at the ends, which must differ by ∫ ψ″.
    slope_noise = 1e3 * eps * slope_size
    mismatch = jnp.abs(slopes[0] - slopes[1] - slope_change)
    is_smooth = mismatch <= slope_noise + rounding_tolerance(x) * slope_change
    length = jnp.abs(d).max(axes)
    uses_integral = has_converged & (is_smooth | (length < rounding_tolerance(x)))

    noise = acceptance_tolerance(x) * jnp.abs(curvatures).max(0) + slope_noise * (1 + length)
    is_concave = (curvatures.min(0) < -noise) | (~uses_integral & (direct < -1e3 * rounding))
    is_defined = jnp.isfinite(values[1]) & ~jnp.isnan(values[0])
    return poison(jnp.where(uses_integral, fine, direct), is_defined & ~is_concave)
