"""Conversion between a user's pytree of parameters and the flat vector that solvers work on.

This file also names that vector's entries, as in `mean[dose]`, for tables and messages.
"""

from collections.abc import Callable
from numbers import Number
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from dualflat.distributions import Distribution
from dualflat.numerics.arrays import as_array, cast, is_list_of_numbers, to_jax
from dualflat.numerics.control import is_concrete
from dualflat.numerics.domains import REAL
from dualflat.numerics.frames import axis_labels, check_same_order
from dualflat.staging.tracing import paired_inputs

Labels = tuple[tuple[str, ...] | None, ...]
"""The pandas labels of each leaf's entries, with `None` for a leaf that has no labels."""


class Parameters(NamedTuple):
    """A user's parameters as one vector, with what is needed to rebuild their pytree.

    Attributes:
        start: All the numbers, in one vector.
        unravel: The map from such a vector to the pytree of numbers.
        fixed: The leaves that are not numbers, such as a network's activation function.
        labels: The names of each leaf's entries, where they are known.
    """

    start: Array
    unravel: Callable[[Array], PyTree]
    fixed: PyTree
    labels: Labels

    def unflatten(self, point: Array) -> PyTree:
        """Return the pytree that the user's function receives, for a flat vector."""
        return self.complete(self.unravel(point))

    def complete(self, numbers: PyTree) -> PyTree:
        """Add the fixed leaves to a pytree of numbers, and check any distributions within it."""
        return jax.tree.map(
            lambda node: node.checked() if isinstance(node, Distribution) else node,
            eqx.combine(numbers, self.fixed),
            is_leaf=lambda node: isinstance(node, Distribution),
        )


def split_parameters(
    params: PyTree, mask: PyTree = True, dtype: jnp.dtype | None = None, argument: str = "params"
) -> tuple[PyTree, PyTree]:
    """Split a pytree into the arrays to adjust and the rest, as `eqx.partition` does.

    Args:
        params: The user's parameters. A list of plain numbers is read as an array.
        mask: A pytree of booleans, or a prefix of one, that says which leaves may be adjusted.
        dtype: If given, every number is adjusted, in this dtype. Otherwise floats keep their
            dtypes, and integer arrays and a module's plain numbers are left alone, as counters and
            settings.
        argument: What error messages call the parameters.
    """

    def read(path: tuple, node: Any) -> Any:
        """Convert one node to an array if it holds numbers to adjust, and else leave it."""
        if isinstance(node, eqx.Module):
            return jax.tree.map_with_path(
                lambda inner, a: (
                    read(path + inner, a) if dtype is not None or eqx.is_array(a) else a
                ),
                node,
                is_leaf=None if dtype is None else is_list_of_numbers,
            )
        if not _is_numeric(node):
            return node
        if isinstance(node, Array) and dtype is None and not jnp.iscomplexobj(node):
            # JAX would demote a weakly typed array to the inputs' dtype, and lose its digits.
            return node.astype(node.dtype) if jax.typeof(node).weak_type else node
        name = "The start " * (dtype is not None) + f"`{argument}{jax.tree_util.keystr(path)}`"
        array = as_array(node, name)
        if dtype is None:
            keeps_dtype = hasattr(node, "__array__") or array.dtype.kind == "f"
            leaf_dtype = array.dtype if keeps_dtype else float
            return to_jax(cast(array, jax.dtypes.canonicalize_dtype(leaf_dtype), name))
        if is_concrete(array := array.astype(dtype)):
            REAL.check(array, name)
        return array

    params = jax.tree.map_with_path(
        read, params, is_leaf=lambda node: isinstance(node, eqx.Module) or is_list_of_numbers(node)
    )
    chosen, rest = eqx.partition(params, mask)
    free, other = eqx.partition(chosen, eqx.is_inexact_array)
    return free, eqx.combine(other, rest)


