"""Accelerate, Hugging Face's Trainer and Lightning, each driving a real engine."""

import contextlib
import json
import os
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin, DistributedType, PartialState
from accelerate.state import AcceleratorState, GradientState
from lightning.fabric.plugins.environments import LightningEnvironment
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from zero import (
    Net,
    assert_same,
    batch,
    config_of,
    in_one_process,
    notices,
    own_batch,
    sgd,
    weights_of,
)

import gradclip.lightning
import gradclip.transformers
from gradclip import AutoClip, GlobalNorm
from gradclip.torch import attach

pytestmark = pytest.mark.ranks(2)
GLOO = "gloo", DistributedType.NO


@contextlib.contextmanager
def launched():
    """As under `accelerate launch --use_deepspeed`, which knows no backend for a CPU."""
    backend = mock.patch.object(PartialState, "_prepare_backend", return_value=GLOO)
    with mock.patch.dict(os.environ, ACCELERATE_USE_DEEPSPEED="true"), backend:
        try:
            yield
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()
            unset_hf_deepspeed_config()


def halves(steps):
    return [half for step in steps for half in own_batch(step).chunk(2)]


@pytest.mark.parametrize("stage, handle", [(0, 1), (2, 0), (3, 1)])
def test_accelerate(stage, handle):
    def prepared(**options):
        plugin = DeepSpeedPlugin(zero_stage=stage, gradient_accumulation_steps=2, **options)
        plugin.deepspeed_config["train_micro_batch_size_per_gpu"] = 2
        plugin.deepspeed_config["zero_optimization"]["reduce_bucket_size"] = 1000
        accelerator = Accelerator(deepspeed_plugin=plugin)
        return accelerator, accelerator.prepare(model := Net(), sgd(model))

    with launched(), notices() as heard:
        accelerator, (model, optimizer) = prepared()
        attach((model, optimizer)[handle], GlobalNorm(1.5))
        for x in halves(range(3)):
            with accelerator.accumulate(model):
                accelerator.backward(model(x))
                optimizer.step()
                optimizer.zero_grad()
    assert_same(weights_of(model.module), in_one_process(range(3), 1.5)[0], 1e-5)
    assert len(heard) == 1 - dist.get_rank()
    with launched(), pytest.raises(ValueError, match=r"GlobalNorm\(1.0\)"):
        attach(prepared(gradient_clipping=1.0)[1][handle], [])


class Wrapped(Net):
    def forward(self, x):
        return {"loss": super().forward(x)}


class WithSgd(Trainer):
    def create_optimizer(self, *_):  # under DeepSpeed, the Trainer drops one that it is given
        self.optimizer = self.optimizer or sgd(self.model)
        return self.optimizer


def trainer_for(callback, folder, stage=2, limit="auto", late=False, **options):
    auto = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto")
    args = TrainingArguments(
        folder,
        deepspeed=config_of(stage, gradient_clipping=limit, **auto),
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_steps=4,
        lr_scheduler_type="constant",
        logging_steps=1,
        save_steps=2,
        train_sampling_strategy="sequential",
        report_to="none",
        disable_tqdm=True,
        dataloader_pin_memory=False,
        **options,
    )
    data, model = [{"x": x} for step in range(4) for x in batch(step)], Wrapped()
    trainer = WithSgd(model, args, train_dataset=data, callbacks=[] if late else [callback])
    if late:
        trainer.add_callback(callback)
    return trainer


def losses_in(path):
    records = map(json.loads, path.read_text().splitlines())
    return [record["values"]["loss"] for record in records if "values" in record]


