"""Makes a run of the log of another tool."""

import os
import re
from array import array
from collections.abc import Iterator
from itertools import product

import numpy as np

from gradclip._core.spikes import SPIKE
from gradclip._monitor.readers import columns
from gradclip._monitor.readers.cells import Pair, Sheet, at, is_whole, numbers
from gradclip._monitor.readers.columns import COUNTER, ROW, Columns, is_step, words
from gradclip._monitor.readers.events import Events
from gradclip._monitor.readers.source import Source
from gradclip._monitor.run import Detail, InputError, Run, Series, Tensors, latest, repeats_note
from gradclip._monitor.wording import count, number, quoted

Found = dict[str, Pair]
Placed = tuple[Pair | None, Pair]  # the steps if there are any, and the norms that have one

_OTHER_SCALAR = re.compile(r"\b(loss|accuracy|acc|learning rate|lr|(weight|param)\w* norm)\b")


def read(source: Source, sheet: Sheet, column: str, asked: str, mark: str) -> Run:
    """`column`, `asked` and `mark` are the options --column, --step-column and --decimal."""
    chosen = _choose(source, sheet, column, asked)
    found = _numbers(source, sheet, chosen, sheet.settle_mark(chosen.norm, mark))
    written, (lines, norms) = _steps(source, sheet, chosen, found, asked)
    step = written or (lines, np.arange(len(lines), dtype=float))
    kept = latest(every := at(step, lines).astype(np.int64))
    lines, norms = lines[kept], norms[kept]
    run = Run(source.path, sheet.kind, every[kept], norms, nonfinite=~np.isfinite(norms))
    run.column, run.order, run.numbered = chosen.norm, chosen.order, not written
    run.loss, run.lr, run.update_ratio, run.update_clipped = (
        _series(found[name], step, lines, sheet.aside is not None) if name else None
        for name in chosen.series
    )
    run.tensors = _tensors({x: found[name] for name, x in chosen.tensors.items()}, lines)
    beside = {key: x for key, x in chosen.beside.items() if np.isin(lines, found[x][0]).all()}
    _add_clipping(run, {key: at(found[name], lines) for key, name in beside.items()})
    if run.after is None:  # gradclip's rules take the place of the trainer's limit
        run.limit = _stated_limit(source, [found[name] for name in chosen.limits], lines.min())
    if skips := sum(found[name][1].sum() for name in chosen.skips):
        source.note(f"By its own count, the trainer skipped {skips:,.0f} of its steps.")
    run.notes += [*source.notes, *repeats_note(every, kept)]
    return run


def _choose(source: Source, sheet: Sheet, column: str, step_column: str) -> Columns:
    if isinstance(sheet, Events) and len(sheet.names) == 1:
        raise source.error("it holds no scalars: it is not flushed yet, cut short, or compressed.")
    try:
        chosen = columns.choose(sheet.names, sheet.aside, column, step_column)
    except InputError as error:
        raise source.error(str(error)) from None
    # TensorBoard's export calls every scalar "Value". Only the file's name may tell which.
    tag = os.path.basename(source.path).rpartition("-tag-")[2]
    if not column and words(chosen.norm) == "value" and not columns.is_norm(tag):
        if other := _OTHER_SCALAR.search(words(tag)):
            problem = f"its name says that this TensorBoard export holds the {other[0]}."
            raise source.error(f"{problem} If it holds gradient norms, pass --column Value.")
        source.note("TensorBoard does not say what it exported: 'Value' was taken as the norm.")
    if chosen.order != 2:
        source.note(f"{quoted(chosen.norm)} is the {chosen.order:g}-norm, and not the 2-norm.")
    return chosen


