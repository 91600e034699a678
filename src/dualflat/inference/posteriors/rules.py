"""How each kind of variational factor estimates its natural gradient, and takes a step.

The natural gradient of the ELBO is the slope of a linear regression of f = log p − log q on the
scores of q (Salimans and Knowles, "Fixed-form variational posterior approximation through
stochastic linear regression", 2013). Estimating both sides of the normal equations from the same
draws makes it exact whenever the model is conjugate.

Gradients and steps are vectors in a *frame*, a basis that is orthonormal in q's Fisher metric. A
rule handles one *member*, a single distribution of a batch, at a time, except in `draw`,
`least_pairs` and `widened`. In the code, the argument `p` is a factor of q, not the posterior.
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
"""Outcomes with a lower probability are drawn too seldom to show in a finite difference of
gradients, so the check for ridges holds them fixed.
"""
_MAX_INVERSE = 1e6
"""A Gram matrix estimates the identity. An inverse this large means that the draws underflow."""


class Regression(NamedTuple):
    """The normal equations of the regression, as averages over draws: slope = gram⁻¹ cross."""

    gram: Array
    cross: Array
    mean: Array
    """The mean gradient of f for a Gaussian factor, and the mean score for any other."""


class Solution(NamedTuple):
    """The natural gradient for one member of a factor, with its Monte Carlo error."""

    gradient: Array
    error: Array
    """A vector about as long as the gradient's error: half the difference between the estimates
    from two halves of the draws.
    """
    control_variate: Array
    """The regression's prediction, averaged over the draws. Its expectation is 0, so subtracting it
    from the ELBO's estimate removes noise.
    """
    sample_gradient: Array
    """The gradient for a member that has the draws' own moments, as antithetic draws give.

    Its error amounts to a small shift of q, so Newton's method does not magnify it along a ridge.
    """


class FactorRule(ABC):
    """The operations that variational inference needs of one family."""

    is_smooth = True
    """Whether draws can be differentiated, so that the rule can use the gradient of f."""

    @abstractmethod
    def draw(self, p: Any, key: Array, pairs: int) -> tuple[Array, Any]:
        """Return pairs of draws, along (pair, side, member), and their source for `regress`.

        The source is the noise behind the draws, or the draws with their derivatives. Its first
        axes are (member, pair).
        """

    @abstractmethod
    def regress(self, p: Any, source: Any, f: Array, gradients: Any) -> Regression:
        """Return the regression from f and its gradient at the draws."""

    @abstractmethod
    def solve(self, halves: Regression) -> Solution:
        """Solve the regression. Each array has a first axis for the two halves of the draws."""

    @abstractmethod
    def move(self, p: ExponentialFamily, v: Array, *, is_shift: bool) -> ExponentialFamily:
        """Add the vector v to the natural parameters.

        With `is_shift`, v's linear part is instead the change of a Gaussian's mean, in standard
        deviations, as Newton's method for the means gives it.
        """

    @abstractmethod
    def least_pairs(self, p: ExponentialFamily) -> int:
        """Return how many pairs of draws the regression needs to have full rank."""

    def widened(self, p: Any, factor: Array) -> ExponentialFamily:
        """Return p about `factor` times as wide: p^(1 / factor²), or p itself if not smooth."""
        return p.with_natural(p.natural / factor**2) if self.is_smooth else p

    def narrowing(self, p: ExponentialFamily) -> Array:
        """Return a step that makes a Gaussian ten times as narrow, and 0 for other families."""
        return jnp.zeros_like(p.natural)

    def is_common(self, p: ExponentialFamily) -> Array:
        """Return, for each entry of a vector, whether it involves no rare outcome."""
        return jnp.ones_like(self.narrowing(p), bool)


class GaussianRule(FactorRule):
    """The rule for a Gaussian factor, with antithetic draws x = loc ± root ε.

    The gradients of f are fitted by those of a·ε − ½ εᵀ B ε. The natural gradient is then (a,
    B/√2).
    """

    @abstractmethod
    def root(self, p: Any) -> Array:
        """Return the scale, or a square root of the covariance."""

    @abstractmethod
    def noise(self, p: Any, key: Array, pairs: int) -> Array:
        """Return standard normal draws ε, along (member, pair, coordinate)."""

    def draw(self, p: Any, key: Array, pairs: int) -> tuple[Array, Array]:
        noise = self.noise(p, key, pairs)
        offsets = jax.vmap(self.stretch, out_axes=1)(p, noise)
        return p.loc + jnp.stack([offsets, -offsets], axis=1), noise

    def least_pairs(self, p: ExponentialFamily) -> int:
        return math.prod(p.event_shape)

    def stretch(self, p: ExponentialFamily, v: Array) -> Array:
        """Multiply v by the root, which maps a change of ε to a change of x."""
        root = self.root(p)
        return matmul(v, root.T) if root.ndim else v[..., 0] * root

    def regress(
        self, p: ExponentialFamily, source: Array, f: Array, gradients: Array
    ) -> Regression:
        root = self.root(p)
        gradients = matmul(gradients, root) if root.ndim else gradients[..., None] * root
        odd = (gradients[:, 0] - gradients[:, 1]) / 2  # It is −B ε, and the even part is a.
        gram, cross = (_mean_product(source, a) for a in (source, odd))
        return Regression(gram, cross, gradients.mean((0, 1)))

    def solve(self, halves: Regression) -> Solution:
        (gram, cross, linear), difference = _mean_and_half_difference(halves)
        inverse = _product(frame := _orthonormal_frame(gram), frame.T)
        square = -symmetric(_product(inverse, cross))
        error = symmetric(_product(inverse, difference.cross + _product(difference.gram, square)))
        control_variate = -jnp.sum(square * (gram - identity_like(gram))) / 2
        gradient = _tangent_vector(linear, square)
        return Solution(
            gradient, _tangent_vector(difference.mean, error), control_variate, gradient
        )

    def move(self, p: Any, v: Array, *, is_shift: bool) -> ExponentialFamily:
        size = p.loc.size
        linear, square = v[:size], 2**0.5 * v[size:].reshape(size, size)
        frame, root = _orthonormal_frame(identity_like(square) + square), self.root(p)
        shift = linear if is_shift else _product(frame, _product(frame.T, linear[:, None]))[:, 0]
        if not root.ndim:
            return Normal(p.loc + self.stretch(p, shift), root * frame[0, 0])
        root = matmul(root, frame)
        return MultivariateNormal(p.loc + self.stretch(p, shift), symmetric(matmul(root, root.T)))

    def narrowing(self, p: Any) -> Array:
        added_precision = 99 * jnp.eye(p.loc.size, dtype=p.dtype)
        return _tangent_vector(jnp.zeros(p.loc.size, p.dtype), added_precision)


def _tangent_vector(linear: Array, square: Array) -> Array:
    """Pack the coefficients (a, B) into the vector (a, B/√2), whose length is the Fisher norm."""
    return jnp.concatenate([linear, square.ravel() / 2**0.5])


class NormalRule(GaussianRule):
    """The rule for a batch of independent univariate normals."""

    def root(self, p: Normal) -> Array:
        return p.scale

    def widened(self, p: Normal, factor: Array) -> Normal:
        return Normal(p.loc, factor * p.scale)

    def noise(self, p: Normal, key: Array, pairs: int) -> Array:
        return jax.random.normal(key, (len(p.loc), pairs, 1), p.dtype)


class MultivariateNormalRule(GaussianRule):
    """The rule for a Gaussian with a full covariance."""

    def root(self, p: MultivariateNormal) -> Array:
        return p._cholesky

    def widened(self, p: MultivariateNormal, factor: Array) -> MultivariateNormal:
        return MultivariateNormal(p.loc, factor**2 * p.covariance)

    def noise(self, p: MultivariateNormal, key: Array, pairs: int) -> Array:
        """Draw standard normal vectors in orthogonal sets, so the regression is well posed."""
        count, size = p.loc.shape
        plain = jax.random.normal(key, (count, -(-pairs // size), size, size), p.dtype)
        axes, triangle = jnp.linalg.qr(plain)
        lengths = jnp.sign(diagonal(triangle)) * jnp.linalg.norm(plain, axis=-2)
        return (axes.mT * lengths[..., None]).reshape(count, -1, size)[:, :pairs]


class ExponentialFamilyRule(FactorRule):
    """The rule for a non-Gaussian family whose draws can be differentiated in its parameters.

    It has no antithetic draws, so both sides of a pair are equal. The source holds the draws and
    their velocities: their derivatives along each axis of the frame.
    """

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
        """Return the regressors at draws x: the sufficient statistics, centred and whitened."""
        return matmul(p.sufficient_statistics(x) - p.expectation, _natural_frame(p))

    def regress(self, p: ExponentialFamily, source: Any, f: Array, gradients: Any) -> Regression:
        x, velocities = source
        scores = self.scores(p, x)
        # The covariance of any function with the scores is the derivative of its mean.
        frame = _natural_frame(p)
        gram = jax.vmap(lambda v: directional(p.sufficient_statistics, v)(x).mean(0), 1)(velocities)
        rates = (velocities * gradients.mean(1, keepdims=True)).reshape(len(x), len(frame), -1)
        cross = rates.sum(2).mean(0)
        return Regression(matmul(gram, frame), cross, scores.mean(0))

    def solve(self, halves: Regression) -> Solution:
        (gram, cross, mean), difference = _mean_and_half_difference(halves)
        ridge = epsilon(gram) ** 0.7 * identity_like(gram)  # An outcome may not have been drawn.
        inverse = jnp.linalg.inv(gram + ridge)
        slope = poison(
            matmul(inverse, cross), not self.is_smooth or jnp.abs(inverse).max() < _MAX_INVERSE
        )
        error = matmul(inverse, difference.cross - matmul(difference.gram, slope))
        sample_gradient = (cross if self.is_smooth else slope) - mean
        return Solution(slope, error, matmul(slope, mean), sample_gradient)

    def move(self, p: ExponentialFamily, v: Array, *, is_shift: bool) -> ExponentialFamily:
        return _chart(p)(v)


class ScoreRule(ExponentialFamilyRule):
    """The score-function rule, for draws that have no derivative. It uses only the values of f."""

    is_smooth = False

    def regress(self, p: ExponentialFamily, source: Any, f: Array, gradients: None) -> Regression:
        scores, values = self.scores(p, source[0]), f.mean(1, keepdims=True)
        centred = scores - scores.mean(0)
        cross = _mean_product(centred, values - values.mean())[:, 0]
        return Regression(_mean_product(centred, centred), cross, scores.mean(0))

    def is_common(self, p: ExponentialFamily) -> Array:
        frame = _contrasts(p) if isinstance(p, Outcomes) else _natural_frame(p)
        return (_RARE * jnp.max(frame**2, axis=0) < 1) | (not is_discrete(p))


class CountRule(ScoreRule):
    """The rule for counts with one parameter, such as Poisson's.

    Counts have no antithetic draws, so the even part of f would be noise. One more regressor, the
    orthogonal polynomial of second degree, removes most of it.
    """

    def scores(self, p: ExponentialFamily, x: Array) -> Array:
        linear, one = super().scores(p, x), jnp.ones_like(p.natural)
        second_derivative = directional(directional(lambda v: _chart(p)(v).expectation, one), one)
        skewness = matmul(second_derivative(0 * one), _natural_frame(p))
        return jnp.hstack([linear, linear**2 - 1 - skewness * linear])

    def solve(self, halves: Regression) -> Solution:
        slope, error, control_variate, sample_gradient = super().solve(halves)
        # The quadratic term adds to the slope at the mean of the draws.
        extra_slope = 2 * slope[1] * halves.mean[:, 0].mean()
        return Solution(slope[:1], error[:1], control_variate, sample_gradient[:1] + extra_slope)


class CategoricalRule(ScoreRule):
    """The rule for categorical and multinomial factors, in a frame of Helmert contrasts.

    The natural parameters compare each outcome with the first, so their metric is numerically
    singular if the first is rare. The contrasts are not.
    """

    def scores(self, p: Outcomes, x: Array) -> Array:
        contrasts = _contrasts(p)
        return matmul(x, contrasts) if p.event_shape else contrasts[x.astype(int)]

    def move(self, p: Any, v: Array, *, is_shift: bool) -> ExponentialFamily:
        logits = p.logits + matmul(_contrasts(p), v)
        return p.with_natural(logits[1:] - logits[0])


def _contrasts(p: Outcomes) -> Array:
    """Return orthonormal changes of the logits. Column k sets outcome k + 1 against all earlier."""
    probs = jnp.maximum(p.probs, jnp.finfo(p.dtype).tiny ** 0.5)
    current, before = probs[1:], jnp.cumsum(probs)[:-1]
    outcome = jnp.arange(len(probs))[:, None]
    column = jnp.arange(1, len(probs))
    unscaled = (outcome == column) / current - (outcome < column) / before
    return unscaled * jax.lax.rsqrt(p.trials * (1 / current + 1 / before))


def is_discrete(p: ExponentialFamily) -> bool:
    """Whether the family's outcomes are labels or counts."""
    return isinstance(p, Outcomes) or p.support.is_discrete


