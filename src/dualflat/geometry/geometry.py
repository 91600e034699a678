"""A metric at each point, with its α-connections."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import PyTree

from dualflat.execution.policy import lazy_jit
from dualflat.geometry import construction, development, embedding, operations
from dualflat.geometry.construction import Builder
from dualflat.geometry.densities import Sampled
from dualflat.geometry.diagnosis import Diagnosis, diagnose
from dualflat.geometry.dually_flat import DuallyFlat
from dualflat.geometry.faults import has_kink, raise_for_point
from dualflat.geometry.local import Defect
from dualflat.geometry.sources import Source
from dualflat.metrics import BatchedMetric, Metric
from dualflat.numerics.arrays import (
    Numbers,
    as_floats,
    as_inside,
    as_scalar_inside,
    map_batch,
    to_jax,
)
from dualflat.numerics.control import is_concrete, is_tracing
from dualflat.numerics.derivatives import Map, safe_sqrt
from dualflat.numerics.domains import REAL, first_index, poison
from dualflat.numerics.errors import (
    MAX_DENSE_ENTRIES,
    ConvergenceError,
    DomainError,
    check_size,
    solver_dtype,
)
from dualflat.numerics.text import name_of
from dualflat.potentials import Potential

_INDICES: dict[Callable[..., Any], int] = {
    operations.metric: 2,
    operations.ricci: 2,
    operations.cubic_tensor: 3,
    operations.christoffel: 3,
    operations.riemann: 4,
}
_LOST = (
    "The curvature is lost to rounding, as these coordinates are nearly singular, or the geometry "
    "is not smooth enough. Try other coordinates, with `reparametrize`"
)


def _same(t: Array) -> Array:
    return t


class Geometry(eqx.Module):
    """A metric g and the α-connections, in coordinates t that are vectors.

    ```python
    g = dfl.Geometry.from_model(lambda t: dfl.Gamma(t[0], t[1]))
    g.metric([2.0, 3.0]).dense(), g.scalar_curvature([2.0, 3.0]), g.distance([2, 3], [5, 1])
    ```

    α = +1 is the exponential connection, α = −1 the mixture one, and α = 0 Levi-Civita's. Every
    method broadcasts over leading axes, and can be compiled and differentiated. Where there is no
    answer it raises an error that says why, or gives NaN under `jit`.
    """

    _build: Builder = eqx.field(static=True)
    _chart: Map = eqx.field(static=True, default=_same)
    _origin: str = eqx.field(static=True, default="Geometry(...)", kw_only=True)

    def __repr__(self) -> str:
        return self._origin

    @classmethod
    def from_divergence(cls, divergence: Callable[[Array, Array], Array]) -> "Geometry":
        """g = −∂∂′D. α = −1 differentiates twice in the first argument, α = +1 in the second."""
        origin = f"Geometry.from_divergence({name_of(divergence)})"
        return cls(construction.from_divergence(divergence), _origin=origin)

    @classmethod
    def from_potential(cls, potential: Potential | Map) -> "Geometry":
        """g = ∇²ψ, with coordinates that are flat for α = +1. A matrix is its lower triangle."""
        origin = f"Geometry.from_potential({name_of(potential)})"
        return cls(construction.from_potential(potential), _origin=origin)

    @classmethod
    def from_metric(
        cls, metric: Callable[[Array], Any], cubic_tensor: Map | None = None
    ) -> "Geometry":
        """g = `metric(t)`, a matrix or a `Metric`, and Γ⁽ᵅ⁾ = Γ⁽⁰⁾ − α `cubic_tensor(t)` / 2.

        ```python
        half_plane = dfl.Geometry.from_metric(lambda t: jnp.eye(2) / t[1] ** 2)
        half_plane.scalar_curvature([0.0, 1.0])  # -2
        ```

        Both must be symmetric. With no cubic tensor, every α gives Levi-Civita's connection.
        """
        names = ", ".join(name_of(f) for f in (metric, cubic_tensor) if f is not None)
        build = construction.from_metric(metric, cubic_tensor)
        return cls(build, _origin=f"Geometry.from_metric({names})")

    @classmethod
    def from_model(
        cls,
        model: Callable[..., Any],
        x: PyTree = None,
        *,
        points: Numbers | None = None,
        interval: tuple[float, float] | None = None,
        counts: bool = False,
        key: Array | None = None,
        samples: int = 10_000,
    ) -> "Geometry":
        """The Fisher geometry of `model(t)`, or of `model(t, row)` summed over the rows of `x`.

        The model returns one of our distributions, another object with `log_prob` (NumPyro's,
        distrax's), or a log-density function, which need not be normalised. A batch counts as
        independent observations.

        Args:
            points: The support, as a list. A bare function needs this or one of the next two; for
                an object the support is found.
            interval: The support, as a pair of ends.
            counts: Whether the support is the nonnegative integers.
            key: For Monte Carlo with `samples` draws, which multivariate densities need.
        """
        build = construction.from_model(model, x, points, interval, counts, key, samples)
        return cls(build, _origin=f"Geometry.from_model({name_of(model)})")

    def pullback(self, function: Map) -> "Geometry":
        """The geometry that `function` induces on its own arguments. It maps them to points t."""
        origin = f"{self._origin}.pullback({name_of(function)})"
        return Geometry(
            self._build, lambda s: self._chart(jnp.asarray(function(s))), _origin=origin
        )

    def reparametrize(self, function: Map) -> "Geometry":
        """The same geometry in new coordinates. `function` maps those to the present ones."""

        def checked(s: Array) -> Array:
            t = jnp.asarray(function(s))
            if t.size != s.size:
                raise ValueError(
                    f"A change of coordinates keeps the dimension, but {s.size} became {t.size}. "
                    "Use `pullback` for other maps."
                )
            return t

        checked.__name__ = name_of(function)
        return self.pullback(checked)

    def metric(self, t: Numbers) -> Metric:
        """g(t), as an operator."""
        members = self._apply(operations.metric, {"t": t}, needs_inverse=False)
        batch = np.shape(t)[:-1]
        return BatchedMetric(members, batch) if batch else members

    def jeffreys_volume(self, t: Numbers) -> Array:
        """√det g, the density of Jeffreys's prior up to a constant."""
        return self._apply(operations.jeffreys_volume, {"t": t}, needs_inverse=False)

    def log_jeffreys_volume(self, t: Numbers) -> Array:
        """½ log det g, which does not overflow in many dimensions. It is −∞ if g is singular."""
        return self._apply(operations.log_jeffreys_volume, {"t": t}, needs_inverse=False)

    def natural_gradient(self, function: Map, t: Numbers) -> Array:
        """g⁻¹ ∇function(t)."""
        return self._apply(operations.natural_gradient, _with_gradient(function, t))

    def steepest_descent(self, function: Map, t: Numbers) -> Array:
        """The v with g(v, v) = 1 along which `function` falls fastest, or 0 if it is stationary.

        √(2ε) v is the best step for the linearised function, among those with ½ g(δ, δ) ≤ ε.
        """
        return self._apply(operations.steepest_descent, _with_gradient(function, t))

    def cubic_tensor(self, t: Numbers) -> Array:
        """Amari and Chentsov's tensor T = Γ⁽⁻¹⁾ − Γ⁽⁺¹⁾."""
        return self._apply(operations.cubic_tensor, {"t": t}, needs_inverse=False)

    def christoffel(self, t: Numbers, alpha: Numbers = 0.0) -> Array:
        """Γ[i, j, k] = g(∇ᵢ∂ⱼ, ∂ₖ): the lowered index is last."""
        return self._apply(operations.christoffel, {"t": t}, needs_inverse=False, alpha=alpha)

    def connection(self, t: Numbers, v: Numbers, alpha: Numbers = 0.0) -> Array:
        """Γ[i, j, k] v[i] v[j], with no tensor formed. This is all that an optimizer needs.

        The index k is lowered: a geodesic's acceleration is `-metric(t).solve(connection(t, v))`.
        """
        vectors = {"t": t, "v": v}
        return self._apply(operations.connection, vectors, needs_inverse=False, alpha=alpha)

    def covariant_derivative(
        self, field: Map, t: Numbers, v: Numbers, alpha: Numbers = 0.0
    ) -> Array:
        """The derivative of a vector field along v."""
        t, v = _read({"t": t, "v": v})

        def with_slope(t: Array, v: Array) -> tuple[Array, Array]:
            return jax.jvp(lambda t: jnp.asarray(field(t), t.dtype), (t,), (v,))

        value, slope = map_batch(with_slope, t.shape[:-1], t, v)
        vectors = {"t": t, "v": v, "The field": value, "The field's derivative": slope}
        return self._apply(operations.covariant_derivative, vectors, alpha=alpha)

    def riemann(self, t: Numbers, alpha: Numbers = 0.0) -> Array:
        """R[i, j, k, l] = g((∇ᵢ∇ⱼ − ∇ⱼ∇ᵢ) ∂ₖ, ∂ₗ)."""
        return self._apply(operations.riemann, {"t": t}, DomainError(_LOST), alpha=alpha)

    def ricci(self, t: Numbers, alpha: Numbers = 0.0) -> Array:
        """Ric[j, k] = g⁻¹[i, l] R[i, j, k, l]."""
        return self._apply(operations.ricci, {"t": t}, DomainError(_LOST), alpha=alpha)

    def scalar_curvature(self, t: Numbers, alpha: Numbers = 0.0) -> Array:
        """g⁻¹[j, k] Ric[j, k]. The normal family has −(1 − α²)."""
        return self._apply(operations.scalar_curvature, {"t": t}, DomainError(_LOST), alpha=alpha)

    def sectional_curvature(
        self, t: Numbers, u: Numbers, v: Numbers, alpha: Numbers = 0.0
    ) -> Array:
        """R(u, v, v, u), divided by the squared area of the parallelogram of u and v."""
        failure = DomainError(f"`u` and `v` must span a plane. If they do: {_LOST}")
        vectors = {"t": t, "u": u, "v": v}
        return self._apply(operations.sectional_curvature, vectors, failure, alpha=alpha)

    def embedding_curvature(self, function: Map, s: Numbers, alpha: Numbers = 0.0) -> Array:
        """How the submanifold t = `function(s)` bends: H[a, b] is the normal part of ∇ₐ∂ᵦ.

        It is a vector at t, along the last axis. α = +1 gives the e-embedding curvature, and
        α = −1 the m-embedding curvature. It is 0 everywhere if α-geodesics stay in the submanifold.
        """
        within = Geometry(construction.submanifold(self._build, function), self._chart)
        return within._apply(embedding.embedding_curvature, {"s": s}, alpha=alpha)

    def error(self, t: Numbers) -> operations.Errors:
        """The errors of the metric and the cubic tensor. If sampled, one standard error."""
        return self._apply(operations.error, {"t": t}, needs_inverse=False)

    def report(self, points: Numbers) -> Diagnosis:
        """Conditioning, flatness and affine coordinates, and the optimizer that follows."""
        (points,) = _read({"points": points})
        points = points.reshape(-1, points.shape[-1])
        return diagnose(self._source(points), points)

    def dually_flat(self, base: Numbers, *, dtype: DTypeLike | None = None) -> DuallyFlat:
        """Recover the affine charts θ and η and the canonical divergence, from any coordinates.

        ```python
        g = dfl.Geometry.from_model(lambda t: dfl.Exponential(jnp.exp(t[0])))
        g.dually_flat([0.0]).divergence([0.0], [1.0])  # e - 2, the KL divergence
        ```

        Args:
            base: One point. Both charts are 0 there, and θ has the frame of the coordinates t.
            dtype: float64 by default. `jnp.float32` accepts fewer digits.

        Returns:
            A `DuallyFlat`, with the methods `natural(t)`, `expectation(t)` and `divergence(a, b)`.

        Raises:
            DomainError: If the geometry is curved at `base` for α = ±1, or is known only by
                Monte Carlo. The message gives the curvature. The result's methods check the way
                to their own points.
        """
        (point,) = _read({"base": base}, solver_dtype(dtype))
        if point.ndim > 1:
            raise ValueError(f"`base` must be one point, got shape {point.shape}.")
        source = self._source(point)
        if isinstance(source, Sampled):
            raise DomainError(
                "A Monte Carlo geometry cannot be tested for flatness, since its noise looks like "
                "curvature. Give the model's support in place of `key`."
            )
        fixed, here = jax.lax.stop_gradient((source, point))
        if is_concrete((fixed, here)) and not is_tracing():
            raise_for_point(fixed, here, needs_inverse=True)
            if error := development.refusal_at(fixed, here):
                raise DomainError(f"{error}.")
        return DuallyFlat(point, self._apply, self._origin)

    # Geodesics take `dtype` and `throw` as `fit` does. With `throw=False` a failure gives NaN.

    def exp(
        self,
        t: Numbers,
        v: Numbers,
        alpha: Numbers = 0.0,
        *,
        dtype: DTypeLike | None = None,
        throw: bool = True,
    ) -> Array:
        """Where the α-geodesic from t with velocity v is at time 1."""
        failure = DomainError("The geodesic leaves the domain, or runs to infinity, before time 1")
        vectors, dtype = {"t": t, "v": v}, solver_dtype(dtype)
        return self._apply(operations.exp, vectors, failure, dtype, throw, alpha=alpha)

    def log(
        self,
        start: Numbers,
        end: Numbers,
        alpha: Numbers = 0.0,
        *,
        dtype: DTypeLike | None = None,
        throw: bool = True,
    ) -> Array:
        """The velocity at `start` of the α-geodesic that reaches `end` at time 1."""
        return self._join(operations.log, {"start": start, "end": end}, dtype, throw, alpha=alpha)

    def geodesic(
        self,
        start: Numbers,
        end: Numbers,
        times: Numbers,
        alpha: Numbers = 0.0,
        *,
        dtype: DTypeLike | None = None,
        throw: bool = True,
    ) -> Array:
        """Return the geodesic's points at `times`.

        Their axes come after the batch axes, and the geodesic reaches `end` at the time 1.
        """
        ends = {"start": start, "end": end}
        return self._join(operations.geodesic, ends, dtype, throw, times=times, alpha=alpha)

    def transport(
        self,
        start: Numbers,
        end: Numbers,
        v: Numbers,
        alpha: Numbers = 0.0,
        *,
        along: Numbers | None = None,
        dtype: DTypeLike | None = None,
        throw: bool = True,
    ) -> Array:
        """Carry v parallel in the α-connection, along the geodesic of α or of `along`."""
        vectors, along = {"start": start, "end": end, "v": v}, alpha if along is None else along
        return self._join(operations.transport, vectors, dtype, throw, alpha=alpha, along=along)

    def distance(
        self,
        start: Numbers,
        end: Numbers,
        *,
        squared: bool = False,
        dtype: DTypeLike | None = None,
        throw: bool = True,
    ) -> Array:
        """The length of the shortest geodesic that is found. Only its square is smooth at 0.

        Coordinates with no divergence between them, such as angles 2π apart, are one point.
        """
        square = self._join(operations.squared_distance, {"start": start, "end": end}, dtype, throw)
        return square if squared else lazy_jit(safe_sqrt)(square)

    def _source(self, points: Array, unflatten: Map = _same) -> Source:
        example = to_jax(np.zeros(points.shape[-1], points.dtype))
        return self._build(lambda t: self._chart(unflatten(t)), example)

    def _join(
        self,
        operation: Callable[..., Array],
        vectors: dict[str, Numbers],
        dtype: DTypeLike | None,
        throw: bool,
        **options: Numbers,
    ) -> Array:
        failure = ConvergenceError(
            "No geodesic was found that stays in the domain and, for a distance, is shorter than "
            "every other path that was tried. The geodesic may pass through a place that these "
            "coordinates do not cover, such as a pole, so other coordinates may help"
        )
        dtype = solver_dtype(dtype)
        return self._apply(operation, vectors, failure, dtype, throw, points=2, **options)

    def _apply(
        self,
        operation: Callable[..., Any],
        vectors: dict[str, Numbers],
        failure: Exception | Callable[..., Exception] | None = None,
        dtype: jnp.dtype | None = None,
        throw: bool = True,
        *,
        needs_inverse: bool = True,
        points: int = 1,
        **options: Numbers,
    ) -> Any:
        """Run an operation on a batch. The first `points` of the `vectors` are points.

        `failure` is the error for a NaN, or a function of the source and the vectors that finds it.
        """
        arrays = _read(vectors, dtype)
        *batch, size = arrays[0].shape
        if batch and operation in _INDICES:
            entries = size ** _INDICES[operation]
            check_size(math.prod(batch), entries, "The batch of tensors", "Pass fewer points.")
        source = self._source(arrays[0])
        options = {name: _read_option(name, value, arrays[0]) for name, value in options.items()}
        sound = [_is_sound(*jax.lax.stop_gradient((source, t))) for t in arrays[:points]]
        result, failed = _run(operation, source, sound, arrays, options)
        if not (throw and is_concrete(failed) and np.asarray(failed).any()):
            return result
        index = first_index(failed)
        for array in arrays[:points]:
            raise_for_point(source, array[index], needs_inverse=needs_inverse)
        if failure is None or has_kink(source, arrays[0][index]):
            failure = DomainError("The geometry is not smooth enough for this: look for a kink")
        elif callable(failure):
            failure = failure(source, *(array[index] for array in arrays))
        inputs = ", ".join(f"{name} = {a[index]}" for name, a in zip(vectors, arrays, strict=True))
        raise type(failure)(f"{failure}. Got {inputs}.")


def _read(vectors: dict[str, Numbers], dtype: jnp.dtype | None = None) -> list[Array]:
    named = {f"`{name}`" if name.islower() else name: value for name, value in vectors.items()}
    arrays = [
        REAL.guard(array if dtype is None else array.astype(dtype), name)
        for name, array in zip(named, as_floats(named), strict=True)
    ]
    arrays = [array if array.ndim else array[None] for array in arrays]
    if len({array.shape[-1] for array in arrays}) > 1 or not arrays[0].shape[-1]:
        shapes = ", ".join(f"{name} {a.shape}" for name, a in zip(named, arrays, strict=True))
        raise ValueError(
            f"Coordinates lie along a last axis of one length, but the shapes are {shapes}."
        )
    return list(lazy_jit(jnp.broadcast_arrays)(*arrays))


def _with_gradient(function: Map, t: Numbers) -> dict[str, Array]:
    (t,) = _read({"t": t})
    return {"t": t, "The gradient": map_batch(jax.grad(function), t.shape[:-1], t)}


def _read_option(name: str, value: Numbers, like: Array) -> Array | None:
    if name == "times":
        return to_jax(as_inside(REAL, value, "`times`"), like.dtype)
    if isinstance(value, int | float) and value == 0:
        return None  # Levi-Civita's connection needs the metric alone.
    return to_jax(as_scalar_inside(REAL, value, f"`{name}`"), like.dtype)


def _at_each(function: Callable[..., Any], t: Array, *args: Any) -> Any:
    """`map_batch` over the points t, in chunks that leave room for tensors with four indices."""
    chunk = min(max(MAX_DENSE_ENTRIES // t.shape[-1] ** 4, 1), 1024)
    return map_batch(function, t.shape[:-1], *args, chunk=chunk)


@lazy_jit
def _is_sound(source: Source, t: Array) -> Array:
    return _at_each(lambda t: source.at(t).defect() == Defect.NONE, t, t)


@lazy_jit
def _run(
    operation: Callable[..., Any],
    source: Source,
    sound: list[Array],
    arrays: list[Array],
    options: dict[str, Any],
) -> tuple[Any, Array]:
    """The results for a batch, and which of them failed."""

    def checked(sound: list[Array], *vectors: Array) -> tuple[Any, Array]:
        result = operation(source, *vectors, **options)
        result = jax.tree.map(partial(poison, valid=jnp.array(sound).all()), result)
        return result, jnp.array([jnp.isnan(leaf).any() for leaf in jax.tree.leaves(result)]).any()

    return _at_each(checked, arrays[0], sound, *arrays)
