"""The approximation q as a list of independent factors, and vectors that move all of them.

A factor is a batch of distributions or a mixture. Its *members* are the entries of the batch, or
the components of the mixture. A family's *rule* estimates one member's natural gradient by a
regression, and takes its step. The functions here apply it to all members at once. A tangent vector
is flat, and holds one `Part` for each factor.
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
from dualflat.distributions.validity import is_invalid_member
from dualflat.execution.policy import lazy_jit
from dualflat.inference.posteriors.rules import FactorRule, GaussianRule, Regression, rule_for
from dualflat.numerics.linalg import epsilon, matmul
from dualflat.numerics.line_search import backtrack

Factors = list[Distribution]
"""The independent factors of q."""
Point = list[Array]
"""A value for each factor."""
Part = tuple[Array, Array | None]
"""A factor's part of a tangent vector: a row for each member, and a mixture's change of logits."""

_MAX_LOGIT_STEP = 2
"""The most that a step changes a mixture's logit. With more, a component could lose its weight
before it has reached its mode.
"""


def family_of(p: Distribution) -> Any:
    """Return the batch of a factor's members: a mixture's components, or the factor itself."""
    return p.components if isinstance(p, Mixture) else p


def rule_of(p: Distribution) -> FactorRule:
    return rule_for(family_of(p))


def is_gaussian(p: Distribution) -> bool:
    """Whether a factor is a batch of Gaussians, and no mixture."""
    return not isinstance(p, Mixture) and isinstance(rule_of(p), GaussianRule)


def count_members(q: Iterable[Distribution]) -> int:
    return sum(math.prod(family_of(p).batch_shape) for p in q)


def has_coupled_means(q: Factors) -> bool:
    """Whether q has several Gaussian members, whose means then take joint Newton steps."""
    return count_members(filter(is_gaussian, q)) > 1


def needs_newton(q: Factors) -> bool:
    """Whether q can have ridges that the steps do not follow: several members, not all Gaussian."""
    return not all(map(is_gaussian, q)) and count_members(q) > 1


def sample_pairs(q: Factors, key: Array, pairs: int) -> Point:
    """Return independent draws from q, with first axes (pairs, 2)."""
    keys = jax.random.split(key, len(q))
    return [p.sample(key, (pairs, 2)) for p, key in zip(q, keys, strict=True)]


def log_density(q: Factors, draws: Point) -> Array:
    """Return log q at draws that have two leading axes."""
    terms = [p.log_density(x.astype(p.dtype)) for p, x in zip(q, draws, strict=True)]
    return jnp.stack([a.sum(range(2, a.ndim)) for a in terms]).sum(0)


def members(p: Distribution, label: Any = None) -> Any:
    """Return a factor's members along one axis, or only the component that `label` names."""
    if isinstance(p, Mixture):
        return jax.tree.map(lambda a: a if label is None else a[label][None], p.components)
    return jax.tree.map(lambda a: a.reshape(-1, *a.shape[len(p.batch_shape) :]), p)


def draw(p: Distribution, label: Any, key: Array, pairs: int) -> tuple[Array, Any]:
    """Return pairs of draws and the `source` for `regress`. `label` picks a mixture's component."""
    x, source = rule_of(p).draw(members(p, label), key, pairs)
    return x.reshape(pairs, 2, *p.batch_shape, *p.event_shape), source


def regress(p: Distribution, label: Any, source: Any, f: Array, gradients: Any) -> Regression:
    """Return the regression of f = log p − log q for each member and each half of the draws."""
    source = jax.tree.map(lambda a: a.reshape(len(a), 2, -1, *a.shape[2:]), source)
    if gradients is not None:
        gradients = gradients.reshape(2, len(f) // 2, 2, -1, *p.event_shape)
    over_halves = jax.vmap(rule_of(p).regress, (None, 0, 0, 0))
    over_members = jax.vmap(over_halves, (0, 0, None, 3))
    return over_members(members(p, label), source, f.reshape(2, -1, 2), gradients)


def solve(p: Distribution, regression: Regression, means: Array) -> tuple[Part, Part, Array, Part]:
    """Solve a factor's regressions: return the fields of a `Solution`, with vectors as parts.

    Both arguments have a first axis for the mixture's component. `means` holds the mean of f over
    each half of the draws, which gives the gradient for a mixture's logits.
    """
    flat = jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), regression)
    gradients, errors, controls, samples = jax.vmap(rule_of(p).solve)(flat)
    if not isinstance(p, Mixture):
        return (gradients, None), (errors, None), controls.sum(), (samples, None)
    values, value_errors = means.mean(1) - controls, (means[:, 0] - means[:, 1]) / 2
    values, value_errors = (a - matmul(p.weights, a) for a in (values, value_errors))
    control_variate = matmul(p.weights, controls)
    return (gradients, values), (errors, value_errors), control_variate, (samples, values)


