"""A fit's printed summary: its table of coefficients, its random effects, and the notes below."""

import math
from itertools import compress
from typing import Any

import equinox as eqx
import jax
import numpy as np
import scipy
from jax.typing import ArrayLike
from jaxtyping import PyTree

from dualflat.fitting.covariance import ImplicitCovariance
from dualflat.fitting.effects import Effects, is_effect
from dualflat.fitting.small_sample import Reference
from dualflat.numerics.text import Table, Text

_MAX_TABLE_ROWS = 200
"""The most coefficients that are printed. `to_frame` has them all."""
_MAX_COLUMNS = 12
"""The most columns of a leaf of random effects that get a row each."""
_INFORMATION = {
    "observed": "Standard errors are from the observed information.",
    "sandwich": "Standard errors are the sandwich's.",
}


def summarise(result: Any, opening: str, columns: dict[str, np.ndarray]) -> Text:
    """Return a result's summary, from its `opening` words and the columns of `coefficients`."""
    names, freedom = result.names, float(result.uncertainty.degrees_of_freedom)
    is_shown = ~is_effect(result.direction, result.effects)
    table, notes = coefficient_table(
        list(compress(names, is_shown)), {name: a[is_shown] for name, a in columns.items()}
    )
    headline = f"{opening}, on {int(result.observations):,} observations\n"
    if np.isnan(result.log_likelihood):
        headline += f"loss {float(result.loss):.10g}"
    else:
        headline += "REML " * result.is_reml + f"log-likelihood {float(result.log_likelihood):.6f}"
    headline += f"   AIC {float(result.aic):.4f}" * bool(np.isfinite(result.aic))
    if freedom != np.inf:
        headline += f"   {freedom:,.0f} degrees of freedom"
    notes += [_INFORMATION[result.information]] if result.information in _INFORMATION else []
    notes += [str(result.integration)] if result.integration else []
    if vanished := list(compress(names, result.optional.get("vanished", []))):
        notes.append(f"A variance is 0, and taken as known, at the limit of {listing(vanished)}.")
    notes += effects_notes(result.effects) if result.converged else []
    notes += _missing_errors(result, names)
    active = [(name, side) for name, side in result.active_bounds.items() if name not in vanished]
    if bounds := [f"{name} ({side})" for name, side in active]:
        notes.append(f"At a bound, and taken as known for the other errors: {listing(bounds)}")
    if result.converged and result.unidentified:
        notes.append(
            f"Rank {int(result.rank)} of {is_shown.sum() + result.owned}. These parameters are "
            "dependent, so their values are arbitrary and have no standard error: "
            + listing(result.unidentified)
        )
    return Text.of(headline, table, effects_table(result.effects), *notes, result.message)


def _missing_errors(result: Any, names: list[str]) -> list[str]:
    """Return notes on why identified parameters of a converged fit have no standard error."""
    covariance = result.uncertainty
    is_missing = np.isnan(covariance.standard_errors()) & np.asarray(result.is_identified)
    if not (result.converged and is_missing.any()) or result.message:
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


