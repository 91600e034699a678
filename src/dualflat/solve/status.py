"""How a solver ended, and why."""

from enum import IntEnum
from typing import Any

from jax import Array
from jax.typing import ArrayLike

from dualflat.numerics.linalg import namespace


class Status(IntEnum):
    """How a solver ended. Under `jit` or `vmap` it is an integer array, which compares the same.

    Examples:
        >>> result = dfl.least_squares(lambda p: jnp.exp(p) + 1, 0.0, throw=False)
        >>> result.status == dfl.Status.NO_OPTIMUM
        True
    """

    CONVERGED = 0
    """The point passed the tests for a local optimum."""
    MAX_STEPS = 1
    """The step limit was reached."""
    STALLED = 2
    """No step lowers the loss, yet the point could not be shown to be an optimum."""
    NO_OPTIMUM = 3
    """The loss keeps falling towards infinity or towards the edge of its domain."""
    BAD_START = 4
    """The loss or its derivatives are not finite at the start."""
    NO_DERIVATIVE = 5
    """The way down leads to points where the loss is finite, but its derivatives are not."""
    INTERRUPTED = 6
    """The solver was stopped from the keyboard."""


class Cause(IntEnum):
    """Why a solver ended, in more detail than its `Status`, which is `cause // 10`.

    Examples:
        >>> result = dfl.least_squares(lambda p: jnp.exp(p) + 1, 0.0, throw=False)
        >>> result.cause.name, result.status.name
        ('RUNAWAY', 'NO_OPTIMUM')
    """

    NONE = 0
    """The solver converged."""
    MAX_STEPS = 10
    """The step limit was reached."""
    KINK = 20
    """The loss rises where its gradient says that it falls, or it jumps."""
    ROUNDING = 21
    """Rounding errors in the loss are larger than what a step can gain."""
    PLATEAU = 22
    """The loss does not respond to some parameters here, though it does elsewhere."""
    OBSTACLE = 23
    """The way down leads to points where the loss is not finite."""
    NOISE = 24
    """Monte Carlo noise is larger than what a step can gain."""
    INTEGRATION = 25
    """The random effects have no mode, or no available quadrature rule integrates them
    accurately."""
    RUNAWAY = 30
    """The loss keeps falling as parameters go to infinity."""
    BOUNDARY = 31
    """The loss keeps falling up to the edge of its domain."""
    COLLAPSE = 32
    """The model reproduces data exactly, and its spread goes to zero."""
    BAD_START = 40
    """The loss or its derivatives are not finite at the start."""
    NO_DERIVATIVE = 50
    """The way down leads to points where the loss is finite, but its derivatives are not."""
    INTERRUPTED = 60
    """The solver was stopped from the keyboard."""


RUNNING = -1
"""The code that stands in for a cause while there are steps to take."""
STOPPED = -2
"""The code that stands in for a cause once the steps have ended, until their last point is
judged."""


def status_of(cause: Any) -> Any:
    """Return the `Status` of a `Cause`, or the integer codes of an array of causes."""
    return Status(cause // 10) if isinstance(cause, Cause) else cause // 10


def code(cause: ArrayLike, like: ArrayLike) -> Array:
    """Return a cause as an int32 array of the same library as `like`."""
    return namespace(like).asarray(cause, "int32")
