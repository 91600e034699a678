"""Conjugate Bayesian updates, in which each observation adds to the prior's natural parameters."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dualflat import distributions as d
from dualflat.data.reader import read_data
from dualflat.data.weights import read_weights
from dualflat.distributions.base import moved
from dualflat.numerics.arrays import Numbers, as_floats, cast
from dualflat.numerics.domains import poison
from dualflat.numerics.linalg import matmul
from dualflat.numerics.matrices import apply, inverse, outer, pack


class Update(NamedTuple):
    """The result of `conjugate_update`."""

    posterior: d.ExponentialFamily
    """The posterior, a member of the prior's family."""
    log_evidence: Array
    """The log marginal likelihood: the log-probability of the data, in the order given."""


class _ConjugatePair(NamedTuple):
    """A likelihood, and how it updates its conjugate prior."""

    likelihood: Callable[..., d.Distribution]
    """Maps the unknown z and the known parameters to the distribution of one observation."""
    increment: Callable[..., Any]
    """Maps the data and the known parameters to what each row adds to the natural parameters."""


def _gaussian_mean(x: Array, covariance: Array) -> Array:
    """Return (Σ⁻¹ x, −Σ⁻¹ / 2) for each row: the increment of a Gaussian prior on the mean."""
    precision = inverse(covariance)
    square = pack(-precision / 2, dual=True)
    return jnp.concatenate(
        [apply(precision, x), jnp.broadcast_to(square, (len(x), square.shape[-1]))], -1
    )


def _gaussian_precision(x: Array, loc: Array) -> Array:
    """Return (1/2, −(x − loc)(x − loc)ᵀ / 2) for each row: the increment of a Wishart prior."""
    return jnp.concatenate([jnp.full_like(x[:, :1], 0.5), pack(-outer(x - loc) / 2, dual=True)], -1)


def _normal_precision(x: Array, loc: Array) -> tuple[Any, Any]:
    """Return the increment for a gamma prior on a precision, or an inverse gamma on a variance."""
    return 0.5, -((x - loc) ** 2) / 2


_PAIRS: dict[tuple[type, type], _ConjugatePair] = {
    (d.Beta, d.Bernoulli): _ConjugatePair(lambda z: d.Bernoulli(z), lambda x: (x, 1 - x)),
    (d.Beta, d.Binomial): _ConjugatePair(
        lambda z, total_count: d.Binomial(total_count, z),
        lambda x, total_count: (x, total_count - x),
    ),
    (d.Beta, d.Geometric): _ConjugatePair(lambda z: d.Geometric(z), lambda x: (1, x)),
    (d.Dirichlet, d.Categorical): _ConjugatePair(lambda z: d.Categorical(z), lambda x: x),
    (d.Dirichlet, d.Multinomial): _ConjugatePair(
        lambda z, total_count: d.Multinomial(total_count, z), lambda x, total_count: x
    ),
    (d.Gamma, d.Poisson): _ConjugatePair(
        lambda z, exposure=1: d.Poisson(z * exposure), lambda x, exposure=1: (x, -exposure)
    ),
    (d.Gamma, d.Exponential): _ConjugatePair(lambda z: d.Exponential(z), lambda x: (1, -x)),
    (d.Gamma, d.Gamma): _ConjugatePair(
        lambda z, concentration: d.Gamma(concentration, z),
        lambda x, concentration: (concentration, -x),
    ),
    (d.Gamma, d.Normal): _ConjugatePair(lambda z, loc: d.Normal(loc, z**-0.5), _normal_precision),
    (d.InverseGamma, d.Normal): _ConjugatePair(
        lambda z, loc: d.Normal(loc, z**0.5), _normal_precision
    ),
    (d.Normal, d.Normal): _ConjugatePair(
        lambda z, scale: d.Normal(z, scale), lambda x, scale: (x / scale**2, -0.5 / scale**2)
    ),
    (d.VonMises, d.VonMises): _ConjugatePair(
        lambda z, concentration: d.VonMises(z, concentration),
        lambda x, concentration: (concentration * jnp.cos(x), concentration * jnp.sin(x)),
    ),
    (d.MultivariateNormal, d.MultivariateNormal): _ConjugatePair(
        lambda z, covariance: d.MultivariateNormal(z, covariance), _gaussian_mean
    ),
    (d.Wishart, d.MultivariateNormal): _ConjugatePair(
        lambda z, loc: d.MultivariateNormal(loc, inverse(z)), _gaussian_precision
    ),
}
"""The known pairs, by the family of the prior and the family of the data."""


