"""One small model under every layout, and ways to look at what the ranks did."""

import contextlib
import functools
from typing import Any, NamedTuple

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FullyShardedDataParallel,
    ShardingStrategy,
    fully_shard,
)
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel

from gradclip.torch import attach

BATCH, LENGTH = 8, 4


class Net(nn.Module):
    """Sizes that divide unevenly, a head too small to reach every rank, and each kind of unit."""

    def __init__(self, dtype=torch.float64):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(7, 6)
        self.norm = nn.LayerNorm(6)
        self.up, self.down = nn.Linear(6, 12), nn.Linear(12, 6)
        self.grouped = nn.ConvTranspose1d(6, 9, 2, groups=3)
        self.head = nn.Linear(9, 1)
        self.to(dtype)

    def forward(self, tokens):
        return self.back(self.front(tokens))

    def front(self, tokens):
        return self.up(self.norm(self.embed(tokens))).tanh()

    def back(self, hidden):
        out = self.head(self.grouped(self.down(hidden).mT).mT.tanh())
        return (out - 3).square().mean()


class Setup(NamedTuple):
    model: nn.Module
    share: tuple[int, int] = (0, 1)
    """This rank's part of the batch, and how many parts there are."""
    by_hand: Any = None
    """The group over which the loop itself must average plain gradients."""
    optimizer: Any = None

    def make_optimizer(self, kind=torch.optim.SGD, **options):
        options = {"lr": 0.1, "foreach": False, **options}
        if self.optimizer:
            return self.optimizer(self.model.parameters(), kind, **options)
        return kind(self.model.parameters(), **options)

    def backward(self, step, times=1.0):
        tokens = batch(step).chunk(self.share[1])[self.share[0]]
        (self.model(tokens) * times).backward()
        for param in self.model.parameters() if self.by_hand else ():
            if not isinstance(param, DTensor) and not hasattr(param, "_fsdp_flattened"):
                dist.all_reduce(param.grad, group=self.by_hand)
                param.grad /= self.by_hand.size()

    def weights(self):
        model, flat = self.model, isinstance(self.model, FullyShardedDataParallel)
        with model.summon_full_params(model, writeback=False) if flat else contextlib.nullcontext():
            named = model.named_parameters()
            return {name.removeprefix("module."): whole(p).clone() for name, p in named}


def batch(step):
    return torch.randint(7, (BATCH, LENGTH), generator=torch.Generator().manual_seed(step))


def whole(tensor):
    tensor = tensor.detach()
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def local(tensor):
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@functools.cache
def line():
    return init_device_mesh("cpu", (dist.get_world_size(),))


@functools.cache
def square():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))


def everyone():
    return dist.get_rank(), dist.get_world_size()


def ddp(model, **options):
    return Setup(DistributedDataParallel(model, **options), everyone())


def fsdp1(model, **options):
    def policy(module, recurse, **_):
        return recurse or module in (model.up, model.head)

    device = torch.device("cpu")
    wrapped = FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=device, **options)
    return Setup(wrapped, everyone(), dist.group.WORLD if "ignored_states" in options else None)


def fsdp1_hybrid(model):
    groups = square().get_group("inner"), square().get_group("outer")
    strategy = ShardingStrategy.HYBRID_SHARD
    return fsdp1(model, process_group=groups, sharding_strategy=strategy, use_orig_params=True)


def fsdp2(model, mesh=line, **options):
    return Setup(fully_shard(model, mesh=mesh(), **options), everyone())


def beside_plain(model):
    fully_shard(model, mesh=line(), ignored_params={*model.norm.parameters(), model.head.bias})
    return Setup(model, everyone(), dist.group.WORLD)


def tensor_parallel(model, mesh=line):
    return Setup(
        parallelize_module(model, mesh(), {"up": ColwiseParallel(), "down": RowwiseParallel()})
    )


def sequence_parallel(model):
    """The norm layer's gradients are partial sums."""
    plan = {
        "embed": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "norm": SequenceParallel(),
        "up": ColwiseParallel(input_layouts=Shard(1)),
        "down": RowwiseParallel(),
    }
    return Setup(parallelize_module(model, line(), plan))


def fsdp2_over_tensor_parallel(model):
    """`up` and `down` are on the whole mesh, and the rest on one of its axes."""
    tensor_parallel(model, lambda: square()["inner"])
    outer = square()["outer"]
    return Setup(fully_shard(model, mesh=outer), (outer.get_local_rank(), 2))


def two_meshes(model):
    """Neither mesh holds the other. Every rank takes the whole batch."""
    tensor_parallel(model, lambda: square()["inner"])
    for layer in (model.embed, model.grouped):
        fully_shard(layer, mesh=square()["outer"])
    return Setup(model)


