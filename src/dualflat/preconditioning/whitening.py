"""Whitening by the Kronecker product that is nearest in KL to the gradients' second moment.

For m × n gradients G, that m-projection solves A = E[G B⁻¹ Gᵀ] / n and B = E[Gᵀ A⁻¹ G] / m. The
direction for a momentum M is A^(−½) M B^(−½). This is KL-Shampoo (arXiv:2509.03378).

The factors and the momentum are held in the factors' own eigenbases, which follow them by a step
of QR iteration now and then. In between, the eigenvalues are simply the diagonals.
"""

from collections.abc import Callable, Sequence
from operator import mul
from typing import Any, NamedTuple

from array_api_compat import device

from dualflat.preconditioning import step_rule, tables
from dualflat.preconditioning.stacks import Array, blend, length, quotient
from dualflat.preconditioning.step_rule import MOMENTUM, Pace, with_momentum
from dualflat.preconditioning.tables import TableRows

MEMORY = 0.95
DAMPING = 1e-4
"""The least, as a share of a factor's mean eigenvalue."""
INTERVAL = 20
"""The steps between renewals of the bases. At 40, autoencoders end 4% higher."""
_MAX_WIDTH = 256
_MAX_PIECES = 16
_ASPECT = 1.5


class Factor(NamedTuple):
    """A block-diagonal matrix for each of a stack, with the axes (stack, block, row, column)."""

    moments: Array
    """The gradients' second moments, in the `basis`. Their scale means nothing."""
    basis: Array | None
    """`None` if the blocks are single numbers."""


class Whitening(NamedTuple):
    momentum: Array
    left: Factor
    right: Factor


