"""A run as every reader returns it: one entry for each step, in the order of the steps."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gradclip._core.depth import deepest
from gradclip._core.spikes import SPIKE, WINDOW
from gradclip._monitor.wording import count

MAX_STEP = 2**53
"""The last whole number that a float, and so the page, holds exactly."""

_STRIDE = 10


class InputError(Exception):
    """A fault in a file or an argument. The command line prints it as it is."""


class Detail(NamedTuple):
    """What a log knows of the tensors of one step."""

    row: int
    norms: dict[str, float]
    """Of every tensor, or only of the culprits."""
    culprits: list[str]
    """Worst first. Empty where the log names none."""
    nonfinite: list[str]

    def ranked(self) -> list[str]:
        norms = self.norms
        return self.nonfinite[::-1] or self.culprits or sorted(norms, key=lambda x: -norms[x])


class Series(NamedTuple):
    """A number beside the norm, on steps of its own, in order. A NaN is one that was logged."""

    steps: np.ndarray
    values: np.ndarray


class Tensors(NamedTuple):
    names: tuple[str, ...]
    named: np.ndarray
    """For each finite row, the index in `names` of the worst tensor that the log names, or -1."""
    complete: np.ndarray
    """For each row, whether the norm of every tensor is known."""
    details: Callable[[np.ndarray], Iterator[Detail]]
    """Reads these rows, in any order. They are not kept: a long log has too many."""

    def worst(self, detail: Detail) -> str | None:
        if detail.nonfinite:
            return deepest(tuple(detail.nonfinite), self.names)
        return next(iter(detail.ranked()), None)


@dataclass
class Run:
    """An array is `None` where the source cannot tell."""

    path: str
    source: str
    steps: np.ndarray
    norms: np.ndarray
    nonfinite: np.ndarray
    after: np.ndarray | None = None
    clipped: np.ndarray | None = None
    skipped: np.ndarray | None = None
    tensors: Tensors | None = None
    loss: Series | None = None
    lr: Series | None = None
    update_ratio: Series | None = None
    update_clipped: Series | None = None
    """1 where the limit on the update acted, else 0."""
    explanations: dict[int, dict[str, Any]] = field(default_factory=dict)
    """By step, each as the log holds it. Its "text" is a string."""
    limit: float | None = None
    """The limit that another tool trained with: `--limit`, or what its log states."""
    totals: dict[str, int] = field(default_factory=dict)
    """The "steps", "clipped steps" and "skipped steps", where a log counts between its rows."""
    peak: float = 0.0
    """The largest finite norm between the rows."""
    rules: list[tuple[int, str]] = field(default_factory=list)
    """Each text of the rules, with the step from which it held."""
    reached: int = MAX_STEP
    """The step written last. Any after it are left from before a resume."""
    column: str | None = None
    numbered: bool = False
    """Whether the steps are only the numbers of the rows."""
    order: float = 2.0
    notes: list[str] = field(default_factory=list)
    """Whatever the reader assumed or passed over."""

    @cached_property
    def finite(self) -> np.ndarray:
        return np.isfinite(self.norms)

    @property
    def covered(self) -> int:
        """The number of steps among which clips and skips were counted."""
        return self.totals.get("steps") or len(self.steps)

    @cached_property
    def interval(self) -> int:
        """The usual distance between two logged steps."""
        gaps = np.sort(np.diff(self.steps))
        return max(int(gaps[(len(gaps) - 1) // 2]), 1) if len(gaps) else 1

    @cached_property
    def usual(self) -> np.ndarray:
        """For each row, the median of the positive, finite norms around it, or NaN if none is."""
        rows = np.flatnonzero(self.finite & (self.norms > 0))
        if not len(rows):
            return np.full(len(self.norms), np.nan)
        width = min(WINDOW, len(rows))
        stride = 1 if len(rows) <= 20_000 else _STRIDE
        windows = np.lib.stride_tricks.sliding_window_view(self.norms[rows], width)[::stride]
        medians = np.partition(windows, (width - 1) // 2, axis=1)[:, (width - 1) // 2]
        centres = rows[width // 2 :: stride][: len(medians)]
        return np.interp(np.arange(len(self.norms)), centres, medians)

    @cached_property
    def spikes(self) -> np.ndarray:
        return self.finite & (self.norms / SPIKE > self.usual)

    @cached_property
    def blamed(self) -> np.ndarray:
        """For each row, the index of its worst tensor, or -1."""
        if self.tensors is None:
            return np.full(len(self.steps), -1)
        blamed, places = self.tensors.named, {x: i for i, x in enumerate(self.tensors.names)}
        # A new writer has no usual norm yet, so it names no culprits on its first step.
        unnamed = np.flatnonzero(self.nonfinite | (self.spikes & (blamed < 0)))
        for detail in self.tensors.details(unnamed):
            blamed[detail.row] = places.get(self.tensors.worst(detail) or "", -1)
        return blamed


def latest(steps: np.ndarray) -> np.ndarray:
    """The rows that count, in the order of their steps: of a repeated step, the last."""
    order = np.argsort(steps, kind="stable")
    return order[np.diff(steps[order], append=-1) != 0]


def repeats_note(steps: np.ndarray, kept: np.ndarray) -> list[str]:
    if len(kept) == len(steps):
        return []
    note = (
        f"Steps repeat, as after a resume. The later record wins, which leaves out "
        f"{count(len(steps) - len(kept), 'record')}."
    )
    if steps[-1] < steps[kept[-1]] and (np.diff(steps) > 0).any():
        note += f" The steps after {steps[-1]:,} are left from an earlier attempt."
    return [note]
