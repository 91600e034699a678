"""The charts and the divergence that `Geometry.dually_flat` recovers, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import dualflat as dfl
from dualflat import Geometry


def normal(t):
    """Its domain is concave: the straight line from A to B passes through negative scales."""
    return dfl.Normal(t[0], t[1] - 2 * jnp.sin(t[0]))


BASE, A, B = np.array([[0, 1], [0.1, 1], [3, 1]])
WAVY = Geometry.from_model(normal)


@pytest.mark.parametrize(
    "end", [B, A + 1e-7, [0, 1e-9]], ids=["round a bay", "close", "at the edge"]
)
def test_the_divergence_is_kl(end):
    assert_allclose(WAVY.dually_flat(BASE).divergence(A, end), dfl.kl(normal(A), normal(end)), 1e-7)


def test_the_charts_are_fixed_by_the_frame_at_the_base():
    flat, p, q = WAVY.dually_flat(BASE), normal(BASE), normal(B)
    frame = jax.jacfwd(lambda t: normal(t).natural)(BASE)
    assert_allclose(frame @ flat.natural(B), q.natural - p.natural, rtol=1e-8)
    assert_allclose(flat.expectation(B), (q.expectation - p.expectation) @ frame, rtol=1e-8)


def test_the_divergence_differentiates_in_its_points_and_in_what_the_geometry_closes_over():
    def divergence(b, scale):
        return (
            Geometry.from_potential(lambda t: scale * jnp.exp(t[0]))
            .dually_flat(0.5)
            .divergence(0.0, b)
        )

    value, slopes = jax.jit(jax.value_and_grad(divergence, (0, 1)))(1.0, 3.0)
    assert_allclose([value, *slopes], [3 * (np.e - 2), 3 * (np.e - 1), np.e - 2], rtol=1e-8)


def test_a_curved_geometry_is_refused_with_its_curvature():
    half_plane = Geometry.from_metric(lambda t: jnp.eye(2) / (4 * t[1] ** 2))
    with pytest.raises(dfl.DomainError, match=r"not dually flat.* is 4 in size"):
        half_plane.dually_flat([0, 1])
    with pytest.raises(ValueError, match="one point"):
        half_plane.dually_flat([[0, 1], [0, 2]])


def test_curvature_on_the_way_or_between_the_ways_is_refused():
    def cone(t):
        """Flat outside the unit disc, in which its tip is rounded off."""
        return jnp.eye(2) * (t @ t + jnp.maximum(1 - t @ t, 0) ** 4) ** -0.1

    flat = Geometry.from_metric(cone).dually_flat([-4, 0])
    assert flat.divergence([-3, 2], [-3, -2]) > 0
    assert np.isnan(flat.divergence([-3, 2], [4, 0], throw=False))
    with pytest.raises(dfl.DomainError, match=r"not dually flat: at t = .* its curvature"):
        flat.divergence([4, 0], [5, 0])
    with pytest.raises(dfl.DomainError, match="enclose curvature"):
        flat.divergence([3, 4], [3, -4])


def test_a_narrow_patch_of_curvature_on_a_long_way_is_refused():
    """The patch lies well inside one of the first steps that the integrator tries."""

    def bump(t):
        return jnp.eye(2) * (1 + 0.01 * jnp.maximum(1 - t @ t, 0) ** 4)

    with pytest.raises(dfl.DomainError, match=r"not dually flat: at t = .* its curvature"):
        Geometry.from_metric(bump).dually_flat([-20, 0.3]).natural([28, 0.3])


def test_a_faint_curvature_is_refused_over_a_long_way():
    vast = Geometry.from_metric(lambda t: jnp.eye(2) / (1 + t @ t / 4e10) ** 2)
    assert np.isnan(vast.dually_flat([0, 0]).natural([1e5, 0], throw=False)).all()
