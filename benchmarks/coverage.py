"""How often intervals miss and tests reject, in simulations of small, unbalanced designs."""

import numpy as np

from benchmarks.timing import table
from tests.generated.kinds.coverage import DESIGNS, simulate

RUNS = [
    ("linear", False, 600),
    ("six groups", False, 400),
    ("ten groups with slopes", True, 200),
    ("counts", False, 300),
    ("smooth", True, 400),
    ("variance", False, 300),
]
"""The design, whether it is fitted by REML, and the number of data sets."""


def coverage(_seed):
    def rows():
        for name, reml, repeats in RUNS:
            rates = simulate(DESIGNS[name], np.random.default_rng(1), reml, repeats)
            for question, (rate, error) in rates.items():
                yield [name, "REML" if reml else "ML", question, f"{rate:.1%}", f"{error:.1%}"]

    table("Rates that should be 5%", ["", "", "", "rate", "its standard error"], rows())


BENCHMARKS = [coverage]
