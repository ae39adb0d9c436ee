"""A limit on what an optimizer's step adds to the weights, from the size of those weights."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, NamedTuple

from gradclip._rules.agc import checked_floor, checked_ratio
from gradclip._rules.base import Needs, Rule
from gradclip._rules.namespace import Array, Namespace
from gradclip._rules.norms import Scale, shrink
from gradclip._rules.schedules import Limit


class Sizes(NamedTuple):
    """The 2-norms of one step, over the selected, trained weights."""

    weights: Array
    root_count: Array
    """√n, which ranks combine as they do any norm."""
    update: Array
    """In multiples of `multiplier`. It is NaN or inf only if the update holds one."""
    multiplier: Array


@dataclass(frozen=True, repr=False)
class UpdateNorm(Rule):
    """Multiply the update Δ by min(1, ratio · size / ‖Δ‖), where size = max(‖w‖, floor · √n).

    w is the n selected, trained weights before the step, and Δ is all that the step adds to them,
    weight decay included. The optimizer's state stays as the optimizer left it. A Δ that is not
    finite is undone, with a warning. The rule comes last, and only where gradclip runs the step.

    `ratio` may be a schedule, and inf only measures. `floor` is the least size of an average
    weight, which lets weights of 0 move. `only` and `exclude` choose the tensors.

    >>> import torch
    >>> from gradclip.torch import attach
    >>> weight = torch.nn.Parameter(torch.tensor([3.0, 4.0]))
    >>> optimizer = torch.optim.SGD([weight], lr=10.0)
    >>> clipper = attach(optimizer, UpdateNorm(0.1))
    >>> weight[0].backward()
    >>> optimizer.step()
    >>> clipper.report.update_ratio, weight.data
    (2.0, tensor([2.5000, 4.0000]))
    """

    ratio: Limit = 0.01
    _: KW_ONLY
    floor: float = 1e-3

    _needs = Needs.UPDATE
    _scheduled: ClassVar[str] = "ratio"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check(ratio=checked_ratio, floor=checked_floor)

    def _decide(self, xp: Namespace, ratio: Array, sizes: Sizes) -> tuple[Array, Scale]:
        """‖Δ‖ / size, and the scale for Δ. A scale of 0 undoes the step."""
        weights, root_count, update, multiplier = sizes
        size = xp.minimum(xp.maximum(weights, self.floor * root_count), xp.huge)
        found = xp.divide(update, size, otherwise=math.inf) * multiplier
        scale = shrink(xp, ratio * size, update, multiplier)
        scale = scale.where(xp, xp.isfinite(update), Scale(0.0, 0.0))
        return xp.where(update > 0, found, update), scale
