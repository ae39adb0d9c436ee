"""Engines on the CPU, a small model, and what one process makes of the same batches."""

import contextlib
import logging
import math
import warnings

import deepspeed
import torch
import torch.distributed as dist
from torch import nn

with warnings.catch_warnings():  # torch's own use of torch.jit
    warnings.filterwarnings("ignore", "`torch.jit", DeprecationWarning)
    # ZeRO imports this, and with it the compiler. Before the fork, that is paid for only once.
    import deepspeed.runtime.zero.muon.muon_optimizer

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it takes 100 s to compile
# DeepSpeed asks for fast float16 kernels, which few CPUs have. The slow ones give the same numbers.
deepspeed.get_accelerator().is_fp16_supported = lambda: True

STAGES = [0, 1, 2, 3]
BF16 = {"bf16": {"enabled": True}}
SUMS = {**BF16, "data_types": {"grad_accum_dtype": "float32"}}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 6, "hysteresis": 1}}


def config_of(stage, zero=None, **more):
    buckets = {"reduce_bucket_size": 1000, "stage3_param_persistence_threshold": 0}
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage, **buckets, **(zero or {})},
        **more,
    }


def start(model, optimizer, stage, scheduler=None, **more):
    config = {key: x for key, x in config_of(stage, **more).items() if x is not None}
    return deepspeed.initialize(
        model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config
    )[0]


def weights_of(model):
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return {name: param.detach().clone() for name, param in model.named_parameters()}


def assert_same(found, wanted, tolerance=0.0):
    torch.testing.assert_close(found, wanted, rtol=tolerance, atol=tolerance / 10)


class Net(nn.Module):
    """Odd sizes, so that shards cut tensors and need padding. Its first and last are frozen."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.body, self.head = nn.Linear(5, 5), nn.Linear(5, 7), nn.Linear(7, 1)
        self.tail = nn.Linear(1, 1)
        self.stem.requires_grad_(False)
        self.tail.requires_grad_(False)

    def forward(self, x):
        x = x.to(self.body.weight.dtype)
        return (self.tail(self.head(self.body(self.stem(x)).tanh())) - 9).float().square().mean()


def trained(model):
    return [param for param in model.parameters() if param.requires_grad]


def sgd(model):
    weights, biases = trained(model)[::2], trained(model)[1::2]
    groups = [{"params": weights, "weight_decay": 0.01}, {"params": biases}]
    return torch.optim.SGD(groups, lr=0.1, momentum=0.9)


def engine_for(stage, **more):
    return start(model := Net(), sgd(model), stage, **more)


def batch(step):
    return torch.randn(8, 5, generator=torch.Generator().manual_seed(step))


def own_batch(step, *, bad=False):
    """This rank's half. A bad one has NaN on the last rank alone."""
    half = batch(step).chunk(2)[dist.get_rank()]
    return half * math.nan if bad and dist.get_rank() else half


def train(engine, steps, *, bad=False):
    for step in steps:
        for half in own_batch(step, bad=bad).chunk(engine.gradient_accumulation_steps()):
            engine.backward(engine(half))
            engine.step()


def in_one_process(steps, limit):
    """The weights and each step's norm, with nothing from gradclip or DeepSpeed."""
    model, norms = Net().double(), []
    optimizer = sgd(model)
    for step in steps:
        optimizer.zero_grad()
        model(batch(step)).double().backward()
        norms.append(math.hypot(*(p.grad.norm().item() for p in trained(model))))
        for param in trained(model):
            param.grad *= min(1, limit / norms[-1])
        optimizer.step()
    return weights_of(model.float()), norms


@contextlib.contextmanager
def notices():
    heard, handler = [], logging.Handler()
    handler.emit = lambda record: heard.append(record.getMessage())
    logging.getLogger("gradclip").addHandler(handler)
    try:
        yield heard
    finally:
        logging.getLogger("gradclip").removeHandler(handler)
