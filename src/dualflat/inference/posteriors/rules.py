"""The factors of a variational family: how each estimates its natural gradient, and moves.

The natural gradient of the ELBO is the slope of a regression of f = log p − log q on the scores of
q (Salimans and Knowles, "Fixed-form variational posterior approximation through stochastic linear
regression"). Solving it from the draws, and not only averaging its right-hand side, makes it exact
whenever the model is conjugate. All vectors are in a frame that is orthonormal in q's metric.

A rule deals with one member at a time, except in `draw`, `least_pairs` and `widened`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from dualflat.distributions import Bernoulli, ExponentialFamily, MultivariateNormal, Normal
from dualflat.distributions.categorical import Outcomes
from dualflat.geometry.pullback import fisher_root
from dualflat.metrics import RootMetric
from dualflat.numerics.derivatives import directional
from dualflat.numerics.domains import poison
from dualflat.numerics.linalg import epsilon, inverse_cholesky, matmul
from dualflat.numerics.matrices import diagonal, identity_like, symmetric

_RARE = 0.01
"""An outcome with a lower chance is drawn too seldom to show in a difference of gradients."""
_SINGULAR = 1e6
"""A Gram matrix estimates the identity. An inverse this large means that the draws underflow."""


class Regression(NamedTuple):
    """Averages over draws, such that gram⁻¹ cross is the slope."""

    gram: Array
    cross: Array
    mean: Array
    """For a Gaussian, that of f's gradient. Otherwise, that of the scores."""


class Solution(NamedTuple):
    gradient: Array
    error: Array
    """A vector about as long as its error: half of what the two halves disagree on."""
    control_variate: Array
    """The regression's fit, averaged over the draws. Its expectation is 0."""
    sample_gradient: Array
    """The gradient for a member that has the draws' own moments, as antithetic draws give.

    Its error amounts to a small shift of q, so Newton's method does not magnify it along a ridge.
    """


class FactorRule(ABC):
    is_smooth = True
    """Whether it uses the gradient of f."""

    @abstractmethod
    def draw(self, p: Any, key: Array, pairs: int) -> tuple[Array, Any]:
        """Draws along (pair, side, member), and what `regress` needs along (member, pair)."""

    @abstractmethod
    def regress(self, p: Any, source: Any, f: Array, slopes: Any) -> Regression:
        """Return the regression from f and its gradient at the draws."""

    @abstractmethod
    def solve(self, halves: Regression) -> Solution:
        """Solve the regression from the averages over two halves of the draws.

        Those lie along a first axis.
        """

    @abstractmethod
    def move(self, p: ExponentialFamily, v: Array, *, is_shift: bool) -> ExponentialFamily:
        """Add v to the natural parameters. If `is_shift`, a Gaussian's mean just moves by it."""

    @abstractmethod
    def least_pairs(self, p: ExponentialFamily) -> int:
        """How many it takes to solve the regression."""

    def widened(self, p: Any, factor: Array) -> ExponentialFamily:
        """p to the power 1 / factor², if it is smooth."""
        return p.with_natural(p.natural / factor**2) if self.is_smooth else p

    def narrowing(self, p: ExponentialFamily) -> Array:
        """A step that makes p ten times as narrow, if there is one."""
        return jnp.zeros_like(p.natural)

    def is_common(self, p: ExponentialFamily) -> Array:
        """For each entry of a vector, whether it concerns no rare outcome."""
        return jnp.ones_like(self.narrowing(p), bool)


class GaussianRule(FactorRule):
    """The rule for a Gaussian factor.

    With x = loc + root ε, f is fitted by a·ε − ½ εᵀ B ε, and the vector is (a, B/√2).
    """

    @abstractmethod
    def root(self, p: Any) -> Array: ...

    @abstractmethod
    def noise(self, p: Any, key: Array, pairs: int) -> Array: ...

    def draw(self, p: Any, key: Array, pairs: int) -> tuple[Array, Array]:
        noise = self.noise(p, key, pairs)
        offsets = jax.vmap(self.stretch, out_axes=1)(p, noise)
        return p.loc + jnp.stack([offsets, -offsets], axis=1), noise

    def least_pairs(self, p: ExponentialFamily) -> int:
        return math.prod(p.event_shape)

    def stretch(self, p: ExponentialFamily, v: Array) -> Array:
        """Map a vector from the frame to the space of x."""
        root = self.root(p)
        return matmul(v, root.T) if root.ndim else v[..., 0] * root

    def regress(self, p: ExponentialFamily, source: Array, f: Array, slopes: Array) -> Regression:
        root = self.root(p)
        slopes = matmul(slopes, root) if root.ndim else slopes[..., None] * root
        odd = (slopes[:, 0] - slopes[:, 1]) / 2
        gram, cross = (_mean_product(source, a) for a in (source, odd))
        return Regression(gram, cross, slopes.mean((0, 1)))

    def solve(self, halves: Regression) -> Solution:
        (gram, cross, linear), gap = _mean_and_gap(halves)
        inverse = _product(frame := _frame(gram), frame.T)
        square = -symmetric(_product(inverse, cross))
        error = symmetric(_product(inverse, gap.cross + _product(gap.gram, square)))
        control_variate = -jnp.sum(square * (gram - identity_like(gram))) / 2
        gradient = _joined(linear, square)
        return Solution(gradient, _joined(gap.mean, error), control_variate, gradient)

    def move(self, p: Any, v: Array, *, is_shift: bool) -> ExponentialFamily:
        size = p.loc.size
        linear, square = v[:size], 2**0.5 * v[size:].reshape(size, size)
        frame, root = _frame(identity_like(square) + square), self.root(p)
        shift = linear if is_shift else _product(frame, _product(frame.T, linear[:, None]))[:, 0]
        if not root.ndim:
            return Normal(p.loc + self.stretch(p, shift), root * frame[0, 0])
        root = matmul(root, frame)
        return MultivariateNormal(p.loc + self.stretch(p, shift), symmetric(matmul(root, root.T)))

    def narrowing(self, p: Any) -> Array:
        return _joined(jnp.zeros(p.loc.size, p.dtype), 99 * jnp.eye(p.loc.size, dtype=p.dtype))


