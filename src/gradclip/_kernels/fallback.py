"""The native `Table` over again in NumPy, for installs that had no compiler."""

import functools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from decimal import MAX_EMAX, MIN_EMIN, Context, Decimal, localcontext
from itertools import accumulate
from typing import Any, TypeVar, cast

import numpy as np

from gradclip._kernels import sharing
from gradclip._kernels.elements import Elements, cuts
from gradclip._kernels.spans import Span, Units, span_of, spans_of

# Partial norms are decimals, which neither overflow nor lose a float64's last bit.
_EXACT = Context(prec=34, Emax=MAX_EMAX, Emin=MIN_EMIN, traps=[])
_LARGEST = Decimal(sys.float_info.max)
_Method = TypeVar("_Method", bound=Callable[..., Any])


def _quiet(method: _Method) -> _Method:
    @functools.wraps(method)
    def wrapped(*arguments: Any) -> Any:
        with np.errstate(all="ignore"), localcontext(_EXACT):
            return method(*arguments)

    return cast(_Method, wrapped)


def attributes(owners: list[Any], name: str) -> list[Any] | None:
    if len(set(map(id, owners))) < len(owners):
        return None
    return [getattr(owner, name) for owner in owners]


def classes(items: list[Any]) -> set[type]:
    return set(map(type, items))


class Table:
    """See `_native.pyi`. It runs on one thread, and keeps no norms between calls."""

    def __init__(self, items: Sequence[Any], threads: int, openmp: bool) -> None:
        self._tensors = [span and Elements(span) for span in spans_of(items)]

    @property
    def wide(self) -> bool:
        return any(tensor.dtype == "float64" for _, tensor in self._others([]))

    def span(self, position: int) -> Span | None:
        tensor = self._tensors[position]
        return tensor.span if tensor else None

    def put(self, position: int, item: Any) -> None:
        span = span_of(item, position)
        self._tensors[position] = Elements(span) if span else None

    def forget(self) -> None:
        pass

    def aliased(self) -> list[int]:
        spans = {i: tensor.span for i, tensor in self._others([]) if tensor.stored.size}
        return [
            i
            for cluster in sharing.clusters(spans)
            for i in cluster
            if len(cluster) > 1 or not spans[i].writable or spans[i].may_repeat()
        ]

    @_quiet
    def measure(self, orders: Sequence[float]) -> list[tuple[np.ndarray, float, float]]:
        if not all(p > 0 for p in orders):
            raise ValueError("The order of a norm must be above 0.")
        results = []
        for p in orders:
            each = [_norm(tensor, p) if tensor else Decimal(0) for tensor in self._tensors]
            multiplier = _multiplier(_join([norm for norm in each if norm.is_finite()], p))
            floats = np.array([_in_multiples(norm, multiplier) for norm in each], dtype=float)
            results.append((floats, _in_multiples(_join(each, p), multiplier), multiplier))
        return results

    def total(self, order: float) -> tuple[float, float]:
        return self.measure([order])[0][1:]

    @_quiet
    def scale(self, first: Any, second: Any, left_out: list[int]) -> list[int]:
        firsts, seconds, _ = np.broadcast_arrays(first, second, np.empty(len(self._tensors)))
        scaled = [(i, t) for i, t in self._others(left_out) if (firsts[i], seconds[i]) != (1, 1)]
        for i, tensor in scaled:
            for block in tensor.blocks():
                block[...] = tensor.times(block, firsts[i], seconds[i])
        return [i for i, _ in scaled]

    @_quiet
    def clamp(self, low: float, high: float, left_out: list[int], measure: bool) -> list[int]:
        return [i for i, tensor in self._others(left_out) if _clamp(tensor, low, high)]

    @_quiet
    def zero_nonfinite(self, left_out: list[int]) -> list[int]:
        return [i for i, tensor in self._others(left_out) if _zero_nonfinite(tensor)]

    def unit_starts(self, units: Sequence[Units | None]) -> list[int]:
        pairs = zip(self._tensors, units, strict=True)
        return [0, *accumulate(t.span.unit_count(u) if t and u else 0 for t, u in pairs)]

    @_quiet
    def measure_units(self, units: Sequence[Units | None]) -> tuple[np.ndarray, float]:
        starts = self.unit_starts(units)
        norms, shifts = np.zeros(starts[-1]), np.zeros(starts[-1], dtype=np.int32)
        for _, tensor, slab, own in self._slabs(units, starts, []):
            norms[own], shifts[own] = _unit_norms(tensor, slab)
        exponents = (np.frexp(norms)[1] + shifts)[np.isfinite(norms)]
        excess = int(exponents.max(initial=0)) - 1024
        excess = excess + 1 if excess > 0 else 0
        return np.ldexp(norms, shifts - excess), 2.0**excess

    @_quiet
    def scale_units(
        self, units: Sequence[Units | None], first: Any, second: Any, left_out: list[int]
    ) -> list[int]:
        written = set()
        for i, tensor, slab, own in self._slabs(units, self.unit_starts(units), left_out):
            firsts, seconds = _column(first[own], slab), _column(second[own], slab)
            for index in cuts(slab.shape):
                a, b, block = firsts[index[0]], seconds[index[0]], slab[index]
                if (changes := (a != 1) | (b != 1)).any():
                    np.copyto(block, tensor.times(block, a, b), where=changes)
                    written.add(i)
        return sorted(written)

    def _others(self, left_out: list[int]) -> list[tuple[int, Elements]]:
        skipped = set(left_out)
        return [(i, t) for i, t in enumerate(self._tensors) if t and i not in skipped]

    def _slabs(
        self, units: Sequence[Units | None], starts: list[int], left_out: list[int]
    ) -> Iterator[tuple[int, Elements, np.ndarray, slice]]:
        """Each group of units, as an array whose first axis runs over them."""
        for i, tensor in self._others(left_out):
            if (division := units[i]) is None:
                continue
            axis, groups = division
            if axis is None:
                slabs = [tensor.stored[None]]
            else:
                axis %= len(tensor.span.shape)
                slabs = [np.moveaxis(part, axis, 0) for part in np.split(tensor.stored, groups)]
            for group, slab in enumerate(slabs):
                start = starts[i] + group * len(slab)
                yield i, tensor, slab, slice(start, start + len(slab))


