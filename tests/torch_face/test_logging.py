"""`record`, the learning rate, and the real TensorBoard and W&B, which stays offline."""

import json
import math
import sys
import types
import weakref

import pytest
import torch

from gradclip import GlobalNorm
from gradclip.torch import Clipper, attach


def attached(log, lr=0.5, **options):
    weight = torch.nn.Parameter(torch.zeros(1))
    optimizer = torch.optim.SGD([weight], lr=lr)
    clipper = attach(optimizer, GlobalNorm(1.0), log=log, **options)

    def step(norm):
        weight.grad = torch.tensor([norm])
        optimizer.step()

    return clipper, optimizer, step


def values(path):
    return [json.loads(line).get("values") for line in path.read_text().splitlines()[1:]]


@pytest.mark.parametrize("rate", [float, torch.tensor])
def test_each_step_has_its_own_loss_and_rate(tmp_path, rate):
    clipper, optimizer, step = attached(tmp_path / "run.jsonl", rate(0.5))
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for recorded in [{"loss": torch.tensor([3.0], dtype=torch.bfloat16)}, {}, {"lr": 7}]:
        clipper.record(**recorded)
        step(1.0)
        schedule.step()
    assert values(tmp_path / "run.jsonl") == [{"loss": 3, "lr": 0.5}, {"lr": 0.25}, {"lr": 7}]


def test_record_keeps_a_copy_and_no_graph(tmp_path):
    weight, batch = torch.nn.Parameter(torch.ones(3)), torch.full((3,), 2.0)
    weight.grad = torch.ones(3)
    clipper = Clipper([weight], [], log=tmp_path / "run.jsonl")
    loss, saved = (weight * batch).sum(), weakref.ref(batch)
    clipper.record(loss=loss, correct=torch.tensor(5))
    loss.detach().zero_()
    del loss, batch
    assert saved() is None
    clipper.clip()
    assert values(tmp_path / "run.jsonl") == [{"loss": 6, "correct": 5}]


def test_tensorboard_shows_a_spike_and_a_skip_however_few_points_it_keeps(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard.compat.notf", types.ModuleType("notf"))
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path) as writer, pytest.warns(RuntimeWarning, match="Step 40"):
        clipper, _, step = attached(writer)
        for index in range(60):
            clipper.record(loss=index)
            step({20: 345.0, 40: math.nan}.get(index, 0.5))

    def chart(tag, points):
        events = EventAccumulator(str(tmp_path), {"scalars": points}).Reload()
        return {event.step: event.value for event in events.Scalars(tag)}

    assert chart("loss", 60) == {index: index for index in range(60)}
    assert (chart("grad/norm", 60)[20], chart("grad/norm_after", 60)[20]) == (345, 1)
    assert (chart("grad/spike", 2), chart("grad/skip", 2)) == ({20: 345}, {40: 1})


@pytest.fixture(scope="module")
def wandb(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("wandb"))
    with pytest.MonkeyPatch.context() as patch:
        for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
            patch.setenv(f"WANDB_{name}", folder)
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        import wandb

        yield wandb
        wandb.teardown()


def history(run):
    """The rows of an offline run's file: blocks of 32 KB, each record behind a 7-byte header."""
    from wandb.proto.wandb_internal_pb2 import Record

    with open(run.settings.sync_file, "rb") as file:
        data, start, rows = file.read(), 7, []
    assert len(data) < 1 << 15
    while start < len(data):
        end = start + 7 + int.from_bytes(data[start + 4 : start + 6], "little")
        items, start = Record.FromString(data[start + 7 : end]).history.item, end
        rows.append({x.key or x.nested_key[0]: json.loads(x.value_json) for x in items})
    return rows


SCRIPTS = {
    "silent": lambda index: [],
    "without a step": lambda index: [{}],
    "twice": lambda index: [{}, {}] * (index < 2),
    "with a step": lambda index: [{"step": index}],
    "by tokens": lambda index: [{"step": 1000 * index + 1000}] * (index % 2),
}


@pytest.mark.parametrize("script", SCRIPTS)
def test_wandb_loses_neither_our_rows_nor_the_scripts(wandb, script):
    calls = 0
    settings = wandb.Settings(console="off", silent=True, x_disable_stats=True, x_disable_meta=True)
    with wandb.init(mode="offline", settings=settings) as run:
        _, _, step = attached(run)
        for index in range(5):
            step(index + 1.0)
            for options in SCRIPTS[script](index):
                run.log({"own": (calls := calls + 1)}, **options)
    rows = history(run)
    ours = [(row["gradclip_step"], row["grad/norm"]) for row in rows if "grad/norm" in row]
    assert ours == [(index, index + 1) for index in range(5)]
    assert [row["own"] for row in rows if "own" in row] == list(range(1, calls + 1))
