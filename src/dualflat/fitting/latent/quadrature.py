"""Adaptive Gauss-Hermite quadrature, for random effects that fall into small independent groups.

Each group's nodes are centred on its mode and scaled by its Hessian (Liu and Pierce, 1994). The
groups are independent, so one evaluation of the joint loss serves one node of every group.
"""

from collections.abc import Callable
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax import Array

from dualflat.fitting.latent.joint import Cotangents, Joint, Quadratic
from dualflat.fitting.latent.prior import Prior
from dualflat.numerics.arrays import to_jax
from dualflat.numerics.control import PlainModule
from dualflat.staging.tracing import kernel

_ORDERS = (5, 9, 17, 33, 65, 129)
"""The numbers of nodes for each effect that are tried."""
_MAX_NODES = 5000
"""The most nodes for one group. Each costs a pass over the rows. This allows three effects."""
_BATCH_ROWS, _MAX_BATCH = 2**14, 33
"""Nodes are evaluated in batches of about so many rows in all, and of at most so many nodes. Larger
batches save calls, but leave the processor's cache."""
_PRECISION_SHARE = 1 / 16
"""This share of the effects' precision is added to the Hessian. Where a second mode appears, as in
a group of zeros under zero-inflation, the Hessian alone goes to 0 and would scatter the nodes."""


class _PriorByGroup(PlainModule):
    """The quadratic form in the effects' log-density, summed within each of `count` groups."""

    prior: Prior
    term_groups: Array
    """The group of each term of the prior."""
    count: int = eqx.field(static=True)

    dtype = np.dtype(float)

    @kernel
    def losses(self, points: Array, precision: Array) -> Array:
        """Return the prior's loss with the shape (points, groups)."""
        terms = jax.vmap(self.prior.terms, (0, None), 1)(points, precision)
        return jax.ops.segment_sum(terms, self.term_groups, self.count).T

    @kernel
    def gradients(self, points: Array, weights: Array) -> Array:
        """Return the gradient at each point, for `weights` of the shape (points, groups)."""
        gradient = jax.grad(lambda t, weights: self.prior.terms(t) @ weights[self.term_groups])
        return jax.vmap(gradient)(points, weights)


