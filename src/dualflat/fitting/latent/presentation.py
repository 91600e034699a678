"""The result that the user gets, from one over a mixed model's flat parameters."""

from dataclasses import replace

import jax
import numpy as np
from jax import Array

from dualflat.execution.policy import lazy_jit
from dualflat.fitting.conclusion import shaped
from dualflat.fitting.effects import NO_VARIANCE, Description, Effects
from dualflat.fitting.latent.frames import EffectFrames
from dualflat.fitting.latent.laws import Laws
from dualflat.fitting.latent.sources import LawSource
from dualflat.fitting.result import Result
from dualflat.numerics.arrays import on_host
from dualflat.numerics.control import device_put, is_concrete
from dualflat.numerics.linalg import namespace
from dualflat.solve.implicit import constant


def presented(laws: Laws, flat: Result) -> Result:
    """The result with u for each w, and without the parameters that short forms own.

    Those still count in `rank` and `aic`, and their uncertainty stays in the covariance. The errors
    are those of u already, since only the ending can map them.
    """
    source = constant(laws.source) if is_concrete(flat.params) else laws.source
    point, descriptions = _described(source, laws.frames, flat.params)
    size, point = laws.given.start.size, on_host(point)
    vanished, is_identified = map(on_host, (flat.optional["vanished"], flat.is_identified))
    effects = {}
    for name, own in flat.effects.items():
        own = own._replace(mode=point[laws.leaves[name]], **descriptions[name]._asdict())
        if (indices := laws.owned.get(name)) is not None:
            own = _judged(own, vanished[indices].any(), is_identified[indices].all())
        effects[name] = _without_arbitrary_correlations(own)
    masks = {name: on_host(flat.optional[name])[:size] for name in ("sides", "vanished", "pinned")}
    result = replace(
        flat,
        params=point[:size],
        direction=on_host(flat.direction)[:size],
        uncertainty=flat.uncertainty.leading(size),
        is_identified=is_identified[:size],
        optional=flat.optional | masks | {"effects": device_put(effects)},
        owned=flat.params.size - size,
    )
    return shaped(result, laws.given)


@lazy_jit
def _described(
    source: LawSource, frames: EffectFrames, point: Array
) -> tuple[Array, dict[str, Description]]:
    point = frames.to_user(point)
    return point, source.descriptions(point, frames.matrices)


def _judged(effects: Effects, is_singular: Array, is_identified: Array) -> Effects:
    """A short form's effects, with NaN for a covariance that the data do not determine.

    At a singular covariance some parameters have no effect, but the covariance is determined.
    """
    is_known = is_singular | is_identified
    numbers = effects.scale, effects.correlation, effects.range
    scale, correlation, reach = jax.tree.map(lambda a: _where(is_known, a), numbers)
    return effects._replace(
        scale=scale, correlation=correlation, range=reach, is_singular=is_singular
    )


def _without_arbitrary_correlations(effects: Effects) -> Effects:
    """An effect that has no variance has neither a correlation nor a range."""
    if effects.scale is None or (effects.correlation is None and effects.range is None):
        return effects
    scale, spread = on_host(effects.scale), on_host(effects.spread)
    if not scale.ndim:
        varies = ~(on_host(effects.degrees_of_freedom) < NO_VARIANCE * spread.size)
    else:
        with np.errstate(all="ignore"):
            explained = 1 - (spread / scale) ** 2
        varies = ~(explained.reshape(-1, scale.shape[-1]).mean(0) < NO_VARIANCE)
        varies = varies & varies[:, None] | np.eye(len(varies), dtype=bool)
    numbers = effects.correlation, effects.range
    correlation, reach = jax.tree.map(lambda a: _where(varies, a), numbers)
    return effects._replace(correlation=correlation, range=reach)


def _where(is_known: Array, values: Array) -> Array:
    values = on_host(values)
    return namespace(is_known, values).where(is_known, values, np.nan)
