"""Bounds and fixed parameters, as a change of coordinates in which the minimum is an ordinary one.

A bounded parameter is a parabola or a sine of its coordinate, which turns back at the bound. The
metric vanishes there, so it gets the part of the Hessian that the turn gives the loss, as in
Coleman and Li's scaling. A fixed parameter ignores its coordinate, which sits in a bowl of its own.
Away from the bounds, steps are straight in the parameters: a parabola would climb out of the narrow
valley that nearly dependent columns make.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from dualflat.data.parameters import Parameters, parameter_names
from dualflat.execution.policy import lazy_jit
from dualflat.metrics import DenseMetric, RootMetric, Solve, SparseMetric
from dualflat.numerics.arrays import as_array, is_list_of_numbers, on_host
from dualflat.numerics.control import PlainModule, is_concrete, select, when
from dualflat.numerics.errors import DomainError
from dualflat.numerics.frames import axis_labels
from dualflat.numerics.linalg import epsilon, finite_part, matmul, namespace, or_one
from dualflat.solve.objective import Expansion, Objective

_INSET = 1e-4
"""How far inside a start on a bound is moved, relatively. On it, every slope is 0."""
_LEAST_ROOM = 0.1
"""A straight step must leave about this share of the distance to a bound."""
_LEAST_SHARE = 0.1
"""The turn's share is 0 between the bounds and 1 on them, but 1/3 at a rate or a chance of 0."""
_NEGLIGIBLE_CHANGE = 1e-3
"""The most that the log-likelihood may change when a parameter is put on the bound it reached."""
_SHORT_STEP = 0.01
"""A step, in standard errors, over which a quadratic model holds.

So near, other bounds are seldom in its way.
"""
_FORM = "`bounds` is one pair (lower, upper), each a number or like `params`."


class Limits(PlainModule):
    lower: Array
    upper: Array
    is_fixed: Any

    @classmethod
    def none(cls, like: Any) -> "Limits":
        xp = namespace(like)
        infinity = xp.full_like(like, xp.inf)
        return cls(-infinity, infinity, xp.zeros(like.shape, bool))

    @property
    def is_limited(self) -> Array:
        """Which parameters are fixed, or have a bound."""
        return self.is_fixed | (self.lower != -np.inf) | (self.upper != np.inf)

    def distance(self, point: Array) -> Array:
        """How far each parameter is from its nearer bound."""
        return namespace(point).minimum(point - self.lower, self.upper - point)

    def on_sides(self, sides: Array, point: Array) -> Array:
        """The point with each parameter put on its lower bound for −1, and on its upper for 1."""
        xp = namespace(sides, point)
        return xp.where(sides == 0, point, xp.where(sides < 0, self.lower, self.upper))

    def among(self, indices: np.ndarray) -> "Limits":
        """The limits of the parameters at these indices."""
        return jax.tree.map(lambda a: a[indices], self)

    def chart(self, start: Array) -> "Chart":
        xp = namespace(start, self.lower, self.upper, self.is_fixed)
        inset = _INSET * xp.minimum(self.upper - self.lower, xp.where(start == 0, 1, abs(start)))
        inside = xp.where(
            start <= self.lower,
            self.lower + inset,
            xp.where(start >= self.upper, self.upper - inset, start),
        )
        return Chart(self, xp.where(self.is_fixed, start, inside))


class Chart(PlainModule):
    """Coordinates that are 0 at `origin`, so that a distant bound costs no digits."""

    limits: Limits
    origin: Array

    def __call__(self, z: Array) -> tuple[Array, Array, Array]:
        """The parameters, and their first and second derivatives."""
        return (_evaluate if namespace(z) is np else lazy_jit(_evaluate))(self, z)


