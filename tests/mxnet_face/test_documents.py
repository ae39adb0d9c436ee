import importlib
import sys

import documents
import pytest


def test_the_page_and_the_docstrings(tmp_path):
    documents.run_documents("mxnet.md", tmp_path)


def test_the_example(capsys):
    printed = documents.run_example("gluon_contexts.py", capsys)
    losses = [float(line.split()[1]) for line in printed.splitlines() if line.startswith("loss")]
    assert losses[-1] < losses[0] / 10 and "The contexts are equal: True" in printed


def test_without_the_framework_the_import_says_what_to_install(monkeypatch):
    documents.check_remedy(monkeypatch, "mxnet")


def test_too_new_a_numpy_is_named(monkeypatch, tmp_path):
    (tmp_path / "mxnet.py").write_text("raise AttributeError('module numpy has no attribute bool')")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("gradclip.mxnet", "mxnet"):
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(ImportError, match=r"needs numpy<1\.24"):
        importlib.import_module("gradclip.mxnet")
