"""A univariate distribution with more zeros than its base gives, or fewer."""

from dataclasses import replace
from typing import Any, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.distributions.base import Distribution
from dualflat.distributions.binary import Bernoulli
from dualflat.distributions.cumulative import (
    ends,
    is_composite,
    log_atom,
    log_chances,
    masses_between,
)
from dualflat.distributions.cuts import Cuts
from dualflat.distributions.modified import (
    Modified,
    Pointwise,
    as_condition,
    atoms_between,
    check_condition,
    read_base,
    scaled,
)
from dualflat.distributions.pieces import Pieces, pieces_of
from dualflat.distributions.validity import held_where
from dualflat.numerics.arrays import Numbers
from dualflat.numerics.domains import Domain
from dualflat.numerics.linalg import finite_part, leading
from dualflat.numerics.quadrature import Quadrature, concatenate
from dualflat.numerics.tails import log_complement, log_sum


class _WithZeros(Modified):
    gate: Bernoulli
    """The trial whose success is a structural zero."""

    def __init__(
        self, base: Distribution, probs: Numbers | None = None, *, logits: Numbers | None = None
    ):
        gate = Bernoulli(probs, logits=logits)
        self.base = read_base(base, gate.batch_shape)
        gate = gate.broadcast_to(self.batch_shape)
        self.gate = jax.tree.map(lambda a: a.astype(self.base.dtype), gate)

    @property
    def parameters(self) -> dict[str, Any]:
        return {"base": self.base.checked(), **self.gate.parameters}

    @property
    def support(self) -> Domain:
        own = self.base.closed_support
        low, high = ends(self.base)
        return replace(
            own,
            description=f"0 or {own.description}",
            contains=lambda x: own.contains(x) | (x == 0),
            bounds=(jnp.minimum(low, 0), jnp.maximum(high, 0)),
            is_periodic=False,
        )

    @property
    def mean(self) -> Array:
        return self._closed_moment(1) if self._has_closed_moments else super().mean

    @property
    def variance(self) -> Array:
        return self._closed_moment(2) if self._has_closed_moments else super().variance

    @property
    def _has_closed_moments(self) -> bool:
        return not self.base.support.is_periodic  # An angle's own moments are circular ones.

    def _closed_moment(self, order: int) -> Array:
        # Zeros add nothing to E[x] or to E[x²], so both are the base's times one factor.
        log_factor = self.gate._log_chances()[1] - self._log_kept()
        factor, mean = jnp.exp(log_factor), self.base.mean
        if order == 1:
            return factor * mean
        return factor * (self.base.variance - jnp.expm1(log_factor) * finite_part(mean) ** 2)

    def _at(self, x: Array, of_base: Pointwise) -> Array:
        structural, other = self.gate._log_chances()
        is_zero = jnp.broadcast_to(x == 0, jnp.broadcast_shapes(x.shape, self.batch_shape))
        base = self.base
        if not base.support.is_discrete:  # A density can have a pole at 0.
            base, x = held_where(is_zero, base), held_where(is_zero, x + jnp.zeros_like(other))
        drawn = other + self._log_kept_zero()
        at_zero = log_sum(jnp.stack([structural, drawn]))
        if (probs := self.gate.parameters.get("probs")) is not None:
            # A chance of 0 has no logarithm, so it keeps its derivative only as a factor.
            is_edge = (probs == 0) & (drawn > np.log(jnp.finfo(self.dtype).tiny))
            at_zero += jnp.log1p(
                jnp.where(is_edge, probs, 0) / jnp.exp(jnp.where(is_edge, drawn, 0))
            )
        return jnp.where(is_zero, at_zero, other + of_base(base, x) - self._log_kept())

    def own_chances(self, cuts: Cuts) -> Array:
        structural, other = self.gate._log_chances()
        zeros = jnp.where(cuts.cell_of(0), structural, -jnp.inf)
        return log_sum(jnp.stack([zeros, other + self._kept_chances(cuts)]))

    def own_masses(self, cuts: Cuts) -> Quadrature:
        structural, other = self.gate._log_chances()
        kept = scaled(self._kept_masses(cuts), other - self._log_kept())
        return concatenate(kept, atoms_between(jnp.zeros(1, self.dtype), structural, cuts))

    def own_pieces(self) -> Pieces:
        log_factor = self.gate._log_chances()[1] - self._log_kept()
        return pieces_of(self.base).scaled(log_factor).with_zero()

    def rough(self) -> Distribution:
        return cast(Any, _KnownZeros)(self.base.rough(), **self.gate.parameters)

    # The rest describes the draws of the base that are kept. Here that is all of them.

    def _log_kept(self) -> Array:
        return jnp.zeros(self.batch_shape, self.dtype)

    def _log_kept_zero(self) -> Array:
        return log_atom(self.base, jnp.zeros(self.batch_shape, self.dtype))

    def _kept_chances(self, cuts: Cuts) -> Array:
        return log_chances(self.base, cuts)

    def _kept_masses(self, cuts: Cuts) -> Quadrature:
        return masses_between(self.base, cuts)


