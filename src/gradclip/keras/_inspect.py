"""`inspect` for Keras, whose variables hold no gradient of their own."""

from collections.abc import Sequence
from typing import Any

import keras

from gradclip._core.inspection import Inspection, Item
from gradclip._rules.selection import numbered
from gradclip._traced.keras_layers import name_of
from gradclip.keras._backends import backend


def inspect(grads: Any, params: Any = None) -> Inspection:
    """The list `grads` by name, which prints as a table.

    `params` is the variables, or the model whose `trainable_variables` they are. On PyTorch, where
    `backward` leaves the gradients with the weights, `inspect(model)` is enough.

    >>> import keras
    >>> inspect([keras.ops.array([3.0, 4.0])], [keras.Variable([10.0, 0.0], name="kernel")])
    name    shape  dtype    norm   share  largest  norm/weight  non-finite
    ------  -----  -------  ----  ------  -------  -----------  ----------
    kernel  (2,)   float32     5  100.0%        4          0.5           0
    ------  -----  -------  ----  ------  -------  -----------  ----------
    total                      5                4                        0
    """
    if isinstance(grads, keras.Layer) and keras.config.backend() == "torch" and params is None:
        grads, params = [variable.value.grad for variable in grads.trainable_variables], grads
    variables = getattr(params, "trainable_variables", params)
    if not isinstance(grads, Sequence):
        raise TypeError(
            f"grads must be a list of gradients, but got a {type(grads).__name__}. Call "
            "inspect(grads, model), or after fit read report(model.optimizer).norms."
        )
    if variables is not None and len(variables) != len(grads):
        raise ValueError(f"There are {len(grads)} gradients for {len(variables)} variables.")
    if any(map(backend.is_traced, grads)):
        raise TypeError(
            "inspect needs values, and these gradients are being traced. Compile with "
            "run_eagerly=True, or read report(model.optimizer).norms."
        )
    names = numbered(map(str, range(len(grads))) if variables is None else map(name_of, variables))
    items = [
        Item(name, backend.tensor(name, grad), variable)
        for name, grad, variable in zip(names, grads, variables or [None] * len(grads), strict=True)
    ]
    return Inspection(items, backend.elements)
