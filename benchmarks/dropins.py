"""The PyTorch drop-ins, beside torch's own functions and the floor that memory sets."""

import argparse
import math
import pydoc_data.topics
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from common import WORKLOADS, duration, interleave, print_table
from floor import Floor
from torch.nn import Parameter, utils

import gradclip
from gradclip._kernels import kernel_sets, use_kernel_set
from gradclip.torch import clip_grad_norm_, clip_grad_value_

NAMES = ["gpt2", "gpt2-bfloat16", "gpt2-float16", *list(WORKLOADS)[1:], "distilgpt2"]
AFTER_BACKWARD = ["gpt2", "resnet50", "distilgpt2"]
BY_KERNEL_SET = ["gpt2", "gpt2-bfloat16", "gpt2-float16", "lora", "ppo"]
COMPILED = kernel_sets()[:-1]
TABLES = {
    "norm": ["Workload", "Limit", "torch", "gradclip", "Floor", "Speed-up", "× floor"],
    "backward": ["Workload", "Limit", "torch", "gradclip", "Floor", "Speed-up", "× floor"],
    "value": ["Workload", "Limit", "torch", "gradclip", "Speed-up"],
    "kernels": ["Workload", "Limit", *COMPILED],
    "error": ["Workload", "torch", "gradclip"],
}
TITLES = {
    "norm": "clip_grad_norm_, on gradients that have just been written",
    "backward": "clip_grad_norm_, straight after a backward pass",
    "value": "clip_grad_value_",
    "kernels": "clip_grad_norm_, on each set of compiled kernels",
    "error": "Relative error of the norm",
}


class Case(NamedTuple):
    params: list[Parameter]
    restore: Callable[[], object]
    """Copies the unclipped gradients back in."""
    backward: Callable[[], object]
    """Makes them anew, as a training step does."""


def shaped(name: str) -> Case:
    workload, _, dtype = name.partition("-")
    kind = getattr(torch, dtype or "float32")
    fresh = [torch.randn(shape).to(kind) for shape in WORKLOADS[workload]]
    params = [Parameter(torch.empty_like(grad)) for grad in fresh]

    def backward() -> None:
        for param in params:
            param.grad = None
        torch.autograd.backward([param * 0.5 for param in params], fresh)

    return with_copies(params, backward)


def distilgpt2() -> Case:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    text = pydoc_data.topics.topics["assert"][:500]
    tokens = tokenizer(text, return_tensors="pt").input_ids[:, :16]

    def backward() -> None:
        model.zero_grad()
        model(tokens, labels=tokens).loss.backward()

    return with_copies(list(model.parameters()), backward)


def with_copies(params: list[Parameter], backward: Callable[[], object]) -> Case:
    backward()
    saved = [p.grad.clone() for p in params]
    return Case(params, lambda: torch._foreach_copy_([p.grad for p in params], saved), backward)


def exact_norm(params: list[Parameter]) -> float:
    pieces = (piece for p in params for piece in p.grad.reshape(-1).split(1 << 16))
    return math.sqrt(math.fsum(piece.double().square().sum().item() for piece in pieces))


def time_norm(case: Case, limit: float, over: bool, backward: bool, seconds: float) -> list[str]:
    floor = Floor(case.params)
    times = interleave(
        {
            "torch": lambda: utils.clip_grad_norm_(case.params, limit),
            "gradclip": lambda: clip_grad_norm_(case.params, limit),
            "floor": floor.read_and_scale if over else floor.read,
        },
        before=case.backward if backward else case.restore,
        prepare={"floor": floor.aim} if backward else None,
        seconds=seconds,
        least_rounds=11,
    )
    ratios = times["torch"] / times["gradclip"], times["gradclip"] / times["floor"]
    return [*map(duration, times.values()), *(f"{ratio:.2f}" for ratio in ratios)]


def time_value(case: Case, limit: float, seconds: float) -> list[str]:
    times = interleave(
        {
            "torch": lambda: utils.clip_grad_value_(case.params, limit),
            "gradclip": lambda: clip_grad_value_(case.params, limit),
        },
        before=case.restore,
        seconds=seconds,
    )
    return [*map(duration, times.values()), f"{times['torch'] / times['gradclip']:.2f}"]


def time_kernel_sets(case: Case, limit: float, seconds: float) -> list[str]:
    times = interleave(
        dict.fromkeys(COMPILED, lambda: clip_grad_norm_(case.params, limit)),
        before=case.restore,
        prepare={name: partial(use_kernel_set, name) for name in COMPILED},
        seconds=seconds,
        least_rounds=11,
    )
    use_kernel_set(COMPILED[0])
    return [*map(duration, times.values())]


def measure(name: str, rows: dict[str, list[list[str]]], seconds: float) -> None:
    torch.manual_seed(0)
    case = distilgpt2() if name == "distilgpt2" else shaped(name)
    norm = exact_norm(case.params)
    if "error" in rows:
        norms = [f(case.params, math.inf).item() for f in (utils.clip_grad_norm_, clip_grad_norm_)]
        rows["error"].append([name, *(f"{abs(x / norm - 1):.0e}" for x in norms)])
    typical = norm / math.sqrt(sum(p.numel() for p in case.params))
    for over, label in [(False, "within"), (True, "over")]:
        limit = norm * (0.4 if over else 2)
        if "norm" in rows:
            rows["norm"].append([name, label, *time_norm(case, limit, over, False, seconds)])
        if "backward" in rows and name in AFTER_BACKWARD:
            rows["backward"].append([name, label, *time_norm(case, limit, over, True, seconds)])
        if "kernels" in rows and name in BY_KERNEL_SET and COMPILED:
            rows["kernels"].append([name, label, *time_kernel_sets(case, limit, seconds)])
        if "value" in rows:
            rows["value"].append(
                [name, label, *time_value(case, typical if over else norm, seconds)]
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=NAMES, help=", ".join(NAMES))
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--seconds", type=float, default=1.5, help="for each row")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(NAMES):
        parser.error(f"unknown workloads {sorted(unknown)}: choose from {NAMES}")
    rows: dict[str, list[list[str]]] = {table: [] for table in args.tables}
    kernels, threads = gradclip.info()["cpu"], torch.get_num_threads()
    print(f"torch {torch.__version__}, {threads} threads, {kernels} kernels", flush=True)
    for name in args.workloads:
        measure(name, rows, args.seconds)
    for table, found in rows.items():
        print(f"\n{TITLES[table]}\n")
        print_table(TABLES[table], found, text=1 if table == "error" else 2)


if __name__ == "__main__":
    main()
