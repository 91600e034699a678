"""`fit_mixture` and its result: maximum likelihood for a mixture of one exponential family.

A search on a sample of the rows finds a good start, and accelerated EM on all rows finishes.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from dualflat.data.dataset import Dataset
from dualflat.data.reader import Data, check_columns
from dualflat.distributions import (
    Categorical,
    ExponentialFamily,
    LogNormal,
    Mixture,
    Multinomial,
    MultivariateNormal,
    Normal,
)
from dualflat.distributions.derived import DerivedFamily
from dualflat.fitting.distribution import check_support, read_fixed, support_of
from dualflat.inference.mixtures.components import Components
from dualflat.inference.mixtures.em import EM, floor_below, prepare_em, standardise
from dualflat.inference.mixtures.method import ExpectationMaximisation
from dualflat.inference.mixtures.sample import draw_sample
from dualflat.inference.mixtures.search import search
from dualflat.inference.mixtures.trials import widened
from dualflat.numerics.arrays import Numbers, as_array, as_floats, to_jax, with_exact_integers
from dualflat.numerics.control import device_put, is_concrete
from dualflat.numerics.domains import COUNT, check_positive
from dualflat.numerics.errors import DomainError, check_count, check_key, check_size, solver_dtype
from dualflat.numerics.frames import columns_of
from dualflat.numerics.linalg import namespace
from dualflat.numerics.sharding import outside_mesh
from dualflat.numerics.text import Text
from dualflat.solve.driver import Run, solve, start_for
from dualflat.solve.results import Outcome, deliver, shared_fields
from dualflat.solve.status import Cause

_EMPTY_ROWS = 1e-3
"""A component is reported as empty if it accounts for fewer rows than this."""
_COLLAPSED = (
    "has collapsed: its spread in some direction is held at the `floor`. The likelihood and the "
    "BIC then depend on that floor"
)
_ALL_COLLAPSED = (
    f"Every component {_COLLAPSED}. If a column is constant or follows from the others, drop it."
)
_SPREAD_NAMES = {Normal: "scale", LogNormal: "scale", MultivariateNormal: "covariance"}
"""The name of the parameter that the user can hold fixed, by family."""


class MixtureFit(Outcome):
    """The result of `fit_mixture`. Its `params` is the fitted `Mixture`.

    `steps`, `loss` and `history` describe the last run of EM, in which a step is one pass over the
    data. `history` never rises. It ends with `loss`, which is `-log_likelihood` up to rounding, or
    the loss of k-means for a hard fit.

    Examples:
        >>> x = [1.0, 2, 3, 21, 22, 23]
        >>> start = dfl.Mixture([0.5, 0.5], dfl.Normal([0, 20], 1))
        >>> result = dfl.fit_mixture(dfl.Normal, x, start=start)
        >>> print(result.responsibilities([2.5, 12.0]).round(3).tolist(), result.collapsed)
        [[1.0, 0.0], [0.5, 0.5]] [False False]
    """

    log_likelihood: Array
    """The log-likelihood of all the data, with all its constants."""
    aic: Array
    """Akaike's information criterion. Lower is better."""
    bic: Array
    """The Bayesian information criterion. Lower is better."""
    collapsed: Array
    """For each component, whether it has shrunk onto a few points, and is held at the floor."""
    empty: Array
    """For each component, whether it accounts for less than a thousandth of a row."""
    floor: Array | None
    """The lower bound on a component's spread. For a Gaussian, it is a variance for each column."""
    is_hard: bool = eqx.field(static=True)
    """Whether it was fitted with `hard=True`."""
    columns: tuple[str, ...] | None = eqx.field(static=True)
    """The names of the data's columns, if it had any."""

    def responsibilities(self, data: Numbers) -> Array:
        """Return the posterior probability that each row belongs to each component.

        Args:
            data: Rows like those that were fitted. They may be new.

        Returns:
            An array of shape (rows, components). For a hard fit its entries are 0 or 1.

        Raises:
            ValueError: If `data` is a data frame with other columns than the fitted ones.
        """
        p = self.params
        check_columns(self.columns, columns_of(data))
        data = with_exact_integers(as_array(data, "`data`", p.dtype), p.dtype, "`data`")
        data = data[:, 0] if data.shape[1:] == (1,) and not p.event_shape else data
        if not self.is_hard:
            return p.responsibilities(data)
        # A hard fit assigns rows without the weights. `0 * shares` passes a NaN on.
        even = Mixture(jnp.full_like(p.weights, 1 / len(p.weights)), p.components)
        shares = even.responsibilities(data)
        return jax.nn.one_hot(shares.argmax(-1), len(p.weights), dtype=p.dtype) + 0 * shares

    def summary(self) -> Text:
        """Describe the log-likelihood and the fitted mixture, with any warnings."""
        lines = [
            self._headline(),
            f"log-likelihood {float(self.log_likelihood):.6f}   BIC {float(self.bic):.4f}",
            self._estimate(),
        ]
        return Text("\n".join([*lines, self.message]).strip())


