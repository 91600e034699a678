"""EM with quasi-Newton acceleration (Lange, 1995; Jamshidian and Jennrich, 1997).

A step of EM is a natural gradient in the Fisher metric of the complete data. Where EM is slow,
L-BFGS in that metric proposes a longer step, inside a trust region. The proposal is kept only if
the likelihood does not fall.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from dualflat.distributions import Mixture
from dualflat.distributions.validity import is_invalid_member
from dualflat.inference.mixtures.em import (
    EM,
    SMOOTHING,
    Iterate,
    replace_members,
    smoothed,
    standardise,
    whiten,
    with_growth,
    with_parts,
)
from dualflat.inference.mixtures.moves import apply_moves, evaluate_moves
from dualflat.numerics.control import first_that_holds, select, when
from dualflat.numerics.linalg import epsilon, matmul, namespace, or_one
from dualflat.solve.driver import Method, Step
from dualflat.solve.status import RUNNING, STOPPED, Cause, code
from dualflat.staging.tracing import kernel

_NEGLIGIBLE, _PATIENCE = 1e-5, 8
"""EM ends once `_PATIENCE` steps in a row gain less than `_NEGLIGIBLE` nats for each parameter.
Moving a parameter by 0.005 standard errors gains about that much.
"""
_MEMORY = 12
"""The number of past iterates that L-BFGS uses. More can speed it up, and cost memory."""
_SLOW_RATIO = 0.3
"""L-BFGS starts once a step's divergence is above this fraction of the last. Below it, plain EM
converges within a few steps.
"""
_CONVERGED_POWER = 1.375
"""EM has converged if a step's divergence is below this power of the machine epsilon. About 11 of
16 digits have then settled.
"""
_MAX_REWEIGHTING = 100
"""The largest factor by which L-BFGS may change a weight, since EM cannot leave a weight of 0."""


class EmState(NamedTuple):
    """The current iterate, the memory of L-BFGS, and the counters of the stopping rule."""

    iterate: Iterate
    loss: Array
    """The negative objective, kept from rising by rounding."""
    memory: Array
    """The latest points and their steps of EM, flattened, with the newest last."""
    radius: Array
    """The trust region's radius, or 0 if the next step is to be plain EM."""
    small_steps: Array
    """How many steps in a row gained less than `negligible`, or than rounding."""
    first_divergence: Array
    """The divergence of the first of those small steps."""
    floor: Array | None
    """The current lower bound on the components' variances, which `certify` may lower."""


