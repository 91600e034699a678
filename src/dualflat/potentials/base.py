"""Convex potentials, with their Legendre transforms and Bregman divergences.

`Potential` derives everything from the function ψ alone, by automatic differentiation and Newton's
method. The subclasses in `vectors` and `spectral` replace those steps by closed forms.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dualflat.execution.policy import lazy_jit
from dualflat.numerics.arrays import Numbers, as_floats, map_batch
from dualflat.numerics.control import is_concrete
from dualflat.numerics.derivatives import batched_value_and_gradient, directional
from dualflat.numerics.domains import (
    REAL,
    SYMMETRIC,
    VECTOR,
    Domain,
    describe_first_bad,
    first_index,
    poison,
)
from dualflat.numerics.errors import DomainError, check_size
from dualflat.numerics.linalg import diagonal_scale, generic
from dualflat.numerics.matrices import pack, symmetric, unpack
from dualflat.numerics.newton import NewtonStatus, solve_gradient
from dualflat.numerics.special import as_divergence
from dualflat.numerics.text import Printable, call, name_of
from dualflat.numerics.tolerances import rounding_tolerance
from dualflat.potentials.bregman import bregman
from dualflat.potentials.hermitian import is_complex, on_hermitian
from dualflat.staging.indices import guarded, has_lookups, out_of_range
from dualflat.staging.tracing import Staged, compiled

FAILURES = {
    NewtonStatus.BAD_START: "no point was found where the potential and its derivatives are "
    "finite. Give one as `start`",
    NewtonStatus.NOT_CONVEX: "the potential is not convex along the way",
    NewtonStatus.UNREACHABLE: "it is infeasible: it lies outside the range of the potential's "
    "gradient, within rounding of the edge of that range, or where the potential has no curvature",
}
"""The reason that an error message gives for each way in which solving ∇ψ(x) = y can fail."""


class Potential(Printable):
    """A convex function ψ on a domain, with its Legendre transform and its Bregman divergence.

    `Potential(psi)` makes one from any JAX function. Pass it to `minimize` to keep the parameters
    in its domain, or to `mirror_descent`. Every method takes batches, with the batch axes first,
    and can be compiled and differentiated.

    Args:
        psi: Maps one point to a scalar. Outside its domain it should be NaN or infinite.
        ndim: 0 if a point is a scalar, 1 (the default) for a vector, 2 for a symmetric matrix.
        domain: Tells whether a point is allowed, if `psi` is also finite where it is not.
        start: A point in the domain, from which `inverse_gradient` searches. It is needed only if
            no simple point (zeros, ones, mixed signs) lies in the domain.

    Raises:
        DomainError: From any method, for a point outside the domain, or where ψ is not convex.
            Under `jit` the result is NaN instead.

    Examples:
        The gradient of Σ exp x is exp x, and its conjugate is Σ y log y − y.

        >>> potential = dfl.Potential(lambda x: jnp.sum(jnp.exp(x)))
        >>> print(potential.inverse_gradient([2.0, 3.0]).round(4))
        [0.6931 1.0986]
        >>> print(f"{potential.conjugate([1.0, 1.0]):.4f}")
        -2.0000
    """

    def __new__(cls, *_args: Any, **_options: Any) -> Any:
        return super().__new__(FunctionPotential if cls is Potential else cls)

    @property
    def domain(self) -> Domain:
        """The set of points x at which ψ is defined."""
        return VECTOR

    @property
    def dual_domain(self) -> Domain:
        """A set that contains all gradients y = ∇ψ(x). By default it is the whole space."""
        return (REAL, VECTOR, SYMMETRIC)[self.domain.ndim]

    @property
    def is_constrained(self) -> bool:
        """Whether the domain obeys an equation, as the simplex does, and so has no interior."""
        return False

    @property
    def conjugate(self) -> "Potential":
        """The Legendre transform φ(y) = sup ⟨x, y⟩ − ψ(x), which is a potential too."""
        return Conjugate(self)

    def __call__(self, x: Numbers) -> Array:
        """Return ψ(x), with one value for each point of the batch."""
        return self._run("_value", x=x)

    def gradient(self, x: Numbers) -> Array:
        """Return the dual coordinates y = ∇ψ(x). This is the mirror map.

        Args:
            x: A point of the domain, or a batch of them.

        Returns:
            An array of the shape of `x`.
        """
        return self._run("_gradient", x=x)

    def hessian(self, x: Numbers) -> Array:
        """Return ∇²ψ(x), which is the metric of the potential's geometry.

        Args:
            x: A real point of the domain, or a batch of them.

        Returns:
            An array of the shape of `x` followed by that of one point.

        Raises:
            SizeError: If that array would be too large. Apply `jax.jvp` to `gradient` instead.
        """
        return self._run("_hessian", x=x)

    def inverse_gradient(self, y: Numbers) -> Array:
        """Return the point x at which ∇ψ(x) = y.

        Without a closed form, it is found by Newton's method with a dense Hessian.

        Args:
            y: A dual point, or a batch of them.

        Returns:
            An array of the shape of `y`.

        Raises:
            DomainError: If no point has that gradient.
        """
        return self.conjugate._run("_gradient", y=y)

    def divergence(self, x: Numbers, y: Numbers) -> Array:
        """Return the Bregman divergence ψ(x) − ψ(y) − ⟨∇ψ(y), x − y⟩.

        It keeps its relative accuracy for close points, where that formula would cancel.

        Args:
            x: A point of the domain, or a batch of them.
            y: The point at which ψ is linearised, or a batch that broadcasts with `x`.

        Returns:
            One nonnegative number for each pair of points.
        """
        return self._run("_exact_divergence", x=x, y=y)

    def tangent(self, x: Numbers, y: Numbers) -> Array:
        """Return ψ(y) + ⟨∇ψ(y), x − y⟩, the height at x of the hyperplane that touches ψ at y.

        Args:
            x: Where to read the hyperplane. It need not lie in the domain.
            y: A point of the domain, or a batch that broadcasts with `x`.

        Returns:
            One number for each pair of points. It lies `divergence(x, y)` below ψ(x).
        """
        if self._is_spectral and is_complex((x, y)):
            x, y = map(jnp.asarray, (x, y))
            return self(y) + self.pairing(x - y, self.gradient(y))
        x, y = as_floats({"`x`": x, "`y`": y})
        ready, (y,) = self._read(y=y)
        if ready._point_shape(x) != ready._point_shape(y):
            raise ValueError(f"The points differ in shape: {[x.shape, y.shape]}.")
        rise = ready.pairing(REAL.guard(x, "`x`") - y, self._run("_gradient", y=y))
        return self._run("_value", y=y) + rise

    def pairing(self, x: Array, y: Array) -> Array:
        """Return the inner product ⟨x, y⟩ for each point of a batch, with 0 × ∞ counted as 0."""
        terms = jnp.conj(x) * jnp.where((x == 0) & jnp.isinf(y), 0, y)
        return jnp.sum(terms.real, axis=self._axes)

    # The private methods take batches of checked arrays, and fail with NaN. Only `_value` is
    # required. A subclass overrides any other for which it has a closed form.

    def _value(self, x: Array) -> Array:
        """Return ψ(x)."""
        raise NotImplementedError

    def _gradient(self, x: Array) -> Array:
        value, gradient = batched_value_and_gradient(self._value)(x)
        return poison(gradient, jnp.isfinite(value))

    def _hessian(self, x: Array) -> Array:
        shape = self._point_shape(x)
        size = math.prod(shape)
        check_size(x.size, size, "The Hessian", "Apply `jax.jvp` to `gradient` instead.")
        basis = jnp.eye(size, dtype=x.dtype).reshape(size, *shape)
        columns = jax.vmap(
            lambda v: directional(self._gradient, jnp.broadcast_to(v, x.shape))(x), out_axes=-1
        )(symmetric(basis) if len(shape) == 2 else basis)
        return columns.reshape(x.shape + shape)

    def _divergence(self, x: Array, y: Array) -> Array:
        return bregman(self._value, x, y, self.domain.ndim)

    def _inverse_gradient(self, y: Array) -> Array:
        return self._solve(y)[0]

    def _conjugate(self, y: Array) -> Array:
        """Return the Legendre transform φ(y) = ⟨x, y⟩ − ψ(x), for the x with ∇ψ(x) = y."""
        x = self._inverse_gradient(y)
        return self.pairing(x, y) - self._value(x)

    def _conjugate_divergence(self, x: Array, y: Array) -> Array:
        """Return the Bregman divergence of φ, which is that of ψ with the points swapped."""
        return self._divergence(self._inverse_gradient(y), self._inverse_gradient(x))

    def _inverse_hessian(self, y: Array) -> Callable[[Array], Array]:
        """Return the product with ∇²φ(y), which is the derivative of `inverse_gradient`."""
        return jax.linearize(self.conjugate._gradient, y)[1]

    def _tangential(self, x: Array, covector: Array) -> Array:
        """Return a gradient at x without its component normal to any equality constraints."""
        return symmetric(covector) if self.domain.ndim == 2 else covector

    def _gap(self, x: Array, gradient: Array) -> Array:
        """Return the Frank-Wolfe gap, max ⟨gradient, x − z⟩ over the domain, or ∞ if unknown."""
        return jnp.full((), jnp.inf, x.dtype)

    def _started_at(self, x: Array) -> Self:
        """Return this potential with the first point of the batch `x` as its default `start`."""
        return self

    def _start(self, shape: tuple[int, ...], dtype: jnp.dtype) -> Array:
        """Return a simple point to start Newton's method: ψ is finite, and if possible convex."""
        unit = np.eye(shape[0]) if len(shape) == 2 else np.ones(shape)
        # Whole numbers come first: between its poles, log Γ is finite but on the wrong branch.
        signs = np.sign(generic((48, *shape), dtype))
        small = 0.5 / unit.sum()
        levels = [0, 1, -1, *signs, small, -small, 10, -10]
        points = jnp.asarray(np.stack([level * unit for level in levels]), dtype)
        probe = jnp.broadcast_to(generic(shape, dtype) * unit.astype(dtype), points.shape)
        (value, _), (_, curvature) = jax.jvp(
            lambda x: jax.jvp(self._value, (x,), (probe,)), (points,), (probe,)
        )
        finite = jnp.isfinite(value + curvature)
        return jax.lax.stop_gradient(points[jnp.argmax(finite * (1 + (curvature > 0)))])

    def _solve(self, y: Array) -> tuple[Array, Array]:
        """Solve ∇ψ(x) = y by Newton's method, and return x with the status of each solve."""
        shape = self._point_shape(y)
        check_size(math.prod(shape), math.prod(shape), "The Hessian", "Use a closed form.")
        start = to_vector(self._start(shape, y.dtype))

        def solve(y: Array) -> tuple[Array, Array]:
            target = to_vector(y, dual=True)
            z, status = solve_gradient(lambda z: self._value(to_point(z, shape)), target, start)
            return to_point(z, shape), status

        return map_batch(solve, y.shape[: y.ndim - len(shape)], y)

    def _exact_divergence(self, x: Array, y: Array) -> Array:
        """Return the divergence, made exactly 0 for equal points without harm to derivatives."""
        return as_divergence(self._divergence(x, y), jnp.all(x == y, axis=self._axes))

    @property
    def _has_mirror_map(self) -> bool:
        """Whether `inverse_gradient` has a closed form, which works up to the domain's edge."""
        cls = type(self)
        overrides_inverse = cls._inverse_gradient is not Potential._inverse_gradient
        return overrides_inverse or cls.conjugate is not Potential.conjugate

    @property
    def _is_spectral(self) -> bool:
        """Whether ψ is a sum over eigenvalues, and so takes complex Hermitian matrices too."""
        return False

    @property
    def _axes(self) -> tuple[int, ...]:
        """The axes of one point within a batch."""
        return tuple(range(-self.domain.ndim, 0))

    def _point_shape(self, x: Array) -> tuple[int, ...]:
        return x.shape[x.ndim - self.domain.ndim :]

    def _prepared(self, x: Array) -> Self:
        """Return this potential with the user's function traced for points like those of `x`."""
        return self

    def _read(self, **points: Numbers) -> tuple[Self, list[Array]]:
        """Return the result of `_prepared`, and the user's points, checked and broadcast."""
        names = [f"`{name}`" for name in points]
        numbers = jax.tree.leaves(eqx.filter(self, eqx.is_inexact_array))
        like = jnp.result_type(0.0, *numbers) if any(a.ndim for a in numbers) else 0.0
        arrays = as_floats(dict(zip(names, points.values(), strict=True)), like=like)
        ready = self._prepared(arrays[0])
        arrays = [ready.domain.guard(a, name) for name, a in zip(names, arrays, strict=True)]
        if len({ready._point_shape(a) for a in arrays}) > 1:
            raise ValueError(f"The points differ in shape: {[a.shape for a in arrays]}.")
        return ready, list(lazy_jit(jnp.broadcast_arrays)(*arrays))

    def _run(self, method: str, **points: Numbers) -> Array:
        """Call a private method on the user's points, and explain any NaN in an error."""
        if self._is_spectral and is_complex(points):
            return on_hermitian(self, method, points, is_dual=isinstance(self, Conjugate))
        ready, arrays = self._read(**points)
        result = compiled(ready, method, *arrays)
        if is_concrete(result) and np.isnan(result).any():
            rank = arrays[0].ndim - ready.domain.ndim
            bad = np.isnan(result).any(axis=tuple(range(rank, result.ndim)))
            for name, array in zip(points, arrays, strict=True):
                if reason := ready._fault(array[first_index(bad)]):
                    raise DomainError(f"For `{name}` = {describe_first_bad(array, bad)}, {reason}.")
            place = " and ".join(describe_first_bad(array, bad) for array in arrays)
            raise DomainError(f"The potential is not convex, or not smooth, at or between {place}.")
        return result

    def _fault(self, x: Array) -> str | None:
        """Return the reason why a point gave NaN, or `None` if the point itself is not at fault."""
        finite = jnp.isfinite(compiled(self, "_value", x))
        return None if finite else "the potential is not finite: it lies outside the domain"

    def _dual_fault(self, y: Array) -> str | None:
        """Return the reason why no point has the gradient y, or `None` if one has."""
        solved = not jnp.isnan(compiled(self, "_inverse_gradient", y)).any()
        return None if solved else FAILURES[NewtonStatus.UNREACHABLE]


