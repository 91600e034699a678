"""The space of natural gradient descent (Amari, 1998), in the user's own coordinates."""

from typing import Any, ClassVar, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from dualflat.geometry.sources import Source
from dualflat.metrics import DenseMetric
from dualflat.numerics.control import select
from dualflat.numerics.domains import REAL, poison
from dualflat.numerics.errors import check_size
from dualflat.numerics.krylov import estimate_diagonal
from dualflat.numerics.linalg import epsilon, matmul, or_one
from dualflat.numerics.matrices import symmetric
from dualflat.numerics.tolerances import rank_tolerance, rounding_tolerance
from dualflat.solve import path
from dualflat.solve.spaces.base import Curve, Neighbourhood, Space

Path = Literal["straight", "geodesic", "e", "m"]
MAX_DENSE_DIMENSION = 500
"""Above this many parameters the metric is by default not formed, since factorising it costs n³."""

_FLAT_ALPHA = {"e": 1, "m": -1}
"""The α of the flat connection whose geodesics the paths "e" and "m" follow exactly."""
_MAX_NEWTON_TRIALS = 300
"""The Newton trials to find the end of an e- or m-geodesic. A step that needs more is shortened."""


class NaturalSpace(Space):
    """The coordinates of a `Geometry`, with a choice of path. Points and positions are the same."""

    source: Source
    """The model, divergence, metric or potential that defines the geometry."""
    damping: ArrayLike
    """The multiple of the identity that is added to the metric, but not to the divergence."""
    path: Path = eqx.field(static=True)
    alpha: float = eqx.field(static=True)
    is_matrix_free: bool = eqx.field(static=True)

    is_mirrored: ClassVar = False

    def __init__(
        self,
        source: Source,
        start: Any,
        path: Path,
        alpha: float | None,
        matrix_free: bool | None,
        damping: ArrayLike = 0.0,
    ):
        if path not in ("straight", "geodesic", *_FLAT_ALPHA):
            raise ValueError(f'`path` must be "straight", "geodesic", "e" or "m", got {path!r}.')
        if alpha is not None and path != "geodesic":
            raise ValueError(f'`alpha` chooses among geodesics, but `path` is "{path}".')
        if matrix_free is None:
            matrix_free = start.size > MAX_DENSE_DIMENSION and path not in _FLAT_ALPHA
        if matrix_free and path in _FLAT_ALPHA:
            raise ValueError(f'The exact path "{path}" needs the dense metric. Use "geodesic".')
        if not matrix_free:
            check_size(start.size, start.size, "The metric", "Pass `matrix_free=True`.")
        self.source, self.path, self.is_matrix_free = source, path, matrix_free
        self.damping = damping
        self.alpha = _FLAT_ALPHA.get(path, float(alpha or 0))
        REAL.check(self.alpha, "`alpha`")

    def position(self, point: Array) -> Array:
        return poison(point, self.source.contains(jax.lax.stop_gradient(point)))

    def near(self, point: Array) -> Neighbourhood:
        return _NaturalNeighbourhood(self, point)

    def divergence(self, old: Array, new: Array) -> Array:
        return self.source.divergence(old, new)


class _NewtonIterate(NamedTuple):
    """The state of the damped Newton's method that finds the end of an e- or m-geodesic."""

    point: Array
    step: Array
    fraction: Array
    error: Array
    jacobian: Array
    trials: Array


