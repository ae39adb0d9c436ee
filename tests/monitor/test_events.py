"""Event files, as TensorBoard's own writer makes them."""

import json
import math
import subprocess
import sys

import numpy as np
import pytest
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.scalar.summary_v2 import scalar_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from gradclip._monitor import readers
from gradclip.numpy import Clipper


def simple(tag, value):
    """As PyTorch writes a scalar. `scalar_pb` is as TensorFlow and Keras do."""
    return Summary(value=[Summary.Value(tag=tag, simple_value=value)])


@pytest.fixture
def write(tmp_path):
    def write(folder, rows, time=1, scalar=simple, first=()):
        path = tmp_path / folder / f"events.out.tfevents.{time}.host"
        path.parent.mkdir(parents=True, exist_ok=True)
        events = [Event(file_version="brain.Event:2"), *(Event(summary=x) for x in first)]
        for step, row in rows.items():
            events += [Event(step=step, summary=scalar(*pair)) for pair in row.items()]
        with path.open("wb") as file:
            for event in events:
                RecordWriter(file).write(event.SerializeToString())
        return path

    return write


def rows(norms, start=0):
    return {start + i: {"train/loss": 9.0 - i, "train/grad_norm": x} for i, x in enumerate(norms)}


@pytest.mark.parametrize("scalar", [simple, scalar_pb])
def test_a_file_its_folder_and_the_folder_above(cli, write, scalar):
    logged = rows([0.5, 40, math.nan, 2]) | {7: {"train/loss": 1, "eval/loss": 77, "lr": 0.25}}
    path = write("out/runs/a", logged, scalar=scalar)
    write("out/runs/a/hparams", {0: {"hp_metric": 1}})
    for given in (path, path.parent, path.parents[2]):
        assert cli.figures("summary", given) == [4, None, None, 2, 40]
    (run,) = readers.read([str(path)])
    assert np.array(run.loss).tolist() == [[0, 1, 2, 3, 7], [9, 8, 7, 6, 1]]
    assert np.array(run.lr).tolist() == [[7], [0.25]]


def test_a_resume_is_one_run_and_two_folders_are_two(cli, write, tmp_path):
    write("a", rows([1, 2, 3, 99]))
    write("a", rows([4, 5], start=3), time=2)
    assert cli.figures("summary", tmp_path) == [5, None, None, 3, 5]
    write("b", rows([1]))
    assert "several runs" in cli.error("summary", tmp_path)


def test_the_limit_among_the_trainers_settings(cli, write):
    settings = text_pb("args/text_summary", json.dumps({"max_grad_norm": 1.5}, indent=2))
    found = cli.json("summary", write("a", rows([1, 2, 3]), first=[settings]))
    assert (found["limit"], found["clipped"]) == (1.5, 2)


def test_damage_is_told_and_never_read(cli, write):
    path = write("a", rows([1, 2, 3]))
    data = path.read_bytes()
    for damaged in (data[:-3], data[:-30], data[:-5] + b"\x7e" + data[-4:]):
        path.write_bytes(damaged)
        assert cli.figures("summary", path) == [2, None, None, 1.5, 2]
        assert "cut short or damaged" in cli.text("summary", path)


@pytest.mark.parametrize("size", [0, 5, 20, 40])
def test_a_file_that_ends_before_its_first_scalar(cli, write, size):
    path = write("a", rows([1]))
    path.write_bytes(path.read_bytes()[:size])
    assert all("holds no scalars" in cli.error("summary", x) for x in (path, path.parent))


def test_what_is_missing_is_named(cli, write, monkeypatch):
    path = write("a", {0: {"accuracy": 1}})
    assert "'accuracy'" in cli.error("summary", path.parent)
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    assert "gradclip[tensorboard]" in cli.error("summary", path)


def test_no_framework_is_imported(write):
    path = write("a", rows([1]), scalar=scalar_pb)
    command = [sys.executable, "-X", "importtime", "-m", "gradclip", "summary", path]
    lines = subprocess.run(command, capture_output=True, check=True, text=True).stderr.splitlines()
    assert not {x.rpartition("|")[2].strip() for x in lines} & {"tensorflow", "torch"}


def test_what_a_sampling_dashboard_was_sent_gives_the_whole_runs_counts(cli, write):
    sent = {}
    clipper = Clipper("GlobalNorm(1)", log=lambda x, step: sent.update({step: x}), log_every=10)
    with pytest.warns(RuntimeWarning, match="NaN"):
        for step in range(31):
            clipper.clip([np.array([{3: 4e5, 6: math.nan, 14: 2.0}.get(step, 0.5)])])
    found = cli.json("summary", write("a", sent))
    assert len(sent) < 10
    assert [found[key] for key in ("clipped", "skipped", "max_norm")] == [2, 1, 4e5]
