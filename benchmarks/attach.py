"""What `attach` adds to a fused AdamW step, beside what torch's clip adds."""

import argparse
import math

import torch
from common import WORKLOADS, duration, interleave, print_table

from gradclip import GlobalNorm, piecewise
from gradclip.torch import attach


def row(workload: str, over: bool, scheduled: bool, seconds: float) -> list[str]:
    torch.manual_seed(0)
    params = [torch.nn.Parameter(torch.zeros(shape)) for shape in WORKLOADS[workload]]
    fresh = [torch.randn_like(p) for p in params]
    for param in params:
        param.grad = torch.empty_like(param)
    limit = math.sqrt(sum(p.numel() for p in params)) * (0.5 if over else 2)
    plain, attached = (torch.optim.AdamW(params, fused=True) for _ in range(2))
    attached.state = plain.state
    clipper = attach(
        attached, GlobalNorm(piecewise({0: limit, 10**9: 1.0}) if scheduled else limit)
    )

    def with_torch() -> None:
        torch.nn.utils.clip_grad_norm_(params, limit)
        plain.step()

    grads = [p.grad for p in params]
    times = interleave(
        {"step": plain.step, "torch": with_torch, "attach": attached.step},
        before=lambda: torch._foreach_copy_(grads, fresh),
        seconds=seconds,
    )
    assert clipper.report.clipped == over
    theirs, ours = times["torch"] - times["step"], times["attach"] - times["step"]
    figures = [duration(x) for x in (times["step"], theirs, ours)]
    return [
        workload,
        ("over" if over else "within") + ", scheduled" * scheduled,
        *figures,
        f"{theirs / ours:.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--seconds", type=float, default=3.0, help="for each row")
    args = parser.parse_args()
    rows = [
        row(name, over, scheduled, args.seconds)
        for name in args.workloads
        for scheduled in ([False, True] if name == "ppo" else [False])
        for over in (False, True)
    ]
    print_table(["Workload", "Limit", "Step", "torch adds", "attach adds", "Ratio"], rows, text=2)


if __name__ == "__main__":
    main()