def as_potential(given: Potential | Callable[[Array], Array]) -> Potential:
    """Return a potential as it is, and a plain function as `Potential(function)`."""
    return given if isinstance(given, Potential) else FunctionPotential(given)


def to_vector(point: Array, *, dual: bool = False) -> Array:
    """Return the free entries of one point, which for a symmetric matrix are its lower triangle.

    With `dual`, entries off the diagonal are doubled, so that dot products equal ⟨x, y⟩.
    """
    return pack(point, dual=dual) if point.ndim == 2 else point.ravel()


def to_point(vector: Array, shape: tuple[int, ...]) -> Array:
    """Return the point of the given shape whose free entries are `vector`."""
    return unpack(vector) if len(shape) == 2 else vector.reshape(shape)


class Conjugate(Potential):
    """The Legendre transform φ of another potential ψ. It swaps the roles of x and y = ∇ψ(x)."""

    primal: Potential

    @property
    def domain(self) -> Domain:
        return self.primal.dual_domain

    @property
    def dual_domain(self) -> Domain:
        return self.primal.domain

    @property
    def conjugate(self) -> Potential:
        return self.primal

    @property
    def _is_spectral(self) -> bool:
        return self.primal._is_spectral

    def _value(self, x: Array) -> Array:
        return self.primal._conjugate(x)

    def _gradient(self, x: Array) -> Array:
        return self.primal._inverse_gradient(x)

    def _inverse_gradient(self, y: Array) -> Array:
        return self.primal._gradient(y)

    def _conjugate(self, y: Array) -> Array:
        return self.primal._value(y)

    def _divergence(self, x: Array, y: Array) -> Array:
        return self.primal._conjugate_divergence(x, y)

    def _prepared(self, x: Array) -> Self:
        return replace(self, primal=self.primal._prepared(x))

    def _fault(self, x: Array) -> str | None:
        return self.primal._dual_fault(x)


