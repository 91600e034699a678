"""Tracing a user's model or prior, and checking what it returns."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from dualflat.data.parameters import Parameters
from dualflat.data.reader import Data, Example
from dualflat.data.row_functions import stage_rows
from dualflat.distributions import Categorical, Distribution
from dualflat.geometry.models import obeys_constraints
from dualflat.numerics.control import is_concrete
from dualflat.numerics.domains import poison
from dualflat.numerics.errors import PrecisionError
from dualflat.staging.indices import stage_checked
from dualflat.staging.modes import with_both_modes
from dualflat.staging.singularities import with_fixed_limits
from dualflat.staging.tracing import Staged


class ForeignResponse(Exception):
    """The signal that a model returns another library's distribution, to be traced with `y`."""


class Foreign(eqx.Module):
    """Another library's distribution, reduced to the log-probability of its row's response.

    It has the two methods of a `Distribution` that a fit calls. `rough` is a cheap approximation.
    """

    value: Array

    def log_prob(self, _y: Array) -> Array:
        return self.value

    def rough(self) -> "Foreign":
        return self


def stage_model(
    model: Callable[[Array, PyTree], Any], start: Array, data: Data, is_scored: bool = False
) -> tuple[Staged, Example]:
    """Trace a model for one row, and check its output against the shape of the responses.

    Args:
        model: A function of the flat parameters and of one row of `x`.
        start: The flat parameters.
        data: Some rows.
        is_scored: Whether the fit has a `loss`, so that the model may also return an array.

    Returns:
        The traced model, and the shapes in which it takes a row of `x` and of `y`.

    Raises:
        ForeignResponse: The model returns an object that only its own `log_prob` can read.
    """

    shape = data.y.shape[1:]

    def for_response(point: Array, x: PyTree) -> Any:
        """Return the model's output for one row, shaped to match that row's response."""
        p = model(point, x)
        if isinstance(p, Distribution):
            p = _match_response(p, shape)
        elif is_scored and eqx.is_array(p):
            if p.size not in (1, math.prod(shape)):
                raise ValueError(
                    f"For one example, the model returned shape {p.shape}, but a row of `y` has "
                    f"shape {shape}. The model sees one row of `x`, not the whole table."
                )
            p = p.reshape(shape) if p.size > 1 else jnp.broadcast_to(p.reshape(()), shape)
        elif not isinstance(p, Foreign):
            if is_scored or callable(getattr(p, "log_prob", None)):
                raise ForeignResponse
            kind = "an array" if isinstance(p, jax.Array) else f"a {type(p).__name__}"
            raise TypeError(
                "The model must return a dualflat distribution, or any object with `log_prob`, but "
                f"returned {kind}. Wrap its prediction, as in "
                "`dualflat.Normal(prediction, scale)`, give a `loss`, or use `least_squares`."
            )
        return jax.tree.map(lambda leaf: with_precision(leaf, start.dtype, "The model"), p)

    with with_clear_errors(start, data):
        staged, x = stage_rows(for_response, start, data, start.dtype)
    p = staged.output_shapes
    y_shape = p.batch_shape + p.event_shape if isinstance(p, Distribution) else shape
    return staged, (x, jax.ShapeDtypeStruct(y_shape, start.dtype))


def as_foreign(p: Any, y: Array) -> Foreign:
    """Evaluate another library's distribution at a response.

    The log-probability is −∞ outside the support, and NaN for invalid parameters, if the
    distribution declares those as NumPyro's do.
    """
    value = jnp.asarray(p.log_prob(y))
    if value.size > y.size:
        raise ValueError(
            f"For one example, `log_prob` has shape {value.shape}, but a row of `y` has shape "
            f"{y.shape}. The model sees one row of `x`, not the whole table."
        )
    is_possible = jnp.all(p.support(y)) if callable(getattr(p, "support", None)) else True
    return Foreign(poison(jnp.where(is_possible, value.sum(), -jnp.inf), obeys_constraints(p)))


