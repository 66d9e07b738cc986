"""Lightning's automatic optimization, which runs forward and backward inside the step's closure."""

import pytest
import torch
from regression import ADAMW, BATCHES, Net, plain_training

import schuss
from support import assert_near, assert_same_bits, snapshot

lightning = pytest.importorskip("lightning")
environments = pytest.importorskip("lightning.pytorch.plugins.environments")
pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


class Module(lightning.LightningModule):
    def __init__(self, kind=schuss.AdamW, **options):
        super().__init__()
        self.net, self.kind, self.options = Net(), kind, options

    def configure_optimizers(self):
        return self.kind(self.parameters(), **ADAMW, **self.options)

    def training_step(self, batch):
        return self.net(batch)

    def validation_step(self, batch):
        self.log("held_out", self.net(batch))


class WithHooks(Module):
    """As in docs/hosts.md."""

    def on_train_batch_start(self, batch, index):
        self.optimizers().train()

    def on_train_batch_end(self, outputs, batch, index):
        self.log_dict(self.optimizers().metrics())

    def on_validation_start(self):
        for optimizer in self.trainer.optimizers:
            optimizer.eval()

    def on_train_epoch_end(self):
        self.optimizers().eval()


@pytest.fixture
def fit(device, tmp_path):
    def fit(module, resume=None, **options):
        quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
        options = {"max_epochs": 1, "enable_checkpointing": "callbacks" in options, **quiet, **options}
        plugins = [environments.LightningEnvironment(), *options.pop("plugins", ())]
        trainer = lightning.Trainer(
            accelerator=device, devices=1, default_root_dir=tmp_path, plugins=plugins, **options
        )
        data = torch.utils.data.DataLoader(BATCHES, batch_size=None)
        trainer.fit(module, data, data if "val_check_interval" in options else None, ckpt_path=resume)
        return module

    return fit


def test_clipping_by_either_side_gives_the_weights_of_plain_torch(fit):
    expected = plain_training(clip=0.5, accumulate=2)
    by_us = fit(WithHooks(max_grad_norm=0.5), accumulate_grad_batches=2)
    by_lightning = fit(Module(), accumulate_grad_batches=2, gradient_clip_val=0.5)

    assert_near(by_us.parameters(), expected)
    assert_near(by_lightning.parameters(), expected)
    assert by_us.trainer.callback_metrics["total_grad_norm"] > 0.5


@pytest.mark.parametrize("half", ["bf16-mixed", "16-mixed"])
def test_mixed_precision_trains_as_with_torchs_optimizer(fit, device, half):
    def run(module, **options):
        # `precision="16-mixed"` would fall back to bf16 on a CPU. The first scales overflow.
        scaler = torch.amp.GradScaler(device, init_scale=2.0**20) if half == "16-mixed" else None
        fit(module, plugins=[lightning.pytorch.plugins.MixedPrecision(half, device, scaler)], **options)
        return list(module.parameters()), int(module.trainer.optimizers[0].state[module.net[0].bias]["step"])

    expected, steps = run(Module(torch.optim.AdamW), gradient_clip_val=0.5)

    assert 0 < steps < 6 if half == "16-mixed" else steps == 6
    for actual, taken in (run(Module(max_grad_norm=0.5)), run(Module(), gradient_clip_val=0.5)):
        assert taken == steps
        assert_near(actual, expected)


@pytest.mark.parametrize(
    ("kind", "precision"),
    [(schuss.AdamW, "bf16-true"), (schuss.AdamW, "16-true"), (schuss.AdamWScheduleFree, "32-true")],
)
def test_a_resumed_run_ends_with_the_same_bits(fit, tmp_path, kind, precision):
    def run(**options):
        module = WithHooks(kind, max_grad_norm=0.5, schedule={"name": "cosine", "total_steps": 20})
        return snapshot(fit(module, precision=precision, max_epochs=2, **options).trainer.optimizers[0])

    saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    straight = run(callbacks=[saver])

    assert straight["0.step"] == 12
    assert_same_bits(run(resume=tmp_path / "epoch=0.ckpt"), straight)


def test_schedule_free_is_validated_and_ends_with_the_averaged_weights(fit):
    reference = pytest.importorskip("schedulefree").AdamWScheduleFree
    net = Net()
    opt = reference(net.parameters(), **ADAMW)
    for number, batch in enumerate(BATCHES, 1):
        opt.train()
        net(batch).backward()
        opt.step()
        opt.zero_grad()
        opt.eval()
        if number == 4:
            held_out = sum(net(batch).item() for batch in BATCHES) / len(BATCHES)

    module = fit(WithHooks(schuss.AdamWScheduleFree), val_check_interval=4)

    assert module.trainer.callback_metrics["held_out"].item() == pytest.approx(held_out, rel=1e-5)
    assert_near(module.parameters(), net.parameters())


def test_double_precision_is_refused(fit):
    with pytest.raises(ValueError, match="float64"):
        fit(Module(), precision="64-true")


class Finetuned(Module):
    def __init__(self, make):
        super().__init__()
        self.make = make

    @property
    def backbone(self):
        return self.net[0]

    def configure_optimizers(self):
        return self.make(self)


def test_a_backbone_that_a_callback_adds_to_a_built_optimizer_trains_and_resumes(fit, tmp_path):
    def run(make):
        for epochs, resume in ((2, None), (3, tmp_path / "last.ckpt")):
            callbacks = [lightning.pytorch.callbacks.BackboneFinetuning(unfreeze_backbone_at_epoch=1)]
            module = fit(
                Finetuned(make), resume, max_epochs=epochs, callbacks=callbacks, enable_checkpointing=False
            )
            module.trainer.save_checkpoint(tmp_path / "last.ckpt")
        return module.parameters()

    expected = run(
        lambda module: torch.optim.AdamW((p for p in module.parameters() if p.requires_grad), **ADAMW)
    )
    assert_near(run(lambda module: schuss.build(module, **ADAMW)), expected)
