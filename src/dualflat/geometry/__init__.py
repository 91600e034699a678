"""Geometry: metrics and connections, and what can be built from them."""

from dualflat.geometry.centroids import bregman_centroid, centroid
from dualflat.geometry.checks import check_divergence, check_potential
from dualflat.geometry.family_checks import check_family
from dualflat.geometry.fisher_rao import fisher_rao_distance, pairwise_distances
from dualflat.geometry.frechet import frechet_mean
from dualflat.geometry.geometry import Geometry
from dualflat.geometry.margins import fit_margins
from dualflat.geometry.projections import (
    bregman_projection,
    e_projection,
    m_projection,
    match_moments,
    maximum_entropy,
)
from dualflat.geometry.report import Report
from dualflat.geometry.scores import score

__all__ = [
    "Geometry",
    "Report",
    "bregman_centroid",
    "bregman_projection",
    "centroid",
    "check_divergence",
    "check_family",
    "check_potential",
    "e_projection",
    "fisher_rao_distance",
    "fit_margins",
    "frechet_mean",
    "m_projection",
    "match_moments",
    "maximum_entropy",
    "pairwise_distances",
    "score",
]
