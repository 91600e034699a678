"""Metrics: positive semidefinite operators at one point, in several stored forms."""

from dualflat.metrics.base import Inverse, Metric, Solve
from dualflat.metrics.batched import BatchedMetric
from dualflat.metrics.dense import DenseMetric
from dualflat.metrics.low_rank import LowRankMetric
from dualflat.metrics.root import RootMetric
from dualflat.metrics.wide import GramMetric

__all__ = [
    "BatchedMetric",
    "DenseMetric",
    "GramMetric",
    "Inverse",
    "LowRankMetric",
    "Metric",
    "RootMetric",
    "Solve",
]
