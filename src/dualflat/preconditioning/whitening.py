"""Whitening by the Kronecker product that is nearest in KL to the gradients' second moment.

For m × n gradients G, that m-projection solves A = E[G B⁻¹ Gᵀ] / n and B = E[Gᵀ A⁻¹ G] / m. The
direction for a momentum M is A^(−½) M B^(−½). This is KL-Shampoo (arXiv:2509.03378).

The factors and the momentum are held in the factors' own eigenbases, which follow them by a step
of QR iteration now and then. In between, the eigenvalues are simply the diagonals.

A *stack* holds all parameter matrices (leaves) of one shape, with the axes (leaf, row, column). A
*sparse table* is a tall one, such as an embedding, most of whose rows have no gradient in a step.
`xp` is the array namespace of JAX or of PyTorch.
"""

from collections.abc import Callable, Sequence
from operator import mul
from typing import Any, NamedTuple

from array_api_compat import device

from dualflat.preconditioning import step_rule, tables
from dualflat.preconditioning.momentum import DEFAULT_DECAY, nesterov, restarted
from dualflat.preconditioning.stacks import Array, blend, norm, quotient
from dualflat.preconditioning.step_rule import StepRuleState
from dualflat.preconditioning.tables import TableRows

FACTOR_DECAY = 0.95
"""The share of a factor that one step keeps. More is less noisy, and lags further behind."""
DAMPING = 1e-4
"""The least damping, as a share of a factor's mean eigenvalue."""
BASIS_INTERVAL = 20
"""The steps between updates of the eigenbases. At 40, an autoencoder's final loss is 4% higher."""
_MAX_WIDTH = 256
"""The widest block of a factor. A step's time is in proportion to the width."""
_MAX_BLOCKS = 16
"""A side that would need more blocks than this gets a diagonal factor."""
_MAX_ASPECT = 1.5
"""A block is at most this many times as wide as the matrix's other side, which bounds memory."""


class Factor(NamedTuple):
    """A block-diagonal Kronecker factor for each leaf, with the axes (leaf, block, row, column)."""

    moments: Array
    """The gradients' second moments, in the `basis`. Their scale means nothing."""
    basis: Array | None
    """Approximate eigenvectors, as columns, or `None` if the factor is diagonal."""


class Whitening(NamedTuple):
    """The state of one stack: its momentum in the factors' bases, and the factors A and B."""

    momentum: Array
    left: Factor
    right: Factor


def block_width(side: int, other: int) -> int:
    """Return the width of the equal blocks of the factor for one side, or 1 for a diagonal."""
    widest = min(_MAX_ASPECT * other, _MAX_WIDTH)
    widths = (side // count for count in range(1, _MAX_BLOCKS + 1) if side % count == 0)
    return next((width for width in widths if width <= widest), 1)


def init(xp: Any, stack: Array) -> Whitening:
    """Return the state of a stack before its first gradient."""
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
    momentum_decay: Any = DEFAULT_DECAY,
    table: TableRows | None = None,
) -> tuple[Array, Whitening, Array]:
    """Return A^(−½) M B^(−½), the new state, and the norm of the momentum M before whitening.

    `is_taken` is 1, or 0 for a skipped step, whose gradient must be zero and whose state stays as
    it is. `damping` is added to the factors' eigenvalues, whose mean is about 1. `table` says which
    matrices are sparse tables, and which rows have a gradient. Their columns are not whitened.
    """
    left, right, weight = state.left, state.right, (1 - FACTOR_DECAY) * is_taken
    active = None if table is None else table.active

    def row_scales(values: Array) -> Array:
        extra = 0 if table is None else tables.ROW_DAMPING * table.is_sparse
        return (xp.abs(values) + (damping + extra)) ** -0.5

    def column_scales(values: Array) -> Array:
        scales = (xp.abs(values) + damping).mT ** -0.5
        return scales if table is None else xp.where(table.is_sparse > 0, 1.0, scales)

    gradient = _rotated(xp, _transposed(left.basis), gradient, _transposed(right.basis))
    # A factor is divided by only once it has seen this gradient, so no quotient can be huge.
    column_squares = ((row_scales(_diagonal(xp, left)) ** 2).mT @ gradient**2).mT
    columns = column_scales(blend(_diagonal(xp, right), _over_mean(xp, column_squares), weight))
    left = _averaged_in(xp, left, gradient * columns, weight, active)
    rows = row_scales(_diagonal(xp, left))
    right = _averaged_in(xp, right, (gradient * rows).mT, weight)

    enters_momentum = is_taken if active is None else is_taken * active
    momentum = restarted(xp, state.momentum, gradient, enters_momentum)
    momentum, look_ahead = nesterov(momentum, gradient, enters_momentum, momentum_decay)
    if active is not None:
        look_ahead *= active
    momentum_norm = norm(xp, look_ahead)
    look_ahead *= rows
    look_ahead *= column_scales(_diagonal(xp, right))
    direction = _rotated(xp, left.basis, look_ahead, right.basis)
    return direction, Whitening(momentum, left, right), momentum_norm


