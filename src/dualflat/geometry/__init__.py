"""Geometry: metrics and connections, and what can be built from them."""

from dualflat.geometry.centroids import bregman_centroid, centroid
from dualflat.geometry.checks import check_family, check_potential
from dualflat.geometry.margins import fit_margins
from dualflat.geometry.projections import (
    bregman_projection,
    e_projection,
    m_projection,
    match_moments,
    maximum_entropy,
)
from dualflat.geometry.report import Report

__all__ = [
    "Report",
    "bregman_centroid",
    "bregman_projection",
    "centroid",
    "check_family",
    "check_potential",
    "e_projection",
    "fit_margins",
    "m_projection",
    "match_moments",
    "maximum_entropy",
]
