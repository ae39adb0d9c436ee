"""`UpdateNorm` around an Optax optimizer."""

import math

import jax
import numpy as np
import optax
import pytest
import suite
from flax import serialization
from jax import numpy as jnp

from gradclip import GlobalNorm, UpdateNorm
from gradclip.jax import clip_by_rules, report, with_clipping

PARAMS, GRADS = {"w": jnp.array([3.0, 4.0])}, {"w": jnp.array([1.0, 0.0])}


class Driver:
    decoupled = False

    def __init__(self, rules, weights):
        decay, sgd = optax.add_decayed_weights(suite.DECAY), optax.sgd(suite.RATE, suite.MOMENTUM)
        self.optimizer = with_clipping(optax.chain(decay, sgd), rules)
        self.weights, self.state = weights, self.optimizer.init(weights)
        self.update = jax.jit(self.optimizer.update)

    def step(self, grads):
        updates, self.state = self.update(grads, self.state, self.weights)
        self.weights = optax.apply_updates(self.weights, updates)
        return self.weights, report(self.state)

    def resume(self):
        saved = serialization.to_bytes(self.state)
        self.state = serialization.from_bytes(self.optimizer.init(self.weights), saved)


@suite.each_update_case
def test_shared_cases(case):
    suite.check_update(case, Driver)


def once(optimizer, params=PARAMS, grads=GRADS):
    updates, state = optimizer.update(grads, optimizer.init(params), params)
    return updates, report(state)


def test_bits_range_and_an_update_that_is_not_finite():
    def limited(rate):
        return once(with_clipping(optax.sgd(rate), UpdateNorm(0.1)))

    assert limited(0.3)[0]["w"].tobytes() == (-0.3 * GRADS["w"]).tobytes()
    np.testing.assert_allclose(limited(3e38)[0]["w"], [-0.5, 0], rtol=1e-6)
    updates, found = limited(math.inf)
    assert updates["w"].tolist() == [0, 0] and found.update_clipped
    with pytest.warns(RuntimeWarning, match="gradclip undid"):
        found.check()


def test_scan_with_an_injected_ratio():
    def make(ratio):
        return with_clipping(optax.sgd(1.0), UpdateNorm(ratio))

    def step(state, ratio):
        state.hyperparams["ratio"] = ratio
        updates, state = optimizer.update(GRADS, state, PARAMS)
        return state, (updates["w"][0], report(state))

    optimizer = optax.inject_hyperparams(make)(ratio=1.0)
    moves, reports = jax.lax.scan(step, optimizer.init(PARAMS), jnp.array([0.1, 0.5]))[1]
    np.testing.assert_allclose([moves, reports.update_ratio], [[-0.5, -1], [0.2, 0.2]], rtol=1e-6)
    assert reports.update_clipped.tolist() == [True, False]


def test_accumulation_outside_and_lookahead_inside():
    summing = optax.MultiSteps(with_clipping(optax.sgd(1.0), UpdateNorm(0.1)), 1)
    np.testing.assert_allclose(once(summing)[0]["w"], [-0.5, 0], rtol=1e-6)
    ahead = with_clipping(optax.lookahead(optax.sgd(1.0), 5, 0.5), UpdateNorm(0.1))
    updates, _ = once(ahead, optax.LookaheadParams.init_synced(PARAMS))
    np.testing.assert_allclose(updates.fast["w"], [-0.5, 0], rtol=1e-6)


def test_a_run_without_the_rule_stores_no_more_and_can_take_it_up():
    plain, limiting = (with_clipping(optax.sgd(1.0), x) for x in (GlobalNorm(1), UpdateNorm(0.1)))
    state = plain.update(GRADS, plain.init(PARAMS))[1]
    assert state.clipping.figures.shape == (6,) and report(state).update_ratio is None
    state = serialization.from_bytes(limiting.init(PARAMS), serialization.to_bytes(state))
    found = report(limiting.update(GRADS, state, PARAMS)[1])
    assert (found.step, found.update_clipped) == (1, True)


def test_refusals():
    with pytest.raises(ValueError, match=r"only gradients.*with_clipping\(optimizer, rules\)"):
        clip_by_rules(UpdateNorm())
    optimizer = with_clipping(optax.sgd(1.0), UpdateNorm())
    with pytest.raises(ValueError, match="needs the weight of 'w', but params is None"):
        optimizer.update(GRADS, optimizer.init(PARAMS))
