"""`with_clipping`, one compiled update at a time."""

import pickle

import faults
import keras
import numpy as np
import pytest
import suite
from keras import optimizers

from gradclip import AGC, AutoClip, GlobalNorm, Value, piecewise
from gradclip.keras import inspect, report, with_clipping


class Recorder(optimizers.Optimizer):
    """Keeps the gradients that it was last given, and leaves the weights."""

    def __init__(self):
        super().__init__(learning_rate=1.0)

    def build(self, variables):
        super().build(variables)
        self.seen = [self.add_variable_from_reference(v) for v in variables]

    def update_step(self, gradient, variable, learning_rate):
        self.assign(self.seen[self._get_variable_index(variable)], gradient)


def zeros(size=2, dtype="float32", name="w"):
    return keras.Variable(np.zeros(size), dtype=dtype, name=name)


def bits(*variables):
    return [
        v.numpy().tobytes()
        for v in variables
        if not v.name.startswith(("gradclip_c", "gradclip_f", "gradclip_t"))
    ]


@suite.each_case
def test_shared_cases(case, stepper):
    class Driver:
        unit_axis = -1

        def __init__(self, rules, weights, **options):
            self.optimizer = with_clipping(Recorder(), rules, **options)
            self.apply = stepper(
                self.optimizer, [keras.Variable(x, name=n) for n, x in weights.items()]
            )
            self.blank = self.saved()

        def step(self, grads):
            for variable in self.optimizer.seen:
                variable.assign(np.zeros(variable.shape, "float32"))
            self.apply(*grads.values())
            applied = [variable.numpy() for variable in self.optimizer.seen]
            return dict(zip(grads, applied, strict=True)), report(self.optimizer)

        def saved(self):
            self.optimizer.save_own_variables(store := {})
            return store

        def resume(self):
            for store in (self.blank, self.saved()):
                self.optimizer.load_own_variables(store)

    suite.check(case, Driver)


@pytest.mark.parametrize(
    "fault", [faults.RANGE[index] for index in (0, 2, 4, 6, 9, 15, 16)], ids=str
)
def test_range(fault, stepper):
    optimizer = with_clipping(Recorder(), GlobalNorm(fault.limit, p=fault.p))
    stepper(optimizer, [zeros(len(fault.grad), fault.dtype)])(np.array(fault.grad, float))
    tolerance = 1e-3 if fault.dtype == "float16" else 1e-6
    np.testing.assert_allclose(optimizer.seen[0].numpy(), fault.clipped, rtol=tolerance)


def test_a_skip_is_a_true_one(stepper):
    weight = keras.Variable([1.0, 2.0], name="w")
    weight.constraint = keras.constraints.UnitNorm()
    plain = optimizers.AdamW(0.1, weight_decay=0.5, use_ema=True, ema_overwrite_frequency=2)
    optimizer = with_clipping(plain, [Value(5), AutoClip(window=2)])
    step = stepper(optimizer, [weight])
    step([3.0, 4.0])
    before = bits(weight, *optimizer.variables)
    step([np.inf, 4.0])
    assert bits(weight, *optimizer.variables) == before
    assert (int(optimizer.iterations.numpy()), report(optimizer).nonfinite) == (1, ["w"])


def test_accumulation_clips_the_mean_once_and_drops_a_bad_window(stepper):
    plain = optimizers.SGD(1.0, gradient_accumulation_steps=2, loss_scale_factor=4.0)
    optimizer, weight = with_clipping(plain, GlobalNorm(5.0)), zeros(1)
    step = stepper(optimizer, [weight])
    step([40.0])
    assert report(optimizer) is None
    step([-28.0])
    assert (weight.numpy()[0], report(optimizer).norm) == (-1.5, 1.5)
    before = bits(weight, *optimizer.variables)
    step([np.nan]), step([4.0])
    assert report(optimizer).skipped and bits(weight, *optimizer.variables) == before
    step([40.0]), step([120.0])
    assert (weight.numpy()[0], report(optimizer).step, report(optimizer).norm) == (-6.5, 2, 20)


