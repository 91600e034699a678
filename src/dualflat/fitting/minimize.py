"""Any loss, in the geometry that suits it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import PyTree

from dualflat.data.parameters import Parameters, read_parameters
from dualflat.fitting.explain import explain_minimum
from dualflat.fitting.model import stage_scalar
from dualflat.fitting.result import Minimum
from dualflat.geometry.faults import raise_for_point
from dualflat.geometry.geometry import Geometry
from dualflat.geometry.sources import DivergenceSource
from dualflat.numerics.arrays import to_jax
from dualflat.numerics.control import is_concrete
from dualflat.numerics.derivatives import directional
from dualflat.numerics.domains import check_positive, poison
from dualflat.numerics.errors import check_size, solver_dtype
from dualflat.numerics.linalg import epsilon, generic, norm, or_one
from dualflat.potentials import Euclidean, Potential
from dualflat.solve.descent import descend
from dualflat.solve.implicit import as_root, constant, following
from dualflat.solve.methods.interior_point.derivatives import with_derivatives
from dualflat.solve.methods.newton_cg.problem import Problem
from dualflat.solve.results import deliver, has_failed, shared_fields, stacked_path
from dualflat.solve.spaces.base import Space
from dualflat.solve.spaces.hermitian import RealForms
from dualflat.solve.spaces.mirror import MirrorSpace, assign_potentials
from dualflat.solve.spaces.natural import NaturalSpace, Path
from dualflat.solve.spaces.primal import JointPotential, joint_potential
from dualflat.solve.status import Cause
from dualflat.staging.tracing import Staged, compiled


def minimize(
    loss: Callable[[PyTree], Array],
    start: PyTree,
    *,
    geometry: Geometry | Potential | PyTree = None,
    path: Path | None = None,
    alpha: float | None = None,
    max_divergence: float | None = None,
    tolerance: float | None = None,
    second_order: bool = True,
    matrix_free: bool | None = None,
    max_steps: int = 10_000,
    iterates: bool = False,
    dtype: DTypeLike | None = None,
    progress: bool = True,
    throw: bool = True,
) -> Minimum:
    """Find a local minimum of a smooth loss, with no step size to choose.

    ```python
    target = jnp.array([0.8, 0.5, -0.3])
    simplex = dfl.potentials.SimplexEntropy()
    result = dfl.minimize(lambda w: jnp.sum((w - target) ** 2), jnp.ones(3) / 3, geometry=simplex)
    result.params, result.gap, result.method
    ```

    Args:
        loss: Maps a pytree like `start` to a scalar.
        start: Any pytree of numbers. Under `VonNeumann` or `LogDet`, a complex matrix is
            optimised among the Hermitian ones, and a real one among the symmetric ones.
        geometry: A `Potential`, or a pytree of them like `start`, keeps to their domains, whose
            edge may hold the minimum. The method is mirror descent. An interior-point method takes
            over if that fails, and from the start for a `Potential(psi)`. A `Geometry` gives
            natural gradient; its function takes what `loss` takes. The default is Euclidean.
        path: How a natural gradient step moves: "straight" (the default), along a "geodesic" to
            second order, or along the "e"- or "m"-geodesic, exactly where the space is flat.
        alpha: The connection of a "geodesic". The default is 0, Levi-Civita's.
        max_divergence: A trust region: no step has a true divergence D(old, new) above this.
        tolerance: The duality gap to stop at, in a domain that gives one. The default is 1e-8, and
            less if the gap at the start is below 100.
        second_order: Finish with products of the loss's Hessian, if progress is slow without.
        matrix_free: Solve with the metric by conjugate gradients. The default above 500 parameters.

    `max_steps`, `iterates`, `dtype`, `progress` and `throw` are as in `fit`.

    Raises:
        DomainError: For a start outside the domain, or one where the loss is not finite.
        NoOptimumError: If the loss keeps falling for ever.
        ConvergenceError: If no minimum was reached for another reason.
    """
    dtype = solver_dtype(dtype)
    check_positive(tolerance, "tolerance")
    check_positive(max_divergence, "max_divergence")
    forms = RealForms(start, geometry)
    restored = forms.restore
    parameters = read_parameters(forms.embed(start, "start"), dtype, "start")
    staged = stage_scalar(lambda params: loss(restored(params)), parameters, "`loss`")
    space, point = _choose_space(geometry, parameters, path, alpha, matrix_free)
    problem = Problem(staged, space, tolerance, max_divergence, second_order, dtype)
    options: Any = {"max_steps": max_steps, "progress": progress, "iterates": bool(iterates)}
    problem, run, end, positions = descend(problem, point, throw=throw, **options)
    space, joint = problem.space, joint_potential(problem.space)
    result = Minimum(
        params=parameters.complete(jax.tree.map(to_jax, parameters.unravel(end.position))),
        direction=jax.tree.map(to_jax, parameters.unravel(end.direction)),
        gap=to_jax(end.gap),
        method=_describe(space, max_divergence is not None),
        **shared_fields(run),
    )
    if has_failed(result):
        if throw and run.cause == Cause.BAD_START and isinstance(space, NaturalSpace):
            _check_geometry(space, point)
        has_potential = geometry is not None and not isinstance(geometry, Geometry)
        message = explain_minimum(result, end.gradient, has_potential=has_potential)
        result = replace(result, message=message)
    result = replace(result, params=restored(result.params), direction=restored(result.direction))
    if iterates:
        path = stacked_path(
            [constant(parameters.start), *positions, end.position], parameters.unravel
        )
        result = replace(result, iterates=restored(path))
    result = deliver(result, throw)
    if is_concrete((problem, parameters.start)):
        return result
    has_converged = jnp.asarray(run.cause == Cause.NONE)
    if joint is None:
        position = as_root(
            (staged, space),
            jnp.asarray(end.position),
            has_converged,
            equation=_stationarity,
            inverse=_inverse_jacobian,
        )
    else:
        position = joint.position(with_derivatives(problem, run.state, has_converged))
    params = restored(parameters.complete(parameters.unravel(position)))
    return replace(result, params=params, loss=following(result.loss, staged(position)))


def _stationarity(problem: tuple[Staged, Space], x: Array) -> Array:
    """The gradient. On a simplex or in a box, where that need not vanish, the mirror step."""
    loss, space = problem
    if not isinstance(space, MirrorSpace):
        return jax.grad(loss)(x)
    # Just inside, the mirror map is finite.
    x = x + jax.lax.stop_gradient(epsilon(x) ** 0.8 * (space.inside - x))
    gradient = jax.grad(loss)(x)
    size = jax.lax.stop_gradient(
        or_one(norm(gradient) + norm(directional(jax.grad(loss), generic(x.shape, x.dtype))(x)))
    )
    return x - space.each(
        lambda p, x, g: p.conjugate._gradient(p._gradient(x) - g), x, gradient / size
    )


def _inverse_jacobian(problem: tuple[Staged, Space], x: Array, has_converged: Array) -> Array:
    check_size(x.size, x.size, "The Hessian", "A minimum of this size has no derivative here.")
    matrix = jax.jacfwd(partial(_stationarity, problem))(x)
    inverse = jnp.linalg.inv(matrix)
    is_regular = jnp.abs(inverse * matrix.T).sum(1).max() < epsilon(x) ** -0.75
    return poison(inverse, has_converged & is_regular)


def _choose_space(
    geometry: Any,
    parameters: Parameters,
    path: Path | None,
    alpha: float | None,
    matrix_free: bool | None,
) -> tuple[Space, Array]:
    point, wants_mirror = parameters.start, path is None and alpha is None and matrix_free is None
    path = path or ("straight" if alpha is None else "geodesic")
    if isinstance(geometry, Geometry):
        source = geometry._source(point, parameters.unflatten)
        space = NaturalSpace(source, point, path, alpha, matrix_free)
        if isinstance(source, DivergenceSource) and is_concrete((source, point)):
            _check_geometry(space, point)
        return space, point
    params = parameters.unravel(point)
    potentials = assign_potentials(Euclidean() if geometry is None else geometry, params, "start")
    mirror = MirrorSpace(potentials, jax.tree.leaves(params)).entered()
    if wants_mirror and all(p._has_mirror_map for p in potentials):
        return mirror, compiled(mirror, "point_at", mirror.inside)
    if not wants_mirror and any(p.is_constrained or p.domain.ndim == 2 for p in potentials):
        raise ValueError(
            "On a simplex or on matrices only mirror descent is offered. It takes no `path`, "
            "`alpha` or `matrix_free`."
        )
    return JointPotential(mirror).space(path, alpha, matrix_free)


def _check_geometry(space: NaturalSpace, point: Array) -> None:
    if not space.is_matrix_free:
        raise_for_point(space.source, point, needs_inverse=False)


def _describe(space: Space, has_limit: bool) -> str:
    if isinstance(space, MirrorSpace):
        method = f"mirror descent with {_names(space)}"
    else:
        assert isinstance(space, NaturalSpace)
        paths = {"straight": "straight lines", "geodesic": f"geodesics of alpha = {space.alpha:g}"}
        path = paths.get(space.path, f"exact {space.path}-geodesics")
        method = f"natural gradient along {path}"
        if (joint := joint_potential(space)) is not None:
            first = f"{method}, then " * (space.path != "straight")
            method = f"{first}interior-point steps with {_names(joint.leaves)}"
        method = "matrix-free " * space.is_matrix_free + method
    return method + ", in a trust region" * has_limit


def _names(space: MirrorSpace) -> str:
    names = dict.fromkeys(type(potential).__name__ for potential in space.potentials)
    return " and ".join(names).replace("FunctionPotential", "Potential")
