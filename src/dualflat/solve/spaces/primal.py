"""The space of the interior-point method, whose coordinates obey no equality constraint."""

import math
from collections.abc import Callable
from functools import partial
from typing import cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.geometry.sources import PotentialSource
from dualflat.numerics.arrays import map_batch
from dualflat.numerics.domains import poison
from dualflat.numerics.matrices import pack, unpack
from dualflat.potentials import Potential
from dualflat.potentials.base import FunctionPotential
from dualflat.solve.spaces.base import Space
from dualflat.solve.spaces.mirror import MirrorSpace
from dualflat.solve.spaces.natural import NaturalSpace, Path
from dualflat.staging.poles import crosses_pole
from dualflat.staging.tracing import Staged, compiled


class JointPotential(Potential):
    """The sum of the leaves' potentials, as a function of one vector of free coordinates.

    A symmetric matrix has its lower triangle as coordinates. A simplex, or a matrix of trace 1,
    leaves out its last entry. So the domain has an interior, as an interior-point method needs.
    """

    leaves: MirrorSpace
    """The potential, the shape and the start of each leaf of the parameters' pytree."""

    def coordinates(self, position: Array) -> Array:
        """Return the free coordinates of the flattened leaves."""

        def free(potential: Potential, x: Array) -> Array:
            entries = pack(x) if potential.domain.ndim == 2 else x
            return entries[..., :-1] if potential.is_constrained else entries

        return self.leaves.each(free, position)

    def space(
        self, path: Path, alpha: float | None, matrix_free: bool | None
    ) -> tuple[NaturalSpace, Array]:
        """Return the space whose metric is this potential's Hessian, and the start in it."""
        start = compiled(self, "coordinates", self.leaves.inside)
        source = _ConnectedSource(self, jax.tree_util.Partial(jnp.asarray))
        return NaturalSpace(source, start, path, alpha, matrix_free), start

    def position(self, point: Array) -> Array:
        """Return the flattened leaves that have these coordinates. It inverts `coordinates`."""
        shapes = list(map(_free_shape, self.leaves.potentials, self.leaves.shapes))
        parts = jnp.split(point, np.cumsum(list(map(math.prod, shapes)))[:-1])
        leaves = map(_completed, self.leaves.potentials, map(jnp.reshape, parts, shapes))
        return jnp.concatenate([leaf.ravel() for leaf in leaves])

    def is_connected(self, point: Array) -> Array:
        """Return whether no pole of the potential lies between the start and this point.

        A barrier such as 1/s is finite again beyond its pole, so finite values do not show that a
        point is in the domain.
        """

        def is_cut_off(potential: Potential, start: Array, end: Array) -> Array:
            if not isinstance(potential, FunctionPotential):
                return jnp.array(False)
            crosses = partial(crosses_pole, cast(Staged, potential.psi))
            return map_batch(crosses, start.shape[: start.ndim - potential.ndim], start, end)

        return ~self.leaves.each(is_cut_off, self.leaves.inside, self.position(point)).any()

    def _value(self, x: Array) -> Array:
        def value(potential: Potential, part: Array) -> Array:
            return poison(potential._value(part), potential.domain.contains(part))

        return jnp.vectorize(
            lambda point: self.leaves.each(value, self.position(point)).sum(), signature="(n)->()"
        )(x)

    def _gradient(self, x: Array) -> Array:
        def gradient(potential: Potential, part: Array) -> Array:
            is_inside = potential.domain.contains(jax.lax.stop_gradient(part))
            return poison(potential._gradient(part), is_inside)

        position, pull_back = jax.vjp(self.position, x)
        return pull_back(self.leaves.each(gradient, position))[0]


class _ConnectedSource(PotentialSource):
    """A potential's geometry, restricted to the connected part of its domain around the start."""

    potential: JointPotential

    def contains(self, point: Array) -> Array:
        return super().contains(point) & self.potential.is_connected(point)


class InCoordinates(eqx.Module):
    """A function of the flattened leaves, rewritten as a function of their free coordinates."""

    function: Callable[[Array], Array]
    potential: JointPotential

    def __call__(self, point: Array) -> Array:
        return self.function(self.potential.position(point))


def joint_potential(space: Space) -> JointPotential | None:
    """Return the joint potential of a space for the interior-point method, and else `None`."""
    source = getattr(space, "source", None)
    return source.potential if isinstance(source, _ConnectedSource) else None


def _free_shape(potential: Potential, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape of the free coordinates of a leaf."""
    if potential.domain.ndim == 2:
        shape = (*shape[:-2], math.comb(shape[-1] + 1, 2))
    return (*shape[:-1], shape[-1] - 1) if potential.is_constrained else shape


def _completed(potential: Potential, free: Array) -> Array:
    """Return a leaf from its free coordinates. A last entry makes its sum, or its trace, 1."""
    is_matrix = potential.domain.ndim == 2
    if potential.is_constrained:
        padded = jnp.concatenate([free, jnp.zeros((*free.shape[:-1], 1), free.dtype)], -1)
        total = jnp.trace(unpack(padded), axis1=-2, axis2=-1) if is_matrix else free.sum(-1)
        free = jnp.concatenate([free, 1 - total[..., None]], -1)
    return unpack(free) if is_matrix else free
