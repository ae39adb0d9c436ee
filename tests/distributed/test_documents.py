"""The manual's page and the example."""

import subprocess
import sys

import pytest
from documents import ROOT, run_page


@pytest.mark.ranks(4)
@pytest.mark.filterwarnings(
    "ignore:`torch.(jit|distributed.(all_gather_into|reduce_scatter)_tensor)"
)
def test_the_page(tmp_path):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it takes 100 s to compile
    run_page("distributed.md", tmp_path)


def test_torchrun_runs_the_example(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command = [*torchrun, "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    done = subprocess.run(
        [*command, ROOT / "examples" / "sharded.py"],
        capture_output=True,
        text=True,
        timeout=500,
        cwd=tmp_path,
    )
    assert done.returncode == 0, done.stderr
    first, second = (
        [line.removeprefix(start) for line in done.stdout.splitlines() if line.startswith(start)]
        for start in ("rank 0: ", "rank 1: ")
    )
    assert first == second and "norm_after=1," in first[0]
    assert ["skipped=True" in line for line in first] == [step == 3 for step in range(6)]
