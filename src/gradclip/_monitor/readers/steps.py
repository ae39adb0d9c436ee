"""The step of each line of another tool's log. A column is a pair: its lines and its numbers."""

from itertools import product

import numpy as np

from gradclip._monitor.readers.cells import Sheet
from gradclip._monitor.readers.columns import COUNTER, ROW, Columns, is_step, words
from gradclip._monitor.readers.source import Source
from gradclip._monitor.run import MAX_STEP, latest
from gradclip._monitor.wording import count, quoted

Pair = tuple[np.ndarray, np.ndarray]


def at(column: Pair, lines: np.ndarray, side: str = "on") -> np.ndarray:
    """Its number "on" each of these lines, or the nearest "before" or "after". NaN for none."""
    own, values = np.append(column[0], -1), np.append(column[1], np.nan)
    rows = np.searchsorted(column[0], lines + (side == "before")) - (side == "before")
    return np.where(own[rows] == lines, values[rows], np.nan) if side == "on" else values[rows]


def is_whole(values: np.ndarray) -> np.ndarray:
    return (values >= 0) & (values <= MAX_STEP) & (values == np.rint(values))


def find(
    source: Source, sheet: Sheet, chosen: Columns, found: dict[str, Pair], asked: str | None
) -> tuple[Pair, Pair]:
    """The steps, and the norms that have one. `asked` is `--step-column`."""
    norm, likely = found[chosen.norm], {name: found[name] for name in chosen.steps}
    for name in likely if chosen.epoch else ():
        total = sheet.totals.get(name, 0)
        likely[name] = _across_epochs(source, found[name], found[chosen.epoch], norm, total)
    step, norm = (_written if sheet.aside is None else _printed)(source, likely, norm)
    if step is None and asked != ROW:
        source.note("The rows were numbered from 0, for want of a step. See --step-column.")
    runs = any(words(x) in ("run", "run id", "run name") for x in sheet.names)
    if step and not asked and _hides(steps := at(step, norm[0]), norm[1], any_at_all=runs):
        raise source.error(
            f"the steps are ambiguous: {len(steps):,} rows share {count(len(set(steps)), 'step')}. "
            f"The file may hold several runs or tensors. Keep one, or pass --step-column {ROW} to "
            "number the rows, or --step-column NAME to let the last row of each step win."
        )
    return step or (norm[0], np.arange(len(norm[0]), dtype=float)), norm


def _across_epochs(source: Source, step: Pair, epoch: Pair, norm: Pair, total: int) -> Pair:
    """Counts on where the steps start again with each epoch, which has `total` of them if known."""
    epochs, steps = at(epoch, norm[0], "before"), at(step, norm[0], "before")
    turns = np.diff(steps)[np.diff(epochs) > 0]
    if not len(turns) or not (turns < 0).all() or not is_whole(epoch[1]).all():
        return step
    total = total or int(np.nanmax(steps) + (np.nanmin(steps) == 0))
    source.note(f"The steps start again in each epoch. They were counted on, {total:,} an epoch.")
    passed = np.nan_to_num(at(epoch, step[0], "before") - min(np.nanmin(epochs), 1))
    return step[0], step[1] + passed * total


def _written(source: Source, found: dict[str, Pair], norm: Pair) -> tuple[Pair | None, Pair]:
    """The best of a table's columns, which should have a step on every row with a norm."""
    gaps = {name: np.isnan(at(column, norm[0])) for name, column in found.items()}
    name = min((x for x in gaps if not gaps[x].all()), key=lambda x: gaps[x].any(), default="")
    if name and not (whole := is_whole(steps := at(found[name], norm[0]))).all():
        cell = f"{steps[whole.argmin()]:g}".replace("nan", "the empty cell")
        problem = f"{cell} in {quoted(name)} is not a step. Mend it, or pass --step-column {ROW}."
        raise source.error(problem, int(norm[0][whole.argmin()]))
    return found.get(name), norm


def _printed(source: Source, found: dict[str, Pair], norm: Pair) -> tuple[Pair | None, Pair]:
    """The step that is printed with the norms, or else the most even one on the lines around."""
    for name, column in found.items():
        steps = at(column, norm[0])
        if 2 * (rows := is_whole(steps)).sum() <= len(rows):
            continue
        if name == COUNTER and (np.diff(steps) == 0).any():  # a bar is drawn many times
            fresh = np.append(True, np.diff(norm[1]) != 0)
            rows &= fresh | ~np.isin(steps, np.append(steps[fresh], steps[-1]))
        elif not rows.all():
            source.note(f"Passed over {count((~rows).sum(), 'line')} with a norm and no step.")
        own = norm[0][rows], norm[1][rows]
        if is_step(name) or (np.diff(steps[rows]).all() and not _hides(steps[rows], own[1])):
            return column, own
        norm = own if name == COUNTER else norm
    near = []
    for name, side in product(found, ("before", "after")):  # a bar lags before a printed line
        steps = at(found[name], norm[0], side)
        if is_whole(steps).all() and np.diff(steps).all() and not _hides(steps, norm[1]):
            near.append((len(np.unique(np.diff([0] * (name == COUNTER) + [*steps]))), steps))
    return (norm[0], min(near, key=lambda x: x[0])[1]) if near else None, norm


def _hides(steps: np.ndarray, norms: np.ndarray, *, any_at_all: bool = False) -> bool:
    """Whether later rows of the same step hide more norms than a resume would."""
    kept = latest(steps)
    winners = norms[kept][np.searchsorted(steps[kept], steps)]
    hidden = ((winners != norms) & ~(np.isnan(winners) & np.isnan(norms))).sum()
    return bool(hidden >= (1 if any_at_all else max(3, 0.75 * len(kept))))
