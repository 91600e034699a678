"""The two affine charts and the canonical divergence of a geometry that is dually flat."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
from jax import Array

from dualflat.geometry import development
from dualflat.geometry.evaluation import SourceFactory, evaluate
from dualflat.numerics.arrays import Numbers


class DuallyFlat(eqx.Module):
    """The affine coordinates θ and η and the canonical divergence, from `Geometry.dually_flat`.

    A geometry fixes its affine charts only up to an affine map. Here both are 0 at the base, where
    ∂θ/∂t is the identity and ∂η/∂t is the metric. So they are dual: η = ∇ψ(θ) for the potential
    ψ = `divergence(base, t)`. Its conjugate is φ = `divergence(t, base)`, and ψ + φ = ⟨θ, η⟩.

    Points are in the geometry's coordinates t, along a last axis. Every method broadcasts over
    leading axes, can be compiled and differentiated, and gives about eight digits in float64. It
    integrates along a path from the base, and tests the curvature at every step of the integration.
    Curvature away from that path is not seen.

    Examples:
        For exponential distributions with the rate eᵗ, the charts are θ = eᵗ − 1 and η = 1 − e⁻ᵗ.

        >>> g = dfl.Geometry.from_model(lambda t: dfl.Exponential(jnp.exp(t[0])))
        >>> flat = g.dually_flat([0.0])
        >>> print(flat.natural([np.log(4)]).round(6), flat.expectation([np.log(4)]).round(6))
        [3.] [0.75]
    """

    base: Array
    """The point at which both charts are 0."""
    _make_source: SourceFactory
    _origin: str = eqx.field(static=True)

    def __repr__(self) -> str:
        return f"{self._origin}.dually_flat({self.base})"

    def natural(self, t: Numbers, *, throw: bool = True) -> Array:
        """Return the coordinates θ, in which the geodesics of α = +1 are straight lines.

        For an exponential family they are an affine map of its natural parameters.

        Args:
            t: The points, of shape (..., d).
            throw: Whether a failure raises an error. If not, and under `jit`, it gives NaN.

        Returns:
            θ(t), of shape (..., d).

        Raises:
            DomainError: If the geometry is curved on the path from the base, or no path is found
                inside the domain. The message gives the place and the size of the curvature.
        """
        return self._evaluate(development.charts, {"t": t}, throw)[0]

    def expectation(self, t: Numbers, *, throw: bool = True) -> Array:
        """Return the coordinates η, in which the geodesics of α = −1 are straight lines.

        For an exponential family they are an affine map of its expectation parameters.

        Args:
            t: The points, of shape (..., d).
            throw: Whether a failure raises an error. If not, and under `jit`, it gives NaN.

        Returns:
            η(t), of shape (..., d).

        Raises:
            DomainError: For the same reasons as `natural`.
        """
        return self._evaluate(development.charts, {"t": t}, throw)[1]

    def divergence(self, a: Numbers, b: Numbers, *, throw: bool = True) -> Array:
        """Return the canonical divergence from a to b, the Bregman divergence B(θ(b), θ(a)).

        For an exponential family it is KL(a ‖ b). It does not depend on the base, and keeps its
        digits for close points.

        Args:
            a: The first points, of shape (..., d).
            b: The second points, which broadcast with `a`.
            throw: Whether a failure raises an error. If not, and under `jit`, it gives NaN.

        Returns:
            The divergences, of shape (...).

        Raises:
            DomainError: For the same reasons as `natural`, or if the paths between a, b and the
                base enclose a net curvature, as they do around the tip of a cone.
        """
        return self._evaluate(development.divergence, {"a": a, "b": b}, throw)

    def _evaluate(
        self, operation: Callable[..., Any], points: dict[str, Numbers], throw: bool
    ) -> Any:
        return evaluate(
            self._make_source,
            operation,
            points | {"base": self.base},
            failure=development.explain_failure,
            dtype=self.base.dtype,
            throw=throw,
        )
