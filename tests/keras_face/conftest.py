"""These tests run once for each backend, which KERAS_BACKEND chooses."""

import os

# Compiling is most of these tests' time. This spares LLVM's passes and keeps XLA's own rewrites.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"

import keras
import pytest

BACKEND = keras.config.backend()

if BACKEND == "tensorflow":
    import tensorflow as tf

    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
    )

_ONLY_ON = {"test_replicas.py": "tensorflow", "test_waiting.py": "torch"}
collect_ignore = [name for name, backend in _ONLY_ON.items() if backend != BACKEND]


def pytest_collection_modifyitems(items):
    # Keras' variables and PyTorch's tensors predate NumPy 2's `copy=`.
    ignored = "ignore:__array__ implementation doesn't accept a copy keyword:DeprecationWarning"
    for item in items:
        item.add_marker(pytest.mark.filterwarnings(ignored))


@pytest.fixture(scope="session")
def stepper():
    """Makes a function that applies NumPy gradients as this backend's `fit` would."""

    def make(optimizer, variables):
        if not optimizer.built:
            optimizer.build(variables)
        apply = _compiled(optimizer, variables)
        return lambda *grads: apply(
            [
                None if grad is None else keras.ops.convert_to_tensor(grad, variable.dtype)
                for grad, variable in zip(grads, variables, strict=True)
            ]
        )

    return make


def _compiled(optimizer, variables):
    if BACKEND == "torch":
        return optimizer.apply
    if BACKEND == "tensorflow":
        return tf.function(lambda grads: optimizer.apply(grads), autograph=False)
    import jax

    stateless = jax.jit(optimizer.stateless_apply)

    def apply(grads):
        own, weights = ([v.value for v in group] for group in (optimizer.variables, variables))
        weights, own = stateless(own, grads, weights)
        for variable, value in zip(variables + optimizer.variables, weights + own, strict=True):
            variable.assign(value)

    return apply
