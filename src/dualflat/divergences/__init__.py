"""Divergences: functions of two distributions or two points, which are 0 where those are equal."""

from dualflat.distributions import kl
from dualflat.divergences.f_divergences import (
    alpha_divergence,
    chi_squared,
    f_divergence,
    hellinger_squared,
    jensen_shannon,
    renyi,
    reverse_kl,
)
from dualflat.divergences.flat import (
    beta_divergence,
    bhattacharyya,
    bregman,
    chernoff,
    itakura_saito,
    jeffreys,
    jensen,
)
from dualflat.divergences.wasserstein import wasserstein_squared
from dualflat.numerics.flags import exported

__all__ = [
    "alpha_divergence",
    "beta_divergence",
    "bhattacharyya",
    "bregman",
    "chernoff",
    "chi_squared",
    "f_divergence",
    "hellinger_squared",
    "itakura_saito",
    "jeffreys",
    "jensen",
    "jensen_shannon",
    "kl",
    "renyi",
    "reverse_kl",
    "wasserstein_squared",
]

globals().update({name: exported(globals()[name], __all__) for name in __all__})
