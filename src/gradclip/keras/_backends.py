"""What differs between Keras' backends: the arrays, the replicas, and how to leave out a step."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import keras
import numpy as np

from gradclip._traced.ops import Ops

Step = Callable[[list[Any]], None]


class _Eager:
    def namespace(self, bits: int) -> Ops:
        raise NotImplementedError

    def plain(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, kept from any tool that would rewrite its Python."""
        return function

    def tensor(self, name: str, grad: Any) -> Any:
        return None if grad is None else keras.ops.convert_to_tensor(grad, sparse=False)

    def elements(self, tensor: Any) -> np.ndarray:
        return keras.ops.convert_to_numpy(tensor)

    def is_traced(self, value: Any) -> bool:
        return False

    def scope_of(self, optimizer: Any) -> AbstractContextManager[Any]:
        return nullcontext()

    def summed(self, grads: list[Any]) -> list[Any]:
        """The sum over replicas, where the optimizer is what takes it."""
        return grads

    def share(self, grads: list[Any]) -> list[Any]:
        return grads

    def either(self, skipped: Any, skip: Step, step: Step, grads: list[Any], state: Any) -> None:
        """Call `skip` or `step` with `grads`. They assign only to the variables in `state`."""
        (skip if skipped else step)(grads)


class _Torch(_Eager):
    def namespace(self, bits: int) -> Ops:
        from gradclip._traced.torch_ops import namespace

        return namespace(bits, keras.ops.zeros(()).device)

    def plain(self, function: Callable[..., Any]) -> Callable[..., Any]:
        import torch

        return torch.compiler.disable(torch.no_grad()(function))

    def tensor(self, name: str, grad: Any) -> Any:
        if grad is None:
            return None
        return grad.to_dense() if hasattr(grad, "to_dense") else keras.ops.convert_to_tensor(grad)


class _Jax(_Eager):
    def namespace(self, bits: int) -> Ops:
        from gradclip._traced.jax_ops import namespace

        return namespace(bits)

    def is_traced(self, value: Any) -> bool:
        from gradclip._traced.jax_ops import is_traced

        return is_traced(value)

    def either(self, skipped: Any, skip: Step, step: Step, grads: list[Any], state: Any) -> None:
        if not self.is_traced(skipped):
            return super().either(skipped, skip, step, grads, state)
        # Both run, and a select chooses. Unlike a branch, that lets XLA fuse scale and update.
        before = [variable.value for variable in state]
        step(grads)
        stepped = [variable.value for variable in state]
        for variable, value in zip(state, before, strict=True):
            variable.assign(value)
        skip(grads)
        for variable, value in zip(state, stepped, strict=True):
            if value is not variable.value:
                variable.assign(keras.ops.where(skipped, variable.value, value))


class _TensorFlow(_Eager):
    def __init__(self) -> None:
        import tensorflow as tf

        from gradclip._traced import tensorflow_ops as arrays

        self.tf, self.arrays = tf, arrays

    def namespace(self, bits: int) -> Ops:
        return self.arrays.namespace(bits)

    def plain(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return self.tf.autograph.experimental.do_not_convert(function)

    def tensor(self, name: str, grad: Any) -> Any:
        return self.arrays.as_gradient(repr(name), grad)

    def elements(self, tensor: Any) -> np.ndarray:
        return self.arrays.elements(tensor)

    def is_traced(self, value: Any) -> bool:
        return not self.tf.executing_eagerly()

    def scope_of(self, optimizer: Any) -> AbstractContextManager[Any]:
        strategy = optimizer._distribution_strategy
        return nullcontext() if self.tf.distribute.has_strategy() else strategy.scope()

    def summed(self, grads: list[Any]) -> list[Any]:
        return self.arrays.summed_over_replicas(grads)

    def share(self, grads: list[Any]) -> list[Any]:
        return self.arrays.share_of_replica(grads)

    def either(self, skipped: Any, skip: Step, step: Step, grads: list[Any], state: Any) -> None:
        tf = self.tf
        if tf.__internal__.distribute.strategy_supports_no_merge_call():
            tf.cond(skipped, lambda: skip(grads), lambda: step(grads))
            return

        # The update meets the other replicas, which it may not do from inside its own branch.
        def together(strategy: Any, skipped: Any, grads: list[Any]) -> None:
            def on_each(function: Step) -> None:
                strategy.extended.call_for_each_replica(self.plain(function), args=(grads,))

            agreed = strategy.experimental_local_results(skipped)[0]
            tf.cond(agreed, lambda: on_each(skip), lambda: on_each(step))

        tf.distribute.get_replica_context().merge_call(self.plain(together), args=(skipped, grads))


def _chosen() -> _Eager:
    known = {"tensorflow": _TensorFlow, "jax": _Jax, "torch": _Torch}
    name = keras.config.backend() if hasattr(keras, "config") else "Keras 2"
    if name not in known:
        raise ImportError(
            f"gradclip.keras needs Keras 3 on a backend that trains, but found {name!r}. Set "
            f"KERAS_BACKEND to one of {', '.join(known)}."
        )
    return known[name]()


backend = _chosen()
