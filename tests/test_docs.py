"""The examples run, and so does the code in the README and the docs."""

import re
import runpy
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


PAGES = [page for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")] if blocks(page, "python")]


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_page(page):
    scope = {}
    for block in blocks(page, "python"):
        exec(block, scope)
    assert "dfl" in scope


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


def test_the_readme_shows_what_the_demo_prints(capsys):
    runpy.run_path(str(ROOT / "examples" / "engel.py"))
    assert capsys.readouterr().out in blocks(ROOT / "README.md", "text")