partial = functools.partial
LAYOUTS = {  # name: (ranks, how to apply it)
    "ddp": (2, partial(ddp, gradient_as_bucket_view=True)),
    "zero": (2, lambda model: ddp(model)._replace(optimizer=ZeroRedundancyOptimizer)),
    "fsdp1 flat": (2, fsdp1),
    "fsdp1 original": (4, lambda x: fsdp1(x, device_mesh=line(), use_orig_params=True)),
    "fsdp1 hybrid": (4, fsdp1_hybrid),
    "fsdp1 no shard": (2, partial(fsdp1, sharding_strategy=ShardingStrategy.NO_SHARD)),
    "fsdp1 beside plain": (2, lambda x: fsdp1(x, ignored_states=[x.norm], use_orig_params=True)),
    "fsdp2": (2, fsdp2),
    "fsdp2 on four": (4, fsdp2),
    "fsdp2 hybrid": (4, partial(fsdp2, mesh=square)),
    "fsdp2 offload": (2, partial(fsdp2, offload_policy=CPUOffloadPolicy(pin_memory=False))),
    "fsdp2 beside plain": (2, beside_plain),
    "tensor parallel": (2, tensor_parallel),
    "sequence parallel": (2, sequence_parallel),
    "fsdp2 over tensor parallel": (4, fsdp2_over_tensor_parallel),
    "two meshes": (4, two_meshes),
}


def layouts(*names):
    """Run a test under these layouts, or all, each on the ranks that it needs."""
    cases = [pytest.param(x, marks=pytest.mark.ranks(LAYOUTS[x][0])) for x in names or LAYOUTS]
    return pytest.mark.parametrize("layout", cases)


def fresh(layout, dtype=torch.float64):
    """The model with its first weights and no gradients. `None` is one process."""
    setup, first = _built(layout, dtype)
    for param, weight in zip(setup.model.parameters(), first, strict=True):
        local(param).copy_(weight)
        param.grad = None
    return setup


@functools.cache
def _built(layout, dtype):
    setup = Setup(Net(dtype)) if layout is None else LAYOUTS[layout][1](Net(dtype))
    return setup, [local(param).clone() for param in setup.model.parameters()]


LOSS_TIMES = [1.0, 1.3, 30.0, 0.9]  # the third step is a spike
RULES = [
    "GlobalNorm(0.5)",
    "[GlobalNorm(0.2, p=inf, exclude='*.bias'), GlobalNorm(2.0, p=1), TensorNorm(0.05, p=3)]",
    "[TensorNorm(0.3), GlobalNorm(0.2, only=['head.*', 'up.weight'])]",
    "[Value(low=-0.05, high=0.2), GlobalNorm(0.7)]",
    "[GlobalNorm(3.0), AGC(0.05)]",
    "AutoClip(50)",
    "ZClip(warmup=2, limit=5.0)",
    "AdaGC(warmup=1)",
    "[SkipSpikes(warmup=2), GlobalNorm(1.0)]",
]


def train(layout, rules, engine="auto"):
    setup = fresh(layout)
    return run(setup, setup.model, rules, engine=engine)


def run(setup, model, rules, **options):
    optimizer = setup.make_optimizer(momentum=0.5)
    clipper, reports = attach(optimizer, rules, model=model, **options), []
    for step, times in enumerate(LOSS_TIMES):
        setup.backward(step, times)
        optimizer.step()
        optimizer.zero_grad()
        reports.append(fields(clipper.report))
    return setup.weights(), reports, clipper.state_dict()


alone = functools.cache(functools.partial(train, None))


def assert_as_alone(found, rules):
    weights, reports, state = found
    wanted = alone(rules)
    assert any(report["clipped"] for report in wanted[1])
    close = functools.partial(torch.testing.assert_close, rtol=1e-9, atol=1e-12)
    close(weights, wanted[0], msg=lambda text: f"{rules}: {text}")
    close(reports, wanted[1])
    close([x["values"] for x in state["history"]], [x["values"] for x in wanted[2]["history"]])
    assert_same_everywhere((reports, state))


def sharded(grad, mesh=None, placements=None, dtype=torch.float32, weight=None):
    """A parameter of ones, or of `weight`, whose whole gradient is `grad`."""
    grad = torch.as_tensor(grad, dtype=dtype)
    spread = partial(
        distribute_tensor,
        device_mesh=mesh or line(),
        placements=placements or [Shard(0)],
        src_data_rank=None,
    )
    param = nn.Parameter(spread(torch.ones_like(grad) if weight is None else weight.clone()))
    param.grad = spread(grad.clone())
    return param


def from_all(value):
    found = [None] * dist.get_world_size()
    dist.all_gather_object(found, value)
    return found


def assert_same_everywhere(value):
    """To the bit. Text is compared, so that NaN equals NaN."""
    texts = from_all(repr(value))
    assert texts == texts[:1] * len(texts)


def fields(report):
    names = "step norm norm_after clipped skipped skips_in_a_row norms factors nonfinite"
    update = {key: x for key, x in report.metrics().items() if key.startswith("update/")}
    return {name: getattr(report, name) for name in names.split()} | update


@contextlib.contextmanager
def collectives():
    """Lists the number of elements that this rank sends in each collective that reaches gloo."""
    found = []
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        yield found
    events = [event for event in profile.function_events if event.name.startswith("gloo:")]
    found += [torch.Size(event.input_shapes[0]).numel() for event in events]
