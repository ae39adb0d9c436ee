"""What a run's norms mean, in plain words."""

import math
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from gradclip._core.depth import ONE_LAYER, is_sorted
from gradclip._core.spikes import SPIKE
from gradclip._monitor import losses
from gradclip._monitor.run import Run
from gradclip._monitor.summary import figures_of
from gradclip._monitor.wording import count, listed, number, percent, quoted

_ENOUGH = 20  # steps, below which a trend or a percentile says nothing
_OPENING = 5
_SCALED = 1e-3  # a limit that is lower than this has been divided by a loss scale
_OFTEN, _ALWAYS = 0.5, 0.9
_RISE, _FALL = 3.0, 1e-4
_LIGHT = 0.9  # the share of its norm that a lightly clipped step keeps
_PARTIAL = re.compile(r"Value|AGC|AdaGC|TensorNorm|only=|exclude=")


class Finding(NamedTuple):
    level: Literal["bad", "warning", "good", "advice"]
    claim: str
    meaning: str

    def __str__(self) -> str:
        return f"{self.claim}: {self.meaning}"


def findings(run: Run) -> list[Finding]:
    finders = (_nonfinite, _trend, _surge, _spikes, _loss, _zeros, _clipping, _update)
    found = [x for find in finders for x in find(run)]
    if run.interval > 1 and not run.totals:
        unseen = f"{percent(run.interval - 1, run.interval)} of its steps are unseen"
        meaning = f"{unseen}, and any spike, clip or NaN in them. Log every step to be sure."
        found.append(Finding("advice", f"The log holds one step in {run.interval:,}", meaning))
    elif all(finding.level in ("good", "advice") for finding in found):
        meaning = f"no logged norm is above {SPIKE:g} times those around it."
        if len(run.steps) < _ENOUGH:
            meaning = "but the log is too short to show a trend."
        meaning += " The log does not say how many steps lie between its rows." * run.numbered
        found.append(
            Finding("advice" if run.numbered else "good", "No spikes, NaN or inf", meaning)
        )
    if (limit := suggested_limit(run)) is not None:
        over = percent((run.finite & (run.norms > limit)).sum(), len(run.steps))
        claim = f"A limit of {limit:g} would clip {over} of these steps"
        meaning = "it lies above nine in ten of the ordinary norms, so it is a fair one to try."
        found.append(Finding("advice", claim, meaning))
    return found


def _blame(run: Run, rows: np.ndarray, role: str) -> str:
    blamed = run.blamed[rows]
    if run.tensors is None or not (blamed >= 0).any():
        return ""
    counts = np.bincount(blamed[blamed >= 0])
    name, times = quoted(run.tensors.names[counts.argmax()]), int(counts.max())
    scope = (
        "" if len(blamed) == 1 else f" in {'all' if times == len(blamed) else f'{times:,}'} of them"
    )
    return f" The {role} was {name}{scope}."


def _nonfinite(run: Run) -> Iterator[Finding]:
    rows = np.flatnonzero(run.nonfinite)
    if not len(rows):
        return
    claim = f"NaN or inf on {count(len(rows), 'step')}, first at step {run.steps[rows[0]]:,}"
    finite = np.flatnonzero(run.finite)
    since = int(finite[-1]) + 1 if len(finite) else 0
    if run.steps[rows[0]] > run.reached:
        meaning = f"that was before a resume, which has come as far as step {run.reached:,}."
    elif len(run.steps) - since >= 3 and run.steps[since] <= run.reached:
        meaning = f"no norm from step {run.steps[since]:,} on is finite, so the run seems dead."
    elif run.skipped is None:
        meaning = "this log cannot tell whether they reached the weights."
    elif run.skipped[rows].all():
        meaning = "it was skipped." if len(rows) == 1 else "all were skipped."
    else:
        meaning = "the bad elements were set to zero."
    yield Finding("bad", claim, meaning + _at_fault(run, rows))


