"""Running the public interface under JAX's default settings, whatever checks the user has set.

A user may turn on `jax_debug_nans`, or strict rules for broadcasting and dtype promotion. The
library's code broadcasts, mixes dtypes and signals failure by NaN, so those checks would stop it.
Each package therefore passes what it exports through `exported`, which restores the defaults for
the duration of each call.
"""

import inspect
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, wraps
from typing import Any
from weakref import WeakSet

import jax

from dualflat.execution.marks import library_code

_DEFAULTS: list[tuple[Any, Any]] = [
    (jax.numpy_rank_promotion, "allow"),
    (jax.numpy_dtype_promotion, "standard"),
    (jax.debug_nans, False),
    (jax.debug_infs, False),
]
_UNCHANGED = nullcontext()
_unchecked: WeakSet[Callable[..., object]] = WeakSet()


def unchecked(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function to run under JAX's default settings, and to be traced as library code.

    If it returns an optax optimizer, that optimizer's `init` and `update` are wrapped too.
    """
    if function in _unchecked:
        return function

    @wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        changed = [(flag, default) for flag, default in _DEFAULTS if flag.value != default]
        with library_code(), _set_to(changed) if changed else _UNCHANGED:
            result = function(*args, **options)
        is_optimizer = getattr(type(result), "_fields", ()) == ("init", "update")
        return type(result)(*map(unchecked, result)) if is_optimizer else result

    _unchecked.add(call)
    return call


@contextmanager
def _set_to(values: list[tuple[Any, Any]]) -> Iterator[None]:
    """Return a context in which each of JAX's flags has the value that it is paired with."""
    with ExitStack() as stack:
        for flag, value in values:
            stack.enter_context(flag(value))
        yield


def exported(value: Any, names: Collection[str]) -> Any:
    """Return a value as a package should export it: a function is wrapped by `unchecked`.

    The public methods of every loaded class with one of the `names` are wrapped in place too, since
    a function may return an instance of any of them.
    """
    wanted = frozenset(names)
    for module in [sys.modules[path] for path in list(sys.modules) if path.startswith("dualflat.")]:
        for name in wanted.intersection(vars(module)):
            for base in getattr(vars(module)[name], "__mro__", ()):
                _uncheck_members(base)
    if not inspect.isfunction(value):
        return value
    # pickle needs the function in its defining module to be the very object that is exported.
    home = sys.modules[value.__module__]
    setattr(home, value.__name__, wrapped := unchecked(getattr(home, value.__name__)))
    return wrapped


@cache
def _uncheck_members(owner: type) -> None:
    """Wrap the public methods and properties of one of the library's classes, in place."""
    if not owner.__module__.startswith("dualflat"):
        return
    for name, member in list(vars(owner).items()):
        if name.startswith("_") and name not in ("__init__", "__call__"):
            continue
        if isinstance(member, property) and member.fget:
            setattr(owner, name, member.getter(unchecked(member.fget)))
        elif isinstance(member, classmethod | staticmethod):
            setattr(owner, name, type(member)(unchecked(member.__func__)))
        elif inspect.isfunction(member):
            setattr(owner, name, unchecked(member))
