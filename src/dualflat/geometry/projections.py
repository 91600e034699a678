"""Information projections onto the flat submanifolds of a dually flat space.

The e- and m-projections, the Bregman projection and maximum entropy all solve one convex problem,
by Newton's method: move a point along given directions in one affine coordinate system, until its
dual coordinates have given components along those directions. Each projection obeys a Pythagorean
theorem. Moment matching is the m-projection onto a whole exponential family.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from dualflat.distributions import Categorical, Distribution, ExponentialFamily, Mixture
from dualflat.distributions.flat import F, check_same_family
from dualflat.distributions.integrals import check_integrable, node_masses, rule_for
from dualflat.distributions.validity import is_invalid_member
from dualflat.execution.policy import lazy_jit
from dualflat.geometry.pullback import natural_frame
from dualflat.numerics.arrays import Numbers, as_floats, as_inside, map_batch, to_jax
from dualflat.numerics.control import is_concrete
from dualflat.numerics.domains import REAL, poison
from dualflat.numerics.errors import DomainError
from dualflat.numerics.linalg import epsilon, matmul
from dualflat.numerics.newton import NewtonStatus, solve_gradient
from dualflat.numerics.tolerances import rounding_tolerance
from dualflat.potentials import Potential, SimplexEntropy
from dualflat.potentials.base import as_potential

_FAILURES = {
    NewtonStatus.BAD_START: "The point to project lies on the edge of the domain.",
    NewtonStatus.NOT_CONVEX: "The potential is not convex between the point and its projection.",
    NewtonStatus.UNREACHABLE: "The constraints are infeasible: they contradict each other, or "
    "hold only outside the domain or on its edge.",
}


def e_projection(p: F, constraints: Numbers, values: Numbers) -> F:
    """Return the member q nearest to p in KL(q ‖ p), under linear constraints on its expectations.

    This is Csiszár's I-projection. For every r that obeys the constraints,
    KL(r ‖ p) = KL(r ‖ q) + KL(q ‖ p).

    Args:
        p: One member of an exponential family.
        constraints: One row or several, each with the shape of `p.expectation`.
        values: The required values of `constraints @ q.expectation`.

    Returns:
        A member of the same family. Under `jit` it is NaN in place of an error.

    Raises:
        DomainError: If the constraints contradict each other, or hold only outside the family or on
            its edge.

    Examples:
        Constraining a normal's mean keeps its scale.

        >>> q = dfl.e_projection(dfl.Normal(0, 2), [1, 0], 3)
        >>> print(q.loc.round(6), q.scale.round(6))
        3.0 2.0
    """
    _check_single(p)
    directions = _read_directions(constraints, p.natural, "`constraints`")
    q, status = _solve_member(p, p, directions, _read_values(values, len(directions), directions))
    _raise_unless_solved(status)
    return q


def m_projection(p: F, base: F, directions: Numbers) -> F:
    """Return the member q nearest to p in KL(p ‖ q), within an affine set of natural parameters.

    The set is q.natural = base.natural + z @ `directions`, for any z. For every r in it,
    KL(p ‖ r) = KL(p ‖ q) + KL(q ‖ r).

    Args:
        p: One member of an exponential family.
        base: A member of the same family, which lies in the set.
        directions: One row or several, each with the shape of `p.natural`.

    Returns:
        A member of the same family. Under `jit` it is NaN in place of an error.

    Raises:
        DomainError: If no nearest member exists, as when p lies on the edge of the family.

    Examples:
        Among normals with a mean of 0, the nearest to N(3, 4²) matches E[x²] = 5².

        >>> print(dfl.m_projection(dfl.Normal(3, 4), dfl.Normal(0, 1), [0, 1]).scale.round(6))
        5.0
    """
    base = check_same_family(p, base)
    _check_single(p, base)
    directions = _read_directions(directions, p.natural, "`directions`")
    q, status = _solve_member(p, base, directions, None)
    _raise_unless_solved(status)
    return q


@lazy_jit
def _solve_member(p: F, base: F, directions: Array, values: Array | None) -> tuple[F, Array]:
    """Return the q with θ = base.natural + z @ `directions` that meets `values`, and a status.

    `values` are those of `directions @ η`. If they are `None`, they are taken from p. The objective
    is the log-partition function less a linear term, which is written as KL(p ‖ q) to keep digits.
    """
    frame = natural_frame(base, directions)

    def member(z: Array) -> F:
        return base.with_natural(base.natural + matmul(matmul(frame, z), directions))

    def cost(z: Array) -> Array:
        q = member(z)
        # The solver judges rounding by the cost's size, which the 1 keeps away from 0.
        return poison(1 + p.kl_to(q), ~is_invalid_member(q))

    zero = jnp.zeros(frame.shape[1], p.dtype)
    target = zero if values is None else matmul(values - matmul(directions, p.expectation), frame)
    z, status = solve_gradient(cost, target, zero)
    q = member(z)
    if values is None:
        return q, status
    # The solver's basis leaves out dependent constraints, which may contradict the others.
    sizes = matmul(jnp.abs(directions), jnp.abs(p.expectation) + jnp.abs(q.expectation))
    errors = jnp.abs(matmul(directions, q.expectation) - values)
    missed = (errors > rounding_tolerance(z) * (sizes + epsilon(z))).any()
    status = jnp.where(missed, NewtonStatus.UNREACHABLE, status)
    return jax.tree.map(lambda a: poison(a, ~missed), q), status


def _raise_unless_solved(ending: Array) -> None:
    if is_concrete(ending) and int(ending) != NewtonStatus.SOLVED:
        raise DomainError(_FAILURES[NewtonStatus(int(ending))])


def bregman_projection(
    potential: Potential, x: Numbers, constraints: Numbers, values: Numbers
) -> Array:
    """Return the point y nearest to x in the Bregman divergence B(y, x), under linear constraints.

    Args:
        potential: The convex potential of B.
        x: One point of its domain.
        constraints: One array with the shape of x, or several along a first axis.
        values: The required value of ⟨`constraints`[k], y⟩ for each k.

    Returns:
        A point with the shape of x. Under `jit` it is NaN in place of an error.

    Raises:
        DomainError: If x lies outside the domain or on its edge, or the constraints are infeasible.

    Examples:
        Under the entropy Σ x log x, fixing the sum rescales the point.

        >>> entropy = dfl.potentials.OrthantEntropy()
        >>> print(dfl.bregman_projection(entropy, [1.0, 3.0], [1, 1], 1).round(6))
        [0.25 0.75]
    """
    potential = as_potential(potential)
    prepared, (x,) = potential._read(x=x)
    if x.ndim != prepared.domain.ndim:
        raise ValueError(f"`x` must be one point, got shape {x.shape}. Use `jax.vmap` for a batch.")
    dual = prepared.conjugate
    y = _move_until(dual, potential.gradient(x), constraints, values, "`constraints`")
    return dual.gradient(y)


def maximum_entropy(
    features: Numbers, means: Numbers, *, prior: Numbers | None = None
) -> Categorical:
    """Return the distribution of greatest entropy on a finite set, among those with given means.

    For a continuous variable, use `exponential_family(...).from_expectation` instead.

    Args:
        features: A row of features for each outcome, or one number for each.
        means: The required mean of each feature.
        prior: Probabilities of the outcomes. The result is then the nearest to them in KL.

    Returns:
        A `Categorical` over the rows of `features`.

    Raises:
        DomainError: If no distribution with the prior's full support has these means.

    Examples:
        The probabilities form a geometric sequence, here 1/7, 2/7 and 4/7.

        >>> print((7 * dfl.maximum_entropy([0, 1, 2], 10 / 7).probs).round(6))
        [1. 2. 4.]
    """
    (features,) = as_floats({"`features`": features})
    if features.ndim not in (1, 2) or not features.size:
        raise ValueError(
            f"`features` must have a row for each outcome, got shape {features.shape}."
        )
    features = features.reshape(len(features), -1)
    means = _read_values(means, features.shape[1], features)
    uniform = jnp.zeros(len(features), features.dtype)
    logits = uniform if prior is None else Categorical(prior).logits
    # Centred features keep their digits, whatever their offset.
    centred, zeros = (features - means).T, jnp.zeros_like(means)
    # Near an edge log Σ exp would end at 0, and the solver judges rounding by its size. Lowering
    # the logits by 1 keeps it away from there.
    lowered = _move_until(SimplexEntropy().conjugate, logits - 1, centred, zeros, "`features`.T")
    return Categorical(logits=lowered + 1)


def match_moments(p: Distribution, family: type[F], **fixed: Numbers) -> F:
    """Return the member q of an exponential family that is nearest to p in KL(p ‖ q).

    It is the member whose sufficient statistics have the same means as they have under p.

    Args:
        p: A `Mixture` of members of that family, or any univariate distribution.
        family: The class of the result, such as `Normal`.
        **fixed: The `total_count`, for a family that has one.

    Returns:
        A member of `family`, with the batch shape of p.

    Raises:
        DomainError: If those means are infinite, or p has mass outside the family's support.

    Examples:
        >>> p = dfl.mixture_path(dfl.Normal(-3, 4), dfl.Normal(3, 4), 0.5)
        >>> print(dfl.match_moments(p, dfl.Normal).scale.round(6))
        5.0
    """
    if not (isinstance(family, type) and issubclass(family, ExponentialFamily)):
        raise TypeError(f"`family` must be an exponential family, such as Normal, got {family}.")
    if set(fixed) - {"total_count"}:
        raise TypeError(f"Only `total_count` can be held, got {sorted(fixed)}. Use `m_projection`.")
    if type(p) is family and not fixed:
        return p
    if fixed or not (isinstance(p, Mixture) and type(p.components) is family):
        check_integrable(p)
    q = _match_moments(p, family, fixed)
    if is_concrete(q) and is_invalid_member(q).any():
        raise DomainError(
            f"No {family.__name__} has the moments of this {type(p).__name__}: they are "
            "infinite, or the supports do not match."
        )
    return q


@lazy_jit
def _match_moments(p: Distribution, family: Any, fixed: dict[str, Any]) -> Any:
    """Average a mixture's expectations, or else fit the family to p's quadrature nodes."""

    def of_member(p: Any) -> Any:
        if isinstance(p, Mixture) and type(p.components) is family and not fixed:
            return p.components.m_average(p.weights)  # type: ignore[attr-defined]
        rule = rule_for(p)
        masses = node_masses(p, rule)
        q = family.estimate(rule.nodes, masses / masses.sum(), **fixed)
        converged = jnp.isfinite(rule.total(masses * q.sufficient_statistics(rule.nodes).T)).all()
        outcomes = jnp.round(rule.nodes) if p.support.is_discrete else rule.nodes
        return jax.tree.map(lambda a: poison(a, converged & q.support.contains(outcomes).all()), q)

    return map_batch(of_member, p.batch_shape, p)


def _check_single(*members: ExponentialFamily) -> None:
    for p in members:
        if not isinstance(p, ExponentialFamily):
            raise TypeError(f"Expected a member of an exponential family, got {type(p).__name__}.")
        if p.batch_shape:
            raise ValueError(f"Expected one member, got a batch {p.batch_shape}. Use `jax.vmap`.")


def _read_directions(directions: Numbers, point: Array, name: str) -> Array:
    """Return one or more arrays with the shape of `point`, stacked along a first axis."""
    directions = as_inside(REAL, directions, name, like=point)
    directions = directions[None] if directions.shape == point.shape else directions
    if directions.shape[1:] != point.shape:
        raise ValueError(
            f"Each row of {name} must have shape {point.shape}, got {directions.shape[1:]}."
        )
    if not len(directions):
        raise ValueError(f"{name} must have at least one row, got shape {directions.shape}.")
    return to_jax(directions)


def _read_values(values: Numbers, count: int, like: Array) -> Array:
    values = as_inside(REAL, values, "The values", like=like).reshape(-1)
    if values.shape != (count,):
        raise ValueError(f"There are {count} constraints, but {values.size} values.")
    return to_jax(values)


def _move_until(
    potential: Potential, origin: Array, directions: Numbers, values: Numbers, name: str
) -> Array:
    """Return the point x = origin + Σ zₖ directionsₖ at which ⟨directionsₖ, ∇ψ(x)⟩ = valuesₖ."""
    directions = _read_directions(directions, origin, name)
    values = _read_values(values, len(directions), origin)
    x, status = _solve_point(potential._prepared(origin), origin, directions, values)
    _raise_unless_solved(status)
    return x


@lazy_jit
def _solve_point(
    potential: Potential, origin: Array, directions: Array, values: Array
) -> tuple[Array, Array]:
    """Return the point of `_move_until` for checked input, and the solver's `NewtonStatus`."""

    def solve_from(origin: Array, _: None) -> tuple[Array, Array]:
        def point(z: Array) -> Array:
            return origin + jnp.tensordot(z, directions, 1, precision="highest")

        start = jnp.zeros_like(values)
        z, status = solve_gradient(lambda z: potential._value(point(z)), values, start)
        return point(z), status

    # A point far smaller than the origin has lost digits, which a second solve from it restores.
    x, (first, second) = jax.lax.scan(solve_from, origin, length=2)
    return x, jnp.where(first == NewtonStatus.SOLVED, second, first)
