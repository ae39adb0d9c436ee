"""Replaces functions in a running program, and finds the objects that it never handed over."""

import functools
import sys
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from gradclip.torch._attach.methods import outside_compiler
from gradclip.torch._introspect import instances
from gradclip.torch._names import module_parameters

Around = Callable[..., Any]
"""Stands in for a function. It gets that function, and then the caller's arguments."""

FSDP1 = "torch.distributed.fsdp", "FullyShardedDataParallel"


class Replacements:
    """After `undo`, a replacement that someone still holds only calls the original."""

    def __init__(self) -> None:
        self._functions: dict[int, Any] = {}  # the original, by the id of its replacement
        self._methods: dict[tuple[Any, str], Any] = {}
        self._alive: list[Any] = []
        self._active = True

    def functions(self, arounds: dict[Any, Around], spare: Iterable[Any] = ()) -> None:
        """Replace them in every module but `spare`, so also where `from … import` put them."""
        new = {id(old): self._wrapper(old, around) for old, around in arounds.items()}
        self._functions |= {id(each): each.__wrapped__ for each in new.values()}
        _rebind(new, list(spare))

    def attribute(self, owner: Any, name: str, around: Around) -> None:
        """Replace it in one class or module, once."""
        if (owner, name) not in self._methods:
            self._methods[owner, name] = vars(owner)[name]
            setattr(owner, name, self._wrapper(vars(owner)[name], around))

    def method_if_imported(self, module: str, kind: str, name: str, around: Around) -> None:
        if (owner := getattr(sys.modules.get(module), kind, None)) is not None:
            self.attribute(owner, name, around)

    def on_new_optimizer(self, listener: Callable[[Optimizer], None]) -> None:
        """Call `listener` for each one that is built, unpickled or copied, maybe many times."""

        def made(make: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
            make(optimizer, *args, **kwargs)
            listener(optimizer)

        self.attribute(Optimizer, "__init__", made)
        self.attribute(Optimizer, "__setstate__", made)

    def undo(self) -> None:
        self._active = False
        _rebind(self._functions, [])
        for (owner, name), original in self._methods.items():
            if getattr(vars(owner)[name], "__wrapped__", None) is original:
                setattr(owner, name, original)

    def _wrapper(self, original: Any, around: Around) -> Any:
        around = outside_compiler(around)

        @functools.wraps(original)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs) if self._active else original(*args, **kwargs)

        self._alive.append(replacement)  # or another object could take its id
        return replacement


def _rebind(new: dict[int, Any], spare: list[Any]) -> None:
    for module in list(sys.modules.values()):
        if issubclass(type(module), types.ModuleType) and module not in spare:
            names = object.__getattribute__(module, "__dict__")  # vars() wakes a lazy module
            if not new.keys().isdisjoint(map(id, names.values())):
                names.update({name: new[id(x)] for name, x in names.items() if id(x) in new})


class Models:
    """Finds the outermost module that owns some parameters. A search takes about 0.1 s."""

    def __init__(self) -> None:
        self._last: Callable[[], nn.Module | None] = lambda: None

    def owner(self, params: list[Tensor]) -> nn.Module | None:
        """Where several share them, as an encoder and a decoder do, names start with the class."""
        left, last = set(map(id, params)), self._last()
        if last is not None and left <= set(map(id, module_parameters(last))):
            return last
        modules = [
            x for x in instances(nn.Module) if "_modules" in object.__getattribute__(x, "__dict__")
        ]
        inner = {id(child) for module in modules for child in module._modules.values()}
        roots = [(x, {id(p) for p in x.parameters()}) for x in modules if id(x) not in inner]
        found: dict[str, nn.Module] = {}
        while roots := [(root, owned) for root, owned in roots if owned & left]:
            root, owned = max(roots, key=lambda pair: (len(pair[1] & left), len(pair[1])))
            name = type(root).__name__
            found[f"{name}{len(found)}" if name in found else name] = root
            left -= owned
        if len(found) != 1:
            return nn.ModuleDict(found) if found else None
        self._last = weakref.ref(root)
        return root
