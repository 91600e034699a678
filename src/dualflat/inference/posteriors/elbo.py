"""The evidence lower bound and its natural gradient, estimated from blocks of draws."""

import math
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from dualflat.data.rows import row_kernel
from dualflat.distributions import Mixture
from dualflat.inference.posteriors import members
from dualflat.inference.posteriors.members import Factors, family_of, is_gaussian, rule_of
from dualflat.inference.posteriors.target import Target
from dualflat.numerics.derivatives import directional
from dualflat.numerics.krylov import conjugate_gradient
from dualflat.numerics.linalg import epsilon, namespace
from dualflat.numerics.tolerances import solve_tolerance

FINAL_BLOCKS = 16
"""The fewest by which q is judged. Fewer would give no usable standard error."""
ROUNDING = 1000
"""The error to allow for in a log-density, which is a long sum, in units of its last place."""
_LEAST_PAIRS = 32
_CURVATURE_PAIRS = 4
_MAX_PRODUCTS = 200


class Draws(NamedTuple):
    """Which draws to use. The same ones at each q make the estimate a smooth function of q."""

    first: Array
    """The number of the first block."""
    blocks: Array

    def following(self, blocks: Array | int) -> "Draws":
        return Draws(self.first + self.blocks, namespace(self.first).int32(blocks))


class Estimate(NamedTuple):
    """What some draws tell of q."""

    q: Factors
    draws: Draws
    was_shortened: Array
    """Whether the step to q was cut short, to stay in the family."""
    elbo: Array
    error: Array
    control_variate: Array
    gradient: Array
    sample_gradient: Array
    """These three are as in `Solution`."""
    metric: Array
    noise: Array
    """The KL divergence that the error of the gradient amounts to."""

    @property
    def predicted_increase(self) -> Array:
        """The ELBO's increase over a full step, if the metric were the Hessian."""
        return (self.metric * self.gradient**2).sum() / 2

    @property
    def is_finite(self) -> Array:
        return namespace(self.elbo).isfinite(self.elbo + self.noise + self.predicted_increase)

    def increase_over(self, before: "Estimate") -> Array:
        # A control variate from a gradient that is off by a standard deviation would add noise.
        is_quiet = (before.noise < 1) & (self.noise < 1)
        return self.elbo - before.elbo - is_quiet * (self.control_variate - before.control_variate)


