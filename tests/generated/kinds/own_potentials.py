"""Convex problems under hand-written potentials, with minima inside, on faces and at vertices.

The minimum is planted by the KKT conditions. Each domain has one shape, and all else is data, so a
long run reuses its traces. `python -m tests.generated.against_cvxpy` also gives them to cvxpy.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

import dualflat as dfl
from tests.generated import domains

SHARE, QUICK = 1, 2

SIZE, ORDER = 6, 3
"""The number of parameters, and the order of a symmetric matrix with as many free entries."""
KERNELS = {name: domains.KERNELS[name] for name in ("entropy", "log", "root")}
POLYHEDRA = {
    "orthant": domains.orthant,
    "box": domains.box,
    "simplex": domains.corner,
    "polytope": domains.polytope,
}


class Program(NamedTuple):
    """Minimise slope·d + ‖squares d‖² + Σ (exp r − 1 − r), for d = x − best and r = exponents d."""

    domain: str
    potential: dfl.Potential
    start: np.ndarray
    best: np.ndarray
    slope: np.ndarray
    squares: np.ndarray
    exponents: np.ndarray
    normals: np.ndarray | None = None
    """With `offsets`, a polyhedron's inequalities: normals x + offsets ≥ 0."""
    offsets: np.ndarray | None = None

    def loss(self, x):
        d = (x - self.best).ravel()
        r = self.exponents @ d
        return self.slope.ravel() @ d + jnp.sum((self.squares @ d) ** 2) + jnp.sum(jnp.expm1(r) - r)

    def least_slack(self, x):
        if self.domain == "ball":
            return 1 - x @ x
        if self.domain == "semidefinite":
            return np.linalg.eigvalsh(x)[0]
        return np.min(self.normals @ x + self.offsets)


def polyhedron(case, name):
    domain, kernel = POLYHEDRA[name](case, SIZE), case.pick("kernel", KERNELS)
    offsets = np.asarray(domain.slacks(np.zeros(SIZE)))
    normals = np.stack([domain.slacks(unit) - offsets for unit in np.eye(SIZE)], 1)
    potential = dfl.Potential(lambda x: kernel(normals @ x + offsets).sum())
    return (potential, domain.inside, domain.best, domain.slope), (normals, offsets)


def ball(case, _name):
    (is_active,), (multiplier,) = domains.draw_multipliers(case, 1, 1)
    kernel, points = KERNELS[case.pick("kernel", ["log", "root"])], case.rng.normal(size=(2, SIZE))
    start, best = points / np.linalg.norm(points, axis=1, keepdims=True)
    start, best = start * case.rng.uniform(), best * (1 if is_active else case.rng.uniform())
    return (dfl.Potential(lambda x: kernel(1 - x @ x)), start, best, -multiplier * best), ()


def semidefinite(case, _name):
    is_active, multipliers = domains.draw_multipliers(case, ORDER, ORDER)
    frames = np.linalg.qr(case.rng.normal(size=(2, ORDER, ORDER)))[0]
    values = np.exp(case.rng.normal(size=(2, ORDER))) * [np.ones(ORDER), ~is_active]
    start, best = frames * values[:, None] @ frames.mT
    potential = dfl.Potential(lambda x: -jnp.log(jnp.linalg.cholesky(x).diagonal()).sum(), ndim=2)
    return (potential, start, best, frames[1] * multipliers @ frames[1].T), ()


def draw(case):
    shapes = dict.fromkeys(POLYHEDRA, polyhedron) | {"ball": ball, "semidefinite": semidefinite}
    name = case.pick("domain", list(shapes))
    (potential, start, best, slope), faces = shapes[name](case, name)
    weights = {"quadratic": (1, 0), "exponential": (0, 0.5), "both": (1, 0.5), "linear": (0, 0)}
    roots = np.geomspace(1, case.pick("least root", [1, 0.1, 1e-2]), best.size)
    roots[best.size // 2 :] *= not case.flag("deficient rank", 0.15)
    rotations = np.linalg.qr(case.rng.normal(size=(2, best.size, best.size)))[0]
    # A linear loss with no slope is constant, which `minimize` reports as a plateau.
    weights = np.reshape(case.pick("loss", weights, [3, 3, 3, slope.any()]), (2, 1, 1))
    return Program(
        name, potential, start, best, slope, *(weights * roots[:, None] * rotations), *faces
    )


def run(case):
    program = draw(case)
    result = dfl.minimize(program.loss, program.start, geometry=program.potential, progress=False)
    case.note("minimum found", float(result.loss))
    assert program.least_slack(np.asarray(result.params)) >= -1e-13, f"{result.params} is outside."
    assert abs(result.loss) <= 1e-10, f"The loss is {result.loss}, and its minimum is 0."