def _evaluate(chart: Chart, z: Array) -> tuple[Array, Array, Array]:
    xp = namespace(z)
    origin = chart.origin
    lower, upper, is_fixed = jax.tree.leaves(chart.limits)
    has_lower, has_upper = (lower > -np.inf) & ~is_fixed, (upper < np.inf) & ~is_fixed
    below, above = xp.where(has_lower, origin - lower, 1), xp.where(has_upper, upper - origin, 1)
    # From the nearer end, where the digits matter.
    sign = xp.where(has_lower & (~has_upper | (below <= above)), 1, -1).astype(z.dtype)
    near, width = xp.where(sign > 0, below, above), below + above
    root, angle = xp.sqrt(near), xp.arcsin(xp.sqrt(near / width))
    parabola = z * (z + 2 * root), 2 * (z + root), 2 + 0 * z
    turn = 2 * (z + angle)
    sine = width * xp.sin(z) * xp.sin(z + 2 * angle), width * xp.sin(turn), 2 * width * xp.cos(turn)
    curved = (
        sign * xp.where(has_lower & has_upper, a, b) for a, b in zip(sine, parabola, strict=True)
    )
    is_plain = ~(has_lower | has_upper | is_fixed)
    move, slope, bend = (xp.where(has_lower | has_upper, a, 0) for a in curved)
    point = xp.where(is_plain, z, origin + move)
    # Rounding must neither cross a bound nor meet it: at a chance of 0 there are no derivatives.
    low, high = (
        end + inwards * 2 * epsilon(z) * xp.maximum(gap, abs(finite_part(end)))
        for end, inwards, gap in ((lower, 1, below), (upper, -1, above))
    )
    kept = xp.where(is_fixed, point, xp.clip(point, low, high))
    if xp is not np:
        kept = jax.lax.stop_gradient(kept) + (point - jax.lax.stop_gradient(point))
    return kept, slope + is_plain, bend


