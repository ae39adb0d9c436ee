"""Runs a step again under a Tracer, and comes to a verdict."""

import contextlib
import itertools
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gradclip._core.spikes import SPIKE
from gradclip.torch._dropins import get_total_norm
from gradclip.torch._explain.batch import Batch, batch_size, dense
from gradclip.torch._explain.calls import Call, Step, load, mapped
from gradclip.torch._explain.explanation import Explanation, of_cause, of_examples, of_origin
from gradclip.torch._explain.ranking import example_norms, standing_out
from gradclip.torch._explain.sandbox import autocast, check_model, conditions, sandbox
from gradclip.torch._explain.tracer import Calls, Origin, Tracer
from gradclip.torch._names import named_layers


class Finding(NamedTuple):
    """What one rerun showed: an origin, or else each example's norm where that can be had."""

    size: int
    origin: Origin | None
    norms: np.ndarray | None


def explain(
    function: Callable[[], Tensor] | str | os.PathLike[str], model: nn.Module
) -> Explanation:
    """Run forward and backward, and say where NaN or inf was born, or which examples dominate.

    `function` takes no argument and returns one loss, or one for each example. It may be called
    twice. In its place, give the path of a step that `attach(explain="folder")` saved. `model`
    holds the trained parameters, and names the modules. No gradient, weight, buffer or random
    state changes. The result prints as a few sentences, and has these fields:

    - `cause`: "input", "weight", "forward", "backward", "loss", "examples", "none" or
      "not-reproduced".
    - `operation`, `module` and `location` ("file:line"): the call at fault, or `None`.
    - `examples`: indices into the batch, worst first.
    - `file`: where the step was saved, or `None`.

    >>> import torch
    >>> model = torch.nn.Linear(2, 1, bias=False)
    >>> batch = torch.tensor([[1.0, 2.0], [0.0, 0.0], [3.0, 4.0]])
    >>> found = explain(lambda: model(batch).square().sqrt().mean(), model)
    >>> found.cause, found.operation, found.examples
    ('backward', 'sqrt', [1])
    """
    check_model(model)
    params = [p for p in model.parameters() if p.requires_grad]
    if not params:
        raise ValueError("model has no parameter that needs a gradient. Pass the trained module.")
    if isinstance(function, (str, os.PathLike)):
        return explain_step(load(function, params[0].device), model, params)
    if not callable(function):
        raise TypeError(
            f"function must compute the loss, as `lambda: loss_of(model, batch)` does, but got a "
            f"{type(function).__name__}."
        )
    rerun = _Rerun(model, params, ranks=True)
    return rerun.verdict([[rerun.of_function(function)]], None)


def explain_step(step: Step, model: nn.Module, params: Sequence[Tensor]) -> Explanation:
    rerun, found = _Rerun(model, params, ranks=step.finite), []
    for _, group in itertools.groupby(step.calls, lambda call: call.micro_batch):
        first, *others = group
        found.append([rerun.of_call(first, 0)])
        found[-1] += [rerun.of_call(call, found[-1][0].size) for call in others]
    return rerun.verdict(found, step)


class _Rerun:
    def __init__(self, model: nn.Module, params: Sequence[Tensor], ranks: bool) -> None:
        self._model, self._trained, self._ranks = model, set(params), ranks
        self._layers = {prefix[:-1]: layer for prefix, layer in named_layers(model)}
        self._total: dict[Tensor, Tensor] = {}

    def of_function(self, function: Callable[[], Tensor]) -> Finding:
        def forward(tracer: Tracer) -> tuple[list[Tensor], list[Tensor]]:
            loss, batch = function(), tracer.batch
            if not (isinstance(loss, Tensor) and loss.requires_grad):
                raise TypeError(
                    "function must return a loss that needs a gradient, without calling backward, "
                    f"but it returned {repr(loss)[:80]}."
                )
            if loss.numel() > 1 and not (batch.size and batch.axis(loss)):
                batch.guess = len(loss)
                batch.add(loss)
            return [loss], []

        return self._traced(self._model, forward, conditions(self._model), None, 0)

    def of_call(self, call: Call, size: int) -> Finding:
        """`size` is that of the micro-batch, or 0 for its first call."""
        module = self._layers.get(call.module)
        if module is None or len(list(module.modules())) != len(call.conditions["training"]):
            raise ValueError("model has other layers than the one that took this step.")

        def forward(tracer: Tracer) -> tuple[list[Tensor], list[Tensor]]:
            inputs: list[Tensor] = []
            mapped(inputs.append, (call.args, call.kwargs))
            _enter(tracer.batch, module, inputs)
            for tensor in dense(inputs):  # in a later call, they come from code between the two
                tracer.admit(tensor, "loss" if size and tensor.requires_grad else "input")
            args, kwargs = mapped(Tensor.clone, (call.args, call.kwargs))
            outputs: list[Tensor] = []
            mapped(outputs.append, module(*args, **kwargs))
            return [x for x in outputs if x.requires_grad], [x for x in inputs if x.requires_grad]

        return self._traced(module, forward, call.conditions, call, size)

    def _traced(
        self, module: nn.Module, forward: Any, then: Any, call: Call | None, size: int
    ) -> Finding:
        params = [p for p in module.parameters() if p in self._trained]
        tracer = Tracer(self._model, batch := Batch(size), call and call.location)
        with sandbox(module, then), _watching(module, batch):
            with tracer, Calls(tracer) as calls, autocast(then["autocast"]):
                outputs, inputs = forward(tracer)
            if size or batch.guess in (0, batch.size):
                with autocast({}):
                    outputs, seeds = _seeded(tracer, outputs, call)
                    with tracer:
                        grads = _gradients(outputs, [*params, *inputs], seeds)
                    origin = _cause(tracer.origins(grads), tracer.origins(outputs), call is None)
                    if origin or not self._ranks:
                        return Finding(batch.size or 1, origin, None)
                    own = {p: g for p, g in zip(params, grads, strict=False) if g is not None}
                    for p, grad in own.items():
                        self._total[p] = self._total[p] + grad if p in self._total else grad
                    norms = example_norms(batch, calls.exits, outputs, seeds, own)
                    return Finding(batch.size or 1, None, norms)
        return self._traced(module, forward, then, call, batch.guess)

    def verdict(self, micro_batches: list[list[Finding]], step: Step | None) -> Explanation:
        number = step and step.step
        starts = itertools.accumulate((found[0].size for found in micro_batches), initial=0)
        origins = [
            (x.origin, start)
            for found, start in zip(micro_batches, starts, strict=False)
            for x in found
            if x.origin
        ]
        if origins:
            origin = min(origins, key=lambda x: x[0].cause == "loss")[0]
            return of_origin(origin, _examples_of(origin, origins), number)
        norm = float(get_total_norm(list(self._total.values())))
        exact = step is not None and all(call.exact for call in step.calls)
        if step is not None and (not step.finite or (exact and norm < step.norm / 2)):
            return of_cause("not-reproduced", number)
        norms = np.concatenate([_joined(found) for found in micro_batches])
        if step is None:
            examples, ratio = standing_out(norms, norm, 2 * SPIKE, 1.0)
        else:  # without the examples, the step must be no spike
            rest = SPIKE * step.usual / step.norm if step.usual and step.norm else 1.0
            examples, ratio = standing_out(norms, norm, SPIKE, rest)
        return of_examples(examples, ratio, number) if examples else of_cause("none", number)


