"""The examples in the source's docstrings run, and print what they show."""

import doctest
import importlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dualflat as dfl

ROOT = Path(dfl.__file__).parent
MODULES = [
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(ROOT.rglob("*.py"))
    if ">>>" in path.read_text("utf-8")
]


@pytest.mark.parametrize("name", MODULES)
def test_the_examples_of_a_module(name):
    if name.startswith("dualflat.torch"):
        pytest.importorskip("torch")
    imports = {"dfl": dfl, "jax": jax, "jnp": jnp, "np": np}  # As the reference page states.
    module = importlib.import_module(name)
    results = doctest.testmod(module, globs=imports, optionflags=doctest.NORMALIZE_WHITESPACE)
    assert results.attempted > 0
    assert results.failed == 0
