"""The family of a mixture's components, and the weighted moments that fit them.

In an exponential family, maximum likelihood is averaging of the sufficient statistics (Banerjee,
Merugu, Dhillon and Ghosh, "Clustering with Bregman divergences", 2005). Those averages are held as
a *centre* and a *spread*, such as a mean and a covariance, since raw moments would cancel.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from dualflat.distributions import Distribution, Independent, LogNormal, MultivariateNormal, Normal
from dualflat.execution.policy import lazy_jit
from dualflat.fitting.distribution import support_of
from dualflat.numerics.arrays import average
from dualflat.numerics.domains import Domain
from dualflat.numerics.linalg import epsilon, finite_part, matmul, or_one
from dualflat.numerics.matrices import diagonal, identity_like, outer, solve_lower, symmetric
from dualflat.numerics.special import LOG_2PI

CACHED_ENTRIES = 2**16
"""About as many numbers as stay in a processor's cache. Rows are processed in chunks of this size.
"""


class Moments(NamedTuple):
    """The weighted moments of each component, along a first axis."""

    mass: Array
    """The total weight of the component's rows."""
    centre: Array
    """The weighted mean of the rows, or of their statistic `Components.centres`."""
    spread: Any
    """A variance, a covariance or the like. It is `None` if the centre alone fixes a member, as for
    Poisson and Bernoulli components.
    """


