"""The options that every face takes beside `rules`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any, Literal, Protocol, TypeAlias

from gradclip._rules import checks

NonFinite: TypeAlias = Literal["skip", "raise", "zero"]


class _TorchWriter(Protocol):
    def add_scalar(self, tag: str, value: float, step: int, /) -> object: ...


class _TensorFlowWriter(Protocol):
    def as_default(self) -> Any: ...


class _WandbRun(Protocol):
    def log(self, metrics: dict[str, Any], /, *, step: int) -> object: ...


_Function: TypeAlias = Callable[[dict[str, float], int], object]
_Target: TypeAlias = str | PathLike[str] | _TorchWriter | _TensorFlowWriter | _WandbRun | _Function
LogPath: TypeAlias = _Target | Sequence[_Target] | None
"""A path, a TensorBoard writer, a W&B run, a function of (metrics, step), or a list of these."""

MAX_SKIPS = 100


@dataclass(frozen=True)
class Guard:
    """What to do about NaN and inf."""

    nonfinite: NonFinite = "skip"
    max_skips: int | None = MAX_SKIPS

    def __post_init__(self) -> None:
        if self.nonfinite not in ("skip", "raise", "zero"):
            raise ValueError(
                f"nonfinite must be 'skip', 'raise' or 'zero', but got {self.nonfinite!r}."
            )
        if self.max_skips is not None:
            object.__setattr__(self, "max_skips", checks.whole("max_skips", self.max_skips, 1))
        if self.nonfinite != "skip" and self.max_skips != MAX_SKIPS:
            raise ValueError(
                f"max_skips={self.max_skips!r} has no effect with nonfinite={self.nonfinite!r}, "
                "which skips nothing. Leave it out, or use nonfinite='skip'."
            )


def traced_guard(
    nonfinite: NonFinite, max_skips: int | None, log: LogPath, log_every: int | None, *, remedy: str
) -> Guard:
    """The guard of a face that is traced, and so can neither raise nor write a file.

    `remedy` says how to log in that face.
    """
    if nonfinite == "raise":
        raise ValueError(
            "nonfinite='raise' cannot work in traced code. Use nonfinite='skip' with max_skips=1, "
            "and call report.check() outside the traced function."
        )
    for name, value in (("log", log), ("log_every", log_every)):
        if value is not None:
            raise ValueError(f"{name}={value!r} cannot work in traced code. {remedy}")
    return Guard(nonfinite, max_skips)
