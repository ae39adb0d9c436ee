"""JAX on whatever device it has. tests/jax_face holds the rest, on the CPU."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference

from gradclip import GlobalNorm
from gradclip.jax import clip_by_global_norm, with_clipping


@pytest.mark.parametrize(("dtype", "size"), [("float32", 1), ("float32", 1e25), ("bfloat16", 1e25)])
def test_the_dropin(dtype, size):
    rng, clip = np.random.default_rng(0), clip_by_global_norm(1.0)
    grads = [jnp.asarray(rng.normal(size=shape) * size, dtype) for shape in [(300, 200), (7,)]]
    before = [np.asarray(grad, np.float64) for grad in grads]
    clipped, _ = jax.jit(clip.update)(grads, clip.init(grads))
    for new, old in zip(clipped, before, strict=True):
        tolerance = max(1e-5, float(jnp.finfo(dtype).eps))
        np.testing.assert_allclose(np.asarray(new, float), old / reference.norm(before), tolerance)


def test_a_step_and_a_skip_read_nothing_on_the_host():
    optimizer, params = with_clipping(optax.sgd(1.0), GlobalNorm(1.0)), jnp.zeros(2)
    step, state = jax.jit(optimizer.update), optimizer.init(params)
    for grads, wanted in [([3.0, 4.0], [-0.6, -0.8]), ([math.nan, 1.0], [0, 0])]:
        grads = jnp.array(grads)
        with jax.transfer_guard_device_to_host("disallow"):
            updates, state = step(grads, state, params)
        assert updates.tolist() == pytest.approx(wanted)
