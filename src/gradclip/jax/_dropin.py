"""The drop-in for `optax.clip_by_global_norm`."""

from typing import Any

import jax
import numpy as np
import optax

from gradclip._rules import checks
from gradclip._traced.backend import TracedBackend
from gradclip._traced.jax_ops import is_traced, namespace
from gradclip._traced.ops import bits_for
from gradclip._traced.step import dropin_scale
from gradclip.jax._trees import as_gradient


def clip_by_global_norm(max_norm: Any) -> optax.GradientTransformation:
    """As `optax.clip_by_global_norm`, but right for every finite gradient in every dtype.

    `max_norm` is the limit, which may be traced. Like the original, it keeps no state and lets NaN
    through. `with_clipping` skips such steps.

    >>> import jax.numpy as jnp
    >>> clip = clip_by_global_norm(1.0)
    >>> grads = {"w": jnp.array([3e19, 4e19])}
    >>> [round(x, 5) for x in clip.update(grads, clip.init(grads))[0]["w"].tolist()]
    [0.6, 0.8]
    """
    max_norm = checked_limit("max_norm", max_norm)

    def update(updates: Any, params: Any = None) -> Any:
        leaves, structure = jax.tree.flatten(updates)
        grads = [as_gradient(f"leaf {index}", leaf) for index, leaf in enumerate(leaves)]
        clipped = _clip(grads, namespace(bits_for(grads)).number(max_norm))
        kept = [leaf if new is None else new for leaf, new in zip(leaves, clipped, strict=True)]
        return jax.tree.unflatten(structure, kept)

    return optax.stateless(update)


def checked_limit(name: str, limit: Any) -> Any:
    if np.size(limit) == 1 and np.ndim(limit):
        limit = limit.reshape(()) if is_traced(limit) else np.reshape(limit, ())
    if not is_traced(limit):
        return checks.limit(name, limit)
    if limit.ndim:
        raise ValueError(f"{name} must be one number, but has the shape {limit.shape}.")
    return limit


@jax.jit
def _clip(grads: list[Any], limit: Any) -> list[Any]:
    xp = namespace(bits_for(grads))
    backend = TracedBackend(xp, grads)
    return backend.finish(dropin_scale(xp, *backend.total(), limit))
