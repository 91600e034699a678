"""−Δu = 2π² sin πx sin πy on the unit square, solved by a tanh network of shape 2-24-24-1."""

from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np


def network(params, x):
    for w, b in params[:-1]:
        x = jnp.tanh(x @ w + b)
    return (x @ params[-1][0] + params[-1][1])[0]


def solution(x):
    return jnp.prod(jnp.sin(jnp.pi * x), axis=-1)


def problem(seed):
    """The start, and the 300 interior and 80 boundary residuals, each scaled to a mean square."""
    rng = np.random.default_rng(seed)
    start = [
        (rng.normal(size=(m, n)) / np.sqrt(m), np.zeros(n)) for m, n in pairwise([2, 24, 24, 1])
    ]
    inside, along = rng.uniform(size=(300, 2)), rng.uniform(size=(4, 20))
    sides = [(along[0], 0), (along[1], 1), (0, along[2]), (1, along[3])]
    edge = np.concatenate([np.stack(np.broadcast_arrays(*side), axis=1) for side in sides])

    @jax.jit
    def residuals(params):
        laplacian = jax.vmap(lambda x: jnp.trace(jax.hessian(network, 1)(params, x)))(inside)
        on_edge = jax.vmap(network, (None, 0))(params, edge)
        equation = laplacian + 2 * jnp.pi**2 * solution(inside)
        return jnp.concatenate([equation / np.sqrt(300), on_edge / np.sqrt(80)])

    return jax.tree.map(jnp.asarray, start), residuals


def error(params):
    """The relative L2 error on a 50 × 50 grid."""
    grid = np.stack(np.meshgrid(*[np.linspace(0, 1, 50)] * 2), axis=-1).reshape(-1, 2)
    found = jax.vmap(network, (None, 0))(params, grid)
    return float(np.linalg.norm(found - solution(grid)) / np.linalg.norm(solution(grid)))
