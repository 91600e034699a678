"""Bounds and fixed parameters, as a change of coordinates that makes the problem unconstrained.

A parameter with one bound is a parabola in its coordinate z, and one with two is a sine, as in
MINUIT. Either turns back at the bound, so a minimum on the bound is an ordinary minimum in z. The
metric vanishes there, so it gets the term that the turn adds to the Hessian, as in Coleman and Li's
scaling. A fixed parameter ignores its coordinate, which gets the loss z² / 2 to keep it at 0.

Away from the bounds, steps are straight in the parameters and not in z. A curved step would climb
out of the narrow valley that nearly dependent columns make.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import jax
import numpy as np
from jax import Array

from dualflat.execution.policy import lazy_jit
from dualflat.metrics import DenseMetric, RootMetric, Solve, SparseMetric
from dualflat.numerics.control import PlainModule, select, when
from dualflat.numerics.linalg import epsilon, finite_part, matmul, namespace, or_one
from dualflat.solve.objective import Expansion, Objective

_INSET = 1e-4
"""How far a start on a bound is moved inside, relative to its size. On the bound, every slope in z
is 0. A larger inset leaves the bound sooner, and strays further from the user's start."""
_LEAST_ROOM = 0.1
"""A straight step must leave about this share of the distance to a bound. A longer one stays
straight in z, and so turns back at the bound. A larger share gives up straight steps sooner."""
_LEAST_SHARE = 0.1
"""A bound is active if the chart's second derivative gives more than this share of the curvature in
z. The share is 0 between the bounds and 1 on them, but only 1/3 at a rate or a probability of 0."""
_NEGLIGIBLE_CHANGE = 1e-3
"""The most that the log-likelihood may change when a parameter is put on the bound it reached."""
_SHORT_STEP = 0.01
"""A step, in standard errors, that is short enough for a quadratic model to hold and for other
bounds to be seldom in its way. A shorter one gains too little to be told from rounding."""


class Limits(PlainModule):
    """The lower and the upper bound of each flat parameter, and whether it is fixed."""

    lower: Array
    upper: Array
    is_fixed: Any

    @classmethod
    def none(cls, like: Any) -> "Limits":
        """Return limits that restrict nothing, for parameters shaped as `like`."""
        xp = namespace(like)
        infinity = xp.full_like(like, xp.inf)
        return cls(-infinity, infinity, xp.zeros(like.shape, bool))

    @property
    def is_limited(self) -> Array:
        """Which parameters are fixed, or have a bound."""
        return self.is_fixed | (self.lower != -np.inf) | (self.upper != np.inf)

    def distance(self, point: Array) -> Array:
        """Return how far each parameter is from its nearer bound."""
        return namespace(point).minimum(point - self.lower, self.upper - point)

    def on_sides(self, sides: Array, point: Array) -> Array:
        """Return the point with each parameter on its lower bound for −1, or its upper for 1."""
        xp = namespace(sides, point)
        return xp.where(sides == 0, point, xp.where(sides < 0, self.lower, self.upper))

    def among(self, indices: np.ndarray) -> "Limits":
        """Return the limits of the parameters at these indices."""
        return jax.tree.map(lambda a: a[indices], self)

    def chart(self, start: Array) -> "Chart":
        """Return coordinates whose origin is the start, moved inside any bound that it is on."""
        xp = namespace(start, self.lower, self.upper, self.is_fixed)
        inset = _INSET * xp.minimum(self.upper - self.lower, xp.where(start == 0, 1, abs(start)))
        inside = xp.where(
            start <= self.lower,
            self.lower + inset,
            xp.where(start >= self.upper, self.upper - inset, start),
        )
        return Chart(self, xp.where(self.is_fixed, start, inside))


class Chart(PlainModule):
    """The map from z to bounded parameters. It is centred on `origin`, which keeps their digits."""

    limits: Limits
    origin: Array

    def __call__(self, z: Array) -> tuple[Array, Array, Array]:
        """Return the parameters, and their first and second derivatives in z."""
        return (_evaluate if namespace(z) is np else lazy_jit(_evaluate))(self, z)


