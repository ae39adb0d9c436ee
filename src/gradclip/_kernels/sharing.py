"""Plans a write to gradients that share memory, so that each is changed exactly once."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping

import numpy as np

from gradclip._kernels.spans import STORAGE, Span

# Deciding whether strided arrays meet is NP-hard. Past this much work, assume that they do.
_MOST_WORK = 100_000
_MOST_COMPARED = 64  # and past this many in one cluster, where pairs would take quadratic time


def plan(
    spans: Mapping[int, Span], write: Callable[[int], Hashable | None]
) -> tuple[list[int], list[int]]:
    """Return the positions that need a private copy, and those that a twin's write covers.

    `write(i)` is equal for equal writes, and `None` where gradient `i` must stay as it is.
    """
    copies: list[int] = []
    twins: list[int] = []
    for cluster in clusters(spans):
        writes = {i: write(i) for i in cluster}
        kept = [i for i in cluster if writes[i] is None]
        written: set[Hashable] = set()
        for i in (i for i in cluster if writes[i] is not None):
            span = spans[i]
            key = writes[i], span.dtype, span.extent(), tuple(span.steps())
            if not span.writable or span.may_repeat():
                copies.append(i)
            elif key in written:
                twins.append(i)
            elif len(kept) > _MOST_COMPARED or any(_meet(spans[k], span) for k in kept):
                copies.append(i)
            else:
                kept.append(i)
                written.add(key)
    return copies, twins


def clusters(spans: Mapping[int, Span]) -> Iterator[list[int]]:
    """Group the positions whose memory may meet."""
    for cluster in _overlapping({i: span.extent() for i, span in spans.items()}):
        yield from _overlapping(_within_a_row({i: spans[i] for i in cluster}))


def _overlapping(ranges: Mapping[int, tuple[int, int]]) -> Iterator[list[int]]:
    cluster: list[int] = []
    end = 0
    for (first, last), i in sorted((limits, i) for i, limits in ranges.items()):
        if cluster and first >= end:
            yield sorted(cluster)
            cluster = []
        cluster.append(i)
        end = max(end, last)
    if cluster:
        yield sorted(cluster)


def _within_a_row(spans: Mapping[int, Span]) -> dict[int, tuple[int, int]]:
    """The bytes that each takes of a row, which tells the columns of one matrix apart."""
    steps = {i: span.steps() for i, span in spans.items()}
    row = math.gcd(*(own[-1][0] for own in steps.values() if own)) or 1
    start, ranges = min(span.extent()[0] for span in spans.values()), {}
    for i, span in spans.items():
        first = (span.extent()[0] - start) % row
        reach = sum((n - 1) * stride for stride, n in steps[i] if stride % row)
        ranges[i] = first, first + reach + STORAGE[span.dtype].itemsize
    return (
        ranges if all(last <= row for _, last in ranges.values()) else dict.fromkeys(spans, (0, 1))
    )


def _meet(a: Span, b: Span) -> bool:
    try:
        return np.shares_memory(a.array(), b.array(), max_work=_MOST_WORK)  # type: ignore[arg-type]
    except RuntimeError:  # NumPy's TooHardError, which has moved between versions
        return True
