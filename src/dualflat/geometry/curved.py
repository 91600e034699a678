"""Curved families: how far a model is from an exponential family, and projection onto it."""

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
from dualflat.numerics.newton import Ending, solve_gradient
from dualflat.staging.tracing import Staged


def statistical_curvature(
    model: Callable[..., Any], t: Numbers, x: PyTree = None, **support: Any
) -> Array:
    """Efron's γ², which is 0 for an exponential family, and does not depend on the coordinates.

    ```python
    dfl.statistical_curvature(lambda t: dfl.Cauchy(t[0], 1), [0.0])  # 2.5
    ```

    It is the squared length of the e-embedding curvature, gᵃᶜ gᵇᵈ ⟨H[a, b], H[c, d]⟩, among all
    distributions. For n independent copies it is γ²/n. `model`, `x` and the options that give a
    support are those of `Geometry.from_model`, and t may have batch axes.
    """
    geometry = Geometry.from_model(model, x, **support)
    return evaluate(geometry._source, embedding.statistical_curvature, {"t": t})


def curved_projection(
    p: Distribution, model: Callable[[Array], Distribution], start: Numbers, alpha: float = -1
) -> Array:
    """The t whose `model(t)` is nearest to p, by a local search from the vector `start`.

    ```python
    dfl.curved_projection(dfl.Normal(1, 2), lambda t: dfl.Normal(t[0], t[0]), [1.0])
    ```

    α = −1 is the m-projection, of least KL(p ‖ q), and α = +1 the e-projection, of least
    KL(q ‖ p). For any α it minimises `alpha_divergence(p, q, alpha)`, so the α-geodesic from p
    meets the model at a right angle. A batch counts as independent observations.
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
        return 1 + values.sum().astype(t.dtype)  # 1 sets the scale of rounding.

    t, outcome = _descend(stage(cost, start), start)
    if not is_concrete(outcome) or int(outcome) == Ending.SOLVED:
        return t
    if int(outcome) == Ending.BAD_START:
        model(start)  # A parameter outside its domain has an error of its own.
        raise DomainError(f"The divergence or its derivatives are not finite at `start` = {start}.")
    raise ConvergenceError(
        f"No nearest member was found from `start` = {start}. The divergence may keep falling "
        "towards the edge of the model, or be stationary at the start: try another."
    )


@lazy_jit
def _descend(cost: Staged, start: Array) -> tuple[Array, Array]:
    return solve_gradient(cost, jnp.zeros_like(start), jax.lax.stop_gradient(start), convex=False)
