"""Optimizer steps for embedding tables, which touch only the rows that a sparse gradient has.

A `ParameterStack` holds parameters of one shape and their optimizer state, with the axes
(parameter, row, column). `touched_part` copies out the state of the rows that have a gradient, the
ordinary step runs on that copy, and `TouchedRows.move` writes it back.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dualflat.preconditioning import tables, whitening
from dualflat.torch.state import ParameterStack


@dataclass
class TouchedRows(ParameterStack):
    """A copy of some rows of a stack of tables. It shares all other state with `source`."""

    source: ParameterStack
    rows: Tensor
    """The sorted indices of the rows."""

    def gradients(self) -> Tensor:
        """Return these rows' gradients as a dense stack, with zeros where a parameter has none."""
        stack = torch.zeros_like(self.course.travel)
        for matrix, parameter in zip(stack, self.parameters, strict=True):
            if parameter.grad is not None:
                gradient = parameter.grad.to(stack).coalesce()
                matrix[torch.searchsorted(self.rows, gradient.indices()[0])] = gradient.values()
        return stack

    def move(self, steps: Tensor, shrinkage: Tensor | None) -> None:
        """Subtract the rows' steps, and write their state back into `source`.

        `shrinkage` is the share that weight decay takes from every row, touched or not.
        """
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
    """Return the state that has an entry for each row of a table.

    That is the initial minus the present value, the momentum, and the gradients' second moment.
    """
    return stack.course.travel, stack.whitening.momentum, stack.whitening.left.moments
