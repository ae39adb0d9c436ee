"""Adaptive gradient clipping: a limit for each unit, from the size of its weights."""

import math
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, ClassVar

from gradclip._rules import checks
from gradclip._rules.base import Needs, Rule
from gradclip._rules.namespace import Array, Namespace
from gradclip._rules.norms import Scale, shrink
from gradclip._rules.schedules import Limit, checked_limit
from gradclip._rules.selection import Entry


@dataclass(frozen=True, repr=False)
class AGC(Rule):
    """Limit each unit's gradient to ratio · max(‖w‖, floor), where w is that unit's weights.

    A unit is all the weights that feed one output; a tensor of rank 0 or 1 is one unit. Brock et
    al. 2021, "High-Performance Large-Scale Image Recognition Without Normalization". The paper
    leaves the classifier out, which is `exclude=` here.

    The paper's code guesses the output axis from the rank, which is wrong for transposed
    convolutions and embeddings. Here it is read from the layer where that can be seen, and is
    otherwise the framework's convention. `unit_axis` overrides both.

    >>> import numpy as np
    >>> from gradclip.numpy import Clipper
    >>> weights, grads = [np.array([[4.0], [8.0]])], [np.array([[4.0], [1.0]])]
    >>> Clipper(AGC(0.5)).clip(grads, weights).clipped, grads[0].ravel()
    (True, array([2., 1.]))
    """

    ratio: Limit = 0.01
    _: KW_ONLY
    floor: float = 1e-3
    unit_axis: int | None = None

    _needs = Needs.ELEMENTS | Needs.WEIGHTS
    _scheduled: ClassVar[str] = "ratio"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check(ratio=checked_ratio, floor=checked_floor)
        if self.unit_axis is not None:
            self._check(unit_axis=lambda name, value: checks.whole(name, value, -64, 63))

    def _units(self, entry: Entry) -> tuple[int | None, int]:
        if entry.rank < 2:
            return None, 1
        axis, groups = entry.units if self.unit_axis is None else (self.unit_axis, 1)
        if not -entry.rank <= axis < entry.rank:
            raise ValueError(
                f"AGC's unit_axis={axis} is out of range for {entry.name!r}, which has "
                f"{entry.rank} axes. Give such tensors a rule of their own with only= and exclude=."
            )
        return axis % entry.rank, groups

    def _scale(
        self, xp: Namespace, ratio: Array, grads: Array, weights: Array, unit: Array
    ) -> Scale:
        return shrink(xp, ratio * xp.maximum(weights, xp.number(self.floor)), grads, unit)


def checked_ratio(name: str, value: Any) -> Limit:
    check = partial(checks.number, wanted="a number above 0, such as 0.01", accept=lambda x: x > 0)
    return checked_limit(name, value, check)


def checked_floor(name: str, value: Any) -> float:
    return checks.number(name, value, "a finite number from 0 up", lambda x: 0 <= x < math.inf)
