"""The result of a fit, with the intervals, tests and predictions that follow from it."""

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


class FitData(NamedTuple):
    """What a result keeps of its problem, for profiles, predictions and the bootstrap."""

    optimum: profile.Optimum
    refitting: Refitting
    conditional: Any
    """The random effects' distribution given the data, or `None` unless a mixed fit converged."""


class Result(Outcome):
    """The estimates of a fit, with their uncertainty and with how the solver ended.

    It prints as its `summary()`, and in a notebook as a table. Standard errors and covariances are
    NaN unless the fit converged, and for parameters that the data cannot identify. `loss` is
    −log-likelihood − log-prior, half the sum of squares, or the sum of a scoring rule. A scoring
    rule has no `log_likelihood` or `aic`, so those are NaN.

    Profiles, predictive distributions, the bootstrap, and a mixed model's residuals and tests of
    effects need the data. Only the result as it was returned holds the data. One that has been
    saved, or has passed through `jit`, `vmap` or `jax.tree.map` ("mapped"), refuses them.

    Examples:
        The estimated rate is the mean count, and its logarithm has the standard error 1 / √Σy:

        >>> result = dfl.fit(lambda w, _: dfl.Poisson(jnp.exp(w)), 0.0, None, [4, 7, 3, 11])
        >>> print(f"{np.exp(result.params):.4f} {result.stderr:.4f} {result.converged}")
        6.2500 0.2000 True
    """

    uncertainty: Covariance
    """The covariance that every interval, table and summary reads: the sandwich if there is one."""
    log_likelihood: Array
    """The log-likelihood of all rows, with all constants and without the prior."""
    aic: Array
    """Akaike's criterion, 2 (k − `log_likelihood`). k is the rank or, with a prior, the effective
    number of parameters."""
    bic: Array
    """The Bayesian criterion, k log n − 2 `log_likelihood`. n is the total weight of the
    observations."""
    direction: PyTree
    """After a failure, a change of `params` along which the loss falls or stays level."""
    rank: Any
    """The number of directions in parameter space that can be identified."""
    is_identified: Array
    """For each of `names`, whether the data determine it."""
    optional: dict[str, PyTree]
    """The arrays that only some fits have, by name. For example, "sides" marks the active bounds,
    "model_based" is the covariance beside a sandwich, and "effects" describes the random effects.
    "vanished" marks the parameters at a variance of 0, and "pinned" the effects that it fixes.
    """
    observations: Any = 0
    """The number of observations of nonzero weight."""
    labels: Labels = eqx.field(static=True, default=())
    """For each leaf of `params`, the names of its entries, if it has any."""
    columns: Labels = eqx.field(static=True, default=())
    """The column names of each data frame in `x`, which new rows must match."""
    route: str = eqx.field(static=True, default="closed form")
    """The linear algebra that was used: "dense", "sample space", "sparse", "random effects" or
    "closed form". The dense route takes a time that is cubic in the parameters."""
    is_maximum_likelihood: bool = eqx.field(static=True, default=True)
    """Whether the estimate maximises a likelihood with no prior, REML, clusters or bias reduction,
    as `likelihood_ratio` requires."""
    is_reml: bool = eqx.field(static=True, default=False)
    """Whether `log_likelihood` is the restricted one, with the coefficients integrated out."""
    owned: int = eqx.field(static=True, default=0)
    """The number of variance parameters that `random` has added beside `params`. They count in
    `rank` and `aic`."""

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

        Each has a `mode`, a `spread` and `degrees_of_freedom`. Where they apply, it also has a
        `scale`, a `correlation`, a `range` and the distribution itself as `law`. Otherwise those
        are `None`.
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
        """The robust covariance H⁻¹ (Σ s sᵀ) H⁻¹, for the observed Hessian H and the scores s.

        It stays valid when the model is wrong, and needs `sandwich=True`.
        """
        return self._sandwich("sandwich_covariance").dense()

    @property
    def sandwich_stderr(self) -> PyTree:
        """The standard errors of `sandwich_covariance`, shaped like `params`."""
        return self._errors(self._sandwich("sandwich_stderr"))

    @property
    def degrees_of_freedom(self) -> Array:
        """The degrees of freedom of Student's t in intervals and tests. ∞ is the normal limit.

        For `least_squares`, and for a normal response with one scale, they are the number of
        observations less that of the coefficients. In a mixed model each coefficient has its own,
        which `to_frame` and `derive` give, and this is the least of them.
        """
        freedom = self.parameter_reference().degrees_of_freedom
        if self.small_sample is None:
            return freedom
        is_other = is_effect(self.direction, self.effects, np.ndim(self.status))
        return device_put(namespace(freedom).where(is_other, np.inf, freedom).min(-1))

    @property
    def small_sample(self) -> SmallSample | None:
        """How the standard errors depend on estimated variances, or `None` for the normal limit."""
        return self.optional.get("small_sample")

    def parameter_reference(self) -> Reference:
        """Return the t distribution of each estimate over its standard error, or one for all."""
        if (small_sample := self.small_sample) is None:
            return Reference(self.uncertainty.degrees_of_freedom)
        return small_sample.reference(
            small_sample.slopes_of_parameters(self.is_identified.shape[-1])
        )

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
        """Return confidence intervals for the parameters.

        Args:
            level: The probability that an interval covers its parameter.
            method: "wald" gives the estimate ± a multiple of its standard error, which is the
                sandwich's if the fit has one, with Student's t where the degrees of freedom are
                known. "profile" inverts the likelihood-ratio test, with the other parameters fitted
                again. Its end is the bound, or ±∞, where the data set no limit. Under `jit` or
                `vmap`, ask for a profile within the function.

        Returns:
            The lower ends and the upper ends, each shaped like `params`.

        Raises:
            ValueError: A profile is asked of a fit with a sandwich, or of a saved or mapped result.
            ConvergenceError: A profile could not be followed to its end.

        Examples:
            The mean of four observations of variance 1 is known to ±1.96 / 2:

            >>> result = dfl.fit(lambda m, _: dfl.Normal(m, 1), 0.0, None, [4, 7, 3, 6])
            >>> print(np.round(result.interval(), 2))
            [4.02 5.98]
        """
        if method not in ("wald", "profile"):
            raise ValueError(f'`method` must be "wald" or "profile", got {method!r}.')
        if method == "profile":
            self._refuse_sandwich("A profile", 'Use `method="wald"`, or fit without the sandwich.')
            lower, upper = profile_intervals(self, level)
            return self._shaped(lower), self._shaped(upper)
        freedom, inflation = self.parameter_reference()
        critical = wald.critical_value(level, freedom) * inflation
        errors = self._flat_errors(self.uncertainty)
        errors = namespace(errors).where(self.optional.get("pinned", False), np.nan, errors)
        half_widths = errors * (critical if self.small_sample else critical[..., None])
        return wald.around(eqx.filter(self.params, eqx.is_array), self._shaped(half_widths))

    def derive(self, function: Callable[[PyTree], PyTree]) -> wald.Derived:
        """Return a function of the parameters, with its standard errors by the delta method.

        Args:
            function: A function from the parameters to numbers in any pytree.

        Returns:
            An object with the `value`, its `stderr`, its `degrees_of_freedom` and
            `interval(level)`. The error is NaN for a value that reads an unidentified parameter, a
            variance of 0, or only parameters on their bounds. In the last two cases a profile still
            gives an interval.

        Examples:
            >>> result = dfl.fit(lambda w, _: dfl.Poisson(jnp.exp(w)), 0.0, None, [4, 7, 3, 11])
            >>> rate = result.derive(jnp.exp)
            >>> print(f"{rate.value:.4f} {rate.stderr:.4f}")  # The error is √(6.25 / 4).
            6.2500 1.2500
        """
        self._check_single()
        parameters = read_parameters(self.params, self.loss.dtype)
        return wald.derive(
            function, parameters, self.uncertainty, self.small_sample, self._at_limits
        )

    def test(self, function: Callable[[PyTree], PyTree]) -> wald.WaldTest:
        """Test that every value of `function(params)` is 0, by a joint Wald test.

        It is an F test where the degrees of freedom are finite. Values that repeat each other count
        once. To test a whole smooth, return its leaf, or its values at any points. To test a
        variance, use `likelihood_ratio`.

        Args:
            function: A function from the parameters to numbers in any pytree.

        Returns:
            An object with the `statistic`, its `degrees_of_freedom` and the `p_value`, and with the
            `f_statistic` and its `denominator_degrees_of_freedom`.

        Raises:
            ValueError: The fit has not converged, or a value has no standard error.

        Examples:
            A mean of 5 ± 0.5 lies two standard errors from 4:

            >>> result = dfl.fit(lambda m, _: dfl.Normal(m, 1), 0.0, None, [4, 7, 3, 6])
            >>> test = result.test(lambda m: m - 4)
            >>> print(f"{test.statistic:.3f} {test.p_value:.4f}")
            4.000 0.0455
        """
        self._check_converged("A test")
        parameters, covariance = read_parameters(self.params, self.loss.dtype), self.uncertainty
        at_limits = self._at_limits and self._at_limits._replace(is_pinned=np.False_)
        value, slopes, errors = wald.linearise(function, parameters, covariance, at_limits)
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
        effective_count = sum(float(a.degrees_of_freedom) for a in self.effects.values())
        return wald.random_effects_test(
            values, total, of_prior, conditional.residual_freedom(effective_count)
        )

    def bootstrap(self, key: Array, count: int) -> PyTree:
        """Run a parametric bootstrap: draw responses from the fitted model, and fit each set again.

        Random effects are drawn afresh each time, except that a smooth keeps its fitted curve. A
        fit that fails gives NaN, and a warning says how many did.

        Args:
            key: A random key.
            count: The number of fits. An interval needs some hundreds.

        Returns:
            The estimates, shaped like `params` with a first axis of length `count`.

        Raises:
            ValueError: The fit has not converged, or has weights, a sandwich or no model.

        Examples:
            >>> result = dfl.fit(lambda m, _: dfl.Normal(m, 1), 0.0, None, [4, 7, 3, 6])
            >>> result.bootstrap(jax.random.key(0), 5).shape
            (5,)
        """
        self._check_converged("A bootstrap")
        self._refuse_sandwich("A bootstrap", "Fit without the sandwich.")
        if not isinstance(self.kept.refitting.rows, RowSum):
            raise ValueError("A bootstrap draws responses from a model, so it needs `fit`.")
        return bootstrap(self.kept.refitting, self.kept.conditional, self.params, key, count)

    def bias(self) -> PyTree:
        """Return the bias of the estimate to order 1/n, if the model is right.

        Returns:
            The bias, shaped like `params`. It is NaN for an unidentified parameter.

        Raises:
            ValueError: The fit is not a dense one by maximum likelihood or least squares, has
                bounds, or has been saved or mapped.

        Examples:
            The logarithm of a Poisson mean has the bias −1 / (2 Σy):

            >>> result = dfl.fit(lambda w, _: dfl.Poisson(jnp.exp(w)), 0.0, None, [4, 7, 3, 11])
            >>> print(f"{result.bias():.4f}")
            -0.0200
        """
        problem: Any = "_kept" in vars(self) and self.kept.optimum
        is_dense = problem and self.route in ("dense", "sample space")
        if not is_dense or problem.limits or not self.is_maximum_likelihood:
            raise ValueError(
                "The bias is known for a dense fit by maximum likelihood or least squares, with no "
                "bounds, and as it was returned. With `reduce_bias` there is none to this order."
            )
        with np.errstate(all="ignore"):
            flat = bias(problem.objective, problem.point, problem.dispersion)
        known = namespace(flat).where(self.is_identified & self.converged, flat, np.nan)
        return self._shaped(known)

    def quantile_residuals(
        self,
        model: Callable[[PyTree, PyTree], Distribution],
        x: PyTree,
        y: Numbers,
        key: Array | None = None,
    ) -> Array:
        """Return randomised quantile residuals, which are standard normal if the model is right.

        Each is Φ⁻¹(F(y)), for its row's fitted distribution function F (Dunn and Smyth, 1996).
        Random effects are taken at one draw from their distribution given the data, since their
        modes would leave residuals that are too small (Waagepetersen, 2006).

        Args:
            model: The model, as `fit` got it.
            x: The rows, in the form that `fit` got.
            y: Their responses.
            key: A random key, for that draw and to break the ties of a discrete response.

        Returns:
            One residual for each response.

        Examples:
            >>> model, y = lambda m, _: dfl.Normal(m, 1), [4, 7, 3, 6]
            >>> result = dfl.fit(model, 0.0, None, y)
            >>> print(np.round(result.quantile_residuals(model, None, y), 4))
            [-1. 2. -2. 1.]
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
        """Return the summary's table and the Wald intervals as a pandas frame.

        Args:
            level: The confidence level of the intervals.
            effects: Give the rows of the random effects in place of the coefficients'. They are
                predictions, so they have errors and intervals but no tests.

        Returns:
            A frame with a row for each parameter, indexed by its name.

        Examples:
            >>> result = dfl.fit(lambda m, _: dfl.Normal(m, 1), 0.0, None, [4, 7, 3, 6])
            >>> list(result.to_frame().columns)
            ['estimate', 'std. error', 'z', 'P(>|z|)', 'lower', 'upper']
        """
        import pandas as pd

        lower, upper = (np.asarray(ravel(end)[0]) for end in self.interval(level))
        columns = self._coefficients()
        columns = dict([*columns.items()][:-2]) if effects else columns
        frame = pd.DataFrame(columns | {"lower": lower, "upper": upper}, self.names)
        return frame.loc[is_effect(self.direction, self.effects) == bool(effects)].copy()

    def keeping(self, kept: FitData) -> "Result":
        """Attach the fit's data, which are no part of the pytree and are not saved."""
        vars(self)["_kept"] = kept
        return self

    @property
    def kept(self) -> FitData:
        """The fit's data. A saved or mapped result has none, and raises `ValueError`."""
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
        """Return the fitted distribution of the response for each new row.

        It takes the estimate as exact, so its spread leaves out the uncertainty of the parameters
        and of the random effects. For prediction intervals, use `predictive`.

        Args:
            model: The model, as `fit` got it.
            x: The rows, in the form that `fit` got. A frame needs the same columns in the same
                order.
            new: For leaves of `random`, how many new levels to add after the last. Their effects
                are the mean of their distribution.
            key: A random key, to draw the effects of those levels instead.

        Returns:
            A batch of distributions, with one member for each row.

        Raises:
            DomainError: A row has a missing value, or the model gives no valid distribution for it.

        Examples:
            >>> model = lambda w, x: dfl.Poisson(jnp.exp(w[0] + w[1] * x))
            >>> result = dfl.fit(model, jnp.zeros(2), [0, 1], [3, 6])
            >>> print(np.round(result.predict(model, [2, 3]).mean, 3))
            [12. 24.]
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
        """Return the predictive distribution of a new response, for prediction intervals.

        It allows for the errors of the estimates, and for known and new random effects. Each row
        gets its marginal distribution, so draws for two rows are independent.

        If columns are dependent, a row is predicted if it is estimable: it must obey the same
        linear relations as the fitted rows. In a sparse or mixed fit, or if the dependent
        parameters have bounds, a row must not read them at all.

        Args:
            model: The model, as `fit` got it.
            x: The rows, in the form that `fit` got.
            key: A random key, for the draws of the parameters.
            new: For leaves of `random`, how many new levels to add after the last.
            draws: The number of draws of the parameters.

        Returns:
            A `StudentT` for a normal response that is linear in its coefficients and effects and
            has an estimated scale. Otherwise a `Mixture` of the model's distributions at the draws.

        Raises:
            ValueError: The fit has not converged.
            DomainError: A row is not estimable or reads only parameters on their bounds, or the
                model is not valid at most of the draws.

        Examples:
            The textbook prediction for a normal sample has n − 1 degrees of freedom, and the scale
            s √(1 + 1/n) = √(10/3 × 5/4):

            >>> model = lambda p, _: dfl.Normal(p[0], jnp.exp(p[1]))
            >>> result = dfl.fit(model, jnp.zeros(2), np.zeros(4), [4, 7, 3, 6])
            >>> new = result.predictive(model, [0.0], key=jax.random.key(0))
            >>> print(np.round([new.df, new.loc, new.scale], 2).ravel())
            [3. 5. 2.04]
        """
        self._check_converged("A predictive distribution")
        return predictive(self, model, x, key, new or {}, draws)

    def _predicted(self, model: Callable[..., Distribution], params: PyTree, x: PyTree) -> Any:
        parameters = read_parameters(params, self.loss.dtype)
        return Predictor.of(model, parameters, x, self.columns).at_estimate()

    def summary(self) -> Text:
        """Return a table of the estimates, their standard errors and their Wald tests."""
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
        """Return standard errors shaped like `params`, with NaN for a parameter on a bound."""
        return self._shaped(self._flat_errors(covariance))

    def _flat_errors(self, covariance: Covariance) -> Array:
        errors = covariance.standard_errors()
        if "sides" in self.optional:
            sides = on_host(self.optional["sides"])
            errors = namespace(errors, sides).where(sides, np.nan, errors)
        return errors

    @property
    def _at_limits(self) -> wald.AtLimits | None:
        """Which parameters lie on a bound or at a variance of 0, or `None` if none can."""
        if "sides" not in self.optional:
            return None
        masks = (self.optional.get(name, np.False_) for name in ("sides", "vanished", "pinned"))
        return wald.AtLimits(*map(on_host, masks))

    def _shaped(self, flat: Array) -> PyTree:
        """Reshape a value for each of `names` like `params`, also for a batch of fits."""
        leaves, structure = jax.tree.flatten(self.direction)
        sizes = [math.prod(leaf.shape[flat.ndim - 1 :]) for leaf in leaves]
        parts = namespace(flat).split(flat, np.cumsum(sizes)[:-1], axis=-1)
        shaped = [part.reshape(leaf.shape) for part, leaf in zip(parts, leaves, strict=True)]
        return device_put(jax.tree.unflatten(structure, shaped))

    def _coefficients(self) -> dict[str, np.ndarray]:
        sandwich = self.sandwich_stderr if "model_based" in self.optional else None
        return coefficients(self.params, self.stderr, sandwich, self.parameter_reference())

    def _refuse_sandwich(self, what: str, remedy: str) -> None:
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
