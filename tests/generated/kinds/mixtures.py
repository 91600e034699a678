"""`fit_mixture` on clusters of five families, judged by SciPy's densities and a plain step of EM.

The reported likelihood and responsibilities must be SciPy's, and a step of EM must gain nothing.
Where the clusters are far apart, the fit must also be at least as likely as the true mixture.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import dualflat as dfl

SHARE, QUICK = 1, 1

ROWS, COLUMNS = 300, 3


class Family(NamedTuple):
    """A family of components. A component is a tuple of parameters, in the library's order."""

    cls: type
    component: Callable
    """Maps a generator and a position on a line to a component. Positions 1 apart overlap."""
    draw: Callable
    log_density: Callable
    estimate: Callable
    """Maps rows and their weights, which sum to 1, to the likeliest component."""


def tilted_gaussian(rng, position):
    root = np.linalg.qr(rng.normal(size=(COLUMNS, COLUMNS)))[0] * rng.uniform(0.2, 1, COLUMNS)
    return position + rng.normal(size=COLUMNS), root @ root.T


def gamma_estimate(x, w):
    gap = np.log(w @ x) - w @ np.log(x)
    shape = optimize.brentq(lambda a: np.log(a) - special.digamma(a) - gap, 0.4 / gap, 1.1 / gap)
    return shape, shape / (w @ x)


FAMILIES = {
    "full Gaussian": Family(
        dfl.MultivariateNormal,
        tilted_gaussian,
        lambda rng, loc, covariance: rng.multivariate_normal(loc, covariance),
        stats.multivariate_normal.logpdf,
        lambda x, w: (w @ x, np.cov(x.T, aweights=w, bias=True)),
    ),
    "diagonal Gaussian": Family(
        dfl.Normal,
        lambda rng, position: (position + rng.normal(size=COLUMNS), rng.uniform(0.2, 1, COLUMNS)),
        lambda rng, loc, scale: rng.normal(loc, scale),
        lambda x, loc, scale: stats.norm.logpdf(x, loc, scale).sum(1),
        lambda x, w: (w @ x, np.sqrt(w @ (x - w @ x) ** 2)),
    ),
    "Poisson": Family(
        dfl.Poisson,
        lambda rng, position: ((rng.uniform(1, 2) + position / 2) ** 2,),
        lambda rng, rate: rng.poisson(rate),
        stats.poisson.logpmf,
        lambda x, w: (w @ x,),
    ),
    "gamma": Family(
        dfl.Gamma,
        lambda rng, position: (shape := rng.uniform(25, 200), shape / np.exp(position / 5)),
        lambda rng, shape, rate: rng.gamma(shape, 1 / rate),
        lambda x, shape, rate: stats.gamma.logpdf(x, shape, scale=1 / rate),
        gamma_estimate,
    ),
    "latent classes": Family(
        dfl.Bernoulli,
        lambda rng, _: (rng.choice([0.1, 0.9], 16),),
        lambda rng, probs: 1.0 * (rng.random(16) < probs),
        lambda x, probs: stats.bernoulli.logpmf(x, probs).sum(1),
        lambda x, w: (np.clip(w @ x, 0, 1),),
    ),
}


def run(case):
    rng, family = case.rng, case.pick("family", FAMILIES)
    count, is_separated = case.pick("components", [1, 2, 3, 6]), case.flag("separated")
    truth = [family.component(rng, k * (12 if is_separated else 2)) for k in range(count)]
    sizes = 15 + rng.multinomial(ROWS - 15 * count, rng.dirichlet(np.ones(count)))
    x = np.array(
        [family.draw(rng, *truth[k]) for k in rng.permutation(np.repeat(range(count), sizes))]
    )
    weights = rng.integers(1, 4, ROWS) if case.flag("weights", 0.3) else np.ones(ROWS)
    is_hard = case.flag("hard", 0.2)
    options = {"data": x, "weights": weights if weights.max() > 1 else None}
    if case.flag("batches", 0.2):
        options = {"batches": list(zip(np.split(x, 3), np.split(weights, 3), strict=True))}
    options |= {"restarts": case.pick("restarts", [None, 1, 4], [3, 1, 1]), "hard": is_hard}
    key = jax.random.key(rng.integers(2**31))
    result = dfl.fit_mixture(family.cls, components=count, key=key, progress=False, **options)

    def log_densities(components):
        return np.transpose([family.log_density(x, *component) for component in components])

    def log_likelihood(shares, components):
        return weights @ special.logsumexp(log_densities(components), 1, shares)

    shares, *parameters = map(np.asarray, jax.tree.leaves(result.params))
    if family.cls is dfl.Bernoulli:
        parameters = [np.asarray(result.params.components.mean)]
    if result.collapsed.any() or result.empty.any():
        assert "collapsed" in result.message or "empty" in result.message
        case.give_up("The likelihood has no maximum here.")
    fitted = list(zip(*parameters, strict=True))
    best, logs = log_likelihood(shares, fitted), log_densities(fitted)
    soft = special.softmax(logs + np.log(shares), 1)
    responsibilities = np.eye(count)[logs.argmax(1)] if is_hard else soft
    assert_allclose(result.log_likelihood, best, rtol=1e-9)
    assert_allclose(result.responsibilities(x), responsibilities, atol=1e-8)

    masses = weights * responsibilities.T
    stepped = [family.estimate(x, row / row.sum()) for row in masses]
    assert abs(log_likelihood(masses.sum(1) / weights.sum(), stepped) - best) < 1e-3
    if is_separated and not is_hard:
        assert best > log_likelihood(sizes / ROWS, truth)
