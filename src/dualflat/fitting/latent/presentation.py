"""Turns a result over a mixed model's flat parameters into the one that the user gets."""

from dataclasses import replace

import jax
import numpy as np
from jax import Array

from dualflat.execution.policy import lazy_jit
from dualflat.fitting.conclusion import shaped
from dualflat.fitting.effects import NO_VARIANCE, Description, Effects
from dualflat.fitting.latent.frames import EffectFrames
from dualflat.fitting.latent.random_effects import RandomEffects
from dualflat.fitting.latent.specification import EffectSpecification
from dualflat.fitting.result import Result
from dualflat.numerics.arrays import on_host
from dualflat.numerics.control import device_put, is_concrete
from dualflat.numerics.linalg import namespace
from dualflat.solve.implicit import constant


def for_user(random: RandomEffects, flat: Result) -> Result:
    """Describe each leaf's fitted covariance, and drop the parameters that structures have added.

    Those, such as an `AR1`'s scale, still count in `rank` and `aic`, and their uncertainty stays in
    the covariance. Effects return to the user's coordinates, which their errors already have.
    """
    source = constant(random.source) if is_concrete(flat.params) else random.source
    point, descriptions = _describe(source, random.frames, flat.params)
    size, point = random.given.start.size, on_host(point)
    at_limit, is_identified = map(on_host, (flat.optional["vanished"], flat.is_identified))
    effects = {}
    for name, fitted in flat.effects.items():
        fitted = fitted._replace(mode=point[random.leaves[name]], **descriptions[name]._asdict())
        if (added := random.added.get(name)) is not None:
            # A singular covariance is determined, although some of its parameters have no effect.
            fitted = fitted._replace(is_singular=at_limit[added].any())
            is_known = fitted.is_singular | is_identified[added].all()
            fitted = _nan_unless(is_known, fitted, "scale", "correlation", "range")
        if fitted.correlation is not None or fitted.range is not None:
            fitted = _nan_unless(_has_variance(fitted), fitted, "correlation", "range")
        effects[name] = fitted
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
    return shaped(result, random.given)


@lazy_jit
def _describe(
    source: EffectSpecification, frames: EffectFrames, point: Array
) -> tuple[Array, dict[str, Description]]:
    """Return the point with the user's effects in it, and each leaf's description there."""
    point = frames.to_user(point)
    return point, source.descriptions(point, frames.matrices)


def _has_variance(effects: Effects) -> Array:
    """Return where a correlation or a range is defined: its effects must have some variance."""
    scale, spread = on_host(effects.scale), on_host(effects.spread)
    if not scale.ndim:
        return ~(on_host(effects.degrees_of_freedom) < NO_VARIANCE * spread.size)
    with np.errstate(all="ignore"):
        explained = 1 - (spread / scale) ** 2
    varies = ~(explained.reshape(-1, scale.shape[-1]).mean(0) < NO_VARIANCE)
    return varies & varies[:, None] | np.eye(len(varies), dtype=bool)


def _nan_unless(is_known: Array, effects: Effects, *fields: str) -> Effects:
    """Return the effects with NaN in those fields, wherever they are not known."""

    def masked(values: Array) -> Array:
        return namespace(is_known, values := on_host(values)).where(is_known, values, np.nan)

    return effects._replace(**{f: jax.tree.map(masked, getattr(effects, f)) for f in fields})
