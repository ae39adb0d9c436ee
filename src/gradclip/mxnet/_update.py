"""`UpdateNorm` in MXNet's own operations, on the first context's weights."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from mxnet import autograd

from gradclip._core.update import Update, limit_update
from gradclip._rules.namespace import HOST
from gradclip._rules.norms import Scale
from gradclip._rules.update import Sizes, UpdateNorm
from gradclip.mxnet._operations import DeviceGradients, _beside, _legacy


def limited(
    rule: UpdateNorm, ratio: float, params: Sequence[Any], step: Callable[[], None]
) -> Update:
    """Call `step`, and shorten what it has added to `params`, on every context."""
    copies = [[_legacy(data) for data in param.list_data()] for param in params]
    with autograd.pause():
        before = [first.copy() for first, *_ in copies]
    step()
    if not params:
        return Update()

    def updates() -> Iterable[Any]:
        for (first, *_), old in zip(copies, before, strict=True):
            yield first.astype("float64") - old.astype("float64")

    def shorten(scale: Scale) -> None:
        for contexts, old, update in zip(copies, before, updates(), strict=True):
            root, wide = _beside(update, scale.root), old.astype("float64")
            new = (wide + update * root * root).astype(old.dtype) if scale.root else old
            for data in contexts:
                new.copyto(data)

    with autograd.pause():
        norms = DeviceGradients([_norm(before), _norm(updates())])
        (((weights, update), _, multiplier),) = norms.measure([2.0])
        root_count = math.sqrt(sum(old.size for old in before))
        sizes = Sizes(float(weights) * multiplier, root_count, float(update), multiplier)
        return limit_update(HOST, rule, ratio, sizes, shorten)


def _norm(arrays: Iterable[Any]) -> Any:
    """Their joint norm, left on the device. Only one array at a time has to exist."""
    norms = [DeviceGradients([array]).total_on_device() for array in arrays]
    return DeviceGradients(norms).total_on_device()
