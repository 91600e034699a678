"""The results of a fit and of a minimisation."""

import math
from collections.abc import Callable
from itertools import compress
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax import Array
from jaxtyping import PyTree

from dualflat.data.parameters import Labels, parameter_names, ravel, read_parameters
from dualflat.data.reader import read_data
from dualflat.distributions import Distribution
from dualflat.fitting import profile, questions
from dualflat.fitting.bias import bias
from dualflat.fitting.covariance import Covariance, ImplicitCovariance
from dualflat.fitting.effects import Accuracy, Effects, is_effect, with_new_groups
from dualflat.fitting.prediction import predict
from dualflat.fitting.summary import (
    coefficient_table,
    coefficients,
    effects_notes,
    effects_table,
    listing,
)
from dualflat.metrics.sparse import unit_vectors
from dualflat.numerics.arrays import Numbers, on_host, to_jax
from dualflat.numerics.control import device_put, is_concrete
from dualflat.numerics.errors import ConvergenceError
from dualflat.numerics.linalg import namespace
from dualflat.numerics.text import Text
from dualflat.solve.results import Outcome

_INFORMATION = {
    "observed": "Standard errors are from the observed information.",
    "sandwich": "Standard errors are the sandwich's.",
}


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
        """For each leaf of `random`: its modes and its fitted distribution.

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
        """Of the t distribution of an estimate over its standard error. For `least_squares` it is
        the number of residuals beyond the rank. For a likelihood it is ∞, the normal limit."""
        return self.uncertainty.degrees_of_freedom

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
            method: "wald" is so many standard errors, which are the sandwich's if the fit has one.
                "profile" follows the likelihood, with the other parameters fitted again. Its end
                is ±∞ where the data set no limit.
        """
        critical = questions.critical_value(level, self.degrees_of_freedom)
        if method == "wald":
            estimate = eqx.filter(self.params, eqx.is_array)
            return questions.wald(estimate, self._errors(self.uncertainty), critical)
        if method != "profile":
            raise ValueError(f'`method` must be "wald" or "profile", got {method!r}.')
        if self.uncertainty.source == "sandwich":
            raise ValueError(
                "A profile trusts the likelihood of independent rows, and this fit's sandwich "
                'errors do not. Use `method="wald"`, or fit without the sandwich.'
            )
        if (problem := vars(self).get("_problem")) is None:
            raise ValueError(
                "A profile needs the result as `fit` or `least_squares` returned it, which alone "
                "holds the data. Under `jit` or `vmap`, ask for it within the function. There is "
                "none with `reduce_bias`."
            )
        ends: Any
        if problem.places is None:
            ends = profile.profile_ends(problem, self.covariance, critical)
        elif self.optional["vanished"].any() or any(a.is_singular for a in self.effects.values()):
            raise ValueError("A variance is 0, where no profile can start. Drop its effect.")
        else:
            ends = np.stack([ravel(end)[0] for end in self.interval(level)])
            # The short forms' parameters come last. With no variance, they get no profile.
            places = problem.places[problem.places < ends.shape[1]]
            own = self.uncertainty.product(unit_vectors(ends.shape[1], places))[places]
            covariance: Any = np.pad(own, (0, self.owned), constant_values=np.nan)
            ends[:, places] = profile.profile_ends(problem, covariance, critical)[:, : len(places)]
        if is_concrete(ends) and self.converged:
            for name in compress(
                self.names, np.isnan(ends).any(0) & np.asarray(self.is_identified)
            ):
                raise ConvergenceError(
                    f"The profile of {name} could not be followed to its end. The likelihood may "
                    "have a higher maximum elsewhere, or a parameter at 0 or a bound may leave "
                    "another with no effect: fix that other one."
                )
        return self._shaped(ends[0]), self._shaped(ends[1])

    def derive(self, function: Callable[[PyTree], PyTree]) -> Any:
        """The delta method's `value`, `stderr` and `interval(level)` for `function(params)`."""
        self._check_single()
        parameters = read_parameters(self.params, self.loss.dtype)
        return questions.derive(function, parameters, self.uncertainty)

    def bias(self) -> PyTree:
        """The estimate's bias to order 1/n, shaped like `params`, if the model is right."""
        problem: Any = vars(self).get("_problem")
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
        """The responses as they would be if their laws were standard normal. `key` breaks ties."""
        y = to_jax(read_data(x, y, None, ("x", "y"), self.loss.dtype).y, self.loss.dtype)
        p = self.predict(model, np.zeros(len(y)) if x is None else x)
        y = y.reshape(p.batch_shape) if y.size == np.prod(p.batch_shape) else y
        missing = y.ndim - len(p.batch_shape) - len(p.event_shape)
        p = p[(..., *[None] * missing)] if missing > 0 else p
        return questions.quantile_residuals(p, y, jax.random.key(0) if key is None else key)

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

    def with_problem(self, problem: Any) -> "Result":
        """It is no part of the pytree, so it is neither mapped nor saved."""
        vars(self)["_problem"] = problem
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_problem"}

    def predict(
        self,
        model: Callable[[PyTree, PyTree], Distribution],
        x: PyTree,
        *,
        new: dict[str, int] | None = None,
        key: Array | None = None,
    ) -> Distribution:
        """The fitted `model`'s distribution for each row of `x`, which has the form that `fit` got.

        It takes the estimate as exact, so its spread leaves out that of the parameters.

        Args:
            new: For leaves of `random`, how many levels to add after the last. Their effects are
                the mean of their law, or with a `key`, draws from it.
        """
        self._check_single()
        params = with_new_groups(self.params, self.effects, new or {}, key)
        return predict(model, read_parameters(params, self.loss.dtype), x, self.columns)

    def summary(self) -> Text:
        """A table of the estimates and their standard errors."""
        names, freedom = self.names, float(self.degrees_of_freedom)
        found, is_shown = self._coefficients(), ~is_effect(self.direction, self.effects)
        table, notes = coefficient_table(
            list(compress(names, is_shown)), {name: a[is_shown] for name, a in found.items()}
        )
        headline = f"{self._headline()}, on {int(self.observations):,} observations\n"
        if np.isnan(self.log_likelihood):
            headline += f"loss {float(self.loss):.10g}"
        else:
            headline += "REML " * self.is_reml + f"log-likelihood {float(self.log_likelihood):.6f}"
        headline += f"   AIC {float(self.aic):.4f}" * bool(np.isfinite(self.aic))
        if freedom != np.inf:
            headline += f"   {freedom:,.0f} degrees of freedom"
        notes += [_INFORMATION[self.information]] if self.information in _INFORMATION else []
        notes += [str(self.integration)] if self.integration else []
        if vanished := list(compress(names, self.optional.get("vanished", []))):
            notes.append(
                f"A variance is 0, and taken as known, at the limit of {listing(vanished)}."
            )
        notes += effects_notes(self.effects) if self.converged else []
        notes += self._missing_errors(names)
        held = [(name, side) for name, side in self.active_bounds.items() if name not in vanished]
        if bounds := [f"{name} ({side})" for name, side in held]:
            notes.append(f"At a bound, and taken as known for the other errors: {listing(bounds)}")
        if self.converged and self.unidentified:
            notes.append(
                f"Rank {int(self.rank)} of {is_shown.sum() + self.owned}. These parameters are "
                "dependent, so their values are arbitrary and have no standard error: "
                + listing(self.unidentified)
            )
        return Text.of(headline, table, effects_table(self.effects), *notes, self.message)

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
        errors = covariance.standard_errors()
        if "sides" in self.optional:
            sides = on_host(self.optional["sides"])
            errors = namespace(errors, sides).where(sides, np.nan, errors)
        return self._shaped(errors)

    def _shaped(self, flat: Array) -> PyTree:
        """A value for each of `names` in the shape of `params`, also for a batch of fits."""
        leaves, structure = jax.tree.flatten(self.direction)
        sizes = [math.prod(leaf.shape[flat.ndim - 1 :]) for leaf in leaves]
        parts = namespace(flat).split(flat, np.cumsum(sizes)[:-1], axis=-1)
        shaped = [part.reshape(leaf.shape) for part, leaf in zip(parts, leaves, strict=True)]
        return device_put(jax.tree.unflatten(structure, shaped))

    def _coefficients(self) -> dict[str, np.ndarray]:
        sandwich = self.sandwich_stderr if "model_based" in self.optional else None
        return coefficients(self.params, self.stderr, sandwich, float(self.degrees_of_freedom))

    def _missing_errors(self, names: list[str]) -> list[str]:
        """Notes that say why identified parameters of a converged fit have no standard error."""
        covariance = self.uncertainty
        is_missing = np.isnan(covariance.standard_errors()) & np.asarray(self.is_identified)
        if not (self.converged and is_missing.any()) or self.message:
            return []
        is_large = isinstance(covariance, ImplicitCovariance)
        is_skipped = is_missing & np.asarray(covariance.is_known) & is_large
        notes = ["In a fit of this size, `derive` gives the errors that are left out."]
        notes *= bool(is_skipped.any())
        unseen = list(compress(names, is_missing & ~is_skipped))
        if unseen and covariance.source == "sandwich":
            notes.append(
                f"The sandwich has no error for {listing(unseen)}. Each rests on a single cluster "
                "or row, or on ones that agree exactly, so there is no scatter to estimate it from."
            )
        return notes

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
