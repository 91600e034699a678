"""Families of probability distributions."""

from dualflat.distributions.base import Distribution
from dualflat.distributions.beta import Beta
from dualflat.distributions.binary import Bernoulli, Binomial
from dualflat.distributions.categorical import Categorical
from dualflat.distributions.gamma import Gamma
from dualflat.distributions.negative_binomial import NegativeBinomial
from dualflat.distributions.normal import Normal
from dualflat.distributions.poisson import Poisson
from dualflat.distributions.student_t import StudentT

__all__ = [
    "Bernoulli",
    "Beta",
    "Binomial",
    "Categorical",
    "Distribution",
    "Gamma",
    "NegativeBinomial",
    "Normal",
    "Poisson",
    "StudentT",
]
