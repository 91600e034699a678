"""A workaround for a deadlock in the batched LAPACK kernels of jaxlib 0.10, on a CPU.

A kernel runs on a thread of XLA's pool. If its batch is more work than `_INLINE_FLOPS`, it hands
the batch to that same pool and sleeps until the pool is done. XLA runs independent kernels at once,
so as many of them as there are cores leave no thread to do the work. jaxlib 0.12 does not hang.

Here a large batch is lowered to a loop over chunks that the kernel computes on its own thread. That
has to happen at lowering, because a batch can also come from the caller's `vmap`, from JAX's
derivative rules or from the user's model. So it applies to every program in the process. Each
matrix gets the same LAPACK call as before, and a batch that fits in one chunk is lowered as before.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import mlir

_INLINE_FLOPS = 200_000
"""A kernel does this much work on its own thread: `kMinWorkPerTask` in `lapack_kernels.cc`."""

_FLOPS = {
    **dict.fromkeys(["cholesky", "lu", "triangular_solve"], 1),
    **dict.fromkeys(["geqrf", "geqp3", "householder_product", "ormqr"], 4),
    **dict.fromkeys(["eigh", "eig", "svd", "schur", "hessenberg"], 10),
    **dict.fromkeys(["tridiagonal", "tridiagonal_solve"], 10),
}
"""jaxlib estimates at most this many times m n min(m, n) flops for one real m × n matrix."""


def avoid_deadlock() -> None:
    """Wrap the CPU lowering rules of JAX's LAPACK primitives, if this JAX can hang in them."""
    if jax.__version_info__ >= (0, 12):
        return
    # JAX has no public way to read a rule. This table is the same in all the releases concerned.
    for primitive, entry in list(mlir._platform_specific_lowerings["cpu"].items()):
        if primitive.name in _FLOPS:
            mlir.register_lowering(primitive, partial(_lower, primitive, entry.rule), "cpu")


def _lower(
    primitive: Any, original: Callable[..., Any], ctx: Any, *args: Any, **params: Any
) -> Any:
    """Lower a LAPACK primitive by its `original` rule, or as a loop if its batch is too large."""
    operands = ctx.avals_in
    if any(jax.export.is_symbolic_dim(size) for a in operands for size in a.shape):
        return original(ctx, *args, **params)
    batch = max((a.shape for a in operands), key=len)[:-2]
    chunk = _chunk_size(primitive.name, [a for a in operands if a.ndim == len(batch) + 2])
    if prod(batch) <= chunk:
        return original(ctx, *args, **params)
    # A loop cannot run along an explicitly sharded axis, so the compiler places this work.
    replicated = [a.update(sharding=a.sharding.update(spec=jax.P())) for a in operands]
    looped = partial(_in_chunks, partial(primitive.bind, **params), batch, chunk)
    lower = mlir.lower_fun(looped, primitive.multiple_results)
    return lower(ctx.replace(avals_in=replicated), *args)


def _chunk_size(name: str, matrices: Sequence[Any]) -> int:
    """Return how many matrices a kernel is sure to compute without the thread pool."""
    cube = max(prod(a.shape[-2:]) * min(a.shape[-2:]) for a in matrices)
    flops = _FLOPS[name] * cube * (3 if jnp.iscomplexobj(matrices[0]) else 1)
    return max(_INLINE_FLOPS // max(flops, 1), 1)


def _in_chunks(
    function: Callable[..., Any], batch: tuple[int, ...], chunk: int, *args: Array
) -> Any:
    """Map a function over the leading axes `batch` of its arguments, `chunk` matrices at a time."""
    flat = [a.reshape(prod(batch), *a.shape[len(batch) :]) for a in args]
    results = jax.lax.map(lambda member: function(*member), flat, batch_size=chunk)
    return jax.tree.map(lambda a: a.reshape(batch + a.shape[1:]), results)
