"""AGC's units, tensor by tensor: torch has no multi-tensor reduction along an axis."""

import math

import torch
from torch import Tensor

from gradclip._core.backend import Units
from gradclip.torch._device.groups import as_real
from gradclip.torch._device.namespace import namespace_of
from gradclip.torch._sparse import Sparse, dequantized


def unit_count(tensor: Tensor, units: Units) -> int:
    axis, groups = units
    return 1 if axis is None else groups * tensor.shape[axis]


def unit_norms(tensor: Tensor, units: Units) -> Tensor:
    xp, tensor = namespace_of(tensor.device), dequantized(tensor)
    tensor = as_real(tensor if tensor.layout is torch.strided else Sparse(tensor).dense())
    view, within = _by_unit(tensor, units)
    if tensor.dtype is not torch.float64:
        return torch.linalg.vector_norm(view, 2, within, dtype=xp.dtype).reshape(-1)
    rescaler = xp.rescaler(torch.linalg.vector_norm(view, math.inf, within, keepdim=True))
    return (torch.linalg.vector_norm(view * rescaler, 2, within, True) / rescaler).reshape(-1)


def scale_units(tensor: Tensor, units: Units, factors: list[Tensor]) -> None:
    """Multiply a real tensor by each vector of `factors`."""
    view, within = _by_unit(tensor, units)
    for factor in factors:
        view.mul_(factor.view([1 if axis in within else n for axis, n in enumerate(view.shape)]))


def _by_unit(tensor: Tensor, units: Units) -> tuple[Tensor, list[int]]:
    """A view, and those of its axes that run within a unit. There is always at least one."""
    axis, groups = units
    if axis is None:
        return tensor.unsqueeze(0), list(range(tensor.ndim + 1))
    if groups > 1:
        view, across = tensor.unflatten(0, (groups, -1)), (0, axis + 1)
    else:
        view, across = tensor, (axis, axis)
    return view, [k for k in range(view.ndim) if k not in across]
