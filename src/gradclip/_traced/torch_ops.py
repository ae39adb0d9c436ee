"""PyTorch's array operations, for Keras on that backend."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from gradclip._rules.namespace import Array
from gradclip._traced.ops import Ops, Parts


class _Torch(Ops):
    fuses = False

    def __init__(self, bits: int, device: torch.device) -> None:
        super().__init__(torch, getattr(torch, f"float{bits}"), bits)
        self.device = device

    def array(self, x: Any) -> Array:
        return torch.as_tensor(x, dtype=self.dtype, device=self.device)

    def integer(self, x: Any) -> Array:
        return torch.as_tensor(x, dtype=torch.int64, device=self.device)

    def flags(self, x: bool | Sequence[bool]) -> Array:
        return torch.as_tensor(x, dtype=torch.bool, device=self.device)

    def to_host(self, x: Array) -> np.ndarray:
        return x.numpy(force=True)

    def minimum(self, a: Array, b: Array) -> Array:
        return torch.minimum(self.array(a), self.array(b))

    def maximum(self, a: Array, b: Array) -> Array:
        return torch.maximum(self.array(a), self.array(b))

    def sum(self, x: Array, axis: Any = None) -> Array:
        return x if axis == () else x.sum(axis)

    def max(self, x: Array, axis: Any = None) -> Array:
        return x.max() if x.numel() else self.array(0.0)

    def sort(self, x: Array) -> Array:
        return x.sort().values

    def cast(self, x: Array, dtype: Any) -> Array:
        return x.to(dtype)

    def parts(self, x: Array) -> Parts:
        return (x.real, x.imag) if x.is_complex() else (x,)

    def joined(self, real: Array, imaginary: Array) -> Array:
        return torch.complex(real, imaginary)

    def unstack(self, vector: Array) -> Sequence[Array]:
        return vector.unbind()


namespace = cache(_Torch)
