"""Mirror descent (Nemirovski and Yudin, 1983) as an optax transformation."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import PyTree

from dualflat.execution.policy import lazy_jit
from dualflat.execution.values import owned
from dualflat.numerics.control import select
from dualflat.numerics.domains import check_positive, poison
from dualflat.numerics.linalg import epsilon
from dualflat.numerics.line_search import backtrack
from dualflat.numerics.matrices import symmetric
from dualflat.numerics.special import log_softmax
from dualflat.numerics.tolerances import rounding_tolerance
from dualflat.potentials import Potential, SimplexEntropy
from dualflat.potentials.hermitian import complex_form, is_complex, real_form
from dualflat.solve.spaces.hermitian import RealForms
from dualflat.solve.spaces.mirror import as_points, assign_potentials
from dualflat.solve.transformations.base import at_step, check_params, difference, is_empty


class MirrorState(NamedTuple):
    """The state of `mirror_descent`."""

    steps: Array
    """The number of calls of `update` so far."""
    dual: PyTree
    """The dual point ∇ψ(params). It remembers a weight that has underflowed in the parameters."""
    shortened: Array
    """The number of steps that were halved, once or more, to stay in the domain."""
    skipped: Array
    """The number of steps skipped because a gradient was not finite or a point was outside."""


def mirror_descent(
    potential: Potential | PyTree, learning_rate: optax.ScalarOrSchedule
) -> optax.GradientTransformationExtraArgs:
    """Return an optax optimizer that takes steps ∇ψ(new) = ∇ψ(old) − learning_rate × gradient.

    With `SimplexEntropy` this is the multiplicative weights method, or exponentiated gradient, and
    with `VonNeumann` its matrix form. For a complex Hermitian matrix, pass the result of `jax.grad`
    as it is, without conjugating it.

    Each step starts from the parameters that it is given, so they may be changed between steps,
    within the potential's domain. A weight that has underflowed can come back, since the state
    holds its dual point. One that you set to exactly 0 stays there until you raise it.

    A step that would leave the domain is halved until it does not, and counted in
    `state.shortened`. A step whose gradient is not finite is skipped, and counted in
    `state.skipped`.

    Args:
        potential: The potential ψ, or a pytree of potentials shaped like the parameters.
        learning_rate: A positive number, or an optax schedule.

    Returns:
        An optax transformation. Its `update` needs the parameters.

    Raises:
        DomainError: From `init` or `update`, if the parameters lie outside the domain. Under `jit`
            the step is skipped instead.

    Examples:
        A loss of log 3 makes the first of two weights three times smaller than the other.

        >>> optimizer = dfl.mirror_descent(dfl.potentials.SimplexEntropy(), learning_rate=1.0)
        >>> weights, losses = jnp.array([0.5, 0.5]), jnp.log(jnp.array([3.0, 1.0]))
        >>> updates, state = optimizer.update(losses, optimizer.init(weights), weights)
        >>> print((weights + updates).round(3))
        [0.25 0.75]
    """
    check_positive(learning_rate, "learning_rate")

    def init(params: PyTree) -> MirrorState:
        check_params(params, "mirror_descent")
        params = RealForms(params, potential).embed(params, "params")
        structure: Any
        leaves, structure = jax.tree.flatten(jax.tree.map(owned, params))
        potentials = assign_potentials(potential, params, "params")
        dual = [p._gradient(as_points(p, x)) for p, x in zip(potentials, leaves, strict=True)]
        return MirrorState(jnp.int32(0), structure.unflatten(dual), jnp.int32(0), jnp.int32(0))

    def update(
        grads: PyTree, state: MirrorState, params: PyTree = None, **_: Any
    ) -> tuple[PyTree, MirrorState]:
        check_params(params, "mirror_descent")
        if is_empty(grads, params):
            return grads, state
        forms = RealForms(params, potential)
        are_complex = [is_complex(leaf) for leaf in jax.tree.leaves(params)]
        params, grads = forms.embed(params, "params"), forms.embed_gradient(grads)
        potentials = assign_potentials(potential, params, "params")
        parts = map(jax.tree.leaves, (params, grads, state.dual))
        leaves = [_Leaf(*each) for each in zip(potentials, are_complex, *parts, strict=True)]
        updates, dual, fraction = _mirror_step(leaves, at_step(learning_rate, state.steps))
        structure: Any = jax.tree.structure(params)
        return forms.restore(structure.unflatten(updates)), MirrorState(
            steps=state.steps + 1,
            dual=structure.unflatten(dual),
            shortened=state.shortened + ((fraction > 0) & (fraction < 1)),
            skipped=state.skipped + (fraction == 0),
        )

    return optax.GradientTransformationExtraArgs(init, update)


class _Leaf(NamedTuple):
    """One array of parameters, with all that its step needs."""

    potential: Potential
    is_real_form: bool
    """Whether it stands for a complex Hermitian matrix."""
    params: Array
    gradient: Array
    stored_dual: Array

    def primal(self, y: Array) -> Array:
        """Return the point whose dual point is y, rounded as the user's parameters will be."""
        x = self.potential.conjugate._gradient(y)
        return real_form(complex_form(x), "`params`") if self.is_real_form else x

    def dual(self) -> Array:
        """Return ∇ψ(params). The stored one has more digits, so it is used if it still agrees."""
        potential, stored = self.potential, self.stored_dual
        x = as_points(potential, self.params)
        agrees, fresh = _differs_only_by_rounding(x, self.primal(stored)), potential._gradient(x)
        is_unchanged = agrees.all(potential._axes, keepdims=True)
        if isinstance(potential, SimplexEntropy):  # Both must have the same offset.
            stored = log_softmax(stored) + 1
        has_underflowed = agrees & jnp.isinf(fresh)
        fresh = poison(jnp.where(has_underflowed, stored, fresh), potential.domain.contains(x))
        return jnp.where(is_unchanged, stored, fresh)

    def stepped(self, y: Array, rate: Array) -> Array:
        """Return the dual point after a step from y."""
        potential, gradient = self.potential, self.gradient.reshape(y.shape)
        if isinstance(potential, SimplexEntropy):
            # A common offset does not move the weights, but adding it to y would round them away.
            largest = jnp.argmax(y - rate * gradient, axis=-1, keepdims=True)
            gradient -= jnp.take_along_axis(gradient, largest, axis=-1)
        y = y - (rate * gradient).astype(y.dtype)
        y = symmetric(y) if potential.domain.ndim == 2 else y
        if potential.is_constrained:  # An offset that grew with each step would cost digits.
            y = potential._tangential(potential.conjugate._gradient(y), y)
        return y

    def allows(self, y: Array) -> Array:
        """Return whether a dual point and its primal one both lie in their domains."""
        potential = self.potential
        return (potential.dual_domain.contains(y) & potential.domain.contains(self.primal(y))).all()


