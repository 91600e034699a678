"""Running statistics of a network's Fisher matrix, their damping, and their inverse."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.flatten_util import ravel_pytree
from jaxtyping import PyTree

from dualflat.networks.blocks import LEAST_BULK, Block
from dualflat.networks.estimate import measure
from dualflat.networks.kronecker import KroneckerBlock, invert_together
from dualflat.networks.network import Network
from dualflat.networks.scores import Batch
from dualflat.networks.structures import Layout, Structure
from dualflat.networks.tree_metric import assemble
from dualflat.numerics.control import select
from dualflat.numerics.krylov import Linear, conjugate_gradient
from dualflat.numerics.linalg import matmul, norm, or_one
from dualflat.numerics.sharding import mesh_of
from dualflat.solve.transformations.base import at_step

_DAMPING = 0.25
_FRESH_SHARE = 0.15
_EARLY_STEPS = 3  # Before these, nothing shows what an ordinary batch is like.
_MAX_PRODUCTS = 50


class FisherState(NamedTuple):
    steps: Array
    """The number of steps that were taken."""
    skipped: Array
    """The number of steps that were skipped, as the batch, its gradient or a damped inverse was not
    finite.
    """
    statistics: list[PyTree]
    peaks: list[Array]
    """For each block, the highest `level` so far."""
    inverses: list[PyTree]


def trust(network: Network) -> Any:
    """A batch of more values has less noise, so it earns less damping."""
    return (network.used * network.variables) ** 0.25


class Preconditioner(NamedTuple):
    structure: Structure
    damping: optax.ScalarOrSchedule | None

    def init(self, network: Network) -> FisherState:
        """A state of the right shapes."""
        layout = self.structure.layout(network)
        zero, none = jnp.zeros((), network.dtype), jnp.int32(0)
        if not self.structure.is_averaged:
            return FisherState(none, none, [], [zero], [])
        statistics = measure(layout, Batch(network, "sampled", jax.random.key(0), None), 1.0)
        peaks = _levels(layout, statistics)
        inverses = self._invert(layout, statistics, peaks, network, none)
        return FisherState(none, none, statistics, peaks, inverses)

    def apply(
        self, layout: Layout, grads: list[Array], state: FisherState, batch: Batch
    ) -> tuple[list[Array], FisherState]:
        """The damped natural gradient, or zeros if the step is skipped."""
        is_sound = _is_finite(grads)
        if self.structure.is_averaged:
            new, is_sound = jax.lax.cond(
                is_sound & _is_due(state.steps, 8, 16),
                lambda: self._refresh(layout, state, batch.normalised()),
                lambda: (state, is_sound),
            )
            pairs = zip(layout.blocks, new.inverses, strict=True)
            parts = [block.precondition(inverse, block.take(grads)) for block, inverse in pairs]
            directions = assemble(layout.blocks, parts, grads)
        else:
            directions, peak = self._solve(layout, grads, state, batch.normalised())
            new = state._replace(peaks=[peak])
            is_sound &= _is_finite([directions, new])
            new = select(is_sound, new, state)
        new = new._replace(steps=state.steps + is_sound, skipped=state.skipped + ~is_sound)
        return [jnp.where(is_sound, part, 0) for part in directions], new

    def _refresh(
        self, layout: Layout, state: FisherState, batch: Batch
    ) -> tuple[FisherState, Array]:
        network = batch.network
        some = batch.halved(32) if batch.estimator == "sampled" else batch
        fresh = measure(layout, some, 1 / some.network.mass)
        share = jnp.maximum(1 / (1 + state.steps), _FRESH_SHARE).astype(network.dtype)
        is_early = state.steps < _EARLY_STEPS
        blend = partial(_blended, share=share, is_early=is_early)
        statistics = list(map(blend, layout.blocks, state.statistics, fresh))
        levels = zip(state.peaks, _levels(layout, statistics), strict=True)
        peaks = [jnp.maximum(~is_early * peak, level) for peak, level in levels]
        is_sound = _is_finite(peaks)
        inverses = jax.lax.cond(
            is_sound & _is_due(state.steps, 2, 64),
            lambda: self._invert(layout, statistics, peaks, network, state.steps),
            lambda: state.inverses,
        )
        is_sound &= _is_finite(inverses)
        new = state._replace(statistics=statistics, peaks=peaks, inverses=inverses)
        return select(is_sound, new, state), is_sound

    def _invert(
        self,
        layout: Layout,
        statistics: list[PyTree],
        peaks: list[Array],
        network: Network,
        steps: Array,
    ) -> list[PyTree]:
        dampings = [self._damping(peak, network, steps) for peak in peaks]
        jobs = list(zip(layout.blocks, statistics, dampings, strict=True))
        factored = [job for job in jobs if isinstance(job[0], KroneckerBlock)]
        shared = iter(invert_together(factored, self.damping is None, mesh_of(network.inputs)))
        return [
            next(shared) if isinstance(block, KroneckerBlock) else block.invert(part, damping)
            for block, part, damping in jobs
        ]

    def _damping(self, peak: Array, network: Network, steps: Array) -> Array:
        """Return a block's damping.

        It follows the block's curvature up but not down, as a fall comes of growing certainty.
        """
        if self.damping is not None:
            return jnp.full_like(peak, at_step(self.damping, steps))
        # A block that has had no effect so far is all but held, until it has been measured again.
        has_effect = peak > jnp.finfo(peak.dtype).tiny ** 0.8
        return jnp.where(has_effect, _DAMPING / trust(network) * peak, 1e6)

    def _solve(
        self, layout: Layout, grads: list[Array], state: FisherState, batch: Batch
    ) -> tuple[list[Array], Array]:
        """Solve with this batch's own Fisher matrix, whose rank may be low.

        The new peak is returned too.
        """
        gradient, unravel = ravel_pytree(grads)
        network = batch.network

        def raised(level: Array) -> Array:
            peak = (state.steps >= _EARLY_STEPS) * state.peaks[0]
            return jnp.where(peak > 0, jnp.clip(level, peak, 2 * peak), level)

        if layout.blocks:
            roots = measure(layout, batch, 1 / network.mass)
            peak = raised(*_levels(layout, roots))
            (inverse,) = self._invert(layout, roots, [peak], network, state.steps)
            return unravel(layout.blocks[0].precondition(inverse, gradient)), peak
        product = batch.product()

        def multiply(v: Array) -> Array:
            return ravel_pytree(product(unravel(v)))[0]

        rows = network.used * (network.variables if batch.estimator == "exact" else 1)
        peak = raised(_bulk_trace(multiply, gradient) / jnp.minimum(rows, gradient.size))
        damping = self._damping(peak, network, state.steps)
        # A solve that is cut short still leads downhill: that acts as further damping.
        found = conjugate_gradient(
            lambda v: multiply(v) + damping * v,
            gradient,
            lambda r: r,
            tolerance=1e-5,
            max_steps=_MAX_PRODUCTS,
        )
        return unravel(found.solution), peak


def _blended(block: Block, old: PyTree, new: PyTree, share: Array, is_early: Array) -> PyTree:
    """A moving average that one wild batch cannot take over, be it the newest or the first."""
    before, now = block.trace(old), block.trace(new)
    share = jnp.where(before > 0, share * jnp.minimum(1, 20 * before / now), share)
    return block.blend(old, new, jnp.where(is_early & (now > 0) & (before > 100 * now), 1, share))


def _bulk_trace(multiply: Linear, like: Array) -> Array:
    """An estimate of the trace without the largest eigenvalue, from two products."""
    probe = jax.random.rademacher(jax.random.key(0), like.shape, like.dtype)
    trace = matmul(probe, image := multiply(probe))
    leading = image / or_one(norm(image))
    largest = matmul(image, image) / or_one(matmul(leading, multiply(leading)))
    return jnp.maximum(trace - largest, 0) + LEAST_BULK * trace


def _levels(layout: Layout, statistics: list[PyTree]) -> list[Array]:
    return [block.level(part) for block, part in zip(layout.blocks, statistics, strict=True)]


def _is_due(steps: Array, repeats: int, longest: int) -> Array:
    """Return whether to renew at this step.

    The intervals double after every so many, since the statistics settle down.
    """
    interval = 2 ** jnp.frexp(jnp.maximum(steps / repeats, 1))[1] // 2
    return steps % jnp.minimum(interval, longest) == 0


def _is_finite(tree: PyTree) -> Array:
    return jnp.isfinite(ravel_pytree(tree)[0]).all()
