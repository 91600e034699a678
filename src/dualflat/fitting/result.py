"""The results of a fit and of a minimisation."""

import math
from collections.abc import Callable
from itertools import compress
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax import Array
from jaxtyping import PyTree

from dualflat.data.parameters import Labels, parameter_names, ravel, read_parameters
from dualflat.data.reader import read_data
from dualflat.distributions import Distribution
from dualflat.fitting import profile
from dualflat.fitting.bias import bias
from dualflat.fitting.covariance import Covariance
from dualflat.fitting.effects import Accuracy, Effects, is_effect, new_shapes, with_new_groups
from dualflat.fitting.prediction import Predictor
from dualflat.fitting.questions import wald
from dualflat.fitting.questions.bootstrap import Refitting, bootstrap
from dualflat.fitting.questions.predictive import predictive
from dualflat.fitting.questions.profile_intervals import profile_intervals
from dualflat.fitting.questions.residuals import quantile_residuals
from dualflat.fitting.small_sample import Reference, SmallSample
from dualflat.fitting.summary import coefficients, summarise
from dualflat.fitting.terms import RowSum
from dualflat.numerics.arrays import Numbers, on_host, to_jax
from dualflat.numerics.control import device_put
from dualflat.numerics.linalg import namespace
from dualflat.numerics.text import Text
from dualflat.solve.results import Outcome


class Kept(NamedTuple):
    """What a result keeps of its data, for the questions that need them."""

    optimum: profile.Optimum
    refitting: Refitting
    conditional: Any
    """The `Conditional` of a mixed model that has converged, or `None`."""


