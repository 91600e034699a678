"""`minimize` under potentials that have no mirror map, with minima on the edge of the domain."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import dualflat as dfl
from tests.generated.case import Verdict, judge

pytestmark = pytest.mark.default_flags

FACES = np.array([[1.0, 2], [3, 1], [-1, 0], [0, -1]])
BOUNDS = np.array([4.0, 6, 0, 0])


def entropy(slacks):
    return jnp.sum(slacks * jnp.log(slacks))


POLYTOPE = dfl.Potential(lambda x: entropy(BOUNDS - FACES @ x))
ORTHANT = dfl.Potential(entropy)


@pytest.mark.parametrize(
    ("target", "nearest"),
    [([1, 1], [1, 1]), ([1.2, 1.9], [1, 1.5]), ([3, 3], [1.6, 1.2]), ([-1, -2], [0, 0])],
)
@pytest.mark.parametrize("start", [[0.5, 0.5], [1e-12, 2 - 1e-12]])
def test_the_projection_on_a_polytope(target, nearest, start):
    target = np.array(target, float)
    result = dfl.minimize(lambda x: jnp.sum((x - target) ** 2), start, geometry=POLYTOPE)
    assert_allclose(result.params, nearest, atol=1e-11)
    assert (FACES @ np.asarray(result.params) <= BOUNDS).all()


def test_a_linear_loss_on_a_ball():
    ball = dfl.Potential(lambda x: -jnp.sqrt(1 - x @ x))
    result = dfl.minimize(lambda x: x @ np.array([3.0, 4]), np.zeros(2), geometry=ball)
    assert_allclose(result.params, [-0.6, -0.8], atol=1e-11)


def test_a_loss_that_falls_for_ever_along_a_slanted_face():
    cone = dfl.Potential(lambda x: entropy(jnp.stack([x[0] - x[1] / 3, x[1]])))
    with pytest.raises(dfl.NoOptimumError):
        dfl.minimize(lambda x: 1 + x[0] - x[1] / 3 + jnp.exp(-x[1]), [1, 1], geometry=cone)


def test_a_loss_with_no_lower_bound_on_the_edge():
    with pytest.raises(dfl.NoOptimumError):
        dfl.minimize(lambda x: jnp.log(BOUNDS[0] - FACES[0] @ x), [0.5, 0.5], geometry=POLYTOPE)


def test_a_stationary_maximum_is_left():
    box = dfl.Potential(lambda x: entropy(1 - x) + entropy(1 + x))
    result = dfl.minimize(lambda x: -x @ x, np.zeros(2), geometry=box)
    assert_allclose(abs(result.params), 1, atol=1e-11)


def test_a_saddle_in_one_of_many_coordinates_is_left():
    box = dfl.Potential(lambda x: entropy(1 - x) + entropy(1 + x))
    result = dfl.minimize(
        lambda x: jnp.sum((x[1:] - 2) ** 2) - x[0] ** 2, np.zeros(501), geometry=box
    )
    assert_allclose(abs(result.params), 1, atol=1e-9)


def test_an_inflection_is_passed():
    box = dfl.Potential(lambda x: entropy(1 - x) + entropy(1 + x))
    assert_allclose(dfl.minimize(lambda x: jnp.sum(x**3), [0.1], geometry=box).params, -1)


def test_a_kink_is_not_called_a_minimum():
    with pytest.raises(dfl.ConvergenceError, match="kink"):
        dfl.minimize(lambda x: jnp.sum(abs(x - 0.3) + x / 3), [2.0], geometry=ORTHANT)


def test_an_edge_where_the_potential_is_not_steep_is_named():
    half_plane = dfl.Potential(lambda x: x @ x, domain=lambda x: x[0] + x[1] > 0)
    with pytest.raises(dfl.ConvergenceError, match="gradient stays finite"):
        dfl.minimize(lambda x: (x[0] + 3) ** 2 + 9 * x[1] ** 2, [1, 1], geometry=half_plane)


@pytest.mark.jax_version
def test_derivatives_of_a_minimum_on_a_curved_edge_that_moves():
    def nearest(given):
        ball = dfl.Potential(lambda x: -jnp.log(given[2] ** 2 - x @ x))
        loss = lambda x: jnp.sum((x - given[:2]) ** 2)  # noqa: E731
        return dfl.minimize(loss, np.zeros(2), geometry=ball, throw=False).params

    given = jnp.array([3.0, 4, 2])
    expected = jax.jacfwd(lambda g: g[2] * g[:2] / jnp.linalg.norm(g[:2]))(given)
    assert_allclose(jax.jacfwd(nearest)(given), expected, atol=1e-5)


def test_minima_that_fill_a_half_line_are_no_runaway():
    roots = dfl.Potential(lambda x: -jnp.sqrt(x).sum())
    result = dfl.minimize(lambda x: (x[0] - 2 * x[1]) ** 2 + x[2], np.ones(3), geometry=roots)
    assert result.loss < 1e-20


@pytest.mark.parametrize(
    "kernel",
    [lambda s: 1 / s, lambda s: s**-2, lambda s: s**-3.0, lambda s: -jnp.log(jnp.abs(s))],
    ids=["1/s", "1/s²", "a float power", "log |s|"],
)
def test_steps_do_not_cross_a_pole(kernel):
    polytope = dfl.Potential(lambda x: kernel(BOUNDS - FACES @ x).sum())
    result = dfl.minimize(lambda x: jnp.sum((x - 3) ** 2), [0.5, 0.5], geometry=polytope)
    assert_allclose(result.params, [1.6, 1.2], atol=1e-10)


def test_steps_do_not_cross_a_pole_that_is_weak_beside_the_others():
    units = np.array([1e8, 1, 1, 1])
    polytope = dfl.Potential(lambda x: jnp.sum((units * (BOUNDS - FACES @ x)) ** -2))
    result = dfl.minimize(lambda x: jnp.sum((x - 5) ** 2), [0.5, 0.5], geometry=polytope)
    assert_allclose(result.params, [1.6, 1.2], atol=1e-8)


@pytest.mark.parametrize(
    ("psi", "start", "target", "nearest"),
    [
        (lambda x: -jnp.log(x[0] ** 2 - x[1] ** 2), [2.0, 1], [-3, 1], [0, 0]),
        (lambda x: -jnp.log(x[0] * x[1]), [1.0, 1], [-1, -1], [0, 0]),
        (lambda x: jnp.sum(jnp.tan(x) ** 2), [0.0, 0], [3, 1], [np.pi / 2, 1]),
    ],
    ids=["a cone", "a determinant", "a period"],
)
def test_steps_do_not_jump_to_another_branch_of_a_barrier(psi, start, target, nearest):
    result = dfl.minimize(
        lambda x: jnp.sum((x - np.array(target)) ** 2), start, geometry=dfl.Potential(psi)
    )
    assert_allclose(result.params, nearest, atol=1e-8)


def test_steps_cross_a_removable_singularity():
    langevin = dfl.Potential(lambda x: jnp.log(jnp.sinh(x) / x).sum())
    result = dfl.minimize(lambda x: jnp.sum((x + 2) ** 2), [1.0, 3.0], geometry=langevin)
    assert_allclose(result.params, -2, atol=1e-9)


def test_a_log_determinant_that_ignores_the_sign_keeps_a_matrix_definite():
    geometry = dfl.Potential(lambda x: -jnp.linalg.slogdet(x)[1], ndim=2)
    target = np.array([[1.0, 2], [2, 1]])
    result = dfl.minimize(lambda x: jnp.sum((x - target) ** 2), np.eye(2), geometry=geometry)
    assert_allclose(result.params, 1.5, atol=1e-7)


def test_the_overflow_of_a_potential_is_no_edge():
    def loss(x):
        return 1 + jnp.exp(-x[0] - x[1]) + (x[0] - x[1]) ** 2

    with pytest.raises(dfl.NoOptimumError):
        dfl.minimize(loss, [0.0, 1.0], geometry=dfl.Potential(lambda x: jnp.cosh(x).sum()))


def test_a_loss_with_only_a_reverse_rule():
    square = jax.custom_vjp(lambda x: x**2)
    square.defvjp(lambda x: (x**2, x), lambda x, cotangent: (2 * x * cotangent,))
    result = dfl.minimize(lambda x: square(x - 3).sum(), [0.5, 0.5], geometry=POLYTOPE)
    assert_allclose(result.params, [1.6, 1.2], atol=1e-10)


@pytest.mark.parametrize("seed", [163844245, 218955124], ids=["a flat valley", "a flat face"])
def test_a_loss_that_is_zero_on_a_whole_set_of_minima(seed):
    assert judge("own_potentials", seed).verdict == Verdict.RIGHT


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(19, id="a crawl under LogDet"),
        pytest.param(6065, id="a mirror map that loses digits"),
        pytest.param(2015, id="a dual overflow under Burg"),
        pytest.param(2028, id="a null direction"),
        pytest.param(5068, id="a rim by the edge"),
        pytest.param(6031, id="a power tail along a slanted valley"),
        pytest.param(6142, id="a Hessian whose rounding looks concave"),
        pytest.param(930204, id="a barrier so steep that a probe's rounding swamps it"),
    ],
)
def test_generated_problems_that_mislead_a_method(seed):
    assert judge("minima", seed).verdict in (Verdict.RIGHT, Verdict.REFUSED)
