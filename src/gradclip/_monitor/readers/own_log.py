"""Reads gradclip's own log, which _core/log_file.py writes.

The first pass keeps a few numbers for each step. The norms of the tensors can fill gigabytes, so
they stay in the file, and a second pass fetches those that are wanted.
"""

import functools
import json
from array import array
from collections.abc import Iterator
from typing import Any

import numpy as np

from gradclip._core.log_file import VERSION
from gradclip._monitor.readers.cells import at
from gradclip._monitor.readers.source import Source
from gradclip._monitor.run import MAX_STEP, Detail, Run, Series, Tensors, latest, repeats_note
from gradclip._monitor.wording import quoted

KEY = "gradclip_log"
MAX_LINE = 64_000_000  # a header names every tensor

_NORMS = ',"norms":['
_CLIPPED, _SKIPPED, _NONFINITE, _COMPLETE = 1, 2, 4, 8
_SERIES = ("loss", "lr", "update_ratio", "update_clipped")


def read(source: Source) -> Run:
    log, source.max_line = _Log(source), MAX_LINE
    for numbers, records in source.records(_without_norms, strict=True):
        for number, record in zip(numbers, records, strict=True):
            try:
                (log.add_header if KEY in record else log.add_step)(record, number)
            except KeyError as error:
                raise source.error(f"the record has no {error}. Delete it.", number) from None
            except (TypeError, ValueError, OverflowError, IndexError) as error:
                raise source.error(f"the record is damaged: {error}.", number) from None
    if not log.rows or not log.headers:
        raise source.error("the log holds no steps yet.")
    return log.run()


def _without_norms(line: str) -> str:
    """The line with its norms left out. They come last, and no name can hold a bare `"`."""
    start, found, norms = line.partition(_NORMS)
    is_last = norms.endswith("]}") and "[" not in norms and ":" not in norms
    return start + found + "]}" if is_last else line


def _norm(value: Any) -> float:
    if (type(value) in (float, int) and not value < 0) or value in ("NaN", "Infinity"):
        return float(value)
    raise ValueError(f"{quoted(value)} is not a norm")


def _names(value: Any) -> list[str]:
    if type(value) is not list or not all(type(name) is str for name in value):
        raise ValueError(f"{quoted(value)} is not a list of names")
    return value


