"""The examples run, and so does the code in the README and the docs."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import jax
import optax
import pytest
from flax.training.train_state import TrainState

ROOT = Path(__file__).parent.parent


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


def run(page):
    scope = {}
    for block in blocks(page, "python"):
        exec(block, scope)
    return scope


PAGES = [page for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")] if blocks(page, "python")]
PAGES.remove(ROOT / "docs" / "networks.md")  # It has a test of its own.


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_page(page, capsys):
    if page.name == "pytorch.md":
        pytest.importorskip("torch")
        assert run(page)["loss"] < 0.1
        return
    if page.name in ("README.md", "equations.md"):
        pytest.importorskip("torch")
    assert "dfl" in run(page)
    printed = capsys.readouterr().out
    outputs = blocks(page, "text")
    for shown in outputs[:1] if page.name == "README.md" else outputs:  # The rest is the demo's.
        assert shown in printed


@pytest.mark.parametrize("name", ["simplex", "precision_matrix", "two_geometries"])
def test_example(name, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    printed = capsys.readouterr().out
    assert "Converged" in printed
    assert "nan" not in printed


@pytest.mark.parametrize(("name", "sign"), [("policy", 1), ("distributed", -1)])
def test_a_training_script_makes_progress(name, sign, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name])
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    first, *_, last = (float(line.split()[2]) for line in capsys.readouterr().out.splitlines())
    assert sign * last > sign * first


def test_the_network_example_beats_adam(capsys):
    runpy.run_path(str(ROOT / "examples" / "network.py"))
    adam, ours = map(float, re.findall(r": (\S+)", capsys.readouterr().out))
    assert ours < adam


@pytest.mark.slow
def test_the_hugging_face_example_learns():
    pytest.importorskip("peft")
    before, after = runpy.run_path(str(ROOT / "examples" / "hugging_face.py"))["train"](
        "scratch", 60
    )
    assert after < 0.7 * before


@pytest.mark.slow
def test_the_deepxde_example_solves_its_equation():
    pytest.importorskip("torch")
    command = [sys.executable, ROOT / "examples" / "deepxde_heat.py"]
    printed = subprocess.check_output(command, env=os.environ | {"DDE_BACKEND": "pytorch"})
    assert float(printed.split()[-1]) < 1e-5


def test_the_readme_shows_what_the_demo_prints(capsys):
    runpy.run_path(str(ROOT / "examples" / "engel.py"))
    assert capsys.readouterr().out in blocks(ROOT / "README.md", "text")


def test_the_networks_page_and_its_flax_recipes(capsys):
    page, printed = run(path := ROOT / "docs" / "networks.md"), capsys.readouterr().out
    assert all(shown in printed for shown in blocks(path, "text"))
    x, y, loss = page["x"], page["y"], page["loss"]
    start = jax.tree.map(lambda a: a / 10, page["params"])
    state = TrainState.create(apply_fn=None, params=start, tx=page["optimizer"])
    state = page["apply_gradients"](state, jax.grad(loss)(start, x, y), x)
    assert loss(state.params, x, y) < loss(start, x, y)

    def module_loss(module):
        return optax.softmax_cross_entropy_with_integer_labels(module(x), y).mean()

    nnx = pytest.importorskip("flax.nnx", exc_type=(ImportError, AttributeError))
    rngs = nnx.Rngs(0)
    module = nnx.Sequential(nnx.Dropout(0.01, rngs=rngs), nnx.Linear(4, 2, rngs=rngs))
    before, grads = nnx.value_and_grad(module_loss)(module)
    page["optimizer_for"](module, x[0]).update(module, grads, inputs=x)
    assert module_loss(module) < before