@contextmanager
def with_clear_errors(start: Array, data: Data | None = None) -> Iterator[None]:
    """Re-raise JAX's errors for the commonest mistakes in a model, with the remedy."""
    try:
        yield
    except (TypeError, ValueError, IndexError) as error:
        text = str(error)
        if isinstance(error, jax.errors.TracerArrayConversionError):
            raise TypeError(
                "Your function must compute with `jax.numpy`: write `jnp.exp` for `np.exp`, and so "
                "on. Convert any pandas object that it reads with `.to_numpy()` first."
            ) from error
        if data is not None and "string indexing" in text:
            raise TypeError(
                'A frame\'s row is one vector, which has no names. To write `row["name"]`, pass '
                "`dict(frame)` as `x`."
            ) from error
        if data is not None and "Indexer must have integer" in text:
            raise TypeError(
                "The model indexes with floats. Convert that column to integers, and if it is a "
                "frame's, pass `dict(frame)` as `x`, since a frame's row is one vector of floats."
            ) from error
        if "contracting dimensions" in text or "incompatible shapes" in text.lower():
            shapes = [] if data is None else [leaf.shape[1:] for leaf in jax.tree.leaves(data.x)]
            row = f", and a row of `x` has the shapes {shapes}" * bool(shapes)
            raise type(error)(
                f"Shapes in the model do not fit each other. The start has {start.size} "
                f"numbers{row}. Give it one for each column that it multiplies. "
                f"In detail: {text}"
            ) from error
        raise


def _match_response(p: Distribution, shape: tuple[int, ...]) -> Distribution:
    """Broadcast a distribution to one member for each entry of a response of that shape."""
    model_shape = p.batch_shape + p.event_shape
    if isinstance(p, Categorical) and shape == p.logits.shape != (1,):
        raise ValueError(
            f"A row of `y` has shape {shape}, like a one-hot code, but an observation of a "
            "Categorical is an index. Pass `y.argmax(-1)`, or use `Multinomial`."
        )
    try:
        common = jnp.broadcast_shapes(model_shape, shape)
    except ValueError:
        common = None
    events = len(p.event_shape)
    # Broadcasting may repeat a distribution, but never an observation.
    if (
        common is None
        or math.prod(common) != math.prod(shape)
        or common[len(common) - events :] != p.event_shape
    ):
        raise ValueError(
            f"For one example, the model returned a {type(p).__name__} over shape {model_shape}, "
            f"but a row of `y` has shape {shape}. The model sees one row of `x`, not the whole "
            "table."
        )
    return p.broadcast_to(common[: len(common) - events])


def stage_scalar(function: Callable[[PyTree], Array], parameters: Parameters, name: str) -> Staged:
    """Trace a prior or a loss as a function of the flat parameters. Errors call it by `name`."""

    def flat(point: Array) -> Array:
        return as_scalar(function(parameters.unflatten(point)), point.dtype, name)

    return stage_flat(flat, parameters.start, name)


def stage_flat(function: Callable[[Array], PyTree], start: Array, name: str) -> Staged:
    """Trace a function of the flat parameters, with index checks and solver derivatives."""
    with with_clear_errors(start):
        return with_solver_derivatives(stage_checked(function, start, name=name, holds_data=True))


def with_solver_derivatives(function: Staged, leaves: int = 1) -> Staged:
    """Return the function with the derivatives that a solver needs, in its first `leaves` inputs.

    It then has both forward and reverse mode, even if a custom rule inside it has only one. And at
    a removable singularity, such as xᵃ at a dose x of 0, its derivative is the limit and not NaN.
    """
    return with_both_modes(with_fixed_limits(function, leaves), leaves)


def as_scalar(value: Any, dtype: jnp.dtype, name: str) -> Array:
    """Return what a user's function returned, if it is one real number, and otherwise raise."""
    if not eqx.is_array_like(value) or jnp.shape(value) != () or jnp.iscomplexobj(value):
        is_array = eqx.is_array(value)
        got = f"{value.dtype} of shape {value.shape}" if is_array else f"a {type(value).__name__}"
        remedy = "Take its `.real` part." if is_array and value.shape == () else "Sum its terms."
        raise ValueError(f"{name} must return a scalar, got {got}. {remedy}")
    return with_precision(jnp.asarray(value), dtype, name)


def with_precision(value: Array, dtype: jnp.dtype, source: str) -> Array:
    """Cast a user's output to the solver's dtype, or raise if it was computed with fewer digits."""
    is_float = jnp.issubdtype(value.dtype, jnp.floating)
    if is_float and value.dtype.itemsize < dtype.itemsize and not is_concrete(value):
        raise PrecisionError(
            f"{source} computes in {value.dtype}, but the fit is in {dtype}. Remove the cast, or "
            "pass `dtype=jnp.float32` to accept fewer digits."
        )
    return value.astype(dtype)
