"""Says so when a clip finds no gradient, step after step."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from gradclip._rules.checks import warn

_FROM_THE_START = 10
_LATER = 100  # an optimizer that has had gradients may belong to an expert that is resting


class IdleCount:
    """Warns once."""

    def __init__(self) -> None:
        self._steps, self._most = 0, _FROM_THE_START

    def note(self, found: bool, params: Sequence[Any]) -> None:
        """Count a clip of `params`, which `found` a gradient or did not."""
        if found:
            self._steps, self._most = 0, self._most and _LATER
        elif params and all(map(looks_like_gradient, params)):
            warn(
                "Nothing was clipped: these tensors have no .grad and need none, so they look like "
                "gradients. Pass the parameters instead."
            )
        elif any(getattr(param, "requires_grad", False) for param in params):
            self._steps += 1
            if self._steps == self._most:
                self._most = 0
                warn(
                    f"gradclip found no gradient at all on {self._steps} steps in a row, so it "
                    "clipped nothing. Either the clip comes before backward() or after "
                    "zero_grad(), or these are not the parameters that the loss depends on, or a "
                    "library keeps the gradients somewhere other than .grad."
                )


def looks_like_gradient(item: Any) -> bool:
    if not isinstance(item, Tensor) or isinstance(item, nn.Parameter):
        return False
    return not (item.requires_grad and item.is_leaf)
