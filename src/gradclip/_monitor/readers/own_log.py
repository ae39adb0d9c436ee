"""Reads gradclip's own log, which _core/log_file.py writes.

The first pass keeps a few numbers for each step. The norms of the tensors can fill gigabytes, so
they stay in the file, and a second pass fetches those that are wanted.
"""

import bisect
import functools
import json
from array import array
from collections.abc import Iterator
from typing import Any

import numpy as np

from gradclip._core.log_file import VERSION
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
    if not log.steps:
        raise source.error("the log holds no steps yet.")
    return log.run()


def _without_norms(line: str) -> str:
    """The line with its norms left out. They come last, and no name can hold a bare `"`."""
    start = line.find(_NORMS)
    if start < 0 or not line.endswith("]}") or line.find("[", start + len(_NORMS)) >= 0:
        return line
    return line[:start] + _NORMS + "]}" if line.find(":", start + len(_NORMS)) < 0 else line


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
        self.steps, self.lines, self.blamed = array("q"), array("q"), array("q")
        self.norms, self.after, self.flags = array("d"), array("d"), array("B")
        self.header_lines: list[int] = []
        self.headers: list[tuple[str, tuple[str, ...]]] = []
        self.distinct: dict[Any, Any] = {}  # idle experts can bring the same header back often
        self.ids: dict[str, int] = {}
        self.series = {name: (array("q"), array("d")) for name in _SERIES}  # rows and values
        self.explanations: dict[int, tuple[int, dict[str, Any]]] = {}  # by row

    def add_header(self, record: dict[str, Any], number: int) -> None:
        if record[KEY] != VERSION:
            versions = f"has version {quoted(record[KEY])}, and this gradclip reads {VERSION}"
            raise self.source.error(f"the log {versions}. Upgrade gradclip.", number)
        header = str(record["rules"]), tuple(_names(record["tensors"]))
        for name in header[1]:
            self.ids.setdefault(name, len(self.ids))
        self.header_lines.append(number)
        self.headers.append(self.distinct.setdefault(header, header))

    def add_step(self, record: dict[str, Any], number: int) -> None:
        step, norm, after = record["step"], record["norm"], record["norm_after"]
        clipped, skipped = record["clipped"], record["skipped"]
        step = int(step) if type(step) is float and step.is_integer() else step
        if type(step) is not int or not 0 <= step <= MAX_STEP:
            raise ValueError(f"{quoted(step)} is not a step")
        if type(clipped) is not bool or type(skipped) is not bool:
            raise ValueError("clipped and skipped must be true or false")
        flags, blamed = clipped + _SKIPPED * skipped, -1
        if len(record) > 5:
            if record.get("nonfinite"):
                flags, blamed = flags | _NONFINITE, self._id(_names(record["nonfinite"])[-1])
            elif culprits := record.get("culprits"):
                blamed = self._id(culprits[0][0])
            flags |= _COMPLETE * ("norms" in record)
            if "values" in record or "update_ratio" in record or "explanation" in record:
                self._add_beside(record, step)
        self.norms.append(_norm(norm))
        self.after.append(_norm(after))
        self.steps.append(step)
        self.lines.append(number)
        self.flags.append(flags)
        self.blamed.append(blamed)

    def _add_beside(self, record: dict[str, Any], step: int) -> None:
        named = record | dict(record.get("values") or ())
        for name, (rows, values) in self.series.items():
            if (value := named.get(name)) is not None:
                values.append(float(value))
                rows.append(len(self.steps))
        if why := dict(record.get("explanation") or ()):
            self.explanations[len(self.steps)] = step, why | {"text": str(why["text"])}

    def _id(self, name: Any) -> int:
        if name not in self.ids:
            raise ValueError(f"no header names the tensor {quoted(name)}")
        return self.ids[name]

    def run(self) -> Run:
        every = np.asarray(self.steps)
        # A step that raised is recorded as skipped, and the next line tries the same step again.
        again = np.append((np.diff(every) == 0) & (np.diff(self.lines) == 1), False)
        raised = np.flatnonzero(again & (np.asarray(self.flags) & _SKIPPED > 0))
        kept = latest(every)
        kept = np.insert(kept, np.searchsorted(every[kept], every[raised]), raised)
        columns = (self.steps, self.norms, self.after, self.lines, self.flags, self.blamed)
        steps, norms, after, lines, flags, blamed = (np.asarray(x)[kept] for x in columns)
        nonfinite = (flags & _NONFINITE > 0) | ~np.isfinite(norms)
        run = Run(self.source.path, "gradclip log", steps, norms, nonfinite, after)
        run.clipped, run.skipped = flags & _CLIPPED > 0, flags & _SKIPPED > 0
        details = functools.partial(self._details, lines)
        run.tensors = Tensors(list(self.ids), blamed, flags & _COMPLETE > 0, details)
        for name, (rows, values) in self.series.items():
            if len(known := kept[np.isin(kept, rows)]):
                places = np.searchsorted(rows, known)
                setattr(run, name, Series(every[known], np.asarray(values)[places]))
        explained = kept[np.isin(kept, list(self.explanations))].tolist()
        run.explanations = dict(self.explanations[row] for row in explained)
        owners = np.searchsorted(self.header_lines, lines) - 1
        for row in np.flatnonzero(np.diff(owners, prepend=-1)):
            if not run.rules or run.rules[-1][1] != self.headers[owners[row]][0]:
                run.rules.append((int(steps[row]), self.headers[owners[row]][0]))
        run.reached, run.notes = int(every[-1]), [*self.source.notes, *repeats_note(every, kept)]
        # A new writer has no usual norm yet, so it names no culprits on its first step.
        for found in details(np.flatnonzero(run.spikes & (blamed < 0))):
            if found.norms and not found.culprits:
                blamed[found.row] = self.ids[max(found.norms, key=found.norms.__getitem__)]
        return run

    def _details(self, lines_of_rows: np.ndarray, rows: np.ndarray) -> Iterator[Detail]:
        rows = rows[np.argsort(lines_of_rows[rows])]
        numbers, done = lines_of_rows[rows], 0
        for first, lines in self.source.batches():
            end = int(np.searchsorted(numbers, first + len(lines)))
            for row, number in zip(rows[done:end], numbers[done:end].tolist(), strict=True):
                try:
                    yield self._detail(int(row), lines[number - first], number)
                except (TypeError, ValueError, OverflowError) as error:
                    raise self.source.error(f"the record is damaged: {error}.", number) from None
            if (done := end) == len(rows):
                return

    def _detail(self, row: int, line: str, number: int) -> Detail:
        record = json.loads(line.rstrip().removesuffix(","))
        norms = {str(name): _norm(x) for name, x in record.get("culprits") or []}
        culprits = list(norms)
        if (values := record.get("norms")) is not None:
            names = self.headers[bisect.bisect(self.header_lines, number) - 1][1]
            if len(values) != len(names):
                raise ValueError(f"it has {len(values)} norms for {len(names)} tensors")
            norms |= {k: _norm(x) for k, x in zip(names, values, strict=True) if x is not None}
        return Detail(row, norms, culprits, record.get("nonfinite") or [])