@outside_mesh
def fit_mixture(
    family: type[ExponentialFamily],
    data: Numbers = None,
    *,
    components: int | None = None,
    key: Array | None = None,
    start: Mixture | None = None,
    weights: Numbers | None = None,
    batches: Iterable | None = None,
    restarts: int | None = None,
    hard: bool = False,
    floor: float | None = None,
    max_steps: int = 10_000,
    dtype: DTypeLike | None = None,
    progress: bool = True,
    throw: bool = True,
    **fixed: Numbers,
) -> MixtureFit:
    """Fit a finite mixture of an exponential family by maximum likelihood.

    It runs expectation-maximisation (EM) from k-means++ starts, and leaves poor local maxima by
    splitting and merging components. The result is a local maximum. The search gives no credit for
    a component that collapses onto a few points, and charges it as BIC would. A far outlier can
    still get a component of its own.

    Args:
        family: The class of the components. With a univariate one, the columns of `data` are
            independent within each component.
        data: One observation per row. It may be memory-mapped or sharded.
        components: The number of components.
        key: A JAX random key for the search.
        start: A mixture to go on from by EM alone, in place of `components` and `key`.
        weights: How many times each row counts.
        batches: In place of `data`, a source of rows or of `(rows, weights)` that can be read many
            times.
        restarts: How many random starts to run EM from. By default there are three to ten, and
            only the first and the most promising other one are run to their end.
        hard: Whether to give each row wholly to its nearest component, which is Bregman k-means.
        floor: The least spread of a component, as a fraction of the data's, or of 100 times the
            clusters' if that is less. The default is 2e-10, or 5e-5 in float32. Only the default is
            lowered further for a narrow cluster of distinct points.
        max_steps: The most passes of the last run of EM over the data.
        dtype: The precision of the computation, as in `fit`.
        progress: Whether a slow fit shows a progress bar.
        throw: Whether a failure raises. If not, and under `jit` or `vmap`, read `status`.
        **fixed: `total_count` and `categories`, as in `fit_distribution`. A `scale` or a
            `covariance` is held for all components.

    Returns:
        The fitted `Mixture` as `params`, with its log-likelihood, AIC and BIC.

    Raises:
        DomainError: For impossible data, or more components than distinct points.
        ConvergenceError: If no maximum was reached.
        SizeError: If the components' moments would not fit in memory.

    Examples:
        The two groups are far apart, so each rate is its group's mean.

        >>> counts = [1, 2, 3, 2, 48, 52, 50]
        >>> result = dfl.fit_mixture(dfl.Poisson, counts, components=2, key=jax.random.key(0))
        >>> print(np.sort(result.params.components.rate).round(3))
        [ 2. 50.]
    """
    if not (isinstance(family, type) and issubclass(family, ExponentialFamily)):
        raise TypeError(f"`family` must be an exponential family's class, got {family!r}.")
    if start is None and (components is None or key is None):
        raise TypeError("Give `components` and a `key`, or a `start`.")
    check_key(key)
    dtype = solver_dtype(dtype)
    restarts = None if restarts is None else check_count(restarts, "restarts")
    check_positive(floor, "floor")
    dataset = Dataset(None, data, weights, batches, ("", "data"), dtype)
    kind, held, example = _read_family(family, fixed, dataset, dtype)
    count = check_count(components, "components") if start is None else _count_components(start)
    size = example.size ** (1 + (family is MultivariateNormal)) * (kind.categories or 1)
    check_size(8 * count, size, "EM's moments", "Use fewer components, or a univariate family.")
    parameters = 1 + kind.dimension(example, is_held=held is not None)

    def check(piece: Data) -> None:
        y = piece.y.reshape(-1, *example.shape)
        check_support(y if y.dtype.kind == "f" else y.astype(dtype), kind.support, family, piece)

    table = dataset.load((None, example), dtype, check=check, progress=progress)
    # It is a NumPy scalar if the loops can run in Python, and a JAX one if they are traced.
    one = start_for((table, key, start, kind, held), np.ones((), dtype), throw)
    em = prepare_em(table, kind, parameters, held, floor, hard, one)
    if is_concrete(em) and not np.isfinite(em.mean).all():
        dataset.check(check)
        raise DomainError("The data are not valid in another process, or their spread overflows.")
    if start is None:
        assert key is not None
        with np.errstate(all="ignore"):
            method = _method_from_search(em, count, restarts, key)
    else:
        method = ExpectationMaximisation(*_read_start(start, components, em, one))
    run, _ = solve(method, one, max_steps=max_steps, progress=progress)
    return deliver(_conclude(run, em, hard, dataset.first), throw)


def _method_from_search(
    em: EM, count: int, restarts: int | None, key: Array
) -> ExpectationMaximisation:
    """Search on a sample of the rows, and return EM on all rows from the best mixture found."""
    table, sample = em.table, draw_sample(em.table, count, count * em.component_size, key)
    em, best = search(em._replace(table=sample), count, restarts, key)
    em, start = em._replace(table=table), best.mixture
    if count == 1 or (is_concrete(table.total) and len(sample) >= max(table.count, table.total)):
        return ExpectationMaximisation(em, start)
    if em.reference is not None:  # A cluster that has too few rows in the sample may have more.
        start = widened(em.without_rows, start, best.collapsed)
    return ExpectationMaximisation(em, start, makes_moves=True)


