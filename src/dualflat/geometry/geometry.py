"""`Geometry`: a statistical manifold, with its metric and Amari's α-connections.

This module is the public interface. The formulas are in `operations.py`, and `evaluation.py` checks
their input and explains their failures.
"""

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
from dualflat.geometry import construction, development, embedding, operations, search
from dualflat.geometry.construction import Builder
from dualflat.geometry.densities import Sampled
from dualflat.geometry.diagnosis import Diagnosis, diagnose
from dualflat.geometry.dually_flat import DuallyFlat
from dualflat.geometry.evaluation import evaluate, read_coordinates
from dualflat.geometry.faults import raise_for_point
from dualflat.geometry.sources import Source
from dualflat.metrics import BatchedMetric, Metric
from dualflat.numerics.arrays import Numbers, map_batch, to_jax
from dualflat.numerics.control import is_concrete, is_tracing
from dualflat.numerics.derivatives import Map, safe_sqrt
from dualflat.numerics.errors import ConvergenceError, DomainError, solver_dtype
from dualflat.numerics.text import name_of
from dualflat.potentials import Potential

_CURVATURE_LOST = DomainError(
    "The curvature is lost to rounding, as these coordinates are nearly singular, or the geometry "
    "is not smooth enough. Try other coordinates, with `reparametrize`"
)
_NO_GEODESIC = ConvergenceError(
    "No geodesic was found that stays in the domain and, for a distance, is shorter than "
    "every other path that was tried. The geodesic may pass through a place that these "
    "coordinates do not cover, such as a pole, so other coordinates may help"
)


def _identity(t: Array) -> Array:
    return t


