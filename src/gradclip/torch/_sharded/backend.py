"""The core's Backend across ranks: an engine works on the shards, and their norms are reduced."""

import enum
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradclip._core.backend import Backend, Units
from gradclip._rules.namespace import Array
from gradclip.torch._device.traits import move
from gradclip.torch._engines import open_gradients
from gradclip.torch._sharded.messages import Codec, Measured, Narrow, blank, codec_for, from_message
from gradclip.torch._sharded.route import Reduction, route
from gradclip.torch._sharded.shards import Shards
from gradclip.torch._sharded.units import CutUnits


class Signal(enum.IntEnum):
    """What one rank tells all the others, in the message that carries its norms."""

    CHANGED = 0  # a write changed an element
    OVERFLOWED = 1  # a GradScaler found inf
    FAILED = 2  # it is about to raise
    REGROUPED = 3  # its parameters are no longer those that the other ranks were told of


_SIGNALS = len(Signal)


class Split(NamedTuple):
    """Where this rank's tensors stand among those of all the ranks in `split_over`."""

    reduction: Reduction
    """Its positions are in that longer list."""
    length: int
    device_type: str
    """Where every rank sends from. A group may have a different library for each type."""
    eager: bool
    """Whether all decide on the host. Those that do not would make more collectives."""
    wide: bool


