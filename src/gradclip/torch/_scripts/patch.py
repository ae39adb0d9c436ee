"""`patch`, which is also what `gradclip run` calls. Its parts are imported when it is."""

import os
from typing import TYPE_CHECKING

from gradclip._core.log_file import checked_path
from gradclip._rules.text import Rules, as_rules
from gradclip.torch._explain import Explain, checked_option

if TYPE_CHECKING:
    from gradclip.torch._scripts.guarding import Patch


def patch(
    rules: Rules | None = None,
    log: "str | os.PathLike[str] | None" = "run.jsonl",
    *,
    explain: Explain = False,
) -> "Patch":
    """Guard every optimizer against NaN, and log it, also those that are made later.

    An optimizer that you attach yourself is left alone. One that `attach` refuses gets a warning.

    Args:
        rules: Applied at each step, while the program's own clips only measure. With `None` those
            clips stay, on gradclip's kernels, and the log holds the norm from before them.
        log: The log of the first optimizer that steps, or `None`. The second gets `run.1.jsonl`.
        explain: As in `attach`.

    Returns:
        What undoes all this, when it is called or at the end of a `with` block.

    >>> import torch
    >>> model = torch.nn.Linear(2, 1, bias=False)
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    >>> with patch("GlobalNorm(1.0)", log=None):
    ...     model(torch.tensor([3.0, 4.0])).backward()
    ...     optimizer.step()
    >>> model.weight.grad
    tensor([[0.6000, 0.8000]])
    """
    from gradclip.torch._scripts.guarding import Patch

    if not isinstance(log, (str, os.PathLike, type(None))):
        raise TypeError(
            f"log must be a path or None, as each optimizer needs its own: got {log!r}."
        )
    log, explain = None if log is None else checked_path(log), checked_option(explain, None)
    return Patch(None if rules is None else as_rules(rules), log, explain)
