"""Trains under DeepSpeed's ZeRO 2. One rank meets a bad batch, and every rank skips that step.

torchrun --standalone --nproc-per-node 2 examples/deepspeed_zero.py

Without a GPU, DeepSpeed compiles an operator on its first start, which takes about two minutes.
"""

import math

import deepspeed
import torch
import torch.distributed as dist
from torch import nn

from gradclip import GlobalNorm
from gradclip.torch import attach

CONFIG = {
    "train_micro_batch_size_per_gpu": 64,
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 10_000},
    "gradient_clipping": 0,
}


def main():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.03)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG)
    clipper = attach(engine, GlobalNorm(1.0))

    rank = dist.get_rank()
    torch.manual_seed(1 + rank)
    for step in range(6):
        x = torch.randn(64, 8, device=engine.device)
        if step == 3 and rank == dist.get_world_size() - 1:
            x[0, 0] = math.nan
        engine.backward((engine(x) - x.sum(1, keepdim=True)).square().mean())
        engine.step()
        print(f"rank {rank}: {clipper.report}\n", end="", flush=True)


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
