"""The calls in the tables of docs/concepts.md. A seed runs those of one table."""

import re
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np

SHARE, QUICK = 0.2, 0
PAGE = Path(__file__).parents[3] / "docs" / "concepts.md"


def read():
    """The scope that the page's block defines, and the calls under each heading."""
    introduction, *sections = PAGE.read_text("utf-8").split("\n## ")
    scope, calls = {}, {}
    exec(re.search(r"```python\n(.*?)```", introduction, re.S)[1], scope)
    for section in sections:
        heading, _, _, _, *rows = section.strip().splitlines()
        cells = [re.findall("`(.*?)`", row.split(" | ")[-1]) for row in rows]
        assert all(cells), f"A row under {heading} has no call."
        calls[heading] = [call for cell in cells for call in cell]
    return scope, calls


def run(case):
    scope, calls = read()
    for call in case.pick("table", calls):
        value = eval(case.note("call", call), scope)
        plt.close("all")
        if isinstance(value, jax.Array):
            assert np.isfinite(value).all()
