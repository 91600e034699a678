"""Tensors and distances against values computed to 50 digits."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import dualflat as dfl
from tests.cases import FAMILIES, chart, load, member

ALPHAS = np.array([-1, 0, 0.5, 1])


def having(stem):
    return [family for family in FAMILIES if load(stem, family)]


@pytest.mark.parametrize("family", having("tensors"))
def test_tensors(family):
    for case in load("tensors", family):
        model, flatten = chart(case)
        g, t, unit = dfl.Geometry.from_model(model), flatten("p"), np.sqrt(np.diag(case["metric"]))
        square = np.outer(unit, unit)
        found = [
            ("metric", g.metric(t).dense(), square),
            ("amari_chentsov", g.cubic_tensor(t), square[..., None] * unit),
            (
                "christoffel",
                [g.christoffel(t, np.array(a)) for a in ALPHAS],
                square[..., None] * unit,
            ),
        ]
        if len(t) > 1:
            found.append(
                ("scalar_curvature", [g.scalar_curvature(t, np.array(a)) for a in ALPHAS], 1)
            )
        for name, value, scale in found:
            error = np.abs(np.array(value) - case[name]) / (scale + np.abs(case[name]))
            assert error.max() < (1e-9 if case["regime"] == "ordinary" else 1e-6), (
                case["id"],
                name,
            )


@pytest.mark.parametrize("family", [name for name in having("distances") if name != "student_t"])
def test_distances_both_ways(family):
    for case in load("distances", family):
        p, q = member(case), member(case, "q")
        both = [dfl.fisher_rao_distance(p, q), dfl.fisher_rao_distance(q, p)]
        assert_allclose(both, case["distance"], rtol=1e-6, err_msg=case["id"])
        assert dfl.fisher_rao_distance(p, p) == 0


@pytest.mark.slow
def test_student_distances_with_df_held_and_free():
    """The references hold `df`. Letting it vary shortens the path, by a term of third order."""
    for case in load("distances", "student_t"):
        p, q, held = member(case), member(case, "q"), case["distance"]
        model, flatten = chart(case)
        found = dfl.Geometry.from_model(model).distance(flatten("p"), flatten("q"))
        assert_allclose(found, held, rtol=1e-6, err_msg=case["id"])
        free = dfl.fisher_rao_distance(p, q)
        assert held * (1 - 1e-6 - held**2 / 10) <= free <= held * (1 + 1e-6), case["id"]
        assert_allclose(dfl.fisher_rao_distance(q, p), free, rtol=1e-6)
        assert dfl.fisher_rao_distance(p, p) == 0


@pytest.mark.parametrize(
    "family", ["poisson", "normal", pytest.param("gamma", marks=pytest.mark.jax_version)]
)
def test_the_general_solver_in_the_familiar_coordinates(family):
    cases = load("distances", family)
    ends = np.array([[chart(case)[1](which) for which in "pq"] for case in cases])
    g = dfl.Geometry.from_model(chart(cases[0])[0])
    # One pair at a time, since in a batch every pair would take as long as the hardest.
    distances = [[g.distance(p, q), g.distance(q, p)] for p, q in ends]
    assert_allclose(distances, [[case["distance"]] * 2 for case in cases], rtol=1e-6)
