"""The Hessian of a network's loss, split into the generalised Gauss-Newton matrix and the rest."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree
from jaxtyping import PyTree

from dualflat.data.parameters import split_parameters
from dualflat.distributions import ExponentialFamily
from dualflat.metrics import Metric
from dualflat.networks.chunks import check_examples, nan_if_out_of_range
from dualflat.networks.network import Model, Network
from dualflat.networks.scores import Batch
from dualflat.networks.tree_metric import matrix_free
from dualflat.numerics.derivatives import directional
from dualflat.numerics.text import show


class Curvature(NamedTuple):
    """The Hessian and its two parts: `hessian = gauss_newton + model`.

    Each is a matrix-free `Metric`, and need not be positive definite. They are means over the
    examples.

    Examples:
        A model that is linear in its parameters has no curvature of its own.

        >>> model = lambda w, x: dfl.Normal(w * x, 1.0)
        >>> parts = dfl.curvature(model, 1.0, np.array([3.0]), np.array([5.0]))
        >>> print(parts.hessian.dense(), parts.gauss_newton.dense(), parts.model.dense())
        [[9.]] [[9.]] [[0.]]
    """

    hessian: Metric
    """The Hessian of the mean negative log-likelihood."""
    gauss_newton: Metric
    """The generalised Gauss-Newton matrix JᵀHJ, where J is the Jacobian of the prediction and H is
    the Hessian of the loss in the prediction. For an exponential family, the prediction is taken to
    be the natural parameters, and then this is the Fisher matrix."""
    model: Metric
    """The second derivatives of the prediction, weighted by the loss's gradient in it."""

    def __repr__(self) -> str:
        return show(self)


def curvature(model: Model, params: PyTree, inputs: PyTree, targets: Any) -> Curvature:
    """Return the Hessian of the mean negative log-likelihood, and its Gauss-Newton approximation.

    Args:
        model: A function `model(params, example)` that returns a distribution for one example.
        params: The parameters, as a pytree.
        inputs: The batch: a pytree of arrays, each with the examples along its first axis.
        targets: The observation for each example.

    Returns:
        The Hessian, the generalised Gauss-Newton matrix and their difference, as operators with
            methods such as `mv` and `eigenpairs`. No matrix is formed.

    Raises:
        DomainError: A prediction is not a valid distribution, an index is out of range, or a target
            is impossible. Under `jit`, the results are NaN instead.

    Examples:
        The loss (w² − 3)² / 2 has the Hessian 4w² + 2(w² − 3), of which 4w² is Gauss-Newton's part.

        >>> model = lambda w, x: dfl.Normal(w**2 * x, 1.0)
        >>> parts = dfl.curvature(model, 2.0, np.array([1.0]), np.array([3.0]))
        >>> print(parts.hessian.dense(), parts.gauss_newton.dense())
        [[18.]] [[16.]]
    """
    network = Network(model, params, inputs, targets=targets)
    like = split_parameters(params)[0]
    check_examples(network, targets := network.shape_targets(targets))
    one = nan_if_out_of_range(1, network)
    products = (
        jax.tree_util.Partial(_product, network, targets, one * jnp.array(coefficients))
        for coefficients in ([1, 0], [0, 1], [1, -1])
    )
    return Curvature(*(matrix_free(product, network, like) for product in products))


@jax.jit
def _product(network: Network, targets: Array, coefficients: Array, v: Array) -> Array:
    """Return (a × Hessian + b × Gauss-Newton) v for the coefficients (a, b).

    The three operators thus share one compilation.
    """
    unravel = ravel_pytree(network.leaves)[1]
    tangent = unravel(v.astype(jnp.result_type(*network.leaves)))
    hessian = directional(jax.grad(partial(network.loss, targets=targets)), tangent)(network.leaves)
    p, jvp = jax.linearize(network.predict, network.leaves)
    if isinstance(p, ExponentialFamily):
        gauss_newton = Batch(network, "exact", None, None).product()(tangent)
    else:
        loss_gradient = jax.grad(lambda p: -p.log_prob(targets).sum() / network.examples)
        vjp = jax.linear_transpose(jvp, tangent)
        (gauss_newton,) = vjp(directional(loss_gradient, jvp(tangent))(p))
    a, b = coefficients
    return a * ravel_pytree(hessian)[0].astype(v.dtype) + b * ravel_pytree(gauss_newton)[0]
