"""The predictive distribution of new responses, with the uncertainty of the estimates in it.

The model is evaluated at draws of the parameters and of any new random effects. For each row, the
variance v of those predictions changes with the variance parameters, which gives it Satterthwaite's
degrees of freedom. A normal response that is linear in the draws then has Student's t distribution.
Any other gets the mixture over the draws, widened to the variance that a t distribution would have.
"""

from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array
from jaxtyping import PyTree

from dualflat.data.parameters import ravel, read_parameters
from dualflat.distributions import Distribution, IntervalCensored, Mixture, Normal, StudentT
from dualflat.execution.policy import lazy_jit
from dualflat.fitting.effects import new_shapes, with_new_groups
from dualflat.fitting.prediction import Predictor
from dualflat.fitting.questions.estimability import Collinearity, check_estimable
from dualflat.fitting.sandwich import SandwichCovariance
from dualflat.fitting.small_sample import OneScale, Reference
from dualflat.numerics.errors import DomainError, check_count, check_size
from dualflat.numerics.tolerances import acceptance_tolerance
from dualflat.staging.tracing import Staged

_STEP = 1e-2
"""The step of a finite difference, in standard errors. A larger one sees curvature. A smaller one
is blurred by the Monte Carlo error in a large mixed model."""
_SPREAD_RATIO = 1.03
"""The factor that widens a row's draws is rounded to a power of this, so it errs by at most 1.5%.
Each power that occurs costs one evaluation of all rows."""
_MAX_INVALID = 0.5
"""The largest share of a row's draws that may lie outside the model's domain, and be left out."""
_MAX_HALVINGS = 30
"""How often one side of an axis may have its variance halved. It is then 3e-5 of its first
length."""


class _Draws(NamedTuple):
    """Draws of the flat parameters, at one value of the variance parameters."""

    point: np.ndarray
    deviations: np.ndarray
    """The draws of the coefficients and of the known random effects, as rows, less their mean
    `point`."""
    step: float = 0.0
    """The step in the variance parameters that leads here from the estimate."""