def _gradients(outputs: Any, inputs: Any, seeds: Any) -> Sequence[Tensor | None]:
    if not (outputs and inputs):
        return []
    return torch.autograd.grad(outputs, inputs, seeds, retain_graph=True, allow_unused=True)


def _cause(in_grads: list[Origin], in_outputs: list[Origin], is_loss: bool) -> Origin | None:
    """A call such as log(0) spoils both its result and its gradient. The result came first."""
    if not in_grads:
        return in_outputs[0] if is_loss and in_outputs else None
    twins = (x for x in in_outputs if x.site == in_grads[0].site and x.cause == "forward")
    return next(twins, in_grads[0])


def _seeded(tracer: Tracer, outputs: list[Tensor], call: Call | None) -> tuple[Any, Any]:
    """The outputs that backward starts from, and their gradients."""
    if call is None:
        return outputs, [torch.full_like(outputs[0], 1 / outputs[0].numel())]
    spoilt = [origin for origin in tracer.origins(outputs) if not origin.masking]
    outputs, seeds = [outputs[index] for index in call.grads], []
    for output, grad in zip(outputs, call.grads.values(), strict=True):
        if not call.exact:
            grad = grad * torch.randn_like(output) / output.shape[-1] ** 0.5
        seeds.append(seed := torch.empty_like(output).copy_(grad))
        tracer.batch.follow([output], seed)
        tracer.admit(seed, "loss", next(iter(spoilt), None))
    return outputs, seeds


@contextlib.contextmanager
def _watching(model: nn.Module, batch: Batch) -> Any:
    """The first module to be called shows what the batch is."""
    called: list[nn.Module] = []

    def before(module: nn.Module, args: Any, kwargs: Any) -> None:
        inputs: list[Tensor] = []
        mapped(inputs.append, (args, kwargs))
        if not called:
            _enter(batch, module, inputs)
        called.append(module)
        if getattr(module, "batch_first", None) is False and inputs and inputs[0].ndim == 3:
            wrong = batch.size and batch.axis(inputs[0]) == (0, 1)
            batch.guess = inputs[0].shape[1] if wrong else batch.guess

    with contextlib.ExitStack() as stack:
        for layer in model.modules():
            if not isinstance(layer, torch.jit.ScriptModule):
                stack.enter_context(layer.register_forward_pre_hook(before, with_kwargs=True))
        yield


def _enter(batch: Batch, module: nn.Module, inputs: list[Tensor]) -> None:
    batch.size, batch.guess = batch.size or batch_size(inputs), 0
    for tensor in dense(inputs):
        batch.add(tensor)


def _examples_of(origin: Origin, origins: list[tuple[Origin, int]]) -> list[int]:
    """The same fault may be in several micro-batches."""
    counts = {
        start + index: count
        for other, start in origins
        if (other.cause, other.site) == (origin.cause, origin.site)
        for index, count in enumerate(other.counts or [])
        if count
    }
    return sorted(counts, key=lambda index: (-counts[index], index))


def _joined(found: list[Finding]) -> np.ndarray:
    """The norms of one micro-batch's examples, over all of its calls."""
    known = [x.norms for x in found if x.norms is not None and x.size == found[0].size]
    return np.hypot.reduce([np.zeros(found[0].size), *known])