class Components(eqx.Module):
    """The operations that EM needs of the components' family."""

    family: Any = eqx.field(static=True)
    is_product: bool = eqx.field(static=True)
    """Whether a row holds several independent observations, each with parameters of its own."""
    categories: int | None = eqx.field(static=True)
    """The number of outcomes of a categorical family, and otherwise `None`."""
    fixed: dict[str, Array]
    """The known parameters that all components share, such as `total_count`."""

    @property
    def support(self) -> Domain:
        """The set in which an observation must lie."""
        return support_of(self.family, self.fixed | {"categories": self.categories})

    @property
    def _is_gaussian(self) -> bool:
        """Whether rows are Gaussian vectors, which get faster formulas than `log_prob`."""
        return self.family is (Normal if self.is_product else MultivariateNormal)

    def dimension(self, row: jax.ShapeDtypeStruct, *, is_held: bool) -> int:
        """Return the number of free parameters of one component.

        `is_held` says that the user fixed the spread, which leaves only the centre.
        """
        return row.size if is_held else _dimension(self, row.shape)

    def min_rows(self, centre: Array) -> int:
        """Return the fewest rows that can give a spread that is not singular."""
        return 1 + (centre.shape[-1] if self.family is MultivariateNormal else 1)

    def centres(self, x: Array) -> Array:
        """Return the statistic of each row whose average is a component's centre."""
        if self.categories is None:
            return self.family.centre_of(x)
        return jax.nn.one_hot(x.astype(int), self.categories, dtype=x.dtype)

    def log_densities(self, members: Any) -> Callable[[Array], Array]:
        """Return the function from rows to their log-densities, along (member, row).

        Covariances are factorised here, once for all chunks of rows.
        """
        if not self._is_gaussian:
            return lambda x: _map_members(lambda p: p.log_prob(x), members, x)
        apply: Callable[[Array, Array], Array]
        if self.is_product:
            loc, scales, apply = members.entries.loc, members.entries.scale, jnp.multiply
            inverses = 1 / scales[..., None]
        else:
            loc, roots, apply = members.loc, jnp.linalg.cholesky(members.covariance), matmul
            scales = diagonal(roots)
            inverses = solve_lower(roots, identity_like(roots))
        constants = jnp.sum(jnp.log(scales) + LOG_2PI / 2, axis=1, keepdims=True)

        def of_rows(x: Array) -> Array:
            columns = x.T

            def squared_distances(member: tuple[Array, Array]) -> Array:
                mean, inverse_root = member
                return jnp.sum(apply(inverse_root, columns - mean) ** 2, 0)

            return -_map_members(squared_distances, (loc[..., None], inverses), x) / 2 - constants

        return of_rows

    def moments(self, x: Array, weights: Array) -> Moments:
        """Return each component's moments of the rows x, for weights along (component, row)."""
        centres = self.centres(x)
        mass, shares, centre = _weighted_centre(centres, weights)
        columns = centres.T

        def scatter(pair: tuple[Array, Array]) -> Any:
            if not self._is_gaussian:
                return self.family.scatter(centres, *pair)
            offsets = columns - pair[0][:, None]
            if self.is_product:
                return matmul(offsets**2, pair[1])
            return symmetric(matmul(pair[1] * offsets, offsets.T))

        return Moments(mass, centre, _map_members(scatter, (centre, shares), x))

    def merge(self, a: Moments, b: Moments) -> Moments:
        """Return the moments of the union of two sets of rows, for each component."""
        mass, centres, spreads = jax.tree.map(lambda *pair: jnp.stack(pair, axis=1), a, b)
        return jax.vmap(self._pool)(centres, spreads, mass)

    def members(self, centre: Array, spread: Any) -> Distribution:
        """Return the batch of distributions that have these centres and spreads."""
        p = self.family.at_centre_and_spread(centre, spread, **self.fixed)
        return Independent(p) if self.is_product else p

    def by_column(self, spread: Any) -> Any:
        """Return a spread without its correlations: for a covariance, its diagonal."""
        return spread.diagonal(0, -2, -1) if self.family is MultivariateNormal else spread

    def spread_of(self, columns: Any) -> Any:
        """Return the spread that has these values by column, and no correlations."""
        if self.family is not MultivariateNormal:
            return columns
        return columns[..., None] * jnp.eye(columns.shape[-1], dtype=columns.dtype)

    def resolution(self, centre: Array, floor: Array) -> Array:
        """Return, for each column, the spread that rounding alone can give to equal values.

        `floor` is the least spread that a component may have in each column.
        """
        if self.family not in (Normal, LogNormal, MultivariateNormal):
            return epsilon(floor) * floor
        return (64 * epsilon(centre)) ** 2 * (centre**2 + floor)

    def floored(self, spreads: Array, floor: Array) -> tuple[Array, Array]:
        """Return the likeliest spreads that are at least `floor`, and which had to be raised.

        For a covariance, the eigenvalues are raised to 1 in the units of `floor`.
        """
        if self.family is not MultivariateNormal:
            return jnp.maximum(spreads, floor), (spreads < floor).reshape(len(spreads), -1).any(1)

        def raised() -> Array:
            units = outer(jnp.sqrt(floor))
            values, axes = jnp.linalg.eigh(finite_part(spreads / units))
            lift = matmul(axes * jnp.maximum(1 - values, 0)[:, None], axes.mT)
            return spreads + units * symmetric(lift)

        # Cholesky fails where a covariance is below the floor, and is cheaper than eigenvalues.
        is_low = jnp.isnan(jnp.linalg.cholesky(spreads - self.spread_of(floor))).any((1, 2))
        return jax.lax.cond(is_low.any(), raised, lambda: spreads), is_low

    def _pool(self, centres: Array, spreads: Any, weights: Array) -> Moments:
        """Pool several groups' moments: the spread is that within them plus that between them."""
        mass, shares, centre = _weighted_centre(centres, weights)
        spread = self.family.scatter(centres, centre, shares)
        return Moments(mass, centre, None if spread is None else spread + average(spreads, shares))


def _map_members(function: Callable[[Any], Any], members: Any, x: Array) -> Any:
    """Map a function over members: vectorised if a copy of x for each fits the cache."""
    if len(jax.tree.leaves(members)[0]) * x.size <= 2 * CACHED_ENTRIES:
        return jax.vmap(function)(members)
    return jax.lax.map(function, members)


def _weighted_centre(centres: Array, weights: Array) -> tuple[Array, Array, Array]:
    """Return the total weight, the normalised weights and the weighted mean of `centres`.

    Without any weight the first row stands in, so that the centre is still a valid parameter.
    """
    mass = weights.sum(-1)
    shares = weights / or_one(mass)[..., None]
    first_only = (mass == 0)[..., None] * (jnp.arange(len(centres)) == 0)
    centre = jnp.tensordot(shares + first_only, centres, 1, precision="highest")
    return mass, shares, jnp.clip(centre, centres.min(0), centres.max(0))


@lazy_jit
def _dimension(components: Components, shape: tuple[int, ...]) -> int:
    """Return the number of natural parameters of one component, for rows of this shape."""
    _, centre, spread = components.moments(jnp.ones((1, *shape)), jnp.ones((1, 1)))
    return components.family.at_centre_and_spread(centre, spread, **components.fixed).natural.size