class ShardedGradients(Backend):
    """Every rank must make the same calls. Only measuring communicates."""

    def __init__(self, shards: Shards, engine: str = "auto", split: Split | None = None) -> None:
        if engine == "auto" and split is not None and not split.eager:
            engine = "foreach"
        self._shards, self._engine, self._split = shards, engine, split
        self._labels: Sequence[int] | None = None
        self._split_ranks = frozenset() if split is None else split.reduction.axis.ranks
        self._open()
        self.xp = self.local.xp
        self._orders: Sequence[float] = (2.0,)
        self._kept: list[Measured] | None = None
        self._marks: Array = None

    # Measuring

    def measure(self, orders: Sequence[float], **signals: Array) -> list[Measured]:
        if self._kept is None or orders != self._orders:
            self._orders = orders
            self._kept = self._exchange(self._measure_locally(orders), signals)
        return self._kept

    def total(self, order: float) -> tuple[Array, Array]:
        """One reduction sends a single norm, so ranks may list different tensors."""
        self._orders, reductions = (order,), self._route()
        if len(reductions) != 1:
            return self.measure(self._orders)[0][1:]
        xp, (reduction,) = self.xp, reductions
        ((each, total, multiplier),) = self._measure_locally(self._orders)
        if False in reduction.counted:
            each = _counted(each, xp.flags(reduction.counted))
            narrow = isinstance(self._codec(), Narrow)
            total = torch.linalg.vector_norm(each) if narrow else xp.norm(each, order)
        each = np.array([total]) if xp.eager else total.view(1)
        alone = Reduction(reduction.axis, [True], None)
        return self._send([(each, total, multiplier)], {}, [alone], [])[0][1:]

    def anywhere(self, changed: Array) -> Array:
        """Whether a write changed an element on any rank. The new norms share the collective."""
        self._kept = None
        self.measure(self._orders, changed=changed)
        return self.heard(Signal.CHANGED)

    def heard(self, signal: Signal) -> Array:
        mark = self._marks[signal - _SIGNALS] > 0
        return bool(mark) if self.xp.eager else mark

    def presence(self) -> Any:
        """For each tensor, whether any rank had a gradient when it was last measured."""
        marks = self._marks[:-_SIGNALS]
        return (marks > 0).tolist() if self.xp.eager else _LateMarks(marks)

    def found_inf(self, own: Tensor | None) -> Array:
        """A GradScaler's verdict, which each rank reached from its own gradients, made common."""
        listens = own is not None or self.xp.eager or self._split is not None
        return self.heard(Signal.OVERFLOWED) if listens else None

    def check(self) -> None:
        """Raise what `Shards` or an engine found, once no rank is left waiting."""
        if self._shards.fault is not None:
            raise self._shards.fault

    def _measure_locally(self, orders: Sequence[float]) -> Sequence[Measured]:
        if self._split is None and any(x.elsewhere for x in set(self._shards.layouts)):
            self._shards.fault = ValueError(_ELSEWHERE)
        return self.local.measure(orders)

    def _codec(self) -> Codec:
        return codec_for(self.xp, self._orders, lambda: (self._split or self).wide)

    def _route(self) -> list[Reduction]:
        return route(tuple(self._shards.layouts), self._split_ranks)

    def _exchange(self, found: Sequence[Measured], signals: dict[str, Array]) -> list[Measured]:
        present = [grad is not None for grad in self._shards.grads]
        return self._send(found, signals, self._route(), present)

    def _send(
        self,
        found: Sequence[Measured],
        signals: dict[str, Array],
        reductions: list[Reduction],
        present: list[bool],
    ) -> list[Measured]:
        xp, codec = self.xp, self._codec()
        with np.errstate(all="ignore"), torch.no_grad():
            message = self._compose(codec, found, present, signals)
            for reduction in reductions:
                message = _reduce(codec, message, reduction)
            if self._split is not None:
                message = _reduce_split(codec, message, self._split)
            self._marks = from_message(xp, message[-1])
            if isinstance(codec, Narrow):  # a signal's NaN, from `_compose`, reaches the total
                self.check()
                return [(x[:-_SIGNALS], *rest) for x, *rest in codec.decode(message[:-1])]
            reduced = codec.decode(message[:-1, :-_SIGNALS])
        self.check()
        if xp.eager:
            if self.heard(Signal.FAILED):
                raise RuntimeError(_FAILED_ELSEWHERE)
            return reduced
        # A device cannot raise without a sync, so the step reads as not finite instead.
        void = self.heard(Signal.FAILED) | self.heard(Signal.REGROUPED)
        return [
            (each, xp.where(void, math.nan, total), multiplier)
            for each, total, multiplier in reduced
        ]

    def _compose(
        self, codec: Codec, found: Sequence[Measured], present: list[bool], signals: dict[str, Any]
    ) -> Tensor:
        xp, count = self.xp, len(found[0][0])
        message = blank(xp, codec.rows + 1, count + _SIGNALS)
        cells = from_message(xp, message)
        for k, row in enumerate([*codec.encode(found), xp.flags(present) if present else 0.0]):
            if not (isinstance(row, float) and row == 0):
                _put(cells[k, :count], row)
        for name, value in {**signals, "failed": self._shards.fault is not None}.items():
            if value is not False:
                at = count + Signal[name.upper()]
                _put(cells[-1, at : at + 1], value)
                if name in ("failed", "regrouped"):
                    _put(cells[1, at : at + 1], math.nan)
        return message

    # Writing

    def scale(self, first: Array, second: Array) -> None:
        if self._labels is not None:
            self.local.share_factors(self._own_items(self._labels))
        self.local.scale(self._own(first), self._own(second))
        self._wrote()

    def shrink(self, limit: float, total: Array, multiplier: Array, *, gated: bool = False) -> bool:
        if done := self.local.shrink(limit, total, multiplier, gated=gated):
            self._wrote()
        return done

    def share_factors(self, labels: Sequence[int]) -> None:
        self._labels = labels

    def device_norm(self, total: Tensor, multiplier: Array) -> Tensor:
        dtype = torch.float64 if self.wide else torch.float32
        return self.local.xp.norm_as(total, multiplier, dtype)

    def clamp(
        self, low: Array, high: Array, selected: Sequence[bool] | None, *, measure: bool = True
    ) -> Array:
        own = None if selected is None else self._own_items(selected)
        changed = self.local.clamp(low, high, own, measure=measure)
        self._wrote()
        return changed

    def zero_nonfinite(self) -> None:
        self.local.zero_nonfinite()
        self._wrote()

    def measure_units(self, units: Sequence[Units | None]) -> Measured:
        """The units of which this rank holds a part, each with the norm of the whole unit."""
        self._units = CutUnits(self._shards, self._own_items(units), self.xp, self._engine)
        return self._units.measure()

    def scale_units(self, units: Sequence[Units | None], first: Array, second: Array) -> None:
        self._units.scale(first, second)
        self._open()  # it has not seen that write, and may have kept norms

    def can_fold(self) -> bool:
        return self.local.can_fold()

    @property
    def factor_dtype(self) -> Any:
        return self.local.factor_dtype

    @functools.cached_property
    def wide(self) -> bool:
        return self._shards.is_wide()

    def _open(self) -> None:
        self._kept = None
        try:
            self.local: Any = self._engine_on(self._shards.grads)
        except (TypeError, RuntimeError) as error:
            self._shards.fault = error
            self.local = self._engine_on([None] * len(self._shards.grads))

    def _engine_on(self, grads: list[Tensor | None]) -> Any:
        if grads and all(grad is None for grad in grads):  # get the engine that other ranks get
            param = self._shards.owners[0]
            grads = [torch.empty(0, dtype=torch.float32, device=param.device), *grads[1:]]
        self._owners = _Owners(grads)
        return open_gradients(grads, self._owners, self._engine)  # type: ignore[arg-type]

    def _wrote(self) -> None:
        self._kept = None
        for position, copy in self._owners.replaced():
            self._shards.replace(position, copy)

    def _own(self, factor: Array) -> Array:
        if self._split is None or not getattr(factor, "ndim", 0):
            return factor
        if isinstance(factor, Tensor):
            return factor.index_select(0, _slots(self._split, factor.device)[:-_SIGNALS])
        return factor[self._split.reduction.positions]

    def _own_items(self, items: Sequence[Any]) -> Sequence[Any]:
        if self._split is None:
            return items
        return [items[i] for i in self._split.reduction.positions or ()]


