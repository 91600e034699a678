"""`fit_posterior` and `resample`, on posteriors whose moments and evidence are known.

The references are closed forms, or quadrature over the one unknown that is not Gaussian given the
others. A refusal is true only for a funnel that no step size suits: one whose width varies by more
than a factor of 8 over the central 99% of its mass.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from scipy import special, stats

import dualflat as dfl

SHARE = 1
QUICK = 1

COUNT = 4000
DEEP = 8


class Problem(NamedTuple):
    log_density: Callable
    mean: np.ndarray
    variance: np.ndarray
    log_evidence: float = 0
    depth: float = 1
    """The ratio of a funnel's greatest width to its least."""


def rotation(rng, size):
    return np.linalg.qr(rng.normal(size=(size, size)))[0]


def modes(case):
    """Draw separated Gaussians. The first is at the start, and may have little of the mass."""
    rng, size, count = case.rng, case.pick("size", [1, 2, 5, 20]), case.pick("modes", [2, 3])
    weights = case.note("weights", rng.dirichlet(np.ones(count)))
    directions = rng.normal(size=(count, size))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    means = case.magnitude("distance", 4, 100) * np.arange(count)[:, None] * directions
    scales = np.exp(rng.uniform(-0.4, 0.4, (count, size)))
    axes = np.array([rotation(rng, size) for _ in range(count)])

    def log_density(z):
        white = jnp.einsum("kij,ki->kj", axes, z - means)
        return jax.nn.logsumexp(norm.logpdf(white, 0, scales).sum(1) + np.log(weights))

    mean, within = weights @ means, np.einsum("kij,kj->ki", axes**2, scales**2)
    return Problem(log_density, mean, weights @ (within + (means - mean) ** 2))


def skewed(case):
    """Draw a rotation of the logarithms of gamma variables, perhaps with its mirror image."""
    rng, size = case.rng, case.pick("size", [1, 3, 10, 60])
    shapes = case.magnitude("shape", 0.7, 30) * rng.uniform(1, 2, size)
    axes = rotation(rng, size) * np.exp(rng.uniform(-1, 1, size))
    inverse, weight = np.linalg.inv(axes), case.pick("mirror's weight", [0, 0.1, 0.9], [2, 1, 1])
    variance, shift = axes**2 @ special.polygamma(1, shapes), 30 * axes[:, 0]
    mean = axes @ special.digamma(shapes) + shift

    def one(z):
        logs = inverse @ (z - shift)
        return jnp.sum(shapes * logs - jnp.exp(logs) - special.gammaln(shapes))

    def both(z):
        return jnp.logaddexp(one(z) + np.log1p(-weight), one(-z) + np.log(weight))

    variance += 4 * weight * (1 - weight) * mean**2
    volume = np.linalg.slogdet(axes)[1]
    return Problem(both if weight else one, (1 - 2 * weight) * mean, variance, volume)


def tails(case):
    """Draw a multivariate Student t whose axes differ in length."""
    size, freedom = case.pick("size", [1, 3, 30]), case.magnitude("freedom", 5, 30)
    axes = rotation(case.rng, size) * np.exp(case.rng.uniform(-1.5, 1.5, size))
    inverse, variance = np.linalg.inv(axes), np.sum(axes**2, 1) * freedom / (freedom - 2)
    peak = stats.multivariate_t(shape=axes @ axes.T, df=freedom).logpdf(np.zeros(size))

    def log_density(z):
        return peak - (freedom + size) / 2 * jnp.log1p(jnp.sum((inverse @ z) ** 2) / freedom)

    return Problem(log_density, np.zeros(size), variance)


def funnel(case):
    """Draw Neal's funnel, with a mild or a deep neck."""
    size, spread = case.pick("size", [2, 5, 20]), case.magnitude("spread", 0.1, 1.2)

    def log_density(z):
        return norm.logpdf(z[0], 0, spread) + norm.logpdf(z[1:], 0, jnp.exp(z[0])).sum()

    variance = np.r_[spread**2, np.full(size - 1, np.exp(2 * spread**2))]
    return Problem(log_density, np.zeros(size), variance, 0, np.exp(2 * 2.576 * spread))


def groups(case):
    """Draw group means with a common prior, whose log-scale is unknown, in either form."""
    rng, count = case.rng, case.pick("groups", [5, 20, 60])
    is_centred, errors = case.flag("centred"), rng.uniform(0.5, 2, count)
    y = rng.normal(0, np.hypot(errors, case.magnitude("scale", 0.3, 5)))
    prior = case.pick("prior of the log-scale", [(0, 0.5), (0, 1), (-1, 1.5)])

    def log_density(z):
        scale = jnp.exp(z[0])
        own, effects = (scale, z[1:]) if is_centred else (1, scale * z[1:])
        terms = norm.logpdf(z[1:], 0, own) + norm.logpdf(y, effects, errors)
        return norm.logpdf(z[0], *prior) + terms.sum()

    logs, step = np.linspace(-12, 8, 4001, retstep=True)
    scales = np.exp(logs)[:, None]
    terms = stats.norm.logpdf(y, 0, np.hypot(errors, scales)).sum(1)
    terms += stats.norm.logpdf(logs, *prior)
    weights, shrinkage = special.softmax(terms), scales**2 / (scales**2 + errors**2)
    unit = 1 if is_centred else scales
    means, widths = np.c_[logs, shrinkage * y / unit], shrinkage**0.5 * errors / unit
    mean = weights @ means
    variance = weights @ ((means - mean) ** 2 + np.c_[0 * logs, widths**2])
    ends = widths[np.searchsorted(np.cumsum(weights), [0.005, 0.995])]
    depth = np.exp(abs(np.log(ends[0] / ends[1])).max())
    return Problem(log_density, mean, variance, special.logsumexp(terms) + np.log(step), depth)


def run(case):
    problem = case.pick(
        "shape of posterior", {f.__name__: f for f in (skewed, modes, tails, funnel, groups)}
    )(case)
    size = len(problem.mean)
    unit = case.magnitude("unit", 0.1, 10)
    full = dfl.MultivariateNormal(np.zeros(size), unit**2 * np.eye(size))
    start = case.pick("start", {"full": full, "diagonal": dfl.Normal(np.zeros(size), unit)})
    first, second = jax.random.split(jax.random.key(case.rng.integers(2**31)))
    with case.refusable(dfl.ConvergenceError, lambda: case.note("depth", problem.depth) > DEEP):
        posterior = dfl.fit_posterior(
            lambda z: problem.log_density(z / unit), start, key=first, progress=False
        )
        result = posterior.resample(second, COUNT)
    case.note("result", repr(result))
    draws, deviation = np.asarray(result.draws) / unit, problem.variance**0.5
    # A standard deviation is known less well where a rare mode or a long tail makes up most of it.
    noise = np.std(((draws - problem.mean) / deviation) ** 2, 0) / 2 / result.effective_size**0.5
    shift = case.note("shift", float(np.max(abs(draws.mean(0) - problem.mean) / deviation)))
    ratios = draws.std(0) / deviation
    assert shift < 0.1, shift
    assert np.all(abs(ratios - 1) < np.maximum(0.15, 4 * noise)), (ratios.min(), ratios.max())
    gap = result.log_evidence - problem.log_evidence - size * np.log(unit)
    assert abs(gap) < 0.03 + 4 * result.log_evidence_stderr, gap
