"""A variational family as a list of factors, and its rules applied to all their members at once.

A factor's part of a tangent vector has a row for each member of its batch. For a mixture, it has a
row for each component, and then an entry for each weight.
"""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from dualflat.distributions import Distribution, Mixture
from dualflat.distributions.validity import is_poisoned
from dualflat.execution.policy import lazy_jit
from dualflat.inference.posteriors.rules import FactorRule, GaussianRule, Regression, rule_for
from dualflat.numerics.linalg import epsilon, matmul
from dualflat.numerics.line_search import backtrack

Factors = list[Distribution]
Point = list[Array]
"""A value for each factor."""
Part = tuple[Array, Array | None]

_MAX_LOGIT_STEP = 2  # So that a component does not lose its weight before it has found its place.


def family_of(p: Distribution) -> Any:
    return p.components if isinstance(p, Mixture) else p


def rule_of(p: Distribution) -> FactorRule:
    return rule_for(family_of(p))


def is_gaussian(p: Distribution) -> bool:
    return not isinstance(p, Mixture) and isinstance(rule_of(p), GaussianRule)


def count_members(q: Iterable[Distribution]) -> int:
    return sum(math.prod(family_of(p).batch_shape) for p in q)


def is_coupled(q: Factors) -> bool:
    """Whether there are several Gaussian members, whose means then move together."""
    return count_members(filter(is_gaussian, q)) > 1


def needs_newton(q: Factors) -> bool:
    """Whether there are several members, and not only those Gaussians that the steps couple."""
    return not all(map(is_gaussian, q)) and count_members(q) > 1


def sample_pairs(q: Factors, key: Array, pairs: int) -> Point:
    keys = jax.random.split(key, len(q))
    return [p.sample(key, (pairs, 2)) for p, key in zip(q, keys, strict=True)]


def log_density(q: Factors, draws: Point) -> Array:
    terms = [p.log_density(x.astype(p.dtype)) for p, x in zip(q, draws, strict=True)]
    return jnp.stack([a.sum(range(2, a.ndim)) for a in terms]).sum(0)


def members(p: Distribution, label: Any = None) -> Any:
    """Return the members of a batch, or a mixture's components, along one axis.

    A label picks a component.
    """
    if isinstance(p, Mixture):
        return jax.tree.map(lambda a: a if label is None else a[label][None], p.components)
    return jax.tree.map(lambda a: a.reshape(-1, *a.shape[len(p.batch_shape) :]), p)


def draw(p: Distribution, label: Any, key: Array, pairs: int) -> tuple[Array, Any]:
    """Pairs of draws, and what `regress` needs to know of how they were made."""
    x, source = rule_of(p).draw(members(p, label), key, pairs)
    return x.reshape(pairs, 2, *p.batch_shape, *p.event_shape), source


def regress(p: Distribution, label: Any, source: Any, f: Array, slopes: Any) -> Regression:
    """For each member, and each half of the pairs."""
    source = jax.tree.map(lambda a: a.reshape(len(a), 2, -1, *a.shape[2:]), source)
    slopes = None if slopes is None else slopes.reshape(2, len(f) // 2, 2, -1, *p.event_shape)
    of_member = jax.vmap(rule_of(p).regress, (None, 0, 0, 0))
    return jax.vmap(of_member, (0, 0, None, 3))(
        members(p, label), source, f.reshape(2, -1, 2), slopes
    )


def solve(p: Distribution, regression: Regression, means: Array) -> tuple[Part, Part, Array, Part]:
    """A `Solution` for a factor, from sums whose first axis is the component."""
    flat = jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), regression)
    gradients, errors, controls, samples = jax.vmap(rule_of(p).solve)(flat)
    if not isinstance(p, Mixture):
        return (gradients, None), (errors, None), controls.sum(), (samples, None)
    values, gaps = means.mean(1) - controls, (means[:, 0] - means[:, 1]) / 2
    values, gaps = (a - matmul(p.weights, a) for a in (values, gaps))
    return (gradients, values), (errors, gaps), matmul(p.weights, controls), (samples, values)


def _narrowing(p: Distribution) -> Part:
    logits = jnp.zeros_like(p.weights) if isinstance(p, Mixture) else None
    return jax.vmap(rule_of(p).narrowing)(members(p)), logits


@lazy_jit
def narrowing(q: Factors) -> Array:
    return ravel_pytree(list(map(_narrowing, q)))[0]


@lazy_jit
def free_entries(q: Factors, smooth_only: bool) -> Array:
    """1 where fixed draws give the ELBO a Hessian, and 0 elsewhere."""

    def of_factor(p: Distribution) -> Part:
        rule, logits = rule_of(p), _narrowing(p)[1]
        rows = jax.vmap(rule.is_common)(members(p)) & (rule.is_smooth or not smooth_only)
        return rows.astype(p.dtype), None if logits is None else logits + (not smooth_only)

    return ravel_pytree(list(map(of_factor, q)))[0]


def split(q: Factors, v: Array) -> list[Part]:
    return ravel_pytree(list(map(_narrowing, q)))[1](v)


def metric(q: Factors) -> Array:
    """A diagonal: 1, or the weight of the mixture component that an entry belongs to."""
    ones = [jnp.ones_like(rows) for rows, _ in map(_narrowing, q)]
    parts = [
        (p.weights[:, None] * rows, p.weights) if isinstance(p, Mixture) else rows
        for p, rows in zip(q, ones, strict=True)
    ]
    return ravel_pytree(parts)[0]


def move(q: Factors, v: Array) -> tuple[Factors, Array]:
    """Where a step leads, and whether it had to be shortened."""
    moved = [_move(p, *part, is_coupled(q)) for p, part in zip(q, split(q, v), strict=True)]
    return [p for p, _ in moved], jnp.stack([short.any() for _, short in moved]).any()


def _move(
    p: Distribution, rows: Array, logits: Array | None, coupled: bool
) -> tuple[Distribution, Array]:
    moved, short = move_members(members(p), rows, is_shift=coupled and is_gaussian(p))
    if not isinstance(p, Mixture):
        return jax.tree.map(lambda a, b: a.reshape(b.shape), moved, p), short
    logits = jnp.log(p.weights) + jnp.clip(logits, -_MAX_LOGIT_STEP, _MAX_LOGIT_STEP)
    weights = jax.nn.softmax(jnp.maximum(logits, math.log(epsilon(logits))))
    return eqx.tree_at(lambda p: (p.weights, p.components), p, (weights, moved)), short


def move_members(each: Any, rows: Array, *, is_shift: bool) -> tuple[Distribution, Array]:
    plainly = partial(rule_for(each).move, is_shift=is_shift)
    return jax.vmap(partial(_move_inside, plainly))(each, rows)


def widened(p: Distribution, factor: Array) -> Distribution:
    """Return the distribution with each member about so many times as wide."""
    wide = rule_of(p).widened(family_of(p), factor)
    return eqx.tree_at(lambda p: p.components, p, wide) if isinstance(p, Mixture) else wide


def _move_inside(move: Callable[..., Any], p: Distribution, v: Array) -> tuple[Distribution, Array]:
    """A step that leaves the family is halved until it does not, and then cut by a tenth."""
    moved = jax.jit(lambda size: move(p, size * v))  # So that it is traced only once.
    size = backtrack(lambda size: ~is_poisoned(moved(size)), jnp.ones((), v.dtype), least=0)
    return moved(jnp.where(size < 1, 0.9 * size, size)), size < 1
