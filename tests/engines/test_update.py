"""`UpdateNorm` on a device: no sync of its own, and no launch for each tensor."""

import json

import pytest
import torch
from targets import FOREACH, NO_FLOAT64, Watch, only, syncs
from torch._subclasses import FakeTensorMode

from gradclip import GlobalNorm, UpdateNorm
from gradclip.torch import attach


def attached(target, rules, count=1, fused=True, **options):
    params = [target.parameter([1.0, 0.0]) for _ in range(count)]
    for param in params:
        param.data.copy_(target.tensor([3.0, 4.0]))
    optimizer = torch.optim.SGD(params, lr=10.0, fused=fused)
    return optimizer, attach(optimizer, rules, **options), params[0]


@only(FOREACH, NO_FLOAT64)
@pytest.mark.parametrize("fused", [True, False])
def test_it_adds_no_sync_and_its_ratio_is_logged_late(target, fused, tmp_path):
    waits = []
    for rules in [GlobalNorm(1)], [GlobalNorm(1), UpdateNorm(0.1)]:
        log = tmp_path / f"{len(rules)}.jsonl"
        optimizer, clipper, param = attached(target, rules, fused=fused, log=log)
        with syncs() as found:
            optimizer.step()
        waits.append(found)
    assert waits[0] == waits[1]
    assert param.tolist() == pytest.approx([2.5, 4])
    clipper.detach()
    assert (clipper.report.update_ratio, clipper.report.update_clipped) == (pytest.approx(2), True)
    records = map(json.loads, log.read_text().splitlines())
    assert [x["update_ratio"] for x in records if "update_ratio" in x] == [pytest.approx(2)]


@only(FOREACH)
def test_launches_do_not_grow_with_the_tensors(target):
    counts = []
    for count in (3, 200):
        optimizer, _, _ = attached(target, UpdateNorm(), count)
        optimizer.step()
        with Watch() as watch:
            optimizer.step()
        counts.append(len(watch.launches))
    assert counts[0] == counts[1]


@pytest.mark.parametrize("devices", [["cuda:0"], ["cuda:0", "cuda:1"]], ids=str)
def test_on_fake_gpus(devices):
    with FakeTensorMode():
        kinds = [(d, t) for d in devices for t in (torch.float32, torch.bfloat16)]
        params = [torch.zeros(3, 2, device=d, dtype=t, requires_grad=True) for d, t in kinds]
        for param in params:
            param.grad = torch.ones_like(param)
        optimizer = torch.optim.AdamW(params, fused=True)
        clipper = attach(optimizer, "[AutoClip(), UpdateNorm()]")
        optimizer.step()
        optimizer.step()
        with pytest.raises(RuntimeError, match="no values to read"):
            clipper.report.update_ratio  # noqa: B018
