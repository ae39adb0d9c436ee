"""How a tensor is divided among ranks, and how to read that from a DTensor."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch.distributed as dist

_MOST_KEPT = 1 << 16


class Axis(NamedTuple):
    """A process group that this rank is in."""

    group: Any
    ranks: frozenset[int]


def axis_of(group: Any) -> Axis:
    return Axis(group, frozenset(dist.get_process_group_ranks(group)))


@dataclass(frozen=True, eq=False)
class Layout:
    """Compared by identity: tensors that are divided alike share one."""

    axes: tuple[Axis, ...] = ()
    """The groups that it is divided among, but for those of one rank."""
    cuts: tuple[int | None, ...] = ()
    """For each axis, the dimension that it shards, or `None` if it holds replicas."""
    ranks: frozenset[int] = frozenset()
    """Every rank that is known to hold some of it. Empty for a plain tensor."""
    grid: Any = None
    """Those ranks, with a dimension for each axis. Needed only where two axes shard."""
    partial: bool = False
    """Whether ranks hold terms that have yet to be added up."""
    elsewhere: bool = False
    """Whether its mesh leaves this rank out."""

    def holders(self, along: Sequence[int]) -> frozenset[int]:
        """The ranks that are reached from this one along these axes."""
        if len(along) < 2:
            return self.axes[along[0]].ranks if along else frozenset([dist.get_rank()])
        here = np.argwhere(self.grid == dist.get_rank())[0]
        index = tuple(slice(None) if k in along else at for k, at in enumerate(here))
        return frozenset(self.grid[index].ravel().tolist())


PLAIN = Layout()

# By identity, since hashing a spec takes microseconds, and a mesh that is made again after
# destroy_process_group() equals the old one. Each value keeps alive what its key is the id of.
_by_spec: dict[int, tuple[Layout, Any]] = {}
_by_placements: dict[tuple[int, Any], tuple[Layout, Any]] = {}


def layout_of(tensor: Any) -> Layout:
    """The layout of a DTensor."""
    spec = tensor._spec
    try:
        return _by_spec[id(spec)][0]
    except KeyError:
        pass
    if len(_by_spec) >= _MOST_KEPT:
        _by_spec.clear()
        _by_placements.clear()
    mesh, placements = tensor.device_mesh, tuple(tensor.placements)
    key = id(mesh), placements
    if key not in _by_placements:
        _by_placements[key] = _read(mesh, placements), mesh
    _by_spec[id(spec)] = _by_placements[key][0], spec
    return _by_placements[key][0]


def layouts_of(tensors: Sequence[Any]) -> list[Layout]:
    try:
        return [_by_spec[id(tensor._spec)][0] for tensor in tensors]
    except KeyError:
        return [layout_of(tensor) for tensor in tensors]


def _read(mesh: Any, placements: Sequence[Any]) -> Layout:
    grid = mesh.mesh.numpy()
    ranks = frozenset(grid.ravel().tolist())
    if mesh.get_coordinate() is None:
        return Layout(ranks=ranks, elsewhere=True)
    wide = [k for k, size in enumerate(grid.shape) if size > 1]
    return Layout(
        axes=tuple(axis_of(mesh.get_group(k)) for k in wide),
        cuts=tuple(getattr(placements[k], "dim", None) for k in wide),
        ranks=ranks,
        grid=grid.squeeze(),
        partial=any(placement.is_partial() for placement in placements),
    )
