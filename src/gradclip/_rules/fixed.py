"""Rules whose limit is given: by the global norm, by each tensor's norm, and by value."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

from gradclip._rules import checks
from gradclip._rules.base import Decision, History, Needs, NormRule, Rule
from gradclip._rules.namespace import Array, Namespace
from gradclip._rules.norms import Norms
from gradclip._rules.schedules import Limit, checked_limit


@dataclass(frozen=True, repr=False)
class _FixedNorm(NormRule):
    limit: Limit
    _: KW_ONLY
    p: float = 2.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check(limit=checked_limit, p=checks.order)


@dataclass(frozen=True, repr=False)
class GlobalNorm(_FixedNorm):
    """Multiply every gradient by min(1, limit / N), where N is the p-norm of them all together.

    The update keeps its direction. Pascanu et al. 2013, "On the difficulty of training recurrent
    neural networks".

    >>> import numpy as np
    >>> from gradclip.numpy import Clipper
    >>> grads = [np.array([3.0]), np.array([4.0])]
    >>> Clipper(GlobalNorm(2.5)).clip(grads).norm, grads
    (5.0, [array([1.5]), array([2.])])
    """

    def _decide(self, xp: Namespace, norms: Norms, limit: Array, history: History) -> Decision:
        return Decision(norms.clip_total(limit), history)


@dataclass(frozen=True, repr=False)
class TensorNorm(_FixedNorm):
    """Multiply each gradient by min(1, limit / n), where n is its own p-norm.

    >>> import numpy as np
    >>> from gradclip.numpy import Clipper
    >>> Clipper(TensorNorm(1.0)).clip({"a": np.array([4.0]), "b": np.array([0.5])}).factors
    {'a': 0.25, 'b': 1.0}
    """

    _needs = Needs.EACH

    def _decide(self, xp: Namespace, norms: Norms, limit: Array, history: History) -> Decision:
        return Decision(norms.clip_each(limit), history)


@dataclass(frozen=True, repr=False)
class Value(Rule):
    """Clamp each element to ±limit, or to `low` and `high`, of which one may be left out.

    Real and imaginary parts are clamped each on its own. A sparse gradient's repeated indices are
    summed first, and only its stored entries are clamped.

    >>> import numpy as np
    >>> from gradclip.numpy import Clipper
    >>> grads = [np.array([-3.0, 0.5, 7.0])]
    >>> Clipper(Value(low=-1, high=2)).clip(grads).clipped, grads
    (True, [array([-1. ,  0.5,  2. ])])
    """

    limit: Limit | None = None
    _: KW_ONLY
    low: float | None = None
    high: float | None = None

    _needs = Needs.ELEMENTS

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.low is None and self.high is None:
            self._check(limit=checked_limit)
            return
        if self.limit is not None:
            raise ValueError(
                f"Value takes a limit or low= and high=, but got both: limit={self.limit!r}, "
                f"low={self.low!r}, high={self.high!r}. Value(x) means low=-x, high=x."
            )
        self._check(low=_checked_low, high=_checked_high)
        if self.low is not None and self.high is not None and self.low > self.high:
            raise ValueError(f"Value's low={self.low} is above its high={self.high}. Swap them.")

    def _bounds(self, xp: Namespace, limit: Array) -> tuple[Array, Array]:
        if self.limit is not None:
            return -limit, limit
        low = -math.inf if self.low is None else self.low
        return xp.number(low), xp.number(math.inf if self.high is None else self.high)


def _checked_low(name: str, value: Any) -> float | None:
    if value is None:
        return None
    return checks.number(name, value, "a number below inf", lambda x: x < math.inf)


def _checked_high(name: str, value: Any) -> float | None:
    if value is None:
        return None
    return checks.number(name, value, "a number above -inf", lambda x: x > -math.inf)
