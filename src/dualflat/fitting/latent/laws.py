"""The former name of `RandomEffects`."""

from dualflat.fitting.latent.random_effects import RandomEffects as Laws

__all__ = ["Laws"]
