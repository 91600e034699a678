"""`Report`: the result of `check_family`, `check_potential` and `check_divergence`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from jax import Array

from dualflat.numerics.errors import CheckError, ConvergenceError, DomainError
from dualflat.numerics.linalg import epsilon


def identity_tolerance(like: Array) -> float:
    """Return an identity's relative tolerance: above √ε, as a side may come from a solver."""
    return epsilon(like) ** 0.45


class Check(NamedTuple):
    """The outcome of testing one identity. `detail` gives the error, or the place of a failure."""

    identity: str
    passed: bool
    detail: str


@dataclass
class Report:
    """The identities that an object was tested against. A report is true if all of them hold.

    Examples:
        A distance is no divergence, since it has a kink where both points are equal.

        >>> distance = lambda a, b: jnp.linalg.norm(a - b)
        >>> report = dfl.check_divergence(distance, [1.0, 2.0], throw=False)
        >>> bool(report), report.failures
        (False, ['D is twice differentiable on the diagonal'])
    """

    subject: str
    """The name of the object that was checked."""
    checks: list[Check] = field(default_factory=list)
    """The tests that were made. Each has its `identity`, whether it `passed`, and a `detail`."""
    skipped: list[str] = field(default_factory=list)
    """The identities that could not be tested, each with the reason."""

    @property
    def failures(self) -> list[str]:
        """The identities that do not hold."""
        return [check.identity for check in self.checks if not check.passed]

    def __bool__(self) -> bool:
        return not self.failures

    def __repr__(self) -> str:
        verdict = "passed" if self else f"FAILED {len(self.failures)} of"
        lines = [f"{self.subject} {verdict} {len(self.checks)} checks"]
        for check in sorted(self.checks, key=lambda check: check.passed):
            mark = "ok" if check.passed else "FAILS"
            lines.append(f"  {mark:6} {check.identity} ({check.detail})")
        return "\n".join([*lines, *(f"  not checked: {what}" for what in self.skipped)])

    def add(self, identity: str, measure: Callable[[], tuple[Any, Any]]) -> bool:
        """Test one identity, record the outcome, and return whether it holds.

        Args:
            identity: The identity, in words.
            measure: A function that returns the errors and their tolerances, as arrays that
                broadcast. A `DomainError` or `ConvergenceError` in it counts as a failure.
        """
        try:
            with np.errstate(all="ignore"):
                errors, allowed = map(np.ravel, np.broadcast_arrays(*map(np.abs, measure())))
                worst = np.argmax(np.where(errors == 0, 0, errors / allowed))
            passed = bool(errors[worst] <= allowed[worst] < np.inf)
            detail = f"error {errors[worst]:.1e}, allowed {allowed[worst]:.1e}"
        except (DomainError, ConvergenceError) as error:
            passed, detail = False, str(error)
        self.checks.append(Check(identity, passed, detail))
        return passed

    def conclude(self, throw: bool) -> Self:
        """Return the report, or raise `CheckError` if `throw` is true and a check has failed."""
        if throw and not self:
            raise CheckError(self)
        return self
