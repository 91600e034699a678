"""Covariance structures for random effects, as in `fit(..., random={"u": effects.AR1()})`."""

from dualflat.fitting.latent.covariance_structures import AR1, Unstructured
from dualflat.fitting.latent.matern import Matern
from dualflat.numerics.flags import exported

__all__ = ["AR1", "Matern", "Unstructured"]

globals().update({name: exported(globals()[name], __all__) for name in __all__})
