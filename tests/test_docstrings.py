"""The examples in the source's docstrings run, and print what they show."""

import doctest
import importlib
import sys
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


@pytest.fixture(autouse=True)
def close_figures():
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")


def test_every_public_name_has_an_example():
    packages = dfl, dfl.potentials, dfl.divergences, dfl.losses, dfl.effects, dfl.plot
    public = {name: getattr(package, name) for package in packages for name in package.__all__}
    assert [name for name, a in public.items() if callable(a) and ">>>" not in a.__doc__] == []


@pytest.mark.parametrize("name", MODULES)
def test_the_examples_of_a_module(name):
    if name.startswith("dualflat.torch"):
        pytest.importorskip("torch")
    imports = {"dfl": dfl, "jax": jax, "jnp": jnp, "np": np}  # As the reference page states.
    module = importlib.import_module(name)
    results = doctest.testmod(module, globs=imports, optionflags=doctest.NORMALIZE_WHITESPACE)
    assert results.attempted > 0
    assert results.failed == 0
