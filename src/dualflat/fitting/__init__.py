"""Fitting models to data."""

from dualflat.fitting.fit import fit
from dualflat.fitting.least_squares import least_squares
from dualflat.fitting.result import Result

__all__ = ["Result", "fit", "least_squares"]
