"""Runs the examples in docstrings, in the manual and in examples/."""

import doctest
import importlib
import os
import pkgutil
import re
import runpy
import sys
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def run_doctests(*names):
    """Run the doctests of these modules and of all modules below them."""
    modules = [importlib.import_module(name) for name in names]
    for package in [module for module in modules if hasattr(module, "__path__")]:
        below = pkgutil.walk_packages(package.__path__, package.__name__ + ".")
        modules += [importlib.import_module(m.name) for m in below if "__main__" not in m.name]
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    results = [doctest.testmod(module, optionflags=flags) for module in modules]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0


def run_page(name, folder):
    """Run a page's `python` blocks in order, in one namespace, with `folder` as the directory."""
    path = ROOT / "docs" / name
    text = path.read_text(encoding="utf-8")
    blocks = list(re.finditer(r"^```python\n(.*?)^```", text, re.M | re.S))
    assert blocks, f"{name} has no python block"
    page = sys.modules["page"] = types.ModuleType("page")  # so that its classes can be pickled
    before = Path.cwd()
    os.chdir(folder)
    try:
        for block in blocks:
            padding = "\n" * text.count("\n", 0, block.start(1))
            exec(compile(padding + block[1], str(path), "exec"), vars(page))
    finally:
        os.chdir(before)
        del sys.modules["page"]
    return vars(page)


def run_documents(page, folder):
    """Run a framework's page, such as "jax.md", and the docstrings of its module."""
    run_doctests(f"gradclip.{Path(page).stem}")
    run_page(page, folder)


def run_example(name, capsys):
    """Run an example as a script, and return what it printed."""
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    return capsys.readouterr().out


def check_training(name, folder, *, steps, warning):
    """An example's `main(log)` must learn, warn of its spoilt step, and log every step."""
    main = runpy.run_path(str(ROOT / "examples" / name))["main"]
    with pytest.warns(RuntimeWarning, match=warning):
        assert main(folder / "run.jsonl") < 0.05
    assert len((folder / "run.jsonl").read_text().splitlines()) == 1 + steps


def check_remedy(monkeypatch, face, *packages):
    """Without its framework, the import of a face must say what to install."""
    monkeypatch.delitem(sys.modules, f"gradclip.{face}", raising=False)
    for name in (face, *packages):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ModuleNotFoundError, match=rf"pip install .*\[{face}\]"):
        importlib.import_module(f"gradclip.{face}")
