"""The high-precision cases in `reference/`, as dualflat's distributions."""

import json
import os
from pathlib import Path

import jax.numpy as jnp
import numpy as np

import dualflat as dfl

FAMILIES = {  # Each takes the parameters in the order of the files.
    "bernoulli": dfl.Bernoulli,
    "categorical": dfl.Categorical,
    "poisson": dfl.Poisson,
    "geometric": dfl.Geometric,
    "exponential": dfl.Exponential,
    "normal": dfl.Normal,
    "gamma": dfl.Gamma,
    "inverse_gamma": dfl.InverseGamma,
    "beta": dfl.Beta,
    "dirichlet": dfl.Dirichlet,
    "von_mises": dfl.VonMises,
    "inverse_gaussian": dfl.InverseGaussian,
    "multivariate_normal": dfl.MultivariateNormal,
    "wishart": dfl.Wishart,
    "cauchy": dfl.Cauchy,
    "student_t": lambda loc, scale, df: dfl.StudentT(df, loc, scale),
    "weibull": lambda shape, scale: dfl.Weibull(scale, shape),
    "logistic": dfl.Logistic,
}


def load(stem, family):
    folder = Path(os.environ.get("DUALFLAT_REFERENCE_DIR", Path(__file__).parent / "reference"))
    files = sorted(folder.glob(f"{stem}*.json"))
    cases = [case for file in files for case in json.loads(file.read_text())["cases"]]
    return [case for case in cases if case["family"] == family]


def parameters(case, which="p"):
    return [np.array(value) for value in (case[which] | case.get("fixed", {})).values()]


def member(case, which="p"):
    return FAMILIES[case["family"]](*parameters(case, which))


def chart(case):
    """The family as a function of one vector, and a function from a point of the case to that."""
    build, fixed = (
        FAMILIES[case["family"]],
        [jnp.array([a]) for a in case.get("fixed", {}).values()],
    )

    def flatten(which):
        return np.hstack(list(case[which].values()))

    return (lambda t: build(t) if case["family"] == "dirichlet" else build(*t, *fixed)), flatten
