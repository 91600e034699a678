"""The Fisher matrix of a network: its layers, its structures and its estimators."""

from dualflat.fisher.comparison import compare_preconditioners
from dualflat.fisher.curvature import Curvature, curvature
from dualflat.fisher.estimate import block_summary, fisher
from dualflat.fisher.structures import (
    BlockDiagonal,
    Dense,
    Diagonal,
    Kronecker,
    LowRank,
    MatrixFree,
    SampleSpace,
    Structure,
)

__all__ = [
    "BlockDiagonal",
    "Curvature",
    "Dense",
    "Diagonal",
    "Kronecker",
    "LowRank",
    "MatrixFree",
    "SampleSpace",
    "Structure",
    "block_summary",
    "compare_preconditioners",
    "curvature",
    "fisher",
]
