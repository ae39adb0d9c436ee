"""A recorded call of a module, and the file that holds a step's calls."""

import copy
import dataclasses
import io
import os
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

FORMAT, VERSION = "gradclip-step", 1


@dataclass
class Call:
    """All that is needed to run a call again, forward and backward, without its loss."""

    module: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    conditions: dict[str, Any]
    location: str | None
    micro_batch: int = 0
    sums: list[Tensor] = field(default_factory=list)
    """The sum of each output that needs a gradient, which shows whether it was finite."""
    grads: dict[int, Tensor] = field(default_factory=dict)
    """What backward brought to each of those outputs, by position."""
    exact: bool = True
    """If not, each gradient holds only the norms along its last axis."""


@dataclass
class Step:
    """A bad step. `usual` is the usual norm before it, or 0 if that is not known."""

    step: int
    finite: bool
    norm: float
    usual: float
    calls: list[Call]


def mapped(change: Callable[[Tensor], Any], value: Any, seen: dict[int, Any] | None = None) -> Any:
    """A copy of nested containers with each tensor changed, once. Other objects are shared."""
    seen = {} if seen is None else seen
    if isinstance(value, Tensor):
        if id(value) not in seen:
            seen[id(value)] = change(value)
        return seen[id(value)]
    if isinstance(value, tuple) or type(value) is list:
        items = [mapped(change, x, seen) for x in value]
        return getattr(value, "_make", type(value))(items)
    is_mapping = isinstance(value, MutableMapping)
    if is_mapping or _is_record(value):
        value = copy.copy(value)
        fields = value if is_mapping else vars(value)
        for key in list(fields):
            fields[key] = mapped(change, fields[key], seen)
    return value


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    mapped(lambda x: found.append(x) or x, value)  # type: ignore[func-returns-value]
    return found


def _is_record(value: Any) -> bool:
    kinds = (SimpleNamespace, torch.distributions.Distribution)
    is_record = isinstance(value, kinds) or dataclasses.is_dataclass(type(value))
    return is_record and hasattr(value, "__dict__") and not callable(value)


def save(step: Step, path: Path, room: int) -> None:
    """Write only what `weights_only=True` loads. Raise if that takes more than `room` bytes."""
    file = io.BytesIO()
    if sum(x.numel() * x.element_size() for x in tensors_in(step)) <= room:
        torch.save({"format": FORMAT, "version": VERSION} | _plain(step), file)
    if not 0 < file.tell() <= room:
        raise ValueError(f"{path.parent} has no room for step {step.step}, which is not saved")
    partial = path.with_suffix(".partial")
    try:
        partial.write_bytes(file.getbuffer())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def load(path: str | os.PathLike[str], device: torch.device) -> Step:
    data = torch.load(path, weights_only=True)
    if not isinstance(data, dict) or data.pop("format", None) != FORMAT:
        raise ValueError(f"{path} is not a step that explain saved. Those are named step-N.pt.")
    if (version := data.pop("version", None)) != VERSION:
        raise ValueError(f"{path} has version {version!r} of the format. Upgrade gradclip.")
    calls = [Call(**call) for call in data.pop("calls")]
    for call in calls:
        moved = mapped(lambda x: x.to(device), (call.args, call.kwargs, call.grads))
        call.args, call.kwargs, call.grads = moved
    return Step(**data, calls=calls)


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor):  # a view would take its whole storage along
        return value.detach().to("cpu", copy=True).requires_grad_(value.requires_grad)
    if isinstance(value, (np.ndarray, np.generic)):
        return value.tolist()
    if isinstance(value, (tuple, list)):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    if isinstance(value, MutableMapping) or _is_record(value):
        fields = value if isinstance(value, MutableMapping) else vars(value)
        return {_plain(key): _plain(x) for key, x in fields.items()}
    if value is None or type(value) in (bool, int, float, str, torch.dtype, torch.device):
        return value
    raise ValueError(f"a {type(value).__name__} among the inputs cannot be stored safely")