class Result(Outcome):
    """An estimate with its uncertainty, and how the solver got there.

    Standard errors and covariances are NaN unless the fit converged, and for parameters that the
    data cannot identify. `loss` is −log-likelihood − log-prior, half the sum of squares, or the
    sum of a scoring rule, which has no `log_likelihood` or `aic`: they are NaN.
    """

    uncertainty: Covariance
    """The covariance that every interval, table and summary reads: the sandwich if there is one."""
    log_likelihood: Array
    """The total, with all constants and without the prior."""
    aic: Array
    """2 (k − `log_likelihood`), for the rank k, or the effective number of parameters."""
    bic: Array
    """k log n − 2 `log_likelihood`, for n observations, each counted as often as its weight."""
    direction: PyTree
    """After a failure, a change of `params` along which the loss falls or stays level."""
    rank: Any
    """The number of directions in parameter space that can be identified."""
    is_identified: Array
    """For each of `names`, whether the data determine it."""
    optional: dict[str, PyTree]
    observations: Any = 0
    """The number of observations of nonzero weight."""
    labels: Labels = eqx.field(static=True, default=())
    columns: Labels = eqx.field(static=True, default=())
    route: str = eqx.field(static=True, default="closed form")
    """How it was solved: "dense", "sample space", "sparse", "random effects" or "closed form". The
    dense route takes a time that is cubic in the parameters."""
    is_maximum_likelihood: bool = eqx.field(static=True, default=True)
    """Whether it is one, of independent rows and with no prior."""
    is_reml: bool = eqx.field(static=True, default=False)
    """Whether `log_likelihood` is the restricted one, with the coefficients integrated out."""
    owned: int = eqx.field(static=True, default=0)
    """How many parameters the short forms of `random` have. They count in `rank` and `aic`."""

    @property
    def integration(self) -> Accuracy | None:
        """How the random effects were integrated out, or `None` for a fit that has none.

        It has the `method`, the `nodes`, and the `error` that a check of the integral found.
        """
        if "integration" not in self.optional:
            return None
        self._check_single()
        return Accuracy.unpacked(np.asarray(self.optional["integration"]))

    @property
    def effects(self) -> dict[str, Effects]:
        """The modes and the fitted distribution of each leaf of random effects.

        Each has a `mode`, a `spread` and `degrees_of_freedom`. Where its distribution has them, it
        also has a `scale`, a `correlation`, a `range` and a `law`, and otherwise those are `None`.
        """
        return self.optional.get("effects", {})

    @property
    def stderr(self) -> PyTree:
        """The standard errors of `covariance`, shaped like `params`."""
        return self._errors(self._reported)

    @property
    def covariance(self) -> Array:
        """The model-based covariance matrix, with rows in the order of `names`.

        With `clusters`, `survey_weights` or a `loss` there is none, and this is the sandwich.
        """
        return self._reported.dense()

    @property
    def information(self) -> str:
        """The source of `stderr`: the "expected" or "observed" information, or the "sandwich"."""
        return self._reported.source

    @property
    def sandwich_covariance(self) -> Array:
        """The covariance that stays valid when the model is wrong. Needs `sandwich=True`."""
        return self._sandwich("sandwich_covariance").dense()

    @property
    def sandwich_stderr(self) -> PyTree:
        """The standard errors of `sandwich_covariance`, shaped like `params`."""
        return self._errors(self._sandwich("sandwich_stderr"))

    @property
    def degrees_of_freedom(self) -> Array:
        """The degrees of freedom of the intervals' and tests' t distribution. ∞ is the normal
        limit.

        For `least_squares` and a normal response with one scale, they are the observations beyond
        the coefficients. In a mixed model each coefficient has its own, which `to_frame` and
        `derive` give, and this is the least of them.
        """
        freedom = self.parameter_reference().degrees_of_freedom
        if self.small_sample is None:
            return freedom
        is_other = is_effect(self.direction, self.effects, np.ndim(self.status))
        return device_put(namespace(freedom).where(is_other, np.inf, freedom).min(-1))

    @property
    def small_sample(self) -> SmallSample | None:
        return self.optional.get("small_sample")

    def parameter_reference(self) -> Reference:
        """Return the distribution of each flat parameter over its error, or one for them all."""
        if (own := self.small_sample) is None:
            return Reference(self.uncertainty.degrees_of_freedom)
        return own.reference(own.slopes_of_parameters(self.is_identified.shape[-1]))

    def flat_params(self) -> np.ndarray:
        """Return the estimates in the order of `names`."""
        return np.asarray(ravel(eqx.filter(self.params, eqx.is_array))[0])

    @property
    def names(self) -> list[str]:
        """A name for each scalar parameter, from pytree keys and pandas labels."""
        self._check_single()
        return parameter_names(self.direction, self.labels)

    @property
    def unidentified(self) -> list[str]:
        """The names of the parameters that the data cannot determine."""
        return list(compress(self.names, ~np.asarray(self.is_identified)))

    @property
    def active_bounds(self) -> dict[str, str]:
        """For each parameter that a bound holds back, "lower" or "upper"."""
        sides = np.asarray(self.optional.get("sides", np.zeros(len(self.names))))
        pairs = zip(self.names, sides, strict=True)
        return {name: "lower" if side < 0 else "upper" for name, side in pairs if side}

    def interval(self, level: float = 0.95, method: str = "wald") -> tuple[PyTree, PyTree]:
        """The lower and the upper ends of the confidence intervals, each shaped like `params`.

        Args:
            level: The chance that an interval covers its parameter.
            method: "wald" is so many standard errors, which are the sandwich's if the fit has one,
                with small-sample degrees of freedom where those are known. "profile" follows the
                likelihood, with the other parameters fitted again. Its end is ±∞ where the data
                set no limit.
        """
        if method not in ("wald", "profile"):
            raise ValueError(f'`method` must be "wald" or "profile", got {method!r}.')
        if method == "profile":
            self._check_trusts_likelihood(
                "A profile", 'Use `method="wald"`, or fit without the sandwich.'
            )
            lower, upper = profile_intervals(self, level)
            return self._shaped(lower), self._shaped(upper)
        freedom, inflation = self.parameter_reference()
        critical = wald.critical_value(level, freedom) * inflation
        errors = self._flat_errors(self.uncertainty)
        errors = namespace(errors).where(self.optional.get("pinned", False), np.nan, errors)
        reach = errors * (critical if self.small_sample else critical[..., None])
        return wald.around(eqx.filter(self.params, eqx.is_array), self._shaped(reach))

    def derive(self, function: Callable[[PyTree], PyTree]) -> wald.Derived:
        """Return a function of the parameters, with its errors by the delta method.

        Args:
            function: It takes the parameters, and returns numbers in any pytree.

        Returns:
            Its `value`, `stderr`, `degrees_of_freedom` and `interval(level)`. The error is NaN for
            a value that reads a variance of 0, or nothing but parameters on their bounds. A profile
            gives those an interval.
        """
        self._check_single()
        parameters = read_parameters(self.params, self.loss.dtype)
        return wald.derive(function, parameters, self.uncertainty, self.small_sample, self._limited)

    def test(self, function: Callable[[PyTree], PyTree]) -> wald.WaldTest:
        """Test that all of `function(params)` is 0, by Wald's joint test.

        ```python
        x, y = jnp.vander(jnp.arange(6.0), 3), jnp.array([1.1, 1.8, 3.3, 3.9, 5.2, 5.8])
        line = lambda p, x: dfl.Normal(x @ p["b"], jnp.exp(p["log_sd"]))
        result = dfl.fit(line, {"b": jnp.zeros(3), "log_sd": 0.0}, x, y)
        result.test(lambda p: p["b"][:2]).p_value
        ```

        It is an F test where the degrees of freedom are finite. Values that repeat each other count
        once. A whole smooth is tested by its leaf, or by its values at any points. To test a
        variance, use `likelihood_ratio`.

        Args:
            function: It takes the parameters, and returns numbers in any pytree.

        Returns:
            The `statistic`, its `degrees_of_freedom` and the `p_value`, with the `f_statistic` and
            its `denominator_degrees_of_freedom`.

        Raises:
            ValueError: The fit has not converged, or a value has no standard error.
        """
        self._check_converged("A test")
        parameters, covariance = read_parameters(self.params, self.loss.dtype), self.uncertainty
        limited = self._limited and self._limited._replace(is_pinned=np.False_)
        value, slopes, errors = wald.linearise(function, parameters, covariance, limited)
        if not len(errors) or np.isnan(errors).any():
            raise ValueError(
                "The function must return values that all have a standard error, which `derive` "
                "shows. One that is not identified, or is at a limit, has none. To test a "
                "variance, or a parameter on a bound, use `likelihood_ratio`."
            )
        values, gradients = np.asarray(ravel(value)[0]), np.asarray(slopes)
        if len(values) == 1 or not gradients[:, is_effect(self.direction, self.effects)].any():
            return wald.joint_test(values, gradients, covariance, self.small_sample)
        conditional = self.kept.conditional
        total, of_prior = conditional.shrinkage(np.pad(gradients, [(0, 0), (0, self.owned)]))
        spent = sum(float(a.degrees_of_freedom) for a in self.effects.values())
        return wald.shrunken_test(values, total, of_prior, conditional.residual_freedom(spent))

    def bootstrap(self, key: Array, count: int) -> PyTree:
        """Fit the model again to responses that are drawn from it: the parametric bootstrap.

        ```python
        result = dfl.fit(lambda w, _: dfl.Poisson(jnp.exp(w)), 0.0, None, [4, 7, 3, 6])
        jnp.quantile(result.bootstrap(jax.random.key(0), 40), jnp.array([0.05, 0.95]))
        ```

        Random effects are drawn afresh each time, except that a smooth keeps its fitted curve. A
        fit that fails gives NaN, and a warning says how many did.

        Args:
            key: A random key.
            count: The number of fits.

        Returns:
            The estimates, shaped like `params` with a first axis of length `count`.

        Raises:
            ValueError: The fit has not converged, or has weights, a sandwich or no model.
        """
        self._check_converged("A bootstrap")
        self._check_trusts_likelihood("A bootstrap", "Fit without the sandwich.")
        if not isinstance(self.kept.refitting.rows, RowSum):
            raise ValueError("A bootstrap draws responses from a model, so it needs `fit`.")
        return bootstrap(self.kept.refitting, self.kept.conditional, self.params, key, count)

    def bias(self) -> PyTree:
        """The estimate's bias to order 1/n, shaped like `params`, if the model is right."""
        problem: Any = "_kept" in vars(self) and self.kept.optimum
        is_dense = problem and self.route in ("dense", "sample space")
        if not is_dense or problem.limits or not self.is_maximum_likelihood:
            raise ValueError(
                "The bias is known for a dense fit by maximum likelihood or least squares, with no "
                "bounds, and as it was returned. With `reduce_bias` there is none to this order."
            )
        with np.errstate(all="ignore"):
            found = bias(problem.objective, problem.point, problem.dispersion)
        known = namespace(found).where(self.is_identified & self.converged, found, np.nan)
        return self._shaped(known)

    def quantile_residuals(
        self,
        model: Callable[[PyTree, PyTree], Distribution],
        x: PyTree,
        y: Numbers,
        key: Array | None = None,
    ) -> Array:
        """Return the responses as they would be if their distributions were standard normal.

        Random effects are taken at one draw from their distribution given the data, since their
        modes would leave residuals that are too small (Waagepetersen, 2006). `key` makes that draw,
        and breaks the ties of a discrete response.
        """
        self._check_single()
        y = to_jax(read_data(x, y, None, ("x", "y"), self.loss.dtype).y, self.loss.dtype)
        key, params = jax.random.key(0) if key is None else key, self.params
        if self.effects:
            self._check_converged("A residual of a mixed model")
            drawn = self.kept.conditional.draw(jax.random.fold_in(key, 1))
            params = eqx.combine(self._shaped(drawn[: len(self.is_identified)]), params)
        p = self._predicted(model, params, np.zeros(len(y)) if x is None else x)
        y = y.reshape(p.batch_shape) if y.size == np.prod(p.batch_shape) else y
        missing = y.ndim - len(p.batch_shape) - len(p.event_shape)
        p = p[(..., *[None] * missing)] if missing > 0 else p
        return quantile_residuals(p, y, key)

    def to_frame(self, level: float = 0.95, *, effects: bool = False) -> Any:
        """The summary's table and Wald intervals, as a pandas frame with a row for each name.

        Args:
            level: The confidence level of the intervals.
            effects: Give the rows of the random effects in place of the coefficients'. They are
                predictions, so they have errors and intervals but no tests.
        """
        import pandas as pd

        lower, upper = (np.asarray(ravel(end)[0]) for end in self.interval(level))
        columns = self._coefficients()
        columns = dict([*columns.items()][:-2]) if effects else columns
        frame = pd.DataFrame(columns | {"lower": lower, "upper": upper}, self.names)
        return frame.loc[is_effect(self.direction, self.effects) == bool(effects)].copy()

    def keeping(self, kept: Kept) -> "Result":
        """Return this result with its data, which are no part of the pytree, and are not saved."""
        vars(self)["_kept"] = kept
        return self

    @property
    def kept(self) -> Kept:
        if "_kept" not in vars(self):
            raise ValueError(
                "This needs the result as `fit` or `least_squares` returned it, which alone holds "
                "the data. A saved or mapped one does not. Under `jit` or `vmap`, ask for a "
                "profile within the function."
            )
        return vars(self)["_kept"]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_kept"}

    def predict(
        self,
        model: Callable[[PyTree, PyTree], Distribution],
        x: PyTree,
        *,
        new: dict[str, int] | None = None,
        key: Array | None = None,
    ) -> Distribution:
        """The fitted `model`'s distribution for each row of `x`, which has the form that `fit` got.

        It takes the estimate as exact, so its spread leaves out that of the parameters and of the
        random effects. For prediction intervals, use `predictive`.

        Args:
            new: For leaves of `random`, how many levels to add after the last. Their effects are
                the mean of their law, or with a `key`, draws from it.
        """
        self._check_single()
        normals = None
        if key is not None:
            shapes, order = new_shapes(self.effects, new or {}), [*self.effects]
            keys = {name: jax.random.fold_in(key, order.index(name)) for name in shapes}
            normals = {name: jax.random.normal(keys[name], shapes[name]) for name in shapes}
        params = with_new_groups(self.params, self.effects, new or {}, normals)
        return self._predicted(model, params, x)

    def predictive(
        self,
        model: Callable[[PyTree, PyTree], Distribution],
        x: PyTree,
        *,
        key: Array,
        new: dict[str, int] | None = None,
        draws: int = 1000,
    ) -> Distribution:
        """Return the distribution of a new response for each row, with all uncertainty in it.

        ```python
        model = lambda p, t: dfl.Normal(p[0] + p[1] * t, jnp.exp(p[2]))
        result = dfl.fit(model, jnp.zeros(3), [0, 1, 2, 3, 4], [1.1, 1.8, 3.3, 3.9, 5.2])
        result.predictive(model, [6], key=jax.random.key(0)).quantile(0.975)
        ```

        It allows for the errors of the estimates, and for known and new random effects. Each row's
        distribution is its own marginal one, so draws of two rows are independent.

        Args:
            model: The model, as `fit` got it.
            x: The rows, in the form that `fit` got.
            key: A random key, for the draws of the parameters.
            new: For leaves of `random`, how many levels to add after the last.
            draws: The number of those draws.

        Returns:
            A `StudentT` for a normal response that is linear in its coefficients and effects and
            has an estimated scale. Otherwise a `Mixture` of the model's distributions at the draws.

        Raises:
            ValueError: The fit has not converged.
            DomainError: A row reads parameters that are not identified, or only ones on their
                bounds, or the model is not valid at most of the draws.
        """
        self._check_converged("A predictive distribution")
        return predictive(self, model, x, key, new or {}, draws)

    def _predicted(self, model: Callable[..., Distribution], params: PyTree, x: PyTree) -> Any:
        parameters = read_parameters(params, self.loss.dtype)
        return Predictor.of(model, parameters, x, self.columns).at_estimate()

    def summary(self) -> Text:
        """A table of the estimates and their standard errors."""
        self._check_single()
        return summarise(self, self._headline(), self._coefficients())

    @property
    def _reported(self) -> Covariance:
        """The covariance behind `stderr`, which `sandwich=True` leaves model-based."""
        return self.optional.get("model_based", self.uncertainty)

    def _sandwich(self, name: str) -> Covariance:
        if self.uncertainty.source != "sandwich":
            raise AttributeError(f"`{name}` is computed on request: fit with `sandwich=True`.")
        return self.uncertainty

    def _errors(self, covariance: Covariance) -> PyTree:
        """Standard errors shaped like `params`, with NaN for a parameter that a bound holds."""
        return self._shaped(self._flat_errors(covariance))

    def _flat_errors(self, covariance: Covariance) -> Array:
        errors = covariance.standard_errors()
        if "sides" in self.optional:
            sides = on_host(self.optional["sides"])
            errors = namespace(errors, sides).where(sides, np.nan, errors)
        return errors

    @property
    def _limited(self) -> wald.Limited | None:
        if "sides" not in self.optional:
            return None
        masks = (self.optional.get(name, np.False_) for name in ("sides", "vanished", "pinned"))
        return wald.Limited(*map(on_host, masks))

    def _shaped(self, flat: Array) -> PyTree:
        """A value for each of `names` in the shape of `params`, also for a batch of fits."""
        leaves, structure = jax.tree.flatten(self.direction)
        sizes = [math.prod(leaf.shape[flat.ndim - 1 :]) for leaf in leaves]
        parts = namespace(flat).split(flat, np.cumsum(sizes)[:-1], axis=-1)
        shaped = [part.reshape(leaf.shape) for part, leaf in zip(parts, leaves, strict=True)]
        return device_put(jax.tree.unflatten(structure, shaped))

    def _coefficients(self) -> dict[str, np.ndarray]:
        sandwich = self.sandwich_stderr if "model_based" in self.optional else None
        return coefficients(self.params, self.stderr, sandwich, self.parameter_reference())

    def _check_trusts_likelihood(self, what: str, remedy: str) -> None:
        if self.uncertainty.source == "sandwich":
            raise ValueError(
                f"{what} trusts the likelihood of independent rows, and this fit's sandwich does "
                f"not. {remedy}"
            )

    def _check_converged(self, what: str) -> None:
        self._check_single()
        if not self.converged:
            raise ValueError(f"{what} needs a fit that has converged. {self.message}".strip())

    def _check_single(self) -> None:
        if np.ndim(self.status):
            raise ValueError(
                f"This result holds a batch of fits, of shape {np.shape(self.status)}. "
                "Take one with `jax.tree.map(lambda leaf: leaf[i], result)`."
            )


class Minimum(Outcome):
    """What `minimize` found."""

    direction: PyTree
    """After a failure, a change of `params` along which the loss falls or stays level."""
    gap: Array
    """The duality gap: a convex loss lies at most this far above its minimum. It is ∞ unless every
    leaf's domain is bounded: a simplex, a box, or the matrices of trace 1."""
    method: str = eqx.field(static=True)
    """The method that was chosen, in words."""

    def summary(self) -> Text:
        """The method, the loss and the point."""
        gap = f"   duality gap {float(self.gap):.2g}" if np.isfinite(self.gap) else ""
        lines = [f"{self._headline()} of {self.method}", f"loss {float(self.loss):.12g}{gap}"]
        return Text("\n".join([*lines, self._estimate(), self.message]).strip())
