"""`minimize` on convex problems whose minimum, or lack of one, is known by construction."""

import sys
from contextlib import nullcontext
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import dualflat as dfl
from dualflat import potentials
from dualflat.solve.spaces.natural import MAX_DENSE_DIMENSION
from tests.generated.domains import DOMAINS
from tests.generated.estimates import check_path

SHARE = 3
QUICK = 4

EPS = np.finfo(float).eps
BOWLS = {
    "square": lambda r: r**2,
    "exponential": lambda r: jnp.expm1(r) - r,
    "pseudo-Huber": lambda r: r**2 / (1 + jnp.sqrt(1 + r**2)),
    "quartic": lambda r: r**2 + r**4,
}
TAILS = {
    "linear": lambda t: -t,
    "logarithm": lambda t: -jnp.log(t + jnp.hypot(1, t)),
    "exponential": lambda t: jnp.exp(-t),
    "power": lambda t: 1 / (t + jnp.hypot(1, t)),
}
"""Functions that fall for ever."""
LARGE = ["whole space", "orthant", "box", "simplex", "own orthant", "own box", "own ball"]


class Loss(NamedTuple):
    """offset + unit × excess(u), where u has the entries of all domains in their own units."""

    excess: object
    unit: np.ndarray
    offset: np.ndarray
    has_minimum: bool
    is_constant: bool


def joined(arrays):
    return np.concatenate([np.ravel(array) for array in arrays])


def draw_domains(case):
    if case.flag("large", 0.01):
        size = case.pick("size", [MAX_DENSE_DIMENSION, MAX_DENSE_DIMENSION + 1])
        return [DOMAINS[case.pick("domain", LARGE)](case, size)]
    size = case.pick("size", [1, 3, 8], [1, 4, 2])
    first = case.pick("domain", DOMAINS, [3, 3, 2, 2, 2, 1, 1, 1, 2, 1, 2])(case, size)
    if isinstance(first.geometry, dfl.Geometry) or not case.flag("two leaves", 0.1):
        return [first]
    case.choices = {"first leaf": case.choices}
    second = DOMAINS[case.pick("domain", list(DOMAINS)[:-1])](case, 3)
    return [d._replace(geometry=d.geometry or potentials.Euclidean()) for d in (first, second)]


