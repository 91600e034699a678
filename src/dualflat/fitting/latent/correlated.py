"""Moves the covariance matrix of correlated random effects, however the user has parametrised it.

A slope on the calendar year has a correlation of −0.999999 with its intercept. In the user's
parameters the likelihood is then a narrow curved valley, which straight steps take hundreds of
evaluations to follow. So each new covariance is chosen in *whitened* coordinates, in which the
data's information on a group's effects is the identity, as it would be for centred covariates.
The user's parameters are then solved for. In the language of manifolds, this is a retraction.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dualflat.fitting.latent.joint import Joint
from dualflat.fitting.latent.scales import STRIDE
from dualflat.fitting.latent.structure import jittered
from dualflat.metrics.sparse import unit_vectors
from dualflat.numerics.linalg import finite_part, inverse_cholesky, or_one
from dualflat.numerics.tolerances import rounding_tolerance

_MAX_STEPS = 10
_TOLERANCE, _STALLED_TOLERANCE = 1e-5, 1e-4
"""The relative error to which a Cholesky factor is matched, and the most if the steps stall."""
_THINNEST = 1e-4
"""About the least standard deviation of a whitened effect given the others, as a share of its own.
Any thinner, and the rounding of the inverse would cost more than the step gains."""
_THINNEST_AS_GIVEN = 1e-6
"""The same for the user's effects, whose covariance matrix must keep digits enough to solve for."""


class FreeCovariance(NamedTuple):
    """The unrestricted covariance matrix Σ of the effects within each group of one random leaf.

    A `point` holds all the flat parameters.
    """

    covariance: Callable[[np.ndarray, np.ndarray], Any]
    """A function of a point and a matrix. It returns a square root of Σ there, and the derivative
    of Σ along each column of the matrix."""
    groups: int
    """The number of groups."""
    indices: np.ndarray
    """The indices of the parameters of Σ."""
    basis: np.ndarray
    """The whitened axes: columns that are orthonormal in the mean information of the groups."""

    def root(self, point: np.ndarray) -> np.ndarray:
        """Return a square root of Σ, in whitened coordinates."""
        return np.linalg.solve(self.basis, self._cholesky(point)[0])

    def with_root(self, point: np.ndarray, root: np.ndarray, depth: int = 5) -> np.ndarray | None:
        """Return the point at which the whitened Σ is root rootᵀ, or `None` if none is found.

        If that is too far to solve for at once, go by way of the geometric mean of the two
        covariances, and so on up to `depth` times.
        """
        if (solved := self._solve_for(point, root)) is not None or not depth:
            return solved
        if not np.isfinite((here := self.root(point)) + root).all():
            return None
        axes, ratios, _ = np.linalg.svd(np.linalg.solve(here, root))
        middle = self.with_root(point, here @ axes * np.sqrt(ratios), depth - 1)
        return None if middle is None else self.with_root(middle, root, depth - 1)

    def root_after(self, point: np.ndarray, step: np.ndarray) -> np.ndarray:
        """Return the whitened root after a step, which it follows to first order.

        The principal axes are stretched and then turned, so a thin covariance stays thin.
        """
        axes, scales, rates = self._principal_rates(point)
        rate = np.tensordot(step[self.indices], rates, 1)
        growth = rate.diagonal()
        stretch = np.where(growth > 0, 1 + growth, np.exp(np.clip(growth, -STRIDE / 2, 0)))
        return axes @ (rate + np.diag(1 - growth)) * (stretch * scales)

    def information_floor(self, point: np.ndarray) -> np.ndarray:
        """Return a root of a metric on `indices` that is of the order of the Hessian for any Σ.

        The Fisher information fades as Σ becomes singular, but the Hessian in its root does not.
        """
        _, scales, rates = self._principal_rates(point)
        changes = rates * scales / np.hypot(scales, 1)[:, None]
        return np.sqrt(self.groups / 2) * changes.reshape(len(rates), -1).T

    def _principal_rates(self, point: np.ndarray) -> tuple[np.ndarray, np.ndarray, Any]:
        """Return the whitened Σ's principal axes and standard deviations, and its rates of change.

        A parameter's rate is the symmetric matrix A, on those axes, with dΣ = A Σ + Σ A.
        """
        lower, slopes = self._cholesky(point)
        whitening = np.linalg.inv(self.basis)
        axes, scales, _ = np.linalg.svd(finite_part(whitening @ lower))
        on_axes = axes.T @ whitening @ slopes @ whitening.T @ axes
        return axes, scales, finite_part(on_axes / (scales**2 + scales[:, None] ** 2))

    def _solve_for(self, point: np.ndarray, root: np.ndarray) -> np.ndarray | None:
        """Match the Cholesky factor by Gauss-Newton steps, or return `None` if they diverge.

        Its diagonal is matched in the logarithm, and the rest relative to the length of each row.
        """
        wanted = _thickened(self.basis @ _thickened(root, _THINNEST), _THINNEST_AS_GIVEN)
        lengths, identity = np.linalg.norm(wanted, axis=1), np.eye(len(root))
        tolerance = _TOLERANCE * (wanted.diagonal() / lengths).min()
        point, error = point.copy(), np.inf
        for count in range(_MAX_STEPS):
            lower, slopes = self._cholesky(point)
            logs = np.diag(np.log(lower.diagonal() / wanted.diagonal()))
            residuals = (np.tril(lower - wanted, -1) / lengths[:, None] + logs).ravel()
            last_error, error = error, abs(residuals).max()
            if error < tolerance or last_error / 2 < error < _STALLED_TOLERANCE:
                return point
            # A first step in a logarithm can overshoot entries that the next one puts right.
            if not error < (last_error if count > 1 else np.inf):
                return None
            inverse = np.linalg.inv(lower)
            changes = lower @ (np.tril(inverse @ slopes @ inverse.T) * (1 - identity / 2))
            changes /= np.where(identity, lower, lengths[:, None])
            jacobian = changes.reshape(len(changes), -1).T
            if not np.isfinite(jacobian).all():
                return None
            units = or_one(np.linalg.norm(jacobian, axis=0))
            point[self.indices] -= np.linalg.lstsq(jacobian / units, residuals)[0] / units
        return None

    def _cholesky(self, point: np.ndarray) -> tuple[np.ndarray, Any]:
        """Return the Cholesky factor of Σ, and the derivative of Σ in each of its parameters."""
        root, slopes = self.covariance(point, unit_vectors(point.size, self.indices))
        return _triangular(root), slopes


