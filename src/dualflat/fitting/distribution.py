"""Fitting one distribution to a sample, by maximum likelihood or least Wasserstein distance."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.typing import DTypeLike

from dualflat.data.parameters import ravel
from dualflat.data.reader import Data, check_data, read_data, to_device
from dualflat.data.rows import padding_multiple
from dualflat.data.weights import check_some_weight
from dualflat.distributions import (
    Binomial,
    Categorical,
    Distribution,
    ExponentialFamily,
    Multinomial,
    MultivariateNormal,
    Normal,
)
from dualflat.distributions.derived import DerivedFamily
from dualflat.distributions.location_scale import LocationScale
from dualflat.distributions.validity import is_invalid_member
from dualflat.divergences.quantiles import check_on_line
from dualflat.execution.policy import is_plain, lazy_jit
from dualflat.fitting.covariance import MatrixCovariance
from dualflat.fitting.family_covariance import family_covariance
from dualflat.fitting.fit import fit
from dualflat.fitting.questions.ratio import checksum
from dualflat.fitting.result import Result
from dualflat.fitting.small_sample import OneScale
from dualflat.fitting.transport import fit_quantiles, nearest
from dualflat.numerics.arrays import (
    Numbers,
    as_floats,
    fill_zero_weight_rows,
    on_host,
    weighted_median,
    with_exact_integers,
)
from dualflat.numerics.control import first_that_holds, is_concrete
from dualflat.numerics.derivatives import directional
from dualflat.numerics.domains import COUNT, REAL, VECTOR, Domain, counts_up_to
from dualflat.numerics.errors import DomainError, check_size, solver_dtype
from dualflat.solve.implicit import constant
from dualflat.solve.results import deliver, has_failed
from dualflat.solve.status import Cause, Status
from dualflat.staging.tracing import Staged

_WORK = 64
"""About how many operations an estimate spends on one number. It decides how far the rows are
padded, so that samples of similar size share one trace."""


def fit_distribution(
    family: type[Distribution],
    data: Numbers,
    *,
    loss: Literal["kl", "wasserstein"] = "kl",
    weights: Numbers | None = None,
    dtype: DTypeLike | None = None,
    throw: bool = True,
    **fixed: Numbers,
) -> Result:
    """Fit one distribution to a sample by maximum likelihood. No start is needed.

    An exponential family is fitted exactly, by matching moments. Any other goes to `fit`.

    Args:
        family: A class of distributions, such as `dualflat.Gamma`.
        data: The sample, with one observation per row.
        loss: "kl" is maximum likelihood. "wasserstein" finds the member at the least 2-Wasserstein
            distance from the data, for a continuous univariate family. `result.loss` is then the
            squared distance, the standard errors are the sandwich's, and the log-likelihood, AIC
            and BIC are NaN.
        weights: How many times each row counts.
        dtype: `jnp.float32` to work without float64, and get fewer digits.
        throw: Raise an error if the fit fails. With `False`, check `result.status`; this also works
            under `jit` and `vmap`.
        **fixed: Parameters to hold, such as `df=4`. A Binomial needs `total_count`. A Categorical
            has as many outcomes as the data suggest, unless `categories` says more.

    Returns:
        A `Result` whose `params` is the fitted distribution. `stderr` has the same attributes,
        which hold their standard errors.

    Raises:
        DomainError: An observation is missing, or lies outside the family's support.
        NoOptimumError: The likelihood has no maximum, as when all observations are equal.
        ConvergenceError: No maximum was reached for another reason.
        TypeError: The family cannot be fitted without a start, or cannot hold that parameter.

    Examples:
        An exponential's rate is 1 / mean, and has the standard error rate / √n:

        >>> result = dfl.fit_distribution(dfl.Exponential, [0.5, 1.5, 2, 4])
        >>> print(f"{result.params.rate:.3f} {result.stderr.rate:.3f}")
        0.500 0.250
    """
    if not (isinstance(family, type) and issubclass(family, Distribution)):
        raise TypeError(f"`family` must be a class, such as dualflat.Gamma, got {family!r}.")
    if loss not in ("kl", "wasserstein"):
        raise ValueError(f'`loss` must be "kl" or "wasserstein", got {loss!r}. `fit` takes others.')
    dtype = solver_dtype(dtype)
    per_row_options = {f"`{name}`": a for name, a in fixed.items() if np.shape(a) == np.shape(data)}
    table = check_data(read_data(None, data, weights, ("", "data"), dtype, beside=per_row_options))
    rows, can_pad = len(table), is_plain(jax.tree.leaves(table.arrays))
    padding = -rows % padding_multiple(rows, _WORK * max(table.y.size // rows, 1)) if can_pad else 0
    x = to_device(with_exact_integers(table.y, dtype, "`data`"), dtype, padding)
    w = to_device(np.ones(rows) if table.weights is None else table.weights, dtype, padding, 0)
    used_rows: Any = (on_host(w) != 0).sum()
    check_some_weight(used_rows)
    used_rows = int(used_rows) if is_concrete(used_rows) else used_rows
    if throw and not is_concrete((x, w)):
        raise TypeError("Under `jit` or `vmap`, pass `throw=False` and check `result.status`.")
    x = fill_zero_weight_rows(x, w)
    fixed = read_fixed(family, fixed, x)
    support = support_of(family, fixed)
    if loss == "wasserstein":
        check_on_line(family, support)
    x = _read_rows(x, support, family, table)
    if family is MultivariateNormal:
        check_size(x.shape[1], x.shape[1], "The covariance", "Fit a `Normal` to each column.")
    inside = support.contains(on_host(x)).all() & (on_host(w) >= 0).all()

    held = set(fixed) - {"total_count", "categories"}
    if loss == "wasserstein":
        result = replace(_fit_wasserstein(family, x, w, fixed), observations=used_rows)
    elif held or not issubclass(family, ExponentialFamily):
        result = _fit_numerically(family, x, w, _guess(family, x, w), fixed, _fit_likelihood)
    else:
        result = replace(_match_moments(family, x, w, fixed), observations=used_rows)
        result = replace(result, rank=int(result.rank)) if is_concrete(result) else result
    result = replace(result, cause=first_that_holds([(~inside, Cause.BAD_START)], result.cause))
    if loss == "kl" and has_failed(result) and result.status == Status.NO_OPTIMUM:
        result = replace(
            result, message=_explain_no_maximum(family, np.asarray(x), held) or result.message
        )
    return deliver(result, throw)


def read_fixed(family: Any, fixed: dict[str, Any], x: Array) -> dict[str, Any]:
    """Check the parameters that the user fixes, and add the trials or categories that `x` has."""
    if family is Categorical:
        if unknown := sorted(fixed.keys() - {"categories"}):
            raise TypeError(f"Categorical has no parameter `{unknown[0]}` that can be held.")
        categories = fixed.get("categories")
        if categories is None:
            categories = int(jnp.max(jnp.where(COUNT.contains(x), x, 0))) + 1
        if categories % 1:
            raise ValueError(f"`categories` must be a whole number, got {categories}.")
        check_size(categories, 1, "The probabilities", "Number the categories from 0.")
        return {"categories": int(categories)}
    if family is Multinomial and x.ndim == 2:
        fixed = {"total_count": jnp.abs(jnp.round(x[0])).sum(), **fixed}
    if family is Binomial and "total_count" not in fixed:
        raise TypeError("Fitting a Binomial needs its `total_count`.")

    domains = {name.lstrip("_"): domain for name, domain in family.domains.items()}
    for name, value in fixed.items():
        if (
            name not in domains
            or name in ("probs", "logits")
            or domains[name].ndim
            or len(domains) == 1
        ):
            raise TypeError(f"{family.__name__} has no scalar parameter `{name}` that can be held.")
        if np.ndim(value):
            raise ValueError(f"`{name}` must be one number. If it varies by row, use `fit`.")
    if len(fixed) == len(domains):
        raise ValueError("Every parameter is held, so there is nothing to fit.")
    arrays = zip(fixed, as_floats(fixed, like=x), strict=True)
    return {name: jnp.asarray(domains[name].guard(a, f"`{name}`"), x.dtype) for name, a in arrays}


def support_of(family: Any, fixed: dict[str, Any]) -> Domain:
    """Return the support that all members of a family have, given the `fixed` parameters."""
    if family is Categorical:
        last = fixed["categories"] - 1
        return counts_up_to(last, f"an integer from 0 to {last}")
    if family in (Binomial, Multinomial):
        logits = jnp.zeros((1,) if family is Multinomial else ())
        return family(fixed.get("total_count", 0), logits=logits).support
    if not isinstance(family.support, Domain):
        raise TypeError(f"A {family.__name__} cannot be fitted without a start. Use `fit`.")
    return family.support


def _read_rows(x: Array, support: Domain, family: Any, table: Data) -> Array:
    """Return the sample with one observation per row, after checking its shape and its support."""
    x = x[:, 0] if x.shape[1:] == (1,) and support.ndim == 0 else x
    is_derived = issubclass(family, DerivedFamily)
    if x.ndim != support.ndim + 1 or (is_derived and x.shape[1:] != family.space.event_shape):
        kind = ("number", "vector", "matrix")[min(support.ndim, 2)]
        raise ValueError(
            f"`data` must have one {kind} per row for a {family.__name__}, got shape "
            f"{table.y.shape}. To fit each column by itself, use `jax.vmap`."
        )
    check_support(x, support, family, table)
    return x


def check_support(x: Array, support: Domain, family: type[Distribution], table: Data) -> None:
    """Raise `DomainError` for the first row of nonzero weight that lies outside the support."""
    if is_concrete(inside := support.contains(on_host(x))) and is_concrete(table.weights):
        is_outside = ~np.asarray(inside)[: len(table)].reshape(len(table), -1).all(axis=1)
        for row in np.flatnonzero(is_outside & table.used_rows())[:1]:
            has_zero = support.ndim == 1 and family is not Multinomial and (x[row] == 0).any()
            raise DomainError(
                f"`data` is {x[row]} in {table.name_row(row)}, but an observation of a "
                f"{family.__name__} must be {support.description}."
                + (" It holds a zero." if has_zero else "")
            )


def _explain_no_maximum(family: Any, x: np.ndarray, held: set[str]) -> str:
    """Return why the sample has too little spread for the family, or "" if that is not known."""
    if not held and (x == x[0]).all():
        return (
            f"No maximum exists: the data have no spread, as every observation is {x[0]}. The "
            f"likelihood keeps growing as the {family.__name__} closes in on that value."
        )
    if family is MultivariateNormal:
        return (
            "No maximum exists: the data have no spread in some direction, so their covariance is "
            "singular. Look for a constant or dependent column, or for fewer than "
            f"{x.shape[1] + 1} rows."
        )
    if issubclass(family, ExponentialFamily) and not held:
        return (
            "No maximum exists: the data have too little spread. Their moments lie on the edge of "
            f"what is feasible, where a {family.__name__} needs {family.feasible}."
        )
    return ""


@lazy_jit
def _match_moments(family: Any, x: Array, w: Array, fixed: dict[str, Any]) -> Result:
    """Return the closed-form fit of an exponential family."""
    p = family.estimate(x, w / w.sum(), **fixed)
    log_likelihood, failed = jnp.sum(w * p.log_prob(x)), is_invalid_member(p)
    covariance, rank, is_identified = family_covariance(p, w.sum(), failed)
    optional = {"responses": checksum(x, w)}
    if family is Normal:  # Its parameters are the mean and then the scale.
        optional["small_sample"] = OneScale.of(w.sum(), 1, covariance.variances.at[0].set(0))
    return Result(
        params=p,
        uncertainty=covariance,
        log_likelihood=log_likelihood,
        aic=2 * (rank - log_likelihood),
        bic=rank * jnp.log(w.sum()) - 2 * log_likelihood,
        loss=-log_likelihood,
        rank=rank,
        is_identified=is_identified,
        cause=jnp.where(failed, Cause.COLLAPSE, Cause.NONE),
        direction=jax.tree.map(jnp.zeros_like, p),
        steps=jnp.int32(0),
        history=jnp.zeros(0, x.dtype),
        optional=optional,
        observations=len(x),
        labels=(None,) * len(jax.tree.leaves(p)),
    )


def _fit_likelihood(
    member: Callable[[Any], Distribution], start: Any, x: Array, w: Array
) -> Result:
    """Maximise the likelihood of the distribution `member(z)` over z."""
    return fit(lambda z, _: member(z), start, None, x, weights=w, dtype=x.dtype, throw=False)


def _fit_numerically(
    family: Any,
    x: Array,
    w: Array,
    guess: dict[str, Array],
    fixed: dict[str, Array],
    method: Callable[..., Result],
) -> Result:
    """Run `method` in coordinates that have no unit and are 0 at a rough `guess`.

    A location moves in units of the scale, and a positive parameter by its logarithm. The result is
    converted back to the family's own parameters. `method` takes the function from coordinates to
    a distribution, their start, the sample and its weights.
    """
    guess = guess | fixed
    has_origin = issubclass(family, LocationScale | Normal)
    origin = guess["loc"] if has_origin else 0  # Centring keeps the digits of a small spread.
    domains = {name.lstrip("_"): domain for name, domain in family.domains.items()}
    free = {
        name: name if domains[name] in (REAL, VECTOR) else f"log({name})"
        for name in guess
        if name not in fixed
    }
    if fixed and any(domains[name].ndim for name in free):
        raise TypeError(f"A {family.__name__} cannot be fitted with a parameter held. Use `fit`.")

    def member(z: dict[str, Array], origin: Any) -> Distribution:
        values = guess | ({"loc": guess["loc"] - origin} if "loc" in guess else {})
        for name, key in free.items():
            shifted = values[name] + guess.get("scale", 1) * z[key]
            values[name] = shifted if name == key else values[name] * jnp.exp(z[key])
        return family(**values)

    start = {key: np.zeros(guess[name].shape) for name, key in free.items()}
    result = method(lambda z: member(z, origin), start, on_host(x) - on_host(origin), w)
    point, unravel = ravel(result.params)
    chart = Staged(lambda z: member(unravel(z), 0), point)
    p, direction, covariance, is_identified = _delta_method(
        chart, point, ravel(result.direction)[0], result.covariance, result.is_identified
    )
    return replace(
        result,
        params=p,
        uncertainty=MatrixCovariance.of(covariance, result.uncertainty.source),
        direction=direction,
        is_identified=is_identified,
        labels=(None,) * len(jax.tree.leaves(p)),
    )


@lazy_jit
def _guess(family: Any, x: Array, w: Array) -> dict[str, Array]:
    """Return the family's rough estimate, with a usable value wherever that is invalid."""
    guess = family.estimate(x, w / w.sum()).parameters
    fallback = {"loc": x[0], "scale": jnp.where(x[0] == 0, 1, jnp.abs(x[0]))}
    usable = {name: jnp.isfinite(a) & ((a > 0) | (name == "loc")) for name, a in guess.items()}
    return {name: jnp.where(usable[name], a, fallback.get(name, 1)) for name, a in guess.items()}