def _evaluate(chart: Chart, z: Array) -> tuple[Array, Array, Array]:
    """Evaluate the chart, for NumPy or JAX arrays.

    For an origin at the distance d from the nearer bound, a parameter's distance from that bound is
    (z + √d)², or w sin²(z + a) with w sin² a = d if the bounds are w apart. Both are written as
    differences from the origin. A parameter with no bounds is z itself.
    """
    xp = namespace(z)
    origin = chart.origin
    lower, upper, is_fixed = jax.tree.leaves(chart.limits)
    has_lower, has_upper = (lower > -np.inf) & ~is_fixed, (upper < np.inf) & ~is_fixed
    below, above = xp.where(has_lower, origin - lower, 1), xp.where(has_upper, upper - origin, 1)
    # Distances are measured from the nearer bound, where the digits matter.
    sign = xp.where(has_lower & (~has_upper | (below <= above)), 1, -1).astype(z.dtype)
    near, width = xp.where(sign > 0, below, above), below + above
    root, angle = xp.sqrt(near), xp.arcsin(xp.sqrt(near / width))
    parabola = z * (z + 2 * root), 2 * (z + root), 2 + 0 * z
    phase = 2 * (z + angle)
    sine = (
        width * xp.sin(z) * xp.sin(z + 2 * angle),
        width * xp.sin(phase),
        2 * width * xp.cos(phase),
    )
    curved = (
        sign * xp.where(has_lower & has_upper, a, b) for a, b in zip(sine, parabola, strict=True)
    )
    is_plain = ~(has_lower | has_upper | is_fixed)
    move, slope, second_derivative = (xp.where(has_lower | has_upper, a, 0) for a in curved)
    point = xp.where(is_plain, z, origin + move)
    # Rounding must neither cross a bound nor meet it: a probability of 0 has no derivatives.
    low, high = (
        end + inwards * 2 * epsilon(z) * xp.maximum(gap, abs(finite_part(end)))
        for end, inwards, gap in ((lower, 1, below), (upper, -1, above))
    )
    clipped = xp.where(is_fixed, point, xp.clip(point, low, high))
    if xp is not np:
        clipped = jax.lax.stop_gradient(clipped) + (point - jax.lax.stop_gradient(point))
    return clipped, slope + is_plain, second_derivative


