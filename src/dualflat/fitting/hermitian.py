"""`minimize` over complex Hermitian matrices, which it sees as half of their real forms.

That keeps the trace. The loss reads the nearest real form, so the minimum and the duality gap over
all symmetric matrices are those over the Hermitian ones.
"""

from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import PyTree

from dualflat.numerics.arrays import is_list_of_numbers
from dualflat.potentials import Potential
from dualflat.potentials.hermitian import complex_form, is_complex, real_form


def as_symmetric(start: PyTree, geometry: Any) -> tuple[PyTree, Callable[[PyTree], PyTree]]:
    """Return the start with real matrices for its Hermitian ones, and the inverse function.

    The function is linear, and takes any leading axes. A complex leaf under a potential that has no
    use for it is left as it is, for the reader of parameters to refuse.
    """

    def is_potential(node: object) -> bool:
        return isinstance(node, Potential)

    layout: Any
    leaves, layout = jax.tree.flatten(start, is_list_of_numbers)
    potentials = jax.tree.leaves(geometry, is_potential)
    if not (any(map(is_complex, leaves)) and potentials and all(map(is_potential, potentials))):
        return start, lambda params: params
    spread = jax.tree.broadcast(geometry, layout.unflatten(range(len(leaves))), is_potential)
    pairs = zip(leaves, jax.tree.leaves(spread, is_potential), strict=True)
    flags = [is_complex(leaf) and potential._is_spectral for leaf, potential in pairs]

    def restored(params: PyTree) -> PyTree:
        pairs = zip(layout.flatten_up_to(params), flags, strict=True)
        return layout.unflatten(2 * complex_form(a) if flag else a for a, flag in pairs)

    halves = (real_form(a, "`start`") / 2 if f else a for a, f in zip(leaves, flags, strict=True))
    return layout.unflatten(halves), restored
