"""Forward and backward with per-example clipping, beside a plain pass and both of Opacus' modes."""

import argparse
import copy
import functools
import itertools
import warnings
from collections.abc import Callable
from typing import Any

import opacus
import torch
import transformers
from common import duration, interleave, print_table
from opacus.grad_sample import GradSampleModuleFastGradientClipping
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPTensorFastGradientClipping
from torch import nn
from torch.nn.functional import cross_entropy

from gradclip.torch import PerExample

Losses = Callable[[nn.Module], torch.Tensor]
Task = tuple[nn.Module, Losses]
WORDS = 8192
SIZES = {"vocab_size": WORDS, "hidden_size": 512, "num_hidden_layers": 4, "num_attention_heads": 8}


def classify(model: nn.Module, *shape: int) -> Task:
    inputs, labels = torch.randn(shape), torch.randint(10, shape[:1])
    return model, lambda model: cross_entropy(model(inputs), labels, reduction="none")


def predict(model: nn.Module, *shape: int) -> Task:
    tokens, labels = torch.randint(WORDS, (2, *shape))

    def losses(model: nn.Module) -> torch.Tensor:
        logits = model(tokens).logits.flatten(0, 1)
        return cross_entropy(logits, labels.flatten(), reduction="none").view(shape).mean(1)

    return model, losses


def mlp() -> Task:
    hidden = [nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU()]
    return classify(nn.Sequential(*hidden, nn.Linear(1024, 10)), 256, 784)


def cnn() -> Task:
    layers = []
    for inputs, outputs in itertools.pairwise([3, 32, 64, 128]):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(), nn.AvgPool2d(2)]
    return classify(nn.Sequential(*layers, nn.Flatten(), nn.Linear(2048, 10)), 64, 3, 32, 32)


def llama(batch: int = 16, length: int = 64) -> Task:
    config = transformers.LlamaConfig(intermediate_size=1376, use_cache=False, **SIZES)
    return predict(transformers.LlamaForCausalLM(config), batch, length)


def gpt2(batch: int = 16, length: int = 64) -> Task:
    config = transformers.GPT2Config(bos_token_id=0, eos_token_id=0, use_cache=False, **SIZES)
    return predict(transformers.GPT2LMHeadModel(config), batch, length)


def bert() -> Task:
    config = transformers.BertConfig(intermediate_size=2048, **SIZES)
    return predict(transformers.BertForMaskedLM(config), 16, 64)


TASKS = {
    "mlp": mlp,
    "cnn": cnn,
    "llama": llama,
    "gpt2": gpt2,
    "bert": bert,
    "llama-1024": lambda: llama(2, 1024),
}


def plain(model: nn.Module, losses: Losses) -> Callable[[], object]:
    return lambda: (losses(model).mean().backward(), model.zero_grad())


def ours(model: nn.Module, losses: Losses) -> Callable[[], object]:
    per_example = PerExample(model, 1.0)
    return lambda: (per_example.backward(losses(model)), model.zero_grad())


def private(kind: type, model: nn.Module) -> DPOptimizer:
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    return kind(optimizer, noise_multiplier=0.0, max_grad_norm=1.0, expected_batch_size=1)


def hooks(model: nn.Module, losses: Losses) -> Callable[[], object]:
    model = opacus.GradSampleModule(copy.deepcopy(model))
    optimizer = private(DPOptimizer, model)

    def step() -> None:
        losses(model).mean().backward()
        optimizer.clip_and_accumulate()
        optimizer.zero_grad(set_to_none=True)

    return step


def ghost(model: nn.Module, losses: Losses) -> Callable[[], object]:
    model = GradSampleModuleFastGradientClipping(copy.deepcopy(model), max_grad_norm=1.0)
    optimizer = private(DPOptimizerFastGradientClipping, model)

    def step() -> None:
        DPTensorFastGradientClipping(model, optimizer, losses(model)).backward()
        optimizer.zero_grad(set_to_none=True)

    return step


def peak_bytes(step: Callable[[], object], model: nn.Module) -> int:
    """The weights, and the most that torch's allocator holds on top of them during `step`."""
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return max(itertools.accumulate(changes)) + sum(p.nbytes for p in model.parameters())


def attempt(make: Callable, task: Task, failed: set[Callable]) -> Callable[[], object]:
    """A peer's step, which gives up at its first error."""

    def guarded(function: Callable, *arguments: object) -> Any:
        try:
            return None if make in failed else function(*arguments)
        except (RuntimeError, NotImplementedError, ValueError):
            failed.add(make)

    return functools.partial(guarded, guarded(make, *task))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=["cnn", "llama"], help=", ".join(TASKS))
    parser.add_argument("--rounds", type=int, default=2, help="the least timed calls of each")
    parser.add_argument("--memory", action="store_true", help="the first call's peak, not time")
    parser.add_argument("--no-opacus", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    peers = {} if options.no_opacus else {"Opacus, hooks": hooks, "Opacus, ghost": ghost}
    own, rows = {"Plain": plain, "gradclip": ours}, []
    for name in options.tasks:
        torch.manual_seed(0)
        task = TASKS[name]()
        failed: set[Callable] = set()
        steps = {who: make(*task) for who, make in own.items()}
        steps |= {who: attempt(make, task, failed) for who, make in peers.items()}
        if options.memory:
            found = {who: peak_bytes(step, task[0]) for who, step in steps.items()}
        else:
            found = interleave(steps, seconds=4, least_rounds=options.rounds)
        base = found["Plain"]
        ratios = ["raises" if peers.get(x) in failed else f"{found[x] / base:.2f}" for x in steps]
        rows.append(
            [name, f"{base / 1e6:.0f} MB" if options.memory else duration(base), *ratios[1:]]
        )
    print_table(["Peak memory" if options.memory else "Time", *own, *peers], rows)


if __name__ == "__main__":
    main()