@pytest.mark.parametrize("outside", [False, True])
def test_loss_scaler(stepper, outside):
    def scaled(optimizer):
        return optimizers.LossScaleOptimizer(optimizer, initial_scale=256.0)

    plain, rule, weight = optimizers.SGD(1.0), GlobalNorm(1.0), zeros()
    optimizer = (
        with_clipping(scaled(plain), rule) if outside else scaled(with_clipping(plain, rule))
    )
    step = stepper(optimizer, [weight])
    step([0.3 * 256, 0.4 * 256])
    step([np.inf, 0.0])  # the scaler's business: no step and no skip
    np.testing.assert_array_equal(weight.numpy(), np.float32([-0.3, -0.4]))
    assert (report(optimizer).step, report(optimizer).norm) == (0, pytest.approx(0.5))


def test_missing_gradients_and_float8_scales_are_not_counted():
    variables = [zeros(name=name) for name in ("a", "b", "scale")]
    variables[2].overwrite_with_gradient = True
    optimizer, grad = (
        with_clipping(optimizers.SGD(1.0), GlobalNorm(2.5)),
        keras.ops.array([3.0, 4.0]),
    )
    with pytest.warns(UserWarning, match="Gradients do not exist"):
        optimizer.apply_gradients(zip([grad, None, grad], variables, strict=True))
    assert report(optimizer).factors == {"a": 0.5}
    optimizer.apply([grad], variables[1:2])
    assert [v.numpy().tolist() for v in variables] == [[-1.5, -2], [-1.5, -2], [3, 4]]


@pytest.mark.parametrize("name", ["adam", "adafactor", "ftrl", "muon", "nadam", "rmsprop"])
def test_a_copy_of_a_used_optimizer_goes_on_as_the_original_does(name):
    plain, grad = optimizers.get(name), keras.ops.array([[3.0, 4.0], [1.0, 2.0]])
    weight = keras.Variable(np.ones((2, 2)), dtype="float32")
    plain.apply([grad], [weight])
    start, optimizer, ends = weight.numpy().copy(), with_clipping(plain, []), []
    for each in (optimizer, plain):
        weight.assign(start)
        each.apply([grad * 2], [weight])
        ends.append(bits(weight))
    assert ends[0] == ends[1] and isinstance(optimizer, type(plain))


