"""The `triton` engine: a fixed number of launches for each dtype, however many tensors there are.

AGC, and writes to a gradient with gaps between its elements, use torch's operations as `foreach`
does.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.graph import increment_version

from gradclip._rules.namespace import Array
from gradclip.torch._device import kernels
from gradclip.torch._device.foreach import MOST_PLAIN_ORDER, ForeachGradients
from gradclip.torch._device.groups import Group, Write
from gradclip.torch._device.namespace import namespace_of
from gradclip.torch._device.traits import is_lasting, move, upload

# Not tuned on a GPU: `benchmarks/gpu.py --tune` tries others. A thread loads 64 bytes of float32.
CHUNK, BLOCK, WARPS = 16384, 2048, 4
_JOIN_BLOCK = 512
_MOST_TABLES = 32

_TYPES = {
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.float32: tl.float32,
    torch.float64: tl.float64,
}


def is_interpreted() -> bool:
    """TRITON_INTERPRET=1 runs the kernels in NumPy, on the CPU, for tests."""
    return not isinstance(kernels.write_chunks, triton.JITFunction)


def check_machine() -> None:
    if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 6):
        raise ImportError(
            f"engine='triton' needs Triton 3.6 or later, but found {triton.__version__}. Upgrade "
            "it, or use engine='auto'."
        )
    if not (is_interpreted() or torch.cuda.is_available()):
        raise RuntimeError("engine='triton' needs a CUDA GPU, and torch sees none. Use 'auto'.")


class Table(NamedTuple):
    rows: Tensor
    owners: Tensor
    split: int
    """How many tensors have several chunks. Their rows come first."""


class TritonGradients(ForeachGradients):
    def __init__(self, grads: Sequence[Tensor | None], params: Sequence[Tensor] | None) -> None:
        super().__init__(grads, params)
        self._tables: dict[int, tuple[Group, Table]] = {}
        for group in self._groups.for_reading():
            _check(group)

    def can_fold(self) -> bool:
        return False  # the optimizer would write every gradient back, even within the limit

    @property
    def factor_dtype(self) -> torch.dtype:
        return torch.float64

    # Measuring

    def _sums_safely(self, group: Group, p: float) -> bool:
        return p == math.inf or (group.dtype is not torch.float64 and p <= MOST_PLAIN_ORDER)

    def _each(self, groups: list[Group], p: float) -> Tensor:
        return self._results(groups, p, split=False)

    def _largest_and_ratios(self, groups: list[Group], p: float) -> tuple[Tensor, ...]:
        return self._results(groups, p, split=True).unbind(1)

    def _results(self, groups: list[Group], p: float, *, split: bool) -> Tensor:
        count, home = len(self._groups.grads), self.xp.device
        devices = dict.fromkeys([home, *(group.device for group in groups)])
        filled = len(devices) == 1 and sum(len(group.positions) for group in groups) == count
        make, shape = torch.empty if filled else torch.zeros, (count, 2) if split else (count,)
        results = {device: make(shape, dtype=torch.float64, device=device) for device in devices}
        settings = {"P": 0 if p == math.inf else p, "SPLIT": split, "CHUNK": CHUNK}
        for group in groups:
            if not group.plain:
                group = group._replace(tensors=[tensor.clone() for tensor in group.tensors])
            (rows, owners, several), into = self._table(group), results[group.device]
            partials = into.new_empty(2 * len(owners))
            arguments = rows, owners, partials, into
            launch(kernels.measure_chunks, len(owners), arguments, settings | _sizes(group))
            if several:
                joining = settings | {"BLOCK": _JOIN_BLOCK}
                launch(kernels.join_chunks, several, (rows, partials, into), joining)
        return functools.reduce(torch.add, [move(found, home) for found in results.values()])

    # Writing

    def _scaled_groups(self, write: Write | None) -> list[Group]:
        # The kernel passes over a factor of 1, so one table serves whichever tensors are clipped.
        return super()._scaled_groups(write if self._groups.is_aliased() else None)

    def _scale(self, group: Group, first: Array, second: Array) -> None:
        if not group.plain:
            return super()._scale(group, first, second)
        factors = [_operand(x, torch.float64, group.device) for x in (first, second)]
        if factors[0].shape != factors[1].shape:
            factors = [x.contiguous() for x in torch.broadcast_tensors(*factors)]
        return self._write(group, kernels.SCALE, *factors)

    def _clamp(self, group: Group, low: Array, high: Array, measure: bool) -> Tensor | None:
        if not group.plain:
            return super()._clamp(group, low, high, measure)
        flag = (torch.zeros if measure else torch.empty)((), dtype=torch.int8, device=group.device)
        bounds = [_operand(x, group.dtype, group.device) for x in (low, high)]
        self._write(group, kernels.CLAMP, *bounds, flag)
        return flag.view(torch.bool) if measure else None

    def _zero_nonfinite(self, group: Group) -> None:
        if not group.plain:
            return super()._zero_nonfinite(group)
        unused = _operand(0.0, torch.float64, group.device)
        return self._write(group, kernels.ZERO, unused, unused)

    def _write(self, group: Group, kind: Any, *operands: Tensor) -> None:
        rows, owners, _ = self._table(group)
        first, second, flag = (*operands, None)[:3]
        settings = {"KIND": kind.value, "EACH": first.ndim > 0, "CHUNK": CHUNK}  # type: ignore[union-attr]
        arguments = rows, owners, first, second, flag
        launch(kernels.write_chunks, len(owners), arguments, settings | _sizes(group))
        increment_version(group.tensors)

    def _table(self, group: Group) -> Table:
        if id(group) not in self._tables:
            tensors = group.tensors
            columns = map(Tensor.data_ptr, tensors), map(Tensor.numel, tensors), group.positions
            build = _build if is_lasting(group.device) else _build.__wrapped__
            self._tables[id(group)] = group, build(group.device, CHUNK, *map(tuple, columns))
        return self._tables[id(group)][1]


@functools.lru_cache(_MOST_TABLES)
def _build(device: torch.device, chunk: int, *columns: tuple[int, ...]) -> Table:
    """Tables are known by the addresses in them, so gradients that have moved get a new one.

    A CUDA graph builds its own on every replay, as one from here may be dropped.
    """
    rows = np.array([*columns, columns[0]], dtype=np.int64).T
    rows = rows[np.argsort(rows[:, 1] <= chunk, kind="stable")]
    counts = -(-rows[:, 1] // chunk)
    rows[:, 3] = np.cumsum(counts) - counts
    table = upload(rows.ravel(), torch.int64, device)
    chunks = torch.arange(int(counts.sum()), device=device)
    firsts = table.view(-1, 4).select(1, 3).clone()
    owners = torch.searchsorted(firsts, chunks, right=True, out_int32=True).sub_(1)
    return Table(table, owners, int((counts > 1).sum()))


def launch(kernel: Any, programs: int, arguments: Sequence[Any], settings: dict[str, Any]) -> None:
    device = arguments[0].device
    on_gpu = device.type == "cuda"
    with torch.cuda.device(device) if on_gpu else np.errstate(all="ignore"):
        kernel[(programs,)](*arguments, **settings, num_warps=WARPS)


def _sizes(group: Group) -> dict[str, Any]:
    wide = tl.float64 if group.dtype is torch.float64 else tl.float32
    return {"DTYPE": _TYPES[group.dtype], "WIDE": wide, "BLOCK": BLOCK}


def _operand(value: Array, dtype: torch.dtype, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        return move(value.to(dtype), device)
    if np.ndim(value):
        return upload(value, dtype, device)
    return namespace_of(device).constant(float(value), dtype)


def _check(group: Group) -> None:
    kinds = {*map(type, group.tensors)} - {Tensor, torch.nn.Parameter}
    wanted = "cpu" if is_interpreted() else "cuda"
    if kinds or group.device.type != wanted:
        found = f"is a {kinds.pop().__name__}" if kinds else f"is on {group.device}"
        raise RuntimeError(
            f"engine='triton' takes only plain tensors on {wanted}, but a gradient {found}. "
            "Nothing was clipped. Use engine='auto', which takes any."
        )
