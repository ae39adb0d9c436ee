"""Which weights a loss reaches without passing through the model's outputs, as a penalty does."""

import sys
from typing import Any

from torch import Tensor

_ENGINE = "_engine_run_backward"


def bypassed(thread: int, tap: type) -> set[int]:
    """The ids of the leaves that the running backward pass reaches, short of any `tap` node.

    torch does not say where a pass began, but the `thread` that waits for it has that in a frame.
    """
    frame = sys._current_frames().get(thread)
    while frame is not None and frame.f_code.co_name != _ENGINE:
        frame = frame.f_back
    roots = () if frame is None else frame.f_locals.get("t_outputs", ())
    waiting: list[Any] = [x.grad_fn for x in roots if isinstance(x, Tensor)]
    seen: set[Any] = {None}
    while waiting:
        if (node := waiting.pop()) not in seen and not isinstance(node, tap):
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return {id(node.variable) for node in seen if hasattr(node, "variable")}
