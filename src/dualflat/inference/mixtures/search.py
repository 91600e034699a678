"""The search for a good start of EM, by restarts and split-and-merge EM on a sample of the rows.

Split-and-merge EM is the SMEM algorithm of Ueda, Nakano, Ghahramani and Hinton (2000).

1. Run EM from a k-means++ start.
2. Make the split-and-merge moves that are sure to gain, until none is left.
3. Run EM briefly from more k-means++ starts, and follow the best of them. This is the "emEM"
   strategy of Biernacki, Celeux and Govaert (2003).
4. Try the most promising of the other moves, each followed by EM, until they stop gaining.

A *trial* is a short run of EM. A move is *sure* if it gains significantly even before its trial.
The *floor* is the lower bound on a component's variances, and one that reaches it has *collapsed*.
"""

from typing import NamedTuple

import jax
from jax import Array

from dualflat.execution.policy import lazy_jit
from dualflat.inference.mixtures.em import EM
from dualflat.inference.mixtures.moves import Moves, apply_moves, evaluate_moves
from dualflat.inference.mixtures.seeding import count_scalings, k_means_start, scaled_to_clusters
from dualflat.inference.mixtures.trials import Candidate, better, run_trial, trial_tolerance
from dualflat.numerics.control import select, when, while_loop
from dualflat.numerics.linalg import namespace

_MAX_STARTS = 10
"""The most starts by default. More can find better maxima if clusters overlap, but take longer."""
_SCREENING_STEPS, _TRIAL_STEPS = 4, 100
"""The most steps of EM that rank a start, and that follow a start or a move. Longer runs would rank
them more surely."""
_ATTEMPTS = 2
"""The most moves that a round tries. Each costs a run of EM, and later ones gain less often."""
_LASTING_COST = 1 / 3
"""The fraction of a merge's cost that counts when moves are ranked. EM often recovers the rest, as
neighbouring components take over the merged ones' rows."""


class _SearchState(NamedTuple):
    """The best mixture so far, and how far the search has come."""

    best: Candidate
    rounds: Array
    failures: Array
    """How many rounds in a row have gained nothing significant."""
    has_restarted: Array
    anneals: Array
    """Whether trials begin with annealing, because the restarts showed many competing maxima."""


def search(em: EM, count: int, restarts: int | None, key: Array) -> tuple[EM, Candidate]:
    """Return EM with a floor that suits the clusters, and the best mixture that was found."""
    xp = namespace(em.row_weight)
    em, start = scaled_to_clusters(em, k_means_start(em, key, xp.int32(0), count))
    best = run_trial(em, start, _TRIAL_STEPS, -xp.inf)

    def one_round(state: _SearchState) -> _SearchState:
        return _round(em._replace(floor=state.best.floor), state, restarts, key)

    if count > 1:  # Rounds alternate between two kinds of split, and end when both have failed.
        first = _SearchState(best, xp.int32(0), xp.int32(0), xp.asarray(False), xp.asarray(False))
        best = while_loop(lambda state: state.failures < 2, one_round, first).best
    return em._replace(floor=best.floor), best


def _round(em: EM, state: _SearchState, restarts: int | None, key: Array) -> _SearchState:
    """Evaluate all moves, run the restarts if they are due, and try moves until one gains."""
    xp = namespace(em.row_weight)
    old, rounds, failures, has_restarted, anneals = state
    direction = xp.asarray(_split_direction(em.without_rows, key, rounds))
    moves, best = evaluate_moves(em, old.mixture, direction), old
    if restarts != 1:  # Sure moves are cheaper than restarts, so they come first.
        is_due = ~has_restarted & (~_has_sure_move(em, moves) | (failures > 0))
        best, anneals = when(is_due, lambda: _restart(em, old, restarts, key), (old, anneals))
        has_restarted |= is_due
    best = _try_moves(em, old, moves, best, anneals)
    failures = (failures + 1) * ~_has_gained(em, old, best)
    return _SearchState(best, rounds + 1, failures, has_restarted, anneals)