def step(
    xp: Any,
    rule: StepRuleState,
    states: Sequence[Whitening],
    gradients: Sequence[Array],
    multipliers: Sequence[Any],
    decays: Sequence[Any],
    total_steps: Any,
    heights: Sequence[int] | None = None,
) -> tuple[list[Array], Array, StepRuleState, list[Whitening]]:
    """Take one step of the whitened gradient for all stacks.

    Args:
        rule: The state of `step_rule`, which chooses the length of each leaf's step.
        multipliers: For each stack, the user's learning rate times its decay over the run.
        decays: For each stack, the coefficient of its momentum.
        heights: For each stack, the number of rows of its matrices. It is needed if the arrays
            of a sparse table are cut down to the rows that have a gradient.

    Returns:
        The steps to subtract, the learning rate at which Adam would step as far, the step rule's
        new state, and each stack's new `Whitening`.
    """
    gradients, is_taken, rule = step_rule.normalize_gradients(xp, rule, gradients)
    rule = step_rule.adapt_rate(xp, rule, gradients, is_taken, total_steps)
    # Near an optimum a gradient's weak directions are all noise, and must not be amplified. So the
    # damping rises towards 1 if `rule.reach`, the estimated distance to the optimum, is small.
    damping = DAMPING + 1 / (1 + (rule.reach / step_rule.BASE_RATE) ** 2)
    heights = heights or [gradient.shape[1] for gradient in gradients]
    whitened, active_rows, factors = [], [], []
    for state, gradient, decay, height in zip(states, gradients, decays, heights, strict=True):
        table = tables.rows_of(xp, gradient, height) if may_be_table(state) else None
        whitened.append(whiten(xp, state, gradient, is_taken, damping, decay, table))
        active_rows.append(None if table is None else table.active)
        factors.append(1 if table is None else tables.STEP_FACTOR**table.is_sparse)
    directions, states, momentum_norms = zip(*whitened, strict=True)
    gradient_norms = [norm(xp, gradient) for gradient in gradients]
    signals, rule = step_rule.signal_to_noise(xp, rule, gradient_norms, momentum_norms)
    signals = [*map(mul, signals, factors)]
    steps = step_rule.scale_directions(
        xp, rule, gradients, directions, signals, multipliers, is_taken, active_rows=active_rows
    )
    return *steps, list(states)


def may_be_table(state: Whitening) -> bool:
    """Whether the matrices are so tall that each of their rows has statistics of its own."""
    return state.left.basis is None


def are_bases_due(calls: Any) -> Any:
    """Whether to update the bases now: after 1, 2 and 4 steps, and every `BASIS_INTERVAL`."""
    return (calls > 0) & ((calls % BASIS_INTERVAL == 0) | ((calls <= 4) & (calls != 3)))


def update_bases(
    xp: Any,
    state: Whitening,
    orthogonalise: Callable[[Array], Array] | None = None,
    dtype: Any = None,
) -> Whitening:
    """Return the same state in bases that are one step of QR iteration nearer the eigenvectors.

    A basis is the product of all its rotations, so their rounding errors add up over a run. Call
    this with products at full precision, or with a wider `dtype` for the factors' arithmetic.
    """
    orthogonalise = orthogonalise or (lambda matrices: xp.linalg.qr(matrices)[0])
    (left, first), (right, second) = (
        _with_new_basis(xp, a, orthogonalise, dtype) for a in state[1:]
    )
    momentum = _rotated(xp, _transposed(first), state.momentum, _transposed(second))
    return Whitening(momentum, left, right)


def _with_new_basis(
    xp: Any, factor: Factor, orthogonalise: Callable[[Array], Array], dtype: Any
) -> tuple[Factor, Array | None]:
    """Return one factor in its new basis, and the rotation from the old basis to the new."""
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
    rotation = orthogonalise(columns)
    rotated = rotation.mT @ moments @ rotation, basis @ rotation, rotation
    moments, basis, rotation = (xp.astype(a, factor.moments.dtype, copy=False) for a in rotated)
    return Factor(moments, basis), rotation


def _averaged_in(
    xp: Any, factor: Factor, rows: Array, weight: Array, active: Array | None = None
) -> Factor:
    """Return the factor with a gradient's rows in its average, or only those that are `active`.

    Each gradient counts alike, whatever its size, as in Tyler's estimator of scatter.
    """
    blocks = xp.reshape(rows, (*factor.moments.shape[:3], -1))
    if factor.basis is None:
        moments = xp.sum(blocks**2, axis=-1, keepdims=True)
    else:
        moments = blocks @ blocks.mT
    diagonal = _diagonal(xp, factor._replace(moments=moments))
    mean = xp.mean(diagonal, axis=1, keepdims=True)[..., None]
    if active is not None:
        mean = quotient(xp, mean, xp.mean(active, axis=1, keepdims=True)[..., None])
        weight = weight * active[..., None]
    moments = blend(factor.moments, quotient(xp, moments, mean), weight * (mean > 0))
    return factor._replace(moments=moments)


def _diagonal(xp: Any, factor: Factor) -> Array:
    """Return the factor's approximate eigenvalues, with the axes (leaf, row, 1)."""
    return xp.reshape(xp.linalg.diagonal(factor.moments), (len(factor.moments), -1, 1))


def _over_mean(xp: Any, values: Array) -> Array:
    """Divide each leaf's values by their mean."""
    return quotient(xp, values, xp.mean(values, axis=1, keepdims=True))


def _transposed(basis: Array | None) -> Array | None:
    return None if basis is None else basis.mT


def _rotated(xp: Any, left: Array | None, stack: Array, right: Array | None) -> Array:
    """Return left · stack · rightᵀ for block-diagonal matrices, where `None` is the identity."""
    shape = stack.shape
    if left is not None:
        stack = xp.reshape(left @ xp.reshape(stack, (*left.shape[:3], -1)), shape)
    if right is None:
        return stack
    # The rows stay contiguous, since transposing a stack costs more than copying it twice.
    blocks = xp.moveaxis(xp.reshape(stack, (*shape[:2], *right.shape[1:3])), 2, 1)
    return xp.reshape(xp.moveaxis(blocks @ right.mT, 1, 2), shape)
