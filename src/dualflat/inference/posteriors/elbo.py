"""Monte Carlo estimates of the evidence lower bound (ELBO) and of its natural gradient.

Draws come in numbered blocks, each with a key of its own, so that the same draws can be used again
at another q (common random numbers). The spread among blocks gives the standard error. The
approximation q is a list of independent factors, whose *members* are the entries of a batch or the
components of a mixture. A factor's natural gradient is a regression of log p − log q on its scores.
"""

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
"""The fewest blocks that may declare convergence. Fewer would give no usable standard error."""
ROUNDING = 1000
"""The error to allow for in a log-density, which is a long sum, in units of its last place."""
_LEAST_PAIRS = 32
"""The fewest pairs of draws in a block. More make early steps surer, and slower."""
_HESSIAN_PAIRS = 4
"""The pairs of draws in a Hessian-vector product. Few will do, as each step is checked."""
_MAX_PRODUCTS = 200
"""The most conjugate gradient iterations in a Newton step. It trades a step's cost for its gain."""


class Draws(NamedTuple):
    """A range of blocks of draws. At fixed draws, the estimates are smooth functions of q."""

    first: Array
    """The number of the first block."""
    blocks: Array
    """How many blocks there are."""

    def following(self, blocks: Array | int) -> "Draws":
        """Return the range of this many blocks that begins where this one ends."""
        return Draws(self.first + self.blocks, namespace(self.first).int32(blocks))


class Estimate(NamedTuple):
    """The ELBO and its natural gradient at q, as estimated from `draws`."""

    q: Factors
    draws: Draws
    was_shortened: Array
    """Whether the step to q was cut short, to stay in the family."""
    elbo: Array
    error: Array
    """The standard error of `elbo`."""
    control_variate: Array
    """A part of `elbo` whose expectation is 0."""
    gradient: Array
    """The natural gradient, as one flat vector for all factors."""
    sample_gradient: Array
    """The gradient for a q with the draws' moments. Newton's method does not magnify its noise."""
    metric: Array
    """The diagonal of the Fisher metric, for such flat vectors."""
    noise: Array
    """The gradient's Monte Carlo error, in nats: half its squared length in the metric."""

    @property
    def predicted_increase(self) -> Array:
        """The ELBO's increase over a full step, if the metric were the Hessian."""
        return (self.metric * self.gradient**2).sum() / 2

    @property
    def is_finite(self) -> Array:
        return namespace(self.elbo).isfinite(self.elbo + self.noise + self.predicted_increase)

    def increase_over(self, before: "Estimate") -> Array:
        """Return the ELBO's increase since an estimate from the same draws."""
        # A control variate from a gradient that is off by a standard deviation would add noise.
        is_quiet = (before.noise < 1) & (self.noise < 1)
        return self.elbo - before.elbo - is_quiet * (self.control_variate - before.control_variate)