class FunctionPotential(Potential):
    """The class of `Potential(psi)`, which wraps a user's function of one point."""

    psi: Callable[[Array], Array]
    start: Array | None
    ndim: int = eqx.field(static=True)

    def __init__(
        self,
        psi: Callable[[Array], Array],
        *,
        ndim: int = 1,
        domain: Callable[[Array], Array] | None = None,
        start: Numbers | None = None,
    ):
        if not callable(psi):
            raise TypeError(f"`psi` must be a function, got {type(psi).__name__}.")
        if ndim not in (0, 1, 2):
            raise ValueError(f"`ndim` must be 0, 1 or 2, got {ndim!r}.")

        def restricted(x: Array) -> Array:
            return psi(x) if domain is None else poison(jnp.asarray(psi(x)), jnp.all(domain(x)))

        restricted.__name__ = name_of(psi)
        self.psi = psi if isinstance(psi, Staged) else jax.tree_util.Partial(restricted)
        self.start = None if start is None else jnp.asarray(as_floats({"`start`": start})[0])
        self.ndim = ndim

    def __repr__(self) -> str:
        psi = getattr(getattr(self, "psi", None), "func", ...)
        return call("Potential", self._arguments() | {"psi": psi})

    @property
    def domain(self) -> Domain:
        return (REAL, VECTOR, SYMMETRIC)[self.ndim]

    def _value(self, x: Array) -> Array:
        x = symmetric(x) if self.ndim == 2 else x
        return map_batch(self.psi, x.shape[: x.ndim - self.ndim], x)

    def _hessian(self, x: Array) -> Array:
        """Return the Hessian, or NaN where it has a negative eigenvalue beyond rounding."""
        hessian, size = super()._hessian(x), math.prod(self._point_shape(x))
        matrix = jax.lax.stop_gradient(hessian).reshape(*x.shape[: x.ndim - self.ndim], size, size)
        scale = diagonal_scale(matrix)
        lowest = jnp.linalg.eigvalsh(matrix / scale[..., None] / scale[..., None, :])[..., 0]
        return poison(hessian, lowest >= -rounding_tolerance(x))

    def _started_at(self, x: Array) -> Any:
        start = x.reshape(-1, *self._point_shape(x))[0] if self.start is None else self.start
        return FunctionPotential(self.psi, ndim=self.ndim, start=start)

    def _start(self, shape: tuple[int, ...], dtype: jnp.dtype) -> Array:
        if self.start is None:
            return super()._start(shape, dtype)
        return jnp.broadcast_to(self.start, shape).astype(dtype)

    def _prepared(self, x: Array) -> Any:
        """Trace `psi` for one point, and check that it gives a scalar and indexes within range."""
        ndim = 0 if x.ndim == 0 and self.ndim == 1 else self.ndim

        def scalar(point: Array) -> Array:
            value = jnp.asarray(self.psi(point), point.dtype)
            if value.size != 1:
                raise ValueError(
                    f"`psi` must return a scalar, got shape {value.shape} for a point of shape "
                    f"{point.shape}. Sum its terms, or pass `ndim=0` if a point is a scalar."
                )
            return value.reshape(())

        point = jax.ShapeDtypeStruct(x.shape[max(x.ndim - ndim, 0) :], x.dtype)
        psi = Staged(scalar, point)
        if has_lookups(psi) and x.size:
            first = x.reshape(-1, *point.shape)[0] if eqx.is_array(x) else jnp.zeros_like(point)
            name = f"For a point of shape {point.shape}, `psi`"
            psi = guarded(psi, out_of_range(psi, first), name)
        return FunctionPotential(psi, ndim=ndim, start=self.start)

    def _dual_fault(self, y: Array) -> str | None:
        return FAILURES.get(NewtonStatus(int(compiled(self, "_solve", y)[1])))