class ZeroInflated(_WithZeros):
    """0 with the chance `probs` = sigmoid(`logits`), and otherwise a draw from `base`.

    ```python
    dfl.ZeroInflated(dfl.NegativeBinomial(3.0, 2.0), logits=-1.0).log_prob(0)
    ```

    Args:
        base: A univariate distribution, which may itself be modified or a mixture.
        probs: The chance of a structural zero. It broadcasts against the batch.
        logits: The log-odds of that chance, in place of `probs`.

    Raises:
        DomainError: If `probs` lies outside [0, 1].
        TypeError: If `base` is not univariate, or not exactly one of `probs` and `logits` is given.
    """


class Hurdle(_WithZeros):
    """0 with the chance `probs` = sigmoid(`logits`), and otherwise a nonzero draw from `base`.

    ```python
    dfl.Hurdle(dfl.Poisson(3.0), 0.25).log_prob(0)  # log 0.25
    ```

    Args:
        base: A univariate distribution, which may itself be modified or a mixture.
        probs: The chance of a zero. It broadcasts against the batch.
        logits: The log-odds of that chance, in place of `probs`.

    Raises:
        DomainError: If `probs` lies outside [0, 1], or `base` is always 0.
        TypeError: If `base` is not univariate, or not exactly one of `probs` and `logits` is given.
    """

    def __check_init__(self) -> None:
        check_condition(self, Hurdle._log_nonzero, "nonzero")

    def _log_nonzero(self) -> Array:
        zero = jnp.zeros(self.batch_shape, self.dtype)
        if not is_composite(self.base):
            return log_complement(log_atom(self.base, zero))
        # An atom that is a sum of several holds few digits of its complement if it is nearly 1.
        return log_sum(log_chances(self.base, Cuts.around(zero, zero))[::2])

    def _log_kept(self) -> Array:
        return as_condition(self._log_nonzero())

    def _log_kept_zero(self) -> Array:
        return jnp.full(self.batch_shape, -jnp.inf, self.dtype)

    def _kept_chances(self, cuts: Cuts) -> Array:
        negative, positive = _on_each_side_of_zero(cuts)
        zero = jnp.zeros((), self.dtype)
        around = Cuts.join(negative, Cuts.around(zero, zero, cuts.shape), positive)
        cells, count = log_chances(self.base, around), len(cuts.places) + 1
        cells = log_sum(jnp.stack([cells[:count], cells[-count:]]))
        return cells - as_condition(log_sum(cells))

    def _kept_masses(self, cuts: Cuts) -> Quadrature:
        sides = jax.tree.map(lambda *a: jnp.stack(a), *_on_each_side_of_zero(cuts))
        return concatenate(jax.vmap(masses_between, (None, 0))(self.base, sides))


def _on_each_side_of_zero(cuts: Cuts) -> tuple[Cuts, Cuts]:
    """The cuts clamped to the negative numbers, and to the positive ones."""
    return cuts.at_most(0, is_after=False), cuts.at_least(0, is_after=True)


class _KnownZeros(_WithZeros):
    """An inflated distribution with the metric that it would have if its zeros were labelled."""

    def whiten(self, tangent: Self) -> Any:
        root = jnp.exp(self.gate._log_chances()[1] / 2)
        parts = (part * leading(root, part) for part in self.base.whiten(tangent.base))
        return *self.gate.whiten(tangent.gate), *parts

    def connection(self, v: Self, w: Self) -> Array:
        kept, change = jax.jvp(lambda gate: gate._chances()[1], (self.gate,), (v.gate,))
        own = self.base.connection(v.base, w.base)
        across = self.base.inner(v.base, w.base)
        return self.gate.connection(v.gate, w.gate) + kept * own + 2 * change * across