def _numbers(source: Source, sheet: Sheet, chosen: Columns, mark: str | None) -> Found:
    roles = dict.fromkeys([chosen.norm, *chosen.tensors], "norm")
    roles |= {name: "step" for name in chosen.steps if name not in roles}
    others = (*chosen.beside.values(), *chosen.series, *chosen.limits, *chosen.skips, chosen.epoch)
    roles |= {name: "other" for name in others if name and name not in roles}
    found = {name: (array("q"), array("d")) for name in roles}
    with_norm: set[int] = set()
    unnoted = set(chosen.series)
    for name, lines, cells in sheet.cells(list(found)):
        if name == chosen.norm:  # it comes first in each batch
            with_norm = {line for line, x in zip(lines, cells, strict=True) if x not in ("", None)}
        last, text = source.unended
        if lines and lines[-1] == last and cells[-1] and text.endswith(str(cells[-1])):
            source.note(f"The file ends at {quoted(cells[-1])}, which may be cut short.")
        lines, values, faults = numbers(lines, cells, roles[name], mark)
        found[name][0].fromlist(list(lines))
        found[name][1].fromlist(values)
        for line, cell, problem in faults:
            if roles[name] != "other" and line in with_norm:
                raise source.error(f"{quoted(cell)} in {quoted(name)} is {problem}", line)
            if name in unnoted:
                unnoted.remove(name)
                first = f"{quoted(cell)} in {source.unit} {line}"
                source.note(f"{quoted(name)} has cells that could not be read, first {first}.")
    pairs = {name: (np.asarray(x), np.asarray(y)) for name, (x, y) in found.items()}
    if not len(pairs[chosen.norm][0]):
        raise source.error(f"it holds no gradient norms: {quoted(chosen.norm)} is empty.")
    for name in (chosen.norm, *chosen.tensors):
        for row in np.flatnonzero(pairs[name][1] < 0)[:1]:
            problem = f"{pairs[name][1][row]:g} in {quoted(name)} is negative, so it is no norm."
            raise source.error(problem, int(pairs[name][0][row]))
    return pairs


def _steps(source: Source, sheet: Sheet, chosen: Columns, found: Found, asked: str) -> Placed:
    norm, likely = found[chosen.norm], {name: found[name] for name in chosen.steps}
    if sheet.aside is not None and COUNTER in sheet.names and COUNTER in likely:
        norm = _without_redraws(at(likely[COUNTER], norm[0], "before"), norm)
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
    return step, norm


def _without_redraws(counts: np.ndarray, norm: Pair) -> Pair:
    """A progress bar shows a norm many times. An old norm is a step only at a higher count."""
    starts = np.flatnonzero(np.diff(counts, prepend=-1))
    keep = np.diff(np.nan_to_num(norm[1]), prepend=-1) != 0
    higher = np.append(np.diff(counts[starts], prepend=-1)[:-1] > 0, False)  # but for the last
    keep[starts] |= (higher & ~np.logical_or.reduceat(keep, starts)) | (len(starts) == len(keep))
    return norm[0][keep], norm[1][keep]


def _across_epochs(source: Source, step: Pair, epoch: Pair, norm: Pair, total: int) -> Pair:
    """Counts on where the steps start again with each epoch, which has `total` of them if known."""
    epochs, steps = at(epoch, norm[0], "before"), at(step, norm[0], "before")
    turns = np.diff(steps)[np.diff(epochs) > 0]
    if not len(turns) or not (turns < (total > 0)).all() or not is_whole(epoch[1]).all():
        return step
    total = total or int(np.nanmax(steps) + (np.nanmin(steps) == 0))
    source.note(f"The steps start again in each epoch. They were counted on, {total:,} an epoch.")
    passed = np.nan_to_num(at(epoch, step[0], "before") - min(np.nanmin(epochs), 1))
    return step[0], step[1] + passed * total


def _written(source: Source, found: Found, norm: Pair) -> Placed:
    """The best of a table's columns, which should have a step on every row with a norm."""
    gaps = {name: np.isnan(at(column, norm[0])) for name, column in found.items()}
    name = min((x for x in gaps if not gaps[x].all()), key=lambda x: gaps[x].any(), default="")
    if name and name != next(iter(gaps)):
        source.note(f"{quoted(next(iter(gaps)))} has gaps, so the steps are {quoted(name)}.")
    if name and not (whole := is_whole(steps := at(found[name], norm[0]))).all():
        cell = f"{steps[whole.argmin()]:g}".replace("nan", "the empty cell")
        problem = f"{cell} in {quoted(name)} is not a step. Mend it, or pass --step-column {ROW}."
        raise source.error(problem, int(norm[0][whole.argmin()]))
    return found.get(name), norm