def check_trainable(leaves: list[Array]) -> None:
    """Raise `ValueError` if there is no number to train."""
    if not any(leaf.size for leaf in leaves):
        raise ValueError("`params` holds no floating-point arrays to train.")


def read_parameters(params: PyTree, dtype: jnp.dtype, argument: str = "params") -> Parameters:
    """Read every number in `params` into one vector of this dtype."""
    free, fixed = split_parameters(params, dtype=dtype, argument=argument)
    if not sum(leaf.size for leaf in jax.tree.leaves(free)):
        raise ValueError(f"`{argument}` holds no numbers, so there is nothing to fit.")
    given = map(axis_labels, filter(_is_numeric, jax.tree.leaves(params, is_list_of_numbers)))
    labels = (None if rows is None or columns else tuple(map(str, rows)) for rows, columns in given)
    return Parameters(*ravel(free), fixed, tuple(labels))


def ravel(tree: PyTree) -> tuple[Array, Callable[[Array], PyTree]]:
    """Do what `ravel_pytree` does, for leaves of one dtype. Concrete ones need no compiling."""
    leaves, structure = jax.tree.flatten(tree)
    xp = np if is_concrete(leaves) else jnp
    ends = np.cumsum([leaf.size for leaf in leaves]).tolist()
    places = [(slice(end - a.size, end), a.shape) for a, end in zip(leaves, ends, strict=True)]

    def unravel(point: Array) -> PyTree:
        return jax.tree.unflatten(
            structure, [point[place].reshape(shape) for place, shape in places]
        )

    return jax.device_put(xp.concatenate([xp.asarray(a).ravel() for a in leaves])), unravel


def _is_numeric(leaf: Any) -> bool:
    """Return whether a leaf is a number, an array or a list of numbers. A `bool` is a setting."""
    is_number = isinstance(leaf, Number) and not isinstance(leaf, bool)
    return is_number or hasattr(leaf, "__array__") or eqx.is_array(leaf) or is_list_of_numbers(leaf)


def label_by_columns(
    parameters: Parameters, model: Callable[[PyTree, PyTree], Any], row: PyTree, tables: Labels
) -> Parameters:
    """Name each leaf's entries after the columns of the data frame that the model multiplies it by.

    `row` is one row of the inputs, and `tables` has the column names of each of its leaves. A
    parameter that meets frames with different columns gets no names. One that already has the same
    names in another order is refused.
    """
    numbers = jax.eval_shape(parameters.unravel, parameters.start)
    pairs = paired_inputs(lambda p, row: model(parameters.complete(p), row), numbers, row)
    labels = list(parameters.labels)
    for i, given in enumerate(parameters.labels):
        partners = {
            columns for j, columns in enumerate(tables, len(labels)) if columns and (i, j) in pairs
        }
        for columns in partners:
            check_same_order(given or (), columns, "The start is", "the columns of `x` are")
        if given is None and len(partners) == 1:
            labels[i] = partners.pop()
    return parameters._replace(labels=tuple(labels))


def parameter_names(shapes: PyTree, labels: Labels) -> list[str]:
    """Return a name for each entry of the flat vector, such as `w[0, 1]` or `mean[dose]`.

    A leaf's labels are used if exactly one of its axes has their length.
    """
    names = []
    for (path, leaf), given in zip(jax.tree.leaves_with_path(shapes), labels, strict=True):
        key = jax.tree_util.keystr(path, simple=True, separator=".").lstrip("_")
        axes: list[Any] = [range(length) for length in leaf.shape]
        matches = [axis for axis, length in enumerate(leaf.shape) if given and len(given) == length]
        if len(matches) == 1:
            axes[matches[0]] = given
        for index in np.ndindex(leaf.shape):
            entry = ", ".join(str(axis[i]) for axis, i in zip(axes, index, strict=True))
            if len(matches) == 1 and not key:
                names.append(entry)
            else:
                names.append((key or "params") + (f"[{entry}]" if index else ""))
    return names
