"""Bayes's rule where it is an addition in natural parameters."""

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
    posterior: d.ExponentialFamily
    log_evidence: Array
    """The logarithm of the probability (or density) of the data, in the order given."""


class _Pair(NamedTuple):
    likelihood: Callable[..., d.Distribution]
    """The likelihood, as a function of the unknown quantity z and the known parameters."""
    increment: Callable[..., Any]
    """What one observation adds to the prior's natural parameters."""


def _gaussian_mean(x: Array, covariance: Array) -> Array:
    precision = inverse(covariance)
    square = pack(-precision / 2, dual=True)
    return jnp.concatenate(
        [apply(precision, x), jnp.broadcast_to(square, (len(x), square.shape[-1]))], -1
    )


def _gaussian_precision(x: Array, loc: Array) -> Array:
    return jnp.concatenate([jnp.full_like(x[:, :1], 0.5), pack(-outer(x - loc) / 2, dual=True)], -1)


def _gaussian_spread(x: Array, loc: Array) -> tuple[Any, Any]:
    return 0.5, -((x - loc) ** 2) / 2


_PAIRS: dict[tuple[type, type], _Pair] = {
    (d.Beta, d.Bernoulli): _Pair(lambda z: d.Bernoulli(z), lambda x: (x, 1 - x)),
    (d.Beta, d.Binomial): _Pair(
        lambda z, total_count: d.Binomial(total_count, z),
        lambda x, total_count: (x, total_count - x),
    ),
    (d.Beta, d.Geometric): _Pair(lambda z: d.Geometric(z), lambda x: (1, x)),
    (d.Dirichlet, d.Categorical): _Pair(lambda z: d.Categorical(z), lambda x: x),
    (d.Dirichlet, d.Multinomial): _Pair(
        lambda z, total_count: d.Multinomial(total_count, z), lambda x, total_count: x
    ),
    (d.Gamma, d.Poisson): _Pair(
        lambda z, exposure=1: d.Poisson(z * exposure), lambda x, exposure=1: (x, -exposure)
    ),
    (d.Gamma, d.Exponential): _Pair(lambda z: d.Exponential(z), lambda x: (1, -x)),
    (d.Gamma, d.Gamma): _Pair(
        lambda z, concentration: d.Gamma(concentration, z),
        lambda x, concentration: (concentration, -x),
    ),
    (d.Gamma, d.Normal): _Pair(lambda z, loc: d.Normal(loc, z**-0.5), _gaussian_spread),
    (d.InverseGamma, d.Normal): _Pair(lambda z, loc: d.Normal(loc, z**0.5), _gaussian_spread),
    (d.Normal, d.Normal): _Pair(
        lambda z, scale: d.Normal(z, scale), lambda x, scale: (x / scale**2, -0.5 / scale**2)
    ),
    (d.VonMises, d.VonMises): _Pair(
        lambda z, concentration: d.VonMises(z, concentration),
        lambda x, concentration: (concentration * jnp.cos(x), concentration * jnp.sin(x)),
    ),
    (d.MultivariateNormal, d.MultivariateNormal): _Pair(
        lambda z, covariance: d.MultivariateNormal(z, covariance), _gaussian_mean
    ),
    (d.Wishart, d.MultivariateNormal): _Pair(
        lambda z, loc: d.MultivariateNormal(loc, inverse(z)), _gaussian_precision
    ),
}


def conjugate_update(
    prior: d.ExponentialFamily,
    family: type[d.Distribution],
    data: Numbers,
    *,
    weights: Numbers | None = None,
    **known: Numbers,
) -> Update:
    """The posterior and the evidence, after independent observations from `family`.

    ```python
    posterior, log_evidence = dfl.conjugate_update(dfl.Beta(2, 3), dfl.Bernoulli, [1, 1, 0, 1])
    ```

    The prior's family decides which parameter is unknown. Give the others by name, once or for each
    row. `weights` say how many times each row counts.
    """
    pair = _find_pair(prior, family)
    given = {f"`{name}`": value for name, value in known.items()}
    # A known vector is labelled by the columns of the data, and any other series by their rows.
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

    model = pair.likelihood(_typical(prior), **known)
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

    posterior = _add(prior, family, x, w, known)
    if family is not type(prior) or "loc" not in prior.domains:
        return Update(posterior, _log_evidence(prior, posterior, family, x, w, known))
    # A location can be known to less than its own rounding, so the work is redone relative to it.
    origin = jax.lax.stop_gradient(posterior.mean)
    prior, x = moved(prior, -origin), x - origin
    centred = _add(prior, family, x, w, known)
    return Update(posterior, _log_evidence(prior, centred, family, x, w, known))


def _add(
    prior: d.ExponentialFamily, family: type, x: Array, w: Array, known: dict
) -> d.ExponentialFamily:
    if family is d.Categorical:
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
    # Bayes's rule holds at every z. At a typical one, its terms are small and do not cancel.
    z = _typical(posterior)
    terms = _PAIRS[type(prior), family].likelihood(z, **known).log_prob(x)
    return matmul(w, jnp.where(w == 0, 0, terms)) + prior.log_prob(z) - posterior.log_prob(z)


def _find_pair(prior: d.ExponentialFamily, family: type) -> _Pair:
    if (type(prior), family) not in _PAIRS:
        pairs = ", ".join(f"{a.__name__}-{b.__name__}" for a, b in _PAIRS)
        raise TypeError(
            f"No conjugate update is known for a {type(prior).__name__} prior and the family "
            f"{getattr(family, '__name__', family)}. The pairs are {pairs}."
        )
    if prior.batch_shape:
        raise ValueError(f"`prior` is a batch of shape {prior.batch_shape}. Use `jax.vmap`.")
    return _PAIRS[type(prior), family]


def _typical(p: d.ExponentialFamily) -> Array:
    if isinstance(p, d.Beta):  # Its mean can round to 1, which is outside the support.
        return jnp.minimum(p.mean, 1 - jnp.finfo(p.dtype).epsneg)
    return p.scale / p.concentration if isinstance(p, d.InverseGamma) else p.mean
