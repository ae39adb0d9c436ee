"""The run log's writer. docs/monitor.md describes the format.

Each step is one unbuffered append. Nothing waits in memory, so there is nothing to flush, to lose
in a kill, or to write twice after a fork.
"""

import contextlib
import json
import math
import os
import stat
import sys
import warnings
import weakref
from typing import Any

import numpy as np

from gradclip._core.report import Context, Report
from gradclip._rules import checks

VERSION = 1
MARK = '{"gradclip_log":'
"""How every header line starts, and so every log."""

_CULPRITS = 3
_JUMP = 2.0  # an unclipped step keeps its culprits if its norm is this many times the usual
_SPIKE = 5.0  # and any step keeps the norm of every tensor at this many times
_SPARE = 20  # such steps in a burst; each regular record earns one back, which bounds their cost
_BLOCK = 1 << 16

_latest: "weakref.WeakValueDictionary[str, RunLog]" = weakref.WeakValueDictionary()
"""For each path, the RunLog of this process that opened it last."""


class RunLog:
    """Appends Reports to a JSON Lines file, for `gradclip summary`, `report` and `replay`.

    A clipper's `log=` makes one for you. Use it yourself after traced code, which cannot write.
    Every step is recorded, and the norm of each tensor on every `every`-th: by default the 10th,
    and from step 10,000 on the 100th. Spikes and skipped steps keep them too, unless they come
    all the time. Only rank 0 writes, and not before its first Report.

    >>> import pathlib, tempfile
    >>> import numpy as np
    >>> from gradclip.numpy import Clipper
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "run.jsonl")
    ...     with RunLog(path) as log:
    ...         log.write(Clipper([]).clip({"w": np.array([3.0, 4.0])}))
    ...     print(path.read_text())
    {"gradclip_log":1,"rules":"[]","tensors":["w"]}
    {"step":0,"norm":5.0,"norm_after":5.0,"clipped":false,"skipped":false,"norms":[5]}
    """

    _closer: "weakref.finalize | None"
    _context: Context | None  # that of the last header written

    def __init__(self, path: "str | os.PathLike[str]", *, every: int | None = None) -> None:
        self._every = None if every is None else checks.whole("log_every (or every)", every, 1)
        self._path = _checked_path(path)
        self._reset()

    def write(self, report: Report) -> None:
        """Record a Report, and then call its `check()`, which warns of NaN and inf, or raises."""
        if not isinstance(report, Report):
            raise TypeError(f"report must be a gradclip.Report, but got a {type(report).__name__}.")
        if report._xp.to_host(report._outcome.norm) is None:
            raise TypeError(
                "RunLog.write needs values, and this Report is being traced. Return it from the "
                "traced function and write it there."
            )
        if getattr(report._outcome.norm, "ndim", 0):
            raise TypeError(
                "RunLog.write takes the Report of one step, and this one is stacked. Pick each "
                "with jax.tree.map(lambda x: x[i], report)."
            )
        if _is_first_rank(report):
            self._record(report)
        report.check()

    def close(self) -> None:
        """Let go of the file, which is whole already. A later `write` opens it again."""
        if self._closer is not None:
            with contextlib.suppress(OSError):
                self._closer()
        self._closer = self._context = None

    def __enter__(self) -> "RunLog":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {"path": self._path, "every": self._every}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._path, self._every = state["path"], state["every"]
        self._reset()

    def _reset(self) -> None:
        self._descriptor = -1
        self._closer = self._context = None
        self._quoted: list[str] = []
        self._usual = math.inf
        self._last = -1  # the step written last
        self._spare = _SPARE
        self._displaced = False
        self._warned: set[str] = set()

    def _record(self, report: Report) -> None:
        context = report._context
        try:
            if self._closer is None:
                self._open()
            fresh = context is not self._context and context != self._context
            header = self._header(context) if fresh else ""
            _append(self._descriptor, (header + self._line(report)).encode())
            self._context = context
        except OSError as error:
            self.close()
            self._warn(
                "write",
                f"gradclip cannot write the log {self._path!r}: {error.strerror or error}. "
                "Training goes on, and the log will lack the steps that cannot be written.",
            )

    def _open(self) -> None:
        if _holds_text(self._path):
            if fault := _fault(self._path):  # it may have appeared since the path was checked
                raise OSError(fault)
            _mend(self._path)
        os.makedirs(os.path.dirname(self._path), exist_ok=True)
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0)
        self._descriptor = os.open(self._path, flags, 0o666)
        self._closer = weakref.finalize(self, os.close, self._descriptor)
        self._closer.atexit = False  # a clip in an exit handler still needs it
        other, _latest[self._path] = _latest.get(self._path), self
        if other is not None and other is not self and other._closer is not None:
            other.close()  # so that it repeats its header, should it write again
            other._displaced = True
        if self._displaced:
            self._warn(
                "shared",
                f"Two clippers are writing to the log {self._path!r}, so the steps of one hide "
                "those of the other. Give each a path of its own.",
            )

    def _warn(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            warnings.warn(message, RuntimeWarning, stacklevel=4)

    def _header(self, context: Context) -> str:
        self._quoted = [json.dumps(name) for name in context.names]
        rules, names = json.dumps(context.rules), ",".join(self._quoted)
        return f'{MARK}{VERSION},"rules":{rules},"tensors":[{names}]}}\n'

    def _line(self, report: Report) -> str:
        """Formatted by hand, which takes a third of the time of `json.dumps`."""
        step, norm, clipped, skipped = report.step, report.norm, report.clipped, report.skipped
        line = (
            f'{{"step":{step},"norm":{_number(norm)},"norm_after":{_number(report.norm_after)},'
            f'"clipped":{"true" if clipped else "false"},'
            f'"skipped":{"true" if skipped else "false"}'
        )
        if skipped:
            line += f',"skips_in_a_row":{report.skips_in_a_row}'
        outcome = report._outcome
        if (skipped or outcome.raw_norms is not outcome.norms) and (names := report.nonfinite):
            line += f',"nonfinite":{json.dumps(names, separators=(",", ":"))}'
        if clipped or skipped or norm > _JUMP * self._usual:
            line += f',"culprits":[{self._culprits(report)}]'
        if self._norms_are_due(step, skipped or norm > _SPIKE * self._usual):
            line += f',"norms":[{_each_norm(report)}]'
        if 0 < norm < math.inf:
            self._usual = _follow(self._usual, norm)
        return line + "}\n"

    def _norms_are_due(self, step: int, notable: bool) -> bool:
        """A caller may write only some steps, so the first one of each interval counts."""
        every = self._every or (10 if step < 10_000 else 100)
        last, self._last = self._last, step
        if step // every != last // every or step <= last:
            self._spare = min(self._spare + 1, _SPARE)
            return True
        if notable and self._spare:
            self._spare -= 1
            return True
        return False

    def _culprits(self, report: Report) -> str:
        """The tensors that lost the most. Under one factor for all, those are the largest."""
        outcome = report._outcome
        norms: Any = report._xp.to_host(outcome.norms)
        multiplier, lost = report._scalar(outcome.multiplier, float), norms
        if getattr(outcome.factors, "shape", ()) != () and report.clipped:
            lost = norms * (1 - np.asarray(report._xp.to_host(outcome.factors)))
        return ",".join(
            [
                f"[{self._quoted[i]},{_short(norms.item(i) * multiplier)}]"
                for i in lost.argsort()[: -_CULPRITS - 1 : -1].tolist()  # NaN sorts last
                if lost.item(i) != 0
            ]
        )


def _follow(usual: float, norm: float) -> float:
    """A running median. It moves by a bounded ratio, so that a spike cannot drag it."""
    return norm if usual == math.inf else min(max(norm, usual / 1.1), usual * 1.1)


def _number(x: float) -> str:
    if math.isfinite(x):
        return repr(x)
    return '"NaN"' if x != x else '"Infinity"'


def _short(x: float) -> str:
    return f"{x:.6g}" if x < 1e308 else _number(x)


def _each_norm(report: Report) -> str:
    norms = report.norms
    if len(norms) == len(report._context.names) and sum(norms.values()) < 1e308:
        return ("%.6g," * len(norms) % tuple(norms.values()))[:-1]  # twice as fast as one by one
    return ",".join([_short(norms[x]) if x in norms else "null" for x in report._context.names])


def _is_first_rank(report: Report) -> bool:
    """Ask only frameworks that are running already, so that none is imported or started."""
    group, jax = sys.modules.get("torch.distributed"), sys.modules.get("jax")
    if group is not None and group.is_available() and group.is_initialized():
        return bool(group.get_rank() == 0)
    if jax is not None and (
        isinstance(report._outcome.norm, jax.Array)
        or getattr(jax.distributed, "is_initialized", bool)()  # JAX 0.5.0 lacks it
    ):
        return bool(jax.process_index() == 0)
    if "tensorflow" in sys.modules and (config := os.environ.get("TF_CONFIG")):
        return _is_chief(config)
    return True


def _is_chief(config: str) -> bool:
    """TensorFlow's rule: the task named chief, or else the first worker."""
    try:
        found = json.loads(config)
        leader = "chief" if "chief" in found["cluster"] else "worker"
        return bool(found["task"]["type"] == leader and int(found["task"].get("index", 0)) == 0)
    except (ValueError, LookupError, TypeError):
        return True


def _checked_path(path: Any) -> str:
    """The absolute path, so that a later change of directory does not move the log."""
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"log must be a path such as 'run.jsonl', but got {path!r}.")
    given = os.fsdecode(path)
    found = os.path.abspath(os.path.expanduser(given))
    if "\0" in given or "://" in given:
        raise ValueError(f"log must be the path of a local file, but got {given!r}.")
    if not os.path.basename(given) or os.path.isdir(found):
        raise ValueError(f"log={given!r} is a folder. Name a file in it, such as 'run.jsonl'.")
    nearest = found
    while not os.path.exists(nearest) and nearest != os.path.dirname(nearest):
        nearest = os.path.dirname(nearest)
    if nearest != found and not os.path.isdir(nearest):
        raise ValueError(f"log={given!r} lies under {nearest!r}, which is not a folder.")
    if not os.access(nearest, os.W_OK):
        raise ValueError(f"log={given!r} cannot be written: {nearest!r} is read-only.")
    if _holds_text(found) and (fault := _fault(found)):
        raise ValueError(f"log={given!r} exists, and {fault}. Choose another path, or move it.")
    return found


