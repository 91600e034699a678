"""The constructors of `Geometry`. Each makes a `Source`, which gives the geometry at any point.

The dimension and the dtype of the points are unknown until a method is called. So each constructor
checks what it can at once, and returns a `Builder` that traces the function later.
"""

from collections.abc import Callable
from dataclasses import replace
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from jaxtyping import PyTree

from dualflat.data.reader import check_data, read_data
from dualflat.distributions.sample_spaces import Interval, Points
from dualflat.geometry.embedding import Submanifold
from dualflat.geometry.models import Support, model_source
from dualflat.geometry.sources import DivergenceSource, PotentialSource, Source
from dualflat.geometry.statistical_manifold import MetricSource, in_frame
from dualflat.metrics import Metric
from dualflat.numerics.arrays import Numbers, as_array, to_jax
from dualflat.numerics.derivatives import Map
from dualflat.numerics.errors import check_size
from dualflat.numerics.linalg import matmul
from dualflat.numerics.matrices import unpack
from dualflat.potentials import Potential
from dualflat.potentials.base import as_potential
from dualflat.staging.indices import stage_checked
from dualflat.staging.tracing import Staged

Builder = Callable[[Map, Array], Source]
"""A function `build(chart, point)`. The chart maps the present coordinates to those of the user's
function, and composes all pullbacks so far. The point is an example, for its shape and dtype."""


def from_divergence(divergence: Callable[[Array, Array], Array]) -> Builder:
    """Return the builder for a scalar function of two points."""
    _check_callable(divergence, "divergence")

    def build(chart: Map, point: Array) -> Source:
        def scalar(a: Array, b: Array) -> Array:
            value = jnp.asarray(divergence(chart(a), chart(b)), a.dtype)
            if value.size != 1:
                raise ValueError(f"A divergence must return a scalar, got shape {value.shape}.")
            return value.reshape(())

        return DivergenceSource(stage(scalar, point, point))

    return build


def from_potential(given: Potential | Map) -> Builder:
    """Return the builder for a convex potential of a scalar, a vector or a symmetric matrix."""
    _check_callable(given, "potential")
    potential = as_potential(given)
    if potential.is_constrained:
        raise ValueError(
            f"The domain of {type(potential).__name__} has no free coordinates. Choose some, as in "
            "`from_divergence(lambda a, b: potential.divergence(chart(b), chart(a)))`."
        )

    def build(chart: Map, point: Array) -> Source:
        def to_point(t: Array) -> Array:
            t, ndim = chart(t), potential.domain.ndim
            return unpack(t) if ndim == 2 else t if ndim else t.reshape(())

        staged = stage(to_point, point)
        return PotentialSource(potential._prepared(jax.eval_shape(staged, point)), staged)

    return build


def from_metric(metric: Callable[[Array], Any], cubic_tensor: Map | None) -> Builder:
    """Return the builder for a metric and an optional cubic tensor, each a function of a point."""
    _check_callable(metric, "metric")
    if cubic_tensor is not None:
        _check_callable(cubic_tensor, "cubic_tensor")

    def build(chart: Map, point: Array) -> Source:
        def flat_chart(s: Array) -> Array:
            return ravel_pytree(chart(s))[0].astype(s.dtype)

        size = jax.eval_shape(flat_chart, point).size

        def tensor(field: Callable[[Array], Any], name: str, indices: int, s: Array) -> Array:
            """Return the user's tensor at the point s, as an array whose shape is checked."""
            check_size(size, size ** (indices - 1), f"`{name}`", "Use `from_divergence`.")
            shape, given = (size,) * indices, field(chart(s))
            value = jnp.asarray(given.dense() if isinstance(given, Metric) else given, s.dtype)
            if value.shape != shape and not value.size == size == 1:
                raise ValueError(
                    f"For a point with {size} coordinates, `{name}` must return the shape "
                    f"{shape}, got {value.shape}."
                )
            return value.reshape(shape)

        def pulled_back(field: Callable[[Array], Any], name: str, indices: int) -> Staged:
            return stage(
                lambda s: in_frame(tensor(field, name, indices, s), jax.jacfwd(flat_chart)(s)),
                point,
            )

        def descent_towards(s: Array, other: Array) -> tuple[Array, Array]:
            # Return g δ and g(δ, δ), for the difference δ in the user's coordinates. Unlike the
            # present ones, those cannot be periodic.
            here, pull_back = jax.vjp(flat_chart, s)
            step = flat_chart(other) - here
            lowered = matmul(tensor(metric, "metric", 2, s), step)
            return pull_back(lowered)[0], matmul(lowered, step)

        cubic = None if cubic_tensor is None else pulled_back(cubic_tensor, "cubic_tensor", 3)
        return MetricSource(
            pulled_back(metric, "metric", 2), cubic, stage(descent_towards, point, point)
        )

    return build


def submanifold(ambient: Builder, function: Map) -> Builder:
    """Return the builder for the image of `function`. Its chart is that of the ambient geometry."""
    _check_callable(function, "function")

    def build(chart: Map, point: Array) -> Source:
        staged = stage(lambda s: jnp.atleast_1d(jnp.asarray(function(s), s.dtype)), point)
        if len(shape := staged.output_shapes.shape) > 1:
            raise ValueError(f"`function` must return a vector, got shape {shape}.")
        induced = ambient(lambda s: chart(staged(s)), point)
        return Submanifold(induced, ambient(chart, to_jax(np.zeros(shape, point.dtype))), staged)

    return build


def from_model(
    model: Callable[..., Any],
    x: PyTree,
    points: Numbers | None,
    interval: tuple[float, float] | None,
    counts: bool,
    key: Array | None,
    samples: int,
) -> Builder:
    """Return the builder for a statistical model, from the arguments of `Geometry.from_model`."""
    _check_callable(model, "model")
    if (points is not None) + (interval is not None) + counts + (key is not None) > 1:
        raise TypeError("Give at most one of `points`, `interval`, `counts` and `key`.")
    if not isinstance(samples, Integral) or samples < 2:
        raise ValueError(f"`samples` must be an integer of at least 2, got {samples!r}.")
    support = Support(
        None if points is None else Points(points),
        None if interval is None else Interval(*interval),
        counts,
        key,
        int(samples),
    )
    data = None
    if x is not None:
        tables = jax.tree.map(
            lambda a: as_array(a, "`x`") if isinstance(a, list) else a,
            x,
            is_leaf=lambda a: isinstance(a, list),  # Here a list always holds rows.
        )
        data = check_data(read_data(tables, None, None, ("x", "")))
        data = replace(data, x=data.inputs())

    def build(chart: Map, point: Array) -> Source:
        def member(t: Array, row: PyTree) -> Any:
            return model(chart(t)) if x is None else model(chart(t), row)

        return model_source(member, data, support, point)

    return build


def _check_callable(function: Any, name: str) -> None:
    if not callable(function):
        raise TypeError(f"`{name}` must be a function, got {type(function).__name__}.")


def stage(function: Callable[..., Any], *points: Array) -> Staged:
    """Trace a user's function of points, and refuse any index that is out of range.

    JAX itself would silently read t[2] of a point with two coordinates as t[1].
    """
    name = f"For a point with {points[0].size} coordinates, the function"
    return stage_checked(function, *points, name=name)
