"""The entries of `optimizer.state`, laid out so that a step works on whole stacks of matrices.

A *stack* holds matrices of one shape on its first axis, and an *entry* is one parameter's dict.
`optimizer.state` is the only record of a run. Its tensors are views of stacks, which a step updates
in place. Whenever someone replaces, adds or removes an entry or a parameter, the stacks are built
again from the entries. Under FSDP2 the entries are shards, and the stacks exist only in a step.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import array_api_compat.torch as xp
import torch
from torch import Tensor

from dualflat.preconditioning import step_rule, whitening
from dualflat.preconditioning.stacks import Stacks, as_matrix, as_real, from_real, real_shape
from dualflat.preconditioning.step_rule import LeafState
from dualflat.preconditioning.whitening import Whitening
from dualflat.torch import ranks

Entry = dict[str, Any]

_CPU_ENTRIES = 2**21
"""The most numbers in a stack on a CPU. Larger temporaries get fresh memory, which is slow."""


@dataclass
class ParameterStack:
    """Parameters of one group, one shape of matrix and one precision, with their state."""

    group: int
    parameters: list[Tensor]
    layout: Stacks
    height: int
    """The number of rows of each matrix."""
    course: LeafState
    """Its part of the state of the rule that chooses the step size."""
    whitening: Whitening

    def gradients(self) -> Tensor:
        """Return the stacked gradients, with zeros for a parameter that has none."""
        return _stacked(self.layout, [p.grad for p in self.parameters], self.course.travel)

    def move(self, steps: Tensor, shrinkage: Tensor | None) -> None:
        """Subtract its step, and `shrinkage` times itself, from each parameter with a gradient."""
        moves = self.layout.unstack(xp, [steps], self.parameters)
        for parameter, move in zip(self.parameters, moves, strict=True):
            if parameter.grad is not None:
                move = from_real(xp, move, parameter)
                if shrinkage is not None:
                    move = move + shrinkage * ranks.whole(parameter).to(move.device)
                parameter.sub_(ranks.placed_like(parameter, move.to(parameter.device)))


class StackedState:
    """Stacks that hold copies of some entries, and a fresh state for parameters without one.

    Args:
        groups: For each parameter group, the parameters that need a state.
        saved: Their entries so far, in any format that `_upgraded` reads, and on any device.

    Attributes:
        calls: The number of steps, skipped ones included. It is on the CPU, as AdamW's `step` is.
        pace: The state of the rule that chooses the step size.
        entries: The new entries. Their scalars are the same tensors for all parameters.
    """

    def __init__(self, groups: Sequence[Sequence[Tensor]], saved: Mapping[Tensor, Entry]) -> None:
        parameters = [p for group in groups for p in group]
        old = {p: _upgraded(saved[p]) for p in parameters if saved.get(p)}
        self.device = next((p.device for p in parameters if not p.is_cpu), torch.device("cpu"))
        self.stacks = [
            _first_stack(index, members, old, self.device)
            for index, group in enumerate(groups)
            for members in _partition(group, self.device)
        ]
        dtype = reduce(torch.promote_types, map(_precision, parameters), torch.float32)
        pace = step_rule.init(xp, [torch.zeros(1, 1, 1, dtype=dtype, device=self.device)])
        self.pace = pace._replace(courses=[stack.course for stack in self.stacks])
        self.calls = torch.zeros((), dtype=torch.int64, device="cpu")

        shared = dict(_named(pace._replace(courses=[]))) | {"step": self.calls}
        if old:
            _restore(shared, *next(iter(old.items())))
        # An empty parameter is in no stack, but distributed checkpoints want an entry for it.
        self.entries = {p: old.get(p, {}) | shared for p in parameters}
        for stack in self.stacks:
            tensors = [*_named(stack.course, "course."), *_named(stack.whitening, "whitening.")]
            for place, parameter in enumerate(stack.parameters):
                views = {name: tensor[place] for name, tensor in tensors}
                if parameter in old:
                    _restore(views, parameter, old[parameter])
                self.entries[parameter] |= views


def overwrite(old: Any, new: Any) -> None:
    """Copy a nest of tuples and lists of tensors into another, so that its views stay valid."""
    if isinstance(old, tuple | list):
        for pair in zip(old, new, strict=True):
            overwrite(*pair)
    elif old is not new:
        old.copy_(new)


def _partition(parameters: Sequence[Tensor], device: torch.device) -> Iterator[list[Tensor]]:
    """Yield each stack's parameters. They depend on no history, so a resumed run rounds alike."""
    alike: dict[Any, list[Tensor]] = {}
    for p in filter(Tensor.numel, parameters):
        alike.setdefault((*sorted(as_matrix(real_shape(xp, p))), _precision(p)), []).append(p)
    for members in alike.values():
        most = max(_CPU_ENTRIES // members[0].numel(), 1) if device.type == "cpu" else len(members)
        yield from (members[start : start + most] for start in range(0, len(members), most))


def _precision(parameter: Tensor) -> torch.dtype:
    return torch.promote_types(parameter.dtype.to_real(), torch.float32)


def _first_stack(
    group: int, parameters: list[Tensor], old: Mapping[Tensor, Entry], device: torch.device
) -> ParameterStack:
    """Return a stack with a fresh state. Those parameters that are in `old` are restored later."""
    layout = Stacks(tuple(real_shape(xp, p) for p in parameters))
    like = torch.empty((), dtype=_precision(parameters[0]), device=device)
    # Only a new parameter's values are read, since reading a shard makes all ranks communicate.
    start = _stacked(layout, [None if p in old else p.detach() for p in parameters], like)
    states = step_rule.init_leaves(xp, start), whitening.init(xp, start)
    return ParameterStack(group, parameters, layout, start.shape[1], *states)


def _stacked(layout: Stacks, tensors: Sequence[Tensor | None], like: Tensor) -> Tensor:
    """Stack unsharded, real copies of the tensors, with zeros for each `None`."""
    leaves = [
        like.new_zeros(shape)
        if tensor is None
        else as_real(xp, ranks.whole(tensor).to(like.device))
        for tensor, shape in zip(tensors, layout.shapes, strict=True)
    ]
    return layout.stack(xp, leaves, like.dtype)[0]


def _named(node: Any, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors in a nest of named tuples, with their dotted paths."""
    for name, child in node._asdict().items():
        if isinstance(child, Tensor):
            yield prefix + name, child
        elif isinstance(child, tuple):
            yield from _named(child, f"{prefix}{name}.")


def _restore(tensors: Mapping[str, Tensor], parameter: Tensor, entry: Entry) -> None:
    """Copy a parameter's saved entry into the tensors of the same names."""
    for name, tensor in tensors.items():
        if name not in entry or (value := torch.as_tensor(entry[name])).shape != tensor.shape:
            raise ValueError(
                f"The state was saved for a parameter of another shape than "
                f"{tuple(parameter.shape)}: its `{name}` must have the shape {tuple(tensor.shape)}."
            )
        tensor.copy_(ranks.whole(value.detach()))


def _upgraded(entry: Entry) -> Entry:
    """Return the entry in the present format.

    An older format has `calls` for `step`, an extra `stack`, and no `past_length`.
    """
    if "usual_length" not in entry:
        raise ValueError(f"The state is that of another optimizer: it holds {sorted(entry)}.")
    lacking = {"course.past_length": torch.zeros(1, 1)}
    return lacking | {("step" if k == "calls" else k): v for k, v in entry.items() if k != "stack"}
