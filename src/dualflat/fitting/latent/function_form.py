"""Reads `random` when it is a function from the parameters to the random leaves' distributions."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from dualflat.data.parameters import Parameters
from dualflat.distributions import MultivariateNormal, Normal
from dualflat.fitting.effects import Description, leaf_name
from dualflat.fitting.latent.covariance_structures import CovarianceStructure
from dualflat.fitting.latent.precision import Precision
from dualflat.fitting.latent.specification import (
    EffectSpecification,
    ParsedRandom,
    Pattern,
    Shape,
    Span,
    block_diagonal_pattern,
    check_leaves,
    diagonal_pattern,
)
from dualflat.fitting.latent.splines import Spline
from dualflat.fitting.model import with_clear_errors, with_solver_derivatives
from dualflat.numerics.arrays import on_host
from dualflat.staging.indices import stage_checked
from dualflat.staging.tracing import Staged

_ADVICE = 'Write, for example, `lambda p: {"u": dfl.Normal(0, jnp.exp(p["s"]))}`.'


class _PrecisionArrays(NamedTuple):
    """A `Precision` as a pytree, which a traced function can return."""

    loc: Array
    values: Array
    scale: Array | None


_Gaussian = Normal | MultivariateNormal | _PrecisionArrays


class _FunctionSpecification(EffectSpecification):
    function: Staged
    """The traced function from the list of all leaves to a `_Gaussian` for each random leaf."""
    spans: tuple[Span, ...] = eqx.field(static=True)
    shapes: tuple[tuple[str, Shape], ...] = eqx.field(static=True)
    """The name and the shape of each random leaf."""

    def precisions(self, point: Array) -> dict[str, tuple[Array, Array]]:
        gaussians = self._gaussians(point)
        return {
            name: (gaussians[name].loc, _precision_values(gaussians[name], shape))
            for name, shape in self.shapes
        }

    def descriptions(self, point: Array, frames: dict[str, Array]) -> dict[str, Description]:
        return {
            name: Description(None, p.scale)
            if isinstance(p, _PrecisionArrays)
            else Description.of(p)
            for name, p in self._gaussians(point).items()
        }

    def _gaussians(self, point: Array) -> dict[str, _Gaussian]:
        return self.function([span.of(point) for span in self.spans])


def parse_function(
    random: Callable[[PyTree], PyTree], parameters: Parameters, spans: dict[str, Span]
) -> ParsedRandom:
    """Trace the function once, and check what it returns. `spans` has every leaf, in order."""
    leaves, layout = jax.tree.flatten(parameters.unravel(on_host(parameters.start)))
    patterns: dict[str, Pattern] = {}

    def gaussians_of(leaves: list[Array]) -> dict[str, _Gaussian]:
        returned = random(parameters.complete(jax.tree.unflatten(layout, leaves)))
        with_paths = jax.tree.leaves_with_path(returned, _is_distribution)
        gaussians = {leaf_name(path): p for path, p in with_paths}
        if not gaussians:
            raise ValueError(f"`random` gave no distribution. {_ADVICE}")
        check_leaves(gaussians, spans, _ADVICE)
        for name, p in gaussians.items():
            patterns[name], gaussians[name] = _read_gaussian(p, spans[name].shape, name)
        return gaussians

    with with_clear_errors(parameters.start):
        function = stage_checked(gaussians_of, leaves, name="`random`", holds_data=True)
    outputs, shapes = function.output_shapes, tuple((name, spans[name].shape) for name in patterns)
    correlated = tuple(name for name, p in outputs.items() if isinstance(p, MultivariateNormal))
    source = _FunctionSpecification(
        with_solver_derivatives(function, len(spans)), tuple(spans.values()), shapes
    )
    return ParsedRandom(source, patterns, correlated, {})


def _is_distribution(node: object) -> bool:
    """Return whether a node may be meant as a distribution, of this library or of another."""
    return isinstance(node, eqx.Module) or hasattr(node, "log_prob")


def _read_gaussian(p: object, shape: Shape, name: str) -> tuple[Pattern, _Gaussian]:
    """Check one leaf's distribution, and return its precision's pattern and itself as a pytree."""
    if isinstance(p, CovarianceStructure | Spline):
        raise TypeError(
            f"The function `random` gives {name!r} the covariance structure {type(p).__name__}. "
            f"Pass such structures without a function, as in `random={{{name!r}: ...}}`."
        )
    if not isinstance(p, Normal | MultivariateNormal | Precision):
        raise TypeError(
            f"The distribution of {name!r} must be Gaussian: dualflat's `Normal`, "
            f"`MultivariateNormal` or `Precision`. It is a {type(p).__name__}. For another "
            "distribution, transform a normal effect within the model."
        )
    loc_shape, event = jnp.shape(p.loc), getattr(p, "event_shape", ())
    lengths = zip(loc_shape[::-1], shape[::-1], strict=False)
    broadcasts = len(loc_shape) <= len(shape) and all(a in (1, b) for a, b in lengths)
    if not broadcasts or event != shape[len(shape) - len(event) :]:
        raise ValueError(
            f"The distribution of {name!r} has shape {loc_shape}, but the leaf has {shape}."
        )
    if isinstance(p, Precision):
        rows, columns, values = p.entries(Span(0, shape).stop)
        return (rows, columns), _PrecisionArrays(jnp.asarray(p.loc, float), values, p.scale)
    return diagonal_pattern(shape) if isinstance(p, Normal) else block_diagonal_pattern(shape), p


def _precision_values(p: _Gaussian, shape: Shape) -> Array:
    """Return the precision's values on its pattern, or else the covariance's Cholesky factor."""
    if isinstance(p, _PrecisionArrays):
        return p.values
    if isinstance(p, Normal):
        return jnp.broadcast_to(p.scale**-2, shape).ravel()
    return jnp.linalg.cholesky(p.covariance)
