"""Dually flat structure recovered from bent charts, against the families' closed forms.

A family is written here by its θ, η and ψ, in NumPy. Curved geometries must be refused.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import betaln, digamma, gammaln, logsumexp, softmax

import dualflat as dfl
from tests.generated.charts import BentChart

SHARE, QUICK = 1, 0
POINTS = 6


class Family(NamedTuple):
    size: int
    model: Callable
    exact: Callable
    """From positive plain coordinates to θ, η and ψ."""


def normal(x):
    mean, variance = x[0], x[1] ** 2
    psi = mean**2 / variance / 2 + np.log(x[1])
    return [mean / variance, -0.5 / variance], [mean, mean**2 + variance], psi


def gamma(x):
    eta = [digamma(x[0]) - np.log(x[1]), x[0] / x[1]]
    return [x[0], -x[1]], eta, gammaln(x[0]) - x[0] * np.log(x[1])


def categorical(x):
    logits = np.append(np.log(x), 0)
    return logits[:-1], softmax(logits)[:-1], logsumexp(logits)


FAMILIES = {
    "normal": Family(2, lambda x: dfl.Normal(*x), normal),
    "gamma": Family(2, lambda x: dfl.Gamma(*x), gamma),
    "beta": Family(
        2, lambda x: dfl.Beta(*x), lambda x: (x, digamma(x) - digamma(sum(x)), betaln(*x))
    ),
    "categorical": Family(
        3, lambda x: dfl.Categorical(logits=jnp.append(jnp.log(x), 0)), categorical
    ),
    "poisson": Family(1, lambda x: dfl.Poisson(x[0]), lambda x: (np.log(x), x, x[0])),
}


def draw_geometry(case, model, chart):
    def bent(t):
        return model(chart.plain(t))

    ways = {
        "model": lambda: dfl.Geometry.from_model(bent),
        "divergence": lambda: dfl.Geometry.from_divergence(lambda a, b: dfl.kl(bent(a), bent(b))),
        "potential": lambda: dfl.Geometry.from_potential(
            model(np.ones(len(chart.units))).potential
        ).reparametrize(lambda t: bent(t).natural),
    }
    return case.pick("given as", ways)()


def run_flat(case):
    family = case.pick("family", FAMILIES)
    chart = BentChart(case, family.size)
    plain = np.exp(case.rng.uniform(-2, 2, (POINTS, family.size)))
    theta, eta, psi = map(np.array, zip(*map(family.exact, plain), strict=True))
    t = chart.bent(plain)
    flat = draw_geometry(case, family.model, chart).dually_flat(t[0])

    after = np.roll(np.arange(POINTS), 1)
    kl = psi[after] - psi - np.sum(eta * (theta[after] - theta), axis=1)
    assert_allclose([flat.divergence(*two) for two in zip(t, t[after], strict=True)], kl, rtol=1e-6)

    # The frame at the base, by differences in the plain coordinates, fixes both affine maps.
    def slope(step):
        above, below = (np.array(family.exact(plain[0] + s * step)[0]) for s in (1, -1))
        return (above - below) / (2 * step.sum())

    frame = np.array([slope(step) for step in np.diag(1e-5 * plain[0])]).T
    frame = frame @ np.asarray(jax.jacfwd(chart.plain)(t[0]))
    found_theta, found_eta = (np.array([*map(f, t)]) for f in (flat.natural, flat.expectation))
    for found, exact in [
        (found_theta @ frame.T, theta - theta[0]),
        (found_eta @ np.linalg.inv(frame), eta - eta[0]),
    ]:
        assert_allclose(found, exact, atol=1e-6 * np.abs(exact).max())


def run_curved(case):
    """Normals on a surface whose third parameter is constant up to an edge, and then bends."""
    chart, height = BentChart(case, 2), case.magnitude("height", 1e-2, 1)

    def model(t):
        x = chart.plain(t)
        return dfl.Normal(jnp.append(x, height * jnp.maximum(x[0], 0) ** 5 * jnp.cos(x[1])), 1.0)

    geometry = dfl.Geometry.from_model(model)
    base, beyond = chart.bent(case.rng.uniform(0.5, 1.5, (2, 2)) * [[-1], [1]])
    with pytest.raises(dfl.DomainError, match=r"not dually flat: at .* its curvature"):
        geometry.dually_flat(beyond)
    flat = geometry.dually_flat(base)
    with pytest.raises(dfl.DomainError, match=r"not dually flat: at .* its curvature"):
        flat.natural(beyond)


def run(case):
    (run_curved if case.flag("curved", 0.2) else run_flat)(case)
