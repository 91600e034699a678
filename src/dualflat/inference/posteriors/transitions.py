"""The compiled transitions of one Markov chain, by BlackJAX's kernels.

NUTS moves u. Each member of a factor outside u then takes one Metropolis-Hastings step.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from blackjax.adaptation.step_size import dual_averaging_adaptation
from blackjax.mcmc import hmc, nuts, random_walk
from jax import Array

from dualflat.data.rows import over_rows
from dualflat.distributions import Bernoulli, Categorical
from dualflat.execution.costs import QUICK_COMPILATION
from dualflat.inference.posteriors.density import Density, Others
from dualflat.inference.posteriors.gaussians import Gaussian
from dualflat.numerics.linalg import matmul
from dualflat.staging.tracing import full_precision

LENGTH = 25
"""How many transitions one call makes."""
_MAX_DOUBLINGS = 9
_DIVERGENT_ERROR = 20
"""A trajectory has diverged if its energy errs by so many nats. At the mouth of a funnel's neck,
most unstable trajectories turn back long before they reach the usual limit of 1,000."""


class Stratum(NamedTuple):
    """The part of the posterior that belongs to one of several modes.

    Each point's density is shared among the modes in proportion to their Student t densities. So
    the strata are smooth, and add up to the posterior wherever the modes were placed.
    """

    modes: Gaussian
    """The modes' Gaussians, stacked along a first axis."""
    index: Any

    @classmethod
    def of(cls, modes: list[Gaussian], index: int) -> "Stratum":
        return cls(jax.tree.map(lambda *each: np.stack(each), *modes), np.int32(index))

    def log_share(self, u: Array) -> Array:
        logs = jax.vmap(lambda mode: mode.log_densities(u)[1])(self.modes)
        return jax.nn.log_softmax(logs)[self.index]


class Tuning(NamedTuple):
    """The preconditioner of a chain, and its step size."""

    frame: Gaussian
    """NUTS has a unit mass matrix in the coordinates that whiten this Gaussian."""
    averaging: Any
    """The state of the dual averaging of the step size."""
    acceptance: Any
    is_adapting: Any


class Transitions(NamedTuple):
    u: Any
    others: Others
    log_p: Any
    scores: Any
    is_divergent: Any
    evaluations: Any


def most_evaluations(density: Density) -> int:
    """Return a bound on the evaluations of the log-density in one call of `advance`."""
    return LENGTH * (2**_MAX_DOUBLINGS + _sweep_cost(density))


def _sweep_cost(density: Density) -> int:
    return sum(math.prod(p.batch_shape) + 2 for p in density.uncharted.values())


@over_rows
def _advance(
    density: Density, stratum: Stratum | None, tuning: Tuning, u: Array, others: Others, seed: Array
) -> tuple[Transitions, Any]:
    frame = tuning.frame

    @jax.jit  # The user's function is traced once, for all uses.
    def with_score(z: Array, others: Others) -> tuple[Array, Array]:
        u = frame.unwhiten(z)
        # BlackJAX needs JAX's default precision, whichever the density has.
        value, score = (
            a.astype(float) for a in density.with_score(u.astype(density.dtype), others)
        )
        if stratum is not None:
            share, slope = jax.value_and_grad(stratum.log_share)(u)
            value, score = value + share, score + slope
        return value, frame.stretch(frame.scales * score)

    def transition(carry: tuple[Any, Others, Any], key: Array) -> tuple[Any, Transitions]:
        (state, others, averaging), keys = carry, jax.random.split(key)
        is_divergent, steps = False, 0
        if density.size:
            log_size = jnp.where(
                tuning.is_adapting, averaging.log_step_size, averaging.log_step_size_avg
            )
            state, info = nuts.build_kernel(divergence_threshold=_DIVERGENT_ERROR)(
                keys[0],
                state,
                _with_known_gradient(partial(with_score, others=others)),
                jnp.exp(log_size),
                jnp.ones_like(state.position),
                _MAX_DOUBLINGS,
            )
            is_divergent, steps = info.is_divergent, info.num_integration_steps
            update = dual_averaging_adaptation(tuning.acceptance)[1]
            averaging = jax.tree.map(
                lambda new, old: jnp.where(tuning.is_adapting, new, old).astype(old.dtype),
                update(averaging, info.acceptance_rate),
                averaging,
            )
        if others:
            z = state.position
            others = _sweep(density, lambda others: with_score(z, others)[0], others, keys[1])
            state = hmc.HMCState(z, *with_score(z, others))
        z, log_p, score = state
        record = Transitions(z, others, log_p, score, is_divergent, steps + _sweep_cost(density))
        return (state, others, averaging), record

    z = frame.whiten(u)
    start = hmc.HMCState(z, *with_score(z, others)), others, tuning.averaging
    keys = jax.random.split(jax.random.fold_in(density.key, seed), LENGTH)
    (_, _, averaging), run = jax.lax.scan(transition, start, keys)
    scores = frame.stretch(run.scores, -1) / frame.scales
    return run._replace(u=frame.unwhiten(run.u), scores=scores), averaging


@partial(jax.jit, compiler_options=QUICK_COMPILATION)
def advance(*args: Any) -> tuple[Transitions, Any]:
    with full_precision():
        return _advance(*args)


def _with_known_gradient(both: Callable[[Array], tuple[Array, Array]]) -> Callable[[Array], Array]:
    """Return a function that BlackJAX can differentiate, from one that gives its own gradient."""

    def function(z: Array) -> Array:
        value, gradient = both(fixed := jax.lax.stop_gradient(z))
        return value + matmul(jnp.nan_to_num(gradient), z - fixed)

    return function


def _sweep(
    density: Density, log_p: Callable[[Others], Array], others: Others, key: Array
) -> Others:
    """Offer each member of each factor outside u a new value, one member after another."""
    for i, p in density.uncharted.items():
        key, own = jax.random.split(key)
        others = others | {i: _sweep_factor(p, log_p, others, i, own)}
    return others


def _sweep_factor(
    p: Any, log_p: Callable[[Others], Array], others: Others, i: int, key: Array
) -> Array:
    """Sweep one factor. Counts take a random walk, which reaches tails that q's draws would not.

    Any other factor is offered independent draws: uniform ones for outcomes, and otherwise q's.
    """
    is_finite = isinstance(p, Bernoulli | Categorical)
    is_walk = p.support.is_counts and not is_finite
    p = p.with_natural(jnp.zeros_like(p.natural)) if is_finite else p
    count = math.prod(p.batch_shape)
    keys = jax.random.split(key, count + 2)
    offers, second = p.sample(keys[-1], 2).astype(others[i].dtype)
    if is_walk:
        unit = jax.random.rademacher(keys[-2], offers.shape, offers.dtype)
        offers = others[i] + jnp.where(offers == second, unit, offers - second)
    places = jnp.arange(count).reshape(p.batch_shape + (1,) * len(p.event_shape))

    def log_weight(x: Array) -> Array:
        """Return the log-density against the measure under which the proposal is symmetric."""
        log_q = p.log_prob(x).sum()
        return jnp.where(log_q > -jnp.inf, log_p(others | {i: x}) - log_q * (not is_walk), -jnp.inf)

    def step(k: Array, state: Any) -> Any:
        def offer(_: Array, x: Array) -> Array:
            return jnp.where(places == k, offers, x)

        return random_walk.build_rmh()(keys[k], state, log_weight, offer)[0]

    return jax.lax.fori_loop(0, count, step, random_walk.init(others[i], log_weight)).position