def _joined(linear: Array, square: Array) -> Array:
    return jnp.concatenate([linear, square.ravel() / 2**0.5])


class NormalRule(GaussianRule):
    def root(self, p: Normal) -> Array:
        return p.scale

    def widened(self, p: Normal, factor: Array) -> Normal:
        return Normal(p.loc, factor * p.scale)

    def noise(self, p: Normal, key: Array, pairs: int) -> Array:
        return jax.random.normal(key, (len(p.loc), pairs, 1), p.dtype)


class MultivariateNormalRule(GaussianRule):
    def root(self, p: MultivariateNormal) -> Array:
        return p._root

    def widened(self, p: MultivariateNormal, factor: Array) -> MultivariateNormal:
        return MultivariateNormal(p.loc, factor**2 * p.covariance)

    def noise(self, p: MultivariateNormal, key: Array, pairs: int) -> Array:
        """Each is standard normal, but they come in orthogonal sets, which span the space well."""
        count, size = p.loc.shape
        plain = jax.random.normal(key, (count, -(-pairs // size), size, size), p.dtype)
        axes, triangle = jnp.linalg.qr(plain)
        lengths = jnp.sign(diagonal(triangle)) * jnp.linalg.norm(plain, axis=-2)
        return (axes.mT * lengths[..., None]).reshape(count, -1, size)[:, :pairs]


class ExponentialFamilyRule(FactorRule):
    """Any other exponential family. Both sides of a pair are the same draw."""

    def draw(self, p: ExponentialFamily, key: Array, pairs: int) -> tuple[Array, Any]:
        def of_member(p: ExponentialFamily, key: Array) -> tuple[Array, Any]:
            if not self.is_smooth:
                return p.sample(key, pairs), None
            x, push = jax.linearize(lambda v: _chart(p)(v).sample(key, pairs), 0 * p.natural)
            return x, jax.vmap(push, out_axes=1)(jnp.eye(p.natural.size, dtype=p.dtype))

        x, velocities = jax.vmap(of_member)(p, jax.random.split(key, p.batch_shape))
        return jnp.stack([jnp.swapaxes(x, 0, 1)] * 2, axis=1), (x.astype(p.dtype), velocities)

    def least_pairs(self, p: ExponentialFamily) -> int:
        return p.natural.shape[-1] * (1 if self.is_smooth else 4)

    def scores(self, p: Any, x: Array) -> Array:
        return matmul(p.sufficient_statistics(x) - p.expectation, _natural_frame(p))

    def regress(self, p: ExponentialFamily, source: Any, f: Array, slopes: Any) -> Regression:
        x, velocities = source
        scores = self.scores(p, x)
        # The covariance of any function with the scores is the derivative of its mean.
        frame = _natural_frame(p)
        gram = jax.vmap(lambda v: directional(p.sufficient_statistics, v)(x).mean(0), 1)(velocities)
        rates = (velocities * slopes.mean(1, keepdims=True)).reshape(len(x), len(frame), -1)
        cross = rates.sum(2).mean(0)
        return Regression(matmul(gram, frame), cross, scores.mean(0))

    def solve(self, halves: Regression) -> Solution:
        (gram, cross, mean), gap = _mean_and_gap(halves)
        ridge = epsilon(gram) ** 0.7 * identity_like(gram)  # An outcome may not have been drawn.
        inverse = jnp.linalg.inv(gram + ridge)
        slope = poison(
            matmul(inverse, cross), not self.is_smooth or jnp.abs(inverse).max() < _SINGULAR
        )
        error = matmul(inverse, gap.cross - matmul(gap.gram, slope))
        sample_gradient = (cross if self.is_smooth else slope) - mean
        return Solution(slope, error, matmul(slope, mean), sample_gradient)

    def move(self, p: ExponentialFamily, v: Array, *, is_shift: bool) -> ExponentialFamily:
        return _chart(p)(v)


class ScoreRule(ExponentialFamilyRule):
    """For draws that have no derivative, so that only the values of f can be used."""

    is_smooth = False

    def regress(self, p: ExponentialFamily, source: Any, f: Array, slopes: None) -> Regression:
        scores, values = self.scores(p, source[0]), f.mean(1, keepdims=True)
        centred = scores - scores.mean(0)
        cross = _mean_product(centred, values - values.mean())[:, 0]
        return Regression(_mean_product(centred, centred), cross, scores.mean(0))

    def is_common(self, p: ExponentialFamily) -> Array:
        frame = _contrasts(p) if isinstance(p, Outcomes) else _natural_frame(p)
        return (_RARE * jnp.max(frame**2, axis=0) < 1) | (not is_discrete(p))


class CountRule(ScoreRule):
    """Counts have no antithetic draws, so the even part of f would be noise.

    The orthogonal polynomial of second degree, as one more regressor, takes out most of it.
    """

    def scores(self, p: ExponentialFamily, x: Array) -> Array:
        linear, one = super().scores(p, x), jnp.ones_like(p.natural)
        third = directional(directional(lambda v: _chart(p)(v).expectation, one), one)(0 * one)
        return jnp.hstack([linear, linear**2 - 1 - matmul(third, _natural_frame(p)) * linear])

    def solve(self, halves: Regression) -> Solution:
        slope, error, control_variate, sample_gradient = super().solve(halves)
        bend = 2 * slope[1] * halves.mean[:, 0].mean()  # The fitted parabola's, at the draws' mean.
        return Solution(slope[:1], error[:1], control_variate, sample_gradient[:1] + bend)


class CategoricalRule(ScoreRule):
    """Categorical and multinomial factors, in a frame of Helmert's contrasts.

    The natural parameters compare each outcome with the first, so their metric is singular to
    rounding if that one is rare.
    """

    def scores(self, p: Outcomes, x: Array) -> Array:
        contrasts = _contrasts(p)
        return matmul(x, contrasts) if p.event_shape else contrasts[x.astype(int)]

    def move(self, p: Any, v: Array, *, is_shift: bool) -> ExponentialFamily:
        logits = p.logits + matmul(_contrasts(p), v)
        return p.with_natural(logits[1:] - logits[0])


def _contrasts(p: Outcomes) -> Array:
    """Orthonormal changes of the logits, each of one outcome against all those before it."""
    chances = jnp.maximum(p.probs, jnp.finfo(p.dtype).tiny ** 0.5)
    own, before = chances[1:], jnp.cumsum(chances)[:-1]
    outcome = jnp.arange(len(chances))[:, None]
    column = jnp.arange(1, len(chances))
    unscaled = (outcome == column) / own - (outcome < column) / before
    return unscaled * jax.lax.rsqrt(p.trials * (1 / own + 1 / before))


def is_discrete(p: ExponentialFamily) -> bool:
    return isinstance(p, Outcomes) or p.support.is_discrete


def rule_for(p: ExponentialFamily) -> FactorRule:
    if isinstance(p, Normal | MultivariateNormal):
        return NormalRule() if isinstance(p, Normal) else MultivariateNormalRule()
    if isinstance(p, Outcomes):
        return CategoricalRule()
    if is_discrete(p) and p.natural.shape[-1] == 1 and not isinstance(p, Bernoulli):
        return CountRule()
    return ExponentialFamilyRule() if p.has_smooth_draws and not is_discrete(p) else ScoreRule()


def _mean_and_gap(halves: Regression) -> tuple[Regression, Regression]:
    mean, gap = (Regression(*((a[0] + sign * a[1]) / 2 for a in halves)) for sign in (1, -1))
    return mean, gap


def _natural_frame(p: ExponentialFamily) -> Array:
    """Return a frame for the natural parameters.

    It is Cholesky's, so that it moves smoothly with p, and is NaN where p degenerates.
    """
    root = fisher_root(p.with_natural, p.natural)
    return _frame(RootMetric(root).dense())


def _chart(p: ExponentialFamily) -> Callable[[Array], ExponentialFamily]:
    return lambda v: p.with_natural(p.natural + matmul(_natural_frame(p), v))


# A library call for each of many 1 × 1 matrices would cost far more than the arithmetic.


def _frame(matrix: Array) -> Array:
    return jax.lax.rsqrt(matrix) if len(matrix) == 1 else inverse_cholesky(matrix)


def _product(a: Array, b: Array) -> Array:
    return a * b if len(a) == 1 else matmul(a, b)


def _mean_product(a: Array, b: Array) -> Array:
    return jnp.mean(a * b, axis=0)[None] if a.shape[1] == 1 else matmul(a.T, b) / len(a)