def _narrowing_part(p: Distribution) -> Part:
    """Return a factor's part of `narrowing`. It also serves as the template of a `Part`."""
    logits = jnp.zeros_like(p.weights) if isinstance(p, Mixture) else None
    return jax.vmap(rule_of(p).narrowing)(members(p)), logits


@lazy_jit
def narrowing(q: Factors) -> Array:
    """Return the step that makes every Gaussian member ten times as narrow."""
    return ravel_pytree(list(map(_narrowing_part, q)))[0]


@lazy_jit
def free_entries(q: Factors, smooth_only: bool) -> Array:
    """Return 1 for each entry of a vector in which finite differences can measure curvature.

    That leaves out rare outcomes, and with `smooth_only` all discrete factors and mixture weights.
    """

    def of_factor(p: Distribution) -> Part:
        rule, logits = rule_of(p), _narrowing_part(p)[1]
        rows = jax.vmap(rule.is_common)(members(p)) & (rule.is_smooth or not smooth_only)
        return rows.astype(p.dtype), None if logits is None else logits + (not smooth_only)

    return ravel_pytree(list(map(of_factor, q)))[0]


def split(q: Factors, v: Array) -> list[Part]:
    """Cut a flat tangent vector into a part for each factor."""
    return ravel_pytree(list(map(_narrowing_part, q)))[1](v)


def metric(q: Factors) -> Array:
    """Return the diagonal of the Fisher metric: 1, or the weight of an entry's component."""
    ones = [jnp.ones_like(rows) for rows, _ in map(_narrowing_part, q)]
    parts = [
        (p.weights[:, None] * rows, p.weights) if isinstance(p, Mixture) else rows
        for p, rows in zip(q, ones, strict=True)
    ]
    return ravel_pytree(parts)[0]


def move(q: Factors, v: Array) -> tuple[Factors, Array]:
    """Return q after the step v, and whether any member's step had to be shortened."""
    coupled = has_coupled_means(q)
    moved = [_move_factor(p, *part, coupled) for p, part in zip(q, split(q, v), strict=True)]
    return [p for p, _ in moved], jnp.stack([short.any() for _, short in moved]).any()


def _move_factor(
    p: Distribution, rows: Array, logits: Array | None, coupled: bool
) -> tuple[Distribution, Array]:
    """Return one factor after its part of a step, and which of its members were shortened."""
    moved, short = move_members(members(p), rows, is_shift=coupled and is_gaussian(p))
    if not isinstance(p, Mixture):
        return jax.tree.map(lambda a, b: a.reshape(b.shape), moved, p), short
    logits = jnp.log(p.weights) + jnp.clip(logits, -_MAX_LOGIT_STEP, _MAX_LOGIT_STEP)
    weights = jax.nn.softmax(jnp.maximum(logits, math.log(epsilon(logits))))
    return eqx.tree_at(lambda p: (p.weights, p.components), p, (weights, moved)), short


def move_members(each: Any, rows: Array, *, is_shift: bool) -> tuple[Distribution, Array]:
    """Return a batch with each member moved by its row, and which steps were shortened.

    With `is_shift`, a row changes a Gaussian's mean directly, and not its natural parameters.
    """
    plainly = partial(rule_for(each).move, is_shift=is_shift)
    return jax.vmap(partial(_move_inside, plainly))(each, rows)


def widened(p: Distribution, factor: Array) -> Distribution:
    """Return p with each member about `factor` times as wide."""
    wide = rule_of(p).widened(family_of(p), factor)
    return eqx.tree_at(lambda p: p.components, p, wide) if isinstance(p, Mixture) else wide


def _move_inside(move: Callable[..., Any], p: Distribution, v: Array) -> tuple[Distribution, Array]:
    """Move one member. A step that leaves the family is halved until valid, then cut by 10%."""
    moved = jax.jit(lambda size: move(p, size * v))  # So that it is traced only once.
    size = backtrack(lambda size: ~is_invalid_member(moved(size)), jnp.ones((), v.dtype), least=0)
    return moved(jnp.where(size < 1, 0.9 * size, size)), size < 1