def _fit_wasserstein(family: Any, x: Array, w: Array, fixed: dict[str, Array]) -> Result:
    """Return the fit of least 2-Wasserstein distance."""
    guess, is_point = _guess_by_transport(family, *constant((x, w, fixed)))
    return _fit_numerically(family, x, w, guess, fixed, partial(fit_quantiles, is_point=is_point))


@lazy_jit
def _guess_by_transport(
    family: type[Distribution], x: Array, w: Array, fixed: dict[str, Array]
) -> tuple[dict[str, Array], Array]:
    """Return a start for a Wasserstein fit, and whether the family can collapse onto the data.

    The usual guess can have far too heavy a tail. So guesses are also made from the data shrunk
    towards their median, and the nearest one is taken.
    """
    can_narrow = not fixed or (family.support is REAL and "scale" not in fixed)
    is_point = can_narrow & (x == x[0]).all() & is_invalid_member(family.estimate(x, w / w.sum()))
    median = weighted_median(x, w / w.sum())
    shares = np.array([1, 0.5, 0.1, 1e-3], x.dtype)
    guesses = jax.lax.map(lambda share: _guess(family, share * x + (1 - share) * median, w), shares)
    best = nearest(family(**guesses | fixed), x, w)
    return {name: guesses[name][best] for name in guesses}, is_point


@lazy_jit
def _delta_method(
    chart: Staged, point: Array, direction: Array, covariance: Array, known: Array
) -> tuple[Any, ...]:
    """Convert a fit from the chart's coordinates to the distribution's parameters.

    Each parameter depends on at most one coordinate. The result is the distribution, the direction
    of a failure, the covariance, and which parameters are identified.
    """
    p = chart(point)
    jacobian = jax.jacfwd(lambda z: ravel_pytree(chart(z))[0])(point)
    source = jnp.argmax(jnp.abs(jacobian), axis=1)
    slopes = jacobian.sum(1)
    covariance = jnp.outer(slopes, slopes) * covariance[source][:, source]
    return p, directional(chart, direction)(point), covariance, known[source] | (slopes == 0)
