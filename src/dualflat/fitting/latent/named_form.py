"""Parsing `fit`'s option `random`, when it names the parameters' leaves that are random effects.

It is then a list such as `["u", "v"]`, or a dictionary such as `{"u": dfl.effects.AR1()}`.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from dualflat.fitting.effects import Description, leaf_name
from dualflat.fitting.latent.covariance_structures import (
    CovarianceStructure,
    SplinePenalty,
    Unstructured,
    describe_correlated,
)
from dualflat.fitting.latent.specification import (
    EffectSpecification,
    ParsedRandom,
    Shape,
    Span,
    check_leaves,
)
from dualflat.fitting.latent.splines import Spline
from dualflat.numerics.linalg import matmul

_ADVICE = (
    'Give a list of leaves, as in `["u"]`; a dict from leaves to `dfl.effects.Unstructured()`, '
    "`AR1()`, `Matern(places)` or a `Spline`; or a function from the parameters to distributions."
)


class _Term(eqx.Module):
    """One random leaf, with its covariance structure."""

    structure: CovarianceStructure
    shape: Shape = eqx.field(static=True)
    theta: Span = eqx.field(static=True)
    """The position of the structure's parameters in the flat parameter vector."""

    @property
    def is_correlated(self) -> bool:
        """Whether each level has a vector of effects, such as an intercept and a slope."""
        return isinstance(self.structure, Unstructured) and len(self.shape) > 1

    def precision(self, point: Array) -> Array:
        """Return the precision's nonzeros, or if `is_correlated` the covariance's Cholesky root."""
        return self.structure.precision(self.theta.of(point), self.shape)

    def describe(self, point: Array, frame: Array | None) -> Description:
        """Describe the distribution of the user's effects u, at the flat parameters `point`.

        A `frame` is a change of basis u = frame w that orthogonalises their covariates. The
        covariance structure is then that of w.
        """
        if frame is None:
            return self.structure.describe(self.theta.of(point), self.shape)
        return describe_correlated(matmul(frame, self.precision(point)))


class _NamedSpecification(EffectSpecification):
    """Random effects with the mean 0, and a covariance structure for each named leaf."""

    terms: dict[str, _Term]

    def precisions(self, point: Array) -> dict[str, tuple[Array, Array]]:
        return {name: (jnp.zeros(()), term.precision(point)) for name, term in self.terms.items()}

    def descriptions(self, point: Array, frames: dict[str, Array]) -> dict[str, Description]:
        return {name: term.describe(point, frames.get(name)) for name, term in self.terms.items()}


def parse_names(random: PyTree, size: int, spans: dict[str, Span]) -> ParsedRandom:
    """Read `random`, and put the structures' parameters after the user's `size` parameters."""
    structures = _structures_by_name(random)
    check_leaves(structures, spans)
    terms, starts = {}, {}
    for name in sorted(structures):
        shape = spans[name].shape
        starts[name] = structures[name].start(shape, name)
        theta = Span(size, (sum(map(np.size, starts[name].values())),))
        terms[name], size = _Term(structures[name], shape, theta), theta.stop
    patterns = {name: term.structure.pattern(term.shape) for name, term in terms.items()}
    correlated = tuple(name for name, term in terms.items() if term.is_correlated)
    return ParsedRandom(_NamedSpecification(terms), patterns, correlated, starts)


def _structures_by_name(random: PyTree) -> dict[str, CovarianceStructure]:
    """Return the covariance structure of each leaf, by its dotted name."""
    names = [random] if isinstance(random, str) else random
    if isinstance(names, list | tuple | set) and all(isinstance(name, str) for name in names):
        given = dict.fromkeys(names, Unstructured())
    elif isinstance(random, dict):
        leaves = jax.tree.leaves_with_path(random, lambda node: not isinstance(node, dict))
        given = {leaf_name(path): leaf for path, leaf in leaves}
    else:
        raise TypeError(f"`random` cannot be this {type(random).__name__}. {_ADVICE}")
    if not given:
        raise ValueError(f"`random` names no leaf. {_ADVICE}")
    for name, value in given.items():
        if not isinstance(value, CovarianceStructure | Spline):
            got = f"the class {value.__name__}" if isinstance(value, type) else type(value).__name__
            raise TypeError(
                f"`random` needs a covariance structure for {name!r}, but got {got}. {_ADVICE}"
            )
    return {
        name: SplinePenalty(value.size) if isinstance(value, Spline) else value
        for name, value in given.items()
    }
