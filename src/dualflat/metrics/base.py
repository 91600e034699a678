"""`Metric`, the interface that every stored form of a metric shares, and its input checks."""

from abc import abstractmethod
from collections.abc import Callable
from numbers import Integral
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from dualflat.execution.values import owned
from dualflat.numerics.arrays import Numbers, as_floats
from dualflat.numerics.control import is_concrete, map_rows
from dualflat.numerics.domains import NONNEGATIVE
from dualflat.numerics.errors import check_size
from dualflat.numerics.krylov import leading_eigenpairs
from dualflat.numerics.linalg import namespace, or_one
from dualflat.numerics.text import Printable

Solve = Callable[[Array], Array]

_MAX_DENSE_SPECTRUM = 300
"""Up to this dimension, `eigenpairs` forms the matrix. Above it, iterating is quicker."""
MAX_FRAME_DIMENSION = 2_000
"""Above this dimension, a compact form gives only its inverse's diagonal, to save memory."""
INDEFINITE = "This is no metric: its matrix has a negative eigenvalue, beyond rounding."


class Inverse(NamedTuple):
    """The inverse of a metric, or a generalised inverse if it is singular.

    Attributes:
        diagonal: The inverse's diagonal. For a Fisher information, these are the variances.
        frame: A matrix F for which the inverse is F Fᵀ, or `None` if that would be too large. Its
            columns are orthonormal in the metric, or zero.
        rank: The metric's numerical rank.
        unidentified: Which coordinates take part in a direction that the metric gives no length.
    """

    diagonal: Array
    frame: Array | None
    rank: Array
    unidentified: Array


def check_damping(damping: ArrayLike) -> Array:
    """Return the damping as an array. A negative one raises `DomainError`, or is NaN if traced."""
    return NONNEGATIVE.guard(namespace(damping).asarray(damping), "`damping`")


def unless_failed(result: Array, has_failed: Array, error: Exception) -> Array:
    """Return the result. If `has_failed`, raise the error instead, or give NaN under `jit`."""
    if is_concrete(has_failed) and has_failed:
        raise error
    return result * namespace(result, has_failed).where(has_failed, np.nan, 1).astype(result.dtype)


def entries(ndim: int) -> Callable[[Numbers], Array]:
    """Return a field's converter to a float array with `ndim` axes. NumPy arrays are copied."""

    def convert(value: Any) -> Array:
        if not eqx.is_inexact_array(value):
            value = jnp.asarray(as_floats({"A metric's entries": value})[0])
        if value.ndim != ndim:
            raise ValueError(f"This metric needs {ndim}-dimensional arrays, got {value.shape}.")
        return owned(value)

    return convert


