"""Makes a run of the log of another tool."""

import math
import os
import re
from array import array
from collections.abc import Iterator

import numpy as np

from gradclip._core.spikes import SPIKE
from gradclip._monitor.readers import columns, steps
from gradclip._monitor.readers.cells import Sheet, numbers
from gradclip._monitor.readers.columns import Choices, Columns
from gradclip._monitor.readers.records import TRAINER
from gradclip._monitor.readers.source import Source
from gradclip._monitor.readers.steps import Pair, at
from gradclip._monitor.run import Detail, InputError, Run, Series, Tensors, latest, repeats_note
from gradclip._monitor.wording import number, quoted

_OTHER_SCALAR = re.compile(r"\b(loss|accuracy|acc|learning rate|lr|(weight|param)\w* norm)\b")


def read(source: Source, sheet: Sheet, choices: Choices) -> Run:
    chosen = _choose(source, sheet, choices)
    found = _numbers(source, sheet, chosen, choices.decimal)
    step, (lines, norms) = steps.find(source, sheet, chosen, found, choices.step_column)
    every = at(step, lines).astype(np.int64)
    kept = latest(every)
    lines, norms = lines[kept], norms[kept]
    run = Run(source.path, sheet.kind, every[kept], norms, nonfinite=~np.isfinite(norms))
    run.column, run.order = chosen.norm, chosen.order
    run.loss, run.lr, run.update_ratio, run.update_clipped = (
        _series(found[name], step, lines, sheet.aside is not None) if name else None
        for name in chosen.series
    )
    run.tensors = _tensors({x: found[name] for name, x in chosen.tensors.items()}, lines)
    run.limit = _stated_limit(source, [found[name] for name in chosen.limits], lines.min())
    beside = {key: found[name] for key, name in chosen.beside.items()}
    _add_clipping(
        run, {key: at(x, lines) for key, x in beside.items() if np.isin(lines, x[0]).all()}
    )
    run.notes += [*source.notes, *repeats_note(every, kept)]
    return run


def _choose(source: Source, sheet: Sheet, choices: Choices) -> Columns:
    hopeful = any("norm" in x.lower() and not x.startswith("eval_") for x in sheet.names)
    if choices.column is None and sheet.kind == TRAINER and not hopeful:
        raise source.error(
            "it holds no gradient norms. Trainer logs grad_norm from transformers 4.38 on, every "
            "logging_steps steps. Upgrade, or use gradclip.transformers.ClipCallback with log=."
        )
    try:
        chosen = columns.choose(sheet.names, sheet.aside, choices)
    except InputError as error:
        raise type(error)(f"{source.path}: {error}") from None
    # TensorBoard's export calls every scalar "Value". Only the file's name may tell which.
    tag = os.path.basename(source.path).rpartition("-tag-")[2]
    if not choices.column and columns.words(chosen.norm) == "value" and not columns.is_norm(tag):
        if other := _OTHER_SCALAR.search(columns.words(tag)):
            raise source.error(
                f"its name says that this TensorBoard export holds the {other[0]}, and no gradient "
                "norms. If it does hold them, pass --column Value."
            )
        source.note("TensorBoard does not say what it exported: 'Value' was taken as the norm.")
    if chosen.order != 2:
        source.note(f"{quoted(chosen.norm)} is the {chosen.order:g}-norm, and not the 2-norm.")
    return chosen


def _numbers(source: Source, sheet: Sheet, chosen: Columns, decimal: str | None) -> dict[str, Pair]:
    mark = sheet.settle_mark(chosen.norm, decimal)
    roles = dict.fromkeys([chosen.norm, *chosen.tensors], "norm")
    roles |= {name: "step" for name in chosen.steps if name not in roles}
    others = (*chosen.beside.values(), *chosen.series, *chosen.limits, chosen.epoch)
    roles |= {name: "other" for name in others if name and name not in roles}
    found = {name: (array("q"), array("d")) for name in roles}
    for name, lines, cells in sheet.cells(list(found)):
        if name == chosen.norm:  # it comes first in each batch
            with_norm = {line for line, x in zip(lines, cells, strict=True) if x not in ("", None)}
        last, text = source.unended
        if lines and lines[-1] == last and cells[-1] and text.endswith(str(cells[-1])):
            source.note(f"The file ends at {quoted(cells[-1])}, which may be cut short.")
        lines, values, faults = numbers(lines, cells, roles[name], mark)
        found[name][0].extend(lines)
        found[name][1].extend(values)
        for line, cell, problem in faults:
            if roles[name] != "other" and line in with_norm:
                raise source.error(f"{quoted(cell)} in {quoted(name)} is {problem}", line)
    pairs = {name: (np.asarray(x), np.asarray(y)) for name, (x, y) in found.items()}
    if not len(pairs[chosen.norm][0]):
        raise source.error(f"it holds no gradient norms: {quoted(chosen.norm)} is empty.")
    for name in (chosen.norm, *chosen.tensors):
        for row in np.flatnonzero(pairs[name][1] < 0)[:1]:
            problem = f"{pairs[name][1][row]:g} in {quoted(name)} is negative, so it is no norm."
            raise source.error(problem, int(pairs[name][0][row]))
    return pairs


def _series(column: Pair, step: Pair, lines: np.ndarray, printed: bool) -> Series | None:
    """On a console, a loss that is printed with the norm is an evaluation's where it is not."""
    own, values = column
    if printed and (shared := np.isin(own, lines)).any():
        own, values = own[shared], values[shared]
    elif printed and len(own) and not np.isin(own, step[0]).any():  # a step takes several lines
        first = own[0] < lines.min()
        own = lines if first else lines[lines < own[-1]]
        values = at(column, own, "before" if first else "after")
    rows = np.flatnonzero(steps.is_whole(places := at(step, own)))
    rows = rows[latest(places[rows])] if len(rows) else rows
    return Series(places[rows].astype(np.int64), values[rows]) if len(rows) else None


def _stated_limit(source: Source, stated: list[Pair], first: int) -> float | None:
    """Settings come before the first norm. Trainers take 0 for no limit."""
    values = {x for own, values in stated if (own[:1] <= first).any() for x in np.unique(values)}
    limits = sorted(float(x) for x in values if 0 < x < math.inf)
    if len(limits) > 1:
        source.note("The log states several limits, so none was judged. Give one with --limit.")
    return None if len(limits) > 1 or not values else min(limits, default=math.inf)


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
        run.notes.append(
            "Each row is a mean, which flattens spikes. The column that ends in MAX has the "
            f"highest norms, up to {number(np.nanmax(peaks))}: pass it as --column."
        )


def _tensors(found: dict[str, Pair], lines: np.ndarray) -> Tensors | None:
    if not found:
        return None
    names = list(found)
    values = np.stack([np.where(np.isin(lines, x[0]), at(x, lines), -1) for x in found.values()], 1)

    def details(rows: np.ndarray) -> Iterator[Detail]:
        for row in rows.tolist():
            norms = {names[i]: float(values[row, i]) for i in np.flatnonzero(values[row] != -1)}
            yield Detail(row, norms, [], [x for x in norms if not np.isfinite(norms[x])])

    known, last_worst = (values != -1).any(1), len(names) - 1 - values[:, ::-1].argmax(1)
    return Tensors(names, np.where(known, last_worst, -1), known, details)
