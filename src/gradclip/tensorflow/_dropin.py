"""The drop-in for `tf.clip_by_global_norm`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from gradclip._core.idle import IdleSteps
from gradclip._rules import checks
from gradclip._traced.backend import TracedBackend
from gradclip._traced.ops import Ops, bits_for
from gradclip._traced.step import dropin_scale
from gradclip._traced.tensorflow_ops import as_gradient, namespace
from gradclip.tensorflow._gather import WHY_NO_GRADIENT

_idle = IdleSteps(WHY_NO_GRADIENT)


@tf.autograph.experimental.do_not_convert
def clip_by_global_norm(
    t_list: Sequence[Any], clip_norm: Any, use_norm: Any = None, name: str | None = None
) -> tuple[list[Any], Any]:
    """As `tf.clip_by_global_norm`, but right for every finite gradient in every dtype.

    Returns `t_list` limited to the norm `clip_norm`, and its norm before. `use_norm` stands in for
    that norm, and `name` names the operations. NaN or inf in one gradient makes all of them NaN.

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
        xp = namespace(bits_for(grads))
        limit = _limit(xp, clip_norm)
        if tf.executing_eagerly():
            _idle.count(any(grad is not None for grad in grads))
        if use_norm is None:
            total, multiplier = TracedBackend(xp, grads).total()
            use_norm = total * multiplier
        else:
            total, multiplier = xp.reshape(xp.number(use_norm), ()), xp.number(1.0)
        scale = dropin_scale(xp, xp.where(xp.isfinite(total), total, math.nan), multiplier, limit)
        # Scaling is linear, so a sparse gradient keeps its rows, repeats and all.
        stored = [(None, None) if grad is None else xp.values_and_rows(grad) for grad in grads]
        clipped = TracedBackend(xp, [values for values, _ in stored]).finish(scale)
    return [
        values if rows is None else xp.sparse(values, rows, grad)
        for values, (_, rows), grad in zip(clipped, stored, grads, strict=True)
    ], use_norm


def _limit(xp: Ops, limit: Any) -> Any:
    if isinstance(limit, np.ndarray):
        limit = limit.squeeze()
    if not (tf.is_tensor(limit) or hasattr(limit, "assign")):
        return xp.number(checks.limit("clip_norm", limit))
    limit = tf.convert_to_tensor(limit)
    if (known := tf.get_static_value(limit)) is not None:
        checks.limit("clip_norm", np.squeeze(known))
    return xp.reshape(xp.array(limit), ())
