"""The two affine charts and the canonical divergence of a geometry that is dually flat."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
from jax import Array

from dualflat.geometry import development
from dualflat.numerics.arrays import Numbers


class DuallyFlat(eqx.Module):
    """The coordinates θ and η and the canonical divergence, as `Geometry.dually_flat` finds them.

    ```python
    g = dfl.Geometry.from_model(lambda t: dfl.Exponential(jnp.exp(t[0])))
    flat = g.dually_flat([0.0])
    flat.natural([1.0]), flat.expectation([1.0]), flat.divergence([0.0], [1.0])
    ```

    Both charts are 0 at the base, where ∂θ/∂t is the identity and ∂η/∂t is the metric. So they are
    dual: η = ∇ψ(θ) for the potential ψ = `divergence(base, t)`, whose conjugate is
    `divergence(t, base)`.

    Points are in the geometry's own coordinates, along a last axis. Every method broadcasts over
    leading axes, and can be compiled and differentiated. It integrates along a path from the base,
    and raises `DomainError` if the geometry is curved on that path, or if no path is found inside
    the domain. Under `jit`, or with `throw=False`, the result is then NaN.
    """

    base: Array
    """The point at which both charts are 0."""
    _apply: Callable[..., Any]
    _origin: str = eqx.field(static=True)

    def __repr__(self) -> str:
        return f"{self._origin}.dually_flat({self.base})"

    def natural(self, t: Numbers, *, throw: bool = True) -> Array:
        """The coordinates θ of the points t, in which the geodesics of α = +1 are straight.

        For an exponential family they are an affine map of its natural parameters.
        """
        return self._evaluate(development.charts, {"t": t}, throw)[0]

    def expectation(self, t: Numbers, *, throw: bool = True) -> Array:
        """The coordinates η of the points t, in which the geodesics of α = −1 are straight.

        For an exponential family they are an affine map of its expectation parameters.
        """
        return self._evaluate(development.charts, {"t": t}, throw)[1]

    def divergence(self, a: Numbers, b: Numbers, *, throw: bool = True) -> Array:
        """The canonical divergence from a to b, which is the Bregman divergence B(θ(b), θ(a)).

        For an exponential family it is KL(a ‖ b). It does not depend on the base, and keeps its
        digits for close points.
        """
        return self._evaluate(development.divergence, {"a": a, "b": b}, throw)

    def _evaluate(
        self, operation: Callable[..., Any], points: dict[str, Numbers], throw: bool
    ) -> Any:
        vectors, dtype = points | {"base": self.base}, self.base.dtype
        return self._apply(
            operation, vectors, development.refusal, dtype, throw, points=len(vectors)
        )