class Elbo(eqx.Module):
    target: Target
    key: Array
    dtype: jnp.dtype = eqx.field(static=True)

    @row_kernel
    def after_step(self, q: Factors, v: Array, draws: Draws) -> Estimate:
        """The estimate where a step leads."""
        q, was_shortened = members.move(q, v)
        of_block = jax.jit(partial(self._of_block, q, self.target.anchor(q)))

        def include(index: Array, carry: tuple[Any, Array, Array]) -> tuple[Any, Array, Array]:
            total, mean, squares = carry
            sums, value = of_block(jax.random.fold_in(self.key, draws.first + index))
            total = jax.tree.map(lambda t, a: t + a / count, total, sums)
            offset = value - mean
            return total, mean + offset / (index + 1), squares + offset**2 * index / (index + 1)

        count = draws.blocks
        zero = jnp.zeros((), self.dtype)
        metric = members.metric(q)
        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(of_block, self.key)[0])
        sums, elbo, squares = jax.lax.fori_loop(0 * count, count, include, (blank, zero, zero))
        solved = [members.solve(p, *own) for p, own in zip(q, sums, strict=True)]
        gradient, error, controls, sample = (ravel_pytree(a)[0] for a in zip(*solved, strict=True))
        return Estimate(
            q=q,
            draws=draws,
            was_shortened=was_shortened,
            elbo=elbo,
            error=jnp.sqrt(squares / count / (count - 1)),
            control_variate=controls.sum(),
            gradient=gradient,
            sample_gradient=sample,
            metric=metric,
            noise=jnp.sum(metric * error**2) / 2,
        )

    @row_kernel
    def newton_means(
        self, q: Factors, v: Array, damping: Array, draws: Draws
    ) -> tuple[Array, Array]:
        """v with Newton's step for the Gaussian means, and a direction of negative curvature or 0.

        The metric has no terms between factors, so by itself it would crawl along a ridge.
        """
        parts = members.split(q, v)
        key = jax.random.fold_in(self.key, draws.first)
        sizes = {i: math.prod(p.event_shape) for i, p in enumerate(q) if is_gaussian(p)}
        x = [x for x, _ in _draw(q, [0] * len(q), key, _CURVATURE_PAIRS)]
        gradient, unravel = ravel_pytree({i: parts[i][0][:, :size] for i, size in sizes.items()})
        anchor = self.target.anchor(q)

        def stretch(u: Array) -> dict[int, Array]:
            each: Any = {i: (rule_of(q[i]), members.members(q[i])) for i in sizes}
            return {
                i: jax.vmap(each[i][0].stretch)(each[i][1], part).reshape(q[i].mean.shape)
                for i, part in unravel(u).items()
            }

        def slope(u: Array) -> Array:
            moved = [a + stretch(u).get(i, 0) for i, a in enumerate(x)]
            slopes = self.target.evaluate(moved, key, anchor)[1]
            return jax.linear_transpose(stretch, u)({i: slopes[i].mean((0, 1)) for i in sizes})[0]

        # A solve that is cut short still leads uphill, and the step is checked.
        found = conjugate_gradient(
            lambda u: (damping + epsilon(u)) * u - directional(slope, u)(jnp.zeros_like(u)),
            gradient,
            lambda residual: residual,
            tolerance=solve_tolerance(v),
            max_steps=_MAX_PRODUCTS,
        )

        def with_means(parts: list[members.Part], u: Array) -> Array:
            for i, part in unravel(u).items():
                parts[i] = parts[i][0].at[:, : sizes[i]].set(part), None
            return ravel_pytree(parts)[0]

        negative = jnp.where(found.is_indefinite, found.direction, 0)
        return with_means(parts, found.solution), with_means(members.split(q, 0 * v), negative)

    def _of_block(self, q: Factors, anchor: Any, key: Array) -> tuple[list[Any], Array]:
        """A mixture is drawn from one component at a time. Each choice of them is a stratum."""
        weights = [p.weights if isinstance(p, Mixture) else jnp.ones(1, self.dtype) for p in q]
        strata = np.indices([len(w) for w in weights]).reshape(len(q), -1).T
        pairs = pairs_per_block(q)

        def of_stratum(key: Array, labels: Any) -> tuple[list[Any], Array]:
            x, sources = map(list, zip(*_draw(q, labels, key, pairs), strict=True))
            own = self.target.with_slopes(partial(members.log_density, q))(x)
            f, slopes = jax.tree.map(jnp.subtract, self.target.evaluate(x, key, anchor), own)
            shares = jnp.stack([w[label] for w, label in zip(weights, labels, strict=True)])
            sums, halves = [], f.reshape(2, -1).mean(1)
            for i, p in enumerate(q):
                found = members.regress(p, labels[i], sources[i], f, slopes[i]), halves
                share = jnp.delete(shares, i).prod() * (np.arange(len(weights[i])) == labels[i])
                sums.append(jax.tree.map(partial(_outer, share), found))
            return sums, shares.prod() * f.mean()

        if len(strata) == 1:
            return of_stratum(key, strata[0])
        each = jax.lax.map(lambda a: of_stratum(*a), (jax.random.split(key, len(strata)), strata))
        return jax.tree.map(lambda a: a.sum(0), each)


def pairs_per_block(q: Factors) -> int:
    """An even number, so that a block has two halves to compare."""
    return 2 * -(-max(_LEAST_PAIRS, *(rule_of(p).least_pairs(family_of(p)) for p in q)) // 2)


def _outer(v: Array, a: Array) -> Array:
    return v.reshape(-1, *[1] * a.ndim) * a


def _draw(q: Factors, labels: Any, key: Array, pairs: int) -> list[tuple[Array, Any]]:
    keys = [key] if len(q) == 1 else jax.random.split(key, len(q))
    return [members.draw(*each, pairs) for each in zip(q, labels, keys, strict=True)]
