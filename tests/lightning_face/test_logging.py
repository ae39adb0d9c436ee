"""The loss and the rate in the log, and what a logger that samples is told."""

import math

import lightning.pytorch as pl
import pytest
import torch
from lightning_runs import Recorder, fit

from gradclip import GlobalNorm
from gradclip.lightning import ClipCallback


class Linear(pl.LightningModule):
    """The loss and the gradient are both the batch, since the weights hardly move."""

    def __init__(self):
        super().__init__()
        self.weights = torch.nn.ParameterList([torch.ones(()), torch.ones(())])

    def training_step(self, batch, _):
        return self.weights[0] * batch

    def configure_optimizers(self):
        optimizer = torch.optim.SGD([self.weights[0]], lr=1e-20)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Adversaries(Linear):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, _):
        for optimizer, weight, sign in zip(self.optimizers(), self.weights, (1, -1), strict=True):
            optimizer.zero_grad()
            self.manual_backward(sign * weight * batch)
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD([weight], lr=1e-20) for weight in self.weights]


@pytest.mark.parametrize("precision", ["32", "fp16"])
def test_the_log_gets_each_updates_loss_and_rate(precision):
    sent = []
    clip = ClipCallback([], log=lambda metrics, _: sent.append((metrics["loss"], metrics["lr"])))
    data = torch.tensor([1.0, 3.0, 10.0, 30.0])
    fit(Linear(), clip, data=data, precision=precision, accumulate_grad_batches=2)
    assert sent == [(2, 1e-20), (20, 5e-21)]


def test_each_optimizer_gets_its_own_loss():
    losses = [], []
    clips = [
        ClipCallback([], optimizer=i, log=lambda x, _, i=i: losses[i].append(x["loss"]))
        for i in range(2)
    ]
    fit(Adversaries(), *clips, data=torch.tensor([1.0, 3.0]))
    assert losses == ([1, 3], [-1, -3])


def test_a_logger_that_samples_sees_the_spike_and_the_skip():
    data, logger = torch.full((20,), 0.5), Recorder()
    data[3], data[6] = 4e5, math.nan
    with pytest.warns(RuntimeWarning, match="Step 6"):
        fit(Linear(), ClipCallback(GlobalNorm(1)), data=data, logger=logger, log_every_n_steps=10)
    keys = ("norm", "norm_max", "clipped_steps", "skipped_steps", "steps")
    rows = [[row[f"grad/{key}"] for key in keys] for row in logger.rows.values()]
    assert rows == [[0.5, 4e5, 1, 1, 10], [0.5, 0.5, 0, 0, 10]]