def block_width(side: int, other: int) -> int:
    """A block is not much wider than the matrix's other side, which bounds memory and time."""
    widest = min(_ASPECT * other, _MAX_WIDTH)
    widths = (side // pieces for pieces in range(1, _MAX_PIECES + 1) if side % pieces == 0)
    return next((width for width in widths if width <= widest), 1)


def init(xp: Any, stack: Array) -> Whitening:
    count, rows, columns = stack.shape

    def factor(side: int, other: int) -> Factor:
        width = block_width(side, other)
        zeros = xp.zeros(
            (count, side // width, width, width), dtype=stack.dtype, device=device(stack)
        )
        identity = xp.eye(width, dtype=stack.dtype, device=device(stack))
        return Factor(zeros, zeros + identity if width > 1 else None)

    return Whitening(xp.zeros_like(stack), factor(rows, columns), factor(columns, rows))


def whiten(
    xp: Any,
    state: Whitening,
    gradient: Array,
    is_taken: Array,
    damping: Array,
    memory: Any = MOMENTUM,
    table: TableRows | None = None,
) -> tuple[Array, Whitening, Array]:
    """Return the direction, the new statistics, and the length of the momentum that was whitened.

    A gradient that is not taken must be zero.
    """
    left, right, share = state.left, state.right, (1 - MEMORY) * is_taken
    moving = None if table is None else table.moving

    def row_scales(values: Array) -> Array:
        extra = 0 if table is None else tables.ROW_DAMPING * table.is_sparse
        return (xp.abs(values) + (damping + extra)) ** -0.5

    def column_scales(values: Array) -> Array:
        scales = (xp.abs(values) + damping).mT ** -0.5
        return scales if table is None else xp.where(table.is_sparse > 0, 1.0, scales)

    gradient = _rotated(xp, _transposed(left.basis), gradient, _transposed(right.basis))
    # A factor is divided by only once it has seen this gradient, so no quotient can be huge.
    seen = ((row_scales(_diagonal(xp, left)) ** 2).mT @ gradient**2).mT
    columns = column_scales(blend(_diagonal(xp, right), _unit(xp, seen), share))
    left = _observe(xp, left, gradient * columns, share, moving)
    rows = row_scales(_diagonal(xp, left))
    right = _observe(xp, right, (gradient * rows).mT, share)

    is_fed = is_taken if moving is None else is_taken * moving
    momentum, ahead = with_momentum(state.momentum, gradient, is_fed, memory)
    if moving is not None:
        ahead *= moving
    before = length(xp, ahead)
    ahead *= rows
    ahead *= column_scales(_diagonal(xp, right))
    return _rotated(xp, left.basis, ahead, right.basis), Whitening(momentum, left, right), before


def step(
    xp: Any,
    pace: Pace,
    states: Sequence[Whitening],
    gradients: Sequence[Array],
    shares: Sequence[Any],
    memories: Sequence[Any],
    total_steps: Any,
    heights: Sequence[int] | None = None,
) -> tuple[list[Array], Array, Pace, list[Whitening]]:
    """Return what `step_rule.sized` does for the whitened gradients, and the new statistics.

    Args:
        shares: For each stack, the multiplier of its steps.
        memories: For each stack, the coefficient of its momentum.
        heights: For each stack, the number of rows of its matrices. It is needed if the arrays
            of a sparse table are cut down to the rows that have a gradient.
    """
    gradients, is_taken, pace = step_rule.tame(xp, pace, gradients)
    pace = step_rule.adapt(xp, pace, gradients, is_taken, total_steps)
    # Near an optimum a gradient's weak directions are all noise, and must not be raised.
    damping = DAMPING + 1 / (1 + (pace.reach / step_rule.GENTLE) ** 2)
    heights = heights or [gradient.shape[1] for gradient in gradients]
    found, moving, strides = [], [], []
    for state, gradient, memory, height in zip(states, gradients, memories, heights, strict=True):
        table = tables.of(xp, gradient, height) if may_be_table(state) else None
        found.append(whiten(xp, state, gradient, is_taken, damping, memory, table))
        moving.append(None if table is None else table.moving)
        strides.append(1 if table is None else tables.STRIDE**table.is_sparse)
    directions, states, momenta = zip(*found, strict=True)
    signals, pace = step_rule.signals(xp, pace, [length(xp, a) for a in gradients], momenta)
    signals = [*map(mul, signals, strides)]
    steps = step_rule.sized(
        xp, pace, gradients, directions, signals, shares, is_taken, moving=moving
    )
    return *steps, list(states)


def may_be_table(state: Whitening) -> bool:
    """Whether the matrices are so tall that each of their rows has statistics of its own."""
    return state.left.basis is None


def is_due(calls: Any) -> Any:
    """Whether to `realign` before this call: at first after 1, 2 and 4 of them."""
    return (calls > 0) & ((calls % INTERVAL == 0) | ((calls <= 4) & (calls != 3)))


def realign(
    xp: Any,
    state: Whitening,
    orthogonalise: Callable[[Array], Array] | None = None,
    dtype: Any = None,
) -> Whitening:
    """The same statistics, in bases that are one step of QR iteration nearer their eigenvectors.

    A basis is the product of all its turns, so their rounding errors add up over a run. Call this
    with products at full precision, or else with a wider `dtype` for the factors' arithmetic.
    """
    orthogonalise = orthogonalise or (lambda matrices: xp.linalg.qr(matrices)[0])
    (left, first), (right, second) = (_realigned(xp, a, orthogonalise, dtype) for a in state[1:])
    momentum = _rotated(xp, _transposed(first), state.momentum, _transposed(second))
    return Whitening(momentum, left, right)


def _realigned(
    xp: Any, factor: Factor, orthogonalise: Callable[[Array], Array], dtype: Any
) -> tuple[Factor, Array | None]:
    moments, basis = factor
    if basis is None:
        return factor, None
    if dtype is not None:
        moments, basis = xp.astype(moments, dtype), xp.astype(basis, dtype)
    identity = xp.eye(moments.shape[-1], dtype=moments.dtype, device=device(moments))
    order = xp.argsort(-xp.sum(moments * identity, axis=-2, keepdims=True), axis=-1, stable=True)
    columns = xp.take_along_axis(
        moments + DAMPING * identity, xp.broadcast_to(order, moments.shape), axis=-1
    )
    turn = orthogonalise(columns)
    found = turn.mT @ moments @ turn, basis @ turn, turn
    moments, basis, turn = (xp.astype(a, factor.moments.dtype, copy=False) for a in found)
    return Factor(moments, basis), turn


def _observe(
    xp: Any, factor: Factor, rows: Array, share: Array, moving: Array | None = None
) -> Factor:
    """Return the factor with a gradient's rows in its average, or only those that are `moving`.

    Each gradient counts alike, whatever its size, as in Tyler's estimator of scatter.
    """
    blocks = xp.reshape(rows, (*factor.moments.shape[:3], -1))
    if factor.basis is None:
        moments = xp.sum(blocks**2, axis=-1, keepdims=True)
    else:
        moments = blocks @ blocks.mT
    diagonal = _diagonal(xp, factor._replace(moments=moments))
    mean = xp.mean(diagonal, axis=1, keepdims=True)[..., None]
    if moving is not None:
        mean = quotient(xp, mean, xp.mean(moving, axis=1, keepdims=True)[..., None])
        share = share * moving[..., None]
    moments = blend(factor.moments, quotient(xp, moments, mean), share * (mean > 0))
    return factor._replace(moments=moments)


def _diagonal(xp: Any, factor: Factor) -> Array:
    return xp.reshape(xp.linalg.diagonal(factor.moments), (len(factor.moments), -1, 1))


def _unit(xp: Any, values: Array) -> Array:
    return quotient(xp, values, xp.mean(values, axis=1, keepdims=True))


def _transposed(basis: Array | None) -> Array | None:
    return None if basis is None else basis.mT


def _rotated(xp: Any, left: Array | None, stack: Array, right: Array | None) -> Array:
    """left · stack · rightᵀ."""
    shape = stack.shape
    if left is not None:
        stack = xp.reshape(left @ xp.reshape(stack, (*left.shape[:3], -1)), shape)
    if right is None:
        return stack
    # The rows stay contiguous, since transposing a stack costs more than copying it twice.
    blocks = xp.moveaxis(xp.reshape(stack, (*shape[:2], *right.shape[1:3])), 2, 1)
    return xp.reshape(xp.moveaxis(blocks @ right.mT, 1, 2), shape)
