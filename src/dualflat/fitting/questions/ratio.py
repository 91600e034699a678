"""The likelihood-ratio test of two nested fits."""

from typing import Any, NamedTuple

import jax
import numpy as np
import scipy

from dualflat.fitting.effects import Effects, error_of_mean, is_effect
from dualflat.fitting.questions.wald import joint_test
from dualflat.metrics.sparse import unit_vectors
from dualflat.numerics.arrays import on_host
from dualflat.numerics.linalg import matmul, namespace
from dualflat.numerics.probing import BATCHES
from dualflat.numerics.tolerances import acceptance_tolerance


class LikelihoodRatio(NamedTuple):
    """The outcome of `likelihood_ratio`."""

    statistic: float
    """Twice the gain in log-likelihood."""
    degrees_of_freedom: int
    """The number of parameters that the larger model adds."""
    p_value: float


def likelihood_ratio(small: Any, large: Any) -> LikelihoodRatio:
    """Test a fitted model against a larger one that contains it, by the likelihood ratio.

    The P-value is that of Wilks's χ² distribution, with two refinements. If `large` adds random
    effects, their variances are tested on their boundary of 0, by a mixture of χ² distributions
    (Self and Liang, 1987). If it adds coefficients that have finite degrees of freedom, the
    statistic is referred to the F distribution, which is exact in a normal linear model. The
    P-value is too large if `small` lies on one of the `bounds` of `large`.

    The fits must have the same responses and weights, in any order. That is checked, unless they
    are streamed or split among devices.

    Args:
        small: The result of the smaller model's fit by maximum likelihood.
        large: The result of the larger model's fit.

    Returns:
        An object with the `statistic`, its `degrees_of_freedom` and the `p_value`.

    Raises:
        ValueError: The two likelihoods cannot be compared, or `large` cannot contain `small`.

    Examples:
        Is the mean 0? With the variance 1, the statistic is n × mean² = 4:

        >>> model, y = lambda m, _: dfl.Normal(m, 1), [0.0, 2.0, 0.5, 1.5]
        >>> small = dfl.fit(model, 0.0, None, y, fixed=True)
        >>> test = dfl.likelihood_ratio(small, dfl.fit(model, 0.0, None, y))
        >>> print(f"{test.statistic:.3f} {test.degrees_of_freedom} {test.p_value:.4f}")
        4.000 1 0.0455
    """
    _check_comparable(small, large)
    gain = _maximum(large) - _maximum(small)
    count = round((float(large.aic) - float(small.aic)) / 2 + gain)
    checks = [fit.integration for fit in (small, large)]
    if all(checks) and checks[0].nodes != checks[1].nodes:  # The rules' errors would not cancel.
        gain += checks[1].error - checks[0].error
    # Large fits estimate a log-determinant by Monte Carlo. With the same effects they use the same
    # random probes, so most of their errors cancel.
    deviations = [
        check.monte_carlo.deviations if check and check.monte_carlo else np.zeros(BATCHES)
        for check in checks
    ]
    noise = 2 * error_of_mean(np.subtract(*deviations))
    # A smooth's unpenalised directions are maximised over at the variances that integrating them
    # gave, which can leave the likelihood short of its maximum, by about 1/2 for each.
    flat = float(large.optional.get("flat", (0, 0))[0])
    if count <= 0 or 2 * gain < -1e-6 - 5 * noise - flat:
        raise ValueError(
            f"`large` must contain `small`, but it has {count} more parameters and a "
            f"log-likelihood that is higher by {gain:.4g}."
        )
    statistic = max(2 * gain, 0.0)
    if added := min(_added_variances(small.effects, large.effects), count):
        shares = scipy.stats.binom.pmf(np.arange(added + 1), added, 0.5)
        tails = [_upper_tail(statistic, count - held, noise) for held in range(added + 1)]
        return LikelihoodRatio(statistic, count, float(shares @ tails))
    equivalent = _chi_squared(statistic, count, small, large)
    return LikelihoodRatio(statistic, count, _upper_tail(equivalent, count, noise))


def checksum(y: Any, weights: Any) -> Any:
    """Return a few sums that differ for other responses or weights, but not for another order."""
    y, weights = jax.tree.map(on_host, (y, np.ones(len(y), bool) if weights is None else weights))
    xp, y, weights = namespace(y, weights), y.reshape(len(y), -1), weights.astype(float)
    # An interval may have no end, and a row of weight 0 may hold anything.
    values = xp.where((weights[:, None] > 0) & xp.isfinite(y), y, 0).astype(float)
    terms = abs(values), xp.maximum(values, 0), xp.sqrt(abs(values))
    return xp.stack([weights.sum(), *(matmul(weights, term).sum() for term in terms)])


