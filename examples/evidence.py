"""Reruns the experiments behind docs/which-rule.md, prints their tables and plots them."""

import argparse
import json
import math
import multiprocessing.pool
import os
import statistics
import sys
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from tasks import TASKS, guessing_loss, loss_of

from gradclip.torch import attach

UNCLIPPED = "No clipping"
BEST_FIXED = "Best fixed limit"
FIXED = [f"GlobalNorm({limit})" for limit in (0.01, 0.1, 1, 10)]
UNTUNED = "[AutoClip(), UpdateNorm()]"
OTHER_RATIOS = [f"[AutoClip(), UpdateNorm({ratio})]" for ratio in (0.003, 0.03)]
CHOICES = {  # what a sweep shows, with the colour and style of each line
    UNCLIPPED: ("0.3", ":"),
    "GlobalNorm(1)": ("C1", "-"),
    BEST_FIXED: ("k", "-"),
    "AutoClip()": ("C2", "-"),
    UNTUNED: ("C0", "-"),
    OTHER_RATIOS[0]: ("C9", "-."),
    OTHER_RATIOS[1]: ("C4", "--"),
}


class Setting(NamedTuple):
    task: str
    optimizer: str
    rate: float
    decays: bool = False
    """Raise the rate from 0 over a tenth of the steps, and then lower it to 0."""
    faults: bool = False
    """From a third of the way on, spoil 3% of the batches."""
    loss_scale: float = 1.0


class Experiment(NamedTuple):
    title: str
    rules: list[str]
    settings: dict[str, Setting]


def sweep(title: str, task: str, optimizer: str, lowest: float) -> Experiment:
    rates = [float(f"{lowest * x:g}") for x in (1, 3, 10, 30, 100, 300, 1000)]
    settings = {f"{x:g}": Setting(task, optimizer, x, decays=True) for x in rates}
    return Experiment(title, [UNCLIPPED, *FIXED, "AutoClip()", UNTUNED, *OTHER_RATIOS], settings)


SWEEPS = [
    sweep("Transformer, AdamW", "transformer", "AdamW", 0.001),
    sweep("CNN, SGD", "convolutional", "SGD", 0.01),
    sweep("LoRA, AdamW", "lora", "AdamW", 0.001),
]
FAULTS = Setting("recurrent", "Adam", 0.005, faults=True)
OTHERS = [
    Experiment(
        "Recurrent model",
        [
            *(UNCLIPPED, "GlobalNorm(1)", "GlobalNorm(0.25)", "AutoClip()", "ZClip()", "AdaGC()"),
            *("SkipSpikes()", "UpdateNorm()", UNTUNED),
        ],
        {
            "Unstable": Setting("recurrent", "SGD", 2.0),
            "Faults": FAULTS,
            "Faults, loss × 0.001": FAULTS._replace(loss_scale=1e-3),
        },
    ),
    Experiment(
        "Residual model without normalisation",
        [UNCLIPPED, "GlobalNorm(1)", "AGC()", UNTUNED],
        {f"Rate {x:g}": Setting("residual", "SGD", x) for x in (0.01, 0.1, 1)},
    ),
]


class Run(NamedTuple):
    rule: str
    setting: Setting
    seed: int
    steps: int


Losses = dict[tuple[str, Setting], list[float]]


def train(run: Run) -> float:
    """The held-out loss after one run: inf if the model ended as NaN."""
    setting, task = run.setting, TASKS[run.setting.task]
    (inputs, targets), held_out = task.data()
    torch.manual_seed(run.seed)
    model, generator = task.model(), torch.Generator().manual_seed(run.seed)
    trained = [p for p in model.parameters() if p.requires_grad]
    options = {"momentum": 0.9} if setting.optimizer == "SGD" else {}
    optimizer = getattr(torch.optim, setting.optimizer)(trained, fused=True, **options)
    if run.rule != UNCLIPPED:
        attach(optimizer, run.rule, model=model, max_skips=None)

    for step in range(run.steps):
        done = (step + 0.5) / run.steps
        share = min(done / 0.1, (1 - done) / 0.9) if setting.decays else 1
        optimizer.param_groups[0]["lr"] = setting.rate * share
        chosen = torch.randint(len(inputs), (task.batch,), generator=generator)
        labels, scale = targets[chosen], setting.loss_scale
        if setting.faults and done > 1 / 3 and torch.rand((), generator=generator) < 0.03:
            labels = torch.randint(int(labels.max()) + 1, labels.shape, generator=generator)
            scale *= 100
        optimizer.zero_grad()
        loss = loss_of(model, inputs[chosen], labels)
        if not loss.isfinite():
            return math.inf
        (loss * scale).backward()
        optimizer.step()
    with torch.no_grad():
        return loss_of(model, *held_out).nan_to_num(math.inf, math.inf).item()


def timed(run: Run) -> tuple[Run, float, float]:
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", ".*gradclip (skipped|undid)")
    start = time.process_time()
    return run, train(run), time.process_time() - start


