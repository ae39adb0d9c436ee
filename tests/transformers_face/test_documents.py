import documents


def test_the_page_and_the_docstrings(tmp_path):
    documents.run_documents("transformers.md", tmp_path)


def test_the_example(capsys):
    printed = documents.run_example("finetune_gpt2.py", capsys)
    assert printed.count("-> 2.00") == 4


def test_without_the_framework_the_import_says_what_to_install(monkeypatch):
    documents.check_remedy(monkeypatch, "transformers")
