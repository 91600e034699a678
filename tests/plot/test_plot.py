"""What is drawn against closed forms, text that stays text, and an import that changes nothing."""

import dataclasses
import subprocess
import sys

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.contour import ContourSet
from numpy.testing import assert_allclose
from scipy import stats

import dualflat as dfl
from dualflat import plot

P, Q = dfl.Normal(-2, 0.7), dfl.Normal(2, 1.3)
CHANCES = np.array([[0.68, 0.3, 0.02], [0.1, 0.2, 0.7]])
# Two independent counts, whose rates are exp(θ). The library has no closed form for them.
Counts = dfl.exponential_family(
    lambda x: x, log_partition=lambda theta: jnp.exp(theta).sum(), event_shape=(2,)
)
FLAT = dfl.Geometry.from_potential(dfl.potentials.Euclidean())
SHEARED = dfl.Geometry.from_model(lambda t: dfl.Normal(t[0] * t[1], t[1]))


@pytest.fixture(autouse=True)
def _closed_figures_and_unchanged_settings():
    plt.switch_backend("agg")
    before = dict(plt.rcParams)
    yield
    plt.close("all")
    assert dict(plt.rcParams) == before


def drawn(ax):
    """The points of each line in the legend, by its text."""
    lines = {line.get_label(): line.get_xydata() for line in ax.lines}
    labels = [text.get_text() for text in ax.get_legend().get_texts()] if ax.get_legend() else lines
    return {label: lines[label][~np.isnan(lines[label]).any(1)] for label in labels}


def contours(ax):
    sets = [c for c in ax.collections if isinstance(c, ContourSet) and not c.filled]
    return [
        (level, path) for c in sets for level, path in zip(c.levels, c.get_paths(), strict=True)
    ]


def loc_and_scale(p):
    return p.loc, p.scale


def kl(a, b):
    return dfl.kl(dfl.Normal(*a), dfl.Normal(*b))


def exact_kl(a, b):
    return np.log(b[1] / a[1]) + (a[1] ** 2 + (a[0] - b[0]) ** 2) / (2 * b[1] ** 2) - 0.5


def test_ellipses():
    (ring,) = drawn(plot.fisher_ellipses(SHEARED, [[3, 2]], 0.1)).values()
    u, v = (ring - [3, 2]).T
    assert_allclose(((2 * u + 3 * v) ** 2 + 2 * v**2) / 2**2 / 2, 0.1)


def test_circles_look_round_unless_the_units_differ():
    ax = plot.fisher_ellipses(FLAT, [[0, 0], [9, 0]])
    ax.figure.draw_without_rendering()
    (outline,) = drawn(ax).values()
    assert_allclose(*np.ptp(ax.transData.transform(outline[:121]), axis=0))
    assert (
        plot.fisher_ellipses(
            FLAT.reparametrize(lambda s: s / np.array([1, 1e3])), [0, 0]
        ).get_aspect()
        == "auto"
    )


def test_the_legend_is_clear_of_a_full_lattice():
    ax = plot.fisher_ellipses(FLAT, np.indices((9, 9)).T, 0.1)
    ax.figure.draw_without_rendering()
    (outline,) = drawn(ax).values()
    assert not ax.get_legend().get_window_extent().count_contains(ax.transData.transform(outline))


@pytest.mark.parametrize("level", [1e-9, 0.3])
def test_balls_of_any_size(level):
    ax = plot.divergence_balls(kl, [0, 1], level, window=[(-4, 4), (-1, 4)])
    ((_, path),) = contours(ax)
    assert_allclose(exact_kl([0, 1], path.vertices.T), level, rtol=0.01)
    assert_allclose(path.vertices[0], path.vertices[-1])
    assert any(any(c.hatches) for c in ax.collections)


def test_a_ball_that_is_a_sliver():
    def sheared(a, b):
        return 1e8 * (b - a).sum() ** 2 + (b - a)[0] ** 2

    ((_, path),) = contours(plot.divergence_balls(sheared, [0, 0], 1, window=[(-3, 2), (-2, 2)]))
    assert_allclose([sheared(0, t) for t in path.vertices], 1, rtol=0.01)
    assert_allclose(path.vertices[0], path.vertices[-1])


def test_a_ball_stays_open_where_it_leaves_the_window():
    ((_, path),) = contours(plot.divergence_balls(kl, [0, 1], 1, window=[(-4, 4), (0, 2)]))
    assert_allclose(exact_kl([0, 1], path.vertices.T), 1, rtol=0.01)
    assert_allclose(path.vertices[[0, -1], 1], 2)


