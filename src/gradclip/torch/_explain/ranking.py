"""Which examples make most of a finite gradient."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradclip.torch._dropins import get_total_norm
from gradclip.torch._explain.batch import Batch


def example_norms(
    batch: Batch, exits: dict[int, Tensor], outputs: Any, seeds: Any, grads: dict[Tensor, Tensor]
) -> np.ndarray | None:
    """The norm of each example's part of `grads`, which came of these outputs and seeds."""
    if batch.size < 2 or not grads:
        return np.array([float(get_total_norm(list(grads.values())))]) if grads else None
    ends = list((exits | {id(x): x for x in outputs if batch.axis(x)}).values())
    parts = [batch.sums(x, x * grad) for x, grad in _direct(ends, outputs, seeds)]
    if not parts:
        return None
    losses = sum(x.float() for x in parts if x is not None)
    rows = (
        torch.autograd.grad(x, list(grads), retain_graph=True, allow_unused=True) for x in losses
    )
    return np.array([float(get_total_norm([g for g in row if g is not None])) for row in rows])


def _direct(ends: list[Tensor], outputs: Any, seeds: Any) -> list[tuple[Tensor, Tensor]]:
    """The gradient that reaches each of `ends` without passing through another of them."""
    found = []

    def stopping(end: Tensor) -> Any:
        return lambda grad: found.append((end, grad)) or torch.zeros_like(grad)

    hooks = [end.register_hook(stopping(end)) for end in ends]
    if ends:
        torch.autograd.grad(outputs, ends, seeds, retain_graph=True, allow_unused=True)
    for hook in hooks:
        hook.remove()
    return [(end, grad) for end, grad in found if grad.any()]


def standing_out(
    norms: np.ndarray, total: float, times: float, rest: float
) -> tuple[list[int], float]:
    """The examples above `times` the usual one, worst first, and the worst one's ratio to it.

    They must make most of the `total` norm, and leave the others at most the share `rest` of it.
    """
    order = np.argsort(-norms, kind="stable")
    ranked = norms[order][: np.count_nonzero(norms)]
    if len(ranked) < 2:
        return [], 1.0
    usual = ranked[len(ranked) // 2]
    few = np.count_nonzero((ranked > times * usual) & (ranked > ranked[0] / 100))
    others = np.hypot.reduce(ranked[few:]) / np.hypot.reduce(ranked)
    if ranked[:few].sum() < total / 2 or others > min(rest, 0.5):
        return [], 1.0
    return order[:few].tolist(), ranked[0] / usual