def listing(names: list[str], most: int = 8) -> str:
    """Join the first few names with commas, and count the rest."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(_on_one_line, names[:most])) + more


def coefficients(
    params: PyTree, stderr: PyTree, sandwich: PyTree | None, reference: Reference
) -> dict[str, np.ndarray]:
    """Return the estimates with their standard errors and Wald tests, by each column's heading.

    Args:
        params: The estimates.
        stderr: Their model-based standard errors.
        sandwich: Their robust standard errors, which the tests then use, or `None`.
        reference: The t distribution of each estimate over its error, or one for them all.
    """
    estimates, errors = _flat(eqx.filter(params, eqx.is_array)), _flat(stderr)
    freedom, inflation = (np.asarray(a, float) for a in reference)
    columns = {"estimate": estimates, "std. error": errors}
    if sandwich is not None:
        columns["sandwich"] = errors = _flat(sandwich)
    if (inflation != 1).any():
        columns["corrected"] = errors = errors * inflation
    is_normal = (freedom == np.inf).all()
    if freedom.ndim and not is_normal:
        columns["df"] = np.where(errors > 0, freedom, np.nan)
    with np.errstate(all="ignore"):
        ratios = np.where(errors == 0, np.nan, estimates / errors).astype(float)
    if is_normal:  # SciPy's functions take longer to import than a small fit does.
        tails = np.array([math.erfc(abs(ratio) / 2**0.5) for ratio in ratios])
        return columns | {"z": ratios, "P(>|z|)": tails}
    return columns | {"t": ratios, "P(>|t|)": 2 * scipy.special.stdtr(freedom, -abs(ratios))}


def coefficient_table(
    names: list[str], numbers: dict[str, np.ndarray]
) -> tuple[list[list[str]], list[str]]:
    """Return the `coefficients` as a table of text, and the notes that belong under it."""
    statistic = list(numbers)[-2]
    formats = {"estimate": ".6g", "std. error": ".4g", "sandwich": ".4g", "corrected": ".4g"}
    formats["df"] = ".1f"
    formats[statistic] = ".3g" if (np.abs(numbers[statistic]) > 1e6).any() else ".2f"
    columns = {name: (values, formats.get(name, ".3g")) for name, values in numbers.items()}
    table = [["", *columns]] + [
        [name, *("-" if np.isnan(v[i]) else format(v[i], spec) for v, spec in columns.values())]
        for i, name in enumerate(map(_on_one_line, names[:_MAX_TABLE_ROWS]))
    ]
    notes = [f"{statistic} and P use the sandwich errors."] * ("sandwich" in columns)
    if "corrected" in columns:
        notes.append("t and P use errors that are corrected for the bias of an estimated variance.")
    if len(names) > _MAX_TABLE_ROWS:
        notes.append(f"... and {len(names) - _MAX_TABLE_ROWS:,} more parameters")
    return table, notes


def effects_table(effects: dict[str, Effects]) -> Table:
    """Return a row for each leaf of random effects, or for each column that has its own scale."""
    headings = ["effects", "count", "std. deviation", "correlation", "range", "degrees of freedom"]
    rows = [row for name, leaf in effects.items() for row in _effect_rows(_on_one_line(name), leaf)]
    is_used = [any(column) for column in zip(*rows, strict=True)]
    return [list(compress(row, is_used)) for row in [headings, *rows]] if rows else []


def _effect_rows(name: str, effects: Effects) -> Table:
    """Return one leaf's rows. A column's row has its correlations with the columns before it."""
    shape, freedom = effects.mode.shape, f"{effects.degrees_of_freedom:.2f}"
    scale, correlation = jax.device_get((effects.scale, effects.correlation))
    if scale is not None and len(shape) > 1 and scale.shape == shape[-1:] <= (_MAX_COLUMNS,):
        count, axes = f"{math.prod(shape[:-1]):,}", ":, " * (len(shape) - 1)
        return [
            [
                f"{name}[{axes}{i}]",
                count,
                _cell(scale[i], ".4g"),
                _cell(None if correlation is None else correlation[i, :i], ".3f"),
                "",
                freedom * (i == 0),
            ]
            for i in range(shape[-1])
        ]
    deviation = _cell(scale, ".4g") if scale is not None and scale.size <= 4 else "-"
    serial = _cell(None if np.ndim(correlation) else correlation, ".3f")
    return [
        [name, f"{math.prod(shape):,}", deviation, serial, _cell(effects.range, ".4g"), freedom]
    ]


def effects_notes(effects: dict[str, Effects]) -> list[str]:
    """Return notes on the random effects whose estimated covariance is singular or undetermined."""
    estimated = {name: leaf for name, leaf in effects.items() if leaf.is_singular is not None}
    notes = []
    if singular := [name for name, leaf in estimated.items() if leaf.is_singular]:
        notes.append(
            f"The covariance of {listing(singular)} is at a limit, such as a variance of 0, a "
            "correlation of ±1 or an endless range."
        )
    if unknown := [
        name for name, leaf in estimated.items() if np.isnan(np.asarray(leaf.scale)).any()
    ]:
        notes.append(f"The data do not determine the covariance of {listing(unknown)}.")
    return notes


def _cell(values: ArrayLike | None, spec: str) -> str:
    """Format some numbers as one cell of a table, with "-" for NaN."""
    numbers = [] if values is None else np.ravel(values).tolist()
    return ", ".join("-" if math.isnan(a) else format(a, spec) for a in numbers)


def _on_one_line(name: str) -> str:
    """Escape a name, since a column's may hold a line break or a terminal's control code."""
    return name if name.isprintable() else repr(name)[1:-1]


def _flat(tree: PyTree) -> np.ndarray:
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])