def retract(covariances: list[FreeCovariance], point: np.ndarray, step: np.ndarray) -> np.ndarray:
    """Return the end of a step on which each covariance curves, and all else goes straight."""
    end = point + step
    for covariance in covariances:
        start = end.copy()
        start[covariance.indices] = point[covariance.indices]
        matched = covariance.with_root(start, covariance.root_after(point, step), depth=2)
        end = end if matched is None else matched
    return end


def _thickened(root: np.ndarray, share: float) -> np.ndarray:
    """Return the Cholesky factor of root rootᵀ, moved away from singular if it is too near.

    Each row gets at least that share of its length on the diagonal. With three or more effects the
    least singular value can still lie far below every such pivot, so it gets a floor of its own.
    """
    lower = _triangular(root)
    lengths = np.linalg.norm(lower, axis=1)
    np.fill_diagonal(lower, np.maximum(lower.diagonal(), share * lengths))
    if np.isfinite(normalised := lower / lengths[:, None]).all():
        axes, values, _ = np.linalg.svd(normalised)
        if values[-1] < share / 2:
            return _triangular(lengths[:, None] * axes * np.maximum(values, share / 2**0.5))
    return lower


def _triangular(root: np.ndarray) -> np.ndarray:
    """Return the Cholesky factor of root rootᵀ, without forming that product."""
    lower = np.linalg.qr(root.T).R.T
    return lower * np.sign(lower.diagonal())


def with_isotropic_covariances(
    joint: Joint, point: np.ndarray, indices: np.ndarray, log_snr: float
) -> tuple[np.ndarray, list[FreeCovariance]]:
    """Set each whitened covariance to exp(`log_snr`) I, by moving the parameters at `indices`.

    Returns:
        The moved point, and the leaves that can have any covariance. Others are left alone.
    """
    covariances: list[FreeCovariance] = []
    for name, leaf in joint.structure.random.leaves.items():
        if not len(indices) or leaf.ndim < 2 or leaf.shape[-1] < 2:
            continue
        if (detected := _detect_free_covariance(joint, name, point, indices)) is None:
            continue
        covariance, start = detected
        root = np.exp(log_snr / 2) * np.eye(leaf.shape[-1])
        if (matched := covariance.with_root(start, root)) is not None:
            point, covariances = matched, [*covariances, covariance]
    return point, covariances