def test_geodesics_of_normals():
    ax = plot.geodesics(P, Q, loc_and_scale, alphas=[1, 0.5, 0, -1])
    for alpha, points in zip([1, 0.5, 0, -1], drawn(ax).values(), strict=True):
        assert_allclose(points[[0, -1]], [[-2, 0.7], [2, 1.3]])
        # For the scale s as a function of the mean, a geodesic has s s″ + s′² = (α − 1)/2.
        scale = np.polynomial.Chebyshev.fit(*points[np.abs(points[:, 0]) < 1].T, 14)
        assert_allclose(
            scale(0) * scale.deriv(2)(0) + scale.deriv()(0) ** 2, (alpha - 1) / 2, atol=1e-5
        )
    looks = {(line.get_color(), line.get_linestyle()) for line in ax.lines[:4]}
    assert len({color for color, _ in looks}) == len({dashes for _, dashes in looks}) == 4


def crookedness(points):
    values = np.linalg.svd(points - points[0], compute_uv=False)
    return values[1] / values[0]


def test_each_geodesic_is_straight_in_its_own_chart_and_resolved_in_the_other():
    panels = plot.dual_geodesics(dfl.Normal(0, 0.001), dfl.Normal(5, 10), alphas=[1, -1])
    (e_in_theta, _), (e_in_eta, m_in_eta) = ([*drawn(ax).values()][:2] for ax in panels)
    assert max(crookedness(e_in_theta), crookedness(m_in_eta)) < 1e-12
    assert_allclose(m_in_eta[-1], [5, 125])
    assert np.diff(e_in_eta[:, 0]).max() < 0.2


def test_a_numerical_geodesic():
    ax = plot.geodesics(Counts([0, 1]), Counts([2, -1]), lambda p: p.natural.T, alphas=0.5)
    (theta,) = drawn(ax).values()
    assert crookedness(np.exp(theta / 4)) < 1e-7 < 0.01 < crookedness(theta)


def test_geodesics_and_dual_transport_in_any_geometry():
    counts = dfl.Geometry.from_potential(Counts([0, 1]).potential)
    (theta,) = drawn(plot.geometry_geodesics(counts, [0, 1], [2, -1], alphas=-1)).values()
    assert crookedness(np.exp(theta)) < 1e-7 < 0.01 < crookedness(theta)
    _, right = plot.dual_transport(counts, [0, 1], [2, -1], [1, 2], [3, 1], along=1)
    # A vector keeps its components in θ for α = 1, and those in η = exp θ for α = −1.
    for power, points in zip([0, 1, -1], drawn(right).values(), strict=True):
        rates = np.exp([0, 1] + power * points[:, :1] * [2, -2])
        assert_allclose(points[:, 1], rates @ [3, 2], rtol=1e-7)


def test_the_simplex():
    ax = plot.simplex_geodesics(*map(dfl.Categorical, CHANCES), alphas=[0, -1, 3])
    for power, points in zip([0.5, 1, -1], drawn(ax).values(), strict=True):
        top = points[:, 1] / 0.75**0.5
        chances = np.c_[1 - points[:, 0] - top / 2, points[:, 0] - top / 2, top]
        assert_allclose(chances[[0, -1]], CHANCES)
        assert_allclose(chances**power @ np.cross(*CHANCES**power), 0, atol=1e-9)


@pytest.mark.parametrize(("scale", "sign"), [(np.sqrt(4.49), "="), (3, "<"), (1.5, ">")])
def test_the_triangle_claims_a_right_angle_only_if_it_has_one(scale, sign):
    left, _ = plot.pythagoras(P, dfl.Normal(0, scale), dfl.Normal(0, 1))
    first, second, whole = drawn(left)
    assert first.endswith(f"= {exact_kl([-2, 0.7], [0, scale]):.3g}")
    assert second.endswith(f"= {exact_kl([0, scale], [0, 1]):.3g}")
    assert whole.endswith(f"= {exact_kl([-2, 0.7], [0, 1]):.3g} {sign} their sum")
    assert len(left.lines) == 4 + (sign == "=")


def test_the_legendre_picture_is_filled_by_the_stretch_between_its_points():
    left, right = (drawn(ax).values() for ax in plot.legendre(dfl.potentials.Burg(), 0.5, 4))
    (curve, tangent, gap), (conjugate, dual_tangent, dual_gap) = left, right
    assert_allclose([conjugate[0, 0], curve[-1, 0]], [-2 - 1.75 / 3, 4 + 3.5 / 3], rtol=1e-3)
    for points in (curve, conjugate):
        assert (np.abs(np.diff(points, axis=0)) < 0.03 * np.ptp(points, axis=0)).all()
    assert_allclose(curve[:, 1], -np.log(curve[:, 0]), atol=1e-14)
    assert_allclose(tangent[:, 1], 1 - np.log(4) - tangent[:, 0] / 4)
    assert_allclose(conjugate[:, 1], -1 - np.log(-conjugate[:, 0]))
    assert_allclose(dual_tangent[:, 1], dual_tangent[:, 0] / 2 + np.log(0.5))
    assert_allclose([np.ptp(gap[:, 1]), np.ptp(dual_gap[:, 1])], 1 / 8 + np.log(8) - 1)


