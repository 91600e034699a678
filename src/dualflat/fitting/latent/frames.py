"""Correlated effects as u = frame w, where the data inform the entries of w almost separately.

A slope on the calendar year is nearly collinear with its intercept. In the sum of the data's
information and the precision of a nearly singular covariance, the data would then lose their
digits. In w the covariates are as if centred. A frame is constant, so the model stays linear in
its effects, and any invertible one gives the same integral.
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
from dualflat.fitting.latent.sources import Span
from dualflat.numerics.arrays import on_host
from dualflat.numerics.control import is_concrete
from dualflat.numerics.linalg import finite_part, matmul, or_one
from dualflat.numerics.matrices import solve_lower
from dualflat.solve.implicit import constant
from dualflat.staging.tracing import Staged

_SAMPLE = 256
"""So many rows show the covariates' collinearity well enough, as a rough frame serves."""
_APART = 0.1
"""A leaf needs no frame if this share of each covariate's length is orthogonal to the ones before
it. It then loses two digits at most, and saves a second trace of the model."""


class EffectFrames(eqx.Module):
    """The change between the flat parameters of a mixed model and the user's."""

    matrices: dict[str, Array]
    """An upper triangle with a unit diagonal, for each leaf that needs a frame."""
    spans: tuple[tuple[str, Span], ...] = eqx.field(static=True)

    @classmethod
    def of(
        cls, model: Staged, start: Array, x: PyTree, rows: int, spans: dict[str, Span]
    ) -> "EffectFrames":
        """Find the frames from the model's Jacobian at the start, in some of the rows `x`."""
        picks = np.linspace(0, rows - 1, _SAMPLE).astype(int)
        model, start, x = constant((model, start, jax.tree.map(lambda a: on_host(a)[picks], x)))
        matrices = {}
        for name, span in sorted(spans.items()):
            matrix, share = _frame(model, start, x, span)
            if not (is_concrete(share) and np.asarray(share) > _APART):
                matrices[name] = matrix
        return cls(matrices, tuple((name, spans[name]) for name in matrices))

    def leaves(self, point: Array) -> dict[str, Array]:
        """The user's u for each leaf that has a frame."""
        return {name: _turned(span.of(point), self.matrices[name]) for name, span in self.spans}

    def to_user(self, point: Array) -> Array:
        """The flat point with u in the place of each w."""
        return self._with(point, self.leaves(point))

    @lazy_jit
    def from_user(self, point: Array) -> Array:
        """The inverse of `to_user`."""
        return self._with(point, {name: self.solve(name, a.of(point)) for name, a in self.spans})

    def solve(self, name: str, u: Array) -> Array:
        """The w for the u of one leaf, or of one of its groups."""
        if (matrix := self.matrices.get(name)) is None:
            return u
        return matmul(u, solve_lower(matrix.T, jnp.eye(len(matrix))))

    def multiplied(self, columns: np.ndarray, is_transposed: bool = False) -> np.ndarray:
        """The matrix of `to_user`, or its transpose, times columns over the flat parameters."""
        for name, span in self.spans:
            matrix, columns = np.asarray(self.matrices[name]), np.array(columns)
            columns[span.indices] = (matrix.T if is_transposed else matrix) @ columns[span.indices]
        return columns

    def variances(self, name: str, triangles: np.ndarray) -> np.ndarray:
        """The variances of u, from the lower triangle of the covariance of each group's w."""
        matrix = np.asarray(self.matrices[name])
        rows, columns = np.tril_indices(len(matrix))
        products = matrix[:, rows] * matrix[:, columns] * (2 - (rows == columns))
        return np.maximum(triangles.reshape(-1, len(rows)) @ products.T, 0).ravel()

    def _with(self, point: Array, leaves: dict[str, Array]) -> Array:
        for name, span in self.spans:
            point = jnp.concatenate([point[: span.start], leaves[name].ravel(), point[span.stop :]])
        return point


@lazy_jit
@marked(Mark.BY_LINES)
def _turned(w: Array, matrix: Array) -> Array:
    return matmul(w, matrix.T)


@lazy_jit
def _frame(model: Staged, start: Array, x: PyTree, span: Span) -> tuple[Array, Array]:
    """Gram-Schmidt on a leaf's columns of the Jacobian, and the least share that it leaves one."""
    width = span.shape[-1]
    lines = jnp.tile(jnp.eye(width), (span.stop - span.start) // width)
    axes = jnp.pad(lines, [(0, 0), (span.start, start.size - span.stop)])

    def responses(point: Array) -> Array:
        return ravel_pytree(jax.vmap(model, (None, 0), axis_size=_SAMPLE)(point, x))[0]

    jacobian = finite_part(jax.vmap(lambda v: jax.jvp(responses, (start,), (v,))[1], 0, 1)(axes))
    lengths = jnp.linalg.norm(jacobian, axis=0)
    ridge = jnp.diag(jnp.where(lengths > 0, 1e-12, 1))
    triangle = jnp.linalg.qr(jnp.vstack([jacobian / or_one(lengths), ridge]), "r")
    unit = triangle * or_one(lengths) / (triangle.diagonal() * or_one(lengths))[:, None]
    matrix = jnp.eye(width) + jnp.triu(finite_part(solve_lower(unit.T, jnp.eye(width)).T), 1)
    return matrix, abs(triangle.diagonal()).min()