def draw_loss(case, domains):
    rng, best = case.rng, joined(d.best for d in domains)
    slope, size = joined(d.slope for d in domains), best.size
    rotation = np.linalg.qr(rng.normal(size=(size, size)))[0]
    roots = np.geomspace(1, case.pick("least root", [1, 0.1, 1e-2]), size)
    rank = case.pick("rank", {"full": size, "deficient": size // 2, "linear": 0}, [8, 1, 1])
    design, bowl = (roots * (np.arange(size) < rank))[:, None] * rotation, case.pick("bowl", BOWLS)
    away, tail = np.zeros(size), lambda t: 0
    if domains[0].recession is not None and case.flag("no minimum", 0.2):
        away[: domains[0].best.size], tail = domains[0].recession, case.pick("tail", TAILS)
        design -= np.outer(design @ away, away)

    def excess(u):
        return slope @ (u - best) + bowl(design @ (u - best)).sum() + tail(away @ (u - best))

    unit = np.array([case.pick("loss's unit", [1, 1, 1e-9, 1e9])], float)
    offset = unit * case.pick("loss's offset", [0, 1, -30, 1e4])
    return Loss(
        excess, unit, offset, not away.any(), not (away.any() or slope.any() or design.any())
    )


def draw_start(case, domain):
    """Inside, near the minimum, or near a face that the minimum need not lie on."""
    place = case.pick("start", ["inside", "near the minimum", "near the edge"], [4, 1, 1])
    start = domain.inside
    if place == "near the minimum":
        start = domain.best + 1e-6 * (start - domain.best)
    if place == "near the edge":
        step = start - domain.best
        for length in 2.0 ** -np.arange(1, 27):
            if np.min(domain.slacks(start + length * step)) > -1e-12 * (not domain.takes_paths):
                start = start + length * step
    return domain.shift + domain.units * start


def draw_options(case, domains, loss):
    options = {}
    if case.flag("trust region", 0.1) and isinstance(domains[0].geometry, dfl.Geometry):
        options["max_divergence"] = 1.0
    if case.flag("tolerance", 0.1):
        options["tolerance"] = float(1e-6 * loss.unit[0])
    if case.flag("first order", 0.05):
        options |= {"second_order": False, "max_steps": 1000}
    if all(d.takes_paths for d in domains) and case.flag("natural gradient", 0.15):
        paths = [{"path": path} for path in ("straight", "geodesic", "e", "m")]
        free = [{"matrix_free": True}, {"matrix_free": True, "alpha": -1}]
        options |= case.pick("path", paths + free)
    return case.note("options", options)


def draw_container(case, count):
    """Functions that put one value for each domain into a pytree, and take them out."""
    containers = {
        "dict": (lambda a: dict(zip("ab", a, strict=False)), lambda tree: list(tree.values())),
        "tuple": (tuple, list),
    }
    if count == 1:
        containers["array"] = (lambda a: a[0], lambda array: [array])
    return case.pick("container", containers, [1, 1, 8][: len(containers)])


def solve(case, loss, start, options):
    route = case.pick("route", ["plain", "compiled", "jit"], [98, 1, 1])
    if route == "jit":
        result = jax.jit(lambda x: dfl.minimize(loss, x, throw=False, **options))(start)
        if not result.converged:
            is_endless = result.status == dfl.Status.NO_OPTIMUM
            error = dfl.NoOptimumError if is_endless else dfl.ConvergenceError
            raise error(dfl.Cause(int(result.cause)).name, result)
        return result
    with dfl.always_compile() if route == "compiled" else nullcontext():
        has_path = case.aside("iterates", 0.2)
        result = dfl.minimize(loss, start, iterates=has_path, progress=False, **options)
    if has_path:
        check_path(result, start)
    return result


def run(case):
    domains = draw_domains(case)
    loss, geometry = draw_loss(case, domains), domains[0].geometry
    is_open = isinstance(geometry, dfl.Geometry)
    wrap, unwrap = (
        (lambda a: a[0], lambda x: [x]) if is_open else draw_container(case, len(domains))
    )
    if geometry is not None:
        geometry = wrap([d.geometry for d in domains])
    options = draw_options(case, domains, loss)

    def points(params):
        return [(x - d.shift) / d.units for x, d in zip(unwrap(params), domains, strict=True)]

    def function(params):
        flat = jnp.concatenate([u.ravel() for u in points(params)])
        return jnp.sum(loss.offset + loss.unit * loss.excess(flat))

    def has_no_minimum():
        return not loss.has_minimum or (is_open and not domains[0].best.all())

    def is_true_stall():
        """The limits of steps and of rounding are true refusals if there is no minimum to reach."""
        is_limit = sys.exception().result.cause in (dfl.Cause.MAX_STEPS, dfl.Cause.ROUNDING)
        return has_no_minimum() if is_limit else loss.is_constant

    start = wrap([draw_start(case, d) for d in domains])
    stall = case.refusable(dfl.ConvergenceError, is_true_stall)
    with stall, case.refusable(dfl.NoOptimumError, has_no_minimum):
        result = solve(case, function, start, options | {"geometry": geometry})
    assert loss.has_minimum, f"It converged at {result.params}, though no minimum exists."
    check(result, points(jax.tree.map(np.asarray, result.params)), domains, loss, options)


def check(result, points, domains, loss, options):
    """The point is feasible, and its loss is the least to 11 digits or within the stated gap."""
    found, slope = joined(points), joined(d.slope for d in domains)
    shifts = joined(np.broadcast_to(d.shift / d.units, d.best.shape) for d in domains)
    sizes = 1 + abs(found) + abs(shifts)
    for u, domain in zip(points, domains, strict=True):
        assert np.min(domain.slacks(u)) >= -100 * EPS * sizes.sum(), f"{u} is outside."
    excess = float(loss.excess(found))
    (unit,), (offset,) = loss.unit, loss.offset / loss.unit
    rounding = 1e3 * EPS * (abs(offset) + (1e-3 + abs(slope)) @ sizes)
    np.testing.assert_allclose(result.loss / unit, offset + excess, rtol=0, atol=rounding)
    gap = float(result.gap) / unit
    assert excess <= gap + rounding, f"The loss is {excess} too high, with a gap of {gap}."
    asked = options.get("tolerance", 1e-9 * unit * (1 + abs(slope).sum())) / unit
    allowed = rounding + (asked if gap < np.inf else 1e-11)
    assert excess <= allowed, f"The loss is {excess} too high. {allowed} is allowed."
