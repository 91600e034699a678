"""The joint Gaussian distribution of all random effects, as a mean and one sparse precision matrix.

The flat parameter vector of a mixed model holds the user's parameters, followed by those that
covariance structures such as `AR1` add. A leaf of correlated effects u may be stored in it as w,
where u = frame w for a constant triangle that orthogonalises their covariates.
"""

from collections import OrderedDict
from collections.abc import Callable
from copy import copy
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from dualflat.data.parameters import Parameters
from dualflat.data.reader import Data
from dualflat.execution.policy import lazy_jit
from dualflat.fitting.effects import leaf_name
from dualflat.fitting.latent.frames import EffectFrames
from dualflat.fitting.latent.function_form import parse_function
from dualflat.fitting.latent.named_form import parse_names
from dualflat.fitting.latent.specification import EffectSpecification, Shape, Span
from dualflat.fitting.latent.splines import Spline
from dualflat.fitting.model import with_solver_derivatives
from dualflat.numerics.arrays import on_host
from dualflat.numerics.control import device_put, is_concrete
from dualflat.numerics.linalg import matmul, namespace
from dualflat.numerics.matrices import solve_lower
from dualflat.staging.tracing import Staged

_CHEAP_FRAME = 8
"""Up to this many effects in a group, a frame costs little. With a frame, a row that reads one of
a group's effects reads them all, which is slow for a long series with a dense covariance."""


class MeansAndPrecision(NamedTuple):
    means: Array
    """The mean of each effect, in the order of `RandomEffects.indices`."""
    precision: Array
    """The precision matrix's values at `RandomEffects.rows` and `RandomEffects.columns`."""


