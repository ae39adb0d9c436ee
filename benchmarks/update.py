"""What `UpdateNorm` adds to an optimizer's step, in reads of the weights."""

import argparse
import math

import torch
from common import WORKLOADS, duration, interleave, print_table

from gradclip import UpdateNorm
from gradclip.torch import attach, get_total_norm


class Nudge(torch.optim.Optimizer):
    """Moves one tensor, which costs the rule as much as moving all, and hides none of its time."""

    @torch.no_grad()
    def step(self) -> None:
        self.param_groups[0]["params"][-1].neg_()


def row(workload: str, seconds: float) -> list[str]:
    params = [torch.nn.Parameter(torch.ones(shape)) for shape in WORKLOADS[workload]]
    params[-1].grad = torch.ones_like(params[-1])
    weights = [param.detach() for param in params]
    rules = {"without": [], "within": UpdateNorm(math.inf), "over": UpdateNorm(1e-6)}
    optimizers = {name: Nudge(params, {}) for name in rules}
    clippers = {name: attach(optimizers[name], rule) for name, rule in rules.items()}
    steps = {name: optimizer.step for name, optimizer in optimizers.items()}
    times = interleave({"read": lambda: get_total_norm(weights), **steps}, seconds=seconds)
    assert clippers["over"].report.update_clipped and not clippers["within"].report.update_clipped
    added = [times[name] - times["without"] for name in ("within", "over")]
    cells = [f"{duration(x)} ({x / times['read']:.1f})" for x in added]
    return [workload, duration(times["read"]), *cells]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["gpt2", "resnet50", "lora", "ppo"])
    parser.add_argument("--seconds", type=float, default=4.0, help="for each row")
    args = parser.parse_args()
    rows = [row(name, args.seconds) for name in args.workloads]
    print_table(["Workload", "One read", "Adds within the limit (reads)", "Over it"], rows)


if __name__ == "__main__":
    main()