def _holds_text(path: str) -> bool:
    """Whether there is something to protect. A terminal or a pipe holds nothing."""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return False
    return status.st_size > 0 if stat.S_ISREG(status.st_mode) else stat.S_ISBLK(status.st_mode)


def _fault(path: str) -> str | None:
    """Why this file may not be appended to."""
    with open(path, "rb") as file:
        start = file.read(64)
    if not start.startswith(MARK.encode()):
        return "it is not a gradclip log"
    if not start.startswith(f"{MARK}{VERSION},".encode()):
        return "it is the log of another version of gradclip"
    return None


def _mend(path: str) -> None:
    """Cut off the half line that a killed run left, so that every line stays valid JSON."""
    with open(path, "r+b") as file:
        start, tail = file.seek(0, os.SEEK_END), b""
        while start and b"\n" not in tail:
            size = min(start, max(_BLOCK, len(tail)))
            start = file.seek(start - size)
            tail = file.read(size) + tail
        torn = tail.rpartition(b"\n")[2]
        if not torn:
            return
        end = file.seek(0, os.SEEK_END)
        try:
            json.loads(torn)
        except (ValueError, RecursionError):
            if torn.startswith((b"{", b"\0")):  # a power cut leaves zeros
                file.truncate(end - len(torn))
                return
        file.write(b"\n")


def _append(descriptor: int, data: bytes) -> None:
    """Write all of `data`, or none of it."""
    written = os.write(descriptor, data)
    try:
        while written < len(data):
            written += os.write(descriptor, data[written:])
    except OSError:
        os.ftruncate(descriptor, os.fstat(descriptor).st_size - written)
        raise