def finished(runs: list[Run], path: Path, workers: int) -> dict[Run, tuple[float, float]]:
    """Each run's loss and seconds. Runs that `path` lacks are made, and added to it one by one."""
    saved = map(json.loads, path.read_text().splitlines())
    found = {Run(rule, Setting(*x), *more): (loss, t) for (rule, x, *more), loss, t in saved}
    missing = [run for run in runs if run not in found]
    processes = multiprocessing.get_context("spawn").Pool  # each must import the libraries anew
    start = processes if workers > 1 else multiprocessing.pool.ThreadPool
    with start(workers) as pool, path.open("a") as file:
        for done, (run, loss, seconds) in enumerate(pool.imap_unordered(timed, missing), 1):
            found[run] = loss, seconds
            print(json.dumps([run, loss, seconds]), file=file, flush=True)
            print(f"\rRun {done} of {len(missing)}", end="", file=sys.stderr, flush=True)
    return {run: found[run] for run in runs}


def shown(loss: float) -> str:
    return "fails" if loss > 1000 else f"{loss:.{2 if loss < 10 else 0}f}"


def spread(losses: list[float]) -> str:
    return " to ".join(dict.fromkeys(map(shown, (min(losses), max(losses)))))


def guess_in(experiment: Experiment) -> float:
    return guessing_loss(TASKS[next(iter(experiment.settings.values())).task])


def curves(experiment: Experiment, losses: Losses) -> dict[str, list[list[float]]]:
    """For each choice, the seeds' losses at each rate. The best fixed limit is picked by rate."""
    found = {
        rule: [losses[rule, setting] for setting in experiment.settings.values()]
        for rule in experiment.rules
    }
    at_each_rate = zip(*(found[rule] for rule in FIXED), strict=True)
    found[BEST_FIXED] = [min(limits, key=statistics.fmean) for limits in at_each_rate]
    return {choice: found[choice] for choice in CHOICES}


def best_and_range(experiment: Experiment, losses: Losses) -> list[str]:
    """For each choice, its best mean loss, and the rates at which it is near the best of all."""
    means = [list(map(statistics.fmean, curve)) for curve in curves(experiment, losses).values()]
    best = min(map(min, means))
    enough = best + (guess_in(experiment) - best) / 4
    cells = []
    for curve in means:
        rates = [rate for rate, x in zip(experiment.settings, curve, strict=True) if x <= enough]
        span = " to ".join(dict.fromkeys(rates[:1] + rates[-1:])) or "none"
        cells.append(f"{shown(min(curve))} ({span})")
    return cells


def print_table(title: str, rules: list[str], columns: dict[str, list[str]]) -> None:
    print(f"\n{title}\n\n| Rule | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for rule, *cells in zip(rules, *columns.values(), strict=True):
        print(f"| {f'`{rule}`' if '(' in rule else rule} | {' | '.join(cells)} |")


def plot(losses: Losses, path: Path) -> None:
    figure = Figure((11, 4.8), layout="constrained")
    for panel, experiment in zip(figure.subplots(1, len(SWEEPS)), SWEEPS, strict=True):
        rates, found = [x.rate for x in experiment.settings.values()], curves(experiment, losses)
        guess = guess_in(experiment)
        best = min(min(seeds) for curve in found.values() for seeds in curve)
        bottom, top = best - 0.05 * (guess - best), guess + 0.3 * (guess - best)
        for choice, (color, line) in CHOICES.items():
            low, mean, high = (
                [min(pick(seeds), 2 * top) for seeds in found[choice]]
                for pick in (min, statistics.fmean, max)
            )
            width = 2.5 if choice == UNTUNED else 1.3
            panel.plot(rates, mean, line, color=color, linewidth=width, label=choice)
            panel.fill_between(rates, low, high, color=color, alpha=0.12, linewidth=0)
        panel.axhline(guess, color="0.7", linewidth=0.8)
        panel.annotate("guessing", (rates[0], guess), (0, 3), textcoords="offset points", c="0.4")
        panel.set(title=experiment.title, xscale="log", xlabel="Peak learning rate")
        panel.set(xlim=(rates[0], rates[-1]), ylim=(bottom, top))
        panel.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("Held-out loss: mean and range over seeds")
    figure.legend(*panel.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, help="for every run, in place of its task's own")
    parser.add_argument("--workers", type=int, default=min(os.cpu_count() or 1, 8))
    parser.add_argument("--plot", type=Path, default=Path("out/evidence.png"))
    parser.add_argument("--resume", action="store_true", help="keep the runs saved beside the plot")
    args = parser.parse_args()

    saved = args.plot.with_suffix(".jsonl")
    saved.parent.mkdir(parents=True, exist_ok=True)
    saved.open("a" if args.resume else "w").close()
    runs = [
        Run(rule, setting, seed, args.steps or TASKS[setting.task].steps)
        for experiment in SWEEPS + OTHERS
        for rule in experiment.rules
        for setting in experiment.settings.values()
        for seed in range(args.seeds)
    ]
    losses: Losses = {}
    for run, (loss, _) in (found := finished(runs, saved, args.workers)).items():
        losses.setdefault(run[:2], []).append(loss)

    title = "The best held-out loss, and the learning rates that work"
    print_table(title, list(CHOICES), {x.title: best_and_range(x, losses) for x in SWEEPS})
    for title, rules, settings in OTHERS:
        columns = {key: [spread(losses[rule, x]) for rule in rules] for key, x in settings.items()}
        print_table(title, rules, columns)
    plot(losses, args.plot)
    minutes = sum(seconds for _, seconds in found.values()) / 60
    print(f"\nProcessor time: {minutes:.1f} minutes\nRuns: {saved}\nPlot: {args.plot}")


if __name__ == "__main__":
    main()
