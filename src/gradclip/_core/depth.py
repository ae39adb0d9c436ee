"""Where a NaN began. Backward spreads it towards the first layer, so that is the last to have it.

JAX and Lightning's CSV list tensors by name. There, only a layer's number tells its depth.
"""

import functools
import re
from collections.abc import Sequence
from itertools import pairwise

ONE_LAYER = 2  # tensors: a weight and a bias


def in_order(names: Sequence[str]) -> list[str]:
    """As they are listed, but with layer 10 after layer 9."""
    return sorted(names, key=_padded) if is_sorted(names) else list(names)


def is_sorted(names: Sequence[str]) -> bool:
    return all(a < b or _padded(a) < _padded(b) for a, b in pairwise(names))


@functools.lru_cache(16)
def deepest(broken: tuple[str, ...], names: tuple[str, ...]) -> str | None:
    """The one of `broken` that lies in the last layer, or `None` if `names` cannot tell."""
    if len(broken) <= ONE_LAYER or not is_sorted(names):
        return broken[-1]
    # Layers that differ in their number form a stack. The NaN began in a stack that it stops in.
    last, ends = ({re.split(r"\d", x)[0]: x for x in in_order(y)} for y in (broken, names))
    found = [x for stack, x in last.items() if x != ends.get(stack) or len(last) == 1]
    return found[0] if len(found) == 1 else None


def _padded(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(9), name)
