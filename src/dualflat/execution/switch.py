"""The switches that choose between the NumPy interpreter and XLA, whatever the costs are."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_VARIABLE = "DUALFLAT_ALWAYS_COMPILE"
_VALUES = {"": False, "0": False, "false": False, "1": True, "true": True}


def _from_environment() -> bool:
    """Read the default of `must_compile` from the environment."""
    text = os.environ.get(_VARIABLE, "")
    if text.lower() not in _VALUES:
        raise ValueError(f"The environment variable {_VARIABLE} must be 0 or 1, got {text!r}.")
    return _VALUES[text.lower()]


must_compile = ContextVar("must_compile", default=_from_environment())  # noqa: B039 (A bool.)
"""True while `always_compile` has turned the NumPy interpreter off."""
in_callback = ContextVar("in_callback", default=False)
"""True while compiled code is calling back to Python.

The callback holds one of XLA's threads, and more compiled code could wait for that thread for ever.
So whatever can run on NumPy does.
"""


@contextmanager
def always_compile(enabled: bool = True) -> Iterator[None]:
    """Return a context in which XLA compiles every traced function, and none runs on NumPy.

    By default the library runs a small traced function on NumPy until compiling it would pay. The
    two routes agree to rounding. Turn the NumPy route off to get XLA's last digits, to profile
    compiled code, or to rule that route out as the cause of a fault. First calls are then slower.

    The context holds for the current thread. For a whole program, set the environment variable
    `DUALFLAT_ALWAYS_COMPILE=1` before it starts.

    Args:
        enabled: `False` turns the NumPy route back on, inside an outer context or in spite of the
            environment variable.

    Examples:
        >>> with dfl.always_compile():
        ...     divergence = dfl.kl(dfl.Normal(0.0, 1.0), dfl.Normal(1.0, 1.0))
        >>> round(float(divergence), 6)
        0.5
    """
    token = must_compile.set(enabled)
    try:
        yield
    finally:
        must_compile.reset(token)