class RandomEffects:
    """The distributions that `fit`'s `random` argument gives. Indices are into the flat parameters.

    Attributes:
        function: The traced function from the flat parameters to a `MeansAndPrecision`.
        indices: The indices of all the random effects.
        leaves: The indices of each random leaf, in its shape.
        rows: The row of each entry in the lower triangle of the precision matrix.
        columns: The column of each such entry.
        correlated: The leaves that have a covariance matrix over their last axis.
        added: For each leaf with a covariance structure, the indices of its added parameters.
        given: The user's parameters.
        parameters: All the flat parameters with their start, under the names that messages use.
    """

    def __init__(self, random: PyTree, given: Parameters):
        tree = given.unravel(on_host(given.start))
        paths, arrays = zip(*jax.tree.leaves_with_path(tree), strict=True)
        names, offsets = [*map(leaf_name, paths)], np.cumsum([0, *(a.size for a in arrays)])
        spans = {name: Span(int(offsets[i]), arrays[i].shape) for i, name in enumerate(names)}
        if len(spans) < len(names):
            raise ValueError(f"With `random`, each leaf of `params` needs its own name: {names}.")
        self._users_function: Callable[[PyTree], PyTree] | None = None
        if callable(random) and not isinstance(random, Spline):
            self._users_function, parsed = random, parse_function(random, given, spans)
        else:
            parsed = parse_names(random, given.start.size, spans)
        self.given, self.correlated, self._names = given, parsed.correlated, names
        self.leaves = {name: spans[name].indices for name in parsed.patterns}
        self.indices = np.concatenate([leaf.ravel() for leaf in self.leaves.values()])
        pairs = [spans[name].start + np.stack(pattern) for name, pattern in parsed.patterns.items()]
        self.rows: np.ndarray
        self.columns: np.ndarray
        self.rows, self.columns = np.concatenate(pairs, 1)
        self.source, self.frames = parsed.source, EffectFrames({}, ())

        self.added, start = dict[str, np.ndarray](), on_host(given.start)
        for leaf, starts in parsed.added_starts.items():
            first = start.size
            for name, value in starts.items():
                spans[f"{name} of {leaf}"] = Span(start.size, value.shape)
                start = namespace(start).concatenate([start, value.ravel()])
            self.added[leaf] = np.arange(first, start.size)
        self.parameters, self._spans = _named_parameters(start, spans, given), spans
        self.function = Staged(self._means_and_precision, start)

    def framed(self, model: Staged, data: Data, row: PyTree) -> "RandomEffects":
        """Return a copy in which correlated effects on collinear covariates have frames.

        Args:
            model: The model of one row, as a function of the flat parameters.
            data: The rows.
            row: An example of the form in which the model takes a row.
        """
        # A wide group is a set of slopes if the model has as many other parameters, and else a
        # series, whose covariance has too few parameters to become singular along a covariate.
        widest = max(_CHEAP_FRAME, self.parameters.start.size - len(self.indices))
        spans = {name: self._spans[name] for name in self.correlated}
        spans = {name: a for name, a in spans.items() if a.shape[1:] and 1 < a.shape[-1] <= widest}
        if not spans:
            return self
        other, start = copy(self), self.parameters.start
        other.frames = EffectFrames.of(
            with_solver_derivatives(model), start, data.inputs(row), len(data), spans
        )
        if not other.frames.spans:
            return self
        other.parameters = self.parameters._replace(start=other.frames.from_user(start))
        other.function = Staged(other._means_and_precision, start)
        return other

    def with_values(
        self, function: Staged, source: EffectSpecification, frames: EffectFrames
    ) -> "RandomEffects":
        """Return a copy with concrete arrays, in place of any that were traced by `jit`."""
        other = copy(self)
        other.function, other.source, other.frames = function, source, frames
        if not is_concrete(self.source):
            other._users_function = None  # It closes over tracers, so it cannot be called again.
        return other

    def labelled(self, given: Parameters) -> "RandomEffects":
        """Return a copy with the labels that the user's parameters got from a data frame."""
        other, labels = copy(self), given.labels + self.parameters.labels[len(given.labels) :]
        other.given, other.parameters = given, self.parameters._replace(labels=labels)
        return other

    def unflatten(self, point: Array) -> PyTree:
        """Return the pytree of parameters that the user's model receives."""
        leaves, layout = jax.tree.flatten(self.given.unravel(point))
        framed = self.frames.leaves(point)
        leaves = [framed.get(name, leaf) for name, leaf in zip(self._names, leaves, strict=True)]
        return self.given.complete(jax.tree.unflatten(layout, leaves))

    def check_domain(self, point: Any) -> None:
        """Call the user's function on concrete values, so that a bad parameter raises by name."""
        if self._users_function is not None:
            self._users_function(self.given.unflatten(point))

    def precision_diagonal(self, values: Any) -> np.ndarray:
        """Return the precision's diagonal over all the flat parameters, from its `values`."""
        size = self.parameters.start.size
        return np.bincount(self.rows, values * (self.rows == self.columns), size)

    def frame_of_distribution(self, name: str) -> Array | None:
        """Return the matrix from a leaf's w to the effects that its distribution is stated for.

        That is the frame for a user's function. It is `None` for a covariance structure, which is
        stated for w itself, so that its parameters are those of centred covariates.
        """
        return None if name in self.added else self.frames.matrices.get(name)

    def covariance(self, name: str, point: np.ndarray, axes: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the covariance of a leaf's first group, as a Cholesky factor and derivatives.

        The derivatives are those of the covariance itself, along each column of `axes`.
        """
        root, slopes = map(np.asarray, _root_with_slopes(self.source, point, axes, name))
        halves = slopes @ root.T
        return root, halves + halves.mT

    def _means_and_precision(self, point: Array) -> MeansAndPrecision:
        stated_point = self.frames.to_user(point) if self._users_function else point
        stated, means, precision = self.source.precisions(stated_point), [], []
        for name, indices in self.leaves.items():
            loc, values = stated[name]
            means.append(self.frames.solve(name, jnp.broadcast_to(loc, indices.shape)).ravel())
            if name in self.correlated:
                values = _block_precision(values, self.frame_of_distribution(name), indices.shape)
            precision.append(values)
        return MeansAndPrecision(jnp.concatenate(means), jnp.concatenate(precision))


def _block_precision(root: Array, frame: Array | None, shape: Shape) -> Array:
    """Return the lower triangle of each group's precision of w, if cov(frame w) = root rootᵀ."""
    whitening = solve_lower(root, jnp.eye(shape[-1]) if frame is None else frame)
    lower = matmul(whitening.mT, whitening)[..., *np.tril_indices(shape[-1])]
    return jnp.broadcast_to(lower, shape[:-1] + lower.shape[-1:]).ravel()


@lazy_jit
def _root_with_slopes(
    source: EffectSpecification, point: Array, axes: Array, name: str
) -> tuple[Array, Array]:
    """Return the first group's Cholesky factor, and its derivative along each column of `axes`."""

    def first_root(t: Array) -> Array:
        roots = source.precisions(t)[name][1]
        return roots.reshape(-1, *roots.shape[-2:])[0]

    return jax.vmap(lambda v: jax.jvp(first_root, (point,), (v,)), 1, (None, 0))(axes)


def _named_parameters(start: Array, spans: dict[str, Span], given: Parameters) -> Parameters:
    """Return all the flat parameters as a dict of named leaves, for error messages."""

    def unravel(point: Array) -> PyTree:
        return OrderedDict((name, span.of(point)) for name, span in spans.items())

    labels = given.labels + (None,) * (len(spans) - len(given.labels))
    return Parameters(device_put(start), unravel, OrderedDict.fromkeys(spans), labels)
