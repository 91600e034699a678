"""The space of mirror descent (Nemirovski and Yudin, 1983), with a potential on each leaf.

A point is the dual variable y = ∇ψ(x), in which steps are straight. The position x = ∇φ(y) then
stays in the domain of ψ by itself, and reaches its edge as y goes to infinity. φ is the convex
conjugate of ψ. A *heading* is a change of y, and its *velocity* is the resulting change of x.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from dualflat.execution.policy import lazy_jit
from dualflat.numerics.domains import poison
from dualflat.numerics.krylov import Linear
from dualflat.numerics.linalg import epsilon, finite_part, or_one
from dualflat.numerics.matrices import diagonal
from dualflat.potentials import Euclidean, FermiDirac, Potential, VonNeumann
from dualflat.potentials.spectral import Eigenframe
from dualflat.solve.spaces.base import Curve, Damping, Neighbourhood, Space
from dualflat.solve.spaces.hermitian import is_potential


def as_points(potential: Potential, leaf: Array) -> Array:
    """Return a leaf as its potential's points. A scalar becomes a vector with one entry."""
    return leaf[None] if potential.domain.ndim == 1 and not leaf.ndim else leaf


def assign_potentials(potentials: PyTree, params: PyTree, name: str) -> list[Potential]:
    """Return one potential for each leaf of `params`, traced for that leaf's shape.

    A concrete leaf outside its potential's domain raises `DomainError`, which calls it `name`.
    """
    for given in jax.tree.leaves(potentials, is_leaf=is_potential):
        if not is_potential(given):
            raise TypeError(
                f"Expected a Potential or a pytree of them, got {given!r:.60}. A convex function "
                "becomes one with `Potential(psi)`."
            )
    try:
        per_leaf = jax.tree.broadcast(potentials, params, is_leaf=is_potential)
    except ValueError as error:
        error.add_note(f"The potentials must be a pytree like `{name}`, or like its upper levels.")
        raise
    assigned, each = [], jax.tree.leaves(per_leaf, is_leaf=is_potential)
    for potential, (path, leaf) in zip(each, jax.tree.leaves_with_path(params), strict=True):
        label = f"`{name}{jax.tree_util.keystr(path)}`"
        points = as_points(potential, leaf)
        potential.domain.guard(points, label)
        assigned.append(potential._prepared(points)._started_at(points))
    return assigned


class MirrorSpace(Space):
    """The product of the leaves' domains, with all leaves flattened into one vector."""

    potentials: list[Potential]
    conjugates: list[Potential]
    shapes: tuple[tuple[int, ...], ...] = eqx.field(static=True)
    inside: Array
    """The position of the start. After `entered`, it lies in the interior."""

    is_mirrored: ClassVar = True

    def __init__(self, potentials: list[Potential], leaves: list[Array]):
        self.potentials, self.conjugates = potentials, [p.conjugate for p in potentials]
        leaves = list(map(as_points, potentials, leaves))
        self.shapes = tuple(leaf.shape for leaf in leaves)
        self.inside = _join(leaves)

    @lazy_jit
    def entered(self) -> "MirrorSpace":
        """Return the space with a start on the edge moved a thousandth of the way inwards."""

        def inwards(potential: Potential, x: Array) -> Array:
            if not potential._has_mirror_map:
                return x
            centre = potential.conjugate._gradient(jnp.zeros_like(x))
            is_inside = jnp.isfinite(potential._gradient(x)).all()
            return jnp.where(is_inside, x, x + (centre - x) / 1000)

        inside = self.each(inwards, self.inside)
        return eqx.tree_at(lambda space: space.inside, self, inside)

    def point_at(self, position: Array) -> Array:
        return self.each(lambda potential, x: potential._gradient(x), position)

    def position(self, point: Array) -> Array:
        def primal(conjugate: Potential, y: Array) -> Array:
            return poison(conjugate._gradient(y), conjugate.domain.contains(y))

        # A weight that underflowed to 0 would turn a loss such as x log x into NaN.
        tiny, eps = float(np.finfo(point.dtype).tiny), float(np.finfo(point.dtype).eps)
        floor = jnp.sign(self.inside) * jnp.maximum(tiny**0.5 * abs(self.inside), tiny / eps)
        x = _join(list(map(primal, self.conjugates, self.split(point)))) + floor
        return x + self.each(_off_the_edge, *jax.lax.stop_gradient((x, self.inside)))

    def near(self, point: Array) -> Neighbourhood:
        return _MirrorNeighbourhood(self, point)

    def follow(self, point: Array, heading: Array) -> tuple[Array, Array]:
        if not self.has_rotations:
            return super().follow(point, heading)
        # The closed form compiles several times as fast as the derivative of a matrix exponential.
        near = self.near(point)
        return near.position, near.velocity(heading)

    @property
    def has_rotations(self) -> bool:
        """Whether a mirror map is the matrix exponential, whose steps also turn eigenvectors."""
        return any(isinstance(potential, VonNeumann) for potential in self.potentials)

    def divergence(self, old: Array, new: Array) -> Array:
        ends = self.position(new), self.position(old)
        return self.each(lambda potential, x, y: potential._divergence(x, y), *ends).sum()

    def gap(self, position: Array, gradient: Array) -> Array:
        """Return how far a linear function with this gradient can fall within the domain."""
        return self.each(lambda p, x, g: p._gap(x, g), position, gradient).sum()

    def nears_origin(self, position: Array, share: Array) -> Array:
        # The start stands in for the position, which may have been rounded onto the edge.
        return self.each(lambda p, x: p.domain.contains(x), share * self.inside).all()

    def normalized(self, point: Array) -> Array:
        return self.each(lambda p, x, y: p._tangential(x, y), self.position(point), point)

    def split(self, vector: Array) -> list[Array]:
        """Cut a flat vector into one array for each leaf."""
        ends = np.cumsum([math.prod(shape) for shape in self.shapes])[:-1]
        return list(map(jnp.reshape, jnp.split(vector, ends), self.shapes))

    def each(self, function: Callable[..., Array], *vectors: Array) -> Array:
        """Call `function(potential, *parts)` for each leaf, and join the results into a vector."""
        return _join(list(map(function, self.potentials, *map(self.split, vectors))))


