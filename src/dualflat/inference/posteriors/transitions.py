"""Compiled transitions of one Markov chain, built from BlackJAX's kernels.

The No-U-Turn Sampler (NUTS; Hoffman and Gelman, 2014) moves the unconstrained vector u. Each
discrete unknown then takes one Metropolis-Hastings step, as in Metropolis-within-Gibbs. `others`
holds those unknowns, a *score* is the gradient of log p, and q is the variational approximation.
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
"""The transitions of one compiled call. More would save overhead, and adapt less often."""
_MAX_DOUBLINGS = 9
"""The greatest depth of a NUTS tree. It bounds a transition at 512 evaluations."""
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
        """Return the stratum of the mode with this index."""
        return cls(jax.tree.map(lambda *each: np.stack(each), *modes), np.int32(index))

    def log_share(self, u: Array) -> Array:
        """Return the logarithm of the fraction of the density at u that belongs to this stratum."""
        logs = jax.vmap(lambda mode: mode.log_densities(u)[1])(self.modes)
        return jax.nn.log_softmax(logs)[self.index]


class Tuning(NamedTuple):
    """The preconditioner of a chain, and its step size."""

    preconditioner: Gaussian
    """NUTS has a unit mass matrix in the coordinates that whiten this Gaussian."""
    averaging: Any
    """The state of the dual averaging of the step size."""
    acceptance: Any
    """The acceptance rate that dual averaging aims for."""
    is_adapting: Any


class Transitions(NamedTuple):
    """The record of a chain, with a first axis for the transitions."""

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
    """Return the evaluations of the log-density in one sweep over the factors outside u."""
    return sum(math.prod(p.batch_shape) + 2 for p in density.uncharted.values())


@over_rows
def _advance(
    density: Density, stratum: Stratum | None, tuning: Tuning, u: Array, others: Others, seed: Array
) -> tuple[Transitions, Any]:
    """Run `LENGTH` transitions from (u, others). Return them, and the new dual averaging state."""
    preconditioner = tuning.preconditioner

    @jax.jit  # The user's function is traced once, for all uses.
    def with_score(z: Array, others: Others) -> tuple[Array, Array]:
        """Return the stratum's log-density and its gradient, in whitened coordinates z."""
        u = preconditioner.unwhiten(z)
        # BlackJAX needs JAX's default precision, whichever the density has.
        value, score = (
            a.astype(float) for a in density.with_score(u.astype(density.dtype), others)
        )
        if stratum is not None:
            share, slope = jax.value_and_grad(stratum.log_share)(u)
            value, score = value + share, score + slope
        return value, preconditioner.stretch(preconditioner.scales * score)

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

    z = preconditioner.whiten(u)
    start = hmc.HMCState(z, *with_score(z, others)), others, tuning.averaging
    keys = jax.random.split(jax.random.fold_in(density.key, seed), LENGTH)
    (_, _, averaging), run = jax.lax.scan(transition, start, keys)
    scores = preconditioner.stretch(run.scores, -1) / preconditioner.scales
    return run._replace(u=preconditioner.unwhiten(run.u), scores=scores), averaging


@partial(jax.jit, compiler_options=QUICK_COMPILATION)
def advance(*args: Any) -> tuple[Transitions, Any]:
    """Run `_advance` as compiled code, with matrix products at full precision."""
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
    """Update the factors outside u by Metropolis-Hastings, one after another."""
    for i, p in density.uncharted.items():
        key, factor_key = jax.random.split(key)
        others = others | {i: _sweep_factor(p, log_p, others, i, factor_key)}
    return others


def _sweep_factor(
    p: Any, log_p: Callable[[Others], Array], others: Others, i: int, key: Array
) -> Array:
    """Update each batch entry of factor i by Metropolis-Hastings, and return its new value.

    Counts take a random walk, which reaches tails that q's draws would not. Bernoulli and
    categorical entries get uniform proposals, and any others get independent draws from q.
    """
    is_finite = isinstance(p, Bernoulli | Categorical)
    is_walk = p.support.is_counts and not is_finite
    p = p.with_natural(jnp.zeros_like(p.natural)) if is_finite else p
    count = math.prod(p.batch_shape)
    keys = jax.random.split(key, count + 2)
    proposals, second = p.sample(keys[-1], 2).astype(others[i].dtype)
    if is_walk:  # The difference of two draws is a symmetric step. If it is 0, step by ±1.
        unit = jax.random.rademacher(keys[-2], proposals.shape, proposals.dtype)
        proposals = others[i] + jnp.where(proposals == second, unit, proposals - second)
    places = jnp.arange(count).reshape(p.batch_shape + (1,) * len(p.event_shape))

    def log_weight(x: Array) -> Array:
        """Return the log-density against the measure under which the proposal is symmetric."""
        log_q = p.log_prob(x).sum()
        return jnp.where(log_q > -jnp.inf, log_p(others | {i: x}) - log_q * (not is_walk), -jnp.inf)

    def step(k: Array, state: Any) -> Any:
        def propose(_: Array, x: Array) -> Array:
            return jnp.where(places == k, proposals, x)

        return random_walk.build_rmh()(keys[k], state, log_weight, propose)[0]

    return jax.lax.fori_loop(0, count, step, random_walk.init(others[i], log_weight)).position
