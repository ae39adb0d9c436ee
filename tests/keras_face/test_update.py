"""`UpdateNorm` in a Keras optimizer."""

import keras
import numpy as np
import pytest
import suite
from keras.optimizers import SGD, LossScaleOptimizer

from gradclip import UpdateNorm
from gradclip.keras import ReportCallback, report, with_clipping


@suite.each_update_case
def test_shared_cases(case, stepper):
    class Driver:
        decoupled = True

        def __init__(self, rules, weights):
            plain = SGD(suite.RATE, suite.MOMENTUM, weight_decay=suite.DECAY)
            self.optimizer = with_clipping(plain, rules)
            self.variables = {name: keras.Variable(x, name=name) for name, x in weights.items()}
            self.apply = stepper(self.optimizer, list(self.variables.values()))
            self.blank = self.saved()

        def step(self, grads):
            self.apply(*grads.values())
            return {name: x.numpy() for name, x in self.variables.items()}, report(self.optimizer)

        def saved(self):
            self.optimizer.save_own_variables(store := {})
            return {key: np.array(value) for key, value in store.items()}

        def resume(self):
            for store in (self.blank, self.saved()):
                self.optimizer.load_own_variables(store)

    suite.check_update(case, Driver)


def test_accumulation_under_a_loss_scale(stepper):
    plain = LossScaleOptimizer(SGD(10.0, gradient_accumulation_steps=2), initial_scale=4.0)
    optimizer, weight = with_clipping(plain, UpdateNorm(0.1)), keras.Variable([3.0, 4.0])
    apply = stepper(optimizer, [weight])
    for _ in range(3):
        apply([4.0, 0.0])
    np.testing.assert_allclose([*weight.numpy(), report(optimizer).update_ratio], [2.5, 4, 2], 1e-6)


def test_an_update_that_is_not_finite_is_undone(stepper):
    optimizer, weight = with_clipping(SGD(1e30), UpdateNorm()), keras.Variable([3.0, 4.0])
    stepper(optimizer, [weight])([1e30, 1.0])
    assert weight.numpy().tolist() == [3, 4]
    with pytest.warns(RuntimeWarning, match="gradclip undid"):
        report(optimizer).check()


def test_an_average_of_unlimited_weights_is_refused():
    for optimizer in SGD(use_ema=True), LossScaleOptimizer(SGD(use_ema=True)):
        with pytest.raises(ValueError, match=r"use_ema=True.*before UpdateNorm"):
            with_clipping(optimizer, UpdateNorm())


def test_fit_save_and_load(tmp_path):
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
    model = keras.Sequential([keras.Input((1,)), layer])
    model.compile(with_clipping(SGD(1.0), UpdateNorm(0.5)), "mae")
    x, y = np.ones((2, 1)), np.full((2, 1), 9.0)
    history = model.fit(x, y, callbacks=[ReportCallback()], verbose=0).history
    assert (history["update/ratio"], history["update/clipped"]) == ([1], [1])
    model.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    assert report(model.optimizer).update_ratio == 1
    model.fit(x, y, verbose=0)
    assert model.get_weights()[0].item() == pytest.approx(2.25)


def test_a_run_can_take_the_rule_up_and_drop_it(stepper):
    saved = None
    for step, rules in enumerate([[], UpdateNorm(), []]):
        optimizer = with_clipping(SGD(), rules)
        apply = stepper(optimizer, [keras.Variable([1.0])])
        if saved:
            optimizer.load_own_variables(saved)
        apply([1.0])
        assert (report(optimizer).step, report(optimizer).update_ratio is None) == (step, not rules)
        optimizer.save_own_variables(saved := {})
