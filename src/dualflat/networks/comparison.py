"""Measuring, on one batch, how close each preconditioner comes to the exact natural gradient."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree
from jaxtyping import PyTree

from dualflat.data.parameters import split_parameters
from dualflat.execution.policy import lazy_jit
from dualflat.metrics import Metric
from dualflat.networks.chunks import check_examples
from dualflat.networks.estimate import fisher
from dualflat.networks.network import Model, Network
from dualflat.networks.structures import BlockDiagonal, Diagonal, Kronecker, LowRank, Structure
from dualflat.numerics.domains import POSITIVE
from dualflat.numerics.errors import DomainError, SizeError
from dualflat.numerics.linalg import matmul


def compare_preconditioners(
    model: Model,
    params: PyTree,
    inputs: PyTree,
    targets: Any,
    *,
    damping: float = 1e-3,
    preconditioners: Mapping[str, Structure | Callable[[PyTree], PyTree]] | None = None,
) -> dict[str, float]:
    """Score preconditioners by the share of the natural gradient's decrease that each achieves.

    The decrease is that of the best step along the preconditioned gradient, in the quadratic model
    of the loss whose curvature is the exact Fisher matrix plus `damping`. The share is the squared
    cosine, in that metric, of the angle between the direction and the natural gradient.

    Args:
        model: A function `model(params, example)` that returns a distribution for one example.
        params: The parameters, as a pytree.
        inputs: The batch: a pytree of arrays, each with the examples along its first axis.
        targets: The observation for each example.
        damping: What is added to the diagonal of the Fisher matrix and of its approximations.
        preconditioners: By name, structures or functions from the gradient to a direction. The
            default has the plain gradient, Adam's, the empirical Fisher and each approximation
            that fits in memory. Adam's divides by the examples' root mean square gradient.

    Returns:
        For each name, a number from 0 to 1. The natural gradient itself would get 1.

    Raises:
        DomainError: The gradient is zero, `damping` is not positive, or an example is invalid.

    Examples:
        With the Fisher matrix diag(1, 9) / 2 and a gradient along (1, 1), the plain gradient gets
        2² / (10 × 10/9) = 0.36.

        >>> model = lambda w, x: dfl.Normal(x @ w, 1.0)
        >>> x, y, plain = np.diag([1.0, 3.0]), np.array([3.0, 1.0]), {"plain": lambda grads: grads}
        >>> shares = dfl.compare_preconditioners(model, np.zeros(2), x, y, preconditioners=plain)
        >>> round(shares["plain"], 2)
        0.36
    """
    POSITIVE.check(damping, "`damping`")
    network = Network(model, params, inputs, targets=targets)
    check_examples(network, targets := network.shape_targets(targets))
    leaves = jax.jit(jax.grad(Network.loss, 1))(network, network.leaves, targets)
    grads = jax.tree.unflatten(jax.tree.structure(split_parameters(params)[0]), leaves)
    gradient, exact = ravel_pytree(grads)[0], fisher(model, params, inputs)
    # Along a direction v, the model's loss can fall by (g·v)² / (2 vᵀFv). The halves cancel below.
    best_decrease = matmul(gradient, _solve(exact, gradient, damping))
    if not best_decrease > 0:
        raise DomainError("The gradient is zero, so there are no directions to compare.")

    def share(preconditioner: Structure | Callable[[PyTree], PyTree]) -> float:
        if isinstance(preconditioner, Structure):
            v = _solve(fisher(model, params, inputs, structure=preconditioner), gradient, damping)
        else:
            v = ravel_pytree(preconditioner(grads))[0]
        if (slope := matmul(gradient, v)) <= 0:
            return 0.0
        return float(slope**2 / matmul(v, exact.mv(v) + damping * v) / best_decrease)

    if preconditioners is not None:
        return {name: share(preconditioner) for name, preconditioner in preconditioners.items()}

    empirical = partial(fisher, model, params, inputs, estimator="empirical", targets=targets)
    root_mean_squares = jnp.sqrt(empirical(structure=Diagonal()).diagonal())
    shares = {
        "gradient": share(lambda grads: grads),
        "Adam": share(lambda _: gradient / (root_mean_squares + 1e-8)),
        "empirical Fisher": share(lambda _: _solve(empirical(), gradient, damping)),
    }
    for structure in (Diagonal(), LowRank(), Kronecker(), BlockDiagonal()):
        with suppress(SizeError):
            shares[type(structure).__name__] = share(structure)
    return shares


def _solve(metric: Metric, v: Array, damping: float) -> Array:
    """Solve in one trace, since a plain call would compile each of its many small operations."""
    solution = lazy_jit(_traced_solve)(metric, v, damping)
    # A traced solve fails with NaN, and a plain one then raises the error that says why.
    return solution if jnp.isfinite(solution).all() else metric.solve(v, damping=damping)


def _traced_solve(metric: Metric, v: Array, damping: float) -> Array:
    return metric.solve(v, damping=damping)