@pytest.mark.parametrize("stage, late", [(0, False), (2, True), (3, False)])
def test_hugging_face(stage, late, tmp_path):
    def run(folder, **options):
        rules = [GlobalNorm(1.5), AutoClip(100)]  # the second only keeps a history
        callback = gradclip.transformers.ClipCallback(rules, log=folder / "run.jsonl")
        with launched():
            trainer = trainer_for(callback, folder, stage, late=late)
            trainer.train(**options)
        return trainer, callback._clipper.state_dict()

    trainer, state = run(tmp_path)
    weights, norms = in_one_process(range(4), 1.5)
    logged = [entry["grad_norm"] for entry in trainer.state.log_history if "loss" in entry]
    assert logged == pytest.approx(norms, rel=1e-5)
    assert_same(weights_of(trainer.model), weights, 1e-5)
    if dist.get_rank() == 0:
        first = Net()(batch(0)[[0, 1, 4, 5]]).item()
        assert losses_in(tmp_path / "run.jsonl")[0] == pytest.approx(first)
    resumed, later = run(tmp_path / "again", resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert later == state and state["step"] == 4
    assert_same(weights_of(resumed.model), weights_of(trainer.model))


def test_hugging_face_with_a_limit_of_its_own(tmp_path):
    with launched(), pytest.raises(ValueError, match=r"gradient_clipping=1.0.*GlobalNorm\(1.0\)"):
        trainer_for(gradclip.transformers.ClipCallback([]), tmp_path, limit=1.0).train()
    with launched(), pytest.raises(ValueError, match="explain cannot rerun"):
        trainer_for(gradclip.transformers.ClipCallback([], explain=True), tmp_path).train()


class OnCpu(pl.strategies.DeepSpeedStrategy):
    """Lightning's own insists on a GPU, and on starting the processes."""

    root_device = torch.device("cpu", 0)

    def setup_environment(self):
        self.cluster_environment.set_global_rank(dist.get_rank())
        self.cluster_environment.set_world_size(dist.get_world_size())

    def _configure_launcher(self):
        pass

    def teardown(self):
        pass


class Module(Net, pl.LightningModule):
    def training_step(self, x):
        return 2 * self(x)  # Lightning divides by the two micro-batches, and DeepSpeed does again

    def configure_optimizers(self):
        return sgd(self)


@pytest.mark.filterwarnings("ignore:.*(many workers|logging interval|exists and is not empty)")
@pytest.mark.filterwarnings("ignore:.*(When saving the DeepSpeed|LeafSpec)")
@pytest.mark.parametrize("stage", [2, 3])
def test_lightning(stage, tmp_path):
    def fit(epochs, checkpoint=None, log=None, **config):
        rules = [GlobalNorm(1.5, only=["body.*", "head.*"]), AutoClip(100)]
        callback = gradclip.lightning.ClipCallback(rules, log=log)
        config = {k: x for k, x in config_of(stage).items() if k != "gradient_clipping"} | config
        trainer = pl.Trainer(
            strategy=OnCpu(config=config, cluster_environment=LightningEnvironment()),
            accelerator="cpu",
            devices=2,
            callbacks=[callback],
            max_epochs=epochs,
            accumulate_grad_batches=2,
            use_distributed_sampler=False,
            default_root_dir=tmp_path,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        data = DataLoader(halves(range(2)), batch_size=None)
        trainer.fit(Module(), data, ckpt_path=checkpoint)
        return trainer, callback

    with mock.patch.dict(os.environ):
        fit(1, log=tmp_path / "run.jsonl")[0].save_checkpoint(tmp_path / "saved")
        trainer, callback = fit(2, tmp_path / "saved")
        with pytest.raises(ValueError, match=r"GlobalNorm\(0.5\)"):
            fit(1, gradient_clipping=0.5)
    weights, norms = in_one_process([0, 1, 0, 1], 1.5)
    assert_same(weights_of(trainer.lightning_module), weights, 1e-5)
    assert (callback.report.step, callback.report.norm) == (3, pytest.approx(norms[3], rel=1e-5))
    if dist.get_rank() == 0:
        first = 2 * Net()(own_batch(0)).item()
        assert losses_in(tmp_path / "run.jsonl")[0] == pytest.approx(first)
