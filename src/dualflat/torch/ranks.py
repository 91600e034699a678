"""Parameters that several processes hold, whole (DDP) or in shards (FSDP2)."""

import array_api_compat.torch as xp
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from dualflat.preconditioning import cholesky_qr


def whole(tensor: Tensor) -> Tensor:
    """Return a tensor dense, and gathered from all ranks if it is sharded."""
    tensor = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
    return tensor.to_dense() if tensor.is_sparse else tensor


def placed_like(parameter: Tensor, tensor: Tensor) -> Tensor:
    """Return a tensor that every rank has whole, as the shards that the parameter has."""
    if not isinstance(parameter, DTensor):
        return tensor
    return _replicated(tensor, parameter).redistribute(placements=parameter.placements)


def share_of(tensor: Tensor, parameter: DTensor) -> Tensor:
    """Return a copy of a tensor, cut along its longest axis among the parameter's ranks."""
    if tensor.numel() <= 1:
        return tensor
    cut = Shard(tensor.shape.index(max(tensor.shape)))
    placements = [a if a.is_replicate() else cut for a in parameter.placements]
    return _replicated(tensor, parameter).redistribute(placements=placements).clone()


def _replicated(tensor: Tensor, parameter: DTensor) -> DTensor:
    mesh = parameter.device_mesh
    return DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)


def orthogonalise(matrices: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """Return the Q of each matrix's QR factorisation. Each rank factorises its share."""
    if group is None:
        return _orthogonalise(matrices)
    flat, ranks = matrices.flatten(0, -3), group.size()
    share = -(-len(flat) // ranks)
    padded = flat.new_zeros(share, *flat.shape[1:])
    factors = _orthogonalise(flat[group.rank() * share :][:share])
    padded[: len(factors)] = factors
    gathered = flat.new_empty(ranks * share, *flat.shape[1:])
    dist.all_gather(list(gathered.split(share)), padded, group)
    return gathered[: len(flat)].reshape(matrices.shape)


def _orthogonalise(matrices: Tensor) -> Tensor:
    if matrices.is_cuda and cholesky_qr.is_quicker(matrices.shape):
        return cholesky_qr.orthogonalise(xp, matrices, _divide)
    return torch.linalg.qr(matrices).Q


def _divide(matrices: Tensor, gram: Tensor) -> Tensor:
    """Return A R⁻¹ for each matrix A, where R is the Cholesky factor with RᵀR = `gram`."""
    lower = torch.linalg.cholesky_ex(gram).L  # `cholesky` would wait for the device, to check.
    return torch.linalg.solve_triangular(lower.mT, matrices, upper=True, left=False)