class Metric(Printable):
    """A positive semidefinite matrix G, such as a Fisher information, in some stored form.

    `fisher` and `Geometry.metric` return one. The methods take one vector of shape (n,): use
    `jax.vmap` for more. A metric is a pytree, so it passes through `jit`, `vmap` and `grad`.

    Examples:
        >>> metric = dfl.DenseMetric([[2.0, 1.0], [1.0, 2.0]])
        >>> print(metric.mv([1.0, 0.0]))
        [2. 1.]
        >>> print(metric.solve([3.0, 3.0]).round(6))
        [1. 1.]
        >>> print(metric.eigenpairs(2)[0].round(6))
        [3. 1.]
    """

    @abstractmethod
    def mv(self, v: Array) -> Array:
        """Multiply a vector by the metric.

        Args:
            v: A vector of shape (n,).

        Returns:
            The vector G v.
        """

    @abstractmethod
    def diagonal(self) -> Array:
        """Return the diagonal of G, of shape (n,)."""

    @abstractmethod
    def solve(self, v: Array, *, damping: ArrayLike = 0.0) -> Array:
        """Solve (G + damping I) x = v. For a gradient v, this gives the natural gradient.

        If that matrix is singular, the directions that it gives no length are dropped. The solution
        is then the shortest, with each coordinate measured in units of `norms()`.

        Args:
            v: A vector of shape (n,).
            damping: A nonnegative number to add to the diagonal.

        Returns:
            The vector x. Under `jit` it is NaN in place of any error below.

        Raises:
            DomainError: If `damping` is negative, or a dense or Kronecker matrix is indefinite.
            SingularMetricError: If the matrix is singular, and this form cannot drop directions.
            ConvergenceError: If this form solves by iteration, and that fails.
        """

    @property
    def vector(self) -> jax.ShapeDtypeStruct:
        """Return the shape and the dtype of the vectors that the metric acts on."""
        return eqx.filter_eval_shape(type(self).diagonal, self)

    def dense(self) -> Array:
        """Return G as a matrix of shape (n, n).

        Raises:
            SizeError: If it would have more than 10⁸ entries.
        """
        size, dtype = self.vector.size, self.vector.dtype
        check_size(size, size, "The dense metric", "Use `mv` and `solve` instead.")
        return jax.lax.map(self.mv, jnp.eye(size, dtype=dtype), batch_size=min(size, 16))

    def trace(self) -> Array:
        """Return the sum of the diagonal."""
        return self.diagonal().sum(-1)

    @abstractmethod
    def log_det(self, *, damping: ArrayLike = 0.0) -> Array:
        """Compute the log-determinant.

        Args:
            damping: A nonnegative number to add to the diagonal.

        Returns:
            The number log det(G + damping I), which is −∞ if that matrix is singular.
        """

    def eigenpairs(self, count: int) -> tuple[Array, Array]:
        """Compute the largest eigenvalues and their eigenvectors.

        Args:
            count: How many to compute, from 1 to n.

        Returns:
            The eigenvalues in falling order, and the eigenvectors as the columns of an (n, count)
                array.

        Raises:
            ConvergenceError: If the iteration for a large metric fails. Under `jit` the result is
                NaN.
            SizeError: If the eigenvectors would have more than 10⁸ entries.
        """
        self._check_count(count)
        if self.vector.size > max(_MAX_DENSE_SPECTRUM, 10 * count):
            product = jax.tree_util.Partial(type(self).mv, self)
            return leading_eigenpairs(product, self.vector, count)
        values, axes = jnp.linalg.eigh(self.dense())
        return values[::-1][:count], axes[:, ::-1][:, :count]

    @abstractmethod
    def factorize(self, scale: Array) -> Callable[[ArrayLike], Solve]:
        """Prepare the damped solves of a Levenberg-Marquardt step, as cheaply as the form allows.

        Args:
            scale: The positive scale of each coordinate, of shape (n,).

        Returns:
            The map λ ↦ (v ↦ (G + λ diag(scale)²)⁻¹ v), for v in the range of G. It checks no input.
        """

    def restricted(self, is_kept: Array) -> "Metric":
        """Return the metric with zeros in the rows and columns where `is_kept` is false.

        This default is right only for a form that stores a square root of G.
        """
        return jax.tree.map(lambda a: a * is_kept, self)

    def weak_parts(self, vectors: Array, ridges: Array) -> Array:
        """Return the part of each vector that lies along the metric's nearly null directions.

        With G scaled to a unit diagonal, the component along an eigenvalue λ is multiplied by
        (ridge / (λ + ridge))³. So it is kept if λ is far below the ridge, and removed if far above.

        Args:
            vectors: The vectors, as the rows of an array.
            ridges: The threshold for each vector.
        """
        solver = self.factorize(or_one(self.norms()))

        def weak_part(case: tuple[Array, Array]) -> Array:
            v, solve = case[0], solver(case[1])
            for _ in range(3):
                v = v - solve(self.mv(v))
            return v

        return map_rows(weak_part, (vectors, ridges))

    @abstractmethod
    def invert(self) -> Inverse:
        """Invert the metric on the directions that it gives a length.

        Returns:
            A named tuple of the inverse's `diagonal`, a `frame` F with inverse F Fᵀ (or `None` if
                that is too large), the `rank`, and a mask of the `unidentified` coordinates.
        """

    def norms(self) -> Array:
        """Return √diag(G): the length of each coordinate's unit vector."""
        diagonal = self.diagonal()
        return namespace(diagonal).where(diagonal < 0, 0, diagonal) ** 0.5

    def _read(self, v: Any, size: int) -> Array:
        """Convert `v` to a float vector, and check that it has this size."""
        if not eqx.is_inexact_array(v):
            v = jnp.asarray(as_floats({"`v`": v}, like=self.vector.dtype)[0])
        if v.shape != (size,):
            raise ValueError(f"`v` must have shape ({size},), got {v.shape}. Use `jax.vmap`.")
        return v

    def _nan_if_invalid(self, result: Array, damping: ArrayLike) -> Array:
        """Return the result, or NaN if an entry or the damping is invalid.

        The decompositions replace NaN by 0 so as not to hang, and so would hide it.
        """
        xp = namespace(result, damping, *jax.tree.leaves(self))
        is_valid = check_damping(damping) >= 0
        for leaf in jax.tree.leaves(self):
            is_valid &= xp.isfinite(leaf).all()
        return result * xp.where(is_valid, 1, xp.nan).astype(result.dtype)

    def _check_count(self, count: int) -> None:
        """Check the number of eigenpairs that is asked for."""
        if not isinstance(count, Integral) or not 1 <= count <= self.vector.size:
            raise ValueError(f"`count` must be from 1 to {self.vector.size}, got {count!r}.")
        check_size(self.vector.size, count, "The eigenvectors", "Ask for fewer.")