_ELSEWHERE = (
    "This rank holds a DTensor whose mesh leaves it out, so its norm would miss that tensor. "
    "Nothing was clipped. Pass split_over= to Clipper or attach, with a group across the meshes."
)
_FAILED_ELSEWHERE = (
    "Another rank could not measure its gradients, and has raised an error that says why. "
    "Nothing was clipped."
)


def _put(cells: Any, value: Array) -> None:
    if isinstance(cells, np.ndarray):
        cells[:] = bool(value) if isinstance(value, Tensor) else value
    elif isinstance(value, Tensor):
        cells.copy_(value)
    else:
        cells.fill_(value)  # assigning a number would wait for the device


def _reduce(codec: Codec, message: Tensor, reduction: Reduction) -> Tensor:
    if reduction.positions is None:
        return codec.reduce(_own_share(message, reduction), reduction.axis)
    width = message.shape[1]
    columns = reduction.columns(range(width - _SIGNALS, width), message.device)
    part = _own_share(message.index_select(1, columns), reduction)
    return message.index_copy_(1, columns, codec.reduce(part, reduction.axis))


def _reduce_split(codec: Codec, message: Tensor, split: Split) -> Tensor:
    whole = message.new_zeros(len(message), split.length + _SIGNALS)
    if split.reduction.positions is None:  # it has regrouped, and so has only that to say
        whole[:, -_SIGNALS:] = message[:, -_SIGNALS:]
    else:
        whole.index_copy_(1, _slots(split, message.device), _own_share(message, split.reduction))
    sent = whole if whole.device.type == split.device_type else whole.to(split.device_type)
    return move(codec.reduce(sent, split.reduction.axis), whole.device)


def _slots(split: Split, device: torch.device) -> Tensor:
    return split.reduction.columns(range(split.length, split.length + _SIGNALS), device)


def _own_share(message: Tensor, reduction: Reduction) -> Tensor:
    if False not in reduction.counted:
        return message
    return _counted(message, reduction.mask(_SIGNALS, message.device))


def _counted(norms: Array, counted: Array) -> Array:
    """A replica that another rank speaks for adds nothing, unless it holds NaN or inf."""
    return norms * (counted | (norms == math.inf))


class _Owners:
    """Stands in for the parameters, so that an engine has somewhere to put a replaced gradient."""

    def __init__(self, grads: Sequence[Any]) -> None:
        self._grads = list(grads)
        self._made: dict[int, Tensor] = {}

    def __len__(self) -> int:
        return len(self._grads)

    def __getitem__(self, position: int) -> Tensor | None:
        if self._grads[position] is not None and position not in self._made:
            self._made[position] = self._grads[position].detach()
        return self._made.get(position)

    def replaced(self) -> Iterator[tuple[int, Tensor]]:
        for position, owner in self._made.items():
            if owner.grad is not None:
                yield position, owner.grad
                owner.grad = None


class _LateMarks:
    """Stays on the device until a Report needs it."""

    def __init__(self, marks: Tensor) -> None:
        self._marks = marks

    def __iter__(self) -> Iterator[bool]:
        return iter((self._marks > 0).tolist())

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)
