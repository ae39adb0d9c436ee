"""What `explain=True` costs on distilgpt2: on a healthy step, and to explain a bad one."""

import argparse
import math
import warnings
from collections.abc import Callable

import torch
from common import duration, interleave, print_table
from torch.nn import functional as F
from transformers import AutoModelForCausalLM

from gradclip import GlobalNorm
from gradclip.torch import attach


class Run:
    """A rate of 0 does the same work, and keeps every step on the same weights."""

    def __init__(self, examples: int, tokens: int, own_loss: bool) -> None:
        self.model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0, fused=True)
        self.text = torch.randint(self.model.config.vocab_size, (examples, tokens))
        self.own_loss, self.clipper = own_loss, None

    def attach(self, explain: bool) -> None:
        if self.clipper is not None:
            self.clipper.detach()
        self.clipper = attach(self.optimizer, GlobalNorm(1.0), model=self.model, explain=explain)

    def step(self, times: float = 1.0) -> None:
        self.optimizer.zero_grad()
        if self.own_loss:
            logits = self.model(self.text[:, :-1], use_cache=False).logits
            loss = F.cross_entropy(logits.flatten(0, 1), self.text[:, 1:].flatten())
            del logits
        else:
            loss = self.model(self.text, labels=self.text, use_cache=False).loss
        (loss * times).backward()
        self.optimizer.step()

    def peak_bytes(self) -> int:
        """The weights and the optimizer's state, and the most that a step allocates at once."""
        self.optimizer.zero_grad()
        with torch.profiler.profile(profile_memory=True) as profile:
            self.step()
        events = [x for x in profile.profiler.kineto_results.events() if x.name() == "[memory]"]
        sizes = torch.tensor([x.nbytes() for x in sorted(events, key=lambda x: x.start_ns())])
        return 3 * sum(p.nbytes for p in self.model.parameters()) + int(sizes.cumsum(0).max())


def once(call: Callable[[], object]) -> float:
    return interleave({"": call}, seconds=0, least_rounds=1)[""]


def row(run: Run, rounds: int) -> list[str]:
    steps = dict.fromkeys(["off", "on"], run.step)
    prepare = {"off": lambda: run.attach(False), "on": lambda: run.attach(True)}
    times = interleave(steps, prepare=prepare, seconds=0, least_rounds=rounds)
    memory = []
    for explain in (False, True):
        run.attach(explain)
        memory.append(run.peak_bytes())
    run.step()
    spike = once(lambda: run.step(100))
    assert run.clipper.report.explanation.cause == "none"
    run.model.transformer.h[0].mlp.act.register_forward_hook(lambda _, x, y: y * math.nan)
    nan = once(run.step)
    assert run.clipper.report.explanation.operation == "mul"
    costs = [f"{bad / times['off'] - 1:.1f} steps" for bad in (nan, spike)]
    more = [f"{times['on'] / times['off'] - 1:+.1%}", f"{memory[1] / memory[0] - 1:+.1%}"]
    return ["The loop's" if run.own_loss else "The model's", duration(times["off"]), *more, *costs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--examples", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=16, help="in each example")
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--loss", choices=["model", "loop"], nargs="+", default=["model", "loop"])
    args = parser.parse_args()
    warnings.simplefilter("ignore", RuntimeWarning)
    torch.manual_seed(0)
    rows = [row(Run(args.examples, args.tokens, x == "loop"), args.rounds) for x in args.loss]
    header = ["Loss", "Step", "Healthy: time", "Memory", "Explaining NaN", "A spike"]
    print_table(header, rows)


if __name__ == "__main__":
    main()
