"""One of two processes that train with DDP, FSDP2 and ZeRO, and resume, beside unbroken runs."""

import copy
import os
import sys
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

from dualflat.torch import WhitenedGradient
from dualflat.torch.ranks import whole

rank = int(sys.argv[2])
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=2)
torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
x = torch.randn(64, 6)
start = nn.Sequential(*(a for n in (7, 7, 7) for a in (nn.LazyLinear(n), nn.Tanh())))
start(x)


def reloaded(net, optimizer, make):
    fresh = make(net.parameters())
    fresh.load_state_dict(optimizer.state_dict())
    return fresh


def from_checkpoint(net, optimizer, make):
    folder = Path(sys.argv[1]).with_name(type(optimizer).__name__)
    dcp.save(get_optimizer_state_dict(net, optimizer), checkpoint_id=folder)
    net.zero_grad()
    state = get_optimizer_state_dict(net, fresh := make(net.parameters()))
    dcp.load(state, checkpoint_id=folder)
    set_optimizer_state_dict(net, fresh, state)
    return fresh


def from_rank_0(net, optimizer, make):
    options = StateDictOptions(full_state_dict=True, cpu_offload=True, broadcast_from_rank0=True)
    state = get_optimizer_state_dict(net, optimizer, options=options)
    net.zero_grad()
    set_optimizer_state_dict(net, fresh := make(net.parameters()), state, options=options)
    return fresh


def consolidated(net, optimizer, make):
    states = []
    for to in range(2):
        optimizer.consolidate_state_dict(to)
        states += [copy.deepcopy(optimizer.state_dict())] if to == rank else []
    (fresh := make(net.parameters())).load_state_dict(*states)
    return fresh


def train(net, rows, make, *resumptions):
    optimizer = make(net.parameters())
    for step in range(30):
        optimizer.zero_grad()
        (net(rows)[:, :6] - rows.sin()).square().mean().backward()
        optimizer.step()
        if step % 8 == 7 and step // 8 < len(resumptions):
            optimizer = resumptions[step // 8](net, optimizer, make)
    if isinstance(next(net.parameters()), DTensor):
        tensors = [a for entry in optimizer.state.values() for a in entry.values() if a.numel() > 1]
        held = sum(a.to_local().untyped_storage().nbytes() for a in tensors)
        assert held < 0.6 * sum(a.numel() * a.itemsize for a in tensors)  # At most 4 rows of 7.
    return torch.cat([whole(p.detach()).flatten() for p in net.parameters()])


def replicated():
    return nn.parallel.DistributedDataParallel(copy.deepcopy(start))


ours, own = partial(WhitenedGradient, total_steps=30, weight_decay=0.1), x[rank::2]
for make in (torch.optim.AdamW, ours):
    alone = train(copy.deepcopy(start), x, make)
    sharing = partial(make, process_group=dist.group.WORLD) if make is ours else make
    assert_close(train(replicated(), own, sharing, reloaded), alone)
    sharded = fully_shard(copy.deepcopy(start), mesh=init_device_mesh("cpu", (2,)))
    assert_close(train(sharded, own, make, reloaded, from_checkpoint, from_rank_0), alone)
    split = partial(ZeroRedundancyOptimizer, optimizer_class=make)
    assert_close(train(replicated(), own, split, consolidated), train(replicated(), own, split))
dist.destroy_process_group()
