"""fpmix's scaler, FP8 policy and AdamW under real trainers, against a plain loop."""

import os

import lightning
import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import nn
from torch.utils.data import DataLoader

import fpmix_torch
from fpmix_torch._compat.accelerator import prepared_optimizers
from fpmix_torch.accelerate import use_scaler
from fpmix_torch.lightning import ScaledPrecision
from support import assert_same_bits

# The trainers warn of their own use of torch, of few workers, and of the like.
pytestmark = pytest.mark.filterwarnings("ignore:::(lightning|transformers|accelerate|torch.utils|torch.optim|copyreg)")
STEPS, BAD_STEP, MAX_NORM = 6, 1, 0.1
DATA = torch.randn(STEPS * 4, 64, generator=torch.Generator().manual_seed(0))
DATA[BAD_STEP * 4] = torch.inf


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64))

    def forward(self, x):
        return {"loss": (self.layers(x) - x).square().mean()}


def parts():
    model, optimizer = fpmix_torch.initialize(Net(), None, "O3", grads="fp8")
    return (
        model,
        optimizer,
        torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
        fpmix_torch.GradScaler(growth_interval=3),
    )


def outcome(model, optimizer, scheduler, scaler):
    return list(model.parameters()), scheduler.last_epoch, scaler.metrics()


def by_hand():
    model, optimizer, scheduler, scaler = run = parts()
    for x in DATA.split(4):
        optimizer.zero_grad()
        scaler.scale(model(x)["loss"]).backward()
        scaler.unscale_(optimizer), fpmix_torch.clip_grad_norm_(model.parameters(), MAX_NORM)
        scaler.step(optimizer), scaler.update()
        if not scaler.step_was_skipped:
            scheduler.step()
    metrics = scaler.metrics()
    assert metrics.pop("grad_norm") > MAX_NORM and scheduler.last_epoch == STEPS - 1
    assert metrics == {"loss_scale": 2.0**16, "skipped_steps": 1, "consecutive_skips": 0}
    return outcome(*run)


@pytest.fixture(autouse=True)
def _fresh_accelerate(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    yield
    AcceleratorState._reset_state(True)


def test_accelerate_still_lists_its_optimizers_where_fpmix_looks():
    accelerator = Accelerator(cpu=True)
    assert prepared_optimizers(accelerator) == []
    optimizer = accelerator.prepare(torch.optim.SGD(nn.Linear(1, 1).parameters()))
    assert prepared_optimizers(accelerator) == [optimizer]


def test_accelerate(tmp_path):
    for batches in (DATA.split(4)[:3], DATA.split(4)[3:]):
        accelerator, run = Accelerator(cpu=True), parts()
        use_scaler(accelerator, run[3])
        model, optimizer, scheduler = accelerator.prepare(*run[:3])
        if any(tmp_path.iterdir()):
            accelerator.load_state(tmp_path)
        for x in batches:
            accelerator.backward(model(x)["loss"])
            accelerator.clip_grad_norm_(model.parameters(), MAX_NORM)
            optimizer.step(), scheduler.step(), optimizer.zero_grad()
        accelerator.save_state(tmp_path)
    assert_same_bits(outcome(*run), by_hand())
    with pytest.raises(ValueError, match="before prepare"):
        use_scaler(accelerator)


def test_the_transformers_trainer(tmp_path):
    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(DATA)

    options = {"per_device_train_batch_size": 4, "max_grad_norm": MAX_NORM, "save_steps": 3, "max_steps": STEPS}
    for checkpoint in (None, tmp_path / "checkpoint-3"):
        model, optimizer, scheduler, scaler = run = parts()
        arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, disable_tqdm=True, report_to=[], **options)
        trainer = InOrder(model, arguments, train_dataset=[{"x": x} for x in DATA], optimizers=(optimizer, scheduler))
        use_scaler(trainer.accelerator, scaler)
        trainer.train(checkpoint and str(checkpoint))
        assert_same_bits(outcome(*run), by_hand())


def test_lightning(tmp_path):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.optimizer, self.scheduler, self.scaler = parts()

        def training_step(self, x):
            return self.model(x)

        def configure_optimizers(self):
            return [self.optimizer], [{"scheduler": self.scheduler, "interval": "step"}]

        def lr_scheduler_step(self, scheduler, metric):
            if not self.trainer.scaler.step_was_skipped:
                scheduler.step()

    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    for epochs, half in enumerate(DATA.chunk(2), 1):
        module = Module()
        plugins = [ScaledPrecision(module.scaler), LightningEnvironment()]
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=epochs, gradient_clip_val=MAX_NORM, plugins=plugins, **quiet
        )
        trainer.fit(module, DataLoader(half, 4), ckpt_path=tmp_path / "last.ckpt" if epochs == 2 else None)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
    assert_same_bits(outcome(module.model, module.optimizer, module.scheduler, module.scaler), by_hand())


@pytest.mark.parametrize("manual", [False, True])
def test_lightning_clips_true_gradients_for_a_fused_optimizer_and_by_hand(manual):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.automatic_optimization = Net(), not manual

        def training_step(self, x):
            if not manual:
                return self.model(x)
            self.manual_backward(self.model(x)["loss"])
            self.clip_gradients(self.optimizers(), MAX_NORM, "norm")
            self.optimizers().step()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1.0, fused=not manual)

    options = {"max_steps": 1, "gradient_clip_val": None if manual else MAX_NORM, "barebones": True}
    trainer = lightning.Trainer(accelerator="cpu", plugins=[ScaledPrecision(), LightningEnvironment()], **options)
    trainer.fit(module := Module(), DataLoader(DATA, 4))
    before, after = (nn.utils.parameters_to_vector(m.parameters()) for m in (Net(), module))
    assert (after - before).norm().item() == pytest.approx(MAX_NORM, rel=1e-3)