def _printed(source: Source, found: Found, norm: Pair) -> Placed:
    """The step that is printed with the norms, or else the most even one on the lines around."""
    for name, column in found.items():
        steps = at(column, norm[0])
        if 2 * (rows := is_whole(steps)).sum() <= len(rows):
            continue
        if not rows.all():
            source.note(f"Passed over {count((~rows).sum(), 'line')} with a norm and no step.")
        if is_step(name) or (np.diff(steps[rows]).all() and not _hides(steps[rows], norm[1][rows])):
            return column, (norm[0][rows], norm[1][rows])
    near = []
    for name, side in product(found, ("before", "after")):  # a bar lags before a printed line
        steps = at(found[name], norm[0], side)
        if is_whole(steps).all() and np.diff(steps).all() and not _hides(steps, norm[1]):
            near.append((len(np.unique(np.diff(steps, prepend=[0] * (name == COUNTER)))), steps))
    return (norm[0], min(near, key=lambda x: x[0])[1]) if near else None, norm


def _hides(steps: np.ndarray, norms: np.ndarray, *, any_at_all: bool = False) -> bool:
    """Whether later rows of the same step hide more norms than a resume would."""
    kept = latest(steps)
    winners = norms[kept][np.searchsorted(steps[kept], steps)]
    hidden = ((winners != norms) & ~(np.isnan(winners) & np.isnan(norms))).sum()
    return bool(hidden >= (1 if any_at_all else max(3, 0.75 * len(kept))))


def _series(column: Pair, step: Pair, lines: np.ndarray, printed: bool) -> Series | None:
    """On a console, a loss that is printed with the norm is an evaluation's where it is not."""
    own, values = column
    if printed and (shared := np.isin(own, lines)).any():
        own, values = own[shared], values[shared]
    elif printed and len(own) and not np.isin(own, step[0]).any():  # a step takes several lines
        first = own[0] < lines.min()
        own = lines if first else lines[lines < own[-1]]
        values = at(column, own, "before" if first else "after")
    rows = np.flatnonzero(is_whole(places := at(step, own)))
    rows = rows[latest(places[rows])]
    return Series(places[rows].astype(np.int64), values[rows]) if len(rows) else None


def _stated_limit(source: Source, stated: list[Pair], first: int) -> float | None:
    """Settings come before the first norm. Trainers take 0 for no limit."""
    values = {x for own, values in stated if (own[:1] <= first).any() for x in np.unique(values)}
    limits = sorted(float(x) for x in values if 0 < x < np.inf)
    if len(limits) > 1:
        source.note("The log states several limits, so none was judged. Give one with --limit.")
    return None if len(limits) > 1 or not values else min(limits, default=np.inf)


def _add_clipping(run: Run, beside: dict[str, np.ndarray]) -> None:
    """From gradclip's own metrics. Means over several steps give no count."""
    run.after, peaks = beside.get("after"), beside.get("max")
    flags = {key: x == 1 for key, x in beside.items() if np.isin(x, (0, 1)).all()}
    run.clipped, run.skipped = flags.get("clipped"), flags.get("skipped")
    if peaks is not None and set(columns.COUNTS) <= set(beside):
        run.clipped, run.skipped = beside["clipped steps"] > 0, beside["skipped steps"] > 0
        run.totals = {key: int(np.nan_to_num(beside[key]).sum()) for key in columns.COUNTS}
        run.peak = float(peaks[np.isfinite(peaks)].max(initial=0))
        if (rows := np.isfinite(peaks) & (peaks / SPIKE > run.usual) & (peaks != run.norms)).any():
            run.norms[rows], run.finite[rows], run.after = peaks[rows], True, None
            run.notes.append("A spike between two logged steps is shown at the later one.")
    elif peaks is not None and (peaks > run.norms * 1.001).any():
        remedy = f"Its MAX column goes up to {number(np.nanmax(peaks))}: pass that as --column."
        run.notes.append(f"Each row is a mean, which flattens spikes. {remedy}")


def _tensors(found: Found, lines: np.ndarray) -> Tensors | None:
    if not found:
        return None
    names = tuple(found)
    values = np.stack([np.where(np.isin(lines, x[0]), at(x, lines), -1) for x in found.values()], 1)

    def details(rows: np.ndarray) -> Iterator[Detail]:
        for row in rows.tolist():
            norms = {names[i]: float(values[row, i]) for i in np.flatnonzero(values[row] != -1)}
            yield Detail(row, norms, [], [x for x in norms if not np.isfinite(norms[x])])

    known = (values != -1).any(1)
    return Tensors(names, np.where(known, values.argmax(1), -1), known, details)
