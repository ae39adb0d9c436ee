"""How to get into one optimizer's methods."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from gradclip.torch._optimizers import behind_proxies


def outside_compiler(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.disable`, which would take a fifth of a small clip, only where it matters."""
    disabled = torch._disable_dynamo(lambda *args, **kwargs: function(*args, **kwargs))
    compiler = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", None)

    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or compiler():  # type: ignore[misc]
            return disabled(*args, **kwargs)
        return function(*args, **kwargs)

    return disabled if compiler is None else call


def runs_hooks(optimizer: Optimizer) -> bool:
    """Optimizer.__init__ is what makes a class run hooks, and wrappers often leave it out."""
    hooked = getattr(type(optimizer).step, "hooked", False)
    return hooked and hasattr(optimizer, "_optimizer_step_pre_hooks")


def intercept(optimizer: Optimizer, name: str, around: Callable[..., Any]) -> Callable[[], None]:
    """Route a method of this one optimizer through `around`. Return what undoes that."""
    attributes, inner = optimizer.__dict__, getattr(optimizer, name, None)
    if inner is None:
        return lambda: None
    earlier, active = attributes.get(name), True

    @functools.wraps(getattr(inner, "__func__", inner))
    def method(owner: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if owner is not optimizer:  # a deep copy of a plain class keeps its attributes
            return getattr(type(owner), name)(owner, *args, **kwargs)
        return around(inner, *args, **kwargs) if active else inner(*args, **kwargs)

    def undo() -> None:
        nonlocal active
        active = False
        if attributes.get(name) is bound:  # else it was wrapped again, and stays as a no-op
            del attributes[name]
            attributes.update({} if earlier is None else {name: earlier})

    # LR schedulers need `step` to be a bound method.
    attributes[name] = bound = types.MethodType(method, optimizer)
    return undo


@functools.cache
def forward_from_proxies(kind: type, name: str) -> None:
    """Lightning's proxies subclass `kind`, so they would run its method past an interception."""
    method = getattr(kind, name)

    @functools.wraps(method)
    def forwarding(self: Any, *args: Any, **kwargs: Any) -> Any:
        optimizer = behind_proxies(self)
        if optimizer is not self and name in vars(optimizer):
            return getattr(optimizer, name)(*args, **kwargs)
        return method(self, *args, **kwargs)

    setattr(kind, name, forwarding)


def renew_saved_step(proxy: Any) -> None:
    """Under a loss scaler, Accelerate calls the `step` that it found when it was prepared."""
    if "_optimizer_original_step_method" in vars(proxy):
        proxy.__setstate__({})  # which looks it up again


def closure_of(args: Any, kwargs: Any) -> Any:
    """The closure among the arguments of a `step`, or `None`."""
    return kwargs.get("closure") or (args[0] if args and callable(args[0]) else None)


def with_closure(args: Any, kwargs: Any, closure: Callable[..., Any]) -> tuple[Any, Any]:
    """The arguments of a `step` that has a closure, with another in its place."""
    if kwargs.get("closure") is not None:
        return args, {**kwargs, "closure": closure}
    return (closure, *args[1:]), kwargs
