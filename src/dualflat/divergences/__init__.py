"""Divergences: functions `(p, q) -> scalar` that vanish where their arguments are equal."""

from dualflat.distributions import kl
from dualflat.divergences.flat import bhattacharyya, chernoff, jeffreys, jensen

__all__ = ["bhattacharyya", "chernoff", "jeffreys", "jensen", "kl"]
