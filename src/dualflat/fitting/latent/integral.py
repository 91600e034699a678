"""The integral over the random effects, by the Laplace approximation or by adaptive quadrature.

The *inner* parameters are integrated out, and the gradient in the other, *outer* ones is exact. It
comes from the implicit function theorem at the mode and the selected inverse of the Hessian there,
as in TMB (Kristensen et al., 2016). The effects u have the mean μ and the precision matrix Q.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from dualflat.fitting.latent.joint import Cotangents, Joint, Quadratic
from dualflat.fitting.latent.quadrature import Rule
from dualflat.metrics.sparse import Factorisation, unit_vectors
from dualflat.numerics.special import LOG_2PI


def _laplace(joint: Joint, mode: Quadratic, factor: Factorisation) -> tuple[float, Any]:
    """Return the joint loss at the mode plus ½ log det H, and a function for its `Cotangents`."""

    def cotangents() -> Cotangents:
        inverse, root = factor.inverse_parts  # d log det H = trace(H⁻¹ dH)
        of_hessian = joint.block.multiplicity * inverse / 2
        only_node = mode.point[None], *np.ones((2, 1))
        return Cotangents(mode.gradient, of_hessian, root / 2**0.5, 0, [only_node])

    return mode.loss + factor.log_det / 2, cotangents


class Evaluation:
    """The marginal loss at one value of the outer parameters, with its derivatives on request.

    Attributes:
        mode: The joint loss to second order, at the mode of the inner parameters.
        factor: The factorisation of the inner Hessian there.
        loss: The negative marginal log-likelihood.
        magnitude: Times ε, a bound on the rounding error of `loss`.
    """

    def __init__(self, joint: Joint, mode: Quadratic, factor: Factorisation, rule: Rule | None):
        self.joint, self.mode, self.factor = joint, mode, factor
        determinant = joint.structure.determinant
        self._precision = determinant.factor(mode.precision)
        self._cotangents: Callable[[], Cotangents]
        loss, self._cotangents = rule.integrate(mode) if rule else _laplace(joint, mode, factor)
        constant = (determinant.rank - len(joint.inner)) * LOG_2PI
        self.loss = loss + (constant - determinant.log_det(self._precision)) / 2
        # The logarithm of a pivot has the rounding error of the whole diagonal entry.
        pivots = np.concatenate([factor.pivots, self._precision.pivots])
        self.magnitude = mode.magnitude + np.sum(1 / pivots[pivots > 0]) + abs(factor.log_det)

    @cached_property
    def mode_jacobian(self) -> np.ndarray:
        """The derivative of `mode.point`, with a column for each outer parameter."""
        joint = self.joint
        jacobian = unit_vectors(joint.size, joint.outer)
        jacobian[joint.inner] = -self.solve(self.mode.hessian.product(jacobian))[joint.inner]
        return jacobian

    def solve(self, v: np.ndarray) -> np.ndarray:
        """Apply the inverse inner Hessian to an array over all parameters. Outer rows become 0."""
        return self.joint.embed(self.factor.solve(v[self.joint.inner]))

    def partial_derivatives(self) -> tuple[Cotangents, np.ndarray]:
        """Return the loss's `Cotangents`, and its gradient with the inner parameters held."""
        cotangents = self._cotangents()
        of_determinant = self.joint.structure.determinant.gradient(self._precision) / 2
        cotangents = cotangents._replace(precision=cotangents.precision - of_determinant)
        return cotangents, self.joint.pull_back(self.mode.point, cotangents)

    @cached_property
    def gradient(self) -> np.ndarray:
        """The gradient in the outer parameters. One adjoint solve allows for the mode's move."""
        partial = self.partial_derivatives()[1]
        return (partial - self.mode.hessian.product(self.solve(partial)))[self.joint.outer]

    @cached_property
    def log_variance_slopes(self) -> np.ndarray:
        """For each outer parameter, the slope of the mean log-variance of the effects it moves."""
        structure = self.joint.structure
        no_means = np.zeros(len(structure.random.indices))
        of_precision = structure.determinant.gradient(self._precision)
        of_log_det = np.asarray(structure.prior.vjp(self.mode.point, no_means, of_precision))
        return -(of_log_det / structure.effect_counts)[self.joint.outer]

    @cached_property
    def information_root(self) -> np.ndarray:
        """A matrix R for which RᵀR approximates the Fisher information of the outer parameters.

        It measures how the rows' distributions and the effects' scores Q (u − μ) change as the mode
        follows the outer parameters. In a linear mixed model that is exactly XᵀV⁻¹X for the
        coefficients, and twice the average information (Gilmour, Thompson and Cullis, 1995) for the
        parameters of Q. For a factor on the effects it is half of the information that known
        effects would give. Both are rescaled, and taken as orthogonal to the other parameters.
        """
        structure, outer = self.joint.structure, self.joint.outer
        of_rows = structure.rows.root_along(self.mode.point, self.mode_jacobian)
        root = np.linalg.qr(np.vstack([of_rows, self._precision.whiten(self._score_slopes())]), "r")
        is_variance = structure.is_variance[outer]
        rescaling = np.where(structure.in_precision[outer], 0.5, 2) ** 0.5
        return np.vstack([root * ~is_variance, root * is_variance * rescaling])

    def _score_slopes(self) -> np.ndarray:
        """Return the derivatives of Q (u − μ) as the mode follows each outer parameter.

        At the mode it balances the data's score, so it is computed from that. A nearly singular Q
        would leave it no digits.
        """
        structure, point = self.joint.structure, self.mode.point
        random, is_effect = structure.random, structure.is_effect[:, None]
        slopes = of_data = -self.mode.data_hessian.product(self.mode_jacobian) * is_effect
        # An effect that is the mean of other effects balances their scores too.
        for _ in random.leaves if structure.in_means[random.indices].any() else ():
            zeros = np.zeros(len(random.rows))
            of_children = [structure.prior.vjp(point, v[random.indices], zeros) for v in slopes.T]
            slopes = of_data + np.transpose(of_children) * is_effect
        return slopes


