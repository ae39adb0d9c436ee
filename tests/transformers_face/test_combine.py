import torch
from training import assert_same, weights
from transformers import Trainer, TrainingArguments

from gradclip import AutoClip
from gradclip.torch import attach, combine
from gradclip.transformers import ClipCallback

INPUTS = torch.arange(4.0)


class Model(torch.nn.Linear):
    def forward(self, inputs):
        return {"loss": super().forward(inputs).square().mean()}


def build():
    torch.manual_seed(0)
    model = Model(4, 4)
    return model, combine(torch.optim.Muon([model.weight]), torch.optim.AdamW([model.bias]))


def test_combined_optimizers_train_and_resume_as_in_a_plain_loop(tmp_path):
    for steps in (2, 5):
        settings = {"max_grad_norm": 0, "save_steps": 2, "lr_scheduler_type": "constant"}
        args = TrainingArguments(
            tmp_path, max_steps=steps, report_to="none", use_cpu=True, **settings
        )
        model, optimizer = build()
        parts = {"optimizers": (optimizer, None), "callbacks": [ClipCallback(AutoClip())]}
        trainer = Trainer(model, args, train_dataset=[{"inputs": INPUTS}], **parts)
        trainer.train(resume_from_checkpoint=steps == 5)
    wanted, optimizer = build()
    attach(optimizer, AutoClip())
    for _ in range(5):
        optimizer.zero_grad()
        wanted(INPUTS[None])["loss"].backward()
        optimizer.step()
    assert_same(weights(model), weights(wanted))
