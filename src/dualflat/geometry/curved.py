"""Curved families: Efron's statistical curvature, and the α-projection onto any model."""

from collections.abc import Callable
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from dualflat.distributions import Distribution, kl
from dualflat.distributions.pairs import check_pair
from dualflat.divergences import renyi
from dualflat.execution.policy import lazy_jit
from dualflat.geometry import embedding
from dualflat.geometry.construction import stage
from dualflat.geometry.evaluation import evaluate
from dualflat.geometry.geometry import Geometry
from dualflat.numerics.arrays import Numbers, as_point
from dualflat.numerics.control import is_concrete
from dualflat.numerics.errors import ConvergenceError, DomainError
from dualflat.numerics.newton import NewtonStatus, solve_gradient
from dualflat.staging.tracing import Staged


def statistical_curvature(
    model: Callable[..., Any], t: Numbers, x: PyTree = None, **support: Any
) -> Array:
    """Return Efron's statistical curvature γ², which is 0 for an exponential family.

    It is the squared length gᵃᶜ gᵇᵈ ⟨H[a, b], H[c, d]⟩ of the model's e-embedding curvature among
    all distributions. It does not depend on the coordinates, and is γ²/n for n independent copies.
    With one parameter, maximum likelihood loses γ² observations' worth of information as n grows.

    Args:
        model: A model, as `Geometry.from_model` takes it.
        t: The points, of shape (..., d).
        x: The covariates, if the model takes rows.
        **support: The options of `Geometry.from_model` that give a support or a random key.

    Returns:
        γ² at each point, of shape (...).

    Raises:
        DomainError: If a point lies outside the domain, or the log-density has a kink.
        SingularMetricError: If the Fisher metric is singular.

    Examples:
        The family N(θ, θ²) has γ² = 2/27 everywhere.

        >>> curvature = dfl.statistical_curvature(lambda t: dfl.Normal(t[0], t[0]), [3.0])
        >>> print((27 * curvature).round(6))
        2.0
    """
    geometry = Geometry.from_model(model, x, **support)
    return evaluate(geometry._source, embedding.statistical_curvature, {"t": t})


def curved_projection(
    p: Distribution, model: Callable[[Array], Distribution], start: Numbers, alpha: float = -1
) -> Array:
    """Return the parameters t of the member q = `model(t)` that is nearest to p.

    It minimises `alpha_divergence(p, q, alpha)`, so the α-geodesic from p meets the model at a
    right angle. A curved model can have several such points, and the result is the one that
    Newton's method reaches from `start`.

    Args:
        p: The distribution to project. A batch counts as independent observations, with one t.
        model: A function from a parameter vector to a distribution.
        start: The first parameter vector of the search.
        alpha: A plain number. −1 gives the m-projection, which minimises KL(p ‖ q), and +1 the
            e-projection, which minimises KL(q ‖ p).

    Returns:
        The parameter vector. Under `jit` it is NaN in place of an error.

    Raises:
        DomainError: If the divergence or its derivatives are not finite at `start`.
        ConvergenceError: If the search reaches no minimum.

    Examples:
        Among normals with a mean of 0, the m-projection of N(3, 4²) matches E[x²] = 5².

        >>> centred = lambda t: dfl.Normal(0, t[0])
        >>> print(dfl.curved_projection(dfl.Normal(3, 4), centred, [1.0]).round(6))
        [5.]
    """
    if not (isinstance(alpha, Real) and np.isfinite(float(alpha))):
        raise TypeError(f"`alpha` chooses the formula, so it must be a plain number, got {alpha}.")
    if not (isinstance(p, Distribution) and callable(model)):
        names = f"{type(p).__name__} and {type(model).__name__}"
        raise TypeError(f"Expected a distribution and a function, got {names}.")
    start = as_point(start, "`start`", like=p.dtype)

    def cost(t: Array) -> Array:
        check_pair(p, q := model(t))
        # Rényi's divergence rises with Amari's, but adds over a batch and does not level off.
        pair = (p, q) if alpha < 0 else (q, p)
        order = (1 + abs(alpha)) / 2
        values = kl(*pair) if order == 1 else renyi(*pair, order)
        # The solver judges rounding by the cost's size, which the 1 keeps away from 0.
        return 1 + values.sum().astype(t.dtype)

    t, status = _minimise(stage(cost, start), start)
    if not is_concrete(status) or int(status) == NewtonStatus.SOLVED:
        return t
    if int(status) == NewtonStatus.BAD_START:
        model(start)  # A parameter outside its domain has an error of its own.
        raise DomainError(f"The divergence or its derivatives are not finite at `start` = {start}.")
    raise ConvergenceError(
        f"No nearest member was found from `start` = {start}. The divergence may keep falling "
        "towards the edge of the model, or be stationary at the start: try another."
    )


@lazy_jit
def _minimise(cost: Staged, start: Array) -> tuple[Array, Array]:
    """Return a local minimum of the cost by Newton's method, and the code of its `NewtonStatus`."""
    return solve_gradient(cost, jnp.zeros_like(start), jax.lax.stop_gradient(start), convex=False)
