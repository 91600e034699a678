"""EM, accelerated.

A step of EM is a natural gradient in the metric of the complete data. Where that is slow, L-BFGS in
the same metric learns how much of the information is missing, and proposes a longer step. It is
kept only if the likelihood does not fall. For quasi-Newton acceleration of EM, see Lange (1995).
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from dualflat.distributions import Mixture
from dualflat.distributions.validity import is_poisoned
from dualflat.inference.mixtures.em import (
    SMOOTHING,
    Iterate,
    Projections,
    admit,
    assemble,
    replace_members,
    smoothed,
    whiten,
    with_growth,
)
from dualflat.inference.mixtures.moves import moved, price
from dualflat.numerics.control import first_that_holds, select, when
from dualflat.numerics.linalg import epsilon, matmul, namespace, or_one
from dualflat.solve.driver import Method, Step
from dualflat.solve.status import RUNNING, STOPPED, Cause, code
from dualflat.staging.tracing import kernel

_NEGLIGIBLE, _PATIENCE = 1e-5, 8
"""EM ends after so many steps in a row gain so few nats for each parameter. To move one by 0.005
standard errors gains as much."""
_MEMORY = 12
_SLOW = 0.3
"""The ratio of one step's divergence to the last, from which a longer step is worth trying."""
_VANISHED = 1.375
"""A divergence of the machine epsilon to this power is a step with 11 of 16 digits settled."""
_MAX_REWEIGHTING = 100
"""The most by which a proposal scales a weight. EM would never leave a weight of 0 again."""


class Acceleration(NamedTuple):
    iterate: Iterate
    loss: Array
    """−objective, but for rounding, which may not make it rise."""
    memory: Array
    """The latest points and their steps of EM, flattened, with the newest last."""
    radius: Array
    """The longest step to propose, or 0 if the next is to be EM's own."""
    small_steps: Array
    """How many in a row gained less than `negligible`, or than rounding."""
    first_divergence: Array
    """That of the first of these."""
    floor: Array | None
    """The floor of the components' spread.

    It starts as the projections' own, and may be lowered.
    """