class Groups:
    """A partition of the effects into equally large groups, over which the integral factorises.

    Attributes:
        members: The indices of the effects, with a row for each group.
        width: The number of effects in a group.
        row_groups: The group that each row of the data reads.
        term_groups: The group of each term of the prior.
        orders: The numbers of nodes for each effect that are affordable at this width.
    """

    def __init__(self, joint: Joint, labels: np.ndarray, row_groups: np.ndarray):
        """`labels` has the group of each effect."""
        self.joint, structure, count = joint, joint.structure, int(labels.max()) + 1
        members = np.argsort(labels, kind="stable").reshape(count, -1)
        self.members, self.width = joint.inner[members], members.shape[1]
        self._triangle = np.tril_indices(self.width)
        self._places = joint.block.places(*(members[:, side] for side in self._triangle))
        self._is_stored = (self._places > 0) | np.equal(*self._triangle)
        self.row_groups = row_groups
        self.term_groups = labels[np.searchsorted(joint.inner, structure.random.rows)]
        self._prior = _PriorByGroup(structure.prior, to_jax(self.term_groups), count)
        self.batch_size = int(np.clip(_BATCH_ROWS // len(row_groups), 1, _MAX_BATCH))
        self.orders = [order for order in _ORDERS if order**self.width <= _MAX_NODES]

    @classmethod
    def find(cls, joint: Joint) -> "Groups | None":
        """Return the connected components of the inner Hessian, or `None` if they do not suit."""
        structure, block = joint.structure, joint.block
        looked_up, is_reml = structure.rows.slots.looked_up, ~structure.is_effect[joint.inner].all()
        if len(block.shared) or is_reml or not looked_up.size:
            return None
        labels = block.components()
        sizes, groups = np.bincount(labels), np.zeros(joint.size, int)
        # The second order must be affordable, since each rule is checked against another.
        if sizes.min() < sizes.max() or _ORDERS[1] ** int(sizes[0]) > _MAX_NODES:
            return None
        groups[joint.inner] = labels
        return cls(joint, labels, groups[looked_up].max(1))

    def losses(self, points: np.ndarray, precision: np.ndarray) -> np.ndarray:
        """Return the joint loss with the shape (points, groups), for the effects' `precision`."""
        by_row = self.joint.structure.rows.losses(points)
        by_group = [np.bincount(self.row_groups, losses, len(self.members)) for losses in by_row]
        return np.array(by_group) + self._prior.losses(points, precision)

    def gradients(self, points: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the joint loss's gradient at each point, for `weights` of (points, groups)."""
        rows = self.joint.structure.rows
        of_rows = rows.gradients(points, lambda chunk: weights[:, self.row_groups[chunk]])
        return of_rows + self._prior.gradients(points, weights)

    def is_near_fold(self, mode: Quadratic) -> bool:
        """Return whether some group's mode may be about to vanish, and so moves very fast.

        That needs data that are not log-concave, and cancel half or more of the prior's precision.
        """
        return bool((np.linalg.eigvalsh(self.blocks(mode, -0.5)) < 0).any())

    def blocks(self, mode: Quadratic, share: float) -> np.ndarray:
        """Return the lower triangle of each group's inner Hessian plus `share` × its precision."""
        values = self.joint.inner_hessian(mode).values
        values[self.joint.precision_places] += share * mode.precision
        blocks = np.zeros((len(self.members), self.width, self.width))
        blocks[:, *self._triangle] = values[self._places] * self._is_stored
        return blocks

    def scatter(self, blocks: np.ndarray) -> np.ndarray:
        """Return values on the inner Hessian's pattern, from each group's lower triangle."""
        entries = (blocks[:, *self._triangle] * self._is_stored).ravel()
        return np.bincount(self._places.ravel(), entries, len(self.joint.block.rows))


class Rule(NamedTuple):
    """A product rule with `order` Gauss-Hermite nodes for each effect of a group."""

    groups: Groups
    order: int

    def integrate(self, mode: Quadratic) -> tuple[float, Callable[[], Cotangents]]:
        """Return −log ∫ exp(−joint loss) du up to a constant, and a function for `Cotangents`."""
        groups, joint = self.groups, self.groups.joint
        roots = np.linalg.inv(np.linalg.cholesky(groups.blocks(mode, _PRECISION_SHARE))).mT
        nodes, log_weights = _product_rule(self.order, groups.width, groups.batch_size)

        def points(z: np.ndarray, is_moved: Any = True) -> np.ndarray:
            moved = np.tile(mode.point, (len(z), 1))
            moved[:, groups.members] += is_moved * np.einsum("gij,nj->ngi", roots, z)
            return moved

        # The terms have the shape (batches, nodes, groups).
        losses = np.array([groups.losses(points(z), mode.precision) for z in nodes])
        terms = log_weights[..., None] - losses
        terms = np.where(np.isnan(terms), -np.inf, terms)  # These are beyond the model's domain.
        log_integrals = np.log(np.exp(terms - terms.max((0, 1))).sum((0, 1))) + terms.max((0, 1))

        def cotangents() -> Cotangents:
            gradient, of_roots = np.zeros_like(mode.point), np.zeros_like(roots)
            batches = [*zip(nodes, np.exp(terms - log_integrals), strict=True)]
            for z, posterior in batches:  # A node of weight 0 stays at the mode, to avoid 0 × NaN.
                gradients = groups.gradients(points(z, posterior[..., None] > 0), posterior)
                gradient += gradients.sum(0)
                of_roots += np.einsum("ngi,nj->gij", gradients[:, groups.members], z)
            # Differentiate back through the Cholesky factorisation, as in Murray (2016).
            identity = np.eye(groups.width)
            half_diagonal = 1 - identity / 2
            lower = np.tril(of_roots.mT @ roots - identity) * half_diagonal
            of_hessian = groups.scatter(-roots @ (lower + lower.mT) @ roots.mT * half_diagonal)
            of_precision = _PRECISION_SHARE * of_hessian[joint.precision_places]
            weighted_nodes = (
                (points(z, w[..., None] > 0), w[:, groups.row_groups], w[:, groups.term_groups])
                for z, w in batches
            )
            no_root = np.zeros((len(joint.inner), 0))
            return Cotangents(gradient, of_hessian, no_root, of_precision, weighted_nodes)

        return -log_integrals.sum() - np.log(roots.diagonal(0, 1, 2)).sum(), cotangents


@cache
def _product_rule(order: int, width: int, batch_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the nodes and log-weights in equal batches, padded with nodes of weight 0."""
    abscissae, weights = np.polynomial.hermite_e.hermegauss(order)
    picks = np.array([*product(range(order), repeat=width)])
    logs = (np.log(weights / weights.sum()) + abscissae**2 / 2)[picks].sum(1)
    padding = 0, -len(picks) % batch_size
    nodes = np.pad(abscissae[picks], [padding, (0, 0)]).reshape(-1, batch_size, width)
    return nodes, np.pad(logs, padding, constant_values=-np.inf).reshape(-1, batch_size)
