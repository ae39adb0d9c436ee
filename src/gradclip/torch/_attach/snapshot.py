"""Takes back a step that another library's optimizer had begun before the clip could decide."""

import contextlib
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode

_COUNTERS = (int, float, type(None))


def parameters_of(optimizer: Any) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


class Snapshot:
    """Optimizers' counters and groups at once, and their weights and state only when needed.

    Flags and queues among the attributes are left as the step set them. They follow the loop, as
    Opacus' do its micro-batches, and the loop has moved on.
    """

    def __init__(self, optimizers: Sequence[Any], *, gradients: bool = True) -> None:
        self._optimizers, self._keeps_gradients = optimizers, gradients
        self._attributes = [_of_types(x, _COUNTERS) for x in optimizers]
        self._dicts = {id(g): (g, dict(g)) for x in optimizers for g in x.param_groups}
        self._seen: set[int] = set()
        self._tensors: list[tuple[Tensor, Tensor]] = []
        self._generators: list[tuple[torch.Generator, Tensor]] = []
        self._gradients: list[tuple[Tensor, Any, Any]] = []
        self._watch: _Watch | None = None
        self.has_tensors = False

    def watch(self) -> None:
        """Call `keep_tensors` before the first operation on a tensor. Most steps make none."""
        if not self.has_tensors and self._watch is None:
            self._watch = _Watch(self.keep_tensors).__enter__()

    def stop_watching(self) -> None:
        if self._watch is not None:
            self._watch.callback = None
            if _get_current_function_mode() is self._watch:  # else a later call finds it on top
                self._watch.__exit__(None, None, None)
                self._watch = None

    def keep_tensors(self) -> None:
        if self.has_tensors:
            return
        self.has_tensors = True
        for optimizer, attributes in zip(self._optimizers, self._attributes, strict=True):
            attributes.update(_of_types(optimizer, (Tensor, torch.nn.Parameter)))
            own = [x for name, x in vars(optimizer).items() if not name.endswith("_hooks")]
            self._keep([own, getattr(optimizer, "state", None), optimizer.param_groups])
        for param in parameters_of(self._optimizers[0]) if self._keeps_gradients else ():
            grad = param.grad
            self._gradients.append((param, grad, None if grad is None else grad.detach().clone()))

    def gradients_are_as_kept(self) -> bool:
        return all(
            param.grad is grad and (grad is None or torch.equal(_local(grad), _local(copy)))
            for param, grad, copy in self._gradients
        )

    @torch.no_grad()
    def restore(self, *, gradients: bool = False) -> None:
        self.stop_watching()
        for optimizer, attributes in zip(self._optimizers, self._attributes, strict=True):
            vars(optimizer).update(attributes)
        for mapping, items in self._dicts.values():
            mapping.clear()
            mapping.update(items)
        for tensor, copy in self._tensors:
            tensor.copy_(copy)
        for generator, state in self._generators:
            generator.set_state(state)
        for param, grad, copy in self._gradients if gradients else ():
            param.grad = grad if grad is None else grad.copy_(copy)

    def _keep(self, value: Any) -> None:
        if id(value) in self._seen:
            return
        if isinstance(value, (list, tuple, deque)):  # not marked: the id of a temporary may recur
            for item in value:
                self._keep(item)
            return
        self._seen.add(id(value))
        if isinstance(value, Tensor):
            with contextlib.suppress(ValueError):  # a lazy parameter has no values yet
                self._tensors.append((value, value.detach().clone()))
        elif isinstance(value, torch.Generator):
            self._generators.append((value, value.get_state()))
        elif isinstance(value, dict):
            self._dicts.setdefault(id(value), (value, dict(value)))
            self._keep(list(value.values()))


class _Watch(TorchFunctionMode):
    def __init__(self, callback: Callable[[], None] | None) -> None:
        super().__init__()
        self.callback = callback

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.callback and any(isinstance(x, (Tensor, list, tuple)) for x in args):
            callback, self.callback = self.callback, None
            callback()
        return func(*args, **(kwargs or {}))


def _of_types(optimizer: Any, types: tuple[type, ...]) -> dict[str, Any]:
    return {name: value for name, value in vars(optimizer).items() if type(value) in types}


def _local(grad: Any) -> Tensor:
    return getattr(grad, "_local_tensor", grad).to_dense()