class _NaturalNeighbourhood(Neighbourhood):
    """The metric at one point, as a dense matrix or through its products.

    A small ridge makes a singular metric definite, since the loss may depend on a direction that
    has no length. If the metric is dense, `frame` has columns that are orthonormal in it.
    """

    def __init__(self, space: NaturalSpace, point: Array):
        self.space, self.point, self.position = space, point, space.position(point)
        self.local = space.source.at(point)
        self.product = self.local.operator()
        damping = jnp.asarray(space.damping, point.dtype)
        if space.is_matrix_free:
            diagonal = estimate_diagonal(self.product, point)
            # A coordinate whose length is only rounding error, like a shift of all logits, would
            # take huge steps. Without damping it gets the length 1.
            is_null = diagonal <= 10 * rank_tolerance(point) ** 2 * diagonal.max()
            self.ridge = damping + rank_tolerance(point) * diagonal + (is_null & (damping == 0))
        else:
            identity = jnp.eye(point.size, dtype=point.dtype)
            matrix = symmetric(jax.lax.map(self.product, identity, batch_size=min(point.size, 50)))
            self.product, diagonal = DenseMetric(matrix).mv, jnp.abs(matrix.diagonal())
            self.ridge = damping + _ridge_if_singular(matrix)
            self.frame = DenseMetric(matrix + jnp.diag(self.ridge)).frame()
        self.diagonal = diagonal + self.ridge

    def velocity(self, heading: Array) -> Array:
        return heading

    def lower(self, heading: Array) -> Array:
        return self.product(heading) + self.ridge * heading

    def precondition(self, covector: Array) -> Array:
        if self.space.is_matrix_free:
            return covector / self.diagonal
        return matmul(self.frame, matmul(covector, self.frame))

    def curve(self, heading: Array) -> Curve:
        if self.space.path == "straight":
            return lambda time: self.point + time * heading
        if self.space.path in _FLAT_ALPHA:
            return lambda time: self._flat_end(time * self.lower(heading))
        alpha = jnp.asarray(self.space.alpha, heading.dtype) if self.space.alpha else None
        christoffel = self.local.connection(heading, alpha)
        scale = jnp.sqrt(self.diagonal)
        if self.space.is_matrix_free:
            christoffel = self.solve(christoffel, tolerance=1e-3).solution
        else:
            christoffel = self.precondition(christoffel)
        return lambda t: self.point + path.geodesic(t * heading, -(t**2) * christoffel, scale)[0]

    def _flat_end(self, target: Array) -> Array:
        """Return the point whose affine coordinates differ from this one's by `target`, or NaN.

        Those are θ for an e-step and η for an m-step. Their difference, as a covector here, is the
        geometry's `secant`, and Newton's method with backtracking inverts it.
        """
        goal = jax.lax.stop_gradient(target)

        def secant(t: Array) -> tuple[Array, Array]:
            value = self.local.secant(t, self.space.alpha) + self.ridge * (t - self.point)
            return value, poison(value, self.space.source.contains(jax.lax.stop_gradient(t)))

        def size(covector: Array) -> Array:
            return jnp.linalg.norm(matmul(covector, self.frame))

        def solve(jacobian: Array, covector: Array) -> Array:
            whitened = matmul(self.frame.T, matmul(jacobian, self.frame))
            return matmul(self.frame, jnp.linalg.solve(whitened, matmul(covector, self.frame)))

        def advance(before: _NewtonIterate) -> _NewtonIterate:
            point = before.point + before.fraction * before.step
            jacobian, value = jax.jacfwd(secant, has_aux=True)(point)
            error, trials = size(goal - value), before.trials + 1
            step = solve(jacobian, goal - value)
            fraction = jnp.minimum(4 * before.fraction, 1)
            after = _NewtonIterate(point, step, fraction, error, jacobian, trials)
            shorter = before._replace(fraction=before.fraction / 4, trials=trials)
            return select(error < before.error, after, shorter)

        def unfinished(state: _NewtonIterate) -> Array:
            has_converged = (state.error <= allowed) & (state.fraction < 1)
            return ~has_converged & (state.fraction > 1e-30) & (state.trials < _MAX_NEWTON_TRIALS)

        one = jnp.ones((), goal.dtype)
        point_size = jnp.linalg.norm(self.diagonal**0.5 * self.point)
        allowed = rounding_tolerance(goal) * or_one(size(goal) + point_size)
        no_jacobian = jnp.zeros_like(self.frame)
        first = _NewtonIterate(
            self.point, jnp.zeros_like(goal), one, jnp.inf * one, no_jacobian, jnp.int32(0)
        )
        last = jax.lax.while_loop(unfinished, advance, first)
        # The second term is 0, and gives the derivative by the implicit function theorem.
        return poison(last.point + solve(last.jacobian, target - goal), last.error <= allowed)


def _ridge_if_singular(matrix: Array) -> Array:
    """Return a small diagonal that makes a numerically singular metric definite, or else zeros."""
    diagonal, frame = jnp.abs(matrix.diagonal()), DenseMetric(matrix).frame()
    is_regular = (diagonal * jnp.sum(frame**2, axis=1)).max() < 1 / rank_tolerance(diagonal)
    floor = 100 * epsilon(diagonal) * or_one(diagonal.max())
    return jnp.where(is_regular, 0, rounding_tolerance(diagonal) * diagonal + floor)
