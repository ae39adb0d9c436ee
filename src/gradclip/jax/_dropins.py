"""The drop-ins for Optax's two clips by the global norm."""

from typing import Any

import jax
import numpy as np
import optax
from jax import numpy as jnp

from gradclip._rules import checks
from gradclip._rules.norms import shrink
from gradclip._traced.backend import TracedBackend
from gradclip._traced.jax_ops import is_traced, namespace
from gradclip._traced.norms import block_norms, squares_along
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
    max_norm = _checked("max_norm", max_norm)

    def update(updates: Any, params: Any = None) -> Any:
        leaves, structure = jax.tree.flatten(updates)
        grads = [as_gradient(f"leaf {index}", leaf) for index, leaf in enumerate(leaves)]
        clipped = _clip(grads, namespace(bits_for(grads)).number(max_norm))
        kept = [leaf if new is None else new for leaf, new in zip(leaves, clipped, strict=True)]
        return jax.tree.unflatten(structure, kept)

    return optax.stateless(update)


def per_example_global_norm_clip(grads: Any, l2_norm_clip: Any) -> tuple[Any, jax.Array]:
    """As `optax.per_example_global_norm_clip`, but right for every finite gradient in every dtype.

    Returns the sum of the clipped gradients, and how many examples were clipped. Like the original,
    it lets NaN through.

    Args:
        grads: A pytree of arrays, each with the examples along its first axis.
        l2_norm_clip: The limit on each example's norm over all the arrays. It may be traced.

    >>> total, count = per_example_global_norm_clip([jnp.array([[3e19, 4e19], [0.0, 0.5]])], 1.0)
    >>> [round(x, 5) for x in total[0].tolist()], int(count)
    ([0.6, 1.3], 1)
    """
    limit = _checked("l2_norm_clip", l2_norm_clip)
    leaves, structure = jax.tree.flatten(grads)
    sizes = {jnp.shape(leaf)[:1] for leaf in leaves}
    if len(sizes) != 1 or () in sizes:
        raise ValueError(
            "grads must hold arrays with the same batch dimension as their first axis, but their "
            f"shapes are {[jnp.shape(leaf) for leaf in leaves][:8]}. Use jax.vmap(jax.grad(loss))."
        )
    leaves = [jnp.asarray(leaf, jnp.result_type(leaf, 1.0)) for leaf in leaves]
    sums, count = _clip_each(leaves, namespace(bits_for(leaves)).number(limit))
    return jax.tree.unflatten(structure, sums), count


def _checked(name: str, limit: Any) -> Any:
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


@jax.jit
def _clip_each(grads: list[Any], limit: Any) -> tuple[list[Any], Any]:
    xp = namespace(bits_for(grads))

    def squares(rescalers: Any) -> Any:
        return sum(
            squares_along(xp, xp.parts(x), _along(rescalers, x), tuple(range(1, x.ndim)))
            for x in grads
        )

    norms, _, multiplier = block_norms(xp, [squares], [len(grads[0])])
    scale = shrink(xp, limit, norms, multiplier)
    first, second = scale.pair(xp)
    first = jnp.where(limit >= 0, first, jnp.nan)  # a traced limit cannot be refused

    def weighted(grads: list[Any]) -> list[Any]:
        return [jnp.tensordot(first, x, axes=1, precision="highest") for x in grads]

    sums = xp.if_needed(
        xp.any(second < 1),
        lambda: weighted([x * _along(second, x) for x in grads]),
        lambda: weighted(grads),
    )
    real = jnp.finfo(jnp.result_type(*grads)).dtype  # Optax's sums take its norm's dtype
    sums = [total.astype(jnp.result_type(x, real)) for total, x in zip(sums, grads, strict=True)]
    return sums, jnp.sum(norms * multiplier > limit)


def _along(numbers: Any, like: Any) -> Any:
    return None if numbers is None else numbers.reshape(len(like), *[1] * (like.ndim - 1))
