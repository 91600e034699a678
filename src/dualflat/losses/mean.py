"""Bregman losses, which are the losses that the mean minimises (Savage, 1971).

Fitting with one is quasi-likelihood estimation, with a variance function proportional to 1/ψ″.
"""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from dualflat.distributions import Distribution, IntervalCensored
from dualflat.losses.base import ScoringRule
from dualflat.numerics.errors import DomainError
from dualflat.numerics.linalg import finite_part
from dualflat.potentials.base import FunctionPotential, Potential


def bregman(psi: Potential | Callable[[Array], Array]) -> ScoringRule:
    """Return the Bregman loss ψ(y) − ψ(μ) − ⟨∇ψ(μ), y − μ⟩ of a predicted mean μ.

    The prediction may be the mean itself, or any distribution that has one. Angles and
    interval-censored responses raise `TypeError`.

    Args:
        psi: A `Potential`, or any convex function, whose values are summed. Where a function is
            not finite at `y`, the constant ψ(y) is left out.

    Returns:
        A `ScoringRule`, for `fit(..., loss=)` or to call as `rule(prediction, y)`.

    Raises:
        TypeError: If `psi` is not callable.

    Examples:
        >>> squared_error = dfl.losses.bregman(jnp.square)
        >>> print(squared_error(jnp.array(2.0), 5.0))
        9.0
    """
    if not callable(psi):
        raise TypeError(f"`psi` must be a potential or a convex function, got {psi!r}.")
    return _Bregman(psi)


class _Bregman(ScoringRule):
    """A Bregman loss. Its divergence is that of ψ between the two means, and needs no integral."""

    def __init__(self, psi: Potential | Callable[[Array], Array]):
        self._psi = psi
        super().__init__(self._score)

    def has_divergence(self, p: object) -> bool:
        """Whether `p` is a mean itself, or one of dualflat's distributions, which have `whiten`."""
        return eqx.is_array(p) or hasattr(p, "whiten")

    def steers_fit(self, p: object) -> bool:
        """Whether a fit steps by the divergence's metric, and not by the loss's Hessian."""
        return self.has_divergence(p)

    def excess(self, p: Distribution | Array, q: Distribution | Array, is_close: bool) -> Array:
        """Return the expected loss of `q` beyond that of `p`, for responses drawn from `p`."""
        return self._score(q, _mean(p))

    def _failure(self, what: str) -> Exception:
        return DomainError(
            f"{what} is NaN. The mean must exist, and it and `y` must lie in the domain of `psi`."
        )

    def _score(self, p: Distribution | Array, y: Array) -> Array:
        """Return the loss, by a built-in potential's closed form or else by autodiff of ψ."""
        psi = self._psi
        mean, y = jnp.broadcast_arrays(_mean(p), y)
        if isinstance(psi, Potential):
            shape = mean.shape if mean.ndim >= psi.domain.ndim else (1,)
            mean, y = mean.reshape(shape), y.reshape(shape)
            if not isinstance(psi, FunctionPotential):
                return psi.divergence(y, mean)
        height, rise = jax.jvp(lambda x: jnp.sum(psi(x)), (mean,), (y - mean,))
        return finite_part(jnp.sum(psi(y))) - height - rise


def _mean(p: Distribution | Array) -> Array:
    """Return a prediction's mean: the array itself, or its `mean` attribute or method."""
    if isinstance(p, IntervalCensored):
        raise TypeError(
            "A Bregman loss compares a mean with a value, but an IntervalCensored observes only "
            "an interval. Fit it by its likelihood."
        )
    if isinstance(p, Distribution) and p.support.is_periodic:
        raise TypeError(
            f"The mean of a {type(p).__name__} is an angle, and a Bregman loss would depend on how "
            "angles are written. Use `crps`, `hyvarinen` or `density_power`."
        )
    mean = p if eqx.is_array_like(p) else p.mean
    return jnp.asarray(mean() if callable(mean) else mean, float)
