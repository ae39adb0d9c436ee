"""The gradients of one step, as the CPU kernels see them."""

import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from gradclip._core.backend import Backend
from gradclip._kernels import runtime, sharing
from gradclip._kernels.spans import Span, Units, span_of, spans_of
from gradclip._rules.namespace import HOST

Factor = float | np.ndarray


class Batch(Backend):
    """Measures and changes gradients in place, on the host.

    A gradient is `None`, a NumPy array, a `Span`, or `(address, element count, dtype name)`.
    Gradients that share memory are each counted, and written once. Where one cannot be written as
    it is (it is read-only or broadcast, or another that overlaps it needs a different write),
    `replace(i)` must return a private copy that has taken its place.

    >>> grads = [np.array([3.0, 4.0]), None, np.array([12.0])]
    >>> batch = Batch(grads)
    >>> batch.measure([2.0])
    [(array([ 5.,  0., 12.]), 13.0, 1.0)]
    >>> batch.scale(0.5, 1.0)
    >>> grads[0]
    array([1.5, 2. ])
    """

    __slots__ = ("_grads", "_replace", "_table", "_threads", "_weights")
    xp = HOST

    def __init__(
        self,
        grads: Sequence[Any],
        weights: Sequence[Any] | None = None,
        *,
        threads: int | None = None,
        replace: Callable[[int], Any] | None = None,
    ) -> None:
        self._threads = runtime.default_threads() if threads is None else threads
        self._grads, self._weights, self._replace = list(grads), weights, replace
        self._table = self._open(self._grads)

    def measure(self, orders: Sequence[float]) -> list[tuple[np.ndarray, float, float]]:
        return self._table.measure(orders)

    def total(self, order: float) -> tuple[float, float]:
        return self._table.total(order)

    def scale(self, first: Factor, second: Factor) -> None:
        if type(first) is not float or type(second) is not float:
            first, second = _vectors(first, second, len(self._grads))
        elif first == 1 and second == 1:
            return
        twins = self._unalias(_scaling, first, second)
        self._finish(self._table.scale(first, second, twins), twins)

    def clamp(
        self, low: float, high: float, selected: Sequence[bool] | None, *, measure: bool = True
    ) -> bool:
        if not low <= high:
            raise ValueError(f"The low bound must not exceed the high one, but got {low}, {high}.")
        left_out = [] if selected is None else self._left_out(selected)
        twins = self._unalias(_selection, selected)
        changed = self._table.clamp(float(low), float(high), left_out + twins, measure)
        return self._finish(changed, twins)

    def zero_nonfinite(self) -> None:
        twins = self._unalias(_selection, None)
        self._finish(self._table.zero_nonfinite(twins), twins)

    def measure_units(self, units: Sequence[Units | None]) -> tuple[np.ndarray, np.ndarray, float]:
        units = self._present(units)
        weights = self._weights_for(units)
        of_weights, weight_multiplier = self._open(weights).measure_units(units)
        of_grads, multiplier = self._table.measure_units(
            units
        )  # last, for a write to find them cached
        if len(of_weights) != len(of_grads):
            raise ValueError("Each weight must have the shape of its gradient.")
        if weight_multiplier != 1:
            of_weights = (
                np.minimum(of_weights, sys.float_info.max / weight_multiplier) * weight_multiplier
            )
        return of_grads, of_weights, multiplier

    def scale_units(self, units: Sequence[Units | None], first: Factor, second: Factor) -> None:
        units = self._present(units)
        starts = self._table.unit_starts(units)
        firsts, seconds = _vectors(first, second, starts[-1])

        def write(i: int) -> Hashable | None:
            own = slice(starts[i], starts[i + 1])
            if (firsts[own] == 1).all() and (seconds[own] == 1).all():
                return None
            return units[i], self._table.span(i), firsts[own].tobytes(), seconds[own].tobytes()

        twins = self._unalias(write)
        self._finish(self._table.scale_units(units, firsts, seconds, twins), twins)

    # What a framework's subclass may override.

    def _open(self, items: list[Any]) -> Any:
        try:
            return runtime.Table(items, self._threads, False)
        except TypeError:  # `spans_of` reads more kinds of item, and words the errors
            return runtime.Table(spans_of(items), self._threads, False)

    def _weights_for(self, units: Sequence[Units | None]) -> list[Any]:
        weights = [None] * len(units) if self._weights is None else self._weights
        for i, (weight, unit) in enumerate(zip(weights, units, strict=True)):
            if weight is None and unit is not None:
                raise ValueError(f"Gradient {i} has no weight to be compared with: pass params.")
        return [weight if unit else None for weight, unit in zip(weights, units, strict=True)]

    def _make_private(self, positions: list[int]) -> None:
        if self._replace is None:
            raise ValueError(
                f"Gradient {positions[0]} cannot be changed in place: it is read-only, broadcast, "
                "or overlaps another gradient. Pass a copy of it."
            )
        for i in positions:
            self._grads[i] = self._replace(i)
            self._table.put(i, span_of(self._grads[i], i))

    def _wrote(self, positions: list[int]) -> None:
        """Told which gradients a write has changed."""

    def _unalias(self, write: Callable[..., Hashable | None], *arguments: Any) -> list[int]:
        """Copy what cannot be written in place. Return the positions that others' writes cover."""
        aliased = self._table.aliased()
        if not aliased:
            return aliased
        spans = {i: Span(*self._table.span(i)) for i in aliased}
        copies, twins = sharing.plan(spans, lambda i: write(i, *arguments))
        if copies:
            self._make_private(copies)
        if twins:
            self._wrote(twins)
        return twins

    def _finish(self, changed: list[int], twins: list[int]) -> bool:
        if twins:
            self._table.forget()
        self._wrote(changed)
        return bool(changed)

    def _left_out(self, selected: Sequence[bool]) -> list[int]:
        return [i for i, on in zip(range(len(self._grads)), selected, strict=True) if not on]

    def _present(self, units: Sequence[Units | None]) -> list[Units | None]:
        return [None if g is None else u for g, u in zip(self._grads, units, strict=True)]


def _vectors(first: Factor, second: Factor, length: int) -> tuple[np.ndarray, np.ndarray]:
    both = np.empty((2, length))
    both[0], both[1] = first, second
    return both[0], both[1]


def _scaling(i: int, first: Any, second: Any) -> Hashable | None:
    pair = (first, second) if type(first) is float else (first[i], second[i])
    return None if pair == (1, 1) else np.array(pair).tobytes()  # as bytes, NaN equals NaN


def _selection(i: int, selected: Sequence[bool] | None) -> Hashable | None:
    return True if selected is None or selected[i] else None