class Elbo(eqx.Module):
    """The ELBO of a target, as a function of q and of a range of draws."""

    target: Target
    key: Array
    dtype: jnp.dtype = eqx.field(static=True)

    @row_kernel
    def after_step(self, q: Factors, v: Array, draws: Draws) -> Estimate:
        """Move q by the vector v, and return the estimate there. With v = 0, that is at q."""
        q, was_shortened = members.move(q, v)
        of_block = jax.jit(partial(self._of_block, q, self.target.anchor(q)))

        def include(index: Array, carry: tuple[Any, Array, Array]) -> tuple[Any, Array, Array]:
            """Add one block to the regressions, and by Welford's update to the ELBO's moments."""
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
        solved = [members.solve(p, *factor_sums) for p, factor_sums in zip(q, sums, strict=True)]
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

    def newton_means(
        self, q: Factors, v: Array, damping: Array, draws: Draws
    ) -> tuple[Array, Array]:
        """Replace the entries of v for the Gaussian means by a damped Newton step.

        The metric has no terms between factors, so the natural gradient alone would crawl along a
        ridge. The second result is a direction of negative curvature if conjugate gradients met
        one, and otherwise 0. With fewer than two Gaussian members, v stays as it is.
        """
        if not members.has_coupled_means(q):
            return v, namespace(v).zeros_like(v)
        return self._newton_means(q, v, damping, draws)

    @row_kernel
    def _newton_means(
        self, q: Factors, v: Array, damping: Array, draws: Draws
    ) -> tuple[Array, Array]:
        parts = members.split(q, v)
        key = jax.random.fold_in(self.key, draws.first)
        sizes = {i: math.prod(p.event_shape) for i, p in enumerate(q) if is_gaussian(p)}
        x = [x for x, _ in _draw(q, [0] * len(q), key, _HESSIAN_PAIRS)]
        gradient, unravel = ravel_pytree({i: parts[i][0][:, :size] for i, size in sizes.items()})
        anchor = self.target.anchor(q)

        def stretch(u: Array) -> dict[int, Array]:
            """Convert a change of the means from standard deviations to the unknowns' units."""
            each: Any = {i: (rule_of(q[i]), members.members(q[i])) for i in sizes}
            return {
                i: jax.vmap(each[i][0].stretch)(each[i][1], part).reshape(q[i].mean.shape)
                for i, part in unravel(u).items()
            }

        def mean_gradient(u: Array) -> Array:
            """Return the mean gradient of log p in u, with the draws shifted by u."""
            moved = [a + stretch(u).get(i, 0) for i, a in enumerate(x)]
            gradients = self.target.evaluate(moved, key, anchor)[1]
            means = {i: gradients[i].mean((0, 1)) for i in sizes}
            return jax.linear_transpose(stretch, u)(means)[0]

        # A solve that is cut short still leads uphill, and the step is checked.
        newton = conjugate_gradient(
            lambda u: (damping + epsilon(u)) * u - directional(mean_gradient, u)(jnp.zeros_like(u)),
            gradient,
            lambda residual: residual,
            tolerance=solve_tolerance(v),
            max_steps=_MAX_PRODUCTS,
        )

        def with_means(parts: list[members.Part], u: Array) -> Array:
            """Return the flat vector of these parts, with u as its entries for the means."""
            for i, part in unravel(u).items():
                parts[i] = parts[i][0].at[:, : sizes[i]].set(part), None
            return ravel_pytree(parts)[0]

        negative = jnp.where(newton.is_indefinite, newton.direction, 0)
        return with_means(parts, newton.solution), with_means(members.split(q, 0 * v), negative)

    def _of_block(self, q: Factors, anchor: Any, key: Array) -> tuple[list[Any], Array]:
        """Return each factor's regression sums and the ELBO's estimate, from one block of draws.

        Mixtures are sampled by strata: one for each choice of a component in every mixture.
        `anchor` is the expansion point of the minibatches' control variate, if any.
        """
        weights = [p.weights if isinstance(p, Mixture) else jnp.ones(1, self.dtype) for p in q]
        strata = np.indices([len(w) for w in weights]).reshape(len(q), -1).T
        pairs = pairs_per_block(q)

        def of_stratum(key: Array, labels: Any) -> tuple[list[Any], Array]:
            """Return one stratum's terms, weighted by the probability of its components."""
            x, sources = map(list, zip(*_draw(q, labels, key, pairs), strict=True))
            log_q = self.target.with_gradients(partial(members.log_density, q))(x)
            f, gradients = jax.tree.map(jnp.subtract, self.target.evaluate(x, key, anchor), log_q)
            shares = jnp.stack([w[label] for w, label in zip(weights, labels, strict=True)])
            sums, halves = [], f.reshape(2, -1).mean(1)
            for i, p in enumerate(q):
                statistics = members.regress(p, labels[i], sources[i], f, gradients[i]), halves
                share = jnp.delete(shares, i).prod() * (np.arange(len(weights[i])) == labels[i])
                sums.append(jax.tree.map(partial(_outer_product, share), statistics))
            return sums, shares.prod() * f.mean()

        if len(strata) == 1:
            return of_stratum(key, strata[0])
        each = jax.lax.map(lambda a: of_stratum(*a), (jax.random.split(key, len(strata)), strata))
        return jax.tree.map(lambda a: a.sum(0), each)


def pairs_per_block(q: Factors) -> int:
    """Return the pairs of draws in a block. It is even, so that two halves can be compared."""
    return 2 * -(-max(_LEAST_PAIRS, *(rule_of(p).least_pairs(family_of(p)) for p in q)) // 2)


def _outer_product(v: Array, a: Array) -> Array:
    return v.reshape(-1, *[1] * a.ndim) * a


def _draw(q: Factors, labels: Any, key: Array, pairs: int) -> list[tuple[Array, Any]]:
    """Draw pairs from each factor, and for a mixture from the component that its label names."""
    keys = [key] if len(q) == 1 else jax.random.split(key, len(q))
    return [members.draw(*each, pairs) for each in zip(q, labels, keys, strict=True)]
