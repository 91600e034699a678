"""Solve problems of the kind `own_potentials` with `minimize` and with cvxpy, and compare them.

It needs cvxpy, which the tests do not. The exit status is 1 if an answer is wrong, or if fewer than
99% of the minima agree with Clarabel's to 1e-6.
"""

import argparse
import secrets
import sys
import warnings
from collections import Counter

import cvxpy
import jax
import numpy as np

from tests.generated.case import FAILURES, Case, judge
from tests.generated.processes import report

# isort: split
from tests.generated.kinds import own_potentials


def minimum_by_cvxpy(program):
    x = cvxpy.Variable(program.best.shape, symmetric=program.domain == "semidefinite")
    if program.domain == "ball":
        constraint = cvxpy.norm(x) <= 1
    elif program.domain == "semidefinite":
        constraint = x >> 0
    else:
        constraint = program.normals @ x + program.offsets >= 0
    d = cvxpy.vec(x - program.best, "C")
    r = program.exponents @ d
    loss = program.slope.ravel() @ d + cvxpy.sum_squares(program.squares @ d)
    problem = cvxpy.Problem(cvxpy.Minimize(loss + cvxpy.sum(cvxpy.exp(r) - 1 - r)), [constraint])
    try:
        with warnings.catch_warnings(action="ignore"):  # An inaccurate one shows as a mismatch.
            return problem.solve("CLARABEL")
    except cvxpy.SolverError:
        return np.nan


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**9), help="the first one")
    options = parser.parse_args()
    print(f"Seeds from {options.seed}, on JAX {jax.__version__}", flush=True)
    verdicts, places, agreements = Counter(), Counter(), 0
    for seed in range(options.seed, options.seed + options.count):
        outcome = report(judge("own_potentials", seed))
        theirs = minimum_by_cvxpy(own_potentials.draw(Case("own_potentials", seed)))
        difference = abs(outcome.choices.get("minimum found", np.nan) - theirs)
        if not difference <= 1e-6:
            print(f"Seed {seed} is {outcome.verdict}, and cvxpy finds {theirs:.2g}", flush=True)
        agreements += difference <= 1e-6
        verdicts[str(outcome.verdict)] += 1
        places[outcome.choices["place"]] += 1
        if verdicts.total() % 50 == 0:
            print(f"{agreements} of {verdicts.total()} agree so far", flush=True)
    print(f"{dict(places)}\n{dict(verdicts)}\n{agreements} of {options.count} agree with cvxpy")
    return int(any(verdicts[failure] for failure in FAILURES) or agreements < 0.99 * options.count)


if __name__ == "__main__":
    sys.exit(main())
