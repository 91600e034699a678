"""Steps of `trust_region` in bent charts, against a KL divergence that is summed with NumPy."""

from itertools import combinations, product

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose
from scipy.special import log_softmax

import dualflat as dfl
from tests.generated.charts import BentChart

SHARE, QUICK = 1, 0
STEPS = 6
STATES = np.array(list(product([0.0, 1.0], repeat=3)))
FEATURES = np.column_stack([STATES, *(a * b for a, b in combinations(STATES.T, 2))])


def boltzmann_kl(a, b):
    old, new = log_softmax(FEATURES @ a), log_softmax(FEATURES @ b)
    return np.exp(old) @ (old - new)


def normal_kl(a, b):
    return np.log(b[1] / a[1]) + (a[1] ** 2 + (a[0] - b[0]) ** 2) / (2 * b[1] ** 2) - 0.5


MODELS = {
    "Boltzmann machine": (6, lambda x: dfl.Categorical(logits=FEATURES @ x), boltzmann_kl),
    "normal": (2, lambda x: dfl.Normal(*x), normal_kl),
    "counts": (3, dfl.Poisson, lambda a, b: np.sum(a * np.log(a / b) - a + b)),
}


def run(case):
    size, model, exact_kl = case.pick("model", MODELS)
    chart, limit = BentChart(case, size), case.magnitude("limit", 1e-5, 1)
    path = case.pick("path", ["straight", "geodesic"], [3, 1])
    rate = case.pick("learning rate", [None, 0.1], [3, 1])
    geometry = dfl.Geometry.from_model(lambda t: model(chart.plain(t)))
    optimizer = dfl.trust_region(geometry, limit, path=path, learning_rate=rate)
    for _ in range(STEPS):
        plain = np.exp(case.rng.uniform(-1, 1, size))
        t = jnp.asarray(chart.bent(plain))
        gradient = jax.grad(lambda t: case.rng.normal(size=size) @ chart.plain(t))(t)
        change, state = optimizer.update(gradient, optimizer.init(t), t)
        used = exact_kl(plain, np.asarray(chart.plain(t + change)))
        assert not state.failed
        assert_allclose(state.divergence, used, rtol=1e-6, atol=1e-14)
        assert used <= limit
        if used >= 0.989 * limit or (rate and np.isclose(state.step_size, rate, rtol=1e-12)):
            continue
        # Otherwise the limit must be out of reach, at the longest step that is allowed.
        assert_allclose(
            state.step_size**2 * gradient @ geometry.metric(t).solve(gradient) / 2, limit, rtol=1e-5
        )
        if path == "straight":
            assert exact_kl(plain, np.asarray(chart.plain(t + 16 * change))) < limit
