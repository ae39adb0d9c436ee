"""Finds out which example each row of each tensor belongs to.

Backward is linear, and rounding is symmetric. So if some losses are negated, their examples' rows
of every gradient change sign exactly, in any precision, and the others stay. One pass for each bit
of the examples' indices spells out each row's owner. A row that changes in size is shared.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradclip.torch._device.namespace import to_numpy
from gradclip.torch._device.traits import sum_dtype
from gradclip.torch._per_example.graph import Edge, Graph, Node, differentiate

# The change in a row's size that passes for the noise of atomic additions. An accelerator's
# attention has them, and its 16-bit and TF32 rounding magnifies them.
_CPU_NOISE, _DEVICE_NOISE = 3e-5, 5e-2


class Regular(NamedTuple):
    """Along `axis`, each example in turn has `inner` rows, and that repeats `outer` times."""

    axis: int
    outer: int
    batch: int
    inner: int

    def split(self, tensor: Tensor, axis: int) -> Tensor:
        """The same rows along `axis` of another tensor, with the examples as a new first axis."""
        axis %= tensor.ndim
        blocks = tensor.unflatten(axis, (self.outer, self.batch, self.inner))
        return blocks.movedim(axis + 1, 0).flatten(axis + 1, axis + 2)

    def owners(self, device: Any) -> Tensor:
        rows = torch.arange(self.outer * self.batch * self.inner, device=device)
        return rows // self.inner % self.batch

    def resized(self, size: int, batch: int) -> "Regular | None":
        """The layout for another batch size or length, where only one reading is possible."""
        each, rest = divmod(size, batch)
        if rest == 0 and each == self.outer * self.inner:
            return self._replace(batch=batch)
        if rest or (self.outer == 1) == (self.inner == 1):
            return None
        outer, inner = (1, each) if self.outer == 1 else (each, 1)
        return Regular(self.axis, outer, batch, inner)


class Routed(NamedTuple):
    """Any owner for each row along `axis`. A row with no gradient has the owner −1."""

    axis: int
    batch: int
    each: np.ndarray

    def split(self, tensor: Tensor, axis: int) -> Tensor:
        axis %= tensor.ndim
        rows = [np.flatnonzero(self.each == example) for example in range(self.batch)]
        table = np.full((self.batch, max(1, *map(len, rows))), len(self.each))
        for line, found in zip(table, rows, strict=True):
            line[: len(found)] = found
        zero = tensor.new_zeros((*tensor.shape[:axis], 1, *tensor.shape[axis + 1 :]))
        index = torch.as_tensor(table, device=tensor.device)
        return torch.cat([tensor, zero], axis)[(slice(None),) * axis + (index,)].movedim(axis, 0)

    def owners(self, device: Any) -> Tensor:
        return torch.as_tensor(self.each, device=device)


Layout = Regular | Routed


class Finding(NamedTuple):
    layouts: list[Layout]
    """Every layout that fits, the likeliest first. A shared tensor has none."""
    seen: bool
    """Whether the gradient had any entry that is finite and not 0."""
    stray: bool
    """Whether it had NaN or inf."""


class _Sketch(NamedTuple):
    """For each axis, a number for each row, and which rows are not finite."""

    sums: list[np.ndarray]
    bad: list[np.ndarray]
    noise: float


def find_owners(graph: Graph, seeds: Mapping[Edge, Tensor], batch: int) -> dict[Edge, Finding]:
    """A finding for each tensor that gets a gradient. No gradient is kept longer than usual."""
    sketches: dict[Edge, list[_Sketch]] = {}

    def watch(node: Node, grads: Sequence[Tensor | None], first: int = 0) -> None:
        for nr, grad in enumerate(grads, first):
            if grad is not None:
                sketches.setdefault((node, nr), []).append(_sketch(grad))

    watched = [node for node in graph.nodes if node not in graph.weights]
    upper = {n for n in watched if any(c not in graph.weights for c, _ in graph.inputs[n].values())}
    lowest = [(n, nr) for n in watched if n not in upper for nr in range(len(n._input_metadata))]
    hooks = [node.register_prehook(functools.partial(watch, node)) for node in upper]
    try:
        for bit in [0, *(1 << k for k in range((batch - 1).bit_length()))]:
            signed = {edge: _negated(seed, bit, batch) for edge, seed in seeds.items()}
            for edge, grad in zip(lowest, differentiate(signed, lowest, keep=True), strict=True):
                watch(edge[0], [grad], edge[1])
    finally:
        for hook in hooks:
            hook.remove()
    return {edge: _read(passes, batch) for edge, passes in sketches.items()}


def _negated(seed: Tensor, bit: int, batch: int) -> Tensor:
    chosen = (torch.arange(batch, device=seed.device) & bit).bool()
    later_axes = seed.ndim - 1 - seed.shape.index(batch)
    return torch.where(chosen.view(-1, *[1] * later_axes), -seed, seed)


def _sketch(grad: Tensor) -> _Sketch:
    grad = torch.atleast_1d(grad.to_dense())
    if grad.is_complex():
        grad = grad.real + grad.imag * math.pi
    grad = grad.to(torch.promote_types(grad.dtype, torch.float32)).contiguous()
    sums = _row_sums(grad)
    bad = [np.zeros(size, bool) for size in grad.shape]
    if not all(np.isfinite(x).all() for x in sums):
        bad = [x > 0 for x in _row_sums(grad.isfinite().logical_not().float())]
        sums = _row_sums(grad.nan_to_num(0, 0, 0).to(sum_dtype(grad.device)) / grad.numel())
    return _Sketch(sums, bad, _CPU_NOISE if grad.is_cpu else _DEVICE_NOISE)


def _row_sums(grad: Tensor) -> list[np.ndarray]:
    """Uneven weights keep a softmax's gradient from summing to 0. No random state is touched."""
    sums = []
    for axis, size in enumerate(grad.shape):
        before, after = math.prod(grad.shape[:axis]), math.prod(grad.shape[axis + 1 :])
        rows = grad.view(before * size, after)
        rows = rows @ _uneven(after, grad) if after != 1 else rows
        sums.append(to_numpy(_uneven(before, grad) @ rows.view(before, size)))
    return sums


