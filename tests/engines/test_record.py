"""Values that are recorded for steps whose Reports arrive late."""

import torch
from targets import FOREACH, no_sync, only

from gradclip.torch import attach


@only(FOREACH)
def test_late_reports_keep_their_own_loss_and_rate(target):
    param, sent = target.parameter([0]), []
    loss, rate = target.tensor(0), target.tensor(1)
    optimizer = torch.optim.SGD([param], lr=rate, fused=True)
    clipper = attach(optimizer, [], engine=target.engine, log=lambda *row: sent.append(row))
    optimizer.grad_scale, optimizer.found_inf = target.tensor(1), target.tensor(0)
    optimizer.step()  # the first step moves the state to the device
    with no_sync():
        for overflows in (0, 1, 0):
            optimizer.found_inf.fill_(overflows)
            clipper.record(loss=loss.add_(1))
            optimizer.step()
            rate.mul_(0.5)
    assert len(sent) <= 1
    clipper.detach()
    assert [(step, x["loss"], x["lr"]) for x, step in sent[1:]] == [(1, 1, 1), (2, 3, 0.25)]
