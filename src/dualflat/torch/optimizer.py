"""The whitened gradient as a PyTorch optimizer. Its mathematics is in `preconditioning`.

Parameters of one shape are processed together as a *stack*, and the entries of `optimizer.state`
are views of the stacks. `pace` is the state of the rule that chooses the step size, and a stack's
`course` is its own part of that state.
"""

import gc
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import array_api_compat.torch as xp
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.optim.optimizer import ParamsT

from dualflat.preconditioning import advice, step_rule, whitening
from dualflat.preconditioning.momentum import DEFAULT_DECAY
from dualflat.torch import ranks
from dualflat.torch.sparse import TouchedRows, touched_part
from dualflat.torch.state import ParameterStack, StackedState, overwrite


class WhitenedGradient(torch.optim.Optimizer):
    """`dualflat.whitened_gradient`, for PyTorch. It needs neither hooks nor a learning rate.

    Args:
        params: The parameters, or their groups, as for any PyTorch optimizer.
        total_steps: The length of the run, over which steps decay to nothing. If a scheduler is
            attached, the decay is left to it. It is saved with the state, and a step beyond it
            gives a warning.
        lr: Multiplies the step that the optimizer chose. A value of 0.01 or less is taken for
            AdamW's rate, and gives a warning.
        weight_decay: As AdamW's: it is multiplied by the rate at which Adam would step as far.
        momentum: The share of the momentum that each step keeps, as AdamW's first beta.
        process_group: The ranks that have the same gradients, and so can share out the
            factorisations. For FSDP2, it is that of the parameters' mesh by default.

    Raises:
        ValueError: If an option is out of range, or groups differ in `total_steps`.

    Examples:
        >>> import torch
        >>> from dualflat.torch import WhitenedGradient
        >>> bias = torch.zeros(2, requires_grad=True)
        >>> optimizer = WhitenedGradient([bias], total_steps=200)
        >>> for _ in range(200):
        ...     optimizer.zero_grad()
        ...     (bias - torch.tensor([1.0, 10.0])).square().sum().backward()
        ...     optimizer.step()
        >>> bias.detach().round(decimals=1)
        tensor([ 1., 10.])
    """

    def __init__(
        self,
        params: ParamsT,
        total_steps: int | None = None,
        lr: float = 1.0,
        weight_decay: float = 0.0,
        *,
        momentum: float = DEFAULT_DECAY,
        process_group: Any = None,
    ) -> None:
        self.process_group = process_group
        self._drop_caches()
        options = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum}
        super().__init__(params, options | {"total_steps": total_steps})

    def _drop_caches(self) -> None:
        """Drop what was derived from `state` and `param_groups`. The next step derives it again."""
        self._stacked: StackedState | None = None
        self._stacked_for: list[Any] = []
        self._has_plateau_scheduler: bool | None = None
        self._has_warned_of_overrun = False

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.defaults["total_steps"] = self.total_steps
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        for name, limit in [("lr", float("inf")), ("weight_decay", float("inf")), ("momentum", 1)]:
            if not 0 <= group[name] < limit:
                raise ValueError(f"`{name}` must be in [0, {limit}), got {group[name]}.")
        group["total_steps"] = _read_total_steps(group["total_steps"])
        if self.param_groups and group["total_steps"] != self.total_steps:
            raise ValueError(
                "`total_steps` is the whole optimizer's, so no group can have its own."
            )
        advice.warn_if_adam_rate(float(group["lr"]), "`lr`")
        self.param_groups.append(group)

    @property
    def total_steps(self) -> int | None:
        """The length of the run. Set it to lengthen or shorten a run that has begun."""
        lengths = {group["total_steps"] for group in self.param_groups}
        if len(lengths) > 1:
            raise ValueError(f"All groups must have the same `total_steps`, but found {lengths}.")
        return lengths.pop() if lengths else self.defaults["total_steps"]

    @total_steps.setter
    def total_steps(self, value: int | None) -> None:
        value = _read_total_steps(value)
        for options in (self.defaults, *self.param_groups):
            options["total_steps"] = value
        self._drop_caches()

    @property
    def skipped(self) -> Tensor:
        """How many steps had a gradient that was not finite."""
        return self._diagnostic("skipped")

    @property
    def bounded(self) -> Tensor:
        """How many steps had an unusually long gradient, which was scaled down."""
        return self._diagnostic("bounded")

    @property
    def relative_step(self) -> Tensor:
        """The length of the last step, over the size of the parameters."""
        return self._diagnostic("relative_step")

    def _diagnostic(self, name: str) -> Tensor:
        entries = (self.state.get(p) for p in self._parameters())
        return next((entry[name].clone() for entry in entries if entry), torch.tensor(0))

    def _parameters(self) -> list[Tensor]:
        return [p for group in self.param_groups for p in group["params"]]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step, and return the loss of the `closure` if there is one."""
        loss = None if closure is None else torch.enable_grad()(closure)()
        self._advance()
        return loss

    # Dynamo would compile the step again for each count of calls and each layout of the stacks.
    @torch.compiler.disable
    @torch.no_grad()
    def _advance(self) -> None:
        if not any(p.grad is not None and p.numel() for p in self._parameters()):
            return
        state = self._current_state()
        if state.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("A CUDA graph cannot capture this step, as some steps do more work.")
        self._check_schedule(state)
        kind = state.device.type
        has_autocast = torch.amp.is_autocast_available(kind)
        with torch.autocast(kind, enabled=False) if has_autocast else nullcontext():
            stacks = [*map(touched_part, state.stacks)]
            if whitening.are_bases_due(int(state.calls)):
                # A sparse table's step is the same in any basis.
                self._update_bases(
                    [stack for stack in stacks if not isinstance(stack, TouchedRows)]
                )
            self._descend(state.pace, stacks)
        state.calls += 1
        self._shard()

    def _current_state(self) -> StackedState:
        """Return the stacks behind `state`. A parameter joins with its first gradient."""
        groups = [
            [p for p in dict.fromkeys(group["params"]) if p.grad is not None or self.state.get(p)]
            for group in self.param_groups
        ]
        if self._stacked is None or self._stacked_for != self._signature(groups):
            self._stacked = StackedState(groups, self.state)
            self._expose(self._stacked)
            self._stacked_for = self._signature(groups)
        return self._stacked

    def _signature(self, groups: list[list[Tensor]]) -> list[Any]:
        """Return a key that changes whenever the stacks must be built again.

        `_stacked` keeps the objects alive, so none of their ids can be reused.
        """
        return [
            (index, id(p), p.shape, p.dtype, p.device, *map(id, self.state.get(p, {}).values()))
            for index, group in enumerate(groups)
            for p in group
        ]

    def _expose(self, state: StackedState) -> None:
        """Make the entries of `self.state` views of the stacks."""
        for parameter, entry in state.entries.items():
            self.state[parameter].clear()
            self.state[parameter].update(entry)

    def _shard(self) -> None:
        """Keep only this rank's share of the state of sharded parameters, until the next step."""
        sharded = [p for p in self.state if isinstance(p, DTensor)]
        for parameter in sharded:
            entry = self.state[parameter]
            entry.update({name: ranks.share_of(a, parameter) for name, a in entry.items()})
        if sharded:
            self._stacked = None

    def _check_schedule(self, state: StackedState) -> None:
        """Look for a scheduler once. Warn of a rate meant for Adam, or a run past `total_steps`."""
        total = self.total_steps
        if self._has_plateau_scheduler is None:
            would_decay = total and any("initial_lr" not in group for group in self.param_groups)
            self._has_plateau_scheduler = bool(would_decay) and _has_plateau_scheduler(self)
            for group in self.param_groups:  # `OneCycleLR` replaces `lr` by a share of `max_lr`.
                advice.warn_if_adam_rate(float(group.get("max_lr", 1)), "`max_lr`")
        if total is None or self._has_warned_of_overrun:
            return
        # The device's count, which leaves out skipped steps, is read only once the host's is past.
        if int(state.calls) >= total and state.pace.steps >= total:
            self._has_warned_of_overrun = True
            advice.warn_of_overrun(total)

    def _update_bases(self, stacks: list[ParameterStack]) -> None:
        """Move the factors' bases towards their eigenvectors. The ranks share out the work."""
        for stack in stacks:
            group, mesh = self.process_group, getattr(stack.parameters[0], "device_mesh", None)
            if group is None and mesh is not None:
                group = mesh.get_group(mesh.ndim - 1)
            orthogonalise = partial(ranks.orthogonalise, group=group)
            # Only a switch for the whole process stops float32 products from being rounded to
            # TF32 or bfloat16, but it never touches float64. Other devices may lack that type.
            momentum = stack.whitening.momentum
            dtype = torch.float64 if momentum.is_cuda or momentum.is_cpu else None
            overwrite(
                stack.whitening, whitening.update_bases(xp, stack.whitening, orthogonalise, dtype)
            )

    def _descend(self, pace: step_rule.StepRuleState, stacks: list[ParameterStack]) -> None:
        """Compute the steps, write the new state in place, and move the parameters."""
        total, pace = self.total_steps, pace._replace(courses=[stack.course for stack in stacks])
        decay = step_rule.linear_decay(xp, pace, None if self._has_plateau_scheduler else total)
        # A scheduler writes `initial_lr` into a group, and then replaces the built-in decay.
        rates = [
            group["lr"] * (1 if "initial_lr" in group else decay) for group in self.param_groups
        ]
        whitenings = [stack.whitening for stack in stacks]
        steps, adam_rate, *new = whitening.step(
            xp,
            pace,
            whitenings,
            [stack.gradients() for stack in stacks],
            [rates[stack.group] for stack in stacks],
            [
                _momentum_decay(stack, self.param_groups[stack.group]["momentum"])
                for stack in stacks
            ],
            total,
            [stack.height for stack in stacks],
        )
        overwrite((pace, whitenings), new)
        for stack, step in zip(stacks, steps, strict=True):
            shrinkage = self.param_groups[stack.group]["weight_decay"]
            stack.move(step, shrinkage * adam_rate * rates[stack.group] if shrinkage else None)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore a run, with its `total_steps`. The state is copied, in at least float32."""
        loaded: list[StackedState] = []
        asked = self.total_steps

        def take(_: Any, given: dict[str, Any]) -> dict[str, Any]:
            entries = dict(given["state"])
            keys = [key for group in given["param_groups"] for key in group["params"]]
            if len(keys) != len(parameters := self._parameters()):
                raise ValueError(f"The state is for {len(keys)} parameters, not {len(parameters)}.")
            saved = {
                p: entries.pop(k) for k, p in zip(keys, parameters, strict=True) if k in entries
            }
            groups = [[*filter(saved.get, dict.fromkeys(g["params"]))] for g in self.param_groups]
            loaded.append(StackedState(groups, saved))
            return given | {"state": entries}

        # PyTorch would cast each tensor to its parameter's dtype. So the entries are taken out
        # after the user's pre-hooks have run, and are put in place before the user's post-hooks.
        with (
            self.register_load_state_dict_pre_hook(take),
            self.register_load_state_dict_post_hook(lambda _: self._expose(*loaded), prepend=True),
        ):
            super().load_state_dict(state_dict)
        self._shard()
        if asked not in (None, self.total_steps):
            warnings.warn(
                f"The saved run has `total_steps={self.total_steps}`, which replaces the {asked} "
                "that this optimizer was given. It counts the whole run, and not the steps that "
                "remain. To change it, set `optimizer.total_steps` after loading.",
                stacklevel=2,
            )

    def __getstate__(self) -> dict[str, Any]:
        # `pickle` would write a whole stack for each view of it.
        state = type(self.state)(dict)
        for key, entry in self.state.items():
            state[key] = {k: v.clone() if torch.is_tensor(v) else v for k, v in entry.items()}
        return super().__getstate__() | {"state": state, "process_group": self.process_group}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """PyTorch calls this to unpickle, and also to load a state dict."""
        super().__setstate__(state)
        for group in self.param_groups:
            for name in ("momentum", "total_steps"):  # Older state dicts have neither.
                group.setdefault(name, self.defaults[name])
        self._drop_caches()


def _read_total_steps(value: Any) -> int | None:
    if value is not None and not (value >= 1 and value % 1 == 0):
        raise ValueError(f"`total_steps` must be a positive integer, got {value}.")
    return None if value is None else int(value)  # `weights_only=True` refuses NumPy's integers.


def _has_plateau_scheduler(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a `ReduceLROnPlateau` refers to the optimizer.

    Every other scheduler writes `initial_lr` into the groups. This one leaves no trace there, so
    it is looked for among the live objects, once in a run.
    """
    schedulers = (a for a in gc.get_objects() if issubclass(type(a), ReduceLROnPlateau))
    # A wrapper, such as Accelerate's, shares the groups of the optimizer that it wraps.
    attached = (getattr(scheduler, "optimizer", None) for scheduler in schedulers)
    return any(a is not None and a.param_groups is optimizer.param_groups for a in attached)


def _momentum_decay(stack: ParameterStack, momentum: Any) -> Any:
    """Return the share of its momentum that each leaf keeps: all if it has no gradient."""
    if all(p.grad is not None for p in stack.parameters):
        return momentum
    full = partial(stack.course.room.new_full, (1, 1))
    return torch.stack([full(1 if p.grad is None else momentum) for p in stack.parameters])
