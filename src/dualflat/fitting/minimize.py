"""`minimize`: any smooth loss, by mirror descent, natural gradient or interior-point steps."""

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
from dualflat.fitting.minimum import Minimum
from dualflat.fitting.model import stage_scalar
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
    """Find a local minimum of a smooth loss, within constraints, with no step size to choose.

    The `geometry` sets both the domain and the method:

    - A built-in potential gives mirror descent within its domain, whose edge may hold the minimum.
      Entries that belong at 0 come back tiny. A start on the edge is moved a thousandth of the way
      inwards.
    - A hand-written `Potential(psi)` gives an interior-point method. The start must lie strictly
      inside, and `psi` is differentiated four times. It stops at the loss's rounding error, so
      `tolerance` has no effect and `result.gap` is ∞. In a pytree of potentials, one that is
      hand-written brings all leaves to this method. So does `path` or `matrix_free` with a
      built-in potential on vectors, and the first six steps then follow the `path`.
    - A `Geometry` gives natural gradient descent.

    Mirror descent and natural gradient turn to damped Newton steps once first-order ones are slow.
    If mirror descent stalls, loses half its digits in the mirror map, has not ended after 300
    steps, or finds no minimum though the parameters stay bounded, the interior-point method solves
    the problem again from the start. `method`, `steps` and `history` describe the run that decided.
    There is no such second run above 500 parameters, or under `jit` or `vmap`.

    Args:
        loss: Maps a pytree like `start` to a scalar.
        start: Any pytree of numbers. Under `VonNeumann` or `LogDet`, a complex matrix is
            optimised among the Hermitian ones, and a real one among the symmetric ones.
        geometry: A `Potential`, a pytree of them like `start`, or a `Geometry` whose function takes
            what `loss` takes. The default is Euclidean, with no constraints.
        path: How a natural gradient step moves: "straight" (the default), along a "geodesic" to
            second order, or along the "e"- or "m"-geodesic, exactly where the space is flat.
        alpha: The connection of a "geodesic". The default is 0, Levi-Civita's.
        max_divergence: A trust region: no step has a true divergence D(old, new) above this.
        tolerance: The duality gap to stop at, in a bounded domain. The default is 1e-8, and less if
            the gap at the start is below 100. If rounding keeps the gap open, the default accepts
            that, and a tolerance that you give raises an error.
        second_order: Use products with the loss's Hessian. With `False`, mirror descent and natural
            gradient stay first-order, and interior-point steps use differences of the gradient.
        matrix_free: Solve with the metric by conjugate gradients, in memory that is linear in the
            number of parameters. This is the default above 500 parameters.
        max_steps: The most steps to take.
        iterates: Keep the points on the way as `result.iterates`, to plot the path.
        dtype: `jnp.float32` to work without float64, and get fewer digits.
        progress: Show a progress bar once the run has taken three seconds.
        throw: Raise an error if no minimum is found. With `False`, check `result.status`; this also
            works under `jit` and `vmap`.

    Returns:
        A `Minimum`, with the `params`, the `loss`, the duality `gap` and the `method` that ran.

    Raises:
        DomainError: For a start outside the domain, or one where the loss is not finite.
        NoOptimumError: If the loss keeps falling for ever.
        ConvergenceError: If no minimum was reached for another reason.

    Examples:
        Project a vector onto the probability simplex.

        >>> target, simplex = jnp.array([0.8, 0.5, -0.3]), dfl.potentials.SimplexEntropy()
        >>> loss = lambda w: jnp.sum((w - target) ** 2)
        >>> print(dfl.minimize(loss, jnp.ones(3) / 3, geometry=simplex).params.round(4))
        [0.65 0.35 0.  ]
    """
    dtype = solver_dtype(dtype)
    check_positive(tolerance, "tolerance")
    check_positive(max_divergence, "max_divergence")
    forms = RealForms(start, geometry)
    parameters = read_parameters(forms.embed(start, "start"), dtype, "start")
    staged = stage_scalar(lambda params: loss(forms.restore(params)), parameters, "`loss`")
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
    result = replace(
        result, params=forms.restore(result.params), direction=forms.restore(result.direction)
    )
    if iterates:
        points = [constant(parameters.start), *positions, end.position]
        result = replace(result, iterates=forms.restore(stacked_path(points, parameters.unravel)))
    result = deliver(result, throw)
    if is_concrete((problem, parameters.start)):
        return result
    # The solver ran on constants. Implicit differentiation gives the minimum its derivatives.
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
    params = forms.restore(parameters.complete(parameters.unravel(position)))
    return replace(result, params=params, loss=following(result.loss, staged(position)))


def _stationarity(problem: tuple[Staged, Space], x: Array) -> Array:
    """Return a function of x that is 0 at the minimum, for implicit differentiation.

    That is the gradient. On a simplex or in a box, where the gradient need not vanish, it is the
    change that one mirror step would make.
    """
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
    """Return the inverse Jacobian of `_stationarity`, or NaN if the minimum has no derivative."""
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
    """Return the space that the options call for, and the start as a point of it."""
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
    """Raise an error that says what is wrong with a dense geometry at the point, if anything is."""
    if not space.is_matrix_free:
        raise_for_point(space.source, point, needs_inverse=False)


def _describe(space: Space, has_limit: bool) -> str:
    """Return the method in words, for `result.method`."""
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
    """Return the names of a space's potentials as the user wrote them, each once."""
    names = dict.fromkeys(type(potential).__name__ for potential in space.potentials)
    return " and ".join(names).replace("FunctionPotential", "Potential")