class _MirrorNeighbourhood(Neighbourhood):
    """A mirror space at one dual point. A heading is a dual vector, so it is its own covector."""

    def __init__(self, space: MirrorSpace, point: Array):
        self.space, self.point, self.position = space, point, space.position(point)
        self.is_euclidean = all(isinstance(p, Euclidean) for p in space.potentials)
        duals = zip(space.potentials, space.split(point), strict=True)
        self.inverse_hessians = [potential._inverse_hessian(y) for potential, y in duals]

    def velocity(self, heading: Array) -> Array:
        parts = zip(self.inverse_hessians, self.space.split(heading), strict=True)
        return finite_part(_join([apply(part) for apply, part in parts]))

    def lower(self, heading: Array) -> Array:
        return heading

    def precondition(self, covector: Array) -> Array:
        return covector

    def curve(self, heading: Array) -> Curve:
        return lambda time: self.point + time * heading

    def tangential(self, covector: Array) -> Array:
        return self.space.each(lambda p, x, c: p._tangential(x, c), self.position, covector)

    def gap(self, gradient: Array) -> Array:
        return self.space.gap(self.position, gradient)

    def damping(self, weight: Array, gradient: Array, hessian: Linear) -> Damping:
        if not self.space.has_rotations:
            return super().damping(weight, gradient, hessian)
        space, velocity = self.space, self.velocity(gradient)
        parts = map(space.split, (self.point, gradient, velocity, hessian(velocity)))
        leaves = [
            _leaf_damping(weight, *each) for each in zip(space.potentials, *parts, strict=True)
        ]

        def joined(functions: tuple[Linear, ...]) -> Linear:
            return lambda v: self.tangential(
                _join([apply(part) for apply, part in zip(functions, space.split(v), strict=True)])
            )

        return Damping(*map(joined, zip(*leaves, strict=True)))


def _leaf_damping(
    weight: Array, potential: Potential, y: Array, gradient: Array, velocity: Array, image: Array
) -> Damping:
    """Return one leaf's damping. `image` is the Hessian times `velocity`, the natural gradient.

    The eigenvalues of a density matrix span many decades, and so does the inverse metric. The
    preconditioner undoes that, by taking the loss's Hessian for a multiple of the identity. For
    any other leaf it only matches the scale.
    """
    curvature = abs(jnp.vdot(velocity, image))
    if not isinstance(potential, VonNeumann):
        hessian_scale = finite_part(curvature / or_one(abs(jnp.vdot(velocity, gradient))))
        return Damping(lambda v: weight * v, lambda v: v / (hessian_scale + weight))
    frame = potential._eigenframe(y)
    factors = weight + _edge_curvature(frame, gradient)
    hessian_scale = finite_part(curvature / or_one(jnp.vdot(velocity, velocity)))
    inverses = 1 / (hessian_scale * frame.means + factors)
    return Damping(partial(frame.scale, factors), partial(frame.scale, inverses))


def _edge_curvature(frame: Eigenframe, gradient: Array) -> Array:
    """Return what the curved edge of the semidefinite cone adds to the damping of each entry.

    An entry hᵢⱼ of a dual step turns two eigenvectors by the angle hᵢⱼ / |log xᵢ − log xⱼ|. That
    moves weight onto the lesser one, and costs its multiplier, which is its diagonal entry of the
    gradient. The loss's Hessian knows nothing of this cost, and without it Newton's method
    converges only linearly to a singular matrix.

    The same term keeps a step from taking an eigenvalue far below the rounding error of the
    largest. That would gain nothing, and the growing dual matrix would lose the others' digits.
    """
    logs, order = frame.logs, np.arange(frame.logs.shape[-1])
    multipliers = jnp.maximum(diagonal(frame.express(gradient)), 0)
    room = jnp.maximum(logs - logs[..., -1:] - math.log(epsilon(logs)), 1)
    is_row_lesser = order[:, None] < order

    def of_lesser(values: Array) -> Array:
        return jnp.where(is_row_lesser, values[..., :, None], values[..., None, :])

    apart = abs(logs[..., :, None] - logs[..., None, :])
    return of_lesser(multipliers) / jnp.maximum(apart, of_lesser(room))


def _off_the_edge(potential: Potential, x: Array, inside: Array) -> Array:
    """Return the least change that moves an entry which has rounded onto a box's side inside."""
    if not isinstance(potential, FermiDirac):
        return jnp.zeros_like(x)
    is_on_edge = (x == potential.lower) | (x == potential.upper)
    return jnp.where(is_on_edge, jnp.nextafter(x, inside) - x, 0)


@lazy_jit
def _join(parts: list[Array]) -> Array:
    """Flatten arrays into one vector."""
    return jnp.concatenate([part.ravel() for part in parts])