def _at_fault(run: Run, rows: np.ndarray) -> str:
    step, tensors = int(run.steps[rows[0]]), run.tensors
    cause = run.explanations.get(step, {}).get("cause")
    if cause in ("input", "weight", "forward", "backward", "loss"):
        return f" The explanation of step {step:,} says where it began."
    first = next(tensors.details(rows[:1]), None) if tensors else None
    if tensors is None or first is None or len(first.nonfinite) <= ONE_LAYER:
        return _blame(run, rows, "tensor at fault")
    broken, last = set(first.nonfinite), tensors.worst(first)
    spared = [name for name in tensors.names if name not in broken]
    seen = f" At step {step:,} it was in {len(broken):,} tensors."
    if last is None:
        where = f"what comes before {listed(spared, 4)}" if spared else "the batch and the loss"
        return f"{seen} They are listed by name, so the last layer is unknown: look at {where}."
    ends = not spared or (last == tensors.names[-1] and not is_sorted(tensors.names))
    return (
        f"{seen} The last of them, where backward met it, is {quoted(last)}: look at that layer, "
        f"and at {'the batch and the loss' if ends else 'what follows it'}."
    )


def _lowest(run: Run) -> np.ndarray:
    """The lowest usual norm so far. A run may blow up sooner than the usual norm can show."""
    lowest, norms = np.minimum.accumulate(run.usual), run.norms[run.finite & (run.norms > 0)]
    if len(norms) < _ENOUGH:
        return lowest
    opening = np.sort(norms[:_OPENING])[1]
    chance = opening > np.percentile(norms[len(norms) // 2 :], 1) / 2
    return lowest if chance else np.minimum(lowest, opening)


def _trend(run: Run) -> Iterator[Finding]:
    usual = run.usual
    if len(usual) < _ENOUGH or np.isnan(usual[0]):
        return
    lowest = _lowest(run)
    if usual[-1] / _RISE > lowest[-1]:
        level = np.flatnonzero(usual / 2 <= lowest)
        calm = int(level[-1]) if len(level) else max(int((run.norms / 2 > lowest).argmax()) - 1, 0)
        step = int(run.steps[calm + 1])
        meaning = f"it was near {number(lowest[calm])}, and ends near {number(usual[-1])}. "
        if fell := losses.fell_after(run, step):
            meaning += f"The loss fell meanwhile, {fell}, so this may be harmless."
        else:
            meaning += "If the loss rose too, go back to a checkpoint before that step, and lower "
            meaning += "the rate or the limit."
        claim = f"The norm rises for good from about step {step:,}"
        yield Finding("warning" if fell else "bad", claim, meaning)
    elif usual[-1] < _FALL * usual.max():
        yield Finding(
            "warning",
            f"The norm falls from {number(usual.max())} to {number(usual[-1])}",
            "the run has converged, or its gradients are vanishing.",
        )


def _surge(run: Run) -> Iterator[Finding]:
    """A rise that passes, but lasts so long that it becomes the usual norm, and so is no spike."""
    lowest = _lowest(run)
    end = np.flatnonzero(run.usual / _RISE <= lowest).max(initial=0)
    rows = np.flatnonzero((run.finite & (run.usual / SPIKE > lowest))[:end])
    if len(rows):
        top = rows[run.norms[rows].argmax()]
        yield Finding(
            "warning",
            f"The norm is high on {count(len(rows), 'step')}, from about step "
            f"{run.steps[rows[0]]:,} to {run.steps[rows[-1]]:,}",
            f"it was near {number(lowest[rows[0]])}, reaches {number(run.norms[top])} at step "
            f"{run.steps[top]:,}, and then comes back.",
        )


def _spikes(run: Run) -> Iterator[Finding]:
    rows = np.flatnonzero(run.spikes)
    if not len(rows):
        return
    top = rows[run.norms[rows].argmax()]
    claim = f"{count(len(rows), 'spike')} above {SPIKE:g} times the usual norm"
    size = f"{number(run.norms[top])}, at step {run.steps[top]:,}"
    meaning = f"the first is at step {run.steps[rows[0]]:,}, and the largest is {size}."
    meaning = meaning if len(rows) > 1 else f"it is {size}."
    passed = 0
    if run.after is not None:
        passed = int((run.after[rows] / SPIKE > run.usual[rows]).sum())
        if len(rows) == 1:
            meaning += " It got through." if passed else " It was held back."
        else:
            meaning += f" {passed:,} of them got through." if passed else " All were held back."
    loss, stayed = losses.after_spikes(run, rows)
    ends = bool(run.spikes[-3:].all())
    claim += ", and the run ends in them" if ends else ", and the loss stayed high" * stayed
    meaning += _blame(run, rows, "worst tensor") + loss + losses.rate_at(run, run.steps[top])
    yield Finding("bad" if passed or stayed or ends else "warning", claim, meaning)


def _loss(run: Run) -> Iterator[Finding]:
    """Trouble that the norms need not show."""
    if run.loss is None:
        return
    steps, values = run.loss
    if len(broken := np.setdiff1d(steps[~np.isfinite(values)], run.steps[run.nonfinite])):
        claim = f"The loss is NaN or inf on {count(len(broken), 'step')}, first at {broken[0]:,}"
        yield Finding("bad", claim, "the norms do not show it.")
    if len(values := values[np.isfinite(values)]) >= _ENOUGH:
        *parts, end = (float(np.median(part)) for part in np.array_split(values, 10))
        low = min(*parts, np.median(values[:3]))
        if end - low > losses.margin(values, low, 0.5):
            claim = f"The loss rises from {number(low)}, and ends near {number(end)}"
            yield Finding(
                "bad", claim, "the run has diverged, unless its data or its task changed."
            )


def _clipping(run: Run) -> Iterator[Finding]:
    found, steps = figures_of(run), run.covered
    if run.totals and run.skipped is not None and (skips := found["skipped"]):
        claim = f"Skipped {count(skips, 'step')}, the first by step {run.steps[run.skipped][0]:,}"
        yield Finding("warning", claim, "a skipped step held NaN or inf, or was a spike.")
    elif run.skipped is not None and (skips := int((run.skipped & ~run.nonfinite).sum())):
        often = skips > 0.05 * steps
        meaning = (
            "much data is being dropped. Raise sigmas." if often else "the weights never saw them."
        )
        claim = f"Skipped {count(skips, 'step')} with a finite norm ({percent(skips, steps)})"
        yield Finding("warning" if often else "good", claim, meaning)
    if not (found["clipped"] and run.after is not None) and (earlier := _clipped_earlier(run)):
        yield earlier
    elif run.clipped is not None and {text for _, text in run.rules} != {"[]"}:
        yield _verdict(run, found["clipped"], steps)
    elif run.after is None and run.order == 2 and run.finite.any():
        over = int((run.norms > 1).sum())
        yield Finding(
            "warning" if over >= _OFTEN * steps else "advice",
            f"A limit of 1 would have clipped {percent(over, steps)} of the logged steps",
            "that is the default of many trainers, and this log states none. "
            + "Such a limit shapes ordinary steps, and not only outliers. " * (2 * over >= steps)
            + "Give the run's own with --limit.",
        )


def _verdict(run: Run, clipped: int, steps: int) -> Finding:
    scope = "steps" if run.interval == 1 or run.totals else "the logged steps"
    claim = f"Clipped on {percent(clipped, steps)} of {scope}"
    claim += "" if run.limit is None else f", at a limit of {run.limit:g}"
    if clipped >= _OFTEN * steps and any("AutoClip" in text for _, text in run.rules):
        return Finding("good", claim, "AutoClip is meant to clip all norms above its percentile.")
    if clipped >= _OFTEN * steps and _clips_lightly(run):
        return Finding(
            "good", claim, "only parts are cut, and most steps keep nearly all the norm."
        )
    if clipped >= _ALWAYS * steps:
        meaning = "the limit is acting as a learning rate. Raise it, unless that is what you want."
        return Finding("warning", claim, meaning)
    if clipped >= _OFTEN * steps:
        return Finding("warning", claim, "the limit shapes ordinary steps, and not only outliers.")
    if run.limit == math.inf:
        return Finding("advice", "Clipping is off", "nothing would hold a spike back.")
    if clipped or scope != "steps" or run.limit:
        return Finding(
            "good" if scope == "steps" else "advice", claim, "most steps pass untouched."
        )
    return Finding("good", "Never clipped", "no rule scaled or clamped a gradient.")


def _update(run: Run) -> Iterator[Finding]:
    steps, ratios = run.update_ratio or (np.zeros(0), np.zeros(0))
    if len(undone := steps[~np.isfinite(ratios)]):
        yield Finding(
            "bad",
            f"The update ratio is NaN or inf on {count(len(undone), 'step')}, first at step "
            f"{undone[0]:,}",
            "an update with NaN or inf is undone, but the optimizer's state may keep them. Check "
            "that state, and the learning rate.",
        )
    steps, flags = run.update_clipped or (np.zeros(0), np.zeros(0))
    if (limited := (flags > 0)[~np.isin(steps, undone)]).any():
        claim = f"The update was limited on {percent(limited.sum(), len(limited))} of steps"
        if limited.mean() >= _ALWAYS:
            yield Finding("warning", claim, "the learning rate is too high, or the ratio too low.")
        else:
            yield Finding("good", claim, "the others stayed within the ratio.")


def _clips_lightly(run: Run) -> bool:
    """One clamped element makes a step count as clipped, which says little of its size."""
    if run.after is None or not any(_PARTIAL.search(text) for _, text in run.rules):
        return False
    return bool((run.after > _LIGHT * run.norms).mean() > 0.5)


def _zeros(run: Run) -> Iterator[Finding]:
    if len(steps := run.steps[run.norms == 0]):
        yield Finding(
            "warning",
            f"The norm is exactly 0 on {count(len(steps), 'step')}, first at step {steps[0]:,}",
            "no gradient arrived. Look for a detached loss, or a clip after zero_grad().",
        )


def _clipped_earlier(run: Run) -> Finding | None:
    """Norms that pile up at their largest value. A loss scale moves that by powers of two."""
    norms = run.norms[run.finite & (run.norms > 0)]
    top = norms.max(initial=0)
    gaps = np.log2(top) - np.log2(norms)
    gaps = abs(gaps - np.rint(gaps)) if top < _SCALED else gaps
    near = int((gaps < 0.007).sum())  # as near as bfloat16 comes
    at_top = near if near > _ALWAYS * len(norms) else int((gaps < 1.5e-4).sum())
    if at_top < max((0.1 if len(norms) >= _ENOUGH else _ALWAYS) * len(norms), 5):
        return None
    claim = f"The norm stops at {number(top)} on {percent(at_top, len(norms))} of steps"
    if top < _SCALED:
        meaning = (
            f"that is 1/{1 / top:,.0f}, so something seems to have clipped before unscaling, which "
            "shrinks every update by the loss scale. Unscale first, or remove that clip."
        )
        return Finding("bad", claim, meaning)
    meaning = "something has clipped the gradients earlier, which hides every spike. "
    meaning += "Remove that clip." if run.rules else "The norm seems to be logged after clipping."
    return Finding("warning", claim, meaning)


def suggested_limit(run: Run) -> float | None:
    """The 90th percentile of the norms before any lasting rise, spikes left out, rounded up."""
    calm = run.finite & ~run.spikes & (run.usual / _RISE <= _lowest(run))
    if calm.sum() < _ENOUGH / 2 or run.order != 2 or _clipped_earlier(run):
        return None
    exact = np.percentile(run.norms[calm], 90)
    digits, power = f"{exact:.1e}".split("e")
    limit = float(f"{float(digits) + 0.1 * (float(f'{digits}e{power}') < exact):.1f}e{power}")
    return limit if 0 < limit < np.inf else None
