"""`clip_global_norm`, a drop-in for Gluon's."""

import math
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
from mxnet import autograd, nd

from gradclip._core.short_paths import shrink_to
from gradclip._rules import checks
from gradclip._rules.namespace import HOST, Array, Namespace
from gradclip._rules.norms import shrink
from gradclip.mxnet import _memory
from gradclip.mxnet._operations import DeviceGradients, Scalars

_FLOAT64 = 1  # MXNet's code for it


def clip_global_norm(arrays: Iterable[Any], max_norm: float, check_isfinite: bool = True) -> Any:
    """As `mxnet.gluon.utils.clip_global_norm`: limit `arrays` to `max_norm`, in place.

    Returns their norm: a float, or with `check_isfinite=False` an NDArray of shape (1,). `Trainer`
    also accounts for the batch size and for several contexts, and skips a step that holds NaN.

    >>> from mxnet import nd
    >>> grads = [nd.array([3e19]), nd.array([4e19])]
    >>> f"{clip_global_norm(grads, 1.0):.3g}", grads[0].asnumpy()
    ('5e+19', array([0.6], dtype=float32))
    """
    limit = _limit(max_norm)
    arrays = _distinct(arrays)
    codes, on_gpu = _memory.survey(arrays, range(len(arrays)))
    dtype = np.float64 if _FLOAT64 in codes else np.float32
    if on_gpu and not check_isfinite:
        return _without_waiting(DeviceGradients(arrays), limit, dtype)
    backend = DeviceGradients(arrays) if on_gpu else _memory.HostGradients(arrays, codes)
    total, multiplier = backend.total(2.0)
    shrink_to(backend, limit, total, multiplier)
    if not check_isfinite:
        context = next((array.context for array in arrays if array is not None), None)
        return nd.array([_bounded(HOST, total, multiplier, dtype)], context, dtype)
    if not math.isfinite(total):
        warnings.warn("nan or inf is detected. Clipping results will be undefined.", stacklevel=2)
    return np.float64(_bounded(HOST, total, multiplier, np.float64))


def _without_waiting(backend: DeviceGradients, limit: float, dtype: Any) -> Any:
    total, xp = backend.total_on_device(), Scalars(backend.context)
    with autograd.pause():
        if limit != math.inf:
            first, second = shrink(xp, xp.number(limit), total).pair(xp)
            backend.scale(xp.where(total != total, total, first), second)  # NaN reaches all
        return _bounded(xp, total, 1.0, dtype).astype(dtype)


def _limit(max_norm: Any) -> float:
    if isinstance(max_norm, nd.NDArray) and max_norm.size == 1:
        max_norm = max_norm.asnumpy().item()
    return checks.limit("max_norm", max_norm)


def _distinct(arrays: Any) -> list[Any]:
    if isinstance(arrays, nd.NDArray):
        return [arrays]
    if not isinstance(arrays, Iterable):
        raise TypeError(f"arrays must be a list of NDArrays, but got a {type(arrays).__name__}.")
    found = list({id(array): array for array in arrays}.values())
    if not found:
        message = "arrays is empty, so nothing was clipped. Is it a spent generator?"
        warnings.warn(message, stacklevel=3)
    return found


def _bounded(xp: Namespace, total: Array, multiplier: float, dtype: Any) -> Array:
    """A norm too large for `dtype` reads as the largest number, since inf means a fault."""
    return xp.where(
        xp.isfinite(total), xp.minimum(total * multiplier, float(np.finfo(dtype).max)), total
    )
