"""Per-example gradients in PyTorch: the Jacobian of residuals that were computed in one batch.

A linear layer's gradient is a sum of outer products, one for each row of the batch: the row's input
times the gradient at its output (Goodfellow, 2015). The same holds in the autograd graph of a
derivative, such as a PDE's residual. So one backward pass of the residuals' sum already holds each
residual's gradient, in pieces at the graph's matrix products, and this module collects the pieces.

That is wrong if a parameter is used in another way, or if two residuals depend on the same row. So
each parameter's columns are checked against autograd, and recomputed the slow way if they differ.
"""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

_MANY_PASSES = 200  # A Jacobian that takes more backward passes is slow enough for a warning.
_BIAS_OPERANDS = [("AddmmBackward0", 0), ("AddBackward0", 0), ("AddBackward0", 1)]


class _Use(NamedTuple):
    """A node of the autograd graph that takes a parameter, or its transpose, as an operand."""

    node: Any
    operand: int
    """The parameter's position among the node's operands."""
    parameter: int
    """The parameter's position in the list of parameters."""
    is_transposed: bool

    def factors(self, cotangent: Tensor) -> tuple[Tensor, Tensor] | None:
        """Return (L, R) such that LᵀR is this node's contribution to the parameter's gradient.

        `cotangent` is the gradient at the node's output. L and R have a row for each row of the
        batch. The result is `None` unless the node is a matrix product or adds a bias.
        """
        kind = self.node.name(), self.operand
        if kind == ("MmBackward0", 1):  # inputs @ weight
            pair = self.node._saved_self, cotangent
        elif kind == ("AddmmBackward0", 2):  # bias + inputs @ weight
            pair = self.node._saved_mat1, cotangent
        elif kind == ("MmBackward0", 0):  # weight @ inputs
            pair = cotangent.T, self.node._saved_mat2.T
        elif kind == ("MvBackward0", 1):  # inputs @ vector
            pair = self.node._saved_self, cotangent[:, None]
        elif cotangent.ndim and kind in _BIAS_OPERANDS:
            rows = self.by_rows(cotangent)
            pair = rows, torch.ones_like(rows[:, :1])
        else:
            return None
        return pair[::-1] if self.is_transposed else pair

    def by_rows(self, cotangent: Tensor) -> Tensor:
        """Reshape the gradient at the node's output to a matrix with the rows of `factors`."""
        if (self.node.name(), self.operand) == ("MmBackward0", 0):
            return cotangent.T
        return cotangent.reshape(-1, cotangent.shape[-1] if cotangent.ndim > 1 else 1)


@torch.no_grad()
def fill_jacobian(out: Tensor, residuals: Tensor, parameters: Sequence[Tensor]) -> None:
    """Write the gradient of each entry of the vector `residuals` into its row of `out`.

    `out` must hold zeros, in the shape (residuals, entries of all parameters).
    """
    sizes = [p.numel() for p in parameters]
    columns, uses = out.split(sizes, dim=1), list(_uses(residuals, parameters))
    nodes, ones = [GradientEdge(use.node, 0) for use in uses], torch.ones_like(residuals)
    # The second pass weights residual i by i + 1, which shows the residual that each row feeds.
    passes = (_gradients(residuals, nodes, weights) for weights in (ones, ones.cumsum(0)))
    for use, cotangent, numbered in zip(uses, *passes, strict=True):
        factors = None if cotangent is None else use.factors(cotangent)
        # Other sizes mean that the parameter was broadcast, and is no weight or bias.
        if factors and factors[0].shape[1] * factors[1].shape[1] == sizes[use.parameter]:
            targets = _residual_of_rows(use.by_rows(cotangent), use.by_rows(numbered), len(out))
            _add_outer_products(columns[use.parameter], targets, *(a.to(out) for a in factors))

    # A third pass checks a random combination of the Jacobian's rows.
    probe = _random_like(residuals, seed=0)
    combined = (probe.to(out) @ out).split(sizes)
    wrong = [
        i
        for i, expected in enumerate(_gradients(residuals, parameters, probe))
        if expected is not None and not _agree(combined[i], expected.flatten(), residuals.dtype)
    ]
    if wrong:
        _fill_slowly([columns[i] for i in wrong], residuals, [parameters[i] for i in wrong])


def _gradients(outputs: Tensor, inputs: Sequence[Any], weights: Tensor) -> Sequence[Any]:
    """Return the gradient of weights · outputs for each input, or `None` for an unused one."""
    if not inputs:
        return []
    gradients = torch.autograd.grad(outputs, inputs, weights, retain_graph=True, allow_unused=True)
    return [None if gradient is None else gradient.to_dense() for gradient in gradients]


