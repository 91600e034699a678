"""Spectral potentials on complex Hermitian matrices, against SciPy and a minimum that is known."""

import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose
from scipy import linalg

import dualflat as dfl
from dualflat import potentials
from tests.generated.domains import draw_multipliers

SHARE, QUICK = 0.5, 0


def _entropy(x):
    return np.trace(x @ linalg.logm(x) - x).real


POTENTIALS = {
    "LogDet": (potentials.LogDet(), lambda x: -np.linalg.slogdet(x)[1], lambda x: -linalg.inv(x)),
    "VonNeumann": (potentials.VonNeumann(), _entropy, linalg.logm),
    "unit trace": (potentials.VonNeumann(unit_trace=True), _entropy, linalg.logm),
}


def run(case):
    (potential, value, gradient), rng = case.pick("potential", POTENTIALS), case.rng
    size, has_unit_trace = case.pick("size", [2, 3, 5]), potential.is_constrained
    is_active, multipliers = draw_multipliers(case, size, size - 1)
    frames = np.linalg.qr(rng.normal(size=(3, size, size, 2)) @ [1, 1j])[0]
    values = np.exp(rng.normal(size=(3, size))) * [np.ones(size), np.ones(size), ~is_active]
    values /= values.sum(1, keepdims=True) if has_unit_trace else 1
    x, y, best = frames * values[:, None] @ frames.conj().mT

    tangent = value(y) + np.vdot(gradient(y), x - y).real
    given = case.pick("container", {"array": np.asarray, "list": np.ndarray.tolist})
    assert_allclose(potential(given(np.stack([x, y]))), [value(x), value(y)], atol=1e-9)
    assert_allclose(potential.gradient(given(x)), gradient(x), atol=1e-8)
    assert_allclose(potential.inverse_gradient(given(gradient(x))), x, atol=1e-8)
    assert_allclose(potential.tangent(given(x), y), tangent, atol=1e-8)
    assert_allclose(potential.divergence(given(x), y), value(x) - tangent, atol=1e-8)
    dual = potential.conjugate
    assert_allclose(dual(gradient(x)), np.vdot(gradient(x), x).real - value(x), atol=1e-8)
    assert_allclose(dual.divergence(gradient(y), gradient(x)), value(x) - tangent, atol=1e-8)

    slope = frames[2] * (multipliers + has_unit_trace * rng.normal()) @ frames[2].conj().T
    weights = np.exp(rng.normal(size=(size, size)))

    def excess(p):
        change = p["matrix"] - best
        bowl = jnp.sum(weights * (change.real**2 + change.imag**2)) + (p["other"] - 2) ** 2
        return jnp.vdot(slope, change).real + bowl

    start = {"matrix": given(x), "other": 1.0}
    geometry = {"matrix": potential, "other": potentials.Burg()}
    result = dfl.minimize(excess, start, geometry=geometry, iterates=True, progress=False)
    found = np.asarray(result.params["matrix"])
    assert_allclose(found, found.conj().T, atol=1e-12)
    assert np.linalg.eigvalsh(found)[0] > -1e-12
    assert not has_unit_trace or abs(np.trace(found) - 1) < 1e-12
    assert excess(result.params) < 1e-8
    assert_allclose(result.iterates["matrix"][np.array([0, -1])], [x, found], atol=1e-12)