def conjugate_update(
    prior: d.ExponentialFamily,
    family: type[d.Distribution],
    data: Numbers,
    *,
    weights: Numbers | None = None,
    **known: Numbers,
) -> Update:
    """Return the exact posterior and the log evidence, after independent observations.

    The prior's family decides which parameter of `family` is unknown. For example, a `Beta` prior
    is on the probability of a `Bernoulli`, and a `Gamma` prior on the rate of a `Poisson` or the
    precision of a `Normal`.

    Args:
        prior: The prior of the unknown parameter. It must not be a batch.
        family: The class of the observations' distribution.
        data: One observation per row.
        weights: How many times each row counts. A row of weight 0 may hold anything.
        **known: The other parameters of `family` by name, once or for each row.

    Returns:
        A named tuple of the `posterior` and the `log_evidence`.

    Raises:
        TypeError: If the pair is not conjugate, or a known parameter is missing.
        ValueError: If the shapes do not fit.
        DomainError: If an observation is outside the support.

    Examples:
        Three successes and one failure turn Beta(2, 3) into Beta(5, 4). The evidence is
        B(5, 4) / B(2, 3) = 3/70.

        >>> update = dfl.conjugate_update(dfl.Beta(2, 3), dfl.Bernoulli, [1, 1, 0, 1])
        >>> print(update.posterior.a, update.posterior.b, f"{70 * np.exp(update.log_evidence):.4f}")
        5.0 4.0 3.0000
    """
    pair = _find_pair(prior, family)
    given = {f"`{name}`": value for name, value in known.items()}
    # A known pandas vector is matched to the data's columns, and any other series to its rows.
    for_each_row = {} if family is d.MultivariateNormal else given
    rows = read_data(None, data, weights, ("", "data"), beside=for_each_row, may_be_empty=True)
    x, *values = map(jnp.asarray, as_floats({"`data`": data} | given, jnp.zeros((), prior.dtype)))
    x = jnp.asarray(cast(rows.y, x.dtype, "`data`"))
    known = dict(zip(known, values, strict=True))
    if family is d.Multinomial:
        known.setdefault("total_count", jnp.abs(jnp.round(x)).sum(-1))
    try:
        inspect.signature(pair.likelihood).bind(None, **known)
    except TypeError as error:
        raise TypeError(
            f"For a {type(prior).__name__} prior on a {family.__name__}: {error}."
        ) from None

    model = pair.likelihood(_typical_value(prior), **known)
    if x.shape[1:] != model.event_shape or model.batch_shape not in ((), x.shape[:1]):
        raise ValueError(
            f"`data` must have a row of shape {model.event_shape} for each observation, and known "
            f"parameters one value in all or one for each row. Got {x.shape} and "
            f"{model.batch_shape}."
        )
    w = read_weights(weights, len(x), x)
    # A row of weight 0 may hold anything, so a draw takes its place.
    stand_ins = (
        x
        if weights is None
        else jax.lax.stop_gradient(model.broadcast_to(x.shape[:1])).sample(jax.random.key(0))
    )
    x = model.support.guard(jax.vmap(jnp.where)(w != 0, x, stand_ins), "`data`")

    posterior = _posterior(prior, family, x, w, known)
    if family is not type(prior) or "loc" not in prior.domains:
        return Update(posterior, _log_evidence(prior, posterior, family, x, w, known))
    # The posterior of a location can be narrower than the rounding of its mean. So the evidence is
    # computed again with the origin at that mean.
    origin = jax.lax.stop_gradient(posterior.mean)
    prior, x = moved(prior, -origin), x - origin
    centred = _posterior(prior, family, x, w, known)
    return Update(posterior, _log_evidence(prior, centred, family, x, w, known))


def _posterior(
    prior: d.ExponentialFamily, family: type, x: Array, w: Array, known: dict
) -> d.ExponentialFamily:
    """Add the increments of the rows x, with weights w, to the prior's natural parameters."""
    if family is d.Categorical:  # Counting is cheaper than a one-hot matrix.
        total = jnp.zeros_like(prior.natural).at[x.astype(int)].add(poison(w, x == x))
    else:
        terms = _PAIRS[type(prior), family].increment(x, **known)
        total = matmul(
            w, jnp.stack(jnp.broadcast_arrays(*terms), -1) if isinstance(terms, tuple) else terms
        )
    return prior.from_natural(prior.natural + total)


def _log_evidence(
    prior: d.ExponentialFamily,
    posterior: d.ExponentialFamily,
    family: type,
    x: Array,
    w: Array,
    known: dict,
) -> Array:
    """Return log p(x | z) + log p(z) − log p(z | x), which is the log evidence at every z."""
    # At a typical z the three terms are small, so they do not cancel.
    z = _typical_value(posterior)
    terms = _PAIRS[type(prior), family].likelihood(z, **known).log_prob(x)
    return matmul(w, jnp.where(w == 0, 0, terms)) + prior.log_prob(z) - posterior.log_prob(z)


def _find_pair(prior: d.ExponentialFamily, family: type) -> _ConjugatePair:
    """Look up the conjugate pair, or raise an error that lists the known ones."""
    if (type(prior), family) not in _PAIRS:
        pairs = ", ".join(f"{a.__name__}-{b.__name__}" for a, b in _PAIRS)
        raise TypeError(
            f"No conjugate update is known for a {type(prior).__name__} prior and the family "
            f"{getattr(family, '__name__', family)}. The pairs are {pairs}."
        )
    if prior.batch_shape:
        raise ValueError(f"`prior` is a batch of shape {prior.batch_shape}. Use `jax.vmap`.")
    return _PAIRS[type(prior), family]


def _typical_value(p: d.ExponentialFamily) -> Array:
    """Return a point inside the support where p has a high density: its mean, or one near it."""
    if isinstance(p, d.Beta):  # Its mean can round to 1, which is outside the support.
        return jnp.minimum(p.mean, 1 - jnp.finfo(p.dtype).epsneg)
    return p.scale / p.concentration if isinstance(p, d.InverseGamma) else p.mean
