"""The score function: the gradient of a model's log-density in its parameters."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.execution.policy import lazy_jit
from dualflat.geometry.construction import stage
from dualflat.numerics.arrays import Numbers, as_array, as_point, cast
from dualflat.numerics.control import is_concrete
from dualflat.numerics.derivatives import value_and_jacobian
from dualflat.numerics.domains import first_index, poison
from dualflat.numerics.errors import DomainError
from dualflat.staging.tracing import Staged


def score(model: Callable[[Array], Any], t: Numbers, x: Numbers) -> Array:
    """Return the score ∂ log p(x; t) / ∂t of each observation.

    Under the model its mean is 0, and its covariance is the Fisher metric.

    Args:
        model: A function from a parameter vector to a distribution p, which has `log_prob`.
        t: One parameter vector, of shape (d,).
        x: The observations.

    Returns:
        An array with the axes of `p.log_prob(x)`, and then a last axis of length d.

    Raises:
        DomainError: If t or an observation lies outside its domain, or the log-density is not
            smooth there. Under `jit` the score is NaN instead.

    Examples:
        A Poisson rate λ has the score x / λ − 1.

        >>> print(dfl.score(lambda t: dfl.Poisson(t[0]), [2.0], [1, 5]).round(6))
        [[-0.5]
         [ 1.5]]
    """
    t, x = as_point(t, "`t`"), as_array(x, "`x`")
    x = jnp.asarray(cast(x, jax.dtypes.canonicalize_dtype(x.dtype), "`x`"))
    scores = _scores(stage(lambda t: model(t).log_prob(x), t), t)
    if is_concrete(scores) and np.isnan(scores).any():
        model(t)  # A parameter outside its domain has an error of its own.
        index = first_index(np.isnan(scores).any(-1))
        raise DomainError(
            f"`x` has no score{f' at index {index}' if index else ''}: it lies outside the "
            f"support, or the log-density is not smooth at t = {t}."
        )
    return scores


@lazy_jit
def _scores(log_prob: Staged, t: Array) -> Array:
    """Return the Jacobian of the log-densities, with NaN where one of them is not finite."""
    logs, scores = value_and_jacobian(log_prob, t)
    return poison(scores, jnp.isfinite(logs))
