"""Distances on spheres and hyperbolic spaces in bent charts, against their closed forms.

A space is a quadric: the unit sphere, or the hyperboloid whose last coordinate is time.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose

import dualflat as dfl
from tests.generated.charts import BentChart

SHARE, QUICK = 1, 0
PAIRS = 8
NEAR_A_POLE = 0.05
"""An arc that comes within this angle of a place that its chart omits may be refused."""


class Space(NamedTuple):
    curvature: int
    lift: Callable
    """From plain coordinates to the quadric."""
    project: Callable
    """From the quadric's points, along the last axis, to plain coordinates."""
    poles: tuple[int, ...] = ()
    """The values of the last coordinate at which the chart omits a point of the sphere."""
    is_periodic: bool = False


def stereographic(x, sign):
    return jnp.append(2 * x, 1 - sign * x @ x) / (1 + sign * x @ x)


def central(x, sign):
    return jnp.append(x, 1) / jnp.sqrt(1 + sign * x @ x)


def half_space(x):
    return jnp.append(x[:-1], (x @ x + jnp.array([-1, 1])) / 2) / x[-1]


def mercator(x):
    return jnp.array([jnp.cos(x[0]), jnp.sin(x[0]), jnp.sinh(x[1])]) / jnp.cosh(x[1])


def from_below(p):
    return p[..., :-1] / (1 + p[..., -1:])


def from_centre(p):
    return p[..., :-1] / p[..., -1:]


def to_half_space(p):
    return np.c_[p[:, :-2], np.ones(len(p))] / (p[:, -1:] - p[:, -2:-1])


def to_mercator(p):
    return np.c_[np.arctan2(p[:, 1], p[:, 0]), np.arctanh(p[:, 2])]


SPACES = {
    "stereographic sphere": Space(1, lambda x: stereographic(x, 1), from_below, (-1,)),
    "gnomonic hemisphere": Space(1, lambda x: central(x, 1), from_centre),
    "Mercator's sphere": Space(1, mercator, to_mercator, (-1, 1), is_periodic=True),
    "Poincaré's ball": Space(-1, lambda x: stereographic(x, -1), from_below),
    "Klein's ball": Space(-1, lambda x: central(x, -1), from_centre),
    "half-space": Space(-1, half_space, to_half_space),
    "hyperboloid": Space(-1, lambda x: jnp.append(x, jnp.sqrt(1 + x @ x)), lambda p: p[:, :-1]),
}


def draw_points(case, space, size):
    directions = case.rng.normal(size=(PAIRS, size))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    if space.curvature < 0:
        radii = case.rng.uniform(0, 3, (PAIRS, 1))
        return np.c_[np.sinh(radii) * directions, np.cosh(radii)]
    heights = case.rng.uniform(-1 if space.poles else 0.05, 1, (PAIRS, 1))
    return np.c_[np.sqrt(1 - heights**2) * directions, heights]


def draw_geometry(case, space, chart, signs):
    def metric(lift):
        return lambda t: (lambda slopes: slopes.T * signs @ slopes)(jax.jacfwd(lift)(t))

    def lift(t):
        return space.lift(chart.plain(t))

    def chord(a, b):
        return signs @ (lift(a) - lift(b)) ** 2 / 2

    # A bare metric cannot show that an angle is periodic, so such a space comes as a divergence.
    ways = {"divergence": lambda: dfl.Geometry.from_divergence(chord)}
    if space.is_periodic:
        ambient = dfl.Geometry.from_metric(lambda _: jnp.diag(signs))
        ways["pullback"] = lambda: ambient.pullback(lift)
    else:
        plain = dfl.Geometry.from_metric(metric(space.lift))
        ways["metric"] = lambda: dfl.Geometry.from_metric(metric(lift))
        ways["reparametrized"] = lambda: plain.reparametrize(chart.plain)
    return case.pick("given as", ways)()


def passes_a_pole(space, p, q):
    shares = np.linspace(0, 1, 2001)[:, None]
    arc = (1 - shares) * p + shares * q
    heights = arc[:, -1] / np.linalg.norm(arc, axis=1)
    return any((pole * heights > np.cos(NEAR_A_POLE)).any() for pole in space.poles)


def run(case):
    space = case.pick("space", SPACES, [3, 1, 2, 1, 1, 1, 1])
    size = 2 if space.is_periodic else case.pick("dimension", [2, 3], [3, 1])
    signs = np.append(np.ones(size), space.curvature)
    chart = BentChart(case, size)
    geometry = draw_geometry(case, space, chart, signs)
    p, q = (draw_points(case, space, size) for _ in range(2))
    half_chords = np.sqrt((p - q) ** 2 @ signs) / 2
    exact = 2 * (np.arcsin if space.curvature > 0 else np.arcsinh)(half_chords)
    starts, ends = (chart.bent(space.project(points)) for points in (p, q))
    found = np.array(
        [geometry.distance(*two, throw=False) for two in zip(starts, ends, strict=True)]
    )
    is_refused = np.isnan(found)
    assert_allclose(found[~is_refused], exact[~is_refused], rtol=1e-6)
    # A false refusal comes first, since the first refusal ends the problem.
    for i in sorted(np.flatnonzero(is_refused), key=lambda i: passes_a_pole(space, p[i], q[i])):
        case.note("refused", (is_refused.sum(), p[i], q[i]))
        with case.refusable(dfl.ConvergenceError, lambda i=i: passes_a_pole(space, p[i], q[i])):
            geometry.distance(starts[i], ends[i])