def _read_family(
    family: Any, fixed: dict[str, Any], dataset: Dataset, dtype: jnp.dtype
) -> tuple[Components, Any, jax.ShapeDtypeStruct]:
    """Return the components' family, any fixed (co)variance, and the shape of a row."""
    fixed, first, held = dict(fixed), dataset.first.y, None
    if (name := _SPREAD_NAMES.get(family)) in fixed:
        (held,) = as_floats({f"`{name}`": fixed.pop(name)}, like=np.ones((), dtype))
        held = family.domains[name].guard(held, f"`{name}`").astype(dtype)
        held = held if family is MultivariateNormal else held**2
    if unknown := set(fixed) - {"total_count", "categories"}:
        raise TypeError(f"A mixture of {family.__name__} takes no `{unknown.pop()}`.")
    if family is Categorical and "categories" not in fixed:
        ys = [first] if dataset.split else (piece.y for piece in dataset.pieces())
        fixed["categories"] = 1 + max(int(jnp.where(COUNT.contains(y), y, 0).max()) for y in ys)
    rows = np.zeros(0)
    if family is Multinomial and "total_count" not in fixed:
        piece = next(piece for piece in dataset.pieces() if piece.used_rows().any())
        rows = piece.y[piece.used_rows()][:1]
    fixed = read_fixed(family, fixed, to_jax(rows, dtype))
    support = support_of(family, fixed)
    shape = () if first.shape[1:] == (1,) and not support.ndim else first.shape[1:]
    is_product = len(shape) == 1 and not support.ndim and not issubclass(family, DerivedFamily)
    if len(shape) != support.ndim + is_product:
        form = ("number or vector", "vector", "matrix")[min(support.ndim, 2)]
        raise ValueError(
            f"`data` must have one {form} per row for a {family.__name__}, got shape {first.shape}."
            + " For single numbers, use `Normal`." * (family is MultivariateNormal and not shape)
        )
    kind = Components(family, is_product, fixed.pop("categories", None), fixed)
    return kind, held, jax.ShapeDtypeStruct(shape, dtype)


def _count_components(start: object) -> int:
    """Return the number of components of `start`, which must be one `Mixture`."""
    if not isinstance(start, Mixture) or start.batch_shape:
        raise TypeError(f"`start` must be one Mixture, got {start}.")
    return len(start.weights)


def _read_start(start: Mixture, components: int | None, em: EM, one: Array) -> tuple[EM, Mixture]:
    """Check a user's start, and return EM with a floor that suits its spreads, and the start."""
    like = jax.eval_shape(Components.members, em.components, em.mean, em.reference)
    given = start.components
    kinds = [(type(getattr(p, "entries", p)).__name__, p.event_shape) for p in (given, like)]
    if kinds[0] != kinds[1] or components not in (None, len(start.weights)):
        raise ValueError(
            f"`start` has {len(start.weights)} components of the family and shape {kinds[0]}, but "
            f"{components or 'components'} of {kinds[1]} were asked for."
        )
    start = jax.device_get(start) if namespace(one) is np else start
    em = em.scaled_to(start)
    if em.floor is not None:
        em = em._replace(floor=floor_below(em.without_rows, start, one * em.table.total))
    return em, jax.tree.map(namespace(one).asarray, standardise(em.without_rows, start))


def _conclude(run: Run, em: EM, hard: bool, data: Data) -> MixtureFit:
    """Build the result from the finished run."""
    iterate, xp, table = run.state.iterate, namespace(run.cause), em.table
    parameters = len(iterate.collapsed) * em.component_size - 1
    result = MixtureFit(
        params=device_put(iterate.mixture),
        **shared_fields(run),
        log_likelihood=to_jax(iterate.log_likelihood),
        aic=to_jax(2 * parameters - 2 * iterate.log_likelihood),
        bic=to_jax(parameters * xp.log(table.total) - 2 * iterate.log_likelihood, em.dtype),
        collapsed=iterate.collapsed,
        empty=iterate.successor.weights * table.count < _EMPTY_ROWS,
        floor=run.state.floor,
        is_hard=hard,
        columns=data.responses,
    )
    return replace(result, message=_message(result)) if is_concrete(run) else result


def _message(result: MixtureFit) -> str:
    """Describe a failure, and any collapsed or empty components."""
    notes = []
    if result.cause == Cause.BAD_START:
        notes.append("The likelihood is not finite at the start: it rules out some row.")
    if result.cause == Cause.OBSTACLE:
        notes.append(f"The likelihood is not finite after {result.steps} steps.")
    if np.all(result.collapsed):
        notes.append(_ALL_COLLAPSED)
    else:
        notes += [f"Component {k} {_COLLAPSED}." for k in np.flatnonzero(result.collapsed)]
    notes += [f"Component {k} is empty." for k in np.flatnonzero(result.empty)]
    return " ".join(notes)
