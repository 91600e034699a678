"""The interface that every form of metric shares."""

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
MAX_FRAME_DIMENSION = 2_000
"""Above this dimension, a form that is smaller than the dense matrix gives no dense inverse."""
INDEFINITE = "This is no metric: its matrix has a negative eigenvalue, beyond rounding."


class Inverse(NamedTuple):
    """A metric's inverse on the directions that it can tell apart."""

    diagonal: Array
    frame: Array | None
    """Columns that are orthonormal in the metric, or zero: the inverse is `frame @ frame.T`."""
    rank: Array
    unidentified: Array
    """Which coordinates take part in a direction that the metric gives no length."""


def check_damping(damping: ArrayLike) -> Array:
    return NONNEGATIVE.guard(namespace(damping).asarray(damping), "`damping`")


def unless_failed(result: Array, has_failed: Array, error: Exception) -> Array:
    """Raise the error, or give NaN under `jit`."""
    if is_concrete(has_failed) and has_failed:
        raise error
    return result * namespace(result, has_failed).where(has_failed, np.nan, 1).astype(result.dtype)


def entries(ndim: int) -> Callable[[Numbers], Array]:
    """A converter to a float array with so many axes. A NumPy array stays one, but is copied."""

    def convert(value: Any) -> Array:
        if not eqx.is_inexact_array(value):
            value = jnp.asarray(as_floats({"A metric's entries": value})[0])
        if value.ndim != ndim:
            raise ValueError(f"This metric needs {ndim}-dimensional arrays, got {value.shape}.")
        return owned(value)

    return convert


class Metric(Printable):
    """A positive semidefinite operator G on vectors."""

    @abstractmethod
    def mv(self, v: Array) -> Array:
        """G v."""

    @abstractmethod
    def diagonal(self) -> Array:
        """The diagonal of G."""

    @abstractmethod
    def solve(self, v: Array, *, damping: ArrayLike = 0.0) -> Array:
        """(G + damping I)⁻¹ v.

        If that matrix is singular, the directions that it gives no length are dropped. The
        solution is then the shortest, with each coordinate measured in units of `norms()`. A form
        that cannot do so raises an error, or gives NaN under `jit`.
        """

    @property
    def vector(self) -> jax.ShapeDtypeStruct:
        """The shape and the dtype of the vectors that it acts on."""
        return eqx.filter_eval_shape(type(self).diagonal, self)

    def dense(self) -> Array:
        """G as a matrix."""
        size, dtype = self.vector.size, self.vector.dtype
        check_size(size, size, "The dense metric", "Use `mv` and `solve` instead.")
        return jax.lax.map(self.mv, jnp.eye(size, dtype=dtype), batch_size=min(size, 16))

    def trace(self) -> Array:
        """The sum of the diagonal."""
        return self.diagonal().sum(-1)

    @abstractmethod
    def log_det(self, *, damping: ArrayLike = 0.0) -> Array:
        """log det(G + damping I), which is −∞ if that is singular."""

    def eigenpairs(self, count: int) -> tuple[Array, Array]:
        """The `count` largest eigenvalues, in falling order, and their eigenvectors as columns."""
        self._check_count(count)
        if self.vector.size > max(_MAX_DENSE_SPECTRUM, 10 * count):
            product = jax.tree_util.Partial(type(self).mv, self)
            return leading_eigenpairs(product, self.vector, count)
        values, axes = jnp.linalg.eigh(self.dense())
        return values[::-1][:count], axes[:, ::-1][:, :count]

    @abstractmethod
    def factorize(self, scale: Array) -> Callable[[ArrayLike], Solve]:
        """The map λ ↦ (v ↦ (G + λ diag(scale)²)⁻¹ v) for v in the range of G.

        This is what an optimizer's inner loop calls, so it is as cheap as the form allows.
        """

    def restricted(self, is_kept: Array) -> "Metric":
        """Return the metric with zeros in the rows and columns that are not kept.

        This default serves a form that is a root.
        """
        return jax.tree.map(lambda a: a * is_kept, self)

    def weak_parts(self, vectors: Array, ridges: Array) -> Array:
        """Each vector's part along the eigenvalues below its ridge, in the units of `norms()`."""
        solver = self.factorize(or_one(self.norms()))

        def weak_part(case: tuple[Array, Array]) -> Array:
            v, solve = case[0], solver(case[1])
            for _ in range(3):
                v = v - solve(self.mv(v))
            return v

        return map_rows(weak_part, (vectors, ridges))

    @abstractmethod
    def invert(self) -> Inverse:
        """The inverse, with the rank and the coordinates that cannot be identified."""

    def norms(self) -> Array:
        """The length of each coordinate's unit vector."""
        diagonal = self.diagonal()
        return namespace(diagonal).where(diagonal < 0, 0, diagonal) ** 0.5

    def _read(self, v: Any, size: int) -> Array:
        if not eqx.is_inexact_array(v):
            v = jnp.asarray(as_floats({"`v`": v}, like=self.vector.dtype)[0])
        if v.shape != (size,):
            raise ValueError(f"`v` must have shape ({size},), got {v.shape}. Use `jax.vmap`.")
        return v

    def _vetted(self, result: Array, damping: ArrayLike) -> Array:
        """NaN unless the entries and the damping are valid: the decompositions would hide that."""
        xp = namespace(result, damping, *jax.tree.leaves(self))
        is_valid = check_damping(damping) >= 0
        for leaf in jax.tree.leaves(self):
            is_valid &= xp.isfinite(leaf).all()
        return result * xp.where(is_valid, 1, xp.nan).astype(result.dtype)

    def _check_count(self, count: int) -> None:
        if not isinstance(count, Integral) or not 1 <= count <= self.vector.size:
            raise ValueError(f"`count` must be from 1 to {self.vector.size}, got {count!r}.")
        check_size(self.vector.size, count, "The eigenvectors", "Ask for fewer.")