class Geometry(eqx.Module):
    """A Riemannian metric g and its α-connections, in coordinates t that are vectors.

    Build one with `from_model`, `from_divergence`, `from_potential` or `from_metric`. The methods
    share these conventions:

    - Points and tangent vectors have the shape (..., d). Leading axes are batch axes, which
      broadcast, and which come first in the result.
    - `alpha` chooses the connection: +1 is the exponential one, −1 the mixture one, and 0, the
      default, Levi-Civita's.
    - Every method but `report` can be compiled and differentiated.
    - A point outside the domain, or a function that gives no geometry there, raises `DomainError`
      with the reason. A method that needs g⁻¹ raises `SingularMetricError` if there is none, and
      names the directions that cannot be identified. Under `jit` the result is NaN instead.

    Examples:
        Normal distributions have the metric diag(1, 2) / scale², and form a hyperbolic plane.

        >>> g = dfl.Geometry.from_model(lambda t: dfl.Normal(t[0], t[1]))
        >>> print(g.metric([0.0, 0.5]).dense().round(6))
        [[4. 0.]
         [0. 8.]]
        >>> print(g.scalar_curvature([0.0, 0.5]).round(6))
        -1.0
    """

    _build: Builder = eqx.field(static=True)
    _chart: Map = eqx.field(static=True, default=_identity)
    _origin: str = eqx.field(static=True, default="Geometry(...)", kw_only=True)

    def __repr__(self) -> str:
        return self._origin

    @classmethod
    def from_divergence(cls, divergence: Callable[[Array, Array], Array]) -> "Geometry":
        """Return the geometry that a divergence D induces, whose metric is g = −∂∂′D.

        The connection for α = −1 differentiates D twice in its first argument and once in its
        second, and that for α = +1 the other way round.

        Args:
            divergence: A smooth scalar function of two points, which is 0 where they are equal and
                positive elsewhere. `check_divergence` tests one.
        """
        origin = f"Geometry.from_divergence({name_of(divergence)})"
        return cls(construction.from_divergence(divergence), _origin=origin)

    @classmethod
    def from_potential(cls, potential: Potential | Map) -> "Geometry":
        """Return the Hessian geometry g = ∇²ψ, in which the coordinates are affine for α = +1.

        Args:
            potential: A strictly convex ψ, as a `Potential` or a function of a vector. For a
                potential of symmetric matrices, the coordinates are their lower triangles.

        Raises:
            ValueError: If the potential's domain has an equality constraint, as the simplex has.
        """
        origin = f"Geometry.from_potential({name_of(potential)})"
        return cls(construction.from_potential(potential), _origin=origin)

    @classmethod
    def from_metric(
        cls, metric: Callable[[Array], Any], cubic_tensor: Map | None = None
    ) -> "Geometry":
        """Return the geometry with a given metric g and cubic tensor T: Γ⁽ᵅ⁾ = Γ⁽⁰⁾ − α T / 2.

        Different coordinates are different points. So an angle gives a line and not a circle, and
        `distance` does not wrap around. For the circle, give the metric of the plane around it, and
        take its `pullback` by t ↦ (cos t, sin t).

        Such a geometry has no divergence. A trust region bounds the mean of ½ g(δ, δ) along its
        step δ, and the paths "e" and "m" of `minimize` are right to second order only.

        Args:
            metric: A function from a point to a symmetric matrix of shape (d, d), or to a `Metric`.
            cubic_tensor: A function from a point to a symmetric array of shape (d, d, d). Without
                it, every α gives Levi-Civita's connection.

        Examples:
            >>> half_plane = dfl.Geometry.from_metric(lambda t: jnp.eye(2) / t[1] ** 2)
            >>> print(half_plane.scalar_curvature([0.0, 1.0]).round(6))
            -2.0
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
        """Return the Fisher geometry of a statistical model.

        Args:
            model: A function `model(t)`, or `model(t, row)` if `x` is given. It returns one of this
                library's distributions, another object with `log_prob` (NumPyro's, distrax's), or a
                log-density function, which need not be normalised. A batch of distributions counts
                as independent observations.
            x: Covariates, with a row for each independent observation. Their information is summed.
            points: The support, as a list of outcomes. A log-density function needs this or one of
                the next two arguments. The support of an object with `log_prob` is inferred.
            interval: The support, as a pair of ends.
            counts: Whether the support is the nonnegative integers.
            key: A random key, to take expectations by Monte Carlo. Multivariate densities from
                other libraries need it.
            samples: The number of Monte Carlo draws.

        Raises:
            TypeError: If more than one of `points`, `interval`, `counts` and `key` is given.
        """
        build = construction.from_model(model, x, points, interval, counts, key, samples)
        return cls(build, _origin=f"Geometry.from_model({name_of(model)})")

    def pullback(self, function: Map) -> "Geometry":
        """Return the geometry that a map into this one induces, such as that of a submodel.

        Args:
            function: A map from new coordinates s, of any dimension, to the points t.
        """
        origin = f"{self._origin}.pullback({name_of(function)})"
        return Geometry(
            self._build, lambda s: self._chart(jnp.asarray(function(s))), _origin=origin
        )

    def reparametrize(self, function: Map) -> "Geometry":
        """Return the same geometry in new coordinates.

        Args:
            function: A map from the new coordinates to the present ones, of the same dimension.
        """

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
        """Return the metric at the points t, as a `Metric` with `dense`, `mv`, `solve` and more."""
        members = evaluate(self._source, operations.metric, {"t": t}, needs_inverse=False)
        batch = np.shape(t)[:-1]
        return BatchedMetric(members, batch) if batch else members

    def jeffreys_volume(self, t: Numbers) -> Array:
        """Return √det g at the points t: the density of Jeffreys's prior, up to a constant."""
        return evaluate(self._source, operations.jeffreys_volume, {"t": t}, needs_inverse=False)

    def log_jeffreys_volume(self, t: Numbers) -> Array:
        """Return ½ log det g, which does not overflow in many dimensions. A singular g gives −∞."""
        return evaluate(self._source, operations.log_jeffreys_volume, {"t": t}, needs_inverse=False)

    def natural_gradient(self, function: Map, t: Numbers) -> Array:
        """Return the natural gradient g⁻¹ ∇f, which is the same vector in all coordinates.

        Args:
            function: The scalar function f of one point.
            t: The points, of shape (..., d).

        Returns:
            A tangent vector at each point, of shape (..., d).
        """
        return evaluate(self._source, operations.natural_gradient, *_with_gradient(function, t))

    def steepest_descent(self, function: Map, t: Numbers) -> Array:
        """Return the direction v with g(v, v) = 1 along which a function falls fastest.

        √(2ε) v is the best step δ for the linearised function, among those with ½ g(δ, δ) ≤ ε.

        Args:
            function: A scalar function of one point.
            t: The points, of shape (..., d).

        Returns:
            A tangent vector at each point. It is 0 where the function is stationary.
        """
        return evaluate(self._source, operations.steepest_descent, *_with_gradient(function, t))

    def cubic_tensor(self, t: Numbers) -> Array:
        """Return the Amari–Chentsov tensor T = Γ⁽⁻¹⁾ − Γ⁽⁺¹⁾ at t, of shape (..., d, d, d)."""
        return evaluate(self._source, operations.cubic_tensor, {"t": t}, needs_inverse=False)

    def christoffel(self, t: Numbers, alpha: Numbers = 0.0) -> Array:
        """Return the Christoffel symbols Γ[i, j, k] = g(∇ᵢ∂ⱼ, ∂ₖ), with the lowered index last.

        Args:
            t: The points, of shape (..., d).
            alpha: The connection.

        Returns:
            An array of shape (..., d, d, d).
        """
        return evaluate(
            self._source, operations.christoffel, {"t": t}, needs_inverse=False, alpha=alpha
        )

    def connection(self, t: Numbers, v: Numbers, alpha: Numbers = 0.0) -> Array:
        """Return Γ[i, j, k] v[i] v[j] without forming Γ, so that it serves in many dimensions.

        Args:
            t: The points, of shape (..., d).
            v: A tangent vector at each.
            alpha: The connection.

        Returns:
            A covector, since k is lowered. A geodesic with the velocity v has the acceleration
            `-metric(t).solve(connection(t, v))`.
        """
        options: dict[str, Any] = {"needs_inverse": False, "alpha": alpha}
        return evaluate(self._source, operations.connection, {"t": t}, {"v": v}, **options)

    def covariant_derivative(
        self, field: Map, t: Numbers, v: Numbers, alpha: Numbers = 0.0
    ) -> Array:
        """Return the covariant derivative ∇ᵥY of a vector field Y.

        Args:
            field: The field Y, as a function from one point to a tangent vector there.
            t: The points, of shape (..., d).
            v: The direction of differentiation at each.
            alpha: The connection.

        Returns:
            A tangent vector at each point.
        """
        t, v = read_coordinates({"t": t, "v": v})

        def differentiate(t: Array, v: Array) -> tuple[Array, Array]:
            return jax.jvp(lambda t: jnp.asarray(field(t), t.dtype), (t,), (v,))

        value, derivative = map_batch(differentiate, t.shape[:-1], t, v)
        vectors = {"v": v, "The field": value, "The field's derivative": derivative}
        operation = operations.covariant_derivative
        return evaluate(self._source, operation, {"t": t}, vectors, alpha=alpha)

    def riemann(self, t: Numbers, alpha: Numbers = 0.0) -> Array:
        """Return the Riemann curvature tensor R[i, j, k, l] = g((∇ᵢ∇ⱼ − ∇ⱼ∇ᵢ) ∂ₖ, ∂ₗ).

        Args:
            t: The points, of shape (..., d).
            alpha: The connection.

        Returns:
            An array of shape (..., d, d, d, d).

        Raises:
            DomainError: If the coordinates are so nearly singular that rounding leaves fewer than
                about five digits. The other measures of curvature raise it too.
        """
        return self._curvature(operations.riemann, t, alpha)

    def ricci(self, t: Numbers, alpha: Numbers = 0.0) -> Array:
        """Return the Ricci tensor Ric[j, k] = g⁻¹[i, l] R[i, j, k, l], where R is `riemann`."""
        return self._curvature(operations.ricci, t, alpha)

    def scalar_curvature(self, t: Numbers, alpha: Numbers = 0.0) -> Array:
        """Return the scalar curvature g⁻¹[j, k] Ric[j, k]. The normal family has −(1 − α²)."""
        return self._curvature(operations.scalar_curvature, t, alpha)

    def sectional_curvature(
        self, t: Numbers, u: Numbers, v: Numbers, alpha: Numbers = 0.0
    ) -> Array:
        """Return R(u, v, v, u), divided by the squared area of the parallelogram of u and v.

        Args:
            t: The points, of shape (..., d).
            u: A tangent vector at each.
            v: Another tangent vector at each.
            alpha: The connection.

        Returns:
            The curvature of the plane that u and v span, of shape (...).

        Raises:
            DomainError: If u and v are parallel.
        """
        failure = DomainError(f"`u` and `v` must span a plane. If they do: {_CURVATURE_LOST}")
        operation, vectors = operations.sectional_curvature, {"u": u, "v": v}
        return evaluate(self._source, operation, {"t": t}, vectors, failure=failure, alpha=alpha)

    def embedding_curvature(self, function: Map, s: Numbers, alpha: Numbers = 0.0) -> Array:
        """Return the second fundamental form of a submanifold: H[a, b] is the normal part of ∇ₐ∂ᵦ.

        It is 0 everywhere if the α-geodesics that start along the submanifold stay in it.

        Args:
            function: The submanifold, as a map from its coordinates s to the points t.
            s: Points of the submanifold, of shape (..., k).
            alpha: The connection: +1 for the e-embedding curvature, and −1 for the m-embedding one.

        Returns:
            An array of shape (..., k, k, d), whose last axis is a tangent vector at t.
        """
        within = Geometry(construction.submanifold(self._build, function), self._chart)
        return evaluate(within._source, embedding.embedding_curvature, {"s": s}, alpha=alpha)

    def error(self, t: Numbers) -> operations.Errors:
        """Estimate the numerical error of the metric and the cubic tensor at the points t.

        Returns:
            The absolute errors of their entries, in the fields `metric` and `cubic_tensor`. They
            are standard errors for Monte Carlo, compare two rules for quadrature, and are otherwise
            0.
        """
        return evaluate(self._source, operations.error, {"t": t}, needs_inverse=False)

    def report(self, points: Numbers) -> Diagnosis:
        """Diagnose the geometry at some points, and suggest an optimizer for it.

        Args:
            points: The points to test, of shape (..., d).

        Returns:
            A summary that prints as a table, with the fields `condition`, `scaled_condition`,
            `unidentified`, `is_dually_flat`, `affine_for` and `optimizer`.
        """
        (points,) = read_coordinates({"points": points})
        points = points.reshape(-1, points.shape[-1])
        return diagnose(self._source(points), points)

    def dually_flat(self, base: Numbers, *, dtype: DTypeLike | None = None) -> DuallyFlat:
        """Recover the affine charts θ and η and the canonical divergence, from any coordinates.

        Args:
            base: One point. Both charts are 0 there, and ∂θ/∂t is the identity.
            dtype: The precision, which is float64 by default. `jnp.float32` accepts fewer digits.

        Returns:
            A `DuallyFlat`, with the methods `natural(t)`, `expectation(t)` and `divergence(a, b)`.

        Raises:
            DomainError: If the geometry is curved at `base` for α = ±1, or is known only by
                Monte Carlo. The message gives the curvature. The result's methods test the paths
                to their points in the same way.
        """
        (point,) = read_coordinates({"base": base}, solver_dtype(dtype))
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
            if error := development.curvature_error(fixed, here):
                raise DomainError(f"{error}.")
        return DuallyFlat(point, self._source, self._origin)

    def exp(
        self,
        t: Numbers,
        v: Numbers,
        alpha: Numbers = 0.0,
        *,
        dtype: DTypeLike | None = None,
        throw: bool = True,
    ) -> Array:
        """Return the exponential map: the point that a geodesic reaches at time 1.

        Args:
            t: The starts, of shape (..., d).
            v: The initial velocities.
            alpha: The connection.
            dtype: The precision. The default is float64, which gives about eight digits.
                `jnp.float32` accepts fewer.
            throw: Whether a failure raises an error. If not, that member of the batch is NaN.

        Returns:
            The ends, of shape (..., d).

        Raises:
            DomainError: If a geodesic leaves the domain, or runs to infinity, before time 1.
        """
        return evaluate(
            self._source,
            operations.exp,
            {"t": t},
            {"v": v},
            failure=DomainError(
                "The geodesic leaves the domain, or runs to infinity, before time 1"
            ),
            dtype=solver_dtype(dtype),
            throw=throw,
            alpha=alpha,
        )

    def log(
        self,
        start: Numbers,
        end: Numbers,
        alpha: Numbers = 0.0,
        *,
        dtype: DTypeLike | None = None,
        throw: bool = True,
    ) -> Array:
        """Return the logarithmic map: the initial velocity of the geodesic between two points.

        Several geodesics can join two points. For α = 0 this takes the shortest that is found to
        the coordinates `end`, or else the one that grows out of the straight line. For another α it
        takes the first that is found.

        Args:
            start: The points at time 0, of shape (..., d).
            end: The points at time 1.
            alpha: The connection.
            dtype: The precision, as for `exp`.
            throw: Whether a failure raises an error. If not, that member of the batch is NaN.

        Returns:
            The velocities v with `exp(start, v, alpha)` = `end`.

        Raises:
            ConvergenceError: If no geodesic is found, as when it passes through a place that the
                coordinates omit, such as a pole.
        """
        return self._between(start, end, dtype, throw)(operations.log, alpha=alpha)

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
        """Return points on the geodesic between two points. It is the geodesic that `log` chooses.

        Args:
            start: The points at time 0, of shape (..., d).
            end: The points at time 1.
            times: The times, as an array of any shape.
            alpha: The connection.
            dtype: The precision, as for `exp`.
            throw: Whether a failure raises an error. If not, that member of the batch is NaN.

        Returns:
            An array with the batch axes, then the axes of `times`, and then the coordinates.

        Raises:
            ConvergenceError: If no geodesic is found.
        """
        solve = self._between(start, end, dtype, throw)
        return solve(operations.geodesic, times=times, alpha=alpha)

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
        """Return a tangent vector after parallel transport along a geodesic.

        Args:
            start: The points at which v is given, of shape (..., d).
            end: The points to which it is carried.
            v: The tangent vectors at `start`.
            alpha: The connection in which v stays parallel.
            along: The α of the geodesic that is followed. By default it is `alpha`.
            dtype: The precision, as for `exp`.
            throw: Whether a failure raises an error. If not, that member of the batch is NaN.

        Returns:
            The tangent vectors at `end`.

        Raises:
            ConvergenceError: If no geodesic is found.
        """
        solve, along = self._between(start, end, dtype, throw), alpha if along is None else along
        return solve(operations.transport, vectors={"v": v}, alpha=alpha, along=along)

    def distance(
        self,
        start: Numbers,
        end: Numbers,
        *,
        squared: bool = False,
        dtype: DTypeLike | None = None,
        throw: bool = True,
    ) -> Array:
        """Return the Riemannian distance: the length of the shortest geodesic that is found.

        That geodesic never passes a conjugate point, as the long arc of a great circle does. On a
        sphere or in a hyperbolic space it is therefore the shortest of all. Elsewhere a shorter one
        can escape the search. Coordinates with no divergence between them, such as angles 2π apart,
        count as one point.

        Args:
            start: The first points, of shape (..., d).
            end: The second points.
            squared: Whether to return the square, which unlike the distance is smooth at 0.
            dtype: The precision, as for `exp`.
            throw: Whether a failure raises an error. If not, that member of the batch is NaN.

        Returns:
            The distances, of shape (...).

        Raises:
            ConvergenceError: If no such geodesic is found, or another path that the search has
                measured is over 2% shorter.
        """
        square = self._between(start, end, dtype, throw)(search.squared_distance)
        return square if squared else lazy_jit(safe_sqrt)(square)

    def _source(self, points: Array, unflatten: Map = _identity) -> Source:
        """Trace the user's function for points of this dimension and dtype.

        `unflatten` turns such a point into the pytree that the function takes.
        """
        example = to_jax(np.zeros(points.shape[-1], points.dtype))
        return self._build(lambda t: self._chart(unflatten(t)), example)

    def _curvature(self, operation: Callable[..., Array], t: Numbers, alpha: Numbers) -> Array:
        return evaluate(self._source, operation, {"t": t}, failure=_CURVATURE_LOST, alpha=alpha)

    def _between(
        self, start: Numbers, end: Numbers, dtype: DTypeLike | None, throw: bool
    ) -> Callable[..., Array]:
        """Return a function that evaluates an operation on the geodesics between two points."""
        return partial(
            evaluate,
            self._source,
            points={"start": start, "end": end},
            failure=_NO_GEODESIC,
            dtype=solver_dtype(dtype),
            throw=throw,
        )


def _with_gradient(function: Map, t: Numbers) -> tuple[dict[str, Numbers], dict[str, Numbers]]:
    """Return the points t and a function's gradients there, as `evaluate` takes them."""
    (t,) = read_coordinates({"t": t})
    return {"t": t}, {"The gradient": map_batch(jax.grad(function), t.shape[:-1], t)}