def _try_moves(em: EM, old: Candidate, moves: Moves, best: Candidate, anneals: Array) -> Candidate:
    """Run EM after moves from `old`, until `best` is significantly better or the attempts run out.

    The first attempt makes all the sure moves together, if there are any. Any other makes the one
    untried move with the highest expected gain.
    """
    xp = namespace(em.row_weight)

    def attempt(carry: tuple[Candidate, Array, Array]) -> tuple[Candidate, Array, Array]:
        best, untried, attempts = carry
        makes_sure_moves = _has_sure_move(em, moves) & (attempts == 0)
        all_sure = moves.lower_bounds, _significant_gain(em)
        only_the_best = untried, xp.inf * em.gain_unit
        gains, least = select(makes_sure_moves, all_sure, only_the_best)
        start = apply_moves(em.without_rows, old.mixture, moves, gains, least)
        new = run_trial(em, start, _TRIAL_STEPS, best.score, anneals=anneals)
        is_top = (xp.arange(untried.size) == untried.argmax()).reshape(untried.shape)
        untried = xp.where(is_top & ~makes_sure_moves, -xp.inf, untried)
        return better(em, best, new), untried, attempts + 1

    def goes_on(carry: tuple[Candidate, Array, Array]) -> Array:
        best, untried, attempts = carry
        return ~_has_gained(em, old, best) & (attempts < _ATTEMPTS) & (untried.max() > -xp.inf)

    # A collapsed component earns no credit for its likelihood, so merging it away costs nothing.
    costs = xp.where(old.collapsed & ~old.collapsed.all(), 0, _LASTING_COST * moves.merges.costs)
    return while_loop(goes_on, attempt, (best, moves.net_gains(costs), xp.int32(0)))[0]


def _restart(em: EM, old: Candidate, restarts: int | None, key: Array) -> tuple[Candidate, Array]:
    """Screen more starts, and follow the best. Return the better candidate, and whether to anneal.

    By default there is a start for each scaling of the columns, and two more for each start that is
    still catching up with `old`. Several such starts are the sign of many maxima. Hard fits
    converge too soon to show it, so they get all the starts. If the user has given `restarts`, each
    start gets a whole trial.
    """
    xp, count = namespace(em.row_weight), len(old.collapsed)
    steps = _SCREENING_STEPS if restarts is None else _TRIAL_STEPS

    def screen(carry: tuple[Candidate, Array, Array]) -> tuple[Candidate, Array, Array]:
        leader, starts, promising = carry
        new = run_trial(em, k_means_start(em, key, starts, count), steps, old.score)
        return better(em, leader, new), starts + 1, promising + new.is_promising

    def goes_on(carry: tuple[Candidate, Array, Array]) -> Array:
        _, starts, promising = carry
        wanted = 1 + count_scalings(em.components) + 2 * promising
        default = xp.where(em.is_hard, _MAX_STARTS, xp.minimum(wanted, _MAX_STARTS))
        return starts < (restarts or default)

    first = old._replace(score=-xp.inf * em.row_weight), xp.int32(1), xp.int32(0)
    leader, _, promising = while_loop(goes_on, screen, first)
    anneals = promising > 1
    new = run_trial(em, leader.mixture, _TRIAL_STEPS, old.score, anneals=anneals)
    return better(em, old, new), anneals


def _significant_gain(em: EM) -> Array:
    """Return the least gain that counts: one nat, or three times a trial's tolerance if more."""
    return namespace(em.row_weight).maximum(em.gain_unit, 3 * trial_tolerance(em))


def _has_gained(em: EM, old: Candidate, new: Candidate) -> Array:
    return new.score > old.score + _significant_gain(em)


def _has_sure_move(em: EM, moves: Moves) -> Array:
    return moves.lower_bounds.max() > _significant_gain(em)


@lazy_jit
def _split_direction(em: EM, key: Array, index: Array) -> Array:
    """Return a random direction for an even round, and for an odd one 0: split at the worst row."""
    key = jax.random.fold_in(jax.random.fold_in(key, 0), index)
    draws = jax.random.uniform(key, em.mean.shape, em.dtype, -1, 1)
    columns = em.components.by_column(em.reference)
    if columns is not None and columns.shape == draws.shape:
        draws /= columns**0.5  # So that the columns' units do not matter.
    return draws * (index % 2 == 0)
