"""The preconditioner of `natural_gradient` and `scale_by_fisher`: a damped inverse Fisher matrix.

Most structures keep a moving average of each block's statistics, and invert it from time to time,
as K-FAC does. `SampleSpace` and `MatrixFree` keep nothing, and solve with each batch's own matrix.
A block's *typical eigenvalue* is its mean one, discounted for a few dominant directions.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.flatten_util import ravel_pytree
from jaxtyping import PyTree

from dualflat.networks.blocks import MIN_TYPICAL_OVER_MEAN, Block
from dualflat.networks.chunks import measure
from dualflat.networks.kronecker import KroneckerBlock, invert_factored
from dualflat.networks.network import Network
from dualflat.networks.scores import Batch
from dualflat.networks.structures import Layout, Structure
from dualflat.networks.tree_metric import assemble
from dualflat.numerics.control import select
from dualflat.numerics.krylov import Linear, conjugate_gradient
from dualflat.numerics.linalg import matmul, norm, or_one
from dualflat.numerics.sharding import mesh_of
from dualflat.solve.transformations.base import at_step

# The automatic damping is this times a block's typical eigenvalue, over N^¼ for a batch that
# predicts N values. Less damping follows the curvature better, but amplifies the batch's noise.
_DAMPING = 0.25
_MIN_NEW_SHARE = 0.15  # A new batch's share in the moving average. More is fresher, but noisier.
_EARLY_STEPS = 3  # Before so many steps, it is not yet known what an ordinary batch is like.
# A batch whose trace is over this multiple of the average's is an outlier, and is weighted down.
_OUTLIER_RATIO = 20
# In the early steps, an average with this multiple of a new batch's trace is dropped as an outlier.
_EARLY_OUTLIER_RATIO = 100
# Statistics and inverses are renewed less often as they settle. Each pair is the least ratio of the
# steps so far to the interval, and the longest interval. Longer ones are cheaper, but staler.
_MEASURING, _INVERTING = (8, 16), (2, 64)
_MIN_EXAMPLES_TO_HALVE = 32  # From this size on, half of a batch is measured, at half the cost.
_MAX_PRODUCTS = 50  # For conjugate gradients. Each costs a forward and a backward pass.


class FisherState(NamedTuple):
    """The state of the preconditioner. Its lists have an entry for each block."""

    steps: Array
    """The number of steps that were taken."""
    skipped: Array
    """The number of steps skipped because a batch, a gradient or an inverse was not finite."""
    statistics: list[PyTree]
    """The moving averages of the blocks' statistics."""
    peaks: list[Array]
    """The highest typical eigenvalue so far, which sets the automatic damping."""
    inverses: list[PyTree]
    """The damped inverses, as of the last inversion."""


