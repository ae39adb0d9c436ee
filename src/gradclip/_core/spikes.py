"""What counts as a spike, for `gradclip summary` and for whatever must agree with it."""

from collections.abc import Iterable

SPIKE = 5.0
"""A spike is a finite norm above this many times the usual one."""

WINDOW = 51
"""The usual norm is the lower median of this many positive, finite norms."""


def is_spike(norm: float, before: Iterable[float]) -> bool:
    """Judges a step as it happens. `before` holds the last `WINDOW` positive, finite norms."""
    norms = sorted(before)
    return bool(norms) and norms[(len(norms) - 1) // 2] < norm / SPIKE < float("inf")
