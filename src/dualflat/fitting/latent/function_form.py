"""`random` as a function from the parameters to the distributions of some of their leaves."""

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
from dualflat.fitting.latent.forms import ShortForm
from dualflat.fitting.latent.precision import Precision
from dualflat.fitting.latent.sources import (
    LawSource,
    Pattern,
    Span,
    Translation,
    check_leaves,
    diagonal_pattern,
    repeated_pattern,
)
from dualflat.fitting.latent.splines import Spline
from dualflat.fitting.model import explained, mended
from dualflat.numerics.arrays import on_host
from dualflat.staging.indices import stage_checked
from dualflat.staging.tracing import Staged

_EXAMPLE = 'Write, for example, `lambda p: {"u": dfl.Normal(0, jnp.exp(p["s"]))}`.'


class _Entries(NamedTuple):
    """The arrays of a `Precision`."""

    loc: Array
    values: Array
    scale: Array | None


_Gaussian = Normal | MultivariateNormal | _Entries


class _FunctionSource(LawSource):
    function: Staged
    """The function from the list of all leaves to a `_Gaussian` for each random one."""
    spans: tuple[Span, ...] = eqx.field(static=True)
    shapes: tuple[tuple[str, tuple[int, ...]], ...] = eqx.field(static=True)
    """The shape of each random leaf."""

    def precisions(self, point: Array) -> dict[str, tuple[Array, Array]]:
        laws = self._laws(point)
        return {name: (laws[name].loc, _values(laws[name], shape)) for name, shape in self.shapes}

    def descriptions(self, point: Array, frames: dict[str, Array]) -> dict[str, Description]:
        return {
            name: Description(None, law.scale) if isinstance(law, _Entries) else Description.of(law)
            for name, law in self._laws(point).items()
        }

    def _laws(self, point: Array) -> PyTree:
        return self.function([span.of(point) for span in self.spans])


def translate_function(
    random: Callable[[PyTree], PyTree], parameters: Parameters, spans: dict[str, Span]
) -> Translation:
    """Trace the function once. `spans` has every leaf of the parameters, in order."""
    leaves, layout = jax.tree.flatten(parameters.unravel(on_host(parameters.start)))
    patterns: dict[str, Pattern] = {}

    def read(leaves: list[Array]) -> dict[str, _Gaussian]:
        given = random(parameters.complete(jax.tree.unflatten(layout, leaves)))
        is_law = lambda node: isinstance(node, eqx.Module) or hasattr(node, "log_prob")  # noqa: E731
        laws = {leaf_name(path): law for path, law in jax.tree.leaves_with_path(given, is_law)}
        if not laws:
            raise ValueError(f"`random` gave no law. {_EXAMPLE}")
        check_leaves(laws, spans, _EXAMPLE)
        for name, law in laws.items():
            patterns[name], laws[name] = _checked(law, spans[name].shape, name)
        return laws

    with explained(parameters.start):
        function = stage_checked(read, leaves, name="`random`", holds_data=True)
    laws, shapes = function.output_shapes, tuple((name, spans[name].shape) for name in patterns)
    correlated = tuple(name for name in laws if isinstance(laws[name], MultivariateNormal))
    source = _FunctionSource(mended(function, len(spans)), tuple(spans.values()), shapes)
    return Translation(source, patterns, correlated, {})


def _checked(law: object, shape: tuple[int, ...], name: str) -> tuple[Pattern, _Gaussian]:
    """The pattern of a distribution's precision, and the distribution as a pytree."""
    if isinstance(law, ShortForm | Spline):
        raise TypeError(
            f"The function `random` gives {name!r} the short form {type(law).__name__}. Pass the "
            f"short forms without a function, as in `random={{{name!r}: ...}}`."
        )
    if not isinstance(law, Normal | MultivariateNormal | Precision):
        raise TypeError(
            f"The law of {name!r} must be Gaussian: dualflat's `Normal`, `MultivariateNormal` or "
            f"`Precision`. It is a {type(law).__name__}. For another law, transform a normal "
            "effect within the model."
        )
    own, event = jnp.shape(law.loc), getattr(law, "event_shape", ())
    lengths = zip(own[::-1], shape[::-1], strict=False)
    fits = len(own) <= len(shape) and all(a in (1, b) for a, b in lengths)
    if not fits or event != shape[len(shape) - len(event) :]:
        raise ValueError(f"The law of {name!r} has shape {own}, but the leaf has {shape}.")
    if isinstance(law, Precision):
        rows, columns, values = law.entries(Span(0, shape).stop)
        return (rows, columns), _Entries(jnp.asarray(law.loc, float), values, law.scale)
    return diagonal_pattern(shape) if isinstance(law, Normal) else repeated_pattern(shape), law


def _values(law: _Gaussian, shape: tuple[int, ...]) -> Array:
    """The entries of the precision, in the order of its pattern, or the covariance's root."""
    if isinstance(law, _Entries):
        return law.values
    if isinstance(law, Normal):
        return jnp.broadcast_to(law.scale**-2, shape).ravel()
    return jnp.linalg.cholesky(law.covariance)