def _check_comparable(small: Any, large: Any) -> None:
    """Refuse fits that do not both maximise a likelihood of the same data, computed in one way."""
    for name, result in {"small": small, "large": large}.items():
        if not result.converged:
            raise ValueError(f"The fit `{name}` has not converged.")
        if not result.is_maximum_likelihood:
            raise ValueError(
                f"The fit `{name}` has a prior, clusters, survey weights, REML, `reduce_bias` or "
                "another loss, so the test does not hold."
            )
    if small.observations != large.observations:
        raise ValueError(
            f"The fits have {small.observations} and {large.observations} observations, and must "
            "have the same."
        )
    first, second = (np.asarray(a.optional.get("responses", np.nan)) for a in (small, large))
    tolerance = max(map(acceptance_tolerance, (small.loss, large.loss)))
    if (abs(first - second) > tolerance * first).any():
        raise ValueError(
            "The two fits have different responses or weights, so their likelihoods are not "
            "those of the same data. Fit both to the same `y`, in the same unit."
        )
    checks = [fit.integration for fit in (small, large) if fit.integration]
    if any(a.nodes > 1 for a in checks) and any(a.effective_size is not None for a in checks):
        raise ValueError(
            "One fit integrates by quadrature and the other can only use Laplace's method, whose "
            'error would count as evidence. Fit both with `integration="laplace"`.'
        )


def _maximum(result: Any) -> float:
    """Return the log-likelihood, with a smooth's unpenalised directions maximised over."""
    return float(result.log_likelihood) + float(result.optional.get("flat", (0, 0))[1])


def _added_variances(small: dict[str, Effects], large: dict[str, Effects]) -> int:
    """Return how many variances the larger model has that are 0 in the smaller."""

    def count(leaves: dict[str, Effects]) -> np.ndarray:
        """Return the number of effects and of variances. A column may have its own."""
        totals = np.zeros(2, int)
        for leaf in leaves.values():
            by_column = (
                leaf.mode.ndim > 1 and getattr(leaf.scale, "shape", ()) == leaf.mode.shape[-1:]
            )
            totals += leaf.mode.size, leaf.mode.shape[-1] if by_column else 1
        return totals

    effects, variances = count(large) - count(small)
    return max(int(variances), 0) if effects > 0 else 0


def _chi_squared(statistic: float, count: int, small: Any, large: Any) -> float:
    """Return the χ² value with the statistic's P-value under F, for `count` added parameters.

    In a normal linear model with n observations and ν residual degrees of freedom, the statistic
    for q coefficients is n log(1 + q F / ν). A balanced mixed model obeys that in each of its
    strata.
    """
    if large.small_sample is None:
        return statistic
    freedom, inflation = (np.asarray(a) for a in large.parameter_reference())
    known, estimated = _estimated(small), _estimated(large)
    added = [place for name, place in estimated.items() if name not in known]
    if not np.isfinite(freedom[added]).any():
        return statistic
    place = added[np.argmin(freedom[added])]
    # The names identify the added coefficients, unless those were put in the middle of a vector.
    # Then Wald's statistic seldom agrees with ours, and the fewest degrees of freedom are used.
    wald = _wald(small, large, added) if len(added) == count else np.nan
    expected = freedom[place] * inflation[place] ** 2 * np.log1p(wald / freedom[place])
    if not abs(expected - statistic) < 1 + statistic / 2:
        place = min(estimated.values(), key=freedom.__getitem__)
    denominator = freedom[place]
    f = np.expm1(statistic / (denominator * inflation[place] ** 2)) * denominator / count
    return min(statistic, scipy.special.chdtri(count, scipy.special.fdtrc(count, denominator, f)))


def _wald(small: Any, large: Any, places: list[int]) -> float:
    """Return Wald's statistic for those parameters, against their values in `small` or else 0."""
    point, null = large.flat_params(), dict(zip(small.names, small.flat_params(), strict=True))
    values = point[places] - [null.get(large.names[place], 0) for place in places]
    gradients = unit_vectors(point.size, np.array(places)).T
    return joint_test(values, gradients, large.uncertainty, large.small_sample).statistic


def _estimated(result: Any) -> dict[str, int]:
    """Return the flat index of each estimated parameter other than an effect, by its name."""
    is_estimated = ~is_effect(result.direction, result.effects) & (
        result.uncertainty.standard_errors() > 0
    )
    return {name: place for place, name in enumerate(result.names) if is_estimated[place]}


def _upper_tail(statistic: float, freedom: int, noise: float) -> float:
    """Return the probability that χ² plus a normal error of scale `noise` reaches the statistic."""
    z = np.linspace(-12, 12, 2401)
    excess = np.maximum(statistic - noise * z, 0)
    tails = scipy.special.chdtrc(freedom, excess) if freedom else excess < 1e-6
    return float(np.average(tails, weights=np.exp(-(z**2) / 2)))
