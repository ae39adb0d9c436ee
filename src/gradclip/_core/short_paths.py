"""One limit on the global norm, which is most runs, without the cost of the general path.

`Plan.run` would double a small model's cost on the host, and treble the launches on a device. The
tests hold each path here to its results. A drop-in has no state or Report, and ends in `shrink_to`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradclip._core.backend import Backend
from gradclip._core.plan import Plan, Result, next_state
from gradclip._core.report import Outcome
from gradclip._core.state import State
from gradclip._rules.namespace import HOST, Array
from gradclip._rules.norms import Scale, is_plain, shrink

_TWO_NORM = (2.0,)


class Unread(NamedTuple):
    """A step that a device has decided, and the host has not read."""

    state: State
    scale: Scale | None
    skipped: Array
    numbers: list[Array]
    outcome: Callable[[list[Array]], Outcome]
    """Takes `numbers`, once the host has read them."""


class KnownNorms(Backend):
    """Norms that were read from a device already, for rules that need nothing else."""

    xp = HOST

    def __init__(self, found: list[Array]) -> None:
        self._found = [tuple(found[k : k + 3]) for k in range(0, len(found), 3)]

    def measure(self, orders: Sequence[float]) -> list[Any]:
        return self._found


def step_on_host(backend: Backend, state: State, limit: float) -> Result | None:
    """What `Plan.run` gives, or `None` if the gradients are not finite."""
    ((each, total, multiplier),) = backend.measure(_TWO_NORM)
    if not total < math.inf:
        return None
    after = State(state.step + 1, 0, 0, state.history)
    if (norm := total * multiplier) <= limit:
        outcome = Outcome(state.step, norm, norm, False, False, 0, 0, each, multiplier, 1.0, each)
        return Result(after, outcome, None)
    scale = shrink(HOST, limit, total, multiplier)
    (first, second), clipped = scale.pair(HOST), scale.factor < 1
    norms = norm, total * first * second * multiplier
    outcome = Outcome(
        state.step, *norms, clipped, False, 0, 0, each, multiplier, scale.factor, each
    )
    return Result(after, outcome, scale if clipped else None)


def suits_device(plan: Plan, xp: Any, limits: Sequence[Array]) -> bool:
    """Whether `step_on_device` can take this step."""
    if not plan.is_one_global_norm or plan.context.guard.nonfinite != "skip":
        return False
    return isinstance(limits[0], float) and is_plain(xp, limits[0])


def step_on_device(
    plan: Plan, backend: Backend, state: State, limit: float, loss_scale: Array, largest: float
) -> Unread:
    """The device finds only the factor and the skip. The host works out the rest if asked."""
    xp: Any = backend.xp
    ((each, total, multiplier),) = backend.measure(_TWO_NORM)
    finite = total < (largest if largest == math.inf else largest / multiplier)
    skipped = xp.logical_not(finite)
    unscaled = total if loss_scale is None else total / loss_scale
    if backend.shrink(limit, unscaled, multiplier, gated=True):
        scale = None
    elif is_plain(xp, limit, multiplier):
        factor = xp.factor(limit, unscaled, xp.dtype)
        scale = Scale(factor, factor)  # no root is needed in this range
    else:
        scale = shrink(
            xp, limit, total, multiplier if loss_scale is None else multiplier / loss_scale
        )

    def outcome(read: list[Array]) -> Outcome:
        step, skips, nonfinite, each, total, multiplier, loss_scale = read
        before, norms = State(step, skips, nonfinite, ({},)), KnownNorms([each, total, multiplier])
        is_usual = loss_scale is None and total * multiplier < largest
        if is_usual and (result := step_on_host(norms, before, limit)):
            return result.outcome
        with np.errstate(all="ignore"):
            return plan.run(HOST, norms, before, [limit], loss_scale, largest=largest).outcome

    numbers = [*state[:3], each, total, multiplier, loss_scale]
    return Unread(next_state(xp, state, skipped, finite, ({},)), scale, skipped, numbers, outcome)


def shrink_to(backend: Backend, limit: float, total: Array, multiplier: Array) -> None:
    """Scale to `limit`. As in the originals, a NaN reaches every gradient, and inf gives zeros."""
    xp: Any = backend.xp
    if limit == math.inf or (xp.eager and total * multiplier <= limit):
        return
    if xp.eager and multiplier == 1 and limit / total >= xp.tiny:
        backend.scale(limit / total, 1.0)
    elif backend.shrink(limit, total, multiplier):
        return
    elif not xp.eager and is_plain(xp, limit, multiplier):
        backend.scale(xp.factor(limit, xp.array(total), backend.factor_dtype), 1.0)
    else:
        total = xp.array(total)
        first, second = shrink(xp, xp.number(limit), total, multiplier).pair(xp)
        backend.scale(xp.where(total != total, total, first), second)
