"""Reads gradclip's own log, which _core/log.py writes.

The first pass keeps a few numbers for each step. The norms of the tensors can fill gigabytes, so
they stay in the file, and a second pass fetches those that are wanted.
"""

import math
from array import array
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np

from gradclip._core.log import VERSION
from gradclip._monitor.run import MAX_STEP, Detail, Run, Series, Tensors, latest, repeats_note
from gradclip._monitor.source import Source
from gradclip._monitor.wording import quoted

KEY = "gradclip_log"

_NORMS = ',"norms":['
_CLIPPED, _SKIPPED, _NONFINITE, _COMPLETE = 1, 2, 4, 8
_WORDS = {"NaN": math.nan, "Infinity": math.inf}
_SERIES = ("loss", "lr", "update_ratio", "update_clipped")


def read(source: Source) -> Run:
    log = _Log(source)
    for numbers, records in source.records(_without_norms):
        for number, record in zip(numbers, records, strict=True):
            try:
                if KEY in record:
                    log.add_header(record, number)
                else:
                    log.add_step(record, number)
            except KeyError as error:
                raise source.error(f"the record has no {error}. Delete it.", number) from None
            except (TypeError, ValueError, OverflowError) as error:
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
    if type(value) in (float, int) and not value < 0:
        return float(value)
    if type(value) is str and value in _WORDS:
        return _WORDS[value]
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
        self.explanations: dict[int, dict[str, Any]] = {}  # by row

    def add_header(self, record: dict[str, Any], number: int) -> None:
        if record[KEY] != VERSION:
            raise self.source.error(
                f"the log has version {quoted(record[KEY])}, and this gradclip reads version "
                f"{VERSION}. Upgrade gradclip.",
                number,
            )
        header = str(record["rules"]), tuple(_names(record["tensors"]))
        for name in header[1]:
            self.ids.setdefault(name, len(self.ids))
        self.header_lines.append(number)
        self.headers.append(self.distinct.setdefault(header, header))

    def add_step(self, record: dict[str, Any], number: int) -> None:
        step, norm, after = record["step"], record["norm"], record["norm_after"]
        clipped, skipped = record["clipped"], record["skipped"]
        if type(step) is float and step.is_integer():
            step = int(step)
        if type(step) is not int or not 0 <= step <= MAX_STEP:
            raise ValueError(f"{quoted(step)} is not a step")
        if type(clipped) is not bool or type(skipped) is not bool:
            raise ValueError("clipped and skipped must be true or false")
        flags, blamed = clipped + _SKIPPED * skipped, -1
        if len(record) > 5:
            if record.get("nonfinite"):
                flags, blamed = flags | _NONFINITE, self._id(_names(record["nonfinite"])[0])
            elif culprits := record.get("culprits"):
                name, _ = culprits[0]
                blamed = self._id(name)
            if "norms" in record:
                flags |= _COMPLETE
            if "values" in record or "update_ratio" in record or "explanation" in record:
                self._add_beside(record)
        self.norms.append(norm if type(norm) is float and norm >= 0 else _norm(norm))
        self.after.append(after if type(after) is float and after >= 0 else _norm(after))
        self.steps.append(step)
        self.lines.append(number)
        self.flags.append(flags)
        self.blamed.append(blamed)

    def _add_beside(self, record: dict[str, Any]) -> None:
        row, named = len(self.steps), record | dict(record.get("values") or ())
        for name, (rows, values) in self.series.items():
            if (value := named.get(name)) is not None:
                values.append(float(value))
                rows.append(row)
        if explanation := dict(record.get("explanation") or ()):
            self.explanations[row] = explanation | {"text": str(explanation["text"])}

    def _series(self, name: str, kept: np.ndarray) -> Series | None:
        rows, values = map(np.asarray, self.series[name])
        known = kept[np.isin(kept, rows)]
        steps = np.asarray(self.steps)[known]
        return Series(steps, values[np.searchsorted(rows, known)]) if len(known) else None

    def _id(self, name: Any) -> int:
        if name not in self.ids:
            raise ValueError(f"no header names the tensor {quoted(name)}")
        return self.ids[name]

    def run(self) -> Run:
        every = np.asarray(self.steps)
        kept = latest(every)
        steps, norms, lines = (
            every[kept],
            np.asarray(self.norms)[kept],
            np.asarray(self.lines)[kept],
        )
        flags = np.asarray(self.flags)[kept]
        reader = _Details(self.source, lines, self.header_lines, [x for _, x in self.headers])
        tensors = Tensors(
            list(self.ids), np.asarray(self.blamed)[kept], flags & _COMPLETE > 0, reader.read
        )
        run = Run(
            self.source.path,
            "gradclip log",
            steps,
            norms,
            nonfinite=(flags & _NONFINITE > 0) | ~np.isfinite(norms),
            after=np.asarray(self.after)[kept],
            clipped=flags & _CLIPPED > 0,
            skipped=flags & _SKIPPED > 0,
            tensors=tensors,
            loss=self._series("loss", kept),
            lr=self._series("lr", kept),
            update_ratio=self._series("update_ratio", kept),
            update_clipped=self._series("update_clipped", kept),
            explanations={
                self.steps[row]: self.explanations[row]
                for row in kept[np.isin(kept, list(self.explanations))].tolist()
            },
            rules=self._rules(steps, lines),
            reached=int(every[-1]),
            notes=self.source.notes + repeats_note(every, kept),
        )
        # A new writer has no usual norm yet, so it names no culprits on its first step.
        for found in reader.read(np.flatnonzero(run.spikes & (tensors.blamed < 0))):
            if found.norms and not found.culprits:
                tensors.blamed[found.row] = self.ids[max(found.norms, key=found.norms.__getitem__)]
        return run

    def _rules(self, steps: np.ndarray, lines: np.ndarray) -> list[tuple[int, str]]:
        owners = np.searchsorted(self.header_lines, lines) - 1
        found: list[tuple[int, str]] = []
        for row in np.flatnonzero(np.diff(owners, prepend=-1)):
            text = self.headers[owners[row]][0]
            if not found or found[-1][1] != text:
                found.append((int(steps[row]), text))
        return found


