"""`make gpu-check` and the manual's page, as far as they run without a GPU."""

import os
import shutil
import subprocess
import sys

import documents
import gpu_check
import pytest


def check(root, device, *arguments, **env):
    command = [sys.executable, root / "tests/engines/gpu_check.py", *arguments]
    env = os.environ | {"GRADCLIP_TEST_DEVICE": device, "OMP_NUM_THREADS": "1"} | env
    return subprocess.run(command, env=env, capture_output=True, text=True)


def test_without_a_gpu_it_says_so():
    ran = check(documents.ROOT, "cuda")
    assert ran.returncode == 1
    assert "ran nothing" in ran.stderr
    assert "- a CUDA GPU" in ran.stderr


def test_a_rehearsal(tmp_path):
    options = "--out", tmp_path, "--tests", "graphs", "-k", "made_in_the_graph"
    ran = check(documents.ROOT, "cpu", *options)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    timings = (tmp_path / "timings.md").read_text()
    assert ran.stdout.index(timings) < ran.stdout.index("test_graphs.py: 2 passed")
    for row in ["moved", "fused AdamW", "| AdamW", "ZClip", "AGC", "FSDP2", "Inductor", "JAX"]:
        assert row in timings
    for row in ["combine", "UpdateNorm", "explain=True", "PerExample", "patch"]:
        assert f"| `{row}` |" in timings
    assert (tmp_path / "test_graphs.txt").read_text().count("PASSED") == 2
    assert ran.stdout.endswith("gpu-check passed on cpu\n")


def test_without_triton_or_a_build_it_runs_the_rest(tmp_path):
    for folder in ("src", "tests/engines", "benchmarks"):
        built = shutil.ignore_patterns("*.so", "*.pyd", "__pycache__")
        shutil.copytree(documents.ROOT / folder, tmp_path / folder, ignore=built)
    shutil.copy(documents.ROOT / "pyproject.toml", tmp_path)
    (tmp_path / "src/triton.py").write_text("raise ImportError('not here')")
    (tmp_path / "benchmarks/gpu.py").write_text("print('timings')")  # the rehearsal has run them
    options = "--tests", "graphs", "triton", "-k", "made_in_the_graph"
    ran = check(tmp_path, "cpu", *options, PATH=str(tmp_path))  # where there is no CMake
    assert ran.returncode == 1, ran.stdout + ran.stderr
    assert "test_graphs.py: 1 passed, 1 skipped" in ran.stdout
    verdict = (tmp_path / "out/gpu-check/verdict.txt").read_text()
    assert verdict.startswith("It lacks triton 3.6 or later (not here).\n")
    assert verdict.endswith("gpu-check INCOMPLETE on cpu\n")


@pytest.mark.parametrize(
    ("ending", "fault"), [("sleep 99 & sleep 99", "ran out of time"), ("exit 3", "failed")]
)
def test_a_step_that_ends_badly_keeps_its_output(tmp_path, ending, fault):
    command = ["sh", "-c", f"echo so far; {ending}"]
    assert gpu_check.Check(tmp_path, seconds=1).run(command, "log") == fault
    assert (tmp_path / "log").read_text() == "so far\n"


def test_the_page(tmp_path):
    documents.run_page("gpu.md", tmp_path)
