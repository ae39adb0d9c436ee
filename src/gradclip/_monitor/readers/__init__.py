"""Finds the log that a path means, tells its format from its text, and reads it."""

import contextlib
import glob
import json
import os
import re
from collections.abc import Sequence
from itertools import groupby

from gradclip._monitor.readers import console, foreign, own_log, records, tables
from gradclip._monitor.readers.cells import Sheet
from gradclip._monitor.readers.columns import MissingColumn, is_wanted
from gradclip._monitor.readers.events import Events
from gradclip._monitor.readers.source import Source, is_remark
from gradclip._monitor.run import InputError, Run
from gradclip._monitor.wording import listed

_DOCUMENT = re.compile(r'\{\s*["}]|\[\s*([{\]]|\[\s*(\[|[\d.e+]+\s*,))')
_EVENTS = "**/*tfevents*"
_IN_A_FOLDER = (
    *("trainer_state.json", "checkpoint-*/trainer_state.json", "metrics.csv"),
    *("version_*/metrics.csv", "lightning_logs/version_*/metrics.csv", "*.jsonl", "*.csv"),
    *(_EVENTS, "*.log", "*.out"),
)


def read(paths: Sequence[str], names: Sequence[str] = (), *options: str | None) -> list[Run]:
    """A run for each path, and for each column of `names`. `options` go to `foreign.read`."""
    runs: list[Run] = []
    missing: dict[str, list[InputError]] = {name: [] for name in names or [""]}
    for path in paths:
        before, (source, sheet) = len(runs), _open(path, names)
        runs += [own_log.read(source)] if sheet is None else []
        for name, errors in missing.items():
            try:
                runs += [foreign.read(source, sheet, name, *options)] if sheet else []
            except MissingColumn as error:
                errors.append(error)
        if len(runs) == before:
            raise errors[-1]
    others = len({run.path for run in runs if run.column is not None})
    if nowhere := [errors for errors in missing.values() if len(errors) >= others > 0]:
        raise nowhere[0][-1]
    if not others and (names or any(options)):
        raise InputError("--column, --step-column and --decimal have no effect on a gradclip log.")
    return runs


def _open(path: str, asked: Sequence[str]) -> tuple[Source, Sheet | None]:
    for pattern in _IN_A_FOLDER if os.path.isdir(path) else ():
        found = sorted(glob.glob(os.path.join(glob.escape(path), pattern), recursive=True))
        if found and pattern == _EVENTS:
            return _events(sorted(found, key=os.path.split), path, asked)
        if found and pattern.startswith("checkpoint"):  # each holds the whole history so far
            found = [max(found, key=lambda x: int("0" + re.findall(r"checkpoint-(\d*)", x)[-1]))]
        if len(found) > 1:
            raise InputError(f"{path}: the folder holds several logs: {listed(found)}. Name one.")
        if found:
            return _open(found[0], asked)
    if os.path.isdir(path):
        raise InputError(f"{path}: the folder holds no trainer_state.json, events or other log.")
    source = Source(path)
    return source, _sheet(source, asked)


def _events(files: list[str], path: str, asked: Sequence[str]) -> tuple[Source, Sheet]:
    """The files of one folder are one run, resumed. Their names start with the time."""
    found = [Events(Source(x), list(group)) for x, group in groupby(files, os.path.dirname)]
    runs = [x for x in found if any(is_wanted(name, asked) for name in x.names)]
    runs = [x for x in runs if os.path.basename(x.source.path) != "validation"] or runs  # Keras
    if len(runs) > 1:
        folders = listed([x.source.path for x in runs])
        raise InputError(f"{path}: the folder holds several runs: {folders}. Name one.")
    sheet = max(runs or found, key=lambda x: len(x.names))
    return sheet.source, sheet


def _sheet(source: Source, asked: Sequence[str]) -> Sheet | None:
    """`None` for gradclip's own log."""
    magic, start = source.start()
    stub = len(magic) < 64 and "tfevents" in os.path.basename(source.path)
    if stub or b"brain.Event:" in magic:
        return Events(source, [source.path])
    if magic.startswith((b"PK\3\4", b"\xd0\xcf")):
        raise source.error("it is a workbook or an archive. Save the sheet as CSV, or unpack it.")
    head = start.replace("\0", "").split("\n", 200)[:200]
    filled = [line.strip() for line in head if not is_remark(line)]
    if not filled:
        raise source.error("the file is empty, and so holds no gradient norms.")
    if any(line[0] == "{" and f'"{own_log.KEY}"' in line for line in filled[:10]):
        return None
    if _DOCUMENT.match(body := records.REMARK.sub("", start).strip()) and _ends_there(body):
        return records.document(source)
    if 2 * sum(bool(re.match(r'\{\s*"', line)) for line in filled) > len(filled):
        return records.Records("JSON Lines", source.records)
    header = tables.find_header(head, asked)
    printed = sum(any(is_wanted(x[0], asked) for x in console.pairs(y)) for y in head)
    if header and header.rows > printed and any(is_wanted(x, asked) for x in header.cells):
        return tables.Table(source, head, header)
    if (sheet := console.Console(source, asked)).names:
        return sheet
    if re.search("[\1-\6]", start[:1000]):
        raise source.error("it is not text. Give a log, an event file, CSV or JSON.")
    if header and 2 * header.fitting > len(filled) - 2:
        return tables.Table(source, head, header)
    seen = f" It prints {listed(sheet.aside)}. Name one with --column." if sheet.aside else ""
    raise source.error(f"no line prints a gradient norm, and no table holds one.{seen}")


def _ends_there(start: str) -> bool:
    """Whether nothing follows the first JSON, as in JSON Lines or after printed settings."""
    with contextlib.suppress(ValueError):
        return not start[json.JSONDecoder().raw_decode(start)[1] :].strip("\0\x1a")
    return not re.match(r"\{.*\}\s*\n", start)