def test_settings_that_no_config_holds_are_kept():
    class Falling(optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.5

    plain, kept, decayed = (
        optimizers.SGD(Falling(), weight_decay=1.0),
        *(keras.Variable([1.0]) for _ in "ab"),
    )
    plain.exclude_from_weight_decay([kept])
    with_clipping(plain, []).apply([keras.ops.zeros(1)] * 2, [kept, decayed])
    assert (kept.numpy()[0], decayed.numpy()[0], plain.built) == (1, 0.5, False)


def test_multi_optimizer_is_clipped_as_one(stepper):
    variables = [zeros(1, name="a"), zeros(1, name="b")]
    both = optimizers.OptimizerMap(optimizers.SGD(1.0), {"b": optimizers.SGD(2.0)})
    step = stepper(with_clipping(optimizers.MultiOptimizer(both), GlobalNorm(2.5)), variables)
    step([3.0], [4.0]), step([np.nan], [4.0])
    assert [v.numpy()[0] for v in variables] == [-1.5, -4]


def test_any_wrapper_of_an_optimizer_that_accumulates_is_refused():
    class Wrapper(optimizers.Optimizer):
        def __init__(self, base):
            super().__init__(learning_rate=1.0)
            self.base = base

    inner = optimizers.SGD(gradient_accumulation_steps=2)
    for outer in Wrapper(inner), optimizers.MultiOptimizer(optimizers.OptimizerMap(inner)):
        with pytest.raises(ValueError, match="each micro-batch"):
            with_clipping(outer, GlobalNorm(1))


def test_a_frozen_variable_that_is_given_a_gradient_is_clipped():
    weight, optimizer = zeros(), with_clipping(optimizers.SGD(1.0), GlobalNorm(2.5))
    optimizer.build([weight])
    weight.trainable = False
    optimizer.apply([keras.ops.array([3.0, 4.0])], [weight])
    assert weight.numpy().tolist() == [-1.5, -2]


def test_agc_reads_units_from_layers():
    x = keras.Input((3, 3, 2))
    y = keras.layers.Conv2DTranspose(3, 2, use_bias=False)(x)
    y = keras.layers.DepthwiseConv2D(2, depth_multiplier=2, use_bias=False)(y)
    model = keras.Model(x, keras.layers.EinsumDense("abcd,dhk->abchk", (3, 3, 2, 4))(y))
    configured = with_clipping(optimizers.SGD(1.0), AGC(0.1), model=model)
    optimizer = optimizers.deserialize(optimizers.serialize(configured))
    before = model.get_weights()
    optimizer.apply([keras.ops.ones(w.shape) for w in before], model.trainable_variables)
    for old, new, axes in zip(before, model.get_weights(), [(0, 1, 3), (0, 1), 0], strict=True):
        moved, size = (np.square(x).sum(axes) for x in (new - old, old))
        np.testing.assert_allclose(moved, 0.01 * size, rtol=1e-4)


def test_schedule_functions_run_but_cannot_be_saved(stepper):
    optimizer = with_clipping("sgd", GlobalNorm(lambda step: 1.0 / (1 + step)))
    step = stepper(optimizer, [zeros()])
    step([3.0, 4.0]), step([3.0, 4.0])
    assert report(optimizer).norm_after == pytest.approx(0.5)
    with pytest.raises(ValueError, match="cannot be saved with a Keras model"):
        optimizer.get_config()


def test_pickle():
    copy = pickle.loads(pickle.dumps(with_clipping("adam", Value(1), max_skips=3)))
    assert copy.get_config()["gradclip"].items() >= {"rules": "Value(1.0)", "max_skips": 3}.items()


@pytest.mark.parametrize(
    ("option", "rule"),
    [("clipnorm", "TensorNorm"), ("clipvalue", "Value"), ("global_clipnorm", "GlobalNorm")],
)
def test_keras_own_clipping_is_refused(option, rule):
    with pytest.raises(ValueError, match=rf"put {rule}\(2.0\) among"):
        with_clipping(optimizers.SGD(**{option: 2.0}), [])
    optimizer = with_clipping("sgd", [])
    setattr(optimizer, option, 2.0)
    with pytest.raises(ValueError, match=rule):
        optimizer.apply([keras.ops.ones(2)], [zeros()])


def test_mistakes_are_explained():
    one, weight = keras.ops.ones(2), zeros()
    by_epoch = GlobalNorm(piecewise({0: 1}, unit="epoch"))
    newer = with_clipping("sgd", []).get_config()
    newer["gradclip"]["version"] = 2
    for call, message in [
        (lambda: with_clipping("sgd", [], nonfinite="raise"), "cannot work in traced code"),
        (lambda: with_clipping("sgd", [], log="run.jsonl"), "ReportCallback"),
        (lambda: with_clipping("sgd", [], log_every=2), "ReportCallback"),
        (lambda: with_clipping("sgd", [], model=3), "must be a Keras model"),
        (lambda: with_clipping("sgd", [], model=keras.Layer()).build([weight]), "holds none"),
        (lambda: with_clipping(optimizers.SGD, []), "must be a Keras 3 optimizer"),
        (lambda: with_clipping(with_clipping("sgd", []), []), "already clips"),
        (lambda: with_clipping("sgd", Value(1, only="head.*")).build([weight]), "matches no"),
        (lambda: with_clipping("sgd", by_epoch).apply([one], [weight]), "supplied the epoch"),
        (lambda: with_clipping("sgd", []).apply([one], [weight] * 2), "1 gradients for 2"),
        (lambda: with_clipping("sgd", []).apply([one, 2 * one], [weight] * 2), "listed twice"),
        (lambda: type(with_clipping("sgd", [])).from_config(newer), "Upgrade gradclip"),
        (lambda: report(optimizers.SGD()), "Wrap it"),
        (lambda: inspect(one), "must be a list"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
