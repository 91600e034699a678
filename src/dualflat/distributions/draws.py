"""Exact random draws at any parameters, in float32 too.

JAX's own samplers resolve chances only to the dtype's epsilon, and their acceptance tests cancel
for large parameters. Here every variate comes from `uniform`, and every test is a sum of gaps.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtri

from dualflat.numerics.arrays import Shape
from dualflat.numerics.linalg import at_least_tiny
from dualflat.numerics.quadrature import EXPONENTIAL_RULE
from dualflat.numerics.special import (
    count_gap,
    digamma_gap,
    exp_gap,
    log_factorial_gap,
    log_gap,
    log_quotient,
)

_FEW = 10  # Below this mean, it is quicker to count events one by one than to reject.


def uniform(key: Array, shape: Shape, dtype: jnp.dtype) -> tuple[Array, Array]:
    """u and 1 − u. Neither is 0, and each resolves chances of 1e-14."""
    coarse = jax.random.uniform(key, shape, dtype)
    step = jnp.finfo(dtype).eps
    if dtype == jnp.float64:
        return coarse + step / 2, (1 - coarse) - step / 2
    fine = jax.random.uniform(jax.random.fold_in(key, 2**31), shape, dtype) + step / 2
    return coarse + step * fine, (1 - coarse) - step * fine


def _minus_log(u: Array, complement: Array) -> Array:
    return jnp.where(u < complement, -jnp.log(u), -jnp.log1p(-complement))


def exponential(key: Array, shape: Shape, dtype: jnp.dtype) -> Array:
    return _minus_log(*reversed(uniform(key, shape, dtype)))


def _symmetric(
    quantile: Callable[[Array], Array], key: Array, shape: Shape, dtype: jnp.dtype
) -> Array:
    """Draw from a symmetric distribution, by inversion in the nearer tail."""
    below, above = uniform(key, shape, dtype)
    return jnp.where(below < above, 1, -1) * quantile(jnp.minimum(below, above))


def normal(key: Array, shape: Shape, dtype: jnp.dtype) -> Array:
    if dtype == jnp.float64:  # JAX's own reaches as far into the tails, and compiles faster.
        return jax.random.normal(key, shape, dtype)
    return _symmetric(ndtri, key, shape, dtype)


def cauchy(key: Array, shape: Shape, dtype: jnp.dtype) -> Array:
    return _symmetric(lambda u: -1 / jnp.tan(math.pi * u), key, shape, dtype)


def logistic(key: Array, shape: Shape, dtype: jnp.dtype) -> Array:
    return jnp.log(jnp.divide(*uniform(key, shape, dtype)))


def bernoulli(key: Array, success: Array, failure: Array, shape: Shape) -> Array:
    """True at the odds of `success` to `failure`."""
    below, above = uniform(key, shape, success.dtype)
    return below * failure < above * success


def categorical(key: Array, logits: Array, shape: Shape) -> Array:
    """An index along the last axis, by the Gumbel-max trick."""
    noise = -jnp.log(_minus_log(*uniform(key, shape + logits.shape[-1:], logits.dtype)))
    # The noise would be lost in a large common offset.
    return jnp.argmax(logits - logits.max(-1, keepdims=True) + noise, axis=-1)


def choice(key: Array, logits: Array, shape: Shape) -> Array:
    """`categorical` for one long vector: halve the candidates until one is left."""
    depth = (len(logits) - 1).bit_length()
    leaves = 2**depth
    # A binary tree of log-masses, in which node i has the children 2i and 2i + 1.
    tree = jnp.pad(logits - logits.max(), (leaves, leaves - len(logits)), constant_values=-jnp.inf)
    tree = jax.lax.fori_loop(
        0, depth, lambda _, t: t.at[:leaves].set(jnp.logaddexp(t[::2], t[1::2])), tree
    )

    def descend(level: Array, node: Array) -> Array:
        noise = logistic(jax.random.fold_in(key, level), shape, logits.dtype)
        return 2 * node + (tree[2 * node + 1] - tree[2 * node] > noise)

    return jax.lax.fori_loop(0, depth, descend, jnp.ones(shape, int)) - leaves


def by_rejection(
    propose: Callable[[Array], tuple[Array, Array]],
    key: Array,
    otherwise: Array,
    needed: Array | bool = True,
) -> Array:
    """Where `needed`, the first proposal that is not rejected. `propose(key)` gives both."""

    def attempt(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        key, values, pending = carry
        key, fresh = jax.random.split(key)
        proposals, rejected = propose(fresh)
        return key, jnp.where(pending, proposals, values), pending & rejected

    first = key, otherwise, jnp.broadcast_to(needed, otherwise.shape)
    return jax.lax.while_loop(lambda carry: carry[2].any(), attempt, first)[1]


def times_exp(size: Array, exponent: Array) -> Array:
    """The positive number nearest to `size` exp(`exponent`), though the factor be out of range."""
    near = jnp.abs(exponent) < 1
    product = jnp.where(near, size, 1) * jnp.exp(exponent + jnp.log(jnp.where(near, 1, size)))
    return at_least_tiny(product)


def log_unit_gamma(key: Array, concentration: Array, shape: Shape) -> Array:
    """The logarithm of a gamma variate with mean 1. It neither underflows nor rounds to 0."""
    main, boost = jax.random.split(key)
    # Below 1, a variate of concentration a is one of a + 1, times u^(1/a).
    is_small = concentration < 1
    small = jnp.where(is_small, concentration, 1)
    shrink = log_quotient(1 + small, small) - exponential(boost, shape, small.dtype) / small
    raised = concentration + is_small
    drawn = _marsaglia_tsang(main, jax.lax.stop_gradient(raised), shape)
    return _at_fixed_quantile(raised, drawn) + jnp.where(is_small, shrink, 0)


def _marsaglia_tsang(key: Array, concentration: Array, shape: Shape) -> Array:
    """Draw gamma variates by Marsaglia and Tsang's rejection method.

    It needs a concentration of 1 or more.
    """
    d, dtype = concentration - 1 / 3, concentration.dtype

    def propose(key: Array) -> tuple[Array, Array]:
        proposal, test = jax.random.split(key)
        z = normal(proposal, shape, dtype)
        w = z / (3 * jnp.sqrt(d))
        log_cube = 3 * jnp.log1p(w)
        deficit = d * log_gap(w * (3 + w * (3 + w)), log_cube) - z**2 / 2
        return log_cube, (w <= -1) | (exponential(test, shape, dtype) < deficit)

    log_cube = by_rejection(propose, key, jnp.zeros(shape, dtype))
    return log_cube + jnp.log1p(-1 / 3 / concentration)


@jax.custom_jvp
def _at_fixed_quantile(concentration: Array, y: Array) -> Array:
    """A draw y of `log_unit_gamma`, which moves with the concentration as its quantile does."""
    return y


@_at_fixed_quantile.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    # The slope is −∂F/∂a over the density. ∂F/∂a integrates the score over either tail, and the
    # nearer one is taken. The integral is for log x, of which y = log(x/a) lacks the share 1/a.
    y = _at_fixed_quantile(*primals)
    a, at = primals[0][..., None], y[..., None]
    nodes, weights = (array.astype(y.dtype) for array in EXPONENTIAL_RULE)
    pull, bend = a * jnp.expm1(at), a * jnp.exp(at)
    unit = jax.lax.stop_gradient(jnp.where(at > 0, 1, -1) / (jnp.abs(pull) + jnp.sqrt(bend)))
    s = unit * nodes
    densities = jnp.exp(nodes - pull * s - bend * exp_gap(s))
    slope = jnp.sum(unit * weights * densities * (at + s - digamma_gap(a)), axis=-1)
    return y, (slope - 1 / primals[0]) * tangents[0]


def dirichlet(key: Array, concentration: Array, shape: Shape) -> Array:
    """Positive parts along a last axis, with sum 1."""
    logs = log_unit_gamma(key, concentration, shape + concentration.shape[-1:])
    sizes = jnp.broadcast_to(concentration, logs.shape)
    top = jnp.argmax(logs + jnp.log(sizes), axis=-1, keepdims=True)
    size, log = (jnp.take_along_axis(a, top, axis=-1) for a in (sizes, logs))
    parts = times_exp(sizes / size, logs - log)
    return jnp.maximum(parts / parts.sum(-1, keepdims=True), 4 * jnp.finfo(logs.dtype).tiny)


def largest_count() -> int:
    """Stands for any count that the integers cannot hold."""
    return int(jnp.iinfo(jnp.result_type(int)).max)


def geometric(key: Array, log_failure: Array, shape: Shape) -> Array:
    """Draw geometric counts.

    Their binary digits are independent: that of value 2ʲ has the odds failure^(2ʲ).
    """
    log_failure = jax.lax.stop_gradient(log_failure)
    digits = largest_count().bit_length()

    def add_digit(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        j, log_odds, count = carry
        odds = jnp.exp(log_odds)
        # The last turn is for all the digits that the integers lack.
        is_one = bernoulli(jax.random.fold_in(key, j), odds, 1 - (j == digits) * odds, shape)
        raised = jnp.where(j == digits, largest_count(), count + (1 << j))
        return j + 1, 2 * log_odds, jnp.where(is_one, raised, count)

    def may_grow(carry: tuple[Array, Array, Array]) -> Array:
        return (carry[0] <= digits) & (jnp.exp(carry[1]) > 0).any()

    first = jnp.zeros((), int), log_failure, jnp.zeros(shape, int)
    return jax.lax.while_loop(may_grow, add_digit, first)[2]


def poisson(key: Array, rate: Array, shape: Shape) -> Array:
    return _count(key, jax.lax.stop_gradient(rate), None, shape)


def binomial(key: Array, trials: Array, success: Array, failure: Array, shape: Shape) -> Array:
    """The successes at the odds of `success` to `failure`. `trials` may be integers."""
    trials, success, failure = jax.lax.stop_gradient((trials, success, failure))
    n = trials.astype(success.dtype)
    whole = trials.astype(int)
    rarer = jnp.minimum(success, failure)
    count = _count(key, n * jnp.where(rarer > 0, rarer / (success + failure), 0), n, shape)
    rest = jnp.where(whole == largest_count(), whole, whole - count)
    return jnp.where(success <= failure, count, rest)


def multinomial(key: Array, trials: Array, probs: Array, shape: Shape) -> Array:
    """Each outcome in turn takes its binomial share of the trials that are left."""

    def take(left: Array, outcome: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        key, chance, later = outcome
        count = binomial(key, left, chance, later, shape)
        return left - count, count

    probs = jnp.moveaxis(probs, -1, 0)
    whole = jnp.broadcast_to(trials.astype(int), shape)
    outcomes = jax.random.split(key, len(probs) - 1), probs[:-1], jax.lax.cumsum(probs, 0, True)[1:]
    last, counts = jax.lax.scan(take, whole, outcomes)
    counts = jnp.where(whole == largest_count(), whole, jnp.concatenate([counts, last[None]]))
    return jnp.moveaxis(counts, 0, -1)


def _count(key: Array, mean: Array, trials: Array | None, shape: Shape) -> Array:
    """A binomial count whose chance is at most ½, or with no `trials` its Poisson limit."""
    few, many = jax.random.split(key)
    is_many = mean >= _FEW
    counted = _by_waiting(few, jnp.where(is_many, 0, mean), trials, shape)
    # A large count has more digits than its float, so an offset is drawn, and added as an integer.
    offset = by_rejection(_ratio_of_uniforms(mean, trials, shape), many, counted, is_many)
    base = jnp.where(is_many, jnp.floor(mean), 0)
    fits = jnp.maximum(base, base + offset) < float(largest_count())
    return jnp.where(fits, base.astype(int) + offset.astype(int), largest_count())


def _by_waiting(key: Array, mean: Array, trials: Array | None, shape: Shape) -> Array:
    """Each trial succeeds after an exponential time. Count those that meet a deadline."""
    deadline = mean if trials is None else -jnp.log1p(-mean / trials)

    def wait(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        key, count, left = carry
        key, fresh = jax.random.split(key)
        waiting = 1 if trials is None else trials - count
        left -= exponential(fresh, shape, mean.dtype) / waiting
        return key, count + (left > 0), left

    first = key, jnp.zeros(shape, mean.dtype), jnp.broadcast_to(deadline, shape)
    return jax.lax.while_loop(lambda carry: (carry[2] > 0).any(), wait, first)[1]


def _ratio_of_uniforms(
    mean: Array, trials: Array | None, shape: Shape
) -> Callable[[Array], tuple[Array, Array]]:
    """Stadlober's proposals for a count, as offsets from the whole part of its mean."""
    base = jnp.floor(mean)
    fraction, chance = mean - base, 0 if trials is None else mean / trials
    reach = jnp.sqrt(2 / math.e * (mean * (1 - chance) + 0.5)) + 1.5 - math.sqrt(3 / math.e)

    def deviance(count: Array, mean: Array, shortfall: Array) -> Array:
        terms = count_gap(count, mean, jnp.log(mean), shortfall) + log_factorial_gap(count)
        return jnp.where(count < 0, jnp.inf, terms)

    def surprise(offset: Array) -> Array:
        """−log p, up to a constant."""
        successes = deviance(base + offset, mean, fraction - offset)
        if trials is None:
            return successes
        return successes + deviance(trials - base - offset, trials - mean, offset - fraction)

    at_mode = surprise(jnp.floor(fraction + chance))

    def propose(key: Array) -> tuple[Array, Array]:
        (u, v), (_, w) = uniform(key, (2, *shape), mean.dtype)
        offset = jnp.floor(fraction + 0.5 + reach * (v - w) / u)
        return offset, surprise(offset) - at_mode > -2 * jnp.log(u)

    return propose