class ExpectationMaximisation(Method):
    """Accelerated EM, which runs until its steps vanish or their gains are negligible."""

    em: EM
    start: Mixture
    makes_moves: bool = eqx.field(static=True, default=False)
    """Whether to try split-and-merge moves at the end, as a sample can miss a rare cluster."""

    @property
    def negligible(self) -> Array:
        """The gain below which the steps stop. It is 0 for hard EM, which ends by itself."""
        parameters = len(self.start.weights) * self.em.component_size
        return _NEGLIGIBLE * parameters * self.em.gain_unit * ~self.em.is_hard

    def init(self, one: Array) -> EmState:
        """Return the state at `start`. `one` is a scalar 1, for the dtype and the array library."""
        return _restarted(self.em.step(self.start), np.inf * one, self.em.floor)

    def step(self, state: EmState, is_running: Array) -> Step:
        """Make one pass over the data, and apply the stopping rule."""
        xp, is_first = namespace(state.loss), state.loss == np.inf
        state = when(~is_first, lambda: self._advance(state), state)
        new, is_finite = state.iterate, xp.isfinite(state.iterate.objective)
        loss = xp.where(is_finite, xp.minimum(state.loss, -new.objective), -new.objective)
        least = xp.maximum(self.negligible, new.rounding)
        small_steps = (state.small_steps + 1) * (state.loss - loss < least)
        first = xp.where(small_steps > 1, state.first_divergence, new.divergence)
        state = state._replace(loss=loss, small_steps=small_steps, first_divergence=first)
        # Near a saddle the gains are small too, but the steps grow. Then wait four times as long.
        patience = _PATIENCE * (1 + 3 * (new.divergence > first))
        cases = [
            (~is_finite, xp.where(is_first, Cause.BAD_START, Cause.OBSTACLE)),
            (new.divergence < epsilon(loss) ** _CONVERGED_POWER, STOPPED),
            (small_steps >= patience, STOPPED),
        ]
        return Step(state, first_that_holds(cases, RUNNING))

    def certify(self, last: Step) -> Step:
        """Declare convergence, unless one of three changes lets EM gain more.

        They are to lower the `floor`, to raise a probability from 0, and to split and merge.
        """
        state, claim, _ = last
        if state.floor is not None:
            is_held = (claim == STOPPED) & (state.iterate.floor < state.floor).any()
            freed = _restarted(state.iterate, state.loss, state.iterate.floor)
            last = select(is_held, Step(freed, code(RUNNING, claim)), last)
        last = self._leave_boundary(last)
        if self.makes_moves:
            last = when(last.cause == STOPPED, lambda: self._split_and_merge(last), last)
        cause = first_that_holds([(last.cause == STOPPED, Cause.NONE)], last.cause)
        return last._replace(cause=cause)

    def _leave_boundary(self, last: Step) -> Step:
        """Resume EM if a weight or a probability near 0 should grow.

        EM multiplies a probability, so near 0 its step vanishes even if the gradient does not.
        """
        state, claim, _ = last
        xp = namespace(last.cause)
        em, old = self.em._replace(floor=state.floor), state.iterate

        def restored() -> Step:
            probe = em.step(jax.tree.map(xp.asarray, smoothed(em.without_rows, old.mixture)))
            grown = with_growth(em.without_rows, old.mixture, probe)
            new = em.step(jax.tree.map(xp.asarray, grown))
            # The gain must exceed what the last negligible steps could have gained together.
            least = _PATIENCE * self.negligible + old.rounding
            resumed = Step(_restarted(new, -new.objective, em.floor), code(RUNNING, claim))
            return select(new.objective - old.objective > least, resumed, last)

        may_be_stuck = (em.reference is None) | (old.mixture.weights.min() < SMOOTHING)
        return when(may_be_stuck & (claim == STOPPED) & ~xp.asarray(em.is_hard), restored, last)

    def _split_and_merge(self, last: Step) -> Step:
        """Resume EM after a split-and-merge move on all rows, if one is sure to gain enough.

        It must gain BIC's penalty for a component, or any outlier would get a component.
        """
        xp, old = namespace(last.cause), last.state.iterate
        em = self.em._replace(floor=last.state.floor)
        moves = evaluate_moves(em, old.mixture, xp.zeros_like(em.mean))
        least = em.bic_penalty + old.rounding
        bounds = moves.lower_bounds

        def resumed() -> Step:
            new = em.step(apply_moves(em.without_rows, old.mixture, moves, bounds, least))
            step = Step(_restarted(new, -new.objective, em.floor), code(RUNNING, last.cause))
            return select(new.objective > old.objective + least, step, last)

        return when(bounds.max() > least, resumed, last)

    def _advance(self, state: EmState) -> EmState:
        """Take a step of plain EM or of L-BFGS, and update the trust region."""
        xp = namespace(state.loss)
        old = state.iterate
        uses_lbfgs = state.radius > 0
        em = self.em._replace(floor=state.floor)

        def propose() -> tuple[Mixture, Array]:
            ends = old.mixture, old.successor
            return _lbfgs_step(em.without_rows, *ends, state.memory, state.radius)

        mixture, length = when(uses_lbfgs, propose, (old.successor, xp.sqrt(2 * old.divergence)))
        new = em.step(mixture)
        is_kept = ~uses_lbfgs | (new.objective >= old.objective - old.rounding)
        is_slow = uses_lbfgs | (new.divergence > _SLOW_RATIO * old.divergence)
        radius = xp.maximum(state.radius, 2 * length) * (is_slow & ~xp.asarray(em.is_hard))
        # A rejected step shrinks the radius. Below the length of EM's step, plain EM takes over.
        shrunk = length / 4 * (length / 4 > xp.sqrt(2 * old.divergence))
        memory = xp.concatenate([state.memory[1:], _memory_entry(new)[None]])
        kept = state._replace(iterate=new, memory=memory, radius=radius)
        return select(is_kept, kept, state._replace(radius=shrunk))