class _Details:
    def __init__(
        self, source: Source, lines: np.ndarray, headers: list[int], names: list[tuple[str, ...]]
    ) -> None:
        self.source, self.lines, self.headers, self.names = source, lines, np.array(headers), names

    def read(self, rows: np.ndarray) -> Iterator[Detail]:
        rows = rows[np.argsort(self.lines[rows])]
        numbers, done = self.lines[rows], 0
        with closing(self.source.batches()) as batches:
            for first, lines in batches:
                end = int(np.searchsorted(numbers, first + len(lines)))
                for row, number in zip(rows[done:end], numbers[done:end].tolist(), strict=True):
                    try:
                        yield self._detail(int(row), lines[number - first], number)
                    except (TypeError, ValueError, OverflowError) as error:
                        problem = f"the record is damaged: {error}."
                        raise self.source.error(problem, number) from None
                if (done := end) == len(rows):
                    return

    def _detail(self, row: int, line: str, number: int) -> Detail:
        record = self.source.record(line, number)
        culprits = {str(name): _norm(x) for name, x in record.get("culprits") or []}
        norms = culprits
        if (values := record.get("norms")) is not None:
            names = self.names[np.searchsorted(self.headers, number) - 1]
            if len(values) != len(names):
                raise ValueError(f"it has {len(values)} norms for {len(names)} tensors")
            norms = culprits | {
                name: x if type(x) is float and x >= 0 else _norm(x)
                for name, x in zip(names, values, strict=True)
                if x is not None
            }
        return Detail(row, norms, list(culprits), record.get("nonfinite") or [])
