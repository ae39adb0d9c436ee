"""The drop-in for `optax.per_example_global_norm_clip`."""

from typing import Any

import jax
import jax.numpy as jnp

from gradclip._rules.norms import shrink
from gradclip._traced.jax_ops import namespace
from gradclip._traced.norms import block_norms, squares_along
from gradclip._traced.ops import bits_for
from gradclip.jax._dropin import checked_limit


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
    limit = checked_limit("l2_norm_clip", l2_norm_clip)
    leaves, structure = jax.tree.flatten(grads)
    sizes = {jnp.shape(leaf)[:1] for leaf in leaves}
    if len(sizes) != 1 or () in sizes:
        raise ValueError(
            "grads must hold arrays with the same batch dimension as their first axis, but their "
            f"shapes are {[jnp.shape(leaf) for leaf in leaves][:8]}. Use jax.vmap(jax.grad(loss))."
        )
    leaves = [jnp.asarray(leaf, jnp.result_type(leaf, 1.0)) for leaf in leaves]
    sums, count = _clip(leaves, namespace(bits_for(leaves)).number(limit))
    return jax.tree.unflatten(structure, sums), count


@jax.jit
def _clip(grads: list[Any], limit: Any) -> tuple[list[Any], Any]:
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
