"""The figures of a run, and its worst steps. The terminal and the page both show these."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gradclip._monitor.run import Detail, Run
from gradclip._monitor.wording import count, number, percent, shorten

_LARGEST, _BROKEN, _NAMES = 6, 3, 3


class Worst(NamedTuple):
    step: int
    norm: float
    after: float | None
    times_usual: float | None
    fate: str
    tensors: dict[str, float]
    """Worst first, each with its norm."""


class Culprit(NamedTuple):
    name: str
    steps: int
    spikes: int
    nonfinite: int


def percentiles(norms: np.ndarray, wanted: Sequence[float]) -> list[float]:
    return [float(x) for x in np.percentile(norms, wanted)]


def figures(
    steps: int, norms: np.ndarray, clipped: np.ndarray | None, skipped: np.ndarray | None
) -> dict[str, Any]:
    """The keys that the JSON of `summary` and of `replay` share."""
    finite = norms[np.isfinite(norms)]
    return {
        "steps": steps,
        "clipped": None if clipped is None else int(clipped.sum()),
        "skipped": None if skipped is None else int(skipped.sum()),
        "median_norm": _median(finite) if len(finite) else None,
        "max_norm": float(finite.max()) if len(finite) else None,
    }


def figures_of(run: Run) -> dict[str, Any]:
    found = figures(len(run.steps), run.norms, run.clipped, run.skipped)
    if run.totals:
        found |= {key: run.totals[f"{key} steps"] for key in ("clipped", "skipped")}
        found["max_norm"] = max(run.peak, found["max_norm"] or 0) or found["max_norm"]
    return found


def _median(norms: np.ndarray) -> float:
    middle = [(len(norms) - 1) // 2, len(norms) // 2]
    low, high = np.partition(norms, middle)[middle].tolist()
    return (low + high) / 2 if high < 1e307 else low / 2 + high / 2


def share(amount: int | None, steps: int) -> str:
    if amount is None:
        return "unknown"
    return f"{amount:,} ({percent(amount, steps)})" if amount else "0"


def span(run: Run) -> str:
    text = f"{run.steps[0]:,} to {run.steps[-1]:,}"
    return text if run.interval == 1 else f"{text}, one in {run.interval:,}"


def origin(run: Run) -> str:
    return run.source if run.column is None else f"{run.source}, column {run.column!r}"


def rules_text(run: Run) -> str:
    texts = [
        ("none (measured only)" if text == "[]" else shorten(text, 300))
        + (f" from step {step:,}" if index else "")
        for index, (step, text) in enumerate(run.rules[:4])
    ]
    more = [count(len(run.rules) - 4, "more change")] if len(run.rules) > 4 else []
    return "; ".join(texts + more)


def fate(run: Run, row: int) -> str:
    if run.skipped is not None and run.skipped[row]:
        return "skipped"
    if run.nonfinite[row]:
        return "zeroed" if run.finite[row] else "not finite"
    if run.clipped is None:
        return ""
    return "clipped" if run.clipped[row] else "passed"


def worst_steps(run: Run) -> list[Worst]:
    """The first steps with NaN or inf, and then the largest norms."""
    sound = np.flatnonzero(~run.nonfinite)
    if len(sound) > _LARGEST:  # so that a long run is not sorted
        sound = sound[run.norms[sound] >= np.partition(run.norms[sound], -_LARGEST)[-_LARGEST]]
    largest = sound[np.argsort(-run.norms[sound], kind="stable")[:_LARGEST]]
    rows = np.concatenate([np.flatnonzero(run.nonfinite)[:_BROKEN], largest])
    details = {} if run.tensors is None else {x.row: x for x in run.tensors.details(rows)}
    found = []
    for row in rows.tolist():
        norm = float(run.norms[row])
        times = norm / float(run.usual[row])
        found.append(
            Worst(
                int(run.steps[row]),
                norm,
                None if run.after is None else float(run.after[row]),
                times if math.isfinite(times) else None,
                fate(run, row),
                _suspects(details[row]) if row in details else {},
            )
        )
    return found


def _suspects(detail: Detail) -> dict[str, float]:
    norms = detail.norms
    names = detail.nonfinite[::-1] or detail.culprits or sorted(norms, key=lambda x: -norms[x])
    # A tensor whose NaN was zeroed has a finite norm, which would hide why it is named.
    return {
        name: math.nan if detail.nonfinite and norms.get(name, 0) < math.inf else norms[name]
        for name in names[:_NAMES]
    }


def suspects_text(worst: Worst) -> list[tuple[str, str]]:
    return [(shorten(name), number(norm)) for name, norm in worst.tensors.items()]


def culprits(run: Run) -> list[Culprit]:
    """The worst tensors of the steps that were clipped, skipped, spikes or not finite."""
    if run.tensors is None:
        return []
    blamed, names = run.tensors.blamed, run.tensors.names
    trouble = run.spikes | run.nonfinite
    for flags in (run.clipped, run.skipped):
        trouble = trouble if flags is None else trouble | flags
    steps, spikes, broken = (
        np.bincount(blamed[rows & (blamed >= 0)], minlength=len(names))
        for rows in (trouble, run.spikes, run.nonfinite)
    )
    order = np.lexsort((-steps, -(spikes + broken)))
    return [
        Culprit(names[i], int(steps[i]), int(spikes[i]), int(broken[i])) for i in order if steps[i]
    ]
