"""One step of clipping in PyTorch, from top to bottom. docs/architecture.md walks through it."""

from typing import Any

from gradclip._core.ledger import Ledger
from gradclip._core.update import update_rule
from gradclip.torch._appliers import Applier
from gradclip.torch._device.deciding import decide_and_wait, decide_without_waiting
from gradclip.torch._device.transfer import Backlog
from gradclip.torch._sources import Source
from gradclip.torch._update import UpdateLimit
from gradclip.torch._values import rate_of


class Step:
    """A source finds the gradients, a ledger keeps the state, and an applier scales or skips."""

    def __init__(self, source: Source, ledger: Ledger, applier: Applier) -> None:
        self.source, self.ledger, self.applier = source, ledger, applier
        source.bind(ledger)
        rule = update_rule(ledger.rules)
        self.update = None if rule is None else UpdateLimit(rule, source, ledger)

    def take(self, loss_scale: Any = None, found_inf: Any = None) -> bool:
        """Clip, and say whether the host must leave the update out.

        The arguments are a GradScaler's, where it has left unscaling to the optimizer.
        """
        source, ledger, applier = self.source, self.ledger, self.applier

        # Find the gradients. The backend measures them, and reduces over ranks, when it is asked.
        backend, present, found_inf = source.open(ledger, found_inf)
        if ledger.log is not None:
            ledger.log._rate = rate_of(getattr(source, "optimizer", None))

        # Decide.
        if backend.xp.eager:
            scale = None if loss_scale is None else float(loss_scale)
            result = None if found_inf else ledger.decide(backend, scale)
        elif (
            ledger.first_listener
            or ledger.guard.nonfinite == "raise"
            or not applier.can_skip_on_device(backend)
        ):
            result = decide_and_wait(ledger, backend, loss_scale, found_inf)
        else:  # the device applies its own decision, and the Report is announced when it arrives
            backlog, largest = (
                ledger.backlog or Backlog(ledger, self),
                applier.largest_norm(backend),
            )
            decision = decide_without_waiting(
                ledger, backlog, backend, present, loss_scale, found_inf, largest
            )
            applier.apply_on_device(backend, *decision)
            if self.update is None:
                backlog.settle(wait=False)
            else:
                self.update.hold(ledger.report, skipped=False)  # type: ignore[arg-type]
            return False
        if result is None:  # the scaler found an overflow, which is no step at all
            return True
        report = ledger.accept(source.agree(ledger, backend, result), present)

        # Apply.
        skipped = report.skipped
        if skipped:
            applier.skip()
        elif result.scale is not None:
            applier.scale(backend, result.scale)

        # Report. Under `UpdateNorm` that waits for the optimizer's update.
        if self.update is None:
            ledger.announce(report)
        else:
            self.update.hold(report, skipped)
        return skipped
