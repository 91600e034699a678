"""The Gauss-Newton matrix JᵀJ of a Jacobian J, and damped least-squares solves with it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeAlias

Array: TypeAlias = Any
"""An array of NumPy or of PyTorch."""
Solve = Callable[[Array], Array]
"""A linear map on vectors that reuses one factorisation."""


class GaussNewtonMetric(ABC):
    """JᵀJ for a Jacobian J of shape (residuals, parameters).

    With fewer residuals than parameters, the smaller matrix JJᵀ is formed in its place, since
    (JᵀJ + λI)⁻¹Jᵀ = Jᵀ(JJᵀ + λI)⁻¹. A subclass supplies the two operations that the array API
    standard lacks.
    """

    def __init__(self, jacobian: Array) -> None:
        self.jacobian = jacobian
        self._is_wide = jacobian.shape[0] < jacobian.shape[1]
        self._gram = self.gram(jacobian.T if self._is_wide else jacobian)

    @abstractmethod
    def gram(self, columns: Array) -> Array:
        """Return the Gram matrix columnsᵀ columns. Only its lower triangle has to be filled in."""

    @abstractmethod
    def cholesky(self, matrix: Array, shift: float) -> Solve | None:
        """Return b ↦ (matrix + shift I)⁻¹b, or `None` if rounding leaves that matrix indefinite."""

    def pseudo_inverse(self, damping: float) -> Solve | None:
        """Return r ↦ (JᵀJ + λI)⁻¹Jᵀr, or `None` if the damping λ is too small to factorise with."""
        if (solve := self.cholesky(self._gram, damping)) is None:
            return None
        if self._is_wide:
            return lambda residuals: self.jacobian.T @ solve(residuals)
        return lambda residuals: solve(self.jacobian.T @ residuals)
