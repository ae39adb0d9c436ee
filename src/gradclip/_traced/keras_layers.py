"""Names and output axes of Keras' and TensorFlow's variables. It imports neither."""

from collections.abc import Iterator
from typing import Any

LAST = (-1, 1)  # as `Units`: the outputs lie along one axis, the last


def name_of(variable: Any) -> str:
    path = getattr(variable, "path", None) or variable.name
    return path.removesuffix(":0").replace("/", ".")


def output_units(model: Any) -> dict[int, tuple[int, int]]:
    """By the `id` of each kernel in `model` whose outputs are not just its last axis, its units."""
    layers = model._flatten_layers() if hasattr(model, "_flatten_layers") else ()
    return {
        id(kernel): units
        for layer in layers
        for kernel, units in _kernels(layer)
        if kernel is not None and units != LAST
    }


def _kernels(layer: Any) -> Iterator[tuple[Any, tuple[int, int]]]:
    kinds = {kind.__name__ for kind in type(layer).__mro__}
    own = {variable.name: variable for variable in layer.weights}
    if kinds & {"Conv1DTranspose", "Conv2DTranspose", "Conv3DTranspose"}:
        yield own.get("kernel"), (-2, 1)
    elif kinds & {"DepthwiseConv1D", "DepthwiseConv2D"}:
        yield own.get("kernel"), (-2, 2)
    elif kinds & {"SeparableConv1D", "SeparableConv2D"}:
        yield own.get("depthwise_kernel"), (-2, 2)
    elif "EinsumDense" in kinds:
        yield own.get("kernel"), _einsum_units(layer.equation)


def _einsum_units(equation: str) -> tuple[int, int]:
    operands, output = equation.split("->")
    kernel = operands.split(",")[1]
    axes = [axis for axis, letter in enumerate(kernel) if letter in output]
    if not axes or axes[-1] - axes[0] >= len(axes):
        return LAST
    return axes[0] - len(kernel), len(axes)
