import math

import lightning
import pytest
import torch
from training import assert_same, weights

from gradclip import AutoClip
from gradclip.lightning import ClipCallback
from gradclip.torch import attach, combine


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(4, 4)

    def training_step(self, inputs):
        return self.layer(inputs).square().mean()

    def configure_optimizers(self):
        return combine(torch.optim.Muon([self.layer.weight]), torch.optim.AdamW([self.layer.bias]))


@pytest.mark.filterwarnings("ignore:Step . has NaN", "ignore:Checkpoint directory")
def test_combined_optimizers_train_and_resume_as_in_a_plain_loop(tmp_path):
    batches = list(torch.randn(3, 2, 4) * torch.tensor([1, math.nan, 5]).view(3, 1, 1))
    for epochs, path in [(1, None), (2, tmp_path / "run.ckpt")]:
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
        trainer = lightning.Trainer(max_epochs=epochs, callbacks=ClipCallback(AutoClip()), **quiet)
        trainer.fit(model := Module(), torch.utils.data.DataLoader(batches, None), ckpt_path=path)
        trainer.save_checkpoint(tmp_path / "run.ckpt")
    wanted = Module()
    attach(optimizer := wanted.configure_optimizers(), AutoClip())
    for inputs in batches * 2:
        optimizer.zero_grad()
        wanted.training_step(inputs).backward()
        optimizer.step()
    assert_same(weights(model), weights(wanted))
