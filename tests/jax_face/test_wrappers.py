"""Optax's wrappers, inside and outside the clipping: each is right, or refused."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib
from optax.experimental import _aggregating

from gradclip import AGC, AutoClip, GlobalNorm, Value
from gradclip.jax import clip_by_global_norm, clip_by_rules, report, with_clipping

PARAMS = {"w": jnp.array([1.0, 2.0]), "b": jnp.array([0.5])}
GRADS = [{"w": jnp.array([3.0, 4.0]) * x, "b": jnp.array([1.0]) * x} for x in (1, 0.1, -2, 0.7)]
NAN = {"w": jnp.array([np.nan, 4.0]), "b": jnp.array([1.0])}


def train(optimizer, all_grads=GRADS, params=PARAMS, **extra):
    """The last parameters and state. `scan` also requires the state to keep its structure."""

    def step(carry, grads):
        updates, state = optimizer.update(grads, carry[1], carry[0], **extra)
        return (optax.apply_updates(carry[0], updates), state), None

    stacked = jax.tree.map(lambda *x: jnp.stack(x), *all_grads)
    return jax.lax.scan(step, (params, optimizer.init(params)), stacked)[0]


def assert_close(found, wanted):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), found, wanted)


WRAPPERS = {
    "apply_if_finite": lambda x: optax.apply_if_finite(x, 3),
    "conditionally_mask": lambda x: optax.conditionally_mask(x, lambda step: step % 2 == 0),
    "flatten": optax.flatten,
    "inject_hyperparams": lambda x: optax.inject_hyperparams(
        lambda gain: optax.chain(x, optax.scale(gain))
    )(0.5),
    "lookahead": lambda x: optax.lookahead(x, 2, 0.5),
    "masked": lambda x: optax.masked(x, {"w": True, "b": False}),
    "mechanize": contrib.mechanize,
    "multi_transform": lambda x: optax.multi_transform({0: x, 1: optax.sgd(1)}, {"w": 0, "b": 1}),
    "sam": lambda x: contrib.sam(x, optax.sgd(0.1)),
    "schedule_free": lambda x: contrib.schedule_free(x, 0.1),
    "split_real_and_imaginary": contrib.split_real_and_imaginary,
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrapper_works_as_with_optax_own_clip(name):
    wrap, plain, clip = WRAPPERS[name], optax.sgd(0.1, 0.9), optax.clip_by_global_norm(1.0)
    params = optax.LookaheadParams.init_synced(PARAMS) if name == "lookahead" else PARAMS
    inside = with_clipping(wrap(plain), GlobalNorm(1.0))
    wanted = train(optax.chain(clip, wrap(plain)), GRADS, params)[0]
    found, state = train(inside, [GRADS[0], NAN, *GRADS[1:]], params)
    assert_close(found, wanted)
    assert list(report(state).norms) == ["b", "w"]
    outside = wrap(with_clipping(plain, GlobalNorm(1.0)))
    wanted = train(wrap(optax.chain(clip, plain)), GRADS, params)[0]
    assert_close(train(outside, GRADS, params)[0], wanted)


def test_lookahead_gives_agc_the_fast_weights():
    params = optax.LookaheadParams(PARAMS, jax.tree.map(lambda x: 100 * x, PARAMS))
    inner = optax.lookahead(optax.sgd(1.0), 9, 0.5)
    wanted = train(with_clipping(optax.sgd(1.0), AGC(0.1)))[0]
    for optimizer in with_clipping(inner, AGC(0.1)), optax.chain(clip_by_rules(AGC(0.1)), inner):
        assert_close(train(optimizer, GRADS, params)[0].fast, wanted)


@pytest.mark.parametrize("rule", [GlobalNorm, Value, AGC])
def test_an_injected_limit_may_be_scheduled(rule):
    schedule = optax.linear_schedule(1.0, 0.25, 3)
    injected = optax.inject_hyperparams(lambda limit: with_clipping(optax.sgd(1.0), rule(limit)))
    wanted = train(with_clipping(optax.sgd(1.0), rule(schedule)))[0]
    assert_close(train(injected(schedule))[0], wanted)


@pytest.mark.parametrize(
    "make", [clip_by_global_norm, lambda limit: clip_by_rules([GlobalNorm(limit), AutoClip(100)])]
)
def test_an_injected_limit_may_be_set_between_steps(make):
    clip = optax.inject_hyperparams(lambda limit: make(limit))(2.5)
    for update in clip.update, jax.jit(clip.update):
        state = clip.init(PARAMS)
        for limit in 2.5, 1.0:
            state = optax.tree_utils.tree_set(state, limit=jnp.array(limit))
            with jax.checking_leaks():
                clipped, state = update(GRADS[0], state, PARAMS)
            assert optax.tree.norm(clipped) == pytest.approx(limit)


def test_an_injected_limit_that_is_negative_skips():
    clip = optax.inject_hyperparams(lambda limit: clip_by_rules(GlobalNorm(limit)))(lambda n: 1 - n)
    assert report(train(clip, GRADS[:3])[1]).skipped


@pytest.mark.parametrize("accumulator", [optax.apply_every(2), optax.MultiSteps(optax.sgd(1), 2)])
def test_the_report_warns_of_an_accumulator_that_is_chained_after_the_clipping(accumulator):
    clip = clip_by_rules(GlobalNorm(1))
    with pytest.warns(UserWarning, match="after the clipping .* each micro-batch"):
        report(optax.chain(optax.chain(clip, optax.scale(2)), accumulator).init(PARAMS))
    report(optax.chain(accumulator, clip).init(PARAMS))
    report(optax.chain(optax.MultiSteps(clip, 2), optax.scale(2)).init(PARAMS))
    report({"one": clip.init(PARAMS), "other": accumulator.init(PARAMS)})
    report((PARAMS, clip.init(PARAMS), accumulator.init(PARAMS)))
    parts = optax.multi_transform({0: clip, 1: accumulator}, {"w": 0, "b": 1})
    report(optax.chain(optax.zero_nans(), parts).init(PARAMS))
    masks = [{"w": x, "b": not x} for x in (True, False)]
    report(optax.chain(*map(optax.masked, (clip, accumulator), masks)).init(PARAMS))


def by_path(params):
    return jax.tree.map_with_path(lambda path, _: "w" in jax.tree_util.keystr(path), params)


class Own(NamedTuple):
    count: jax.Array
    total: optax.Params


def own(emits, keeps):
    """A user's transformation, which moves the weights on some steps, and may keep the rest."""

    def update(grads, state, params=None):
        total, now = optax.tree.add(state.total, grads), emits(state.count)
        kept = optax.tree.scale(keeps * (1 - now), total)
        return optax.tree.scale(now, total), Own(state.count + 1, kept)

    return optax.GradientTransformation(
        lambda params: Own(jnp.array(0), optax.tree.zeros_like(params)), update
    )


