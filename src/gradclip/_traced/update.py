"""`UpdateNorm` over immutable arrays."""

import math
from collections.abc import Sequence

from gradclip._core.plan import Plan
from gradclip._core.update import Update, limit_update
from gradclip._rules.namespace import Array
from gradclip._rules.norms import Scale
from gradclip._rules.update import Sizes
from gradclip._traced.backend import TracedBackend
from gradclip._traced.norms import global_norm
from gradclip._traced.ops import Ops


def limited(
    xp: Ops, plan: Plan, ratio: Array, weights: Sequence[Array], updates: Sequence[Array]
) -> tuple[list[Array], Update]:
    """`updates` within the limit. Both lists hold only what is selected and trained."""
    if not weights:
        return [], Update()
    before, added = TracedBackend(xp, weights), TracedBackend(xp, updates)
    norm, multiplier = global_norm(xp, list(before.parts.values()))
    root_count = xp.number(math.sqrt(sum(math.prod(weight.shape) for weight in weights)))
    sizes = Sizes(norm * multiplier, root_count, *global_norm(xp, list(added.parts.values())))
    shortened = list(updates)

    def shorten(scale: Scale) -> None:
        shortened[:] = added.finish(scale, zero=scale.root <= 0)

    update = limit_update(xp, plan.update, ratio, sizes, shorten)  # type: ignore[arg-type]
    return shortened, update
