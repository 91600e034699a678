"""Families of probability distributions, as immutable pytrees with batch axes."""

from dualflat.distributions import family_tails  # noqa: F401 (Registers each family's cdf.)
from dualflat.distributions.base import Distribution
from dualflat.distributions.binary import Bernoulli, Binomial, Geometric
from dualflat.distributions.categorical import Categorical, Multinomial
from dualflat.distributions.derived import exponential_family
from dualflat.distributions.dirichlet import Beta, Dirichlet
from dualflat.distributions.flat import ExponentialFamily
from dualflat.distributions.gamma import Exponential, Gamma, InverseGamma
from dualflat.distributions.independent import Independent
from dualflat.distributions.interval_censored import IntervalCensored
from dualflat.distributions.inverse_gaussian import InverseGaussian
from dualflat.distributions.kullback_leibler import kl
from dualflat.distributions.limited import Censored, Truncated
from dualflat.distributions.location_scale import Cauchy, Logistic, StudentT
from dualflat.distributions.mixture import Mixture
from dualflat.distributions.mixture_family import MixtureFamily
from dualflat.distributions.multivariate_normal import MultivariateNormal
from dualflat.distributions.negative_binomial import NegativeBinomial
from dualflat.distributions.normal import LogNormal, Normal
from dualflat.distributions.ordinal import Ordinal
from dualflat.distributions.paths import e_geodesic, m_geodesic, mixture_path
from dualflat.distributions.poisson import Poisson
from dualflat.distributions.von_mises import VonMises
from dualflat.distributions.weibull import Weibull
from dualflat.distributions.wishart import Wishart
from dualflat.distributions.zeros import Hurdle, ZeroInflated

__all__ = [
    "Bernoulli",
    "Beta",
    "Binomial",
    "Categorical",
    "Cauchy",
    "Censored",
    "Dirichlet",
    "Distribution",
    "Exponential",
    "ExponentialFamily",
    "Gamma",
    "Geometric",
    "Hurdle",
    "Independent",
    "IntervalCensored",
    "InverseGamma",
    "InverseGaussian",
    "LogNormal",
    "Logistic",
    "Mixture",
    "MixtureFamily",
    "Multinomial",
    "MultivariateNormal",
    "NegativeBinomial",
    "Normal",
    "Ordinal",
    "Poisson",
    "StudentT",
    "Truncated",
    "VonMises",
    "Weibull",
    "Wishart",
    "ZeroInflated",
    "e_geodesic",
    "exponential_family",
    "kl",
    "m_geodesic",
    "mixture_path",
]