class Integral:
    """Evaluates the integral at given outer parameters, with a cache and a warm start.

    The search for each mode starts from the mode at the *anchor*, the optimizer's current point.
    Where a group's effects have several modes, nearby evaluations thus stay with the same one.

    Attributes:
        start: All the parameters, from which modes are sought until there is an anchor.
        rule: The quadrature rule, or `None` for the Laplace approximation.
        failed_modes: How often the joint loss was finite, and yet no mode was found.
    """

    def __init__(self, joint: Joint, start: np.ndarray, rule: Rule | None = None):
        self.joint, self.rule, self.start, self.failed_modes = joint, rule, start, 0
        self._anchors: dict[bytes, Evaluation] = {}
        self._trials: dict[bytes, Evaluation | None] = {}

    @property
    def order(self) -> int:
        """The number of nodes for each effect, which is 1 for the Laplace approximation."""
        return 1 if self.rule is None else self.rule.order

    def at(self, outer: np.ndarray) -> Evaluation | None:
        """Return the cached or a new evaluation, or `None` if the effects have no mode there."""
        if (key := outer.tobytes()) in self._anchors:
            return self._anchors[key]
        if key not in self._trials:
            self._trials = _last_two(self._trials, key, self.evaluate(outer))
        return self._trials[key]

    def anchor(self, outer: np.ndarray) -> Evaluation:
        """Make a point whose loss is known to be finite the anchor, and return its evaluation."""
        evaluation = self.at(outer)
        assert evaluation is not None
        self._anchors = _last_two(self._anchors, outer.tobytes(), evaluation)
        return evaluation

    def evaluate(self, outer: np.ndarray, tolerance: float = 0) -> Evaluation | None:
        """Return a new evaluation, whose mode may be `tolerance` standard deviations off."""
        first = self._warm_start(outer)
        if (mode := self.joint.mode(first, tolerance)) is None:
            self.failed_modes += bool(np.isfinite(first.loss))
            return None
        evaluation = Evaluation(self.joint, *mode, self.rule)
        return evaluation if np.isfinite(evaluation.loss) else None

    def _warm_start(self, outer: np.ndarray) -> Quadratic:
        """Return the expansion at the anchor's mode, extrapolated linearly to `outer`."""
        joint, anchor = self.joint, next(reversed(self._anchors.values()), None)
        point = (self.start if anchor is None else anchor.mode.point).copy()
        move, point[joint.outer] = outer - point[joint.outer], outer
        if anchor is None:
            return joint.expand(point)
        linear = joint.expand(np.where(joint.is_inner, point + anchor.mode_jacobian @ move, point))
        if linear.loss < anchor.mode.loss + len(joint.inner):
            return linear
        unmoved = joint.expand(point)  # After a long move, the extrapolation can do harm.
        return linear if linear.loss < unmoved.loss else unmoved


def _last_two(cache: dict[bytes, Any], key: bytes, value: Any) -> dict[bytes, Any]:
    """Return the cache with this entry last. It keeps two, as each holds a whole factorisation."""
    return dict([item for item in cache.items() if item[0] != key][-1:]) | {key: value}
