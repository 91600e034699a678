"""Detects parameters of a mixed model that are not identified, because they can change together.

Examples are a copied column of the design, or the variance of effects that have one row each, which
is confounded with the noise. One parameter of each such direction is held fixed during the fit.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy

from dualflat.fitting.latent.boundary import NEGLIGIBLE
from dualflat.fitting.latent.marginal import Marginal
from dualflat.numerics.linalg import or_one
from dualflat.numerics.tolerances import acceptance_tolerance, rank_tolerance


class Dependence(NamedTuple):
    """Directions along which the marginal likelihood does not change."""

    is_redundant: np.ndarray
    """The parameters to hold: one for each direction, chosen by a pivoted QR factorisation."""
    directions: np.ndarray
    """The directions, as columns."""
    is_involved: np.ndarray
    """The parameters that some direction moves, and that are therefore not identified."""

    @classmethod
    def of(cls, scaled: np.ndarray, units: Any) -> "Dependence":
        """Return the dependence along the columns of `scaled`.

        Those are the directions multiplied by `units`, which makes their entries comparable.
        """
        is_redundant = np.zeros(len(scaled), bool)
        if scaled.size:
            scaled = np.linalg.qr(scaled)[0]
            is_redundant[scipy.linalg.qr(scaled.T, pivoting=True)[2][: scaled.shape[1]]] = True
        is_involved = np.sum(scaled**2, 1) > acceptance_tolerance(units)
        return cls(is_redundant, scaled / units[:, None], is_involved)

    @classmethod
    def none(cls, size: int) -> "Dependence":
        return cls.of(np.zeros((size, 0)), np.ones(size))

    def updated(self, new: "Dependence") -> "Dependence":
        """Return `new` only if its number of directions differs, so that the choice is stable."""
        return self if self.is_redundant.sum() == new.is_redundant.sum() else new


def dependent_coefficients(
    marginal: Marginal, point: np.ndarray, is_free: np.ndarray
) -> Dependence:
    """Find coefficients that depend linearly on each other, or on effects with a flat prior.

    A null direction of the information counts only if the loss is also flat far along it. One that
    is null only here, as on a plateau, is left to the optimizer's convergence test.
    """
    joint, whole = marginal.integral.joint, marginal.at(point).mode.point
    structure, root = joint.structure, marginal.information_root(point)
    is_candidate = is_free & ~structure.is_variance[joint.outer]
    # Where effects can replace a coefficient, only rounding is left of its marginal information.
    # So its unit comes from the information that it has without the effects.
    pooled = structure.rows.root_along(whole, structure.at_means_jacobian(whole, joint.outer))
    units = or_one(np.maximum(np.linalg.norm(pooled, axis=0), np.linalg.norm(root, axis=0)))
    scaled = np.vstack([root * is_candidate / units, np.diag(~is_candidate)])
    _, values, axes = np.linalg.svd(scaled)

    def is_flat(axis: np.ndarray) -> bool:
        largest = np.argmax(abs(axis))
        step = 2 * (1 + abs(point[largest])) * axis / units / (axis / units)[largest]
        changes = [marginal.loss(point + sign * step) - marginal.loss(point) for sign in (1, -1)]
        return bool(np.max(np.abs(changes)) < NEGLIGIBLE**0.5)

    flat = [axis for axis in axes[values < rank_tolerance(values)] if is_flat(axis)]
    return Dependence.of(np.reshape(flat, (-1, point.size)).T, units)


def dependent_variances(marginal: Marginal, point: np.ndarray) -> Dependence:
    """Find the null directions of the Hessian in which variance parameters take part."""
    joint, hessian = marginal.integral.joint, marginal.factored_hessian(point)
    units = or_one(np.linalg.norm(hessian.dual, axis=0))
    flat = hessian.frame[:, hessian.values == 0] * units[:, None]
    shares = np.sum(flat[joint.structure.is_variance[joint.outer]] ** 2, 0) / np.sum(flat**2, 0)
    return Dependence.of(flat[:, shares > acceptance_tolerance(flat) ** 0.5], units)
