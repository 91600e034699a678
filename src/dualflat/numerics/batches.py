"""Ways to keep work in Python under `vmap` and `jit`, where compiling it would cost more.

`lazy_vmap` lets a batch of small problems start on the NumPy interpreter, as a single one does.
`run_on_host_if` and `each_on_host` run a rarely needed solver from Python, for just the members of
a batch that need it. All three hook into `vmap` through `jax.custom_batching.custom_vmap`.
"""

from collections.abc import Callable, Sequence
from contextvars import copy_context
from functools import partial
from itertools import compress, count
from typing import Any, TypeVar

import equinox as eqx
import jax
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import PyTree

from dualflat.execution.policy import lazy_jit
from dualflat.execution.switch import in_callback, must_compile
from dualflat.numerics.control import is_concrete, is_tracing, when
from dualflat.numerics.sharding import mesh_of

T = TypeVar("T")

_PYTHON_RUNS = 200
"""A solver is compiled after this many runs from Python, which take as long as compiling it."""


def lazy_vmap(function: Callable[..., T]) -> Callable[..., T]:
    """Wrap a function as `lazy_jit` does, but let it start on NumPy under a plain `vmap` too.

    `vmap` would hand it tracers, which NumPy cannot read. Its batching rule gets the concrete batch
    instead, and applies `vmap` inside `lazy_jit`. The wrapped function has no derivatives.
    """
    jitted = lazy_jit(function)

    def call(*args: PyTree) -> T:
        if is_tracing():
            return jitted(*args)
        leaves, layout = jax.tree.flatten(args)
        traced_positions = [i for i, leaf in enumerate(leaves) if not is_concrete(leaf)]
        static: list[Any] = [None]

        def run(function: Callable[..., T], traced: Sequence[Any]) -> PyTree:
            given = dict(zip(traced_positions, traced, strict=True))
            result = function(
                *jax.tree.unflatten(layout, [given.get(i, a) for i, a in enumerate(leaves)])
            )
            arrays, static[0] = eqx.partition(result, eqx.is_array)
            return arrays

        single = jax.custom_batching.custom_vmap(lambda *traced: run(jitted, traced))

        @single.def_vmap
        def _(_size: int, is_batched: list[bool], *traced: Any) -> tuple[PyTree, PyTree]:
            batched = tuple(compress(traced_positions, is_batched))
            result = run(partial(_mapped, jitted, batched), traced)
            return result, jax.tree.map(lambda _: True, result)

        return eqx.combine(single(*(leaves[i] for i in traced_positions)), static[0])

    return call


@lazy_jit
def _mapped(function: Callable[..., T], positions: tuple[int, ...], *args: PyTree) -> T:
    """Apply `vmap` over the first axis of the leaves of `args` at these positions."""
    leaves, layout = jax.tree.flatten(args)
    axes = tuple(0 if i in positions else None for i in range(len(leaves)))
    return eqx.filter_vmap(
        lambda *member: function(*jax.tree.unflatten(layout, member)), in_axes=axes
    )(*leaves)


def run_on_host_if(
    is_needed: ArrayLike, function: Callable[..., T], args: tuple[object, ...], otherwise: T
) -> T:
    """Return `function(*args) if is_needed else otherwise`, for a solve that few calls need.

    Under `jit` or `vmap` the function is not compiled with its caller, which would take several
    times as long. It runs from Python, for each member of the batch that needs it. Outside `jit`,
    it is compiled once it has run often enough to pay for that.
    """
    if is_concrete(args) or not _can_go_to_host(args):
        return when(is_needed, lambda: function(*args), otherwise)
    calls = count()

    def run(*args: Any) -> T:
        stays_in_python = in_callback.get() or next(calls) < _PYTHON_RUNS
        return (function if stays_in_python else lazy_jit(function))(*args)

    return when(is_needed, lambda: each_on_host(run, args, otherwise, is_needed), otherwise)


def _can_go_to_host(tree: PyTree) -> bool:
    """Return whether the arrays lie on one CPU, NumPy can hold them, and XLA is not forced."""
    arrays = filter(eqx.is_array, jax.tree.leaves(tree))
    is_allowed = jax.default_backend() == "cpu" and not must_compile.get() and mesh_of(tree) is None
    return is_allowed and all(isinstance(a.dtype, np.dtype) for a in arrays)


def each_on_host(function: Callable[..., T], args: PyTree, like: T, is_needed: Any = True) -> T:
    """Return `function(*args)`, called from Python with NumPy arrays, even under `jit` or `vmap`.

    Under `vmap` it is called once for each member, and under `jit` through `jax.pure_callback`. It
    has no derivatives.

    Args:
        function: A function of NumPy arrays.
        args: Its arguments.
        like: Arrays with the shapes and dtypes of its result.
        is_needed: Where this is false, the function is not called and the result is zeros.
    """
    arrays, rest = eqx.partition(args, eqx.is_array)
    (leaves, layout), (blanks, result_layout) = jax.tree.flatten(arrays), jax.tree.flatten(like)
    shapes = [(blank.shape, blank.dtype) for blank in blanks]

    def loop(flags: np.ndarray, *leaves: np.ndarray) -> list[np.ndarray]:
        """Loop over the batch. Its axes lead each array, with length 1 where that is shared."""
        depth, leaves = flags.ndim, jax.device_get(leaves)
        batch = np.broadcast_shapes(*(a.shape[:depth] for a in (flags, *leaves)))
        leaves = tuple(np.broadcast_to(a, batch + a.shape[depth:]) for a in leaves)
        results = [np.zeros(batch + shape, dtype) for shape, dtype in shapes]
        for index in map(tuple, np.argwhere(np.broadcast_to(flags, batch))):
            with np.errstate(all="ignore"):
                outputs = function(
                    *eqx.combine(jax.tree.unflatten(layout, [a[index] for a in leaves]), rest)
                )
            for result, output in zip(results, jax.tree.leaves(outputs), strict=True):
                result[index] = output
        return results

    def callback(*arrays: np.ndarray) -> list[np.ndarray]:
        context = copy_context()
        context.run(in_callback.set, True)
        return context.run(loop, *arrays)

    def run(batch: tuple[int, ...], *arrays: Any) -> list[Any]:
        """Run the loop now or in a callback. Each enclosing `vmap` adds an axis to `batch`."""
        if is_concrete(arrays) and not is_tracing():
            return jax.device_put(loop(*arrays))
        wanted = [jax.ShapeDtypeStruct(batch + shape, dtype) for shape, dtype in shapes]
        call = jax.custom_batching.custom_vmap(lambda *a: jax.pure_callback(callback, wanted, *a))

        @call.def_vmap
        def _(size: int, is_batched: list[bool], *arrays: Any) -> tuple[list[Any], list[bool]]:
            aligned = [a if flag else a[None] for a, flag in zip(arrays, is_batched, strict=True)]
            return run((size, *batch), *aligned), [True] * len(shapes)

        return call(*arrays)

    return jax.tree.unflatten(result_layout, run((), jax.device_put(is_needed), *leaves))
