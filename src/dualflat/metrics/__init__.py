"""Metrics: positive semidefinite matrices, such as a Fisher information, in several stored forms.

All have the interface of `Metric`, in `base.py`. Each form solves in the way that suits its
storage.
"""

from dualflat.metrics.base import Inverse, Metric, Solve
from dualflat.metrics.batched import BatchedMetric
from dualflat.metrics.dense import DenseMetric
from dualflat.metrics.diagonal import DiagonalMetric
from dualflat.metrics.gram import GramMetric
from dualflat.metrics.kronecker import KroneckerMetric
from dualflat.metrics.low_rank import LowRankMetric
from dualflat.metrics.matrix_free import MatrixFreeMetric
from dualflat.metrics.root import RootMetric
from dualflat.metrics.sparse import SparseMetric

__all__ = [
    "BatchedMetric",
    "DenseMetric",
    "DiagonalMetric",
    "GramMetric",
    "Inverse",
    "KroneckerMetric",
    "LowRankMetric",
    "MatrixFreeMetric",
    "Metric",
    "RootMetric",
    "Solve",
    "SparseMetric",
]