def _restarted(iterate: Iterate, loss: Array, floor: Array | None) -> EmState:
    """Return the state at an iterate, with nothing in the memory of L-BFGS."""
    xp = namespace(loss)
    memory = xp.stack([_memory_entry(iterate)] * _MEMORY)
    zero = xp.zeros_like(loss)
    return EmState(iterate, loss, memory, zero, xp.int32(0), zero, floor)


def _memory_entry(iterate: Iterate) -> Array:
    """Return an iterate's flattened parameters and its step of EM, as two rows."""
    xp, ends = namespace(iterate.divergence), (iterate.mixture, iterate.successor)
    point, successor = (xp.concatenate([a.ravel() for a in jax.tree.leaves(p)]) for p in ends)
    return xp.stack([point, successor - point])


@kernel
def _lbfgs_step(
    em: EM, mixture: Mixture, successor: Mixture, memory: Array, radius: Array
) -> tuple[Mixture, Array]:
    """Return the mixture that L-BFGS proposes within `radius`, and the length of that step.

    The step is a combination of the stored vectors, so the two-loop recursion runs on their
    coefficients, with their Gram matrix as inner product. An invalid component takes EM's step.
    """
    point, unravel = ravel_pytree(mixture)
    count = _MEMORY - 1
    moves = jnp.diff(memory[:, 0], axis=0)
    changes = -jnp.diff(memory[:, 1], axis=0)
    vectors = jnp.concatenate([moves, changes, memory[-1:, 1]])
    whitened = jax.vmap(lambda v: whiten(successor, unravel(v)))(vectors)
    gram = matmul(whitened, whitened.T)
    basis = jnp.eye(len(vectors), dtype=point.dtype)
    s, y = basis[:count], basis[count:-1]
    curvatures, squares = jnp.diagonal(gram, count)[:count], jnp.diagonal(gram)[:count]
    # Negative curvature counts as positive, which leads away from a saddle.
    y += ((jnp.abs(curvatures) - curvatures) / or_one(squares))[:, None] * s
    inverses = (curvatures != 0) / or_one(jnp.abs(curvatures))

    def backward(v: Array, pair: tuple[Array, ...]) -> tuple[Array, Array]:
        s, y, inverse = pair
        along = inverse * matmul(matmul(s, gram), v)
        return v - along * y, along

    def forward(v: Array, pair: tuple[Array, ...]) -> tuple[Array, None]:
        s, y, inverse, along = pair
        return v + (along - inverse * matmul(matmul(y, gram), v)) * s, None

    v, alongs = jax.lax.scan(backward, basis[-1], (s, y, inverses), reverse=True)
    v = jax.lax.scan(forward, v, (s, y, inverses, alongs))[0]
    length = jnp.linalg.norm(matmul(v, whitened))
    proposal = unravel(point + jnp.fmin(1, radius / length) * matmul(v, vectors))
    plain = successor.weights
    weights = jnp.clip(proposal.weights, plain / _MAX_REWEIGHTING, plain * _MAX_REWEIGHTING)
    proposal = with_parts(proposal, weights / weights.sum(), proposal.components.checked())
    proposal = standardise(em, proposal)
    is_invalid = is_invalid_member(proposal.components)
    members = replace_members(is_invalid, successor.components, proposal.components)
    return with_parts(proposal, proposal.weights, members), jnp.fmin(length, radius)
