"""Numerical tests that the density, sampler, moments and coordinates of a family agree."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.distributions import Distribution, ExponentialFamily, kl
from dualflat.distributions.derived import DerivedFamily
from dualflat.distributions.integrals import node_masses, rule_for
from dualflat.distributions.sample_spaces import Unspecified
from dualflat.execution.policy import lazy_jit
from dualflat.geometry.report import Report, identity_tolerance
from dualflat.numerics.linalg import diagonal_scale, epsilon, generic
from dualflat.staging.tracing import compiled

_DRAWS = 20_000
"""The size of the sample. More draws would reveal a smaller bias, in more time."""
_STANDARD_ERRORS = 6
"""The deviation that a sample mean is allowed. With fewer, a right family could fail by chance."""

_MeanTest = Callable[[Callable[[Any], Any], Any], tuple[Any, Any]]
"""A function of f and a claimed E[f] that returns the claim's error and its tolerance."""


def check_family(p: Distribution, *, key: Array | None = None, throw: bool = True) -> Report:
    """Test that a distribution's density, sampler, moments and coordinates agree with each other.

    Use it on a family that you have written. Expectations are sums or integrals where possible, and
    otherwise averages over 20,000 draws.

    Args:
        p: One member of the family, with no batch axes.
        key: The random key for the draws. By default it is fixed.
        throw: Whether a failed test raises an error.

    Returns:
        A `Report`, which is true if all tests passed.

    Raises:
        CheckError: If a test fails and `throw` is true. The message names the failed identities.

    Examples:
        >>> bool(dfl.check_family(dfl.Bernoulli(0.3)))
        True
    """
    if not isinstance(p, Distribution) or p.batch_shape:
        raise TypeError(f"Give one member of the family, such as Gamma(2, 3). Got {p}.")
    report = Report(type(p).__name__)
    tol = identity_tolerance(jnp.zeros((), p.dtype))
    has_support = not isinstance(getattr(p, "space", None), Unspecified)

    @cache
    def draws() -> np.ndarray:
        return np.asarray(p.sample(jax.random.key(0) if key is None else key, _DRAWS), p.dtype)

    def sampled(f: Callable[[Any], Any], exact: Any) -> tuple[Any, Any]:
        """Return the error of `exact` against the mean of f over draws, and its tolerance."""
        values = np.asarray(f(draws()), float)
        noise = _STANDARD_ERRORS * values.std(0) / _DRAWS**0.5
        return values.mean(0) - exact, noise + tol * np.abs(exact)

    integrable = has_support and (isinstance(p, DerivedFamily) or p.support.bounds is not None)
    if integrable:
        nodes, masses = map(np.asarray, _weighted_nodes(p))
        nodes, masses = nodes[masses != 0], masses[masses != 0]

    def integrated(f: Callable[[Any], Any], exact: Any) -> tuple[Any, Any]:
        """Return the error of `exact` against E[f] by quadrature, and its tolerance."""
        values = np.asarray(f(nodes))
        scale = np.tensordot(masses, np.abs(values), 1)
        return np.tensordot(masses, values, 1) - exact, tol * scale

    expected = integrated if integrable else sampled
    if integrable:
        report.add("the density has total mass 1", lambda: (masses.sum() - 1, tol))
    else:
        report.skipped.append("the total mass, which needs a support to sum or integrate over")
    if has_support:
        log_p = partial(compiled, p, "log_density")
        report.add("the entropy is −E[log p]", lambda: expected(log_p, -p.entropy()))
        report.add("draws have that entropy", lambda: sampled(p.log_prob, -p.entropy()))
    if isinstance(p, ExponentialFamily):
        _test_coordinates(report, p, tol)
    if has_support and isinstance(p, ExponentialFamily):
        _test_statistics(report, p, draws, expected, sampled, tol)
    elif has_support and np.isfinite(p.variance).all():
        report.add("the mean is E[x]", lambda: expected(lambda x: x, p.mean))
        report.add(
            "the variance is Var x", lambda: expected(lambda x: (x - p.mean) ** 2, p.variance)
        )
        report.add("draws have that mean", lambda: sampled(lambda x: x, p.mean))
    return report.conclude(throw)


