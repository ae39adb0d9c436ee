"""`gradclip check`, inside the script: turns its calls into the events of a `History`."""

import atexit
import contextlib
import inspect
import math
import os
import re
import sys
import sysconfig
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

import gradclip
from gradclip._core.report import Report
from gradclip._launch import results
from gradclip._rules.fixed import GlobalNorm, Value
from gradclip._rules.text import describe
from gradclip.torch import _attach, _dropins
from gradclip.torch._arguments import _flatten
from gradclip.torch._attach.methods import outside_compiler
from gradclip.torch._introspect import callers, is_checkpoint_probe
from gradclip.torch._names import module_entries
from gradclip.torch._optimizers import parameters_of
from gradclip.torch._per_example.clipping import PerExample
from gradclip.torch._scripts.history import (
    Clip,
    Gradient,
    History,
    Size,
    is_sharded,
    is_split,
    sizes,
    total,
)
from gradclip.torch._scripts.replacing import FSDP1, Models, Replacements
from gradclip.torch._scripts.verdict import BEFORE_AVERAGE, OF_SHARD, Place, Verdict
from gradclip.torch._sharded import is_distributed
from gradclip.torch._step import Step

_OURS = tuple(os.path.dirname(str(x.__file__)) + os.sep for x in (torch, gradclip))
_LIBRARY = re.compile(
    r".*[/\\](?:site|dist)-packages[/\\]|" + re.escape(sysconfig.get_path("stdlib"))
)
_DEPRECATED = inspect.getfile(nn.utils.clip_grad_norm.__code__)  # that of its decorator
_STEP = Optimizer.profile_hook_step(print).__code__  # of the function that runs a step's hooks
_MOST_OVERFLOWS = 100  # in a row; a scaler that is healthy needs about 20 at the start


def watch(steps: int, folder: str) -> None:
    """Watch this process, keep the findings in `folder`, and stop it once it is past `steps`."""
    atexit.register(Watcher(steps, folder).save)