def _uneven(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, dtype=like.dtype, device=like.device).square_().sin_().add_(2)


def _read(passes: Sequence[_Sketch], batch: int) -> Finding:
    fitting: list[tuple[int, Layout]] = []
    seen, stray = any(x.any() for p in passes for x in p.sums), passes[0].bad[0].any()
    for axis, bad in enumerate(passes[0].bad):
        owners = _owners(np.stack([p.sums[axis] for p in passes]), passes[0].noise)
        if owners is None or owners.max(initial=0) >= batch:
            continue
        for layout in _regular_layouts(axis, owners, batch) if seen or stray else []:
            spoilt = len(set(np.flatnonzero(bad) // layout.inner % batch))
            if seen or spoilt < batch:  # one example's NaN fills a shared tensor's gradient
                fitting.append((spoilt, layout))
        if seen or not stray:
            fitting.append((batch + 1, Routed(axis, batch, owners)))
    return Finding([layout for _, layout in sorted(fitting, key=lambda x: x[0])], seen, bool(stray))


def _owners(sums: np.ndarray, noise: float) -> np.ndarray | None:
    """Each row's owner, from its sum in each pass, or None if any row is shared."""
    sizes = np.abs(sums.astype(np.float64))
    most, least = sizes.max(0), sizes.min(0)
    usual = np.quantile(most[most > 0], 0.5, method="lower") if most.any() else 0
    if (most - least > noise * most + noise * usual).any():
        return None
    flipped = np.signbit(sums[1:]) != np.signbit(sums[0])
    return np.where(least > most / 2, (1 << np.arange(len(flipped))) @ flipped, -1)


def _regular_layouts(axis: int, owners: np.ndarray, batch: int) -> list[Regular]:
    each, rest = divmod(len(owners), batch)
    known = np.flatnonzero(owners >= 0)
    divisors = np.flatnonzero(each % np.arange(1, each + 1) == 0) + 1
    return [
        Regular(axis, each // inner, batch, inner)
        for inner in reversed(divisors.tolist())
        if rest == 0 and (known // inner % batch == owners[known]).all()
    ]
