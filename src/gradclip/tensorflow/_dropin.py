"""The drop-in for `tf.clip_by_global_norm`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from gradclip._rules import checks
from gradclip._traced.backend import TracedBackend, global_clip
from gradclip._traced.norms import global_norm
from gradclip._traced.ops import Ops, bits_for
from gradclip._traced.tensorflow_ops import as_gradient, namespace


@tf.autograph.experimental.do_not_convert
def clip_by_global_norm(
    t_list: Sequence[Any], clip_norm: Any, use_norm: Any = None, name: str | None = None
) -> tuple[list[Any], Any]:
    """As `tf.clip_by_global_norm`, but right for every finite gradient in every dtype.

    Returns the clipped list and the norm before clipping. Like the original, it makes every
    gradient NaN if one holds NaN or inf.

    >>> import tensorflow as tf
    >>> clipped, norm = clip_by_global_norm([tf.constant([300, 400], tf.float16), None], 2.5)
    >>> print(clipped[0].numpy(), clipped[1], norm.numpy())
    [1.5 2. ] None 500.0
    """
    if not isinstance(t_list, Sequence) or isinstance(t_list, str):
        raise TypeError(
            f"t_list must be a list or tuple of tensors, but got a {type(t_list).__name__}."
        )
    with tf.name_scope(name or "clip_by_global_norm"):
        grads = [as_gradient(f"t_list[{index}]", grad) for index, grad in enumerate(t_list)]
        xp = namespace(bits_for({grad.dtype for grad in grads if grad is not None}))
        limit = _limit(xp, clip_norm)
        if use_norm is None:
            total, unit = _norm(xp, grads)
            use_norm = total * unit
        else:
            total, unit = xp.reshape(xp.number(use_norm), ()), xp.number(1.0)
        scale = global_clip(xp, xp.where(xp.isfinite(total), total, math.nan), unit, limit)
        # Scaling is linear, so a sparse gradient keeps its rows, repeats and all.
        stored = [(None, None) if grad is None else xp.stored(grad) for grad in grads]
        clipped = TracedBackend(xp, [values for values, _ in stored]).finish(scale)
    return [
        values if rows is None else xp.sparse(values, rows, grad)
        for values, (_, rows), grad in zip(clipped, stored, grads, strict=True)
    ], use_norm


def _norm(xp: Ops, grads: list[Any]) -> tuple[Any, Any]:
    tensors = list(TracedBackend(xp, grads).now.values())
    return global_norm(xp, tensors) if tensors else (xp.number(0.0), xp.number(1.0))


def _limit(xp: Ops, limit: Any) -> Any:
    if isinstance(limit, np.ndarray):
        limit = limit.squeeze()
    if not (tf.is_tensor(limit) or hasattr(limit, "assign")):
        return xp.number(checks.limit("clip_norm", limit))
    limit = tf.convert_to_tensor(limit)
    if (known := tf.get_static_value(limit)) is not None:
        checks.limit("clip_norm", np.squeeze(known))
    return xp.reshape(xp.array(limit), ())
