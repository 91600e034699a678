"""Information geometry on JAX: hand it the loss, get the geometry and the optimizer."""

from dualflat.distributions import (
    Bernoulli,
    Beta,
    Binomial,
    Categorical,
    Distribution,
    Gamma,
    NegativeBinomial,
    Normal,
    Poisson,
    StudentT,
)
from dualflat.fitting import Result, fit, least_squares
from dualflat.metrics import DenseMetric, LowRankMetric, Metric, RootMetric
from dualflat.numerics.errors import (
    ConvergenceError,
    DomainError,
    NoOptimumError,
    PrecisionError,
    SizeError,
)
from dualflat.optim.state import Status

__all__ = [
    "Bernoulli",
    "Beta",
    "Binomial",
    "Categorical",
    "ConvergenceError",
    "DenseMetric",
    "Distribution",
    "DomainError",
    "Gamma",
    "LowRankMetric",
    "Metric",
    "NegativeBinomial",
    "NoOptimumError",
    "Normal",
    "Poisson",
    "PrecisionError",
    "Result",
    "RootMetric",
    "SizeError",
    "Status",
    "StudentT",
    "fit",
    "least_squares",
]
