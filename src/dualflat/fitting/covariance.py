"""The covariance of an estimate, which every interval, table and summary of a result reads."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, Literal

import equinox as eqx
import numpy as np
from jax import Array

from dualflat.metrics.base import MAX_FRAME_DIMENSION
from dualflat.numerics.arrays import on_host
from dualflat.numerics.control import device_put
from dualflat.numerics.errors import SizeError, check_size
from dualflat.numerics.linalg import finite_part, matmul, namespace, scaled_eigh
from dualflat.numerics.tolerances import rank_tolerance

Source = Literal["expected", "observed", "sandwich"]
Product = Callable[[np.ndarray], np.ndarray]
"""A matrix that is never formed, as its product with a matrix of columns."""


class Covariance(eqx.Module):
    """The covariance matrix C of the flattened parameters, with its degrees of freedom.

    A subclass chooses how C is stored, and supplies `product`. Its arrays may hold anything in the
    rows of parameters for which `is_known` is false. The methods here give NaN for those.
    """

    variances: Array
    """The diagonal of C. It is 0 for a fixed parameter, and NaN where it was too costly to
    compute."""
    is_known: Array
    """False for a parameter that the data do not identify, and for all if the fit failed."""
    degrees_of_freedom: Array
    """The degrees of freedom of an estimate over its standard error. ∞ is the normal limit."""
    source: Source = eqx.field(static=True)
    """Whether C is the inverse of the expected or the observed information, or the sandwich."""

    @abstractmethod
    def product(self, columns: Any) -> Array:
        """Return C @ columns, for a matrix that is 0 in the rows of the unknown parameters."""

    def standard_errors(self) -> Array:
        """Return the standard error of each parameter, or NaN."""
        variances, is_known = on_host(self.variances), on_host(self.is_known)
        xp = namespace(variances, is_known)
        return xp.sqrt(xp.where(is_known, abs(variances), xp.nan))

    def standard_errors_of(self, slopes: Array) -> Array:
        """Return the delta method's standard errors of functions, from their gradients as rows."""
        slopes, is_known = on_host(slopes), on_host(self.is_known)
        variances = self._quadratic(slopes * is_known)
        xp = namespace(variances, slopes)
        return xp.sqrt(xp.where(((slopes != 0) & ~is_known).any(1), xp.nan, abs(variances)))

    def root_of(self, slopes: np.ndarray) -> np.ndarray:
        """Return a square root of the covariance of functions, from their gradients as rows."""
        return self.root_of_matrix(slopes @ np.asarray(self.product(slopes.T)))

    @staticmethod
    def root_of_matrix(matrix: Any) -> Any:
        """Return R with R Rᵀ = matrix, without the directions whose variance is only rounding."""
        values, axes, units = scaled_eigh(matrix)
        is_kept = values > rank_tolerance(matrix)
        root = units[:, None] * axes[:, is_kept] * np.sqrt(values[is_kept])
        return root * (matrix.diagonal() > 0)[:, None]

    def dense(self) -> Array:
        """Return C as a matrix, with NaN in the rows and columns of the unknown parameters."""
        matrix, is_known = self._matrix(), on_host(self.is_known)
        is_entry_known = is_known[..., None] & is_known[..., None, :]
        return device_put(namespace(matrix, is_known).where(is_entry_known, matrix, np.nan))

    def leading(self, size: int) -> "Covariance":
        """Return the marginal covariance of the first `size` parameters."""
        matrix = device_put(self._matrix()[:size, :size])
        return MatrixCovariance(*self._leading_fields(size), matrix)

    def _leading_fields(self, size: int) -> tuple[Array, Array, Array, Source]:
        variances, is_known = (on_host(a)[:size] for a in (self.variances, self.is_known))
        return *device_put((variances, is_known)), self.degrees_of_freedom, self.source

    def _quadratic(self, slopes: Array) -> Array:
        """Return cᵀ C c for each row c."""
        return (slopes.T * self.product(slopes.T)).sum(0)

    def _matrix(self) -> Array:
        size = len(self.variances)
        check_size(size, size, "The covariance matrix", _REMEDY)
        return self.product(np.diag(np.asarray(self.is_known, self.variances.dtype)))


_REMEDY = "`stderr` has its diagonal, and `derive` gives the error of any function."


class RootCovariance(Covariance):
    """A covariance that is stored as a square root, C = root rootᵀ.

    Where estimates are almost collinear, as for a year and its square, the standard error of a
    prediction then keeps the digits that cᵀ C c would lose.
    """

    root: Array

    def product(self, columns: Any) -> Array:
        root = finite_part(on_host(self.root))
        return matmul(root, matmul(root.T, columns))

    def root_of(self, slopes: np.ndarray) -> np.ndarray:
        return slopes @ np.asarray(finite_part(on_host(self.root)))

    def _quadratic(self, slopes: Array) -> Array:
        return (matmul(slopes, on_host(self.root)) ** 2).sum(1)

    def _matrix(self) -> Array:
        root, size = on_host(self.root), self.variances.shape[-1]
        check_size(size, size, "The covariance matrix", _REMEDY)
        return matmul(root, root.mT)


class MatrixCovariance(Covariance):
    """A covariance that is stored as the matrix itself."""

    matrix: Array

    @classmethod
    def of(cls, matrix: Array, source: Source) -> "MatrixCovariance":
        """Wrap a matrix, in which NaN on the diagonal marks the unknown parameters."""
        variances = on_host(matrix).diagonal()
        xp = namespace(variances)
        freedom = xp.asarray(np.inf, matrix.dtype)
        return device_put(cls(variances, ~xp.isnan(variances), freedom, source, matrix))

    def product(self, columns: Any) -> Array:
        return matmul(finite_part(self._matrix()), columns)

    def _matrix(self) -> Array:
        return on_host(self.matrix)


class ImplicitCovariance(Covariance):
    """A covariance that is too large to store, known by its diagonal and perhaps a `Product`.

    The product holds a factorisation and the data. It lies outside the pytree, and is not saved.
    """

    def with_product(self, product: Product) -> Covariance:
        """Attach the product. A small covariance is then formed, so that it can be saved."""
        vars(self)["_product"] = product
        if len(self.variances) > MAX_FRAME_DIMENSION:
            return self
        fields = self.variances, self.is_known, self.degrees_of_freedom, self.source
        return MatrixCovariance(*fields, self.dense())

    def leading(self, size: int) -> Covariance:
        marginal = ImplicitCovariance(*self._leading_fields(size))
        if "_product" not in vars(self):
            return marginal
        padding = (0, len(self.variances) - size), (0, 0)
        return marginal.with_product(lambda v: np.asarray(self.product(np.pad(v, padding)))[:size])

    def product(self, columns: Any) -> Array:
        if "_product" not in vars(self):
            raise SizeError(
                f"No covariance matrix is kept for more than {MAX_FRAME_DIMENSION:,} parameters "
                "here. `stderr` has its diagonal."
            )
        # A failed fit has nothing to factorise.
        return vars(self)["_product"](columns) if np.any(self.is_known) else 0 * columns

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_product"}
