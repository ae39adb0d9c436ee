"""`UpdateNorm` as a value, and its kernels."""

import math

import ml_dtypes
import numpy as np
import pytest

from gradclip import UpdateNorm, _kernels, parse, piecewise
from gradclip._kernels import runtime, spans
from gradclip.numpy import Clipper


@pytest.mark.parametrize(
    "rule",
    [
        UpdateNorm(),
        UpdateNorm(math.inf, floor=0),
        UpdateNorm(piecewise({0: 1, 9: 0.5}), only="a.*"),
    ],
    ids=repr,
)
def test_text(rule):
    assert parse(repr(rule)) == rule


@pytest.mark.parametrize(
    "options",
    [{"ratio": 0}, {"ratio": -1}, {"ratio": math.nan}, {"floor": -1}, {"floor": math.inf}],
)
def test_bad_arguments(options):
    with pytest.raises(ValueError, match=f"UpdateNorm's {next(iter(options))} must be"):
        UpdateNorm(**options)


@pytest.mark.parametrize("rules", ["[UpdateNorm(), Value(1)]", [UpdateNorm(), "UpdateNorm(0.1)"]])
def test_it_comes_last_and_once(rules):
    with pytest.raises(ValueError, match="must come last, and at most once"):
        Clipper(rules)


def test_numpy_has_no_optimizer():
    with pytest.raises(ValueError, match=r"only gradients.*with_clipping"):
        Clipper(UpdateNorm())


@pytest.mark.parametrize("kernel_set", _kernels.kernel_sets()[:-1])
@pytest.mark.parametrize("dtype", ["float16", ml_dtypes.bfloat16, "float32", "float64"])
def test_kernels(kernel_set, dtype, request):
    request.addfinalizer(lambda: _kernels.use_kernel_set(_kernels.kernel_sets()[0]))
    _kernels.use_kernel_set(kernel_set)
    rng, sizes = np.random.default_rng(0), [0, 1, 7, 33, 20_001, 600_003]
    memory = rng.normal(size=sum(sizes) + 1).astype(dtype)
    before = memory.astype(float)
    table = runtime.Table(spans.spans_of(np.split(memory[:-1], np.cumsum(sizes[:-1]))), 2, False)
    copies = [runtime.native.Snapshot(table, threads) for threads in (1, 2)]
    assert copies[0].norm == copies[1].norm == pytest.approx(np.linalg.norm(before[:-1]), rel=1e-12)

    memory[:-1] += rng.normal(size=sum(sizes)).astype(dtype)
    update = memory.astype(float) - before
    assert copies[0].distance(table) == copies[1].distance(table)
    assert copies[0].distance(table) == (pytest.approx(np.linalg.norm(update), rel=1e-12), 1)
    copies[1].shorten(table, 0.5, 0.25)
    assert (memory == (before + update / 8).astype(dtype)).all()

    memory[-2] = np.nan
    assert math.isnan(copies[1].distance(table)[0])
    copies[1].shorten(table, 0.0, 0.0)
    assert (memory.astype(float) == before).all()
    with pytest.raises(ValueError, match="keep size and dtype"):
        copies[1].distance(runtime.Table([np.zeros(size) for size in sizes[::-1]], 1, False))