class ExpectationMaximisation(Method):
    """Until the steps vanish, or until several in a row gain what is statistically nothing."""

    em: Projections
    start: Mixture
    makes_moves: bool = eqx.field(static=True, default=False)
    """Whether to price moves at the end, since a search on a sample can miss a rare cluster."""

    @property
    def negligible(self) -> Array:
        """The gain below which the steps stop. It is 0 for hard steps, which end by themselves."""
        parameters = len(self.start.weights) * self.em.size
        return _NEGLIGIBLE * parameters * self.em.nat * ~self.em.is_hard

    def init(self, one: Array) -> Acceleration:
        return _fresh(self.em.project(self.start), np.inf * one, self.em.floor)

    def step(self, state: Acceleration, is_running: Array) -> Step:
        """One pass over the data."""
        xp, is_first = namespace(state.loss), state.loss == np.inf
        state = when(~is_first, lambda: self._advance(state), state)
        new, is_finite = state.iterate, xp.isfinite(state.iterate.objective)
        loss = xp.where(is_finite, xp.minimum(state.loss, -new.objective), -new.objective)
        least = xp.maximum(self.negligible, new.rounding)
        small_steps = (state.small_steps + 1) * (state.loss - loss < least)
        first = xp.where(small_steps > 1, state.first_divergence, new.divergence)
        state = state._replace(loss=loss, small_steps=small_steps, first_divergence=first)
        # Near a saddle the gains are small too, but the steps grow.
        patience = _PATIENCE * (1 + 3 * (new.divergence > first))
        cases = [
            (~is_finite, xp.where(is_first, Cause.BAD_START, Cause.OBSTACLE)),
            (new.divergence < epsilon(loss) ** _VANISHED, STOPPED),
            (small_steps >= patience, STOPPED),
        ]
        return Step(state, first_that_holds(cases, RUNNING))

    def certify(self, last: Step) -> Step:
        """The steps may have ended only because of the floor, or of a chance near 0."""
        state, claim, _ = last
        if state.floor is not None:
            is_held = (claim == STOPPED) & (state.iterate.floor < state.floor).any()
            freed = _fresh(state.iterate, state.loss, state.iterate.floor)
            last = select(is_held, Step(freed, code(RUNNING, claim)), last)
        last = self._revived(last)
        if self.makes_moves:
            last = when(last.cause == STOPPED, lambda: self._moved(last), last)
        return last._replace(
            cause=first_that_holds([(last.cause == STOPPED, Cause.NONE)], last.cause)
        )

    def _revived(self, last: Step) -> Step:
        """EM multiplies a chance, so near 0 its step vanishes even if the slope does not."""
        state, claim, _ = last
        xp = namespace(last.cause)
        em, old = self.em._replace(floor=state.floor), state.iterate

        def restored() -> Step:
            probe = em.project(jax.tree.map(xp.asarray, smoothed(em.bare, old.mixture)))
            new = em.project(jax.tree.map(xp.asarray, with_growth(em.bare, old.mixture, probe)))
            # More than the steps that were too small to count could have gained.
            least = _PATIENCE * self.negligible + old.rounding
            resumed = Step(_fresh(new, -new.objective, em.floor), code(RUNNING, claim))
            return select(new.objective - old.objective > least, resumed, last)

        may_be_stuck = (em.reference is None) | (old.mixture.weights.min() < SMOOTHING)
        return when(may_be_stuck & (claim == STOPPED) & ~xp.asarray(em.is_hard), restored, last)

    def _moved(self, last: Step) -> Step:
        """A move must pay for a whole component, or any outlier would get one."""
        xp, old = namespace(last.cause), last.state.iterate
        em = self.em._replace(floor=last.state.floor)
        moves = price(em, old.mixture, xp.zeros_like(em.mean))
        least = em.penalty + old.rounding
        bounds = moves.merits(moves.merges.costs)

        def resumed() -> Step:
            new = em.project(moved(em.bare, old.mixture, moves, bounds, least))
            step = Step(_fresh(new, -new.objective, em.floor), code(RUNNING, last.cause))
            return select(new.objective > old.objective + least, step, last)

        return when(bounds.max() > least, resumed, last)

    def _advance(self, state: Acceleration) -> Acceleration:
        xp = namespace(state.loss)
        old = state.iterate
        is_long = state.radius > 0
        em = self.em._replace(floor=state.floor)

        def propose() -> tuple[Mixture, Array]:
            return _propose(em.bare, old.mixture, old.successor, state.memory, state.radius)

        mixture, length = when(is_long, propose, (old.successor, xp.sqrt(2 * old.divergence)))
        new = em.project(mixture)
        is_kept = ~is_long | (new.objective >= old.objective - old.rounding)
        is_slow = ~xp.asarray(em.is_hard) & (is_long | (new.divergence > _SLOW * old.divergence))
        radius = xp.maximum(state.radius, 2 * length) * is_slow
        # A refused step shrinks the radius. Once that is EM's own, so is the next step.
        shrunk = length / 4 * (length / 4 > xp.sqrt(2 * old.divergence))
        memory = xp.concatenate([state.memory[1:], _entry(new)[None]])
        kept = state._replace(iterate=new, memory=memory, radius=radius)
        return select(is_kept, kept, state._replace(radius=shrunk))


def _fresh(iterate: Iterate, loss: Array, floor: Array | None) -> Acceleration:
    xp = namespace(loss)
    memory = xp.stack([_entry(iterate)] * _MEMORY)
    zero = xp.zeros_like(loss)
    return Acceleration(iterate, loss, memory, zero, xp.int32(0), zero, floor)


def _entry(iterate: Iterate) -> Array:
    xp, ends = namespace(iterate.divergence), (iterate.mixture, iterate.successor)
    point, successor = (xp.concatenate([a.ravel() for a in jax.tree.leaves(p)]) for p in ends)
    return xp.stack([point, successor - point])


@kernel
def _propose(
    em: Projections, mixture: Mixture, successor: Mixture, memory: Array, radius: Array
) -> tuple[Mixture, Array]:
    """The step is a combination of the past ones, so only their inner products are needed."""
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
    far = unravel(point + jnp.fmin(1, radius / length) * matmul(v, vectors))
    own = successor.weights
    weights = jnp.clip(far.weights, own / _MAX_REWEIGHTING, own * _MAX_REWEIGHTING)
    far = admit(em, assemble(far, weights / weights.sum(), far.components.checked()))
    members = replace_members(is_poisoned(far.components), successor.components, far.components)
    return assemble(far, far.weights, members), jnp.fmin(length, radius)
