"""The backend over immutable arrays, which JAX, TensorFlow and Keras share.

A write replaces an array with a new one, and keeps it wide. `finish` rounds, once.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from gradclip._core.backend import Units
from gradclip._core.plan import Plan
from gradclip._core.state import State
from gradclip._rules.namespace import Array
from gradclip._rules.norms import Scale, shrink
from gradclip._traced import norms
from gradclip._traced.ops import Ops, Parts


class TracedBackend:
    """Implements `Backend`, with `Units` that count axes. `weights` are needed only by AGC."""

    def __init__(
        self, xp: Ops, grads: Sequence[Array | None], weights: Sequence[Array | None] = ()
    ) -> None:
        self.xp, self.grads, self.weights = xp, grads, weights
        self.dtypes: dict[int, Any] = {}
        self.now: dict[int, Parts] = {}
        self.rows: dict[int, Array] = {}
        for index, grad in enumerate(grads):
            if grad is None:
                continue
            values, rows = xp.stored(grad)
            if _is_empty(values):
                continue
            parts = xp.parts(values)
            self.dtypes[index] = parts[0].dtype
            if rows is not None:
                parts, self.rows[index] = xp.merged([xp.cast(x, xp.dtype) for x in parts], rows)
            self.now[index] = parts

    def measure(self, orders: Sequence[float]) -> list[norms.Measured]:
        tensors = [self.now.get(index) for index in range(len(self.grads))]
        return [norms.tensor_norms(self.xp, tensors, p) for p in orders]

    def scale(self, first: Array, second: Array) -> None:
        if self.now:
            self.now = self._scaled(first, second, narrow=False)

    def clamp(self, low: Array, high: Array, selected: Sequence[bool] | None) -> Array:
        xp, changed = self.xp, [self.xp.flags(False)]

        def clamped(x: Array) -> Array:
            below, above = x < low, x > high
            changed.append(xp.any(below | above))
            new = xp.where(below, low, xp.where(above, high, x))
            return xp.where(changed[-1], new, x) if xp.in_place else new  # see `_scaled`

        for index in self.now:
            if selected is None or selected[index]:
                self._write(index, clamped)
        return xp.any(xp.stack(changed))

    def zero_nonfinite(self) -> None:
        xp = self.xp
        for index, parts in self.now.items():
            wide = [xp.cast(x, xp.dtype) for x in parts]
            finite = xp.isfinite(wide[0]) & xp.isfinite(wide[-1])
            self.now[index] = tuple(xp.where(finite, x, 0.0) for x in wide)

    def measure_units(self, units: Sequence[Units | None]) -> tuple[Array, Array, Array]:
        xp, found = self.xp, self._units(units)
        if not found:
            return xp.array([0.0]), xp.array([0.0]), xp.number(1.0)
        lengths = [layout.count for layout in found.values()]
        of_grads = [partial(u.squares, self.now[i], self.rows.get(i)) for i, u in found.items()]
        of_weights = [partial(u.squares, xp.parts(self.weights[i]), None) for i, u in found.items()]
        grads, _, unit = norms.block_norms(xp, of_grads, lengths)
        weights, _, weight_unit = norms.block_norms(xp, of_weights, lengths)
        return grads, weights * weight_unit, unit

    def scale_units(self, units: Sequence[Units | None], first: Array, second: Array) -> None:
        found = self._units(units)
        lengths = [layout.count for layout in found.values()]
        stages = zip(norms.split(first, lengths), norms.split(second, lengths), strict=True)
        for (index, layout), stage in zip(found.items(), stages, strict=True):
            one, two = (layout.spread(factors, self.rows.get(index)) for factors in stage)
            self._write(index, partial(self._times, first=one, second=two))

    def finish(self, scale: Scale | None, zero: Array = None) -> list[Array | None]:
        """The gradients in their own dtypes, times the last scale, or zeros where `zero` holds."""
        xp = self.xp
        if not self.now:
            return list(self.grads)
        done = self._rounded() if scale is None else self._scaled(*scale.pair(xp), narrow=True)

        def zeroed() -> dict[int, Parts]:
            return {i: tuple(xp.where(zero, 0.0, x) for x in parts) for i, parts in done.items()}

        if zero is not None:
            done = zeroed() if xp.fuses else xp.cond(zero, zeroed, lambda: done)
        whole = {i: x[0] if len(x) == 1 else xp.joined(*x) for i, x in done.items()}
        whole |= {i: xp.sparse(whole[i], rows, self.grads[i]) for i, rows in self.rows.items()}
        return [whole.get(index, grad) for index, grad in enumerate(self.grads)]

    def _write(self, index: int, change: Callable[[Array], Array]) -> None:
        self.now[index] = tuple(change(self.xp.cast(x, self.xp.dtype)) for x in self.now[index])

    def _rounded(self, narrow: bool = True) -> dict[int, Parts]:
        return {
            index: tuple(self.xp.cast(x, self._dtype(index, narrow)) for x in parts)
            for index, parts in self.now.items()
        }

    def _dtype(self, index: int, narrow: bool) -> Any:
        return self.dtypes[index] if narrow else self.xp.dtype

    def _scaled(self, first: Array, second: Array, *, narrow: bool) -> dict[int, Parts]:
        xp, count = self.xp, len(self.grads)
        ones, twos = (xp.unstack(x) if len(x.shape) else [x] * count for x in (first, second))
        whole = first >= 1

        def each(times: Callable[[Array, int], Array]) -> dict[int, Parts]:
            return {
                i: tuple(xp.cast(times(xp.cast(x, xp.dtype), i), self._dtype(i, narrow)) for x in t)
                for i, t in self.now.items()
            }

        def twice() -> dict[int, Parts]:
            return each(lambda x, i: xp.multiply(xp.multiply(x, ones[i]), twos[i]))

        def apart() -> dict[int, Parts]:
            return each(lambda x, i: self._times(x, ones[i], twos[i]))

        def once() -> dict[int, Parts]:
            return each(lambda x, i: xp.multiply(x, ones[i]))

        if not xp.fuses:
            passes = xp.integer(xp.any(xp.logical_not(whole))) + xp.integer(xp.any(second < 1))
            return xp.switch(passes, [partial(self._rounded, narrow), once, apart])
        if not xp.in_place:
            return twice()
        # XLA does not write a tensor that is selected whole. Nor does it then flush subnormals.
        kept = xp.unstack(whole) if len(whole.shape) else [whole] * count
        old, new = self._rounded(narrow), twice()
        return {i: tuple(map(partial(xp.where, kept[i]), old[i], new[i])) for i in old}

    def _times(self, x: Array, first: Array, second: Array) -> Array:
        """The selects also stop TensorFlow's graph optimizer from multiplying the two first."""
        x = self.xp.where(first >= 1, x, x * first)
        return self.xp.where(second < 1, x * second, x)

    def _units(self, units: Sequence[Units | None]) -> "dict[int, _Units]":
        return {
            index: _Units(self.xp, tuple(weight.shape), own)
            for index, (weight, own) in enumerate(zip(self.weights, units, strict=True))
            if own is not None and weight is not None and index in self.now
        }