class Bounded(PlainModule, Objective):
    """An objective in the coordinates of a chart. It reuses the objective's compiled functions."""

    objective: Any
    chart: Chart

    @property
    def dtype(self) -> Any:
        return self.objective.dtype

    @classmethod
    def of(cls, objective: Objective, limits: Limits, start: Array) -> tuple["Bounded", Array]:
        """Return the bounded objective, and the start in its coordinates."""
        return cls(objective, limits.chart(start)), start * ~limits.is_limited

    def at(self, z: Array) -> tuple[Objective, Array, Array, Array, Array]:
        """Return what the chain rule needs at z.

        That is the inner objective, the parameters, their first and second derivatives in z, and a
        mask that is 1 for each fixed parameter.
        """
        return self.objective, *self.chart(z), self.chart.limits.is_fixed.astype(z.dtype)

    def parameters_at(self, z: Array) -> Array:
        return self.chart(z)[0]

    def loss(self, z: Array) -> Array:
        objective, point, _, _, is_fixed = self.at(z)
        return objective.loss(point) + (is_fixed * z**2).sum() / 2

    def gradient(self, z: Array) -> Array:
        objective, point, slope, _, is_fixed = self.at(z)
        return _chain(slope, objective.gradient(point)) + is_fixed * z

    def slope(self, z: Array, v: Array) -> Array:
        objective, point, slope, _, is_fixed = self.at(z)
        return objective.slope(point, slope * v) + (is_fixed * z * v).sum()

    def expand(self, z: Array, *, robust: bool) -> Expansion:
        return self._expand(z, robust, abs)

    def step_off_bounds(self, z: Array, noise: Array, *, robust: bool) -> Array:
        """Return a step away from a bound that lowers the loss by more than `noise`, or zeros.

        On a bound the slope in z is 0, even if the loss falls inwards. Among nearly dependent
        parameters, no straight line in z shows that fall. So this tries a natural gradient step
        that heeds only the bounds on which the gradient presses.
        """
        xp, limits = namespace(z), self.chart.limits

        def search() -> Array:
            loss, gradient, metric, _, unit, _ = self._expand(z, robust, lambda a: xp.maximum(a, 0))
            natural = metric.factorize(or_one(metric.norms()))(0.0)(gradient)
            length = xp.sqrt(abs(matmul(gradient, natural)))
            step = self.straightened(z, -natural * xp.minimum(1, _SHORT_STEP * unit / length))
            is_lower = self.loss(z + step) < loss - xp.maximum(noise, _SHORT_STEP**4 * unit**2)
            return xp.where(is_lower, step, 0)

        return when((limits.is_limited & ~limits.is_fixed).any(), search, xp.zeros_like(z))

    def _expand(self, z: Array, robust: bool, positive: Callable[[Array], Array]) -> Expansion:
        """Expand the loss in z. `positive` makes the chart's term of the Hessian nonnegative."""
        xp = namespace(z)
        objective, point, slope, second_derivative, is_fixed = self.at(z)
        inner = objective.expand(point, robust=robust)
        extra = positive(_chain(second_derivative, inner.gradient)) + is_fixed
        metric = cast(Any, inner.metric)
        if isinstance(metric, DenseMetric):
            metric = DenseMetric(_chain(slope * slope[:, None], metric.matrix) + xp.diag(extra))
        elif isinstance(metric, SparseMetric):
            metric = metric.scaled(slope).plus_diagonal(extra)
        else:
            metric = RootMetric(
                xp.concatenate([_chain(slope, metric.root), xp.diag(xp.sqrt(extra))])
            )
        loss = inner.loss + (is_fixed * z**2).sum() / 2
        gradient = _chain(slope, inner.gradient) + is_fixed * z
        return inner._replace(loss=loss, gradient=gradient, metric=metric)

    def connection(self, z: Array, v: Array) -> Array:
        objective, point, slope, _, _ = self.at(z)
        return _chain(slope, objective.connection(point, slope * v))

    def straightened(self, z: Array, displacement: Array) -> Array:
        """Return the step d that is straight in the parameters.

        It solves point(z + d) = point(z) + slope · displacement, a quadratic in d or tan d.
        """
        xp, limits = namespace(z), self.chart.limits
        _, _, slope, second_derivative, _ = self.at(z)
        is_sine = (limits.lower > -np.inf) & (limits.upper < np.inf)
        discriminant = 1 + displacement * (
            2 * second_derivative / slope - 4 * is_sine * displacement
        )
        root = 2 * displacement / (1 + xp.sqrt(discriminant))
        straight = xp.where(is_sine, xp.arctan(root), root)
        return xp.where((discriminant > _LEAST_ROOM) & (slope != 0), straight, displacement)

    def point_for_errors(self, z: Array, sides: Array, exact: Array) -> Array:
        """Return the point at which to compute standard errors.

        It is the point at z, just inside the bounds, since derivatives may not exist on them. But
        it is `exact`, the point on the bounds, if some other parameter loses all effect there.
        """
        objective, point, *_ = self.at(z)
        is_off = when(sides.any(), lambda: switched_off(objective, exact, point).any(), sides.any())
        return select(is_off, exact, point)

    def holding(self, sides: Array, point: Array) -> tuple["Bounded", Array]:
        """Return the unbounded objective with the parameters on `sides` fixed, and the point."""
        is_fixed = self.chart.limits.is_fixed | (sides != 0)
        return self.of(self.objective, replace(Limits.none(point), is_fixed=is_fixed), point)

    def hessian(self, z: Array, frame: Array) -> Array:
        point, slope, extra = self.second_order(z)
        inner = self.objective.hessian(point, slope[:, None] * frame)
        return inner + matmul(frame.T * extra, frame)

    def newton_solver(self, z: Array, units: Array, shift: Array) -> Solve:
        point, slope, extra = self.second_order(z)
        return self.objective.newton_solver(point, slope * units, shift + units * extra * units)

    def second_order(self, z: Array) -> tuple[Array, Array, Array]:
        """Return the parameters, their slopes, and the chart's diagonal term of the Hessian."""
        objective, point, slope, second_derivative, is_fixed = self.at(z)
        return point, slope, _chain(second_derivative, objective.gradient(point)) + is_fixed

    def sharpness(self, z: Array, offset: Array) -> Array:
        objective, point, slope, _, _ = self.at(z)
        return objective.sharpness(point, slope * offset)

    def sensitivity(self, z: Array) -> Array:
        objective, point, *_ = self.at(z)
        return objective.sensitivity(point)

    def sides(self, z: Array, variances: Array) -> Array:
        """Return −1 for each active lower bound, 1 for each active upper bound, and otherwise 0.

        A bound is active if it has been reached, and the chart's second derivative gives more than
        `_LEAST_SHARE` of 1 / `variances`, the marginal precision of z. A bound that can only be
        reached together with other parameters is left to `faces.py`.
        """
        xp, limits = namespace(z), self.chart.limits
        objective, point, slope, second_derivative, _ = self.at(z)
        _, gradient, metric, _, unit, _ = objective.expand(point, robust=False)
        from_turn = _chain(second_derivative, gradient)
        distance = limits.distance(point)
        fall, rise = distance * abs(gradient), distance**2 * metric.diagonal() / 2
        is_reached = fall + rise <= _NEGLIGIBLE_CHANGE * unit**2
        # An optimum just inside, in a narrow valley, would be left by a move to the bound.
        is_reached &= rise - fall <= _SHORT_STEP**4 * unit**2
        share = from_turn * xp.fmax(variances, 1 / (slope**2 * metric.diagonal() + abs(from_turn)))
        is_held = is_reached & (share > _LEAST_SHARE)
        return xp.where(is_held, -xp.sign(second_derivative), 0).astype(xp.int32)


def switched_off(objective: Objective, point: Array, elsewhere: Array) -> Array:
    """Return which parameters have no effect at `point`, though they have one `elsewhere`.

    An example is a decay rate, when its amplitude is 0.
    """
    norms, before = (objective.expand(a, robust=False).metric.norms() for a in (point, elsewhere))
    return (norms == 0) & (before > 0) & (norms < np.inf).all()


def _chain(factor: Array, values: Array) -> Array:
    """Apply the chain rule's factor. Where that is 0, the value may be NaN or infinite."""
    return factor * namespace(factor, values).where(factor == 0, 0, values)