@np.errstate(all="ignore")
def predictive(
    result: Any,
    model: Callable[[PyTree, PyTree], Distribution],
    x: PyTree,
    key: Array,
    new: dict[str, int],
    count: int,
) -> Distribution:
    """Return the distribution of a new response for each row of `x`, from `count` draws.

    `result` is the result of `fit`. `new` gives the number of new levels of each random effect.
    """
    half = max(-(-check_count(count, "draws") // 2), 2)
    optimum, conditional = result.kept.optimum, result.kept.conditional
    if isinstance(sandwich := result.uncertainty, SandwichCovariance) and sandwich.is_unseen.any():
        raise DomainError(
            "One cluster or one row alone determines some parameters, so the sandwich does not "
            "know their uncertainty, and a prediction would be too narrow. Use `derive`, which "
            "tells the functions that have a standard error, or fit without the sandwich."
        )
    rng = np.random.default_rng(np.asarray(jax.random.bits(key, (4,), "uint32")))
    shapes = new_shapes(result.effects, new)
    extended = with_new_groups(result.params, result.effects, new, None)
    predictor = Predictor.of(model, read_parameters(extended, result.loss.dtype), x, result.columns)
    widest = max(predictor.size, predictor.point.size)
    check_size(2 * half, widest, "The table of draws", "Ask for fewer rows, or fewer `draws`.")
    centre: Any = predictor.at_estimate()
    if not issubclass(type(centre), Distribution) or type(centre) is IntervalCensored:
        raise TypeError(
            "`predictive` needs a model that returns one of dualflat's distributions. In place of "
            "an `IntervalCensored`, return the distribution inside it."
        )

    normals, collinearity = partial(_normals, rng, half), Collinearity.of(result)
    # `conditional` is the random effects' distribution given the data, in a mixed model.
    if conditional is None:
        draws, dispersions, noise = _plain_draws(result, normals, collinearity.is_dependent)
    else:
        new_count = sum(int(np.prod(shape)) for shape in shapes.values())
        draws, dispersions, noise = _mixed_draws(result, normals, new_count)
    extend = _extension(result, new, draws[0].point, noise[0])

    def at(source: _Draws, spread: float, offsets: Any = 0) -> tuple[Any, np.ndarray]:
        """Return the rows' distributions at draws scaled by `spread`, and which are invalid."""
        points = source.point + spread * source.deviations + offsets
        if conditional is None and optimum.limits is not None:
            points = np.clip(points, optimum.limits.lower, optimum.limits.upper)
        return predictor.at_each(_each(extend, points.astype(source.point.dtype), spread * noise))

    point, deviations = draws[0].point, draws[0].deviations + dispersions
    check_estimable(
        result, lambda offset: at(draws[0], 0, offset)[0], point, deviations, collinearity
    )

    def variance(source: _Draws) -> np.ndarray:
        """Return each row's v to first order in the draws, plus a normal response's variance."""
        p = at(source, _STEP)[0]
        residual = np.asarray(p.scale).mean(0) ** 2 if isinstance(p, Normal) else 0
        means = np.asarray(p.rough().mean)
        total = np.mean(((means[:half] - means[half:]) / (2 * _STEP)) ** 2, 0) + residual
        return total if isinstance(p, Normal) else total.reshape(len(total), -1).sum(1)

    # Each row's degrees of freedom come from the slopes of log v in the variance parameters.
    rows = centre.batch_shape[:1]
    reference, total = Reference(np.full(rows, np.inf), np.ones(rows)), np.zeros(rows)
    if (small_sample := result.small_sample) is not None:
        total = variance(draws[0])
        if isinstance(small_sample, OneScale):
            slopes = np.full((total.size, 1), small_sample.slope)
        else:
            changes = [(variance(moved) / total - 1) / moved.step for moved in draws[1:]]
            slopes = np.reshape(changes, (-1, total.size)).T
        flat = small_sample.reference(np.nan_to_num(slopes, posinf=0))
        reference = Reference(*(np.reshape(a, total.shape) for a in flat))

    is_student = isinstance(centre, Normal) and np.isfinite(reference.degrees_of_freedom).all()
    if is_student and _is_linear(at(draws[0], 1)[0], centre, total):
        fields = reference.degrees_of_freedom, centre.loc, reference.inflation * np.sqrt(total)
        return StudentT(*(np.asarray(a, centre.dtype) for a in fields))
    return _mixture(lambda spread: at(draws[0], spread, dispersions), reference)


def _normals(rng: np.random.Generator, half: int, size: int) -> np.ndarray:
    """Return 2 × `half` rows of standard normal draws, with little Monte Carlo error.

    The rows come in antithetic pairs, and each column is stratified. If the columns are few, their
    covariance is exactly the identity.
    """
    line = scipy.special.ndtri(0.5 + (np.arange(half) + 0.5) / (2 * half))
    draws = rng.permuted(np.tile(line / np.sqrt(np.mean(line**2)), (size, 1)), axis=1).T
    draws *= rng.choice([-1.0, 1.0], draws.shape)
    if 0 < 2 * size <= half:
        left, _, right = np.linalg.svd(draws, full_matrices=False)
        draws = half**0.5 * left @ right
    return np.vstack([draws, -draws])


def _plain_draws(
    result: Any, normals: Callable[[int], np.ndarray], is_dependent: np.ndarray
) -> tuple[list[_Draws], Any, np.ndarray]:
    """Return the draws for a fit without random effects, in the form that `_mixed_draws` does.

    Parameters that are `is_dependent` are drawn from a generalised inverse of the information,
    which gives every estimable row its right variance.
    """
    optimum, covariance, point = result.kept.optimum, result.uncertainty, result.flat_params()
    is_drawn = np.asarray(covariance.is_known) | is_dependent
    root = covariance.root_of(np.diag(is_drawn.astype(point.dtype)))
    root = root[:, root.any(0)]
    draws = _split_normal(optimum.objective.loss, point, root, normals(root.shape[1]))
    # `OneScale` is a normal response with one unknown scale. This flags the scale's parameter.
    is_scale = isinstance(small := result.small_sample, OneScale) and (
        np.asarray(small.scale_variances) * np.asarray(small.slope) > 0
    )
    if np.any(is_scale):  # The likelihood is skewed in the scale alone.
        plain = normals(root.shape[1]) @ root.T
        return [_Draws(point, plain * ~is_scale)], draws * is_scale, np.zeros((len(draws), 0))
    return [_Draws(point, draws)], 0, np.zeros((len(draws), 0))


def _mixed_draws(
    result: Any, normals: Callable[[int], np.ndarray], new_count: int
) -> tuple[list[_Draws], Any, np.ndarray]:
    """Return the draws for a mixed model.

    Returns:
        A list of draws, at the estimate and after a step along each variance coordinate; the
        deviations of the response's dispersion parameters; and standard normal noise for
        `new_count` new effects.
    """
    conditional = result.kept.conditional
    joint, point = conditional.evaluation.joint, conditional.evaluation.mode.point
    root = conditional.root_among(~conditional.is_coefficient & ~joint.structure.is_variance)
    ends = np.cumsum([conditional.dimension, root.shape[1]])
    known, of_dispersions, noise = np.split(normals(ends[-1] + new_count), ends, 1)

    draws = [
        _Draws(neighbour.evaluation.mode.point, neighbour.deviations(known.T).T, step)
        for step, neighbour in chain([(0.0, conditional)], conditional.neighbours(_STEP))
    ]
    dispersions = np.zeros((len(known), point.size))
    dispersions[:, joint.outer] = _split_normal(
        conditional.marginal.loss, point[joint.outer], root, of_dispersions
    )
    return draws, dispersions, noise


def _split_normal(
    loss: Callable[[Any], Any], point: np.ndarray, root: np.ndarray, normals: np.ndarray
) -> np.ndarray:
    """Return draws from Geweke's (1989) split normal, less their centre.

    The axes are the columns of `root`, a square root of the covariance. Each half of an axis is
    shortened until the loss two standard errors out has risen by at most twice what its curvature
    says. That keeps the draws off a steep rise of the loss, such as a negative binomial has on one
    side when the counts are nearly Poisson.
    """
    lowest, shares = loss(point), np.ones((2, root.shape[1]))
    for index, axis in enumerate(root.T):
        near = loss(point + _STEP * axis) + loss(point - _STEP * axis) - 2 * lowest
        highest = lowest + 2 * np.nan_to_num(2 * abs(near) / _STEP**2, nan=2)
        for side, sign in enumerate((1, -1)):
            for _ in range(_MAX_HALVINGS):
                if loss(point + 2 * sign * shares[side, index] * axis) <= highest:
                    break
                shares[side, index] /= 2**0.5
    return (normals * np.where(normals > 0, *shares)) @ root.T


def _extension(result: Any, new: dict[str, int], point: np.ndarray, noise: np.ndarray) -> Staged:
    """Return the function from a fit's flat point and standard normal noise to the parameters.

    Those are the user's flat parameters, with the effects of the `new` levels added.
    """
    conditional, shapes = result.kept.conditional, new_shapes(result.effects, new)

    def extended(point: Array, noise: Array) -> Array:
        if conditional is None:
            return point
        random = conditional.evaluation.joint.structure.random
        point = random.frames.to_user(point)
        described = random.source.descriptions(point, random.frames.matrices)
        effects = {k: a._replace(law=described[k].law) for k, a in result.effects.items()}
        ends = np.cumsum([np.prod(shape, dtype=int) for shape in shapes.values()], dtype=int)
        parts = zip(shapes.items(), jnp.split(noise, ends), strict=False)
        normals = {name: part.reshape(shape) for (name, shape), part in parts}
        params = random.given.unravel(point[: random.given.start.size])
        return ravel(with_new_groups(params, effects, new, normals))[0]

    return Staged(extended, point, noise)


@lazy_jit
def _each(function: Staged, points: Array, noise: Array) -> Array:
    return jax.vmap(function)(points, noise)


def _is_linear(p: Normal, centre: Normal, variance: np.ndarray) -> bool:
    """Return whether the draws move only the means, and opposite draws by opposite amounts."""
    first, second = np.split(np.asarray(p.loc) - np.asarray(centre.loc), 2)
    scale_changes = abs(np.asarray(p.scale) - np.asarray(centre.scale))
    changes = abs(first + second).max(0) + scale_changes.max(0)
    return bool((changes <= acceptance_tolerance(changes) ** 0.5 * np.sqrt(variance)).all())


def _mixture(at: Callable[[float], tuple[Any, np.ndarray]], reference: Reference) -> Mixture:
    """Return each row's mixture over its draws, which `at(factor)` gives with a scaled spread.

    The factor is the standard deviation of the row's `reference`: `inflation` × Student's t, with
    at least 3 degrees of freedom.
    """
    freedom, inflation = (a.reshape(len(a), -1).mean(1) for a in reference)
    spreads = inflation / np.sqrt(1 - 2 / np.maximum(freedom, 3))
    exponents = np.round(np.log(spreads) / np.log(_SPREAD_RATIO))
    p: Any = None
    for exponent in np.unique(exponents):
        widened = jax.device_get(at(_SPREAD_RATIO**exponent))
        p = widened if p is None else jax.tree.map(_where_rows(exponents == exponent), widened, p)
    p, is_invalid = p
    for row in np.flatnonzero(is_invalid.mean(0) > _MAX_INVALID)[:1]:
        raise DomainError(
            f"For row {row}, the model gives no valid distribution at "
            f"{is_invalid[:, row].mean():.0%} of the parameters' draws. Write it so that every "
            "value is valid, as with `exp` for a scale, or give `bounds`."
        )
    # Another draw of its row stands in for an invalid one, with the weight 0.
    picks = np.where(is_invalid, is_invalid.argmin(0), np.arange(len(is_invalid))[:, None])
    p = jax.tree.map(lambda a: a[picks, np.arange(picks.shape[1])], p)
    if isinstance(p, Normal):
        scale = p.scale * np.expand_dims(inflation, tuple(range(1, p.scale.ndim - 1)))
        p = eqx.tree_at(lambda p: p.scale, p, scale.astype(p.dtype))
    axis = len(p.batch_shape) - 1
    weights = np.expand_dims((~is_invalid / (~is_invalid).sum(0)).T, tuple(range(1, axis)))
    return Mixture(weights, jax.device_put(jax.tree.map(lambda a: np.moveaxis(a, 0, axis), p)))


def _where_rows(is_chosen: np.ndarray) -> Callable[[Any, Any], Any]:
    """Return a function of two arrays of draws that takes the chosen rows from the first."""
    return lambda a, b: np.where(np.expand_dims(is_chosen, tuple(range(1, a.ndim - 1))), a, b)
