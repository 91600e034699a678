"""Inference: algorithms that update in one coordinate system and map back to the other."""

from dualflat.inference.conjugacy import conjugate_update

__all__ = ["conjugate_update"]
