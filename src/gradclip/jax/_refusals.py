"""The optimizers that `with_clipping` refuses, since it could not limit their real update."""

from typing import Any

import jax
import numpy as np
from jax import numpy as jnp

from gradclip.jax._state import nodes

_TRIAL_STEPS = 2048
_ACCUMULATES = (
    "accumulates gradients, so each micro-batch would be clipped on its own. Clip their mean: "
    "optax.MultiSteps(with_clipping(optimizer, rules), steps, "
    "should_skip_update_fn=optax.skip_not_finite)."
)
_BY_STATE = {
    "ClipState": "already clips by rules. Put all the rules in one list: "
    "with_clipping(optimizer, [first, second]).",
    "MultiStepsState": _ACCUMULATES,
    "ApplyEvery": _ACCUMULATES,
    "DifferentiallyPrivateAggregateState": "takes a gradient for each example. Clip their mean: "
    "optax.chain(differentially_private_aggregate(...), with_clipping(optimizer, rules)).",
    "SAMState": "computes the gradients that it applies by itself, in SAM's opaque mode. Clip "
    "those: optax.contrib.sam(with_clipping(optimizer, rules), ...).",
}


def check_inner(optimizer: Any, state: Any) -> None:
    found = nodes(state)
    for node in found:
        reason = _BY_STATE.get(type(node).__name__)
        if reason and getattr(node, "cache", None) is None:  # SAM's other mode has a cache
            raise ValueError(f"optimizer {reason}")
    if _has_unknown_counter(found) and _accumulates(optimizer):
        raise ValueError(f"optimizer {_ACCUMULATES}")


def _has_unknown_counter(found: list[Any]) -> bool:
    """Whether a transformation counts steps that is not among Optax's stable ones."""
    stable = ("optax._src", "optax.contrib", "optax.schedules", "optax.transforms")
    known = {id(x) for node in found if type(node).__module__.startswith(stable) for x in node}
    counters = (x for x in found if isinstance(x, int) or "int" in str(getattr(x, "dtype", "")))
    return any(id(x) not in known for x in counters)


def _accumulates(optimizer: Any) -> bool:
    """On a trial weight: whether it moves only now and then, by the gradients in between."""

    def moves(sizes: Any) -> Any:
        def step(state: Any, size: Any) -> Any:
            return optimizer.update(size * weight, state, weight)[::-1]

        return jax.lax.scan(step, optimizer.init(weight), sizes)[1].sum((1, 2))

    try:
        with jax.core.eval_context():  # `init` may be traced
            weight, sizes = jnp.ones((2, 2)), np.ones(_TRIAL_STEPS, "float32")
            if jax.make_jaxpr(moves)(sizes).effects:  # the trial would print or log
                return False
            usual = np.asarray(jax.jit(moves)(sizes))
            changed = np.asarray(jax.jit(moves)(np.where(usual == 0, -2 * sizes, sizes)))
    except Exception:  # it needs the real parameters or extra arguments, so nothing is known
        return False
    gaps = np.diff(np.flatnonzero(usual))
    return bool(len(gaps) and gaps.min() > 1 and (usual != changed).any())
