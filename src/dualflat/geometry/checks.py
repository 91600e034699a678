"""Numerical tests that a user's function is a divergence, or a convex potential."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.execution.policy import lazy_jit
from dualflat.geometry.construction import from_divergence
from dualflat.geometry.faults import defect_and_metric
from dualflat.geometry.local import Defect
from dualflat.geometry.report import Check, Report, identity_tolerance
from dualflat.numerics.arrays import Numbers, as_floats
from dualflat.numerics.linalg import epsilon, generic, or_one
from dualflat.numerics.tolerances import difference_step, rounding_tolerance
from dualflat.potentials import Potential
from dualflat.potentials.base import as_potential

_CONDITIONS = {
    Defect.OUTSIDE: "D(t, t) is finite",
    Defect.NOT_ZERO: "D(t, t) = 0",
    Defect.NOT_STATIONARY: "D is stationary on the diagonal",
    Defect.NOT_SMOOTH: "D is twice differentiable on the diagonal",
    Defect.INDEFINITE: "the metric is positive semidefinite",
}


def check_divergence(
    divergence: Callable[[Array, Array], Array], points: Numbers, *, throw: bool = True
) -> Report:
    """Test that a function of two vectors is a divergence, at some points and between them.

    A divergence is 0 and smooth where its arguments are equal, has a positive definite Hessian
    there, and is never negative. The derivatives are also compared with finite differences.

    Args:
        divergence: The scalar function D(a, b).
        points: One point, or several as rows. The first 100 are also tested in pairs.
        throw: Whether a failed test raises an error.

    Returns:
        A `Report`, which is true if all tests passed.

    Raises:
        CheckError: If a test fails and `throw` is true. The message names the failed conditions.

    Examples:
        >>> itakura_saito = lambda a, b: jnp.sum(a / b - jnp.log(a / b) - 1)
        >>> bool(dfl.check_divergence(itakura_saito, [[1.0, 2.0], [3.0, 0.5]]))
        True
    """
    t = jnp.atleast_2d(as_floats({"`points`": points})[0])
    source: Any = from_divergence(divergence)(jnp.asarray, t[0])
    report = Report("The divergence")
    pairwise = lazy_jit(jax.vmap(source.divergence))
    defects, metrics = zip(*(defect_and_metric(source, point) for point in t), strict=True)
    for defect, condition in _CONDITIONS.items():
        places = np.flatnonzero(np.array(defects) == defect)
        detail = f"not at {t[places[0]]}" if len(places) else "at every point"
        report.checks.append(Check(condition, not len(places), detail))
        if len(places):  # The later conditions assume this one.
            return report.conclude(throw)
    ranks = np.array([metric.invert().rank for metric in metrics])
    report.add("the metric has full rank", lambda: (t.shape[1] - ranks, 0))

    def is_nonnegative() -> tuple[Any, Any]:
        first, second = np.indices((min(len(t), 100),) * 2).reshape(2, -1)
        values = np.asarray(pairwise(t[first], t[second]))
        return np.minimum(values, 0), rounding_tolerance(t)

    def is_quadratic() -> tuple[Any, Any]:
        # A wrong derivative rule passes the tests above, but not a comparison of values.
        direction = generic(t.shape, t.dtype) / np.array([or_one(m.norms()) for m in metrics])
        v = difference_step(t, 2) * direction
        form = np.array([np.dot(g.mv(step), step) for g, step in zip(metrics, v, strict=True)])
        return pairwise(t, t + v) + pairwise(t, t - v) - form, 0.05 * form + 1e3 * epsilon(t)

    report.add("D is never negative", is_nonnegative)
    report.add("D(t, t + v) is ½ g(v, v) for a small v", is_quadratic)
    return report.conclude(throw)


def check_potential(
    potential: Potential | Callable[[Array], Array], points: Numbers, *, throw: bool = True
) -> Report:
    """Test that a potential is convex and obeys the identities of the Legendre transform.

    Args:
        potential: A `Potential`, or a scalar function of one point.
        points: Two or more points of the domain, along the first axis. The tests are made at these
            points and on the lines between neighbours.
        throw: Whether a failed test raises an error.

    Returns:
        A `Report`, which is true if all tests passed.

    Raises:
        CheckError: If a test fails and `throw` is true. The message names the failed identities.

    Examples:
        >>> bool(dfl.check_potential(dfl.potentials.Burg(), [[1.0, 2.0], [3.0, 0.5]]))
        True
    """
    potential = as_potential(potential)
    prepared, (x,) = potential._read(points=points)
    if x.ndim != prepared.domain.ndim + 1 or len(x) < 2:
        raise ValueError(f"`points` must list two or more points, got shape {x.shape}.")
    report = Report("The potential")
    _test_potential(report, prepared, np.asarray(x))
    return report.conclude(throw)


def _test_potential(report: Report, psi: Potential, x: Any) -> None:
    """Add the tests of a potential at the points x to a report.

    Each test returns its errors and their tolerances. Its directions d lead from one point to
    another, so they stay inside a domain such as the simplex.
    """
    other, tol = np.roll(x, 1, axis=0), identity_tolerance(x)
    d, axes = other - x, tuple(range(1, x.ndim))

    def dot(a: Any, b: Any) -> Any:
        return np.sum(np.asarray(a) * b, axes)

    def size(a: Any, b: Any) -> Any:
        """Return the size of the terms of `dot`, which sets its rounding error."""
        return dot(np.abs(a), np.abs(b))

    def slope_matches() -> tuple[Any, Any]:
        h, middle = difference_step(x), x + d / 2
        slope = (psi(middle + h * d) - psi(middle - h * d)) / (2 * h)
        gradient = psi.gradient(middle)
        scale = size(psi.gradient(x), d) + size(gradient, d) + np.abs(psi(middle))
        return slope - dot(gradient, d), 1e3 * h**2 * scale

    def lies_above_tangents() -> tuple[Any, Any]:
        psi.hessian(x)  # A potential made from a function refuses an indefinite one.
        gap = psi(other) - psi(x) - dot(psi.gradient(x), d)
        return np.minimum(gap, 0), tol * (np.abs(psi(x)) + size(psi.gradient(x), d))

    def divergence_matches() -> tuple[Any, Any]:
        gap = psi(other) - psi(x) - dot(psi.gradient(x), d)
        scale = np.abs(psi(x)) + np.abs(gap) + size(psi.gradient(x), d)
        return psi.divergence(other, x) - gap, tol * scale

    def gradient_inverts() -> tuple[Any, Any]:
        y = psi.gradient(x)
        spread = np.abs(y) + np.abs(y - np.roll(y, 1, axis=0)).max(axes, keepdims=True)
        return psi.gradient(psi.inverse_gradient(y)) - y, tol * spread

    def fenchel_holds() -> tuple[Any, Any]:
        y = psi.gradient(x)
        scale = np.abs(psi(x)) + size(x, y) + size(d, y)
        return psi(x) + psi.conjugate(y) - dot(x, y), tol * scale

    if not report.add("ψ is finite", lambda: (0 * psi(x), 1)):
        return
    report.add("∇ψ is the slope of ψ", slope_matches)
    report.add("ψ is convex", lies_above_tangents)
    report.add("the divergence is ψ(x) − ψ(y) − ⟨∇ψ(y), x − y⟩", divergence_matches)
    report.add("inverse_gradient inverts ∇ψ", gradient_inverts)
    report.add("the Fenchel equality ψ + φ = ⟨x, ∇ψ(x)⟩", fenchel_holds)