class Bounded(PlainModule, Objective):
    """An objective in the coordinates of a chart. It adds no kernel to those of the objective."""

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
        """The objective, what the chart gives, and 1 for each fixed parameter."""
        return self.objective, *self.chart(z), self.chart.limits.is_fixed.astype(z.dtype)

    def loss(self, z: Array) -> Array:
        objective, point, _, _, held = self.at(z)
        return objective.loss(point) + (held * z**2).sum() / 2

    def gradient(self, z: Array) -> Array:
        objective, point, slope, _, held = self.at(z)
        return _through(slope, objective.gradient(point)) + held * z

    def slope(self, z: Array, v: Array) -> Array:
        objective, point, slope, _, held = self.at(z)
        return objective.slope(point, slope * v) + (held * z * v).sum()

    def expand(self, z: Array, *, robust: bool) -> Expansion:
        return self._expand(z, robust, abs)

    def way_off_bounds(self, z: Array, noise: Array, *, robust: bool) -> Array:
        """On a bound the chart's slope is 0, also if the loss falls inwards. Among nearly dependent
        parameters no straight line in z shows that fall, so this takes a natural gradient step that
        heeds only the bounds that the gradient presses on."""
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
        xp = namespace(z)
        objective, point, slope, bend, held = self.at(z)
        own = objective.expand(point, robust=robust)
        extra = positive(_through(bend, own.gradient)) + held
        metric = cast(Any, own.metric)
        if isinstance(metric, DenseMetric):
            metric = DenseMetric(_through(slope * slope[:, None], metric.matrix) + xp.diag(extra))
        elif isinstance(metric, SparseMetric):
            metric = metric.scaled(slope).plus_diagonal(extra)
        else:
            metric = RootMetric(
                xp.concatenate([_through(slope, metric.root), xp.diag(xp.sqrt(extra))])
            )
        loss = own.loss + (held * z**2).sum() / 2
        gradient = _through(slope, own.gradient) + held * z
        return own._replace(loss=loss, gradient=gradient, metric=metric)

    def connection(self, z: Array, v: Array) -> Array:
        objective, point, slope, _, _ = self.at(z)
        return _through(slope, objective.connection(point, slope * v))

    def straightened(self, z: Array, displacement: Array) -> Array:
        """Return the step d that is straight in the parameters.

        It solves point(z + d) = point(z) + slope · displacement, a quadratic in d or tan d.
        """
        xp, limits = namespace(z), self.chart.limits
        _, _, slope, bend, _ = self.at(z)
        is_sine = (limits.lower > -np.inf) & (limits.upper < np.inf)
        room = 1 + displacement * (2 * bend / slope - 4 * is_sine * displacement)
        root = 2 * displacement / (1 + xp.sqrt(room))
        straight = xp.where(is_sine, xp.arctan(root), root)
        return xp.where((room > _LEAST_ROOM) & (slope != 0), straight, displacement)

    def point_for_errors(self, z: Array, sides: Array, exact: Array) -> Array:
        """The point just inside the bounds, unless the `exact` one on them switches others off."""
        objective, point, *_ = self.at(z)
        is_off = when(sides.any(), lambda: switched_off(objective, exact, point).any(), sides.any())
        return select(is_off, exact, point)

    def holding(self, sides: Array, point: Array) -> tuple["Bounded", Array]:
        """The objective with the parameters on those sides fixed and no bounds, and the point."""
        is_fixed = self.chart.limits.is_fixed | (sides != 0)
        return self.of(self.objective, replace(Limits.none(point), is_fixed=is_fixed), point)

    def hessian(self, z: Array, frame: Array) -> Array:
        point, slope, extra = self.second_order(z)
        own = self.objective.hessian(point, slope[:, None] * frame)
        return own + matmul(frame.T * extra, frame)

    def newton_solver(self, z: Array, units: Array, shift: Array) -> Solve:
        point, slope, extra = self.second_order(z)
        return self.objective.newton_solver(point, slope * units, shift + units * extra * units)

    def second_order(self, z: Array) -> tuple[Array, Array, Array]:
        """The parameters, their slopes, and the diagonal that the chart adds to the Hessian."""
        objective, point, slope, bend, held = self.at(z)
        return point, slope, _through(bend, objective.gradient(point)) + held

    def sharpness(self, z: Array, offset: Array) -> Array:
        objective, point, slope, _, _ = self.at(z)
        return objective.sharpness(point, slope * offset)

    def sensitivity(self, z: Array) -> Array:
        objective, point, *_ = self.at(z)
        return objective.sensitivity(point)

    def sides(self, z: Array, variances: Array) -> Array:
        """−1 for a parameter that its lower bound holds back, 1 for its upper, and otherwise 0.

        A bound holds if it has been reached, and the chart's turn gives a fair share of the
        curvature that the other parameters leave. `variances` are those of the coordinates. A
        bound that can only be reached together with other parameters is left to `faces.py`.
        """
        xp, limits = namespace(z), self.chart.limits
        objective, point, slope, bend, _ = self.at(z)
        _, gradient, metric, _, unit, _ = objective.expand(point, robust=False)
        turn = _through(bend, gradient)
        distance = limits.distance(point)
        fall, rise = distance * abs(gradient), distance**2 * metric.diagonal() / 2
        is_reached = fall + rise <= _NEGLIGIBLE_CHANGE * unit**2
        # An optimum just inside, in a narrow valley, would be left by a move to the bound.
        is_reached &= rise - fall <= _SHORT_STEP**4 * unit**2
        share = turn * xp.fmax(variances, 1 / (slope**2 * metric.diagonal() + abs(turn)))
        is_held = is_reached & (share > _LEAST_SHARE)
        return xp.where(is_held, -xp.sign(bend), 0).astype(xp.int32)


def switched_off(objective: Objective, point: Array, elsewhere: Array) -> Array:
    """Which parameters have no effect at `point`, though they have one `elsewhere`."""
    norms, before = (objective.expand(a, robust=False).metric.norms() for a in (point, elsewhere))
    return (norms == 0) & (before > 0) & (norms < np.inf).all()


def _through(factor: Array, values: Array) -> Array:
    """The product, in which a parameter that does not move needs no derivative."""
    return factor * namespace(factor, values).where(factor == 0, 0, values)