def test_the_legendre_picture_stops_at_the_edge_of_the_domain():
    curve, *_ = drawn(plot.legendre(lambda x: jnp.sum(x**2.5), 0.5, 4)[0]).values()
    assert 0 <= curve[0, 0] < 0.05


def test_densities():
    members = dfl.Poisson([1, 4])
    ax = plot.densities(members, range(9))
    assert ax.get_ylabel() == "probability"
    for rate, points in zip([1, 4], drawn(ax).values(), strict=True):
        assert_allclose(points[:, 1], stats.poisson.pmf(range(9), rate))


def bowl(t):
    return t[0] ** 2 + 4 * t[1] ** 2


def test_paths_and_contours_in_two_charts():
    path = np.array([[9, 4], [4, 1], [1, 0]])
    left, right = plot.two_charts(bowl, {"path": path}, jnp.sqrt, jnp.square)
    assert_allclose(drawn(left)["path"], path)
    assert_allclose(drawn(right)["path"], np.sqrt(path))
    for ax, power in [(left, 1), (right, 2)]:
        points = np.vstack([line.vertices for _, line in contours(ax)])
        levels = np.concatenate([[level] * len(line.vertices) for level, line in contours(ax)])
        assert_allclose(bowl(points.T**power), levels, rtol=0.02)
    assert points.min() >= 0  # A negative number has a square, but is no point of this chart.


def test_a_result_is_drawn_from_its_iterates():
    def loss(p):
        return bowl([p["a"], p["b"]])

    start, euclidean = {"a": 3.0, "b": 2.0}, dfl.potentials.Euclidean()
    result = dfl.minimize(loss, start, geometry=euclidean, iterates=True)
    ax = plot.optimizer_paths(loss, result)
    assert_allclose(drawn(ax)["iterates"][[0, -1]], [[3, 2], [0, 0]], atol=1e-8)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("a", "b")
    with pytest.raises(TypeError, match="Pass `iterates=True`"):
        plot.optimizer_paths(loss, {"plain": dataclasses.replace(result, iterates=None)})


def test_each_method_steps_straight_in_its_own_chart():
    start, entropy = np.array([1.0, 0.5]), dfl.potentials.OrthantEntropy()
    panels = plot.mirror_and_natural_gradient(bowl, entropy, start, 0.1, steps=1)
    (natural, mirror), (_, in_eta, _) = (drawn(ax).values() for ax in panels)
    assert_allclose([natural[-1], mirror[-1]], start * [[0.8, 0.6], np.exp([-0.2, -0.4])])
    assert max(crookedness(natural), crookedness(in_eta)) < 1e-12 < 1e-4 < crookedness(mirror)


def test_convergence_hides_no_loss():
    history = np.array([5, 2, 1, np.nan])
    padded = dfl.Minimum(
        0, cause=0, steps=3, history=history, loss=1, direction=None, gap=0, method="a method"
    )
    ax = plot.convergence({"result": padded, "list": [9, 3, np.inf]})
    lines = drawn(ax)
    assert_allclose(lines["result"], [[0, 4], [1, 1], [2, 0]])
    assert_allclose(lines["list (not finite at step 2)"], [[0, 8], [1, 2]])
    assert ax.get_ylim()[0] < 0 < 8 < ax.get_ylim()[1]
    with pytest.raises(ValueError, match="the same `minimum`"):
        plot.convergence({"another": [9, 5]}, ax=ax)


def test_a_spectrum_shows_zeros_and_what_it_leaves_out():
    metric = dfl.DenseMetric(jnp.array([[2.0, 2], [2, 2]]))
    ax = plot.spectrum(metric)
    assert_allclose(drawn(ax)["metric"], [[1, 4], [2, 0]], atol=1e-15)
    assert ax.get_ylim()[0] < 0
    assert [*drawn(plot.spectrum({"G": metric}, 1))] == ["G (largest 1 of 2)"]