def _uses(residuals: Tensor, parameters: Sequence[Tensor]) -> Iterator[_Use]:
    """Walk the autograd graph of the residuals, and yield each direct use of a parameter."""
    positions = {id(p): i for i, p in enumerate(parameters)}
    visited, pending = set(), [residuals.grad_fn]
    while pending:
        if (node := pending.pop()) is None or node in visited:
            continue
        visited.add(node)
        for operand, (source, _) in enumerate(node.next_functions):
            is_transposed = False
            while source is not None and source.name() == "TBackward0":
                source, is_transposed = source.next_functions[0][0], not is_transposed
            if (parameter := positions.get(id(getattr(source, "variable", None)))) is not None:
                yield _Use(node, operand, parameter, is_transposed)
            pending.append(source)


def _residual_of_rows(cotangent: Tensor, numbered: Tensor, count: int) -> Tensor:
    """Return for each row of a node the index of the residual that depends on it, or −1 for none.

    If that is residual i alone, the row of `numbered` is i + 1 times that of `cotangent`.
    """
    scales = cotangent.abs().amax(1, keepdim=True)  # Dividing by them keeps squares in range.
    scaled = cotangent / scales
    ratios = (numbered / scales * scaled).sum(1) / scaled.square().sum(1)
    return ratios.nan_to_num(0).round().clamp(0, count).long() - 1


def _add_outer_products(columns: Tensor, targets: Tensor, left: Tensor, right: Tensor) -> None:
    """Add the outer product of `left[k]` and `right[k]`, flattened, to `columns[targets[k]]`."""
    targets = targets.to(columns.device)
    if torch.equal(targets, torch.arange(len(columns), device=targets.device)):  # The usual case.
        columns.unflatten(1, (left.shape[1], -1)).addcmul_(left[:, :, None], right[:, None, :])
        return
    # A sequence model has many rows for each residual, so chunks keep their products in memory.
    for rows in torch.nonzero(targets >= 0)[:, 0].split(len(columns)):
        products = left[rows, :, None] * right[rows, None, :]
        columns.index_add_(0, targets[rows], products.flatten(1))


def _fill_slowly(columns: list[Tensor], residuals: Tensor, parameters: list[Tensor]) -> None:
    """Overwrite these parameters' columns, with a backward pass for each column or each row."""
    size = sum(p.numel() for p in parameters)
    if (passes := min(size, len(residuals))) > _MANY_PASSES:
        warnings.warn(
            f"GaussNewton takes {passes} backward passes for each Jacobian, as {size} parameters "
            "lie outside linear layers, or residuals share rows of those layers. The steps are "
            "right, but slow. Return the parts of a concatenation as separate tensors.",
            RuntimeWarning,
            stacklevel=2,
        )
    if size < len(residuals):
        with suppress(RuntimeError):  # Some operations can be differentiated only once.
            if _fill_by_columns(columns, residuals, parameters):
                return
    for row, unit in enumerate(_unit_vectors(residuals)):
        for block, gradient in zip(columns, _gradients(residuals, parameters, unit), strict=True):
            block[row] = gradient.flatten()


def _fill_by_columns(columns: list[Tensor], residuals: Tensor, parameters: list[Tensor]) -> bool:
    """Get column j of the Jacobian J as the gradient of (vᵀJ)ⱼ in v, by a double backward pass.

    Return whether the columns reproduce vᵀJ. A custom backward function may have dropped a part.
    """
    v = _random_like(residuals, seed=1).requires_grad_()
    with torch.enable_grad():
        gradients = torch.autograd.grad(residuals, parameters, v, create_graph=True)
        pairs = [(block, g.flatten()) for block, g in zip(columns, gradients, strict=True)]
    for block, product in pairs:
        for column, unit in enumerate(_unit_vectors(product)):
            block[:, column] = torch.autograd.grad(product, v, unit, retain_graph=True)[0]
    return all(_agree(v.to(block) @ block, product, residuals.dtype) for block, product in pairs)


def _agree(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Whether two vectors share half the digits of `dtype` or of `expected`, if that has fewer."""
    tolerance = max(torch.finfo(dtype).eps, torch.finfo(expected.dtype).eps) ** 0.5
    return bool((actual - expected.to(actual)).norm() <= tolerance * actual.norm())


def _random_like(vector: Tensor, seed: int) -> Tensor:
    """Draw a normal vector from a separate generator, which leaves the user's random state."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(len(vector), generator=generator, device="cpu").to(vector)


def _unit_vectors(like: Tensor) -> Iterator[Tensor]:
    positions = torch.arange(len(like), device=like.device)
    return ((positions == i).to(like.dtype) for i in range(len(like)))
