"""`from_numpyro`: a NumPyro model as a log-density of one unconstrained vector."""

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
    """A NumPyro model whose latent sites are mapped to one vector of real numbers."""

    log_density: Callable[[Array], Array]
    """The log-density, with the Jacobians of the maps onto each variable's support."""
    size: int
    """The length of the vector."""
    constrain: Callable[[Array | Resampled], dict[str, Array]]
    """Maps a vector, a batch of vectors or a `Resampled` to the latent and deterministic sites."""

    @property
    def start(self) -> MultivariateNormal:
        """A standard Gaussian with a full covariance, to start `fit_posterior` from."""
        check_size(self.size, self.size, "The covariance", "Start from a batch of `Normal`.")
        return MultivariateNormal(np.zeros(self.size), np.eye(self.size))


def from_numpyro(model: Callable[..., object], *args: object, **kwargs: object) -> Unconstrained:
    """Convert a NumPyro model to a log-density that `fit_posterior` can take.

    Args:
        model: A NumPyro model. A network from `random_flax_module` and its like is accepted if
            every weight has a prior.
        *args: The positional arguments of the model.
        **kwargs: The keyword arguments of the model.

    Returns:
        A named tuple of the `log_density` of one unconstrained vector, that vector's `size`, and
        the function `constrain` that maps draws back to the sites. Its `start` is a full Gaussian.

    Raises:
        ValueError: If the model has a discrete latent site, a `param` site, a plate that
            subsamples, or no latent site.

    Examples:
        A positive site is represented by its logarithm.

        >>> import numpyro
        >>> model = lambda: numpyro.sample("rate", numpyro.distributions.Exponential(1.0))
        >>> target = dfl.from_numpyro(model)
        >>> print(target.size, target.constrain(np.zeros(1))["rate"])
        1 1.0
    """
    from numpyro import handlers
    from numpyro.distributions import biject_to
    from numpyro.infer import init_to_feasible, util

    origin = {}  # Zeros in the unconstrained shape of each latent site.

    def read_sites() -> None:
        started = handlers.substitute(handlers.seed(model, 0), substitute_fn=init_to_feasible)
        for name, site in handlers.trace(started).get_trace(*args, **kwargs).items():
            read(name, site)

    def read(name: str, site: dict[str, Any]) -> None:
        """Refuse a site that is not supported, and record the shape of a latent one."""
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