def test_text_stays_text():
    names = ["_cost in $ ^^ per $", r"$\nonsense$"]  # As formulas, both would fail to render.
    frame = pd.DataFrame([[3, 2]], columns=names)
    _, axes = plt.subplots(2, 3)
    first, second, third, fourth, *pair = axes.flat
    plot.fisher_ellipses(SHEARED, frame, label=names[0], ax=first)
    plot.optimizer_paths(bowl, {names[1]: frame}, ax=first)
    plot.convergence(frame, ax=second)
    plot.densities(dfl.Poisson([1, 4]), pd.Series(range(9), name=names[0]), labels=names, ax=third)
    plot.simplex_geodesics(*map(dfl.Categorical, CHANCES), alphas=0, names=[*names, 3], ax=fourth)
    plot.pythagoras(P, Q, dfl.Normal(0, 1), names=[*names, 3], axes=pair)
    first.figure.canvas.draw()
    assert [first.get_xlabel(), first.get_ylabel()] == names
    assert [*drawn(first)] == [*drawn(second)] == [*drawn(third)] == names


WINDOW = {"window": [(-4, 4), (-1, 4)]}
CORNER = dfl.Categorical([1, 0, 0]), dfl.Categorical(CHANCES[0])
BAD = {
    "two coordinates along": lambda: plot.fisher_ellipses(SHEARED, [1, 2, 3]),
    "`level` must be positive": lambda: plot.fisher_ellipses(SHEARED, [[3, 2]], 0),
    "singular": lambda: plot.fisher_ellipses(SHEARED, [[1e9, 2]]),
    "must list 2 names": lambda: plot.fisher_ellipses(SHEARED, [[3, 2]], names="xy"),
    "one matplotlib Axes": lambda: plot.convergence({"a": [1]}, ax=[]),
    "two matplotlib Axes": lambda: plot.dual_geodesics(P, Q, axes=[]),
    "outside its domain": lambda: plot.divergence_balls(kl, [0, -0.5], **WINDOW),
    "outside `window`": lambda: plot.divergence_balls(kl, [9, 1], **WINDOW),
    "one exponential family": lambda: plot.dual_geodesics(P, dfl.Cauchy(0, 1)),
    "two parameters": lambda: plot.dual_geodesics(dfl.Poisson(1), dfl.Poisson(2)),
    "scale would reach 0": lambda: plot.geodesics(P, Q, loc_and_scale, alphas=3),
    "jumps": lambda: plot.simplex_geodesics(*CORNER),
    "θ is infinite": lambda: plot.dual_geodesics(*CORNER, alphas=0),
    "whole numbers": lambda: plot.densities(dfl.Poisson([1, 4]), [0.5]),
    "row 1 of the path 'a'": lambda: plot.optimizer_paths(bowl, {"a": [[0, 1], [1e200, 1]]}),
    "is a batch": lambda: plot.optimizer_paths(bowl, {"a": np.ones((3, 4, 2))}),
    "out of range": lambda: plot.optimizer_paths(lambda t: t[2], {"a": [[0, 1]]}),
    "must undo": lambda: plot.two_charts(bowl, {"a": [[4, 9]]}, jnp.square, jnp.square),
    "must be a Geometry": lambda: plot.geometry_geodesics(P, [0, 1], [1, 1]),
    "one pair of coordinates": lambda: plot.dual_transport(FLAT, np.eye(2), *np.ones((3, 2))),
    "must differ": lambda: plot.dual_transport(FLAT, *np.ones((4, 2))),
    "a name for each": lambda: plot.convergence([3, 2, 1]),
    "a run reaches 1": lambda: plot.convergence({"a": [3, 1]}, minimum=2),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_named_before_any_figure_is_made(message):
    figures = plt.get_fignums()
    with pytest.raises((TypeError, ValueError), match=message):
        BAD[message]()
    assert plt.get_fignums() == figures


IMPORT = """
import os, sys, warnings
import equinox, jax, jax.scipy.special, numpy as np, optax, scipy.special, tqdm

def settings():
    own = np.geterr(), np.get_printoptions(), warnings.filters[:], dict(os.environ)
    return dict(jax.config.values), *own

before = settings()
import dualflat
assert not {"matplotlib", "diffrax", "dualflat.plot"} & set(sys.modules)
assert settings() == before
assert not hasattr(dualflat, "plots")

sys.modules["matplotlib"] = None
try:
    dualflat.plot
except ImportError as error:
    print(error)
"""


def test_importing_loads_no_extras_and_changes_no_setting():
    """Our dependencies come first, as they set variables and filters of their own."""
    run = subprocess.run([sys.executable, "-c", IMPORT], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "needs matplotlib. Install it, or dualflat's extra `plot`" in run.stdout
    assert dfl.plot is sys.modules["dualflat.plot"]