@lazy_jit
def _weighted_nodes(p: Distribution) -> tuple[Array, Array]:
    """Return the outcomes of a quadrature rule for p, and their unnormalised masses."""
    rule = p.space.rule(p.log_density, p.dtype) if isinstance(p, DerivedFamily) else rule_for(p)
    return rule.nodes, node_masses(p, rule)


def _test_statistics(
    report: Report,
    p: ExponentialFamily,
    draws: Callable[[], np.ndarray],
    expected: _MeanTest,
    sampled: _MeanTest,
    tol: float,
) -> None:
    """Add the tests that tie the sufficient statistics F to the density and to ψ's derivatives."""
    eta = np.asarray(p.expectation)

    def statistics(x: Any) -> np.ndarray:
        return np.asarray(compiled(p, "sufficient_statistics", x))

    def outer_products(x: Any) -> np.ndarray:
        centred = statistics(x) - eta
        return np.einsum("ni,nj->nij", centred, centred)

    def density_matches() -> tuple[Any, Any]:
        terms = statistics(draws()) * np.asarray(p.natural)
        log_p = terms.sum(-1) - p.potential(p.natural) + p.carrier(draws())
        return log_p - p.log_prob(draws()), tol * (1 + np.abs(terms).sum(-1))

    report.add("log p = ⟨θ, F⟩ − ψ + carrier", density_matches)
    report.add("η = E[F]", lambda: expected(statistics, eta))
    report.add("∇²ψ = Cov F", lambda: expected(outer_products, p.potential.hessian(p.natural)))
    report.add("draws have the mean η", lambda: sampled(statistics, eta))


def _test_coordinates(report: Report, p: ExponentialFamily, tol: float) -> None:
    """Add the tests that the natural parameters θ and the expectations η are Legendre duals."""
    psi = p.potential
    theta = np.asarray(p.natural)
    eta = np.asarray(p.expectation)
    # The potential itself raises an error if its Hessian is indefinite.
    if not report.add("ψ is convex at θ", lambda: (0 * psi.hessian(theta), 1)):
        return
    hessian = np.asarray(psi.hessian(theta))
    scale = diagonal_scale(hessian)
    nearby = theta + 0.01 * generic(theta.shape, theta.dtype) / scale / len(theta)

    def hessians_are_inverses() -> tuple[Any, Any]:
        product = hessian @ np.asarray(p.dual_potential.hessian(eta)) @ hessian
        return product - hessian, 100 * tol * np.outer(scale, scale)

    def kl_is_bregman() -> tuple[Any, Any]:
        gap = psi(nearby) - psi(theta) - eta @ (nearby - theta)
        rounding = 100 * epsilon(theta) * (1 + np.abs(psi(theta)) + np.abs(eta) @ np.abs(theta))
        return kl(p, p.from_natural(nearby, **p.fixed_parameters)) - gap, tol * gap + rounding

    def inverts(construct: Callable[..., Distribution], coordinates: Any) -> tuple[Any, Any]:
        return np.sqrt(kl(p, construct(coordinates, **p.fixed_parameters))), tol

    def fenchel() -> tuple[Any, Any]:
        error = psi(theta) + p.dual_potential(eta) - theta @ eta
        return error, tol * (1 + np.abs(theta) @ np.abs(eta))

    report.add("η = ∇ψ(θ)", lambda: (psi.gradient(theta) - eta, tol * (np.abs(eta) + scale)))
    report.add("from_natural inverts natural", lambda: inverts(p.from_natural, theta))
    report.add("from_expectation inverts expectation", lambda: inverts(p.from_expectation, eta))
    report.add("the Hessians of ψ and φ are inverses", hessians_are_inverses)
    report.add("KL(p ‖ q) is the Bregman divergence B(θ_q, θ_p)", kl_is_bregman)
    report.add("the Fenchel equality ψ + φ = ⟨θ, η⟩", fenchel)
