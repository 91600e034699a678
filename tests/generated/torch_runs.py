"""Runs of `WhitenedGradient` through a script, with PyTorch's ways to pause and resume them."""

import copy
import io
import pickle

import torch
from torch.distributed.checkpoint import state_dict as checkpoint
from torch.optim import lr_scheduler

from dualflat.torch import WhitenedGradient

DTYPES = {"float32": torch.float32, "float64": torch.float64, "bfloat16": torch.bfloat16}
SCHEDULERS = {
    "none": lambda optimizer: None,
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 30),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 1.0, 30),
    "plateau": lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, patience=4),
}


class Run:
    """Parameters, with their optimizer and perhaps a scheduler.

    Args:
        groups: The options of each group, whose "params" are indices of leaves.
    """

    def __init__(self, leaves, groups, total_steps, scheduler):
        self.recipe = groups, total_steps, scheduler
        self.net = torch.nn.ParameterList([leaf.detach().clone() for leaf in leaves])
        groups = [group | {"params": [self.net[i] for i in group["params"]]} for group in groups]
        self.optimizer = WhitenedGradient(groups, total_steps)
        self.scheduler = SCHEDULERS[scheduler](self.optimizer)

    def step(self, gradients, is_sparse=False):
        for parameter, a in zip(self.net, gradients, strict=True):
            parameter.grad = None if a is None else torch.as_tensor(a).to(parameter)
            if is_sparse and a is not None and parameter.ndim == 2 and not parameter.is_complex():
                parameter.grad = parameter.grad.to_sparse(1)
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.scheduler:
            self.scheduler.step(*[1.0] * isinstance(self.scheduler, lr_scheduler.ReduceLROnPlateau))

    def leaves(self):
        return [
            p.detach().to(torch.promote_types(p.dtype, torch.float64)).numpy().copy()
            for p in self.net
        ]

    def fresh(self):
        """A new run from the present parameters, in which only the scheduler is restored."""
        run = Run(self.net, *self.recipe)
        if self.scheduler:
            run.scheduler.load_state_dict(self.scheduler.state_dict())
        return run


def through_file(run):
    torch.save(run.optimizer.state_dict(), file := io.BytesIO())
    fresh = run.fresh()
    fresh.optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return fresh


def through_checkpoint(run):
    if not run.optimizer.state:  # PyTorch would take a step of zeros, in any optimizer.
        return run
    saved, fresh = checkpoint.get_optimizer_state_dict(run.net, run.optimizer), run.fresh()
    options = checkpoint.StateDictOptions(strict=False)  # An idle leaf may have no state yet.
    checkpoint.set_optimizer_state_dict(fresh.net, fresh.optimizer, saved, options=options)
    return fresh


def with_tensors_replaced(run):
    for entry in run.optimizer.state.values():
        entry |= {name: tensor.clone() for name, tensor in entry.items()}
    return run


RESUMPTIONS = {
    "file": through_file,
    "checkpoint": through_checkpoint,
    "replaced tensors": with_tensors_replaced,
    "deepcopy": copy.deepcopy,
    "pickle": lambda run: pickle.loads(pickle.dumps(run)),
}


def _tensor(array, name):
    tensor, dtype = torch.tensor(array), DTYPES[name]
    return tensor.to(torch.promote_types(dtype, torch.cfloat) if tensor.is_complex() else dtype)


def play(script, dtypes, recipe, resume=None, is_idle_none=False, is_sparse=False):
    """The leaves at the start and after each step."""
    leaves = [*map(_tensor, script.start, dtypes)]
    run = Run(leaves, *recipe)
    path = [run.leaves()]
    for step, gradients in enumerate(script.gradients):
        run = resume(run) if step in script.pauses else run
        is_absent = script.idle[step] & is_idle_none
        pairs = zip(is_absent, gradients, strict=True)
        run.step([None if flag else a for flag, a in pairs], is_sparse)
        path.append(run.leaves())
    return path
