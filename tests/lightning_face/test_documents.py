import importlib
import sys

import documents
import pytest


def test_the_page_and_the_docstrings(tmp_path):
    documents.run_documents("lightning.md", tmp_path)


def test_the_example(capsys):
    printed = documents.run_example("lightning_head.py", capsys)
    limits = [line.split()[-1] for line in printed.splitlines() if "->" in line]
    assert limits == ["2.00", "1.50", "1.00"]


def test_without_the_framework_the_import_says_what_to_install(monkeypatch):
    documents.check_remedy(monkeypatch, "lightning", "pytorch_lightning")


@pytest.mark.parametrize("missing", ["lightning", "pytorch_lightning"])
def test_either_package_is_enough(missing, monkeypatch):
    monkeypatch.setattr("gradclip.lightning", importlib.import_module("gradclip.lightning"))
    monkeypatch.delitem(sys.modules, "gradclip.lightning")
    monkeypatch.setitem(sys.modules, missing, None)
    _, base = importlib.import_module("gradclip.lightning").ClipCallback.__bases__
    assert base.__name__ == "Callback" and not base.__module__.startswith(missing)
