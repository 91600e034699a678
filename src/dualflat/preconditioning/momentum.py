"""Nesterov's momentum, with an adaptive restart that is soft enough for noisy gradients.

O'Donoghue and Candès (2015) drop the whole momentum when the gradient turns against it. Noise would
do that in every other step, so here the share that is dropped grows with the disagreement. With no
restart, the momentum lags behind an objective that moves, and the two players of a GAN chase each
other in circles.

The arrays are stacks of matrices, with the axes (leaf, row, column). `xp` is their namespace.
"""

from typing import Any

from dualflat.preconditioning.stacks import Array, blend, inner, quotient

DEFAULT_DECAY = 0.9
"""The share of the momentum that one step keeps, as Adam's β₁."""
NOISE_RATIO = 0.3
"""The momentum's norm as a share of the gradient's, if successive gradients are independent noise.
It is rounded from 0.27, which Nesterov's look-ahead has at the default decay."""


def restarted(xp: Any, momentum: Array, gradient: Array, active: Array | float = 1.0) -> Array:
    """Shrink each momentum m of a stack by as much as its new gradient g opposes it.

    The share that is dropped is −⟨m, g⟩ / (`NOISE_RATIO` ‖g‖²), clipped to [0, 1]. Gradients that
    bounce across a valley cancel in m, so they drop little of the speed along the valley.

    Args:
        active: 1 for each row that takes part in this step, and 0 for one that keeps its momentum.
    """
    opposed = -quotient(xp, inner(xp, momentum, gradient), inner(xp, gradient, gradient))
    return momentum * (1 - active * xp.clip(opposed / NOISE_RATIO, 0.0, 1.0))


def nesterov(
    momentum: Array, gradient: Array, active: Array, decay: Any = DEFAULT_DECAY
) -> tuple[Array, Array]:
    """Return the new moving average of the gradients, and Nesterov's look-ahead from it.

    Args:
        active: 1 where the gradient enters the average, and 0 where the average stays as it is.
    """
    momentum = blend(momentum, gradient, (1 - decay) * active)
    return momentum, blend(momentum, gradient, 1 - decay)
