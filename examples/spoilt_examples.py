"""Reruns the experiment in docs/per-example.md: whole-batch and per-example clips on bad labels."""

import argparse
import itertools
import multiprocessing
import statistics

import torch
from characters import LETTERS, Residual, batch, held_out_loss

from gradclip.torch import PerExample, attach

PER_EXAMPLE = "PerExample(model, 1)"
CLIPS = ["GlobalNorm(1)", "AutoClip()", "ZClip()", PER_EXAMPLE]
SHARES = {"Clean": 0.0, "3% spoilt": 0.03}


def train(clip: str, share: float, seed: int, steps: int) -> float:
    """The held-out loss. A spoilt example has random labels, and 100 times the loss."""
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    model, generator = Residual(), torch.Generator().manual_seed(seed)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3, fused=True)
    per_example = PerExample(model, 1.0)
    if clip != PER_EXAMPLE:
        attach(optimizer, clip, model=model)
    for _ in range(steps):
        inputs, targets = batch(generator, 16)
        spoilt = torch.rand(len(inputs), generator=generator) < share
        noise = torch.randint(len(LETTERS), targets.shape, generator=generator)
        targets = torch.where(spoilt.unsqueeze(1), noise, targets)
        losses = torch.nn.functional.cross_entropy(
            model(inputs).flatten(0, 1), targets.flatten(), reduction="none"
        )
        losses = losses.view_as(targets).mean(1) * torch.where(spoilt, 100, 1)
        optimizer.zero_grad()
        if clip == PER_EXAMPLE:
            per_example.backward(losses)
        else:
            losses.mean().backward()
        optimizer.step()
    return held_out_loss(model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    runs = itertools.product(CLIPS, SHARES.values(), range(options.seeds), [options.steps])
    with multiprocessing.Pool(2) as pool:
        losses = iter(pool.starmap(train, runs, chunksize=1))
    print(f"| Held-out loss | {' | '.join(SHARES)} |\n|---|--:|--:|")
    for clip in CLIPS:
        medians = [statistics.median(itertools.islice(losses, options.seeds)) for _ in SHARES]
        print(f"| {clip} | {' | '.join(f'{loss:.2f}' for loss in medians)} |")


if __name__ == "__main__":
    main()
