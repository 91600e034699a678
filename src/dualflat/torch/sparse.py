"""Sparse gradients of tables, whose step reads and writes only the rows that they touch."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dualflat.preconditioning import tables, whitening
from dualflat.torch.state import ParameterStack


@dataclass
class TouchedRows(ParameterStack):
    """A copy of some rows of a stack of tables. The state that is not by row is shared with it."""

    source: ParameterStack
    rows: Tensor
    """The sorted indices of the rows."""

    def gradients(self) -> Tensor:
        stack = torch.zeros_like(self.course.travel)
        for matrix, parameter in zip(stack, self.parameters, strict=True):
            if parameter.grad is not None:
                gradient = parameter.grad.to(stack).coalesce()
                matrix[torch.searchsorted(self.rows, gradient.indices()[0])] = gradient.values()
        return stack

    def move(self, steps: Tensor, shrinkage: Tensor | None) -> None:
        """Move the parameters, and write the rows' state back into the source."""
        for parameter, step in zip(self.parameters, steps, strict=True):
            if parameter.grad is not None:
                if shrinkage is not None:
                    parameter.sub_(shrinkage.to(parameter.device) * parameter)
                parameter.index_add_(0, self.rows.to(parameter.device), -step.to(parameter))
        for whole, part in zip(_by_row(self.source), _by_row(self), strict=True):
            whole[:, self.rows] = part


def touched_part(stack: ParameterStack) -> ParameterStack:
    """Return the rows with a gradient if the stack holds sparse tables, or else the stack."""
    gradients = [p.grad for p in stack.parameters if p.grad is not None]
    shape, device = stack.course.travel.shape[1:], stack.course.travel.device
    are_by_row = (a.is_sparse and a.sparse_dim() == 1 and a.shape == shape for a in gradients)
    if not (gradients and all(are_by_row) and whitening.may_be_table(stack.whitening)):
        return stack
    rows = torch.cat([a.coalesce().indices()[0].to(device) for a in gradients]).unique()
    if not (len(rows) and tables.is_sparse(len(rows), stack.height)):
        return stack
    travel, momentum, moments = (tensor[:, rows] for tensor in _by_row(stack))
    left = stack.whitening.left._replace(moments=moments)
    part = replace(
        stack,
        course=stack.course._replace(travel=travel),
        whitening=stack.whitening._replace(momentum=momentum, left=left),
    )
    return TouchedRows(**vars(part), source=stack, rows=rows)


def _by_row(stack: ParameterStack) -> tuple[Tensor, Tensor, Tensor]:
    """Return the parts of a table's state that have an entry for each row."""
    return stack.course.travel, stack.whitening.momentum, stack.whitening.left.moments
