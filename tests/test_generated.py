"""The first seeds of each kind of generated problem, some hard ones, and the judge itself."""

import inspect
from itertools import combinations
from types import SimpleNamespace

import pytest

import dualflat as dfl
from dualflat.fitting.fit import _EXCLUDED
from tests.generated.case import Case, Verdict, judge
from tests.generated.kinds import KINDS

FIRST = [(kind, seed) for kind in KINDS for seed in range(KINDS[kind].QUICK)]
HARD = [
    ("curves", 201),  # A profile whose amplitude may be 0
    ("curves", 930097),  # An exact bounded fit that starts at its optimum
    ("distances", 11),  # The kind's first seeds are slow, and this one is not
    ("equations", 120),  # Coefficients of 1e-4, which must not swamp their equation's trace
    ("fits", 93),  # An active bound on an intercept beside a Unix time
    ("fits", 930320),  # A sparse fit with a copied column beside a year and its square
    ("flat", 4),  # The kind's first seed that draws a flat family and is quick
    ("hermitian", 7),  # A singular minimum, in lists
    ("intervals", 810018),  # A profile whose trial begins too far from its minimum
    ("minima", 910130),  # A logarithmic tail that ends in rounding
    # Singular covariances in a `MultivariateNormal`, with a slope on the calendar year
    *[("mixed", seed) for seed in (530138, 530405, 530681)],
    ("mixed", 770089),  # A gradient where an autoregression has no variance
    ("mixed", 770433),  # A log scale that starts at 6e-11
    ("mixed", 770280),  # A trial at a correlation of 1, where the factor has no derivative
    ("mixed", 770742),  # Zero-inflated groups whose modes vanish on the way to the maximum
    ("small_samples", 3),
]
SLOW = [("equations", 9), ("hermitian", 7), ("small_samples", 0), ("small_samples", 3)]
SLOW += [("fits", 93)]
CASES = [pytest.param(*case, marks=[pytest.mark.slow] * (case in SLOW)) for case in FIRST + HARD]


@pytest.mark.parametrize(("kind", "seed"), CASES)
def test_a_generated_problem_is_answered_rightly_or_refused_truly(kind, seed):
    outcome = judge(kind, seed)
    if outcome.verdict == Verdict.UNJUDGED:
        pytest.skip(outcome.detail)
    assert outcome.verdict in (Verdict.RIGHT, Verdict.REFUSED), (outcome.choices, outcome.detail)


def test_every_allowed_pair_of_the_options_of_fit_is_drawn():
    """Problems are only drawn, not fitted. The kind "mixed" draws the options of random effects."""
    given = inspect.signature(dfl.fit).parameters.values()
    options = {option.name for option in given if option.kind == option.KEYWORD_ONLY}
    options -= {"random", "reml", "integration", "max_steps", "progress", "throw"}
    refused = [(name, other) for name, (others, _) in _EXCLUDED.items() for other in others]
    refused += [("batches", "clusters"), ("batches", "survey_weights")]
    missing = set(map(frozenset, combinations(options, 2))) - set(map(frozenset, refused))
    for seed in range(3000):
        problem, _, settings = KINDS["fits"].draw(Case("fits", seed))
        missing -= set(map(frozenset, combinations(problem.options | settings, 2)))
        if not missing:
            return
    pytest.fail(f"No problem has the pairs {sorted(map(sorted, missing))}.")


@pytest.mark.parametrize(
    ("error", "is_true", "verdict"),
    [
        (dfl.NoOptimumError, True, Verdict.REFUSED),
        (dfl.NoOptimumError, False, Verdict.FALSELY_REFUSED),
        (dfl.DomainError, True, Verdict.FALSELY_REFUSED),
        (AssertionError, True, Verdict.WRONG),
        (ZeroDivisionError, True, Verdict.CRASHED),
    ],
)
def test_a_refusal_is_true_only_if_it_is_the_named_one_and_is_confirmed(
    monkeypatch, error, is_true, verdict
):
    def run(case):
        with case.refusable(dfl.NoOptimumError, lambda: is_true):
            raise error("no answer")

    monkeypatch.setitem(KINDS, "example", SimpleNamespace(run=run))
    assert judge("example", 0).verdict == verdict
