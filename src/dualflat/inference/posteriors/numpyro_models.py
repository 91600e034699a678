"""A NumPyro model as a log-density of one unconstrained vector."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.data.parameters import ravel
from dualflat.distributions import MultivariateNormal
from dualflat.execution.policy import lazy_jit
from dualflat.inference.posteriors.resampling import Resampled
from dualflat.numerics.arrays import map_batch, to_jax
from dualflat.numerics.errors import check_size


class Unconstrained(NamedTuple):
    log_density: Callable[[Array], Array]
    """The log-density, with the Jacobians of the maps onto each variable's support."""
    size: int
    constrain: Callable[[Array | Resampled], dict[str, Array]]
    """The function that gives the latent and deterministic sites.

    It takes a vector, a batch of them or `Resampled`.
    """

    @property
    def start(self) -> MultivariateNormal:
        check_size(self.size, self.size, "The covariance", "Start from a batch of `Normal`.")
        return MultivariateNormal(np.zeros(self.size), np.eye(self.size))


def from_numpyro(model: Callable[..., object], *args: object, **kwargs: object) -> Unconstrained:
    """What `fit_posterior` needs of the NumPyro model that is called with these arguments."""
    from numpyro import handlers
    from numpyro.distributions import biject_to
    from numpyro.infer import init_to_feasible, util

    origin = {}

    def read_sites() -> None:
        started = handlers.substitute(handlers.seed(model, 0), substitute_fn=init_to_feasible)
        for name, site in handlers.trace(started).get_trace(*args, **kwargs).items():
            read(name, site)

    def read(name: str, site: dict[str, Any]) -> None:
        if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
            raise ValueError(f"The plate `{name}` subsamples. Remove its `subsample_size`.")
        # A network whose weights all have priors leaves a `param` site with nothing in it.
        if site["type"] == "param" and jax.tree.leaves(site["value"]):
            raise ValueError(
                f"The site `{name}` is a `param`, which has no posterior. Give it a prior."
            )
        if site["type"] == "sample" and not site["is_observed"]:
            if site["fn"].support.is_discrete:
                raise ValueError(f"The site `{name}` is discrete. Sum it out of the model.")
            shape = biject_to(site["fn"].support).inverse_shape(jnp.shape(site["value"]))
            origin[name] = np.zeros(shape, jnp.result_type(float))

    jax.eval_shape(read_sites)  # Only shapes are needed, and running the model would compile.
    size = sum(math.prod(a.shape) for a in origin.values())
    if not size:
        raise ValueError("The model has no latent variable.")
    unravel = ravel(origin)[1]

    def log_density(z: Array) -> Array:
        return -util.potential_energy(model, args, kwargs, unravel(z))

    def of_vector(z: Array) -> dict[str, Array]:
        return util.constrain_fn(model, args, kwargs, unravel(z), return_deterministic=True)

    def constrain(z: Array | Resampled) -> dict[str, Array]:
        z = z.draws if isinstance(z, Resampled) else z
        z = to_jax(z if isinstance(z, Array) else np.asarray(z))
        return lazy_jit(lambda z: map_batch(of_vector, z.shape[:-1], z))(z)

    return Unconstrained(log_density, size, constrain)
