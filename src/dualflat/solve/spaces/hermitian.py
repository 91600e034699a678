"""Optimisation over complex Hermitian matrices, through their real forms.

The real form of A + iB is the symmetric matrix [[A, −B], [B, A]]. The solvers move over all
symmetric matrices of that size, and the loss reads the nearest real form. So the minimum and the
duality gap are the same as over the Hermitian matrices.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jaxtyping import PyTree

from dualflat.numerics.arrays import is_list_of_numbers
from dualflat.numerics.control import is_concrete
from dualflat.numerics.domains import SYMMETRIC
from dualflat.numerics.errors import DomainError
from dualflat.potentials import LogDet, Potential, VonNeumann
from dualflat.potentials.hermitian import complex_form, is_complex, real_form


class RealForms:
    """Converts between a pytree with complex Hermitian leaves and one with real symmetric leaves.

    Only complex leaves under `VonNeumann` or `LogDet` are converted. Any other complex leaf is
    left as it is, for the caller to refuse. All conversions are linear, and keep leading axes.

    Args:
        params: The user's parameters.
        geometry: A potential, a pytree of potentials, or anything else, which converts nothing.
    """

    def __init__(self, params: PyTree, geometry: Any) -> None:
        self.layout: Any
        leaves, self.layout = jax.tree.flatten(params, is_list_of_numbers)
        self.divisors: list[int | None] = [None] * len(leaves)
        potentials = jax.tree.leaves(geometry, is_potential)
        if any(map(is_complex, leaves)) and potentials and all(map(is_potential, potentials)):
            per_leaf = jax.tree.broadcast(
                geometry, self.layout.unflatten(range(len(leaves))), is_potential
            )
            self.divisors = list(map(_divisor, leaves, jax.tree.leaves(per_leaf, is_potential)))

    def embed(self, params: PyTree, name: str) -> PyTree:
        """Return the parameters with real forms in place of their Hermitian matrices."""

        def embedded(leaf: Array, divisor: int) -> Array:
            form = real_form(leaf, f"`{name}`")
            if is_concrete(form) and not SYMMETRIC.contains(form).all():
                raise DomainError(f"`{name}` must be Hermitian and finite, got {leaf}.")
            return form / divisor

        return self._map(embedded, params)

    def embed_gradient(self, grads: PyTree) -> PyTree:
        """Return the real forms of what `jax.grad` gives, which is the gradient's conjugate."""
        return self._map(lambda leaf, _: real_form(leaf.conj(), "`grads`"), grads)

    def restore(self, params: PyTree) -> PyTree:
        """Return the inverse of `embed`."""
        return self._map(lambda leaf, divisor: divisor * complex_form(leaf), params)

    def _map(self, convert: Callable[[Array, int], Array], tree: PyTree) -> PyTree:
        if not any(self.divisors):
            return tree
        pairs = zip(self.layout.flatten_up_to(tree), self.divisors, strict=True)
        return self.layout.unflatten(convert(a, divisor) if divisor else a for a, divisor in pairs)


def is_potential(node: object) -> bool:
    """Return whether a node of a pytree is a potential, and so counts as one leaf."""
    return isinstance(node, Potential)


def _divisor(leaf: Any, potential: Potential) -> int | None:
    """Return None for a leaf that is not converted, 2 if its trace must stay 1, and otherwise 1."""
    if not (is_complex(leaf) and isinstance(potential, LogDet | VonNeumann)):
        return None
    return 2 if potential.is_constrained else 1
