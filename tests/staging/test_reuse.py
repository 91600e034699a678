"""A refit reuses the traces that were derived from its model, and never those of another."""

import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose

import dualflat as dfl
from dualflat.staging import predictors, slots

GROUPS = np.arange(60) % 6


def refit(y, groups=GROUPS, unit=1.0):
    """The intercept of a balanced design is the mean, in the unit that the model closes over."""
    units = np.array([unit])

    def model(p, group):
        return dfl.Normal((units * p["mean"])[0] + p["u"][group], jnp.exp(p["noise"]))

    start = {"mean": 0.0, "noise": 0.0, "u": np.zeros(6)}
    return dfl.fit(model, start, groups, y, random="u").params["mean"]


def test_new_rows_need_no_new_analysis_of_the_model(rng, monkeypatch):
    refit(GROUPS + rng.normal(size=60))
    monkeypatch.delattr(slots, "_run")
    monkeypatch.delattr(predictors, "_run_part")
    groups = rng.permutation(GROUPS)
    y = 5 - groups + rng.normal(size=60)
    assert_allclose(refit(y, groups), y.mean(), rtol=1e-6)


def test_a_changed_constant_is_not_read_stale(rng):
    y = GROUPS + rng.normal(size=60)
    for unit in 1.0, 3.0, 1.0:
        assert_allclose(refit(y, unit=unit), y.mean() / unit, rtol=1e-6)