@pytest.mark.parametrize(
    ("inner", "message"),
    [
        (optax.MultiSteps(optax.sgd(1), 2), "micro-batch"),
        (optax.chain(optax.sgd(1), optax.apply_every(2)), "micro-batch"),
        (optax.masked(optax.apply_every(2), {"w": True, "b": False}), "micro-batch"),
        (_aggregating.accumulate_avg_updates(3), "micro-batch"),
        (optax.chain(own(lambda n: n % 64 == 63, keeps=1), optax.sgd(1)), "micro-batch"),
        (optax.masked(own(lambda n: n % 4 == 3, keeps=1), {"w": True, "b": False}), "micro-batch"),
        (optax.masked(own(lambda n: n % 4 == 3, keeps=1), by_path), "micro-batch"),
        (contrib.sam(optax.sgd(1), optax.sgd(1), opaque_mode=True), "opaque mode"),
        (contrib.dpsgd(1.0, 1.0, 0.0, 0), "for each example"),
        (clip_by_rules([]), "already clips"),
    ],
)
def test_an_optimizer_whose_real_update_would_escape_is_refused(inner, message):
    init = with_clipping(inner, GlobalNorm(1)).init
    for call in init, jax.jit(init):
        with pytest.raises(ValueError, match=message):
            call(PARAMS)


@pytest.mark.parametrize(
    "inner",
    [
        own(lambda n: n >= 5, keeps=1),
        own(lambda n: n % 2 == 1, keeps=0),
        optax.masked(own(lambda n: n % 2 == 1, keeps=0), {"w": True, "b": False}),
    ],
    ids=["a late start", "every other gradient is dropped", "the same under a mask"],
)
def test_pauses_are_not_taken_for_accumulation(inner):
    assert report(train(with_clipping(inner, GlobalNorm(1)))[1]).step == 3
