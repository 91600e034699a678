"""Fitting models to data."""

from dualflat.fitting.distribution import fit_distribution
from dualflat.fitting.fit import fit
from dualflat.fitting.least_squares import least_squares
from dualflat.fitting.minimize import minimize
from dualflat.fitting.placement import shard
from dualflat.fitting.result import Minimum, Result

__all__ = ["Minimum", "Result", "fit", "fit_distribution", "least_squares", "minimize", "shard"]