class _Units:
    """Converts between a tensor and a vector with an entry for each of its units."""

    def __init__(self, xp: Ops, shape: tuple[int, ...], units: Units) -> None:
        axis, span = units
        kept = () if axis is None else range(axis, axis + span)
        self.xp, self.by_row = xp, axis == 0
        self.summed = tuple(i for i in range(len(shape)) if i not in kept)
        self.shape = tuple(size if i in kept else 1 for i, size in enumerate(shape))
        self.count = math.prod(self.shape)

    def spread(self, vector: Array, rows: Array) -> Array:
        spread = self.xp.reshape(vector, self.shape)
        return self.xp.gather(spread, rows) if self.by_row and rows is not None else spread

    def squares(self, parts: Parts, rows: Array, rescalers: Array) -> Array:
        xp = self.xp
        rescalers = None if rescalers is None else self.spread(rescalers, rows)
        sums = norms.squares_along(xp, parts, rescalers, self.summed)
        if self.by_row and rows is not None:
            sums = xp.scatter(sums, rows, self.shape[0])
        return xp.reshape(sums, (self.count,))


def limits_at(xp: Ops, plan: Plan, state: State, epoch: Array) -> list[Array]:
    """`Plan.limits`, with each checked to be a scalar."""
    limits = plan.limits(xp, xp.clock(state.step) if plan._computed else state.step, epoch)
    for rule, limit in zip(plan.rules, limits, strict=True):
        if limit is not None and len(limit.shape):
            raise ValueError(
                f"The schedule of {rule!r} must return one number, but returned an array of shape "
                f"{tuple(limit.shape)}."
            )
    return limits


def global_clip(xp: Ops, total: Array, unit: Array, limit: Array) -> Scale:
    """The scale of a drop-in. A NaN norm gives NaN, and so does a traced limit that is negative."""
    sound = (limit >= 0) & (total >= 0) & (xp.isfinite(total) | xp.isfinite(limit))
    return shrink(xp, limit, total, unit).where(xp, sound, Scale(math.nan, math.nan))


def _is_empty(x: Array) -> bool:
    return getattr(x.shape, "rank", 0) is not None and 0 in tuple(x.shape)
