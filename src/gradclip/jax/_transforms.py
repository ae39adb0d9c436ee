"""Rules as Optax transformations."""

from functools import partial
from typing import Any

import jax
import numpy as np
import optax
from jax import numpy as jnp

from gradclip._core.options import MAX_SKIPS, Guard, LogPath, NonFinite, traced_guard
from gradclip._core.plan import Plan, check_selections, needs_weights
from gradclip._core.state import State
from gradclip._rules.selection import Entry
from gradclip._rules.text import Rules, as_rules
from gradclip._traced import report as stored
from gradclip._traced.backend import TracedBackend, limits_at
from gradclip._traced.jax_ops import is_traced, namespace
from gradclip._traced.ops import Ops, bits_for
from gradclip._traced.state import checked_epoch
from gradclip.jax import _state
from gradclip.jax._state import ClippedState, ClipState
from gradclip.jax._trees import Named, as_gradient, is_inexact

_HOW_TO_LOG = "In the training loop, pass report(state) to gradclip.RunLog(path).write."


def clip_by_rules(
    rules: Rules,
    *,
    nonfinite: NonFinite = "skip",
    max_skips: int | None = MAX_SKIPS,
    log: LogPath = None,
    log_every: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """A transformation that applies `rules`, for `optax.chain`.

    It owns no optimizer, so a skip only makes the gradients zero, and momentum and weight decay
    still move the weights. `with_clipping` skips the whole step.

    >>> import jax.numpy as jnp
    >>> from gradclip import Value
    >>> clip, grads = clip_by_rules(Value(1.0)), [jnp.array([0.5, 7.0])]
    >>> print(clip.update(grads, clip.init(grads))[0][0])
    [0.5 1. ]
    """
    clip = _Clip(rules, traced_guard(nonfinite, max_skips, log, log_every, remedy=_HOW_TO_LOG))

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        return clip.update(updates, state, params, extra.get("epoch"))[:2]

    return optax.GradientTransformationExtraArgs(clip.init, update)


def with_clipping(
    optimizer: optax.GradientTransformation,
    rules: Rules,
    *,
    nonfinite: NonFinite = "skip",
    max_skips: int | None = MAX_SKIPS,
    log: LogPath = None,
    log_every: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """`optimizer`, with its gradients clipped first. A skip leaves its state as it was.

    Schedules that count epochs read `epoch=`, an extra argument of `update`.

    >>> import jax.numpy as jnp, optax
    >>> from gradclip import GlobalNorm
    >>> params = {"w": jnp.zeros(2)}
    >>> optimizer = with_clipping(optax.sgd(1.0), GlobalNorm(2.5))
    >>> updates, state = optimizer.update({"w": jnp.array([3.0, 4.0])}, optimizer.init(params))
    >>> print(updates["w"])
    [-1.5 -2. ]
    """
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"optimizer must be an Optax transformation such as optax.adam(1e-3), but got "
            f"{optimizer!r}. For rules alone, use clip_by_rules."
        )
    clip = _Clip(rules, traced_guard(nonfinite, max_skips, log, log_every, remedy=_HOW_TO_LOG))
    inner = optax.with_extra_args_support(optimizer)

    def init(params: Any) -> ClippedState:
        inner_state = inner.init(params)
        _check_inner(inner_state)
        return ClippedState(clip.init(params), inner_state)

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        own, old = state if isinstance(state, ClippedState) else (state, None)
        grads, own, skipped = clip.update(updates, own, params, extra.get("epoch"))
        updates, new = inner.update(grads, old, params, **extra)
        updates = jax.tree.map(partial(_nothing_if, skipped), updates)
        return updates, ClippedState(own, jax.tree.map(partial(_old_if, skipped), new, old))

    return optax.GradientTransformationExtraArgs(init, update)


class _Clip:
    def __init__(self, rules: Rules, guard: Guard) -> None:
        self.rules, self.guard = as_rules(rules), guard
        self.plans: dict[tuple[Entry, ...], Plan] = {}
        self.run = jax.jit(_run, static_argnums=(0, 1))  # an eager call is one dispatch

    def init(self, params: Any) -> ClipState:
        named = Named(params)
        trainable = [e for e in named.entries if is_inexact(named.by_name[e.name])]
        if trainable:
            check_selections(self.rules, named.entries)
        dtypes = {jnp.result_type(named.by_name[entry.name]) for entry in trainable}
        state = _state.start(namespace(bits_for(dtypes)), self._plan(trainable))
        # optax.tree_map_params lays a state that it made from no parameters over the real one.
        # Its placeholder fits any names, and has nothing to map there, since they are no leaves.
        is_placeholder = type(params).__name__ == "_ParamsPlaceholder"
        return state._replace(about=params) if is_placeholder else state

    def update(self, updates: Any, state: Any, params: Any, epoch: Any) -> tuple[Any, Any, Any]:
        state, named = _state.checked(state), Named(updates)
        names = state.about.context.names
        grads = _gradients(named, names)
        entries = {entry.name: entry for entry in named.entries}
        plan = self._plan([entries.get(name, Entry(name)) for name in names])
        weights = _weights(params, names, grads) if needs_weights(self.rules) else []
        xp = namespace(bits_for({grad.dtype for grad in grads if grad is not None}))
        before = _state.unpacked(xp, plan, state)
        limits = limits_at(xp, plan, before, epoch if is_traced(epoch) else checked_epoch(epoch))
        grads, after, packed, skipped = self.run(xp, plan, grads, weights, before, limits)
        clipped = {name: grad for name, grad in zip(names, grads, strict=True) if grad is not None}
        return named.replaced(clipped), _state.advanced(state, plan, after, packed), skipped

    def _plan(self, entries: list[Entry]) -> Plan:
        key = tuple(entries)
        if key not in self.plans:
            self.plans[key] = Plan(self.rules, entries, self.guard)
        return self.plans[key]


def _run(
    xp: Ops, plan: Plan, grads: list[Any], weights: list[Any], state: State, limits: list[Any]
) -> tuple[list[Any], State, stored.Packed, Any]:
    backend = TracedBackend(xp, grads, weights)
    result = plan.run(xp, backend, state, limits)
    packed = stored.packed(xp, result, [grad is not None for grad in grads])
    skipped = result.outcome.skipped
    return backend.finish(result.scale, skipped), result.state, packed, skipped


def _gradients(named: Named, names: tuple[str, ...]) -> list[Any]:
    known = set(names)
    for name, leaf in named.by_name.items():
        if name not in known and is_inexact(leaf):
            raise ValueError(
                f"There is a gradient for {name!r}, which was not among the parameters given to "
                "init. Call init with parameters laid out like the gradients."
            )
    return [as_gradient(repr(name), named.by_name.get(name)) for name in names]


def _weights(params: Any, names: tuple[str, ...], grads: list[Any]) -> list[Any]:
    if params is None:
        raise ValueError("AGC needs the weights, but params is None. Pass them to update.")
    by_name = Named(params).by_name
    weights = [None if g is None else by_name.get(n) for n, g in zip(names, grads, strict=True)]
    for name, grad, weight in zip(names, grads, weights, strict=True):
        if grad is not None and (weight is None or np.shape(weight) != grad.shape):
            found = "is missing" if weight is None else f"has shape {np.shape(weight)}"
            raise ValueError(
                f"AGC needs params laid out like the gradients, but {name!r} {found} in params, "
                f"and its gradient has shape {grad.shape}."
            )
    return weights


def _check_inner(state: Any) -> None:
    if _state.find(state):
        raise ValueError(
            "optimizer already clips by rules. Put all the rules in one list: "
            "with_clipping(optimizer, [first, second])."
        )
    nodes = jax.tree.leaves(state, lambda node: isinstance(node, optax.MultiStepsState))
    if any(isinstance(node, optax.MultiStepsState) for node in nodes):
        raise ValueError(
            "optimizer accumulates with MultiSteps, so each micro-batch would be clipped on its "
            "own. Clip their mean: optax.MultiSteps(with_clipping(optimizer, rules), steps, "
            "should_skip_update_fn=optax.skip_not_finite)."
        )


def _nothing_if(skipped: Any, update: Any) -> Any:
    if not is_inexact(update):
        return update
    # Adding −0 keeps the bits of every weight, where +0 would turn a weight of −0 into +0.
    return jnp.where(skipped, -jnp.zeros_like(update), update)


def _old_if(skipped: Any, new: Any, old: Any) -> Any:
    if new is old or not isinstance(new, jax.Array):
        return new
    if getattr(old, "dtype", None) != new.dtype:
        old = jnp.asarray(old, new.dtype)
    return jnp.where(skipped, old, new)
