"""What `patch` does: it attaches every optimizer, in code that never calls gradclip."""

import functools
import itertools
import os
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradclip._rules.checks import warn
from gradclip._rules.text import Rules
from gradclip.torch import _attach
from gradclip.torch._attach.methods import outside_compiler
from gradclip.torch._deepspeed import refuse_inner_optimizer
from gradclip.torch._introspect import instances
from gradclip.torch._optimizers import _members, parameters_of
from gradclip.torch._per_example.clipping import PerExample
from gradclip.torch._scripts.own_clips import Earlier, OwnClips, mark_of, restore
from gradclip.torch._scripts.replacing import Models, Replacements
from gradclip.torch._step import Step

# One NaN reward spoils each of the 320 steps that PPO takes on a rollout, and the next is sound.
_MAX_SKIPS = 1000

_active: "list[Patch]" = []


class Patch:
    """An optimizer is attached as late as can be, when its wrappers and its model are known."""

    def __init__(self, rules: Rules | None, log: str | None, explain: bool | str) -> None:
        if _active:
            raise RuntimeError(
                "PyTorch is already patched, by an earlier patch() or by `gradclip run`. Undo that "
                "first, or leave this call out."
            )
        self._rules, self._log, self._explain = [] if rules is None else rules, log, explain
        self._numbers, self._models = itertools.count(), Models()
        self._known: weakref.WeakSet[Optimizer] = weakref.WeakSet(instances(Optimizer))
        self._waiting: weakref.WeakSet[Optimizer] = weakref.WeakSet(self._known)
        self._unguarded: weakref.WeakKeyDictionary[Optimizer, str] = weakref.WeakKeyDictionary()
        self._misfits: weakref.WeakKeyDictionary[Optimizer, str] = weakref.WeakKeyDictionary()
        self._steps: weakref.WeakSet[Any] = weakref.WeakSet()  # of the clippers that it made
        self._losses: list[Any] = []
        self._scaled: tuple[int, Any] = (0, None)  # the id of a scaled loss, and that loss
        self._new_batch = self._in_backward = False
        self._replace = replace = Replacements()
        self._attach = _attach.attach
        self._own_clips = OwnClips(replace, rules is not None, self._adopt_holders)
        replace.functions({_attach.attach: self._step_aside})
        replace.on_new_optimizer(self._new_optimizer)
        replace.attribute(Step, "take", self._take)
        replace.attribute(torch.autograd, "backward", self._backward)
        replace.attribute(PerExample, "backward", self._backward_per_example)
        replace.attribute(torch.amp.GradScaler, "scale", self._scale)
        replace.attribute(Optimizer, "zero_grad", self._zero_grad)
        replace.attribute(nn.Module, "zero_grad", self._zero_grad)
        self._hooks = [register_optimizer_step_pre_hook(outside_compiler(self._before_step))]
        if explain:  # it has to see the forward pass of the first step too
            hook = outside_compiler(self._before_forward)
            self._hooks.append(nn.modules.module.register_module_forward_pre_hook(hook))
        _active.append(self)

    def __call__(self) -> None:
        """Detach every optimizer, and put each function back. A second call does nothing."""
        if self in _active:
            _active.remove(self)
            self._replace.undo()
            for hook in self._hooks:
                hook.remove()
            for step in list(self._steps):
                step.clipper.detach()

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *error: object) -> None:
        self()

    # Finding optimizers

    def _new_optimizer(self, optimizer: Optimizer) -> None:
        if optimizer not in self._known:
            self._known.add(optimizer)
            self._waiting.add(optimizer)

    def _before_forward(self, module: nn.Module, _: Any) -> None:
        if torch.is_grad_enabled():
            self._adopt_holders(module.parameters())

    def _adopt_holders(self, params: Iterable[Tensor]) -> None:
        wanted = set(map(id, params)) if self._waiting else set()
        for optimizer in list(self._waiting) if wanted else ():
            if optimizer in self._waiting and not wanted.isdisjoint(
                map(id, parameters_of(optimizer))
            ):
                self._adopt(optimizer)

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        self._new_optimizer(optimizer)
        if optimizer in self._waiting:
            self._adopt(optimizer)
        if optimizer in self._misfits:
            raise ValueError(self._misfits[optimizer])
        if optimizer in self._unguarded:
            self._own_clips.mark(parameters_of(optimizer), guarded=False)
            if reason := self._unguarded[optimizer]:
                self._unguarded[optimizer] = ""
                warn(f"gradclip leaves a {type(optimizer).__name__} as it is, unguarded. {reason}")

    def _adopt(self, optimizer: Optimizer) -> None:
        family = _family(optimizer)
        self._known.update(family)
        self._waiting.difference_update(family)
        if _attached_to(family):
            self._unguarded.update(dict.fromkeys(family, ""))
            return
        try:
            refuse_inner_optimizer(optimizer)  # attaching would turn DeepSpeed's own clip off
            self._guard(family[0])
        except (TypeError, ValueError) as error:
            try:
                refuse_inner_optimizer(optimizer)
                self._attach(family[0], []).detach()
            except (TypeError, ValueError) as refusal:
                self._unguarded.update(dict.fromkeys(family, str(refusal)))
            else:  # it is the rules that do not fit, which matters only if this optimizer steps
                self._misfits.update(dict.fromkeys(family, str(error)))

    def _guard(self, optimizer: Optimizer) -> None:
        params = parameters_of(optimizer)
        options: dict[str, Any] = {"model": self._models.owner(params), "log": self._log}
        options["max_skips"] = _MAX_SKIPS
        try:
            clipper = self._attach(optimizer, self._rules, explain=self._explain, **options)
        except ValueError as error:
            clipper = self._attach(optimizer, self._rules, **options)
            warn(f"gradclip cannot explain the steps of this {type(optimizer).__name__}. {error}")
        handed: dict[int | None, Earlier] = {}  # a GPU's Reports come some steps late
        ledger, listener = clipper._ledger, functools.partial(restore, handed)
        if (explain := ledger.first_listener) is None:
            ledger.listeners.insert(0, listener)
        else:  # a spike shows only in the norm from before the script's clip
            ledger.first_listener = lambda report: listener(report) or explain(report)
        vars(clipper._step).update(clipper=clipper, handed=handed)  # to live as the optimizer does
        self._steps.add(clipper._step)
        self._own_clips.mark(params, guarded=True)

    def _step_aside(self, attach: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """The script attaches an optimizer itself, maybe after it has taken steps."""
        if isinstance(optimizer, Optimizer):
            family = _family(optimizer)
            for clipper in _attached_to(family):
                if clipper._step in self._steps:
                    self._steps.remove(clipper._step)
                    clipper.detach()
            self._known.update(family)
            self._waiting.difference_update(family)
            self._unguarded.update(dict.fromkeys(family, ""))
            self._own_clips.mark(parameters_of(optimizer), guarded=False)
        return attach(optimizer, *args, **kwargs)

    # Each step

    def _take(self, take: Any, step: Any, *args: Any, **kwargs: Any) -> Any:
        if step in self._steps:
            step.handed[step.ledger.steps] = self._own_clips.hand_over(step.source.params)
            if self._log is not None:
                self._record(step.clipper)
            self._new_batch = True
        return take(step, *args, **kwargs)

    def _record(self, clipper: Any) -> None:
        if clipper.report is None and (number := next(self._numbers)):
            stem, suffix = os.path.splitext(str(self._log))
            clipper._ledger.log.__setstate__({"path": f"{stem}.{number}{suffix}", "every": None})
        if losses := self._losses:  # micro-batches add up, as their gradients do
            clipper.record(loss=sum(losses[1:], losses[0]))

    def _backward(self, backward: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if self._in_backward:  # a checkpointed block has a backward pass of its own
            return backward(tensors, *args, **kwargs)
        if self._new_batch:
            self._losses, self._new_batch = [], False
        if (
            isinstance(tensors, Tensor)
            and tensors.numel() == 1
            and not hasattr(tensors, "placements")
        ):
            scaled, loss = self._scaled
            self._losses.append(_kept(loss if id(tensors) == scaled else tensors))
        waiting = [(p, mark_of(p)) for x in self._waiting or () for p in parameters_of(x)]
        self._scaled, self._in_backward = (0, None), True
        try:
            result = backward(tensors, *args, **kwargs)
        finally:
            self._in_backward = False
        if waiting:
            self._adopt_holders(param for param, mark in waiting if mark_of(param) != mark)
        self._own_clips.after_backward()
        return result

    def _backward_per_example(self, backward: Any, clip: Any, losses: Any, **kwargs: Any) -> Any:
        """Its own backward pass starts from a stand-in, which is no loss."""
        examples = backward(clip, losses, **kwargs)
        self._losses[-1:] = [_kept(losses.mean())]
        return examples

    def _scale(self, scale: Any, scaler: Any, outputs: Any) -> Any:
        scaled = scale(scaler, outputs)
        if isinstance(outputs, Tensor):
            self._scaled = id(scaled), outputs.detach()
        return scaled

    def _zero_grad(self, zero_grad: Any, *args: Any, **kwargs: Any) -> Any:
        self._new_batch = True
        return zero_grad(*args, **kwargs)


def _kept(loss: Tensor) -> Any:
    """A number costs a tenth of a tensor, but on a GPU it would wait for the device."""
    return loss.item() if loss.is_cpu else loss.detach().reshape(())


def _family(optimizer: Optimizer) -> list[Optimizer]:
    """The outermost wrapper around an optimizer, and then all that this holds."""
    everyone, chain = instances(Optimizer), [optimizer]
    while outer := [x for x in everyone if x not in chain and chain[-1] in _members(x)]:
        chain.append(outer[0])
    family = chain[-1:]
    for each in family:
        family += [member for member in _members(each) if member not in family]
    return family


def _attached_to(family: list[Optimizer]) -> list[Any]:
    return [x for x in list(_attach._attached) if any(layer in family for layer in x._layers)]
