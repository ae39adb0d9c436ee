"""What `explain=True` costs on distilgpt2: on a healthy step, and to explain a bad one."""

import argparse
import math
import statistics
import time
import warnings
from collections.abc import Callable

import torch
from common import duration, interleave, print_table
from torch.nn import functional as F
from transformers import AutoModelForCausalLM

from gradclip import GlobalNorm
from gradclip.torch import attach
from gradclip.torch._explain.recorder import Recorder, _Hook


class Run:
    """A rate of 0 does the same work, and keeps every step on the same weights."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0, fused=True)
        self.text = torch.randint(self.model.config.vocab_size, (options.examples, options.tokens))
        self.options, self.clipper = options, attach(self.optimizer, [])
        self.step()

    def attach(self, explain: bool) -> None:
        self.clipper.detach()
        self.clipper = attach(self.optimizer, GlobalNorm(1.0), model=self.model, explain=explain)

    def loss(self) -> torch.Tensor:
        if self.options.loss == "model":
            return self.model(self.text, labels=self.text, use_cache=False).loss
        logits = self.model(self.text, use_cache=False).logits  # its gradient has to be kept
        return F.cross_entropy(logits.flatten(0, 1), self.text.roll(-1, 1).flatten())

    def step(self, times: float = 1.0) -> None:
        self.optimizer.zero_grad()
        for _ in range(self.options.micro_batches):
            (self.loss() * times).backward()
        self.optimizer.step()

    def peak_bytes(self, explain: bool) -> int:
        """The weights and the optimizer's state, and the most that a step allocates at once."""
        self.attach(explain)
        self.optimizer.zero_grad()
        with torch.profiler.profile(profile_memory=True) as profile:
            self.step()
        events = [x for x in profile.profiler.kineto_results.events() if x.name() == "[memory]"]
        sizes = torch.tensor([x.nbytes() for x in sorted(events, key=lambda x: x.start_ns())])
        return 3 * sum(p.nbytes for p in self.model.parameters()) + int(sizes.cumsum(0).max())


def seconds_of(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def healthy(run: Run) -> list[list[str]]:
    """Whole steps vary by more than the cost, so the recorder's own time is taken as well."""
    own: list[float] = []

    def timed(method: Callable) -> Callable:
        def call(*arguments: object) -> object:
            start, result = time.perf_counter(), method(*arguments)
            own[-1] += time.perf_counter() - start
            return result

        return call

    for kind, name in [(_Hook, "__call__"), (Recorder, "_receive"), (Recorder, "_hear")]:
        setattr(kind, name, timed(getattr(kind, name)))
    prepare = {"off": lambda: run.attach(False), "on": lambda: (run.attach(True), own.append(0))}
    steps = dict.fromkeys(prepare, run.step)
    times = interleave(steps, prepare=prepare, seconds=run.options.seconds, least_rounds=3)
    return [
        [f"A healthy step of {duration(times['off'])}", f"{times['on'] / times['off'] - 1:+.1%}"],
        ["The recorder's own time in it", f"{statistics.median(own) / times['off']:.1%}"],
    ]


def memory(run: Run) -> list[list[str]]:
    off, on = run.peak_bytes(False), run.peak_bytes(True)
    return [[f"Its peak memory of {off / 1e9:.2f} GB", f"{on / off - 1:+.1%}"]]


def bad(run: Run) -> list[list[str]]:
    run.attach(True)
    step = min(seconds_of(run.step) for _ in range(2))
    spike = seconds_of(lambda: run.step(100))
    assert run.clipper.report.explanation.cause == "none"
    with run.model.transformer.h[0].mlp.act.register_forward_hook(lambda _, x, y: y * math.nan):
        nan = seconds_of(run.step)
    assert run.clipper.report.explanation.operation == "mul"
    costs = {"Explaining a NaN": nan, "Explaining a spike": spike}
    return [[title, f"{cost / step - 1:.1f} steps"] for title, cost in costs.items()]


def main() -> None:
    parts = {part.__name__: part for part in (healthy, memory, bad)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--examples", type=int, default=8, help="in a micro-batch")
    parser.add_argument("--tokens", type=int, default=16, help="in an example")
    parser.add_argument("--micro-batches", type=int, default=1)
    parser.add_argument("--loss", choices=["model", "loop"], default="loop", help="whose it is")
    parser.add_argument("--seconds", type=float, default=20.0, help="of healthy steps")
    parser.add_argument("--only", choices=parts, nargs="+", default=list(parts))
    options = parser.parse_args()
    warnings.simplefilter("ignore", RuntimeWarning)
    torch.manual_seed(0)
    run = Run(options)
    print_table(["distilgpt2", "Cost"], [row for x in options.only for row in parts[x](run)])


if __name__ == "__main__":
    main()