def rule_for(p: ExponentialFamily) -> FactorRule:
    """Return the rule for p's family."""
    if isinstance(p, Normal | MultivariateNormal):
        return NormalRule() if isinstance(p, Normal) else MultivariateNormalRule()
    if isinstance(p, Outcomes):
        return CategoricalRule()
    if is_discrete(p) and p.natural.shape[-1] == 1 and not isinstance(p, Bernoulli):
        return CountRule()
    return ExponentialFamilyRule() if p.has_smooth_draws and not is_discrete(p) else ScoreRule()


def _mean_and_half_difference(halves: Regression) -> tuple[Regression, Regression]:
    """Return (a + b) / 2 and (a − b) / 2, for the averages a and b over two halves of the draws."""
    mean, difference = (Regression(*((a[0] + sign * a[1]) / 2 for a in halves)) for sign in (1, -1))
    return mean, difference


def _natural_frame(p: ExponentialFamily) -> Array:
    """Return a matrix whose columns are orthonormal directions of the natural parameters.

    It is the inverse Cholesky factor of the Fisher metric, so it varies smoothly with p, and is NaN
    where p degenerates.
    """
    root = fisher_root(p.with_natural, p.natural)
    return _orthonormal_frame(RootMetric(root).dense())


def _chart(p: ExponentialFamily) -> Callable[[Array], ExponentialFamily]:
    """Return the map from a vector in the orthonormal frame to the member that it leads to."""
    return lambda v: p.with_natural(p.natural + matmul(_natural_frame(p), v))


# The next three treat 1 × 1 matrices apart, since a batch of normals has many of them, and a
# library call for each would cost far more than the arithmetic.


def _orthonormal_frame(matrix: Array) -> Array:
    """Return F such that Fᵀ matrix F = I."""
    return jax.lax.rsqrt(matrix) if len(matrix) == 1 else inverse_cholesky(matrix)


def _product(a: Array, b: Array) -> Array:
    return a * b if len(a) == 1 else matmul(a, b)


def _mean_product(a: Array, b: Array) -> Array:
    """Return aᵀ b divided by the number of rows."""
    return jnp.mean(a * b, axis=0)[None] if a.shape[1] == 1 else matmul(a.T, b) / len(a)