class _Log:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.rows = array("q")  # for each record: its step, its line, its flags, its culprit
        self.norms = array("d")  # for each record: before and after
        self.headers: dict[int, tuple[str, tuple[str, ...]]] = {}  # by line: rules and tensors
        self.distinct: dict[Any, Any] = {}  # idle experts can bring the same header back often
        self.ids: dict[str, int] = {}
        self.series = {name: (array("q"), array("d")) for name in _SERIES}  # lines and values
        self.explanations: dict[int, dict[str, Any]] = {}  # by line

    def add_header(self, record: dict[str, Any], number: int) -> None:
        if record[KEY] != VERSION:
            versions = f"has version {quoted(record[KEY])}, and this gradclip reads {VERSION}"
            raise self.source.error(f"the log {versions}. Upgrade gradclip.", number)
        header = str(record["rules"]), tuple(_names(record["tensors"]))
        for name in header[1]:
            self.ids.setdefault(name, len(self.ids))
        self.headers[number] = self.distinct.setdefault(header, header)

    def add_step(self, record: dict[str, Any], number: int) -> None:
        step, norm, after = record["step"], record["norm"], record["norm_after"]
        clipped, skipped = record["clipped"], record["skipped"]
        step = int(step) if type(step) is float and step.is_integer() else step
        if type(step) is not int or not 0 <= step <= MAX_STEP:
            raise ValueError(f"{quoted(step)} is not a step")
        if type(clipped) is not bool or type(skipped) is not bool:
            raise ValueError("clipped and skipped must be true or false")
        flags, culprit = clipped + _SKIPPED * skipped, -1
        if len(record) > 5:
            flags |= _NONFINITE * bool(record.get("nonfinite")) | _COMPLETE * ("norms" in record)
            if (worst := record.get("culprits")) and (culprit := self.ids.get(worst[0][0], -1)) < 0:
                raise ValueError(f"no header names the tensor {quoted(worst[0][0])}")
            if "values" in record or "update_ratio" in record or "explanation" in record:
                self._add_beside(record, number)
        self.norms.fromlist([_norm(norm), _norm(after)])
        self.rows.fromlist([step, number, flags, culprit])

    def _add_beside(self, record: dict[str, Any], number: int) -> None:
        named = record | dict(record.get("values") or ())
        for name, (lines, values) in self.series.items():
            if (value := named.get(name)) is not None:
                values.append(float(value))
                lines.append(number)
        if why := dict(record.get("explanation") or ()):
            self.explanations[number] = why | {"text": str(why["text"])}

    def run(self) -> Run:
        columns = [*np.reshape(self.rows, (-1, 4)).T, *np.reshape(self.norms, (-1, 2)).T]
        every, lines, flags = columns[:3]
        # A step that raised is recorded as skipped, and the next line tries the same step again.
        again = np.append((np.diff(every) == 0) & (np.diff(lines) == 1), False)
        raised, kept = np.flatnonzero(again & (flags & _SKIPPED > 0)), latest(every)
        kept = np.insert(kept, np.searchsorted(every[kept], every[raised]), raised)
        steps, lines, flags, culprits, norms, after = (column[kept] for column in columns)
        nonfinite = (flags & _NONFINITE > 0) | ~np.isfinite(norms)
        run = Run(self.source.path, "gradclip log", steps, norms, nonfinite, after)
        run.clipped, run.skipped = flags & _CLIPPED > 0, flags & _SKIPPED > 0
        headers = np.array(list(self.headers))[np.searchsorted(list(self.headers), lines) - 1]
        details = functools.partial(self._details, lines, headers)
        run.tensors = Tensors(tuple(self.ids), culprits, flags & _COMPLETE > 0, details)
        for name, (own, values) in self.series.items():
            if (rows := np.isin(lines, own)).any():
                found = at((np.asarray(own), np.asarray(values)), lines[rows])
                setattr(run, name, Series(steps[rows], found))
        for row in np.flatnonzero(np.isin(lines, list(self.explanations))):
            run.explanations[int(steps[row])] = self.explanations[lines[row]]
        for row in np.flatnonzero(np.diff(headers, prepend=-1)):
            if not run.rules or run.rules[-1][1] != self.headers[headers[row]][0]:
                run.rules.append((int(steps[row]), self.headers[headers[row]][0]))
        run.reached, run.notes = int(every[-1]), [*self.source.notes, *repeats_note(every, kept)]
        return run

    def _details(self, own: np.ndarray, headers: np.ndarray, rows: np.ndarray) -> Iterator[Detail]:
        """`own` and `headers` are the line of each row of the run, and that of its header."""
        rows = rows[np.argsort(own[rows])]
        numbers, done = own[rows], 0
        for first, lines in self.source.batches():
            end = int(np.searchsorted(numbers, first + len(lines)))
            for row, number in zip(rows[done:end], numbers[done:end].tolist(), strict=True):
                try:
                    yield _detail(int(row), lines[number - first], self.headers[headers[row]][1])
                except (TypeError, ValueError, OverflowError) as error:
                    raise self.source.error(f"the record is damaged: {error}.", number) from None
            if (done := end) == len(rows):
                return


def _detail(row: int, line: str, names: tuple[str, ...]) -> Detail:
    record = json.loads(line.rstrip().removesuffix(","))
    norms = {str(name): _norm(x) for name, x in record.get("culprits") or []}
    culprits = list(norms)
    if (values := record.get("norms")) is not None:
        if len(values) != len(names):
            raise ValueError(f"it has {len(values)} norms for {len(names)} tensors")
        norms |= {k: _norm(x) for k, x in zip(names, values, strict=True) if x is not None}
    return Detail(row, norms, culprits, _names(record.get("nonfinite") or []))
