"""Zero-inflated (Lambert, 1992) and hurdle (Mullahy, 1986) distributions.

In both, a Bernoulli trial gives a *structural* zero, or else a draw from a base distribution. A
zero-inflated one keeps all the base's draws, and a hurdle keeps only those that are not 0.
`Cuts` are ordered points that divide the line into intervals, or *cells*.
"""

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
    log_cell_probs,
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
from dualflat.distributions.validity import stop_gradient_where
from dualflat.numerics.arrays import Numbers
from dualflat.numerics.domains import Domain
from dualflat.numerics.linalg import finite_part, leading
from dualflat.numerics.quadrature import Quadrature, concatenate
from dualflat.numerics.tails import log_complement, log_sum


class _WithZeros(Modified):
    """The base of both classes: a mixture of an atom at 0 and the base's draws that are kept."""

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
        support = self.base.closed_support
        low, high = ends(self.base)
        return replace(
            support,
            description=f"0 or {support.description}",
            contains=lambda x: support.contains(x) | (x == 0),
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
        return not self.base.support.is_periodic  # An angle's moments are circular ones.

    def _closed_moment(self, order: int) -> Array:
        """Return the mean for `order` 1, or the variance for 2, from those of the base."""
        # Zeros add nothing to E[x] or to E[x²], so both are the base's times one factor.
        log_factor = self.gate._log_probabilities()[1] - self._log_kept()
        factor, mean = jnp.exp(log_factor), self.base.mean
        if order == 1:
            return factor * mean
        return factor * (self.base.variance - jnp.expm1(log_factor) * finite_part(mean) ** 2)

    def _at(self, x: Array, of_base: Pointwise) -> Array:
        """Return log P(X = 0) at 0, and elsewhere `of_base(base, x)` plus the base's log-weight."""
        structural, other = self.gate._log_probabilities()
        is_zero = jnp.broadcast_to(x == 0, jnp.broadcast_shapes(x.shape, self.batch_shape))
        base = self.base
        if not base.support.is_discrete:  # A density can have a pole at 0.
            base, x = (
                stop_gradient_where(is_zero, base),
                stop_gradient_where(is_zero, x + jnp.zeros_like(other)),
            )
        drawn = other + self._log_kept_zero()
        at_zero = log_sum(jnp.stack([structural, drawn]))
        if (probs := self.gate.parameters.get("probs")) is not None:
            # A probability of 0 has no logarithm, so its derivative is restored by this term.
            is_edge = (probs == 0) & (drawn > np.log(jnp.finfo(self.dtype).tiny))
            at_zero += jnp.log1p(
                jnp.where(is_edge, probs, 0) / jnp.exp(jnp.where(is_edge, drawn, 0))
            )
        return jnp.where(is_zero, at_zero, other + of_base(base, x) - self._log_kept())

    def log_cells_from_parts(self, cuts: Cuts) -> Array:
        """Return the log-probabilities of the intervals that `cuts` make. One holds the zeros."""
        structural, other = self.gate._log_probabilities()
        zeros = jnp.where(cuts.cell_of(0), structural, -jnp.inf)
        return log_sum(jnp.stack([zeros, other + self._kept_cells(cuts)]))

    def masses_from_parts(self, cuts: Cuts) -> Quadrature:
        """Return the kept draws' quadrature rule between two `cuts`, and any atom at 0."""
        structural, other = self.gate._log_probabilities()
        kept = scaled(self._kept_masses(cuts), other - self._log_kept())
        return concatenate(kept, atoms_between(jnp.zeros(1, self.dtype), structural, cuts))

    def pieces_from_parts(self) -> Pieces:
        log_factor = self.gate._log_probabilities()[1] - self._log_kept()
        return pieces_of(self.base).scaled(log_factor).with_zero()

    def rough(self) -> Distribution:
        """Return a stand-in whose metric needs no quadrature, for the steps of a fit."""
        return cast(Any, _LabelledZeros)(self.base.rough(), **self.gate.parameters)

    def _log_kept(self) -> Array:
        """Return the log-probability that a draw of the base is kept. By default all are."""
        return jnp.zeros(self.batch_shape, self.dtype)

    def _log_kept_zero(self) -> Array:
        """Return the log-probability that a kept draw is 0."""
        return log_atom(self.base, jnp.zeros(self.batch_shape, self.dtype))

    def _kept_cells(self, cuts: Cuts) -> Array:
        """Return the log-probabilities that a kept draw lies in each cell that `cuts` make."""
        return log_cell_probs(self.base, cuts)

    def _kept_masses(self, cuts: Cuts) -> Quadrature:
        """Return the base's quadrature rule between two `cuts`, for the draws that are kept."""
        return masses_between(self.base, cuts)


class ZeroInflated(_WithZeros):
    """A zero-inflated distribution: 0 with probability π, and otherwise a draw from `base`.

    So P(0) = π + (1 − π) P_base(0), and any other value has (1 − π) times its density under the
    base. Give exactly one of `probs` and `logits`. SciPy has no equivalent.

    Args:
        base: A univariate distribution, which may be censored, truncated, inflated or a mixture.
        probs: The probability π of a structural zero. It broadcasts against the batch.
        logits: The log-odds log(π / (1 − π)).

    Raises:
        DomainError: If `probs` lies outside [0, 1].
        TypeError: If `base` is not univariate, or not exactly one of `probs` and `logits` is given.

    Examples:
        >>> p = dfl.ZeroInflated(dfl.Geometric(0.5), 0.2)
        >>> print(np.exp(p.log_prob([0, 1])))  # 0.2 + 0.8 × ½, and 0.8 × ¼
        [0.6 0.2]
    """


class Hurdle(_WithZeros):
    """A hurdle distribution: 0 with probability π, and otherwise a nonzero draw from `base`.

    So P(0) = π, and any other value has (1 − π) / (1 − P_base(0)) times its density under the
    base. Give exactly one of `probs` and `logits`. SciPy has no equivalent.

    Args:
        base: A univariate distribution, which may be censored, truncated, inflated or a mixture.
        probs: The probability π of a zero. It broadcasts against the batch.
        logits: The log-odds log(π / (1 − π)).

    Raises:
        DomainError: If `probs` lies outside [0, 1], or `base` is always 0.
        TypeError: If `base` is not univariate, or not exactly one of `probs` and `logits` is given.

    Examples:
        >>> p = dfl.Hurdle(dfl.Geometric(0.5), 0.2)
        >>> print(np.exp(p.log_prob([0, 1])))  # 0.2, and 0.8 × ¼ / ½
        [0.2 0.4]
    """

    def __check_init__(self) -> None:
        check_condition(self, Hurdle._log_nonzero, "nonzero")

    def _log_nonzero(self) -> Array:
        """Return the log-probability that a draw of the base is not 0."""
        zero = jnp.zeros(self.batch_shape, self.dtype)
        if not is_composite(self.base):
            return log_complement(log_atom(self.base, zero))
        # An atom that is a sum of several holds few digits of its complement if it is nearly 1.
        return log_sum(log_cell_probs(self.base, Cuts.around(zero, zero))[::2])

    def _log_kept(self) -> Array:
        return as_condition(self._log_nonzero())

    def _log_kept_zero(self) -> Array:
        return jnp.full(self.batch_shape, -jnp.inf, self.dtype)

    def _kept_cells(self, cuts: Cuts) -> Array:
        """Add up the base's probabilities on each side of 0 within each cell, and renormalise."""
        negative, positive = _on_each_side_of_zero(cuts)
        zero = jnp.zeros((), self.dtype)
        around = Cuts.join(negative, Cuts.around(zero, zero, cuts.shape), positive)
        cells, count = log_cell_probs(self.base, around), len(cuts.places) + 1
        cells = log_sum(jnp.stack([cells[:count], cells[-count:]]))
        return cells - as_condition(log_sum(cells))

    def _kept_masses(self, cuts: Cuts) -> Quadrature:
        sides = jax.tree.map(lambda *a: jnp.stack(a), *_on_each_side_of_zero(cuts))
        return concatenate(jax.vmap(masses_between, (None, 0))(self.base, sides))


def _on_each_side_of_zero(cuts: Cuts) -> tuple[Cuts, Cuts]:
    """Return the cuts clamped to the negative numbers, and those clamped to the positive ones."""
    return cuts.at_most(0, is_after=False), cuts.at_least(0, is_after=True)


class _LabelledZeros(_WithZeros):
    """A model with the Fisher metric that it would have if structural zeros were labelled."""

    def whiten(self, tangent: Self) -> Any:
        root = jnp.exp(self.gate._log_probabilities()[1] / 2)
        parts = (part * leading(root, part) for part in self.base.whiten(tangent.base))
        return *self.gate.whiten(tangent.gate), *parts

    def connection(self, v: Self, w: Self) -> Array:
        kept, change = jax.jvp(lambda gate: gate._probabilities()[1], (self.gate,), (v.gate,))
        within = self.base.connection(v.base, w.base)
        across = self.base.inner(v.base, w.base)
        return self.gate.connection(v.gate, w.gate) + kept * within + 2 * change * across
