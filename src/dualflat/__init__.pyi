from . import divergences, effects, losses, potentials
from . import plot as plot
from . import torch as torch
from .data.placement import shard
from .distributions import (
    Bernoulli,
    Beta,
    Binomial,
    Categorical,
    Cauchy,
    Censored,
    Dirichlet,
    Distribution,
    Exponential,
    ExponentialFamily,
    Gamma,
    Geometric,
    Hurdle,
    Independent,
    IntervalCensored,
    InverseGamma,
    InverseGaussian,
    Logistic,
    LogNormal,
    Mixture,
    MixtureFamily,
    Multinomial,
    MultivariateNormal,
    NegativeBinomial,
    Normal,
    Ordinal,
    Poisson,
    StudentT,
    Truncated,
    VonMises,
    Weibull,
    Wishart,
    ZeroInflated,
    e_geodesic,
    exponential_family,
    kl,
    m_geodesic,
    mixture_path,
)
from .divergences import chernoff
from .equations.fit import fit_equations
from .equations.result import EquationsResult
from .execution.switch import always_compile
from .fitting.distribution import fit_distribution
from .fitting.fit import fit
from .fitting.latent.precision import Precision
from .fitting.latent.splines import Spline
from .fitting.least_squares import least_squares
from .fitting.minimize import minimize
from .fitting.minimum import Minimum
from .fitting.questions.ratio import likelihood_ratio
from .fitting.result import Result
from .geometry.centroids import bregman_centroid, centroid
from .geometry.checks import check_divergence, check_potential
from .geometry.curved import curved_projection, statistical_curvature
from .geometry.dually_flat import DuallyFlat
from .geometry.family_checks import check_family
from .geometry.fisher_rao import fisher_rao_distance, pairwise_distances
from .geometry.frechet import frechet_mean
from .geometry.geometry import Geometry
from .geometry.margins import fit_margins
from .geometry.projections import (
    bregman_projection,
    e_projection,
    m_projection,
    match_moments,
    maximum_entropy,
)
from .geometry.report import Report
from .geometry.scores import score
from .geometry.wasserstein_information import wasserstein_information
from .inference.conjugacy import conjugate_update
from .inference.mixtures.mixture import MixtureFit, fit_mixture
from .inference.policies.policy import PolicyStep, natural_policy_gradient, trpo_step
from .inference.posteriors.numpyro_models import from_numpyro
from .inference.posteriors.posterior import Posterior, fit_posterior
from .inference.posteriors.resampling import Resampled
from .metrics import (
    DenseMetric,
    DiagonalMetric,
    KroneckerMetric,
    LowRankMetric,
    Metric,
    RootMetric,
)
from .networks.comparison import compare_preconditioners
from .networks.curvature import Curvature, curvature
from .networks.estimate import block_summary, fisher
from .networks.optimizer import natural_gradient, scale_by_fisher
from .networks.states import load_state
from .networks.structures import (
    BlockDiagonal,
    Dense,
    Diagonal,
    Kronecker,
    LowRank,
    MatrixFree,
    SampleSpace,
)
from .networks.whitened import whitened_gradient
from .numerics.errors import (
    CheckError,
    ConvergenceError,
    DomainError,
    Interrupted,
    NoOptimumError,
    PrecisionError,
    SingularMetricError,
    SizeError,
)
from .potentials import Potential
from .solve.status import Cause, Status
from .solve.transformations.mirror_descent import mirror_descent
from .solve.transformations.trust_region import trust_region

__all__ = [
    "Bernoulli",
    "Beta",
    "Binomial",
    "BlockDiagonal",
    "Categorical",
    "Cauchy",
    "Cause",
    "Censored",
    "CheckError",
    "ConvergenceError",
    "Curvature",
    "Dense",
    "DenseMetric",
    "Diagonal",
    "DiagonalMetric",
    "Dirichlet",
    "Distribution",
    "DomainError",
    "DuallyFlat",
    "EquationsResult",
    "Exponential",
    "ExponentialFamily",
    "Gamma",
    "Geometric",
    "Geometry",
    "Hurdle",
    "Independent",
    "Interrupted",
    "IntervalCensored",
    "InverseGamma",
    "InverseGaussian",
    "Kronecker",
    "KroneckerMetric",
    "LogNormal",
    "Logistic",
    "LowRank",
    "LowRankMetric",
    "MatrixFree",
    "Metric",
    "Minimum",
    "Mixture",
    "MixtureFamily",
    "MixtureFit",
    "Multinomial",
    "MultivariateNormal",
    "NegativeBinomial",
    "NoOptimumError",
    "Normal",
    "Ordinal",
    "Poisson",
    "PolicyStep",
    "Posterior",
    "Potential",
    "Precision",
    "PrecisionError",
    "Report",
    "Resampled",
    "Result",
    "RootMetric",
    "SampleSpace",
    "SingularMetricError",
    "SizeError",
    "Spline",
    "Status",
    "StudentT",
    "Truncated",
    "VonMises",
    "Weibull",
    "Wishart",
    "ZeroInflated",
    "always_compile",
    "block_summary",
    "bregman_centroid",
    "bregman_projection",
    "centroid",
    "check_divergence",
    "check_family",
    "check_potential",
    "chernoff",
    "compare_preconditioners",
    "conjugate_update",
    "curvature",
    "curved_projection",
    "divergences",
    "e_geodesic",
    "e_projection",
    "effects",
    "exponential_family",
    "fisher",
    "fisher_rao_distance",
    "fit",
    "fit_distribution",
    "fit_equations",
    "fit_margins",
    "fit_mixture",
    "fit_posterior",
    "frechet_mean",
    "from_numpyro",
    "kl",
    "least_squares",
    "likelihood_ratio",
    "load_state",
    "losses",
    "m_geodesic",
    "m_projection",
    "match_moments",
    "maximum_entropy",
    "minimize",
    "mirror_descent",
    "mixture_path",
    "natural_gradient",
    "natural_policy_gradient",
    "pairwise_distances",
    "potentials",
    "scale_by_fisher",
    "score",
    "shard",
    "statistical_curvature",
    "trpo_step",
    "trust_region",
    "wasserstein_information",
    "whitened_gradient",
]
