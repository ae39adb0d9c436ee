"""The drop-in for optax.per_example_global_norm_clip."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from gradclip.jax import per_example_global_norm_clip as clip


def tree(*dtypes):
    rng = np.random.default_rng(0)
    shapes = [(5, 3, 2), (5,), (5, 0)]
    return {
        str(index): jnp.asarray(rng.normal(size=shape) * 2).astype(dtype)
        for index, (shape, dtype) in enumerate(zip(shapes, dtypes * 3, strict=False))
    }


@pytest.mark.parametrize(
    "dtypes", [["float32"], ["int32"], ["bfloat16"], ["float16", "float32"], ["complex64"]], ids=str
)
def test_it_agrees_with_optax(dtypes):
    grads, traced = tree(*dtypes), jax.jit(clip)
    tolerance = {"bfloat16": 0.05, "float16": 0.01}.get(dtypes[0], 2e-6)
    for limit in 0.0, 4.5, np.inf:
        (ours, count), (theirs, their_count) = (
            function(grads, limit) for function in (traced, optax.per_example_global_norm_clip)
        )
        assert count == their_count and count.dtype == their_count.dtype
        for name, total in theirs.items():
            assert ours[name].dtype == total.dtype
            np.testing.assert_allclose(
                ours[name].astype("complex64"), total.astype("complex64"), atol=tolerance
            )


@pytest.mark.parametrize(
    ("dtype", "sizes", "limit"),
    [
        ("float32", [3e38, 1e20, 1e-3, 0], 1.0),
        ("float32", [3e38, 1, 1e-25, 0], 1e-20),
        ("float32", [1e-24, 1e-26, 1e-30, 0], 1e-25),
        ("float16", [6e4, 300, 1e-3, 0], 1.0),
    ],
)
def test_each_example_is_right_over_the_whole_range(dtype, sizes, limit):
    grads = jnp.asarray(np.repeat(np.diag(sizes)[..., None], 4, 2), dtype)
    (total,), count = clip([grads], limit)
    wanted = np.minimum(np.asarray(grads, float).sum(0), limit / 2)
    np.testing.assert_allclose(total, wanted, rtol=4 * jnp.finfo(dtype).eps)
    assert count == sum(2 * size > limit for size in sizes)


def test_nan_passes_as_in_optax_and_an_empty_batch_sums_to_zero():
    grads = [jnp.array([[np.nan, 1.0], [3.0, 4.0]])]
    for function in clip, optax.per_example_global_norm_clip:
        (total,), count = function(grads, 1.0)
        np.testing.assert_allclose(total, [np.nan, 1.8], rtol=1e-6)
        assert count == 1
    (total,), count = clip([jnp.zeros((0, 2))], 1.0)
    assert total.tolist() == [0, 0] and count == 0


def test_it_can_be_differentiated():
    grads = jnp.array([[3.0, 4.0], [0.3, 0.4]])
    ours, theirs = (
        jax.grad(lambda x, function=function: function([x], 1.0)[0][0][0])(grads)
        for function in (clip, optax.per_example_global_norm_clip)
    )
    np.testing.assert_allclose(ours, theirs, rtol=1e-5)


def test_bad_arguments():
    for grads in [], [jnp.ones(())], [jnp.ones(2), jnp.ones(3)]:
        with pytest.raises(ValueError, match="batch dimension"):
            clip(grads, 1.0)
    with pytest.raises(ValueError, match="l2_norm_clip must be"):
        clip([jnp.ones(2)], -1.0)