def _norm(tensor: Elements, p: float) -> Decimal:
    return _join([_block_norm(tensor, tensor.read(block), p) for block in tensor.blocks()], p)


def _block_norm(tensor: Elements, x: np.ndarray, p: float) -> Decimal:
    if p == 2 and tensor.dtype != "float64":
        return Decimal(float(np.square(x, out=x).sum())).sqrt()
    largest = float(np.abs(x, out=x).max())
    if not 0 < largest < math.inf:
        return Decimal(largest)
    # Below order 1 even the least element counts, so none may be scaled away.
    shift = math.frexp(largest)[1] if p >= 1 or largest < 1 else int(largest > 2.0**1023)
    x = np.ldexp(x, -shift).astype(np.longdouble if tensor.dtype == "float64" else float)
    if tensor.paired and p != 2:
        x = np.hypot(x[..., 0], x[..., 1])
    peak = x.max()
    norm = _decimal(peak) * Decimal(2) ** shift
    if p == math.inf:
        return norm
    powers = (x / peak) ** p if p >= 1 else x**p / peak**p
    return norm * _decimal(powers.sum()) ** (1 / Decimal(p))


def _decimal(x: Any) -> Decimal:
    return Decimal(float(x)) + Decimal(float(x - float(x)))


def _join(norms: list[Decimal], p: float) -> Decimal:
    """The norm of a whole, from those of its parts."""
    if any(norm.is_nan() for norm in norms):
        return Decimal("nan")
    largest = max(norms, default=Decimal(0))
    if p == math.inf or len(norms) == 1 or not 0 < largest < Decimal("inf"):
        return largest
    powers = sum(((norm / largest) ** Decimal(p) for norm in norms), Decimal(0))
    return largest * (powers.sqrt() if p == 2 else powers ** (1 / Decimal(p)))


def _multiplier(total: Decimal) -> float:
    if math.isfinite(total):
        return 1.0
    return 2.0 ** math.ceil(min(float((total / _LARGEST).ln()) / math.log(2) + 1, 1023))


def _in_multiples(norm: Decimal, multiplier: float) -> float:
    return float(min(norm / Decimal(multiplier), _LARGEST) if norm.is_finite() else norm)


def _clamp(tensor: Elements, low: float, high: float) -> bool:
    low, high, changed = tensor.bound(low), tensor.bound(high), False
    for block in tensor.blocks():
        x = tensor.read(block)
        if (outside := (x < low) | (x > high)).any():
            np.copyto(block, tensor.round(np.where(x < low, low, high)), where=outside)
            changed = True
    return changed


def _zero_nonfinite(tensor: Elements) -> bool:
    changed = False
    for block in tensor.blocks():
        if (bad := ~np.isfinite(tensor.read(block))).any():
            block[bad] = 0
            changed = True
    return changed


def _unit_norms(tensor: Elements, slab: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Norms, and the powers of two that they are in multiples of."""
    others = tuple(range(1, slab.ndim))
    largest = np.zeros(len(slab))
    wide = tensor.dtype == "float64"  # no other type's squares can leave float64's range
    for index in cuts(slab.shape) if wide else ():
        largest[index[0]] = np.fmax(largest[index[0]], np.abs(slab[index]).max(others))
    shifts = np.frexp(largest)[1]
    sums = np.zeros(len(slab), np.longdouble if wide else float)
    for index in cuts(slab.shape):
        x = tensor.read(slab[index])
        if wide:
            x = np.ldexp(x, -_column(shifts[index[0]], slab)).astype(np.longdouble)
        sums[index[0]] += np.square(x, out=x).sum(others)
    return np.sqrt(sums), shifts


def _column(vector: np.ndarray, slab: np.ndarray) -> np.ndarray:
    return vector.reshape(-1, *[1] * (slab.ndim - 1))