def _detect_free_covariance(
    joint: Joint, name: str, point: np.ndarray, indices: np.ndarray
) -> tuple[FreeCovariance, np.ndarray] | None:
    """Return a leaf's covariance and a point at which it is regular, or `None` if it is not free.

    It is free if k (k + 1) / 2 of the parameters at `indices` change it, for k effects in a group.
    It may be stated in the effects' distribution, or as a factor on them in the model.
    """
    structure, random = joint.structure, joint.structure.random
    width, axes = random.leaves[name].shape[-1], unit_vectors(point.size, indices)
    groups = random.leaves[name].reshape(-1, width)
    function: Any = partial(random.covariance, name)
    # `to_stated` takes a group's flat parameters to the effects that the covariance is of.
    if name in random.correlated and function(structure.probe, axes)[1].any():
        regular, frame = point, random.frame_of_distribution(name)
        to_stated = np.eye(width) if frame is None else np.asarray(frame)
    else:
        generic = jittered(structure.generic_point + 0.5, 0.1)
        regular = np.where(structure.is_variance, generic, point)
        if (factor := _FactorInModel.of(joint, groups, structure.at_means(regular))) is None:
            return None
        function, to_stated = factor.covariance, factor.covariance(regular, axes)[0]
    moving = indices[function(jittered(regular), axes)[1].any((1, 2))]
    if len(moving) != width * (width + 1) // 2:
        return None
    columns: Any = np.zeros((structure.size, width))
    columns[groups, np.arange(width)] = len(groups) ** -0.5
    root = structure.rows.root_along(regular, np.linalg.solve(to_stated.T, columns.T).T)
    basis = np.asarray(inverse_cholesky(root.T @ root))
    if not np.isfinite(basis).all():
        return None
    start = np.where(np.isin(np.arange(point.size), moving), regular, point)
    return FreeCovariance(function, len(groups), moving, basis), start


class _FactorInModel(NamedTuple):
    """The matrix L of a non-centred model, which multiplies each group's effects as in `L @ u[g]`.

    With the effects at 0, the groups' scores are S L for a matrix S that L does not change. So they
    show L, but for a constant factor on its left.
    """

    joint: Joint
    groups: np.ndarray
    """The indices of the effects, with a row for each group."""
    origin: np.ndarray
    """A point that gives their values to all but the variance parameters."""
    span: np.ndarray
    """Orthonormal columns that span S, chosen so that a lower triangular L stays so."""

    @classmethod
    def of(cls, joint: Joint, groups: np.ndarray, origin: np.ndarray) -> "_FactorInModel | None":
        """Return the factor, or `None` unless the scores keep their span as the variances move."""
        structure = joint.structure
        if not (structure.is_variance & structure.in_rows).any():
            return None
        scores, moved = (
            structure.rows.hessian(point, joint.is_inner).gradient[groups]
            for point in (origin, np.where(structure.is_variance, jittered(origin, 0.1), origin))
        )
        if len(scores) <= scores.shape[1] or not np.isfinite(scores + moved).all():
            return None
        span, triangle = np.linalg.qr(scores[:, ::-1])
        tolerance = rounding_tolerance(scores) * np.linalg.norm(scores, axis=0)
        keeps_span = np.linalg.norm(moved - span @ (span.T @ moved), axis=0) <= tolerance
        has_full_rank = abs(triangle.diagonal()[::-1]) > tolerance
        is_factor = (keeps_span & has_full_rank).all()
        return cls(joint, groups, origin, span[:, ::-1]) if is_factor else None

    def covariance(self, point: np.ndarray, axes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return L, and the derivative of L Lᵀ along each column of `axes`."""
        structure = self.joint.structure
        point = np.where(structure.is_variance, point, self.origin)
        expansion: Any = structure.rows.hessian(point, self.joint.is_inner)
        factor = self.span.T @ expansion.gradient[self.groups]
        slopes = expansion.metric.product(axes)[self.groups]
        halves = np.einsum("gi,gjk->kij", self.span, slopes) @ factor.T
        return factor, halves + halves.mT