@lazy_jit
def _mirror_step(leaves: list[_Leaf], rate: Array) -> tuple[list[Array], list[Array], Array]:
    """Return the updates, the new dual points, and the fraction of the step that was taken."""
    starts = [leaf.dual() for leaf in leaves]

    def duals_at(fraction: Array) -> list[Array]:
        return [leaf.stepped(y, fraction * rate) for leaf, y in zip(leaves, starts, strict=True)]

    def is_inside(fraction: Array) -> Array:
        return jnp.array(list(map(_Leaf.allows, leaves, duals_at(fraction)))).all()

    is_finite = jnp.array([jnp.isfinite(leaf.gradient).all() for leaf in leaves]).all()
    fraction = backtrack(is_inside, is_finite.astype(jnp.result_type(*starts)))
    duals = duals_at(fraction)
    updates = [
        difference(leaf.primal(y).reshape(leaf.params.shape), leaf.params)
        for leaf, y in zip(leaves, duals, strict=True)
    ]
    skipped = [jnp.zeros_like(a.params) for a in leaves], [a.stored_dual for a in leaves]
    return *select(fraction > 0, (updates, duals), skipped), fraction


def _differs_only_by_rounding(x: Array, exact: Array) -> Array:
    """Return whether each entry of x is what adding an update may have left of the exact one.

    An entry that fell steeply keeps only the digits that its old value had. So it is a multiple of
    a small power of 2, and is off by at most that.
    """
    error = jnp.abs(x - exact.astype(x.dtype))
    grid = jnp.ldexp(jnp.ones_like(error), jnp.frexp(jnp.nextafter(error, 0))[1])
    has_cancelled = (x != 0) & (x % grid == 0) & (grid < rounding_tolerance(x))
    return has_cancelled | (error <= 2 * epsilon(x) * jnp.abs(x))
