"""Reparametrises correlated random effects as u = frame w, to orthogonalise their covariates.

A random slope on the calendar year is nearly collinear with its random intercept. If their
covariance is also nearly singular, then adding its precision to the data's information destroys
the digits of the latter. The frame is the Gram-Schmidt triangle of the covariates, so for w they
are as if centred. It is constant, so a model that is linear in u is linear in w, and the marginal
likelihood does not depend on it.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from jaxtyping import PyTree

from dualflat.execution.marks import Mark, marked
from dualflat.execution.policy import lazy_jit
from dualflat.fitting.latent.specification import Span
from dualflat.numerics.arrays import on_host
from dualflat.numerics.control import is_concrete
from dualflat.numerics.linalg import finite_part, matmul, or_one
from dualflat.numerics.matrices import solve_lower
from dualflat.solve.implicit import constant
from dualflat.staging.tracing import Staged

_SAMPLED_ROWS = 256
"""The number of rows in which collinearity is measured. A rough frame serves, so few will do."""
_ORTHOGONAL_ENOUGH = 0.1
"""A leaf gets no frame if this share of each covariate's length is orthogonal to the ones before
it. The fit then loses two digits at most, and saves a second trace of the model."""


class EffectFrames(eqx.Module):
    """The linear map from a mixed model's flat parameters, which hold w, to the user's u."""

    matrices: dict[str, Array]
    """An upper triangle with a unit diagonal, for each leaf that needs a frame."""
    spans: tuple[tuple[str, Span], ...] = eqx.field(static=True)

    @classmethod
    def of(
        cls, model: Staged, start: Array, x: PyTree, rows: int, spans: dict[str, Span]
    ) -> "EffectFrames":
        """Find frames for the leaves at `spans`, from the model's Jacobian in a sample of `x`."""
        picks = np.linspace(0, rows - 1, _SAMPLED_ROWS).astype(int)
        model, start, x = constant((model, start, jax.tree.map(lambda a: on_host(a)[picks], x)))
        matrices = {}
        for name, span in sorted(spans.items()):
            matrix, share = _gram_schmidt(model, start, x, span)
            if not (is_concrete(share) and np.asarray(share) > _ORTHOGONAL_ENOUGH):
                matrices[name] = matrix
        return cls(matrices, tuple((name, spans[name]) for name in matrices))

    def leaves(self, point: Array) -> dict[str, Array]:
        """Return the user's u for each leaf that has a frame."""
        return {name: apply_frame(span.of(point), self.matrices[name]) for name, span in self.spans}

    def to_user(self, point: Array) -> Array:
        """Return the flat point with u in the place of each w."""
        return self._with_leaves(point, self.leaves(point))

    @lazy_jit
    def from_user(self, point: Array) -> Array:
        """Return the flat point with w in the place of each u."""
        leaves = {name: self.solve(name, span.of(point)) for name, span in self.spans}
        return self._with_leaves(point, leaves)

    def solve(self, name: str, u: Array) -> Array:
        """Return w = frame⁻¹ u, for one leaf or one of its groups."""
        if (matrix := self.matrices.get(name)) is None:
            return u
        return matmul(u, solve_lower(matrix.T, jnp.eye(len(matrix))))

    def multiply(self, columns: np.ndarray, is_transposed: bool = False) -> np.ndarray:
        """Apply the matrix of `to_user`, or its transpose, to columns over the flat parameters."""
        for name, span in self.spans:
            matrix, columns = np.asarray(self.matrices[name]), np.array(columns)
            columns[span.indices] = (matrix.T if is_transposed else matrix) @ columns[span.indices]
        return columns

    def variances(self, name: str, triangles: np.ndarray) -> np.ndarray:
        """Return the variances of u, from the lower triangle of each group's covariance of w."""
        matrix = np.asarray(self.matrices[name])
        rows, columns = np.tril_indices(len(matrix))
        products = matrix[:, rows] * matrix[:, columns] * (2 - (rows == columns))
        return np.maximum(triangles.reshape(-1, len(rows)) @ products.T, 0).ravel()

    def _with_leaves(self, point: Array, leaves: dict[str, Array]) -> Array:
        for name, span in self.spans:
            point = jnp.concatenate([point[: span.start], leaves[name].ravel(), point[span.stop :]])
        return point


@lazy_jit
@marked(Mark.BY_ROWS)
def apply_frame(w: Array, matrix: Array) -> Array:
    """Return u = matrix w for each group. The mark declares that groups do not mix."""
    return matmul(w, matrix.T)


@lazy_jit
def _gram_schmidt(model: Staged, start: Array, x: PyTree, span: Span) -> tuple[Array, Array]:
    """Orthogonalise a leaf's covariates, which are the model's derivatives in each of its columns.

    Returns:
        The frame, and the least share of a covariate's length that is orthogonal to earlier ones.
    """
    width = span.shape[-1]
    in_all_groups = jnp.tile(jnp.eye(width), (span.stop - span.start) // width)
    axes = jnp.pad(in_all_groups, [(0, 0), (span.start, start.size - span.stop)])

    def responses(point: Array) -> Array:
        return ravel_pytree(jax.vmap(model, (None, 0), axis_size=_SAMPLED_ROWS)(point, x))[0]

    jacobian = finite_part(jax.vmap(lambda v: jax.jvp(responses, (start,), (v,))[1], 0, 1)(axes))
    lengths = jnp.linalg.norm(jacobian, axis=0)
    ridge = jnp.diag(jnp.where(lengths > 0, 1e-12, 1))  # It keeps the triangle invertible.
    triangle = jnp.linalg.qr(jnp.vstack([jacobian / or_one(lengths), ridge]), "r")
    unit = triangle * or_one(lengths) / (triangle.diagonal() * or_one(lengths))[:, None]
    matrix = jnp.eye(width) + jnp.triu(finite_part(solve_lower(unit.T, jnp.eye(width)).T), 1)
    return matrix, abs(triangle.diagonal()).min()
