"""Opening optimizer states that were saved, by this release or an earlier one.

Format 1 is that of dualflat 0.1.0, and format 2 that of 0.2.0. A file is read into the layout of
its own format, whose classes end in that number, and is then converted. Their fields must keep the
names and the order under which they were saved.
"""

from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from dualflat.networks.optimizer import NaturalGradientState
from dualflat.networks.preconditioner import FisherState
from dualflat.numerics.linalg import or_one
from dualflat.preconditioning.step_rule import LeafState


class _Pace1(NamedTuple):
    newest: Array
    whole: Array
    boost: Array


class _Fisher1(NamedTuple):
    steps: Array
    skipped: Array
    entropy: Array
    statistics: list[PyTree]
    peaks: list[Array]
    inverses: list[PyTree]


class _NaturalGradient1(NamedTuple):
    momentum: Array
    pace: _Pace1
    fisher: _Fisher1


class _LeafState2(NamedTuple):
    travel: Array
    start_size: Array
    room: Array


def load_state(path: str | PathLike, like: PyTree) -> PyTree:
    """Open what `eqx.tree_serialise_leaves` or Orbax's `StandardCheckpointer` saved.

    A state from an earlier release keeps all that it holds, and what it lacks starts anew. One of
    dualflat 0.1.0 keeps its momentum, statistics and counts, and its steps start gently.

    Args:
        path: Equinox's file, or Orbax's folder.
        like: A pytree with the structure that was saved, with optimizers' states from `init`.

    Returns:
        The pytree `like`, with the saved values.

    Examples:
        >>> import equinox as eqx, tempfile
        >>> optimizer, params = dfl.whitened_gradient(), jnp.ones(2)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     eqx.tree_serialise_leaves(f"{folder}/run.eqx", (params, optimizer.init(params)))
        ...     like = jnp.zeros(2), optimizer.init(params)
        ...     params, state = dfl.load_state(f"{folder}/run.eqx", like)
        >>> print(params)
        [1. 1.]
    """
    path = Path(path)
    layouts = (
        like,
        jax.tree.map(_as_format_2, like, is_leaf=_is_leaf_state),
        jax.tree.map(_as_format_1, like, is_leaf=_has_changed),
    )
    if path.is_dir():
        import orbax.checkpoint as orbax

        with orbax.StandardCheckpointer() as checkpointer:
            saved = _telling_fields(checkpointer.metadata(path.resolve()).item_metadata)
            layout = next((a for a in layouts if _telling_fields(a) == saved), like)
            loaded = checkpointer.restore(path.resolve(), layout)
    else:
        path = path if path.suffix else path.with_suffix(".eqx")
        count = _count_arrays(path)
        counts = (len(jax.tree.leaves(eqx.filter(a, eqx.is_array_like))) for a in layouts)
        layout = next((a for a, n in zip(layouts, counts, strict=True) if n == count), like)
        loaded = eqx.tree_deserialise_leaves(path, layout)
    if layout is like:
        return loaded
    if layout is layouts[1]:
        return jax.tree.map(_from_format_2, like, loaded, is_leaf=_is_leaf_state)
    return jax.tree.map(_from_format_1, like, loaded, is_leaf=_has_changed)


def _is_leaf_state(node: object) -> bool:
    return isinstance(node, LeafState)


def _has_changed(node: object) -> bool:
    """Whether a node is a state whose layout differed in format 1."""
    return isinstance(node, NaturalGradientState | FisherState)


def _telling_fields(tree: PyTree) -> list[int]:
    """Count the leaves with each of the field names that tell the formats apart."""
    names = [
        jax.tree_util.keystr(keys[-1:], simple=True) for keys, _ in jax.tree.leaves_with_path(tree)
    ]
    return [names.count(name) for name in ("entropy", "past_length")]


def _count_arrays(path: Path) -> int:
    """Count the arrays in Equinox's file, which holds no names to tell its format by."""
    count = 0
    with path.open("rb") as file:
        while file.peek(1):
            np.load(file)
            count += 1
    return count


def _as_format_1(node: Any) -> Any:
    if isinstance(node, NaturalGradientState):
        return _NaturalGradient1(node.momentum, _Pace1(*[node.kl] * 3), _as_format_1(node.fisher))
    if isinstance(node, FisherState):
        return _Fisher1(entropy=jnp.zeros((), node.peaks[0].dtype), **node._asdict())
    return node


def _from_format_1(new: Any, old: Any) -> Any:
    if isinstance(new, FisherState):
        return FisherState(*(getattr(old, name) for name in FisherState._fields))
    if not isinstance(new, NaturalGradientState):
        return old
    # Format 1 holds a sum of gradients with the weights 0.85ᵏ, not their normalized mean.
    length = 0.15 * jnp.linalg.norm(old.momentum)
    counts = {"steps": old.fisher.steps, "skipped": old.fisher.skipped}
    return new._replace(
        momentum=0.15 * old.momentum / or_one(length),
        pace=new.pace._replace(usual_length=length, **counts),
        fisher=_from_format_1(new.fisher, old.fisher),
    )


def _as_format_2(node: Any) -> Any:
    return _LeafState2(node.travel, node.start_size, node.room) if _is_leaf_state(node) else node


def _from_format_2(new: Any, old: Any) -> Any:
    return new._replace(**old._asdict()) if _is_leaf_state(new) else old
