"""Numerical tests of a user's own divergence or potential."""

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

    Raises `CheckError`, which names the conditions that fail, unless `throw=False`.
    """
    t = jnp.atleast_2d(as_floats({"`points`": points})[0])
    source: Any = from_divergence(divergence)(jnp.asarray, t[0])
    report = Report("The divergence")
    pairwise = lazy_jit(jax.vmap(source.divergence))
    codes, metrics = zip(*(defect_and_metric(source, point) for point in t), strict=True)
    for defect, condition in _CONDITIONS.items():
        places = np.flatnonzero(np.array(codes) == defect)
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
    """Test convexity and the Legendre identities at two or more points, and between them.

    Raises `CheckError`, which names the identities that fail, unless `throw=False`.
    """
    potential = as_potential(potential)
    ready, (x,) = potential._read(points=points)
    if x.ndim != ready.domain.ndim + 1 or len(x) < 2:
        raise ValueError(f"`points` must list two or more points, got shape {x.shape}.")
    report = Report("The potential")
    _test_potential(report, ready, np.asarray(x))
    return report.conclude(throw)


def _test_potential(report: Report, psi: Potential, x: Any) -> None:
    """Directions join the points, so they stay inside a domain such as the simplex."""
    other, tol = np.roll(x, 1, axis=0), identity_tolerance(x)
    d, axes = other - x, tuple(range(1, x.ndim))

    def dot(a: Any, b: Any) -> Any:
        return np.sum(np.asarray(a) * b, axes)

    def size(a: Any, b: Any) -> Any:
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

    def inverts() -> tuple[Any, Any]:
        y = psi.gradient(x)
        spread = np.abs(y) + np.abs(y - np.roll(y, 1, axis=0)).max(axes, keepdims=True)
        return psi.gradient(psi.inverse_gradient(y)) - y, tol * spread

    def fenchel() -> tuple[Any, Any]:
        y = psi.gradient(x)
        scale = np.abs(psi(x)) + size(x, y) + size(d, y)
        return psi(x) + psi.conjugate(y) - dot(x, y), tol * scale

    if not report.add("ψ is finite", lambda: (0 * psi(x), 1)):
        return
    report.add("∇ψ is the slope of ψ", slope_matches)
    report.add("ψ is convex", lies_above_tangents)
    report.add("the divergence is ψ(x) − ψ(y) − ⟨∇ψ(y), x − y⟩", divergence_matches)
    report.add("inverse_gradient inverts ∇ψ", inverts)
    report.add("the Fenchel equality ψ + φ = ⟨x, ∇ψ(x)⟩", fenchel)
