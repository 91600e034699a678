"""`lazy_jit`: a replacement for `jax.jit` that interprets a function until compiling it pays.

Compiling a small jaxpr takes as long as several hundred runs of it on NumPy, and most problems are
solved in fewer. So, as in a tiered just-in-time compiler, the first calls are interpreted. Once the
time that they have lost equals the estimated time to compile, XLA takes over. Traced arguments,
accelerators and sharded arrays go to XLA at once.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, wraps
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from dualflat.execution.costs import Account
from dualflat.execution.equations import NeedsCompiling
from dualflat.execution.interpreter import Meter, Program
from dualflat.execution.marks import Mark, marked
from dualflat.execution.subnormals import flushed, raising_underflow
from dualflat.execution.switch import in_callback, must_compile
from dualflat.execution.values import from_numpy, has_numpy_form, to_numpy

T = TypeVar("T")

CACHE_SIZE = 512
"""The number of traces that are kept with their compiled code, over all functions.

More would hold more memory, and fewer would retrace programs that alternate between many models.
"""

_KERNEL_CALLS = 8
"""The number of further calls that the cost model expects of a function that a solver calls again
and again. A larger number would compile even a short solve."""
_SETTINGS = (
    jax.enable_x64, jax.default_prng_impl, jax.threefry_partitionable, jax.default_matmul_precision
)  # fmt: skip
"""These settings of JAX change what a function traces to, so they are part of the cache key."""
_ARRAYS = (jax.Array, np.ndarray, np.generic)


def lazy_jit(function: Callable[..., T], *, is_kernel: bool = False) -> Callable[..., T]:
    """Wrap a function so that it is traced once per signature, and run on NumPy or by XLA.

    Arrays and Python floats are traced. Any other leaf of the arguments or of the result, such as
    an integer, a string or a function, is static.

    Args:
        function: A pure function of pytrees.
        is_kernel: Whether it is a method that a solver calls again and again. It is then compiled
            sooner, and returns NumPy arrays unless an argument after `self` is a JAX array.
    """

    @wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        leaves, layout = _flatten((args, options), (*_ARRAYS, float))
        settings = must_compile.get(), *[setting.value for setting in _SETTINGS]
        signature = *map(jax.typeof, leaves), settings
        on_host = is_kernel and not any(isinstance(a, jax.Array) for a in jax.tree.leaves(args[1:]))
        return _routine(function, layout, signature)(leaves, on_host)

    return call


def _flatten(tree: Any, traced: tuple[type, ...]) -> tuple[list[Any], Hashable]:
    """Split a pytree into its leaves of the `traced` types, and a hashable record of the rest."""
    leaves, structure = jax.tree.flatten(tree)
    # The type is recorded because True == 1, and the two must not share a trace.
    static = [(i, type(a), a) for i, a in enumerate(leaves) if not isinstance(a, traced)]
    return [a for a in leaves if isinstance(a, traced)] if static else leaves, (structure, *static)


def _unflatten(leaves: Sequence[Any], layout: Any) -> Any:
    """Rebuild the pytree that `_flatten` took apart."""
    leaves = list(leaves)
    for position, _, value in layout[1:]:
        leaves.insert(position, value)
    return layout[0].unflatten(leaves)


class _Routine:
    """A function at one signature. It is interpreted at first, and compiled for good later on."""

    def __init__(
        self, function: Callable[..., Any], layout: Hashable, _signature: Hashable
    ) -> None:
        output_layout: list[Hashable] = [None]  # Closing over `self` would make a cycle.

        @marked(Mark.LIBRARY)
        @wraps(function)
        def flat(*leaves: Any) -> list[Any]:
            args, options = _unflatten(leaves, layout)
            results, output_layout[0] = _flatten(function(*args, **options), _ARRAYS)
            return results

        self.jitted, self.output_layout = jax.jit(flat), output_layout
        self.plan: _Interpreted | None = None
        self.is_compiled = False

    def __call__(self, leaves: list[Any], on_host: bool) -> Any:
        skips_numpy = self.is_compiled and not in_callback.get()
        results = None if skips_numpy else self._interpret(leaves, on_host)
        if results is None:
            results = self.jitted(*leaves)
            if on_host and not any(isinstance(a, jax.core.Tracer) for a in results):
                results = [*map(np.asarray, results)]
        return _unflatten(results, self.output_layout[0])

    def _interpret(self, leaves: list[Any], on_host: bool) -> list[Any] | None:
        """Run on NumPy and return the flat results, or return `None` if XLA should run instead."""
        if must_compile.get() or not is_plain(leaves):
            return None
        try:
            plan = self.plan = self.plan or _Interpreted(self.jitted.trace(*leaves).lojax.jaxpr)
            rent = plan.program.rent * (_KERNEL_CALLS if on_host else 1)
            if in_callback.get() or not plan.account.should_buy(rent):
                return plan.run(leaves, on_host)
        except NeedsCompiling:
            pass
        self.plan, self.is_compiled = None, True
        return None


_routine = lru_cache(CACHE_SIZE)(_Routine)


def is_plain(leaves: list[object]) -> bool:
    """Return whether NumPy could stand in for JAX on these values.

    They must be concrete, on the CPU, and not committed to a device, with no mesh set.
    """
    return (
        jax.default_backend() == "cpu"
        and not jax.config.jax_disable_jit  # type: ignore[attr-defined]
        and jax.sharding.get_abstract_mesh().empty
        and not any(isinstance(a, jax.core.Tracer) or getattr(a, "committed", 0) for a in leaves)
    )


class _Interpreted:
    """A jaxpr prepared for NumPy, with the account of the time that running it there has lost."""

    def __init__(self, closed: ClosedJaxpr) -> None:
        self.inputs, self.outputs = closed.in_avals, closed.out_avals
        if not all(map(has_numpy_form, [*self.inputs, *self.outputs])):
            raise NeedsCompiling
        self.account = Account(closed.jaxpr.eqns)
        self.program = Program(closed, Meter(self.account.price))

    def run(self, leaves: list[Any], on_host: bool) -> list[Any]:
        """Return the results: as NumPy arrays if `on_host`, and otherwise as JAX arrays."""
        inputs = [*map(flushed, map(to_numpy, leaves, self.inputs))]
        with raising_underflow():
            results = self.program(*inputs)
        self.account.paid = self.program.meter.seconds
        return list(map(np.array, results) if on_host else map(from_numpy, results, self.outputs))
