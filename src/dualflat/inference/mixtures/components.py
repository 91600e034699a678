"""The components of a mixture, in the coordinates where fitting them is averaging."""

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
"""About as many numbers as stay in a processor's cache."""


class Moments(NamedTuple):
    """Expectation parameters as a centre and a spread, which do not cancel as raw moments do."""

    mass: Array
    centre: Array
    spread: Any


class Components(eqx.Module):
    family: Any = eqx.field(static=True)
    is_product: bool = eqx.field(static=True)
    """Whether a row holds several independent observations, each with parameters of its own."""
    categories: int | None = eqx.field(static=True)
    fixed: dict[str, Array]

    @property
    def support(self) -> Domain:
        return support_of(self.family, self.fixed | {"categories": self.categories})

    @property
    def _is_gaussian(self) -> bool:
        """Normal vectors have formulas of their own here, which vectorise along the rows."""
        return self.family is (Normal if self.is_product else MultivariateNormal)

    def dimension(self, row: jax.ShapeDtypeStruct, *, is_held: bool) -> int:
        """The number of free parameters of one component."""
        return row.size if is_held else _dimension(self, row.shape)

    def fewest_rows(self, centre: Array) -> int:
        """How many it takes for a spread that is not singular."""
        return 1 + (centre.shape[-1] if self.family is MultivariateNormal else 1)

    def centres(self, x: Array) -> Array:
        if self.categories is None:
            return self.family.centre_of(x)
        return jax.nn.one_hot(x.astype(int), self.categories, dtype=x.dtype)

    def log_densities(self, members: Any) -> Callable[[Array], Array]:
        """Return the function from rows of data to their log-densities.

        Its matrix has a row for each member, and factorisations are made only once.
        """
        if not self._is_gaussian:
            return lambda x: _each(lambda p: p.log_prob(x), members, x)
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
            columns, factors = x.T, (loc[..., None], inverses)
            squares = _each(lambda f: jnp.sum(apply(f[1], columns - f[0]) ** 2, 0), factors, x)
            return -squares / 2 - constants

        return of_rows

    def moments(self, x: Array, weights: Array) -> Moments:
        """Return the weighted moments for each row of weights."""
        centres = self.centres(x)
        mass, shares, centre = _average(centres, weights)
        columns = centres.T

        def scatter(pair: tuple[Array, Array]) -> Any:
            if not self._is_gaussian:
                return self.family.scatter(centres, *pair)
            offsets = columns - pair[0][:, None]
            if self.is_product:
                return matmul(offsets**2, pair[1])
            return symmetric(matmul(pair[1] * offsets, offsets.T))

        return Moments(mass, centre, _each(scatter, (centre, shares), x))

    def merge(self, a: Moments, b: Moments) -> Moments:
        mass, centres, spreads = jax.tree.map(lambda *pair: jnp.stack(pair, axis=1), a, b)
        return jax.vmap(self._pool)(centres, spreads, mass)

    def members(self, centre: Array, spread: Any) -> Distribution:
        p = self.family.at_centre_and_spread(centre, spread, **self.fixed)
        return Independent(p) if self.is_product else p

    def by_column(self, spread: Any) -> Any:
        """A spread without its correlations."""
        return spread.diagonal(0, -2, -1) if self.family is MultivariateNormal else spread

    def spread_of(self, columns: Any) -> Any:
        """The inverse of `by_column`."""
        if self.family is not MultivariateNormal:
            return columns
        return columns[..., None] * jnp.eye(columns.shape[-1], dtype=columns.dtype)

    def resolution(self, centre: Array, floor: Array) -> Array:
        """Return, for each column, the spread that rounding alone can give to ties."""
        if self.family not in (Normal, LogNormal, MultivariateNormal):
            return epsilon(floor) * floor
        return (64 * epsilon(centre)) ** 2 * (centre**2 + floor)

    def floored(self, spreads: Array, floor: Array) -> tuple[Array, Array]:
        """The likeliest spreads that are at least `floor` by column, and which ones were raised."""
        if self.family is not MultivariateNormal:
            return jnp.maximum(spreads, floor), (spreads < floor).reshape(len(spreads), -1).any(1)

        def raised() -> Array:
            units = outer(jnp.sqrt(floor))
            values, axes = jnp.linalg.eigh(finite_part(spreads / units))
            lift = matmul(axes * jnp.maximum(1 - values, 0)[:, None], axes.mT)
            return spreads + units * symmetric(lift)

        is_low = jnp.isnan(jnp.linalg.cholesky(spreads - self.spread_of(floor))).any((1, 2))
        return jax.lax.cond(is_low.any(), raised, lambda: spreads), is_low

    def divergences(self, centres: Array, seed: Array, units: Any) -> Array:
        """The family's Bregman divergence from each centre to one, in units given by column."""
        if self.family is MultivariateNormal:
            return jnp.sum((centres.T - seed[:, None]) ** 2 / units[:, None], axis=0)
        if units is None:
            seeds = jnp.broadcast_to(seed, centres.shape)
            return self.members(centres, None).kl_to(self.members(seeds, None))
        each = jax.vmap(lambda c: self.family.scatter(c[None], seed, jnp.ones(1, seed.dtype)))
        return (each(centres) / units).reshape(len(centres), -1).sum(1)

    def _pool(self, centres: Array, spreads: Any, weights: Array) -> Moments:
        mass, shares, centre = _average(centres, weights)
        spread = self.family.scatter(centres, centre, shares)
        return Moments(mass, centre, None if spread is None else spread + average(spreads, shares))


def _each(function: Callable[[Any], Any], members: Any, x: Array) -> Any:
    """Map over components: all at once, if a copy of the rows for each stays in the cache."""
    if len(jax.tree.leaves(members)[0]) * x.size <= 2 * CACHED_ENTRIES:
        return jax.vmap(function)(members)
    return jax.lax.map(function, members)


def _average(centres: Array, weights: Array) -> tuple[Array, Array, Array]:
    """The mass, the shares and the centre, which is still a valid one if there is no mass."""
    mass = weights.sum(-1)
    shares = weights / or_one(mass)[..., None]
    first_only = (mass == 0)[..., None] * (jnp.arange(len(centres)) == 0)
    centre = jnp.tensordot(shares + first_only, centres, 1, precision="highest")
    return mass, shares, jnp.clip(centre, centres.min(0), centres.max(0))


@lazy_jit
def _dimension(components: Components, shape: tuple[int, ...]) -> int:
    _, centre, spread = components.moments(jnp.ones((1, *shape)), jnp.ones((1, 1)))
    return components.family.at_centre_and_spread(centre, spread, **components.fixed).natural.size