def read_limits(bounds: object, fixed: object, parameters: Parameters) -> Limits | None:
    if bounds is None and fixed is None:
        return None
    is_pairs = isinstance(bounds, list) and all(isinstance(pair, tuple) for pair in bounds)
    if bounds is not None and (
        is_pairs or not isinstance(bounds, tuple | list) or len(bounds) != 2
    ):
        raise TypeError(_FORM)
    start = on_host(parameters.start)
    lower, upper = (None, None) if bounds is None else bounds
    lower = _flat(lower, -np.inf, parameters, "The lower bounds").astype(start.dtype)
    upper = _flat(upper, np.inf, parameters, "The upper bounds").astype(start.dtype)
    limits = Limits(lower, upper, _flat(fixed, False, parameters, "`fixed`"))
    if limits.is_fixed.dtype != bool:
        raise TypeError("`fixed` takes True or False for each parameter. Its value is its start.")
    if is_concrete((lower, upper)) and (lower >= upper).any():
        raise ValueError(f"Each lower bound must be below its upper. {_FORM} See also `fixed`.")
    is_inside = (lower <= start) & (start <= upper)
    if not is_concrete(is_inside):
        return replace(limits, lower=jnp.where(is_inside, lower, jnp.nan))
    for i in np.flatnonzero(~np.asarray(is_inside))[:1]:
        name = parameter_names(parameters.unravel(start), parameters.labels)[i]
        raise DomainError(
            f"{name} starts at {start[i]}, outside its bounds [{lower[i]}, {upper[i]}]."
        )
    return limits


def _flat(given: PyTree, default: float, parameters: Parameters, name: str) -> Any:
    """A value for each parameter, from a pytree like them or like their upper levels.

    A dict may leave keys out, and `None` stands for the default.
    """

    def spread(given: Any, like: PyTree) -> list[Any]:
        if given is None or not (jax.tree.leaves(like)):
            return [np.full(leaf.size, default) for leaf in jax.tree.leaves(like)]
        if isinstance(like, dict) and isinstance(given, dict):
            if unknown := given.keys() - like.keys():
                raise ValueError(f"{name}: `params` has no key {unknown.pop()!r}.")
            return [a for key in sorted(like) for a in spread(given.get(key), like[key])]
        if hasattr(like, "shape"):
            if isinstance(given, dict):
                given = _by_label(given, parameters, like, name)
            values = as_array(_with_default(given, default), name)
            if values.size == 1 < like.size and values.ndim:
                raise ValueError(f"{name}: one entry was given for {like.size}.")
            try:
                return [namespace(values).broadcast_to(values, like.shape).ravel()]
            except ValueError:
                raise ValueError(
                    f"{name}: the shape {values.shape} does not fit {like.shape}."
                ) from None
        children, structure = jax.tree.flatten(like, lambda node: node is not like)
        if np.isscalar(given) or getattr(given, "shape", None) == ():
            parts = [given] * len(children)
        else:
            parts = jax.tree.leaves(given, lambda node: node is not given)
        if len(parts) != len(children):
            raise ValueError(f"{name} must have the structure of `params`, {structure}.")
        return [a for part, child in zip(parts, children, strict=True) for a in spread(part, child)]

    labelled: Any = (axis_labels(a)[0] for a in jax.tree.leaves(given, is_list_of_numbers))
    for labels in filter(lambda own: own is not None, labelled):
        if tuple(map(str, labels)) not in parameters.labels:
            raise ValueError(
                f"{name}: the labels {list(labels)} are not the parameters', in order."
            )
    parts = spread(given, parameters.unravel(on_host(parameters.start)))
    return namespace(*parts).concatenate(parts)


def _by_label(given: dict[Any, Any], parameters: Parameters, like: Any, name: str) -> list[Any]:
    """Read a dict of limits for a vector whose entries have labels.

    Those come from a pandas object or from a frame's columns.
    """
    keys = {str(key): value for key, value in given.items()}
    found = {own for own in parameters.labels if own and like.shape == (len(own),)}
    found = {own for own in found if keys.keys() <= set(own)}
    if len(found) != 1:
        raise ValueError(f"{name}: {list(keys)} are not the labels of one vector of parameters.")
    return [keys.get(label) for label in found.pop()]


def _with_default(given: object, default: float) -> object:
    if isinstance(given, list | tuple):
        return [_with_default(item, default) for item in given]
    return default if given is None else given
