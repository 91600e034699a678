"""Run generated problems, and print how many were right, refused and wrong.

The exit status is 1 if an answer was wrong, a problem crashed or hung, or 1% of the problems were
refused falsely.
"""

import argparse
import math
import os
import secrets
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from jax import __version__ as jax_version

from tests.generated.case import FAILURES, Verdict
from tests.generated.processes import supervise

# isort: split
from tests.generated.kinds import KINDS  # A kind may build arrays, so float64 comes first.

BATCH = 40
"""Problems for one process. Compiled code holds memory maps, and a process has only so many."""


def tabulate(outcomes):
    print(f"{'kind':<16}" + "".join(f"{verdict:>17}" for verdict in Verdict))
    for kind in [*sorted({outcome.kind for outcome in outcomes}), "all"]:
        counts = Counter(o.verdict for o in outcomes if kind in (o.kind, "all"))
        print(f"{kind:<16}" + "".join(f"{counts[verdict]:>17}" for verdict in Verdict))


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.generated", description=__doc__)
    parser.add_argument("kinds", nargs="*", help=f"any of {', '.join(KINDS)}; by default all")
    parser.add_argument("--count", type=int, default=2000, help="problems, over all the kinds")
    parser.add_argument("--seed", type=int, help="each kind's first seed; by default a fresh one")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes at once")
    parser.add_argument("--seconds", type=int, default=300, help="a problem has hung after this")
    options = parser.parse_args()
    first = secrets.randbelow(10**9) if options.seed is None else options.seed
    shares = {kind: KINDS[kind].SHARE for kind in options.kinds or KINDS}
    print(f"Seeds from {first}, on JAX {jax_version}\n", flush=True)

    batches = []
    for kind, share in shares.items():
        count = math.ceil(options.count * share / sum(shares.values()))
        problems = [(kind, first + i) for i in range(count)]
        batches += [problems[i : i + BATCH] for i in range(0, count, BATCH)]
    with ThreadPoolExecutor(options.jobs) as pool:
        finished = pool.map(lambda batch: supervise(batch, options.seconds), batches)
        outcomes = [outcome for batch in finished for outcome in batch]

    tabulate(outcomes)
    counts = Counter(outcome.verdict for outcome in outcomes)
    is_failed = any(counts[verdict] for verdict in FAILURES)
    return int(is_failed or counts[Verdict.FALSELY_REFUSED] >= len(outcomes) / 100)


if __name__ == "__main__":
    sys.exit(main())