class Watcher:
    def __init__(self, limit: int, folder: str) -> None:
        self._limit, self._folder, self._start = limit, folder, os.getcwd()
        self._steps = self._passes = self._overflows = self._rank = 0
        self._doubt: str | None = None
        self._verdict = Verdict(self._names)
        self._history = History(self._verdict)
        self._named: dict[int, str] = {}
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._parallel: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
        self._attached: weakref.WeakKeyDictionary[Step, Place] = weakref.WeakKeyDictionary()
        self._inside: list[str] = []  # "backward" and "clip", while they run
        self._weights: dict[int, list[Size]] = {}  # before a step, by the optimizer's id
        self._iterators: dict[int, Any] = {}  # that clips have used up
        self._unaveraged: set[int] = set()  # the ids of parameters under DDP's no_sync
        self._scale_was_read = self._probing = self._stopped = False
        self._install()

    def save(self) -> None:
        if not (self._steps or self._doubt):
            return
        found: dict[str, Any] = self._verdict.findings(self._steps)
        if self._doubt:  # the history may have gaps, and only what became of the weights is sure
            sure = [fault for fault in found["faults"] if fault["kind"] == "nan-in-weights"]
            found = {"faults": sure, "notes": [], "clips": []}
        found |= {"steps": self._steps, "rank": self._rank, "doubt": self._doubt}
        with contextlib.suppress(FileNotFoundError):  # a child may outlive the command
            results.save(self._folder, found)

    def undo(self) -> None:
        self._replaced.undo()
        for handle in self._handles:
            handle.remove()

    def _install(self) -> None:
        replace = self._replaced = Replacements()
        clips = ["clip_grad_norm_", "clip_grads_with_norm_", "clip_grad_value_"]
        arounds = {getattr(x, name): self._clip for x in (nn.utils, _dropins) for name in clips}
        replace.functions({**arounds, _attach.attach: self._attach})
        replace.on_new_optimizer(self._new_optimizer)
        replace.attribute(torch.autograd, "backward", self._backward)
        replace.attribute(Optimizer, "zero_grad", self._zero_grad)
        replace.attribute(nn.Module, "zero_grad", self._zero_grad)
        replace.attribute(Step, "take", self._clip_by_rules)
        replace.attribute(PerExample, "backward", self._clip_each_example)
        replace.attribute(torch.amp.GradScaler, "unscale_", self._unscale)
        replace.attribute(torch.amp.GradScaler, "get_scale", self._get_scale)
        replace.attribute(DistributedDataParallel, "__init__", self._new_parallel)
        if torch.distributed.is_available():
            replace.attribute(torch.distributed, "all_reduce", self._all_reduce)
        self._handles = [
            register_optimizer_step_pre_hook(outside_compiler(self._before_step)),
            register_optimizer_step_post_hook(outside_compiler(self._after_step)),
        ]

    def _follow_libraries(self) -> None:
        replace = self._replaced.method_if_imported
        replace(*FSDP1, "clip_grad_norm_", self._clip)
        replace(f"{FSDP1[0]}.sharded_grad_scaler", "ShardedGradScaler", "unscale_", self._unscale)
        replace("opacus.optimizers", "DPOptimizer", "pre_step", self._clip_each_example)
        replace("accelerate", "Accelerator", "clip_grad_norm_", self._accelerate_clip)

    @contextlib.contextmanager
    def _carefully(self) -> Iterator[None]:
        """An error of the watcher must neither break the script nor let it pass."""
        try:
            yield
        except Exception as error:
            self._doubt = self._doubt or f"gradclip could not follow the script: {error!r}."

    @contextlib.contextmanager
    def _within(self, name: str) -> Iterator[None]:
        self._inside.append(name)
        try:
            yield
        finally:
            self._inside.pop()

    def _look(self, params: list[Tensor] | None = None) -> None:
        if "backward" in self._inside:  # a hook is running, so what has changed is backward's work
            self._history.backward(self._passes, self._place(), self._history.follow(params or []))
        elif params is None:
            self._history.follow(p for x in list(self._optimizers) for p in parameters_of(x))
            self._history.look()
        else:
            self._history.look(self._history.follow(params))

    # Backward, averaging and unscaling

    def _backward(self, backward: Any, *args: Any, **kwargs: Any) -> Any:
        if self._inside:  # a checkpointed block has a backward pass of its own
            return backward(*args, **kwargs)
        self._stop_if_done()
        self._passes += 1
        with self._carefully():
            self._follow_libraries()
            self._look()
            quiet = [
                x
                for x in self._parallel  # no_sync acts only if it was on in the forward pass too
                if not (x.require_backward_grad_sync or x.require_forward_param_sync)
            ]
            self._unaveraged = {
                id(p) for x in quiet if x.process_group.size() > 1 for p in x.parameters()
            }
        with self._within("backward"):
            result = backward(*args, **kwargs)
        with self._carefully():
            self._history.backward(self._passes, self._place())
        return result

    def _zero_grad(self, zero_grad: Any, *args: Any, **kwargs: Any) -> Any:
        with self._carefully():
            if not (self._inside or _step_depth()):
                self._look()
        return zero_grad(*args, **kwargs)

    def _new_parallel(self, make: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        make(model, *args, **kwargs)
        self._parallel.add(model)

    def _all_reduce(self, reduce: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        with self._carefully():
            if not self._inside and torch.distributed.get_world_size() > 1:
                if not self._history.reduced:
                    self._look()
                self._history.reduced += tensor.numel()
                self._unaveraged = set()
        return reduce(tensor, *args, **kwargs)

    def _get_scale(self, get: Any, scaler: Any) -> Any:
        self._scale_was_read = True
        return get(scaler)

    def _unscale(self, unscale: Any, scaler: Any, optimizer: Any) -> None:
        if not scaler.is_enabled():
            return unscale(scaler, optimizer)
        with self._carefully():
            self._look()
        unscale(scaler, optimizer)
        with self._carefully():
            gradients = self._history.follow(parameters_of(optimizer))
            self._history.unscaled(gradients, float(scaler._scale), self._scale_was_read)
            self._history.changes(gradients)
            self._overflows += total(x.size for x in gradients).norm == math.inf

    # Clips

    def _accelerate_clip(self, clip: Any, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        """It calls torch only if there are gradients, and so would hide a clip that finds none."""
        bound = inspect.signature(clip).bind(accelerator, *args, **kwargs).arguments
        params, spent = self._unwind(bound)
        with self._carefully():
            if isinstance(params, list) and all(param.grad is None for param in params):
                self._look(params)
                self._record(params, bound["max_norm"], ["2-norm"], spent=spent)
        return clip(**bound)

    def _clip(self, clip: Any, *args: Any, **kwargs: Any) -> Any:
        """Any of the functions, or FSDP's method."""
        try:
            bound = inspect.signature(clip).bind(*args, **kwargs).arguments
        except TypeError:
            bound = None
        if bound is None or "clip" in self._inside:
            return clip(*args, **kwargs)
        listed, spent = self._unwind(bound)
        params, by_value, order = [], "clip_value" in bound, 2.0
        with self._carefully():
            params = list({id(x): x for x in _flatten(listed)}.values())
            order = math.inf if by_value else float(bound.get("norm_type", 2.0))
            self._look(params)
            local = _norm([x.grad for x in params], order)
        with self._within("clip"):
            result = clip(**bound)
        with self._carefully():
            limit = bound["clip_value" if by_value else "max_norm"]
            kind = "value" if by_value else f"{order:g}-norm"
            seen = self._record(params, limit, [kind], spent=spent)
            seen.site.name, seen.size = "clip by value" if by_value else "clip", local
            if not by_value and is_sharded(params):
                self._compare_with_shard(seen, bound.get("total_norm", result))
        return result

    def _unwind(self, arguments: dict[str, Any]) -> tuple[Any, bool]:
        """The parameters, in a form that can be read twice, and whether a clip has spent them."""
        given = arguments.get("parameters", arguments.get("self"))
        if not isinstance(given, Iterator):
            return given, False
        if listed := list(given):
            arguments["parameters"], self._iterators[id(given)] = listed, given
        return listed, not listed and id(given) in self._iterators

    def _compare_with_shard(self, clip: Clip, norm: Any) -> None:
        """Nothing here may join a collective, so the whole norm is known only from the clip."""
        if is_split(norm):
            clip.site.partial = True
            return
        norm = _number(norm)
        if math.isclose(norm, clip.size, rel_tol=1e-2):
            clip.faults["local-norm"] = {"whose": OF_SHARD}
        clip.size = norm

    def _clip_by_rules(self, take: Any, step: Step, *args: Any, **kwargs: Any) -> Any:
        with self._carefully():
            self._look(step.source.params)
        last = step.ledger.report
        with self._within("clip"):
            result = take(step, *args, **kwargs)
        with self._carefully():
            if (report := step.ledger.report) is not None and report is not last:
                self._record_rules(step, report)
        return result

    def _clip_each_example(self, clip: Any, owner: Any, *args: Any, **kwargs: Any) -> Any:
        result = clip(owner, *args, **kwargs)
        params = [p for x in list(self._optimizers) for p in parameters_of(x) if p.grad is not None]
        if getattr(owner, "_limit", None) != math.inf:
            self._verdict.clipped_unseen(params, f"{type(owner).__name__} clips each example.")
        return result

    def _attach(self, attach: Any, *args: Any, **kwargs: Any) -> Any:
        clipper = attach(*args, **kwargs)
        self._attached[clipper._step] = self._place()
        return clipper

    def _record_rules(self, step: Step, report: Report) -> None:
        rules = step.ledger.rules
        limits = [getattr(rule, "limit", None) for rule in rules]
        if all(limit == math.inf for limit in limits) or report.skipped:
            return
        limit = limits[0] if len(limits) == 1 and isinstance(limits[0], float) else None
        whole = [rule for rule in rules if rule.only is None and rule.exclude is None]
        kinds = [
            f"{x.p:g}-norm" for x in whole if isinstance(x, GlobalNorm) and x.limit != math.inf
        ]
        kinds += ["value" for rule in whole if isinstance(rule, Value)]
        params = step.source.params
        masks: list[Any] = [bound.selected for bound in step.ledger.plan._bound]
        if all(mask and len(mask) == len(params) for mask in masks):
            params = [param for i, param in enumerate(params) if any(mask[i] for mask in masks)]
        clip = self._record(params, limit, kinds, self._attached.get(step), report)
        clip.scale = 1.0 if step in self._attached else None  # attach allows for a loss scale
        clip.site.name = f"clip by {describe(rules)}"

    def _record(
        self,
        params: list[Tensor],
        limit: Any,
        kinds: list[str],
        place: Place | None = None,
        report: Any = None,
        spent: bool = False,
    ) -> Clip:
        """Call after a clip, before anything else has looked at its gradients."""
        gradients = self._history.follow(params)
        before = [each.size for each in gradients]
        self._history.changes(gradients)
        after = [each.size for each in gradients]
        norm, left = (
            (report.norm, report.norm_after) if report else (total(before).norm, total(after).norm)
        )
        where = self._verdict.site(place or self._place())
        limit = None if limit is None else _number(limit)
        acted = report.clipped if report else before != after
        clip = Clip(where, frozenset(kinds), limit, norm, norm, acted)
        if 0 < norm < math.inf and left == 0:
            where.blame("zeroed", clip)
        if not self._unaveraged.isdisjoint(map(id, params)):
            clip.faults["local-norm"] = {"whose": BEFORE_AVERAGE}
        where.spent |= spent and not clip.only_measures
        self._history.clipped(clip, gradients, self._why_idle(gradients))
        return clip

    def _why_idle(self, gradients: list[Gradient]) -> str | None:
        params = [each.param for each in gradients]
        held = {id(param) for x in list(self._optimizers) for param in parameters_of(x)}
        if not params:
            return "empty"
        if all(isinstance(param, nn.Parameter) and not param.requires_grad for param in params):
            return "frozen"
        if held.isdisjoint(map(id, params)):
            bare = not any(x.requires_grad or isinstance(x, nn.Parameter) for x in params)
            return "gradients" if bare else "unused"
        if any(each.fresh for each in gradients):
            return None
        return "used" if any(each.size.norm for each in gradients) else "absent"

    # Steps

    def _new_optimizer(self, optimizer: Optimizer) -> None:
        if optimizer not in self._optimizers:
            self._optimizers.add(optimizer)
            self._follow_libraries()

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        if not self._inside and _step_depth() <= 1:
            self._stop_if_done()
        with self._carefully():
            self._new_optimizer(optimizer)
            self._probing = is_checkpoint_probe(optimizer)
            params = parameters_of(optimizer)
            self._look(params if self._inside else None)
            self._weights[id(optimizer)] = sizes([x.param for x in self._history.follow(params)])

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        with self._carefully():
            gradients = self._history.follow(parameters_of(optimizer))
            if vars(optimizer).get("found_inf"):  # a scaler leaves overflows to a fused optimizer
                self._overflows += 1
                return self._history.stepped(gradients, None)
            self._judge(optimizer, gradients, any([*args[1:], *kwargs.values()]))
            if _step_depth() <= 1 and not self._probing:
                self._steps, self._overflows = self._steps + 1, 0
                self._rank = torch.distributed.get_rank() if is_distributed() else 0
            self.save()

    def _judge(self, optimizer: Optimizer, gradients: list[Gradient], has_closure: bool) -> None:
        history, params, place = self._history, [x.param for x in gradients], self._place()
        applied = [x.size for x in gradients]
        if (scale := vars(optimizer).get("grad_scale")) is not None:  # and unscaling too
            history.unscaled(gradients, float(scale), self._scale_was_read)
        if scale is not None or any(clip.scale == 1 for x in gradients for clip in x.clips):
            history.changes(gradients)  # a fused optimizer writes back what it has applied
        elif has_closure or optimizer._optimizer_step_pre_hooks:
            history.look(gradients, in_step=True)  # either may have clipped by hand
        applied = [
            x.size if x.size.norm else was for x, was in zip(gradients, applied, strict=True)
        ]
        before, after = self._weights[id(optimizer)], sizes(params)
        if before != after:
            history.forget_late_clips(gradients, after)
        history.stepped(gradients, applied)
        pairs = zip(params, before, after, strict=False)
        if spoilt := [x for x, was, now in pairs if was.largest < now.largest == math.inf]:
            self._verdict.spoilt(place, self._steps, spoilt, total(applied).norm)
        if getattr(optimizer, "defaults", {}).get("max_grad_norm"):
            self._verdict.clipped_unseen(params, "The optimizer clips by itself.")
        if (place.library or "").startswith("deepspeed"):
            self._doubt = "DeepSpeed keeps the gradients to itself, so its clip cannot be seen."

    def _stop_if_done(self) -> None:
        """The script goes on until it starts another step, so what follows the last is seen too."""
        if self._overflows > _MOST_OVERFLOWS:
            self._doubt = f"The scaler left out {_MOST_OVERFLOWS} steps in a row, for NaN or inf."
        elif self._steps < self._limit:
            return
        self.save()
        Path(self._folder, results.STOPPED).touch()
        if self._stopped:  # the script has caught the first request
            sys.stdout.flush()
            os._exit(0)
        self._stopped = True
        raise SystemExit

    def _place(self) -> Place:
        frames = [(frame.f_code.co_filename, frame.f_lineno) for frame in callers()]
        frames = [
            x
            for x in frames
            if not x[0].startswith((*_OURS, "<frozen", contextlib.__file__, _DEPRECATED))
        ]
        own = next((x for x in frames if not _LIBRARY.match(x[0])), None)
        line, library = (
            None if x is None else f"{_short(x[0], self._start)}:{x[1]}"
            for x in (own, next(iter(frames), None))
        )
        return Place(line or library, None if line in (None, library) else library)

    def _names(self, params: list[Tensor]) -> list[str]:
        if unknown := [param for param in params if id(param) not in self._named]:
            self._named |= {id(x): f"a tensor of shape {tuple(x.shape)}" for x in unknown}
            model = Models().owner(unknown)
            self._named |= {
                id(entry.owner): entry.name
                for entry in ([] if model is None else module_entries(model))
            }
        return [self._named[id(param)] for param in params]


def _step_depth() -> int:
    """More than 1 where a wrapper or a subclass calls another step."""
    return sum(frame.f_code is _STEP for frame in callers())


def _short(file: str, start: str) -> str:
    library = _LIBRARY.match(file)
    return file[library.end() :].lstrip(os.sep) if library else file.removeprefix(start + os.sep)


def _number(value: Any) -> float:
    return float(
        getattr(value, "_local_tensor", value).detach() if isinstance(value, Tensor) else value
    )


def _norm(grads: list[Any], order: float) -> float:
    parts = sizes(grads, order if order > 0 else 2.0)
    if order in (2, math.inf) or order <= 0:
        return total(parts)[order == math.inf]
    return float(sum(part.norm**order for part in parts) ** (1 / order))
