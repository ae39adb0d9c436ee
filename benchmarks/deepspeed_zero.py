"""`engine.step()` under ZeRO 2, with DeepSpeed's own clip and with gradclip's, on two gloo ranks.

Usage: python benchmarks/deepspeed_zero.py [WORKLOAD...]
"""

import logging
import os
import sys
import tempfile
import tracemalloc

import torch
import torch.distributed as dist
from common import WORKLOADS, duration, interleave, print_table
from torch import nn
from torch.profiler import ProfilerActivity, profile

from gradclip import GlobalNorm
from gradclip.torch import attach

RANKS = 2
ROUNDS = {"resnet50": 9, "lora": 9, "ppo": 100}  # fixed, since both ranks must take as many
LIMIT = 1e-3  # every step is over it


class Model(nn.Module):
    def __init__(self, shapes):
        super().__init__()
        self.weights = nn.ParameterList(torch.full(shape, 0.01) for shape in shapes)

    def forward(self):
        return sum(weight.sum() for weight in self.weights)


def engine_for(shapes, own_limit):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it takes 100 s to compile
    deepspeed.utils.logger.setLevel(logging.ERROR)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 30_000_000},
        "gradient_clipping": own_limit,
    }
    model = Model(shapes)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def backward(engine):
    engine.backward(engine())
    dist.barrier()


def peak_bytes(engine):
    """The most that a step holds beyond what it started with: in tensors, plus in Python."""
    backward(engine)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        tracemalloc.start()
        engine.step()
        in_python = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    events = [x for x in profiled.profiler.kineto_results.events() if x.name() == "[memory]"]
    sizes = [0, *(x.nbytes() for x in sorted(events, key=lambda x: x.start_ns()))]
    return torch.tensor(sizes).cumsum(0).max().item() + in_python


def compare(shapes, rounds):
    engines = {"own": engine_for(shapes, LIMIT), "gradclip": engine_for(shapes, 0)}
    clipper = attach(engines["gradclip"], GlobalNorm(LIMIT))
    times = interleave(
        {name: engine.step for name, engine in engines.items()},
        prepare={name: lambda engine=engine: backward(engine) for name, engine in engines.items()},
        seconds=0,
        least_rounds=rounds,
    )
    assert clipper.report.clipped
    larger = torch.tensor(
        [*times.values(), *map(peak_bytes, engines.values())], dtype=torch.float64
    )
    dist.all_reduce(larger, dist.ReduceOp.MAX)
    theirs, ours, *peaks = larger.tolist()
    sizes = (f"{peak / 1e6:.2f} MB" for peak in peaks)
    return [duration(theirs), f"{duration(ours)} ({theirs / ours:.1f}×)", *sizes]


def main(rank, folder, workloads):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    rows = [[name, *compare(WORKLOADS[name], ROUNDS.get(name, 9))] for name in workloads]
    if rank == 0:
        print_table(["Workload", "Own clip", "gradclip", "Own peak", "gradclip's peak"], rows)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    os.environ["DS_ACCELERATOR"] = "cpu"
    with tempfile.TemporaryDirectory() as shared:
        torch.multiprocessing.spawn(main, (shared, sys.argv[1:] or list(ROUNDS)), nprocs=RANKS)