class Preconditioner(NamedTuple):
    """A structure of the Fisher matrix, and its damping, which is automatic if it is `None`."""

    structure: Structure
    damping: optax.ScalarOrSchedule | None

    def init(self, network: Network) -> FisherState:
        """Return a state with the right shapes and dtypes. The caller replaces its values by 0."""
        layout = self.structure.layout(network)
        zero, count = jnp.zeros((), network.dtype), jnp.int32(0)
        if not self.structure.is_averaged:
            return FisherState(count, count, [], [zero], [])
        statistics = measure(layout, Batch(network, "sampled", jax.random.key(0), None), 1.0)
        peaks = _typical_eigenvalues(layout, statistics)
        inverses = self._invert(layout, statistics, peaks, network, count)
        return FisherState(count, count, statistics, peaks, inverses)

    def apply(
        self, layout: Layout, grads: list[Array], state: FisherState, batch: Batch
    ) -> tuple[list[Array], FisherState]:
        """Return (F + damping)⁻¹ grads, and the new state.

        If anything is not finite, return zeros, and change only the state's count `skipped`.
        """
        is_finite = _is_finite(grads)
        if self.structure.is_averaged:
            new, is_finite = jax.lax.cond(
                is_finite & _is_due(state.steps, *_MEASURING),
                lambda: self._refresh(layout, state, batch.with_batch_statistics()),
                lambda: (state, is_finite),
            )
            pairs = zip(layout.blocks, new.inverses, strict=True)
            parts = [block.precondition(inverse, block.take(grads)) for block, inverse in pairs]
            directions = assemble(layout.blocks, parts, grads)
        else:
            gradient, unravel = ravel_pytree(grads)
            batch = batch.with_batch_statistics()
            if layout.blocks:
                direction, peak = self._solve_in_sample_space(layout, gradient, state, batch)
            else:
                direction, peak = self._solve_matrix_free(unravel, gradient, state, batch)
            directions, new = unravel(direction), state._replace(peaks=[peak])
            is_finite &= _is_finite([directions, new])
            new = select(is_finite, new, state)
        new = new._replace(steps=state.steps + is_finite, skipped=state.skipped + ~is_finite)
        return [jnp.where(is_finite, part, 0) for part in directions], new

    def _refresh(
        self, layout: Layout, state: FisherState, batch: Batch
    ) -> tuple[FisherState, Array]:
        """Add a batch to the moving averages, and invert them if that is due.

        Return the state, and whether the results were finite. If not, the state is the old one.
        """
        network = batch.network
        part = batch.halved(_MIN_EXAMPLES_TO_HALVE) if batch.estimator == "sampled" else batch
        fresh = measure(layout, part, 1 / part.network.total_weight)
        share = jnp.maximum(1 / (1 + state.steps), _MIN_NEW_SHARE).astype(network.dtype)
        is_early = state.steps < _EARLY_STEPS
        average = partial(_robust_average, share=share, is_early=is_early)
        statistics = list(map(average, layout.blocks, state.statistics, fresh))
        pairs = zip(state.peaks, _typical_eigenvalues(layout, statistics), strict=True)
        peaks = [jnp.maximum(~is_early * peak, eigenvalue) for peak, eigenvalue in pairs]
        is_finite = _is_finite(peaks)
        inverses = jax.lax.cond(
            is_finite & _is_due(state.steps, *_INVERTING),
            lambda: self._invert(layout, statistics, peaks, network, state.steps),
            lambda: state.inverses,
        )
        is_finite &= _is_finite(inverses)
        new = state._replace(statistics=statistics, peaks=peaks, inverses=inverses)
        return select(is_finite, new, state), is_finite

    def _invert(
        self,
        layout: Layout,
        statistics: list[PyTree],
        peaks: list[Array],
        network: Network,
        steps: Array,
    ) -> list[PyTree]:
        """Invert each damped block. The Kronecker blocks are shared out among the devices."""
        dampings = [self._damping(peak, network, steps) for peak in peaks]
        jobs = list(zip(layout.blocks, statistics, dampings, strict=True))
        kronecker = [job for job in jobs if isinstance(job[0], KroneckerBlock)]
        factored = iter(invert_factored(kronecker, self.damping is None, mesh_of(network.inputs)))
        return [
            next(factored) if isinstance(block, KroneckerBlock) else block.invert(part, damping)
            for block, part, damping in jobs
        ]

    def _damping(self, peak: Array, network: Network, steps: Array) -> Array:
        """Return the user's damping, or else a multiple of the block's peak typical eigenvalue.

        So damping follows the curvature up, but not down. Curvature falls as predictions grow
        confident, which is no reason for longer steps.
        """
        if self.damping is not None:
            return jnp.full_like(peak, at_step(self.damping, steps))
        multiple = _DAMPING / (network.used_examples * network.variables) ** 0.25
        # A block that has had no effect so far, as behind a layer of zeros, is almost frozen until
        # it is measured again.
        has_effect = peak > jnp.finfo(peak.dtype).tiny ** 0.8
        return jnp.where(has_effect, multiple * peak, 1e6)

    def _solve_in_sample_space(
        self, layout: Layout, gradient: Array, state: FisherState, batch: Batch
    ) -> tuple[Array, Array]:
        """Solve exactly with this batch's Fisher matrix. Return the direction and the new peak."""
        statistics = measure(layout, batch, 1 / batch.network.total_weight)
        peak = _next_peak(state, *_typical_eigenvalues(layout, statistics))
        (inverse,) = self._invert(layout, statistics, [peak], batch.network, state.steps)
        return layout.blocks[0].precondition(inverse, gradient), peak

    def _solve_matrix_free(
        self, unravel: Callable, gradient: Array, state: FisherState, batch: Batch
    ) -> tuple[Array, Array]:
        """Solve by conjugate gradients on this batch. Return the direction and the new peak."""
        network, product = batch.network, batch.product()

        def multiply(v: Array) -> Array:
            return ravel_pytree(product(unravel(v)))[0]

        scores = network.used_examples * (network.variables if batch.estimator == "exact" else 1)
        rank = jnp.minimum(scores, gradient.size)
        peak = _next_peak(state, _trace_without_largest(multiply, gradient) / rank)
        damping = self._damping(peak, network, state.steps)
        # A solve that is cut short still leads downhill: that acts as further damping.
        result = conjugate_gradient(
            lambda v: multiply(v) + damping * v,
            gradient,
            lambda r: r,
            tolerance=1e-5,
            max_steps=_MAX_PRODUCTS,
        )
        return result.solution, peak


def _robust_average(
    block: Block, old: PyTree, new: PyTree, share: Array, is_early: Array
) -> PyTree:
    """Update a moving average so that neither the new batch nor the first can take it over."""
    old_trace, new_trace = block.trace(old), block.trace(new)
    limited = share * jnp.minimum(1, _OUTLIER_RATIO * old_trace / new_trace)
    restarts = is_early & (new_trace > 0) & (old_trace > _EARLY_OUTLIER_RATIO * new_trace)
    return block.blend(old, new, jnp.where(restarts, 1, jnp.where(old_trace > 0, limited, share)))


def _next_peak(state: FisherState, eigenvalue: Array) -> Array:
    """Raise the peak to one batch's typical eigenvalue. It at most doubles, in case of outliers."""
    peak = (state.steps >= _EARLY_STEPS) * state.peaks[0]
    return jnp.where(peak > 0, jnp.clip(eigenvalue, peak, 2 * peak), eigenvalue)


def _trace_without_largest(multiply: Linear, like: Array) -> Array:
    """Estimate a matrix's trace less its largest eigenvalue, from two products with it.

    The trace is Hutchinson's estimate. One step of power iteration finds that eigenvalue's part.
    """
    probe = jax.random.rademacher(jax.random.key(0), like.shape, like.dtype)
    trace = matmul(probe, image := multiply(probe))
    leading = image / or_one(norm(image))
    largest = matmul(image, image) / or_one(matmul(leading, multiply(leading)))
    return jnp.maximum(trace - largest, 0) + MIN_TYPICAL_OVER_MEAN * trace


def _typical_eigenvalues(layout: Layout, statistics: list[PyTree]) -> list[Array]:
    pairs = zip(layout.blocks, statistics, strict=True)
    return [block.typical_eigenvalue(part) for block, part in pairs]


def _is_due(steps: Array, ratio: int, longest: int) -> Array:
    """Whether a renewal is due: its interval is a power of 2, at most steps / ratio and longest."""
    interval = 2 ** jnp.frexp(jnp.maximum(steps / ratio, 1))[1] // 2
    return steps % jnp.minimum(interval, longest) == 0


def _is_finite(tree: PyTree) -> Array:
    return jnp.isfinite(ravel_pytree(tree)[0]).all()
