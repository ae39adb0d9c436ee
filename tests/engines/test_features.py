"""Training as users do it, through each engine, against the CPU kernels."""

import json
import math
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from targets import DEVICE, FOREACH, ON_GPU, TRITON, need, no_sync, only
from torch.nn.utils import parameters_to_vector

from gradclip import AGC, AutoClip, GlobalNorm, UpdateNorm
from gradclip.torch import PerExample, attach, clip_grad_norm_, combine, explain, patch

BOTH = only(FOREACH, TRITON)


def small_model(device):
    torch.manual_seed(0)
    layers = torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1, bias=False)
    return torch.nn.Sequential(*layers).to(device)


def losses_of(model, step=0):
    inputs = torch.randn(5, 3, generator=torch.Generator().manual_seed(step)) * (1 + step)
    return (model(inputs.to(next(model.parameters()).device)).squeeze(1) - 3).square()


def weights(model):
    whole = (p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters())
    return [param.detach().to("cpu", copy=True) for param in whole]


def train(model, optimizer, clip=lambda: None, steps=3):
    held = []  # so that each step's gradients are at new addresses
    for step in range(steps):
        optimizer.zero_grad()
        losses_of(model, step).mean().backward()
        held += [param.grad for param in model.parameters()]
        clip()
        optimizer.step()
    return weights(model)


@pytest.fixture
def agrees(target, monkeypatch):
    """`run(device, engine)` must give what it gives on the CPU kernels."""

    def check(run):
        found = run(target.device, target.engine)
        monkeypatch.undo()
        torch.testing.assert_close(found, run("cpu", "auto"), rtol=1e-4, atol=1e-5)

    return check


@pytest.fixture(scope="module")
def one_rank():
    need("distributed")
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
    backend = "nccl" if ON_GPU else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@BOTH
@pytest.mark.parametrize("rule", [GlobalNorm(1), AutoClip(), AGC(0.5)], ids=repr)
def test_gradients_that_move_under_an_optimizer_that_is_not_fused(agrees, rule):
    def run(device, engine):
        model = small_model(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        attach(optimizer, rule, model=model, engine=engine)
        return train(model, optimizer)

    agrees(run)


@only(FOREACH)
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.filterwarnings("ignore::UserWarning:torch")  # Inductor's advice
def test_inductor(target):
    """Without a GPU it stops short of Inductor, whose C++ takes a minute to build."""
    need("triton")
    params = [target.parameter([3e19, 0]), target.parameter([4e19], torch.bfloat16)]
    wanted = torch.cat([param.grad.double() for param in params])
    torch.compiler.reset()
    backend = "inductor" if ON_GPU else "aot_eager"
    norm = torch.compile(lambda: clip_grad_norm_(params, 1), fullgraph=True, backend=backend)()
    assert norm.item() == pytest.approx(wanted.norm().item())
    found = torch.cat([param.grad.double() for param in params])
    torch.testing.assert_close(found, wanted / wanted.norm(), rtol=2**-8, atol=0)


@BOTH
@pytest.mark.filterwarnings("ignore::UserWarning:torch")
@pytest.mark.parametrize("way", ["drop-in", "attach", "split_over"])
def test_fsdp2_with_one_rank(agrees, one_rank, way):
    """With one rank, only `split_over` makes a collective of gradclip's own."""
    from torch.distributed.fsdp import fully_shard

    def run(device, engine):
        model, sharded = small_model(device), engine != "auto"
        if sharded:
            fully_shard(model, mesh=dist.init_device_mesh(DEVICE, (1,)))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, eps=0.1, fused=True)
        if way == "drop-in":
            return train(model, optimizer, lambda: clip_grad_norm_(model.parameters(), 1))
        group = dist.group.WORLD if sharded and way == "split_over" else None
        clipper = attach(optimizer, GlobalNorm(1), model=model, engine=engine, split_over=group)
        found = train(model, optimizer)
        if sharded:
            with no_sync():
                optimizer.step()
        clipper.detach()
        return found

    agrees(run)


@BOTH
@pytest.mark.parametrize("fused", [False, True], ids=["plain", "fused"])
def test_combine(agrees, fused):
    def run(device, engine):
        model = small_model(device)
        first = torch.optim.SGD(model[0].parameters(), lr=0.1, fused=fused)
        optimizer = combine(first, torch.optim.AdamW(model[2].parameters(), eps=0.1, fused=fused))
        attach(optimizer, GlobalNorm(1), model=model, engine=engine)
        return train(model, optimizer)

    agrees(run)


@BOTH
@pytest.mark.parametrize("fused", [False, True], ids=["plain", "fused"])
def test_a_limit_on_the_update(agrees, fused):
    def run(device, engine):
        model = small_model(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=1, fused=fused)
        clipper = attach(optimizer, [GlobalNorm(1), UpdateNorm(0.01)], model=model, engine=engine)
        found = train(model, optimizer)
        assert clipper.report.update_clipped
        return found, clipper.report.update_ratio

    agrees(run)


@only(FOREACH)
def test_per_example(target):
    model, alone = small_model(target.device), small_model("cpu")
    examples = PerExample(model, 6.0, reduction="sum").backward(losses_of(model))
    rows = [
        parameters_to_vector(torch.autograd.grad(loss, [*alone.parameters()], retain_graph=True))
        for loss in losses_of(alone)
    ]
    wanted = sum(row * min(1, 6 / row.norm()) for row in rows)
    found = parameters_to_vector(param.grad for param in model.parameters())
    torch.testing.assert_close(found.cpu(), wanted, rtol=1e-4, atol=1e-5)
    assert examples.norms.tolist() == pytest.approx([row.norm().item() for row in rows], rel=1e-4)


@BOTH
def test_explain(target):
    model = small_model(target.device)
    loss = lambda: (losses_of(model) * 0).sqrt().sum()  # noqa: E731
    found = explain(loss, model)
    assert (found.cause, found.operation) == ("backward", "sqrt")

    optimizer = torch.optim.SGD(model.parameters(), fused=True)
    clipper = attach(optimizer, GlobalNorm(1), model=model, engine=target.engine, explain=True)
    model(target.tensor([[1, 2, 3], [1, math.nan, 3]])).sum().backward()
    with pytest.warns(RuntimeWarning, match="NaN"):
        optimizer.step()
    assert (clipper.report.explanation.cause, [*clipper.report.explanation.examples]) == (
        "input",
        [1],
    )


@only(FOREACH)
@pytest.mark.parametrize("rules", [None, "GlobalNorm(0.5)"])
def test_patch(agrees, tmp_path, rules):
    def run(device, engine):
        model, log = small_model(device), tmp_path / f"{engine}.jsonl"
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, fused=True)
        with patch(rules, log=log):
            clip = lambda: torch.nn.utils.clip_grad_norm_(model.parameters(), 1)  # noqa: E731
            found = train(model, optimizer, clip)
        return found, [json.loads(line)["norm"] for line in log.read_text().splitlines()[1:]]

    agrees(run)


def test_check(tmp_path):
    (tmp_path / "train.py").write_text(f"""import torch
model = torch.nn.Linear(3, 1, device={DEVICE!r})
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
scaler = torch.amp.GradScaler({DEVICE!r})
while True:
    optimizer.zero_grad()
    scaler.scale(model(torch.ones(3, device={DEVICE!r})).sum()).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
""")
    command = [sys.executable, "-m", "gradclip", "check", "--steps", "3", "--json", "train.py"]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert ran.returncode == 1, ran.stderr
    assert [fault["kind"] for fault in json.loads(ran.stdout)["faults"]] == ["before-unscale"]
