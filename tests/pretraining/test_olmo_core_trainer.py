"""OLMo-core's own Trainer, train module and checkpoints on gloo, with SchussConfig beside its optimizers."""

import gc
import os
import warnings
from dataclasses import dataclass, field
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from olmo_core.data import DataCollator, TextDataLoaderBase
from olmo_core.distributed import parallel
from olmo_core.nn.transformer import TransformerConfig
from olmo_core.optim import (
    WSD,
    AdamWConfig,
    CosWithWarmup,
    OptimConfig,
    OptimGroupOverride,
    SkipStepAdamWConfig,
)
from olmo_core.train import Duration, TrainerConfig
from olmo_core.train.callbacks import BatchSizeSchedulerCallback, Callback, CheckpointerCallback
from olmo_core.train.train_module import (
    TransformerDataParallelConfig,
    TransformerPipelineParallelConfig,
    TransformerPipelineTrainModule,
    TransformerTrainModuleConfig,
)

import schuss
from ranks import _PRELOADED, on_ranks, placed_like, whole
from schuss.olmo_core import MetricsCallback, SchussConfig
from support import assert_same_bits
from test_docs import ROOT, run_examples

_PRELOADED += ["schuss.olmo_core"]

STEPS, LENGTH, BATCH, CLIP = 6, 8, 32, 0.5
OVERRIDES = [OptimGroupOverride(["embeddings.weight"], {"weight_decay": 0.0, "lr": 0.02})]
OPTIONS = {"lr": 0.01, "betas": (0.9, 0.95), "weight_decay": 0.1, "group_overrides": OVERRIDES}


class Tokens(TextDataLoaderBase):
    total_batches = None

    def _iter_batches(self):
        while True:
            generator = torch.Generator().manual_seed(self.tokens_processed)
            tokens = torch.randint(16, (self.global_batch_size // LENGTH, LENGTH), generator=generator)
            yield {"input_ids": tokens.chunk(self.dp_world_size)[self.dp_rank]}

    def get_mock_batch(self):
        return next(self._iter_batches())

    def reshuffle(self, epoch=None, **_):
        self._epoch = epoch

    def state_dict(self):
        return {"tokens": self.tokens_processed}

    def load_state_dict(self, saved):
        self.tokens_processed = saved["tokens"]
        self.batches_processed = saved["tokens"] // self.global_batch_size


@dataclass
class Observer(Callback):
    """Keeps the log, and multiplies the gradients of some steps."""

    spikes: dict = field(default_factory=dict)
    log: dict = field(default_factory=dict)

    def pre_optim_step(self):
        for param in parameters(self.trainer).values() if self.step in self.spikes else ():
            param.grad.mul_(self.spikes[self.step])

    def log_metrics(self, step, metrics):
        for name, value in metrics.items():
            self.log.setdefault(name, {})[step] = value


@dataclass
class Run:
    weights: dict
    log: dict
    module: object


def parameters(trainer):
    module = trainer.train_module
    parts = getattr(module, "model_parts", None) or [module.model]
    return {name: param for part in parts for name, param in part.named_parameters()}


def train(folder, optim, resume=None, spikes=(), callbacks=(), steps=STEPS, **module_options):
    gc.freeze()  # The trainer collects garbage often, which is slow among so many modules.
    os.environ.update(LOCAL_RANK=str(dist.get_rank()), OLMO_SHARED_FS="1")
    sizes = {
        "d_model": 64,
        "vocab_size": 64,
        "n_layers": 4 if "pp_config" in module_options else 1,
        "n_heads": 2,
        "hidden_size_multiple_of": 8,
    }
    model = TransformerConfig.llama_like(**sizes).build(init_device="meta")
    defaults = {"scheduler": CosWithWarmup(warmup=2), "dp_config": TransformerDataParallelConfig("fsdp")}
    config = TransformerTrainModuleConfig(LENGTH, LENGTH, optim, **defaults | module_options)
    parallel._WORLD_MESH = None  # OLMo-core expects one run in a process.
    module = config.build(model)
    ranks = module.dp_process_group
    data = Tokens(
        collator=DataCollator(pad_token_id=0),
        work_dir=folder,
        global_batch_size=BATCH,
        dp_world_size=dist.get_world_size(ranks),
        dp_rank=dist.get_rank(ranks),
    )
    is_ours = isinstance(optim, SchussConfig)
    # The stock optimizers would count the empty step that makes their state for a checkpoint at step 0.
    # Saves in the background log from their own thread, so after such short steps the ranks may disagree.
    saver = CheckpointerCallback(
        save_interval=3, pre_train_checkpoint=None if is_ours else False, save_async=False
    )
    observer = Observer(dict(spikes))
    trainer = TrainerConfig(
        str(folder),
        load_path=resume and str(resume / "step3"),
        max_duration=Duration.steps(steps),
        async_bookkeeping=False,
        callbacks={"checkpointer": saver, "observer": observer, **dict(callbacks)}
        | ({"schuss": MetricsCallback()} if is_ours else {}),
    ).build(module, data)
    trainer.fit()
    assert len(observer.log["train/CE loss"]) == steps - (3 if resume else 0)
    return Run({name: whole(p) for name, p in parameters(trainer).items()}, observer.log, module)


def fused(stock, **options):
    return SchussConfig(recipe=schuss.load_recipe(stock, max_grad_norm=CLIP, **options))


def assert_close(run, expected, *metrics):
    torch.testing.assert_close(run.weights, expected.weights, rtol=1e-4, atol=2e-5)
    for name in metrics:
        assert run.log[name] == pytest.approx(expected.log[name], rel=1e-4), name


def _beside_the_stock_optimizer(folder, stock, kind):
    dp = {"dp_config": TransformerDataParallelConfig(kind)}
    expected = train(folder / "stock", stock, max_grad_norm=CLIP, **dp)
    assert min(expected.log["optim/total grad norm"].values()) > CLIP
    ours = train(folder / "ours", fused(stock), **dp)
    assert isinstance(ours.module.optim, schuss.Optimizer)
    assert_close(ours, expected, "optim/total grad norm")
    assert_same_bits(train(folder / "again", fused(stock), folder / "ours", **dp).weights, ours.weights)
    assert_close(train(folder / "from stock", fused(stock), folder / "stock", **dp), expected)
    assert_close(train(folder / "back", stock, folder / "ours", max_grad_norm=CLIP, **dp), expected)


@pytest.mark.parametrize(("stock", "kind"), [(SkipStepAdamWConfig, "fsdp"), (AdamWConfig, "ddp")])
def test_it_trains_as_the_stock_optimizer_and_either_resumes_the_other(tmp_path, stock, kind):
    on_ranks(2, _beside_the_stock_optimizer, tmp_path, stock(**OPTIONS), kind)


def _with_other_state(folder):
    stock = AdamWConfig(**OPTIONS)
    expected = train(folder / "stock", stock, max_grad_norm=CLIP)
    more = {"state_dtype": "int8", "skip_sigma": 6, "ema_decay": 0.9, "metrics_every": 2}
    for strict in (True, False):
        loading = {"state_dict_load_opts": {"flatten_optimizer_state_dict": True, "strict": strict}}
        taken = train(folder / f"taken {strict}", fused(stock, **more), folder / "stock", **loading)
        torch.testing.assert_close(taken.weights, expected.weights, rtol=0, atol=2e-3)
        assert list(taken.log["optim/grad/embeddings.weight.norm"]) == [4, 6]
    for rule, state_dtype in (("muon", "int8"), ("soap", "fp32")):
        recipe = {**more, "rule": rule, "state_dtype": state_dtype, "max_grad_norm": CLIP}
        optim = SchussConfig(recipe=recipe | {"schedule": {"name": "linear", "total_steps": 9}}, lr=0.01)
        first = train(folder / rule, optim, scheduler=None)
        assert first.log["optim/lr"][5] == pytest.approx(0.01 * 5 / 9)
        again = train(folder / f"{rule} again", optim, folder / rule, scheduler=None)
        assert_same_bits(again.weights, first.weights)
        assert (
            again.module.optim.state_dict()["param_groups"][0]["progress"]
            == (first.module.optim.state_dict()["param_groups"][0]["progress"])
        )
    with pytest.raises(ValueError, match="state_dtype='int8'"):
        train(folder / "wide", fused(stock), folder / "muon")


def test_8_bit_state_and_matrix_rules_resume(tmp_path):
    on_ranks(2, _with_other_state, tmp_path)


def _with_a_spike(folder):
    stock = SkipStepAdamWConfig(**OPTIONS, rolling_interval_length=8)
    run = {"spikes": {5: 1000.0}}
    expected = train(folder / "stock", stock, max_grad_norm=CLIP, **run)
    assert list(expected.log["optim/step skipped"].values()) == [0, 0, 0, 0, 1, 0]
    metrics = ("optim/step skipped", "optim/total grad norm")
    with warnings.catch_warnings(action="ignore"):
        assert_close(train(folder / "fused", fused(stock), **run), expected, *metrics)
        clipped = train(folder / "clipped", SchussConfig(recipe=stock), max_grad_norm=CLIP, **run)
    assert_close(clipped, expected, *metrics)


def test_a_spike_is_skipped_whichever_side_clips(tmp_path):
    on_ranks(2, _with_a_spike, tmp_path)


def _with_the_trainers_own_features(folder):
    def growing():
        schedule = [Duration.steps(0), Duration.steps(2)]
        return {"batch": BatchSizeSchedulerCallback(batch_sizes=[BATCH, 2 * BATCH], schedule=schedule)}

    stock, wsd = SkipStepAdamWConfig(**OPTIONS), {"scheduler": WSD(warmup=1, decay_fraction=0.5)}
    expected = train(folder / "stock", stock, callbacks=growing(), max_grad_norm=CLIP, **wsd)
    assert_close(train(folder / "ours", fused(stock), callbacks=growing(), **wsd), expected)

    # The peak rate is a fixed field, so on a resume it comes from the config.
    slower = stock.replace(lr=1e-3)
    train(folder / "first", stock, max_grad_norm=CLIP)
    expected = train(folder / "slower stock", slower, folder / "first", max_grad_norm=CLIP)
    assert_close(train(folder / "slower", fused(stock).merge(["lr=1e-3"]), folder / "first"), expected)

    with pytest.raises(ValueError, match="both clip"):
        train(folder / "clipped twice", fused(stock), max_grad_norm=CLIP)
    with pytest.raises(ValueError, match="both scale the learning rate"):
        train(folder / "scheduled twice", fused(stock, warmup_steps=2))


def test_batch_size_schedules_and_fixed_fields_hold_and_doubled_work_is_refused(tmp_path):
    on_ranks(1, _with_the_trainers_own_features, tmp_path)


def _give_gradients(module, batch, dry_run=False):
    """In the place of the pipeline's forward and backward passes, which need a GPU."""
    if dry_run:
        return
    for name, param in parameters(module.trainer).items():
        torch.manual_seed(1000 * module.trainer.global_step + sum(name.encode()))
        param.grad = placed_like(torch.randn(param.shape), param)
    module.record_ce_loss(torch.tensor(1.0))
    for optimizer in module.optimizers:
        optimizer.latest_loss = torch.tensor(1.0)


@mock.patch.object(TransformerPipelineTrainModule, "pre_train", mock.Mock())
@mock.patch.object(TransformerPipelineTrainModule, "train_batch", _give_gradients)
def _in_a_pipeline(folder):
    stages = {
        "pp_config": TransformerPipelineParallelConfig(
            degree=2, schedule=parallel.PipelineScheduleType.interleaved_1F1B
        )
    }
    stock = SkipStepAdamWConfig(**OPTIONS)
    expected = train(folder / "stock", stock, max_grad_norm=CLIP, **stages)
    ours = SchussConfig(recipe=stock)
    assert_close(train(folder / "ours", ours, max_grad_norm=CLIP, **stages), expected)
    for saver in ("stock", "ours"):
        assert_close(
            train(folder / f"from {saver}", ours, folder / saver, max_grad_norm=CLIP, **stages), expected
        )
    with pytest.raises(ValueError, match="Each pipeline stage"):
        train(folder / "fused", fused(stock), **stages)


def test_a_pipeline_leaves_clipping_to_the_train_module(tmp_path):
    on_ranks(2, _in_a_pipeline, tmp_path)


def test_the_config_is_registered_and_survives_being_saved():
    config = SchussConfig(recipe={"rule": "lion", "state_dtype": "int8"}, lr=0.1, group_overrides=OVERRIDES)
    saved = config.as_config_dict()
    assert OptimConfig.from_dict(saved) == config
    del saved["_CLASS_"]
    assert OptimConfig.from_dict(saved) == config
    assert schuss.load_recipe(saved) == schuss.load_recipe(config)


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ({"loss_scale": "dynamic"}, "loss_scale"),
        ({"in_backward": True}, "in_backward"),
        ({"rule": "adamwschedulefree"}, "Schedule-Free"),
    ],
)
def test_what_the_loop_cannot_run_is_refused_by_build(recipe, message):
    with pytest.raises(ValueError, match=message):
        SchussConfig(recipe=recipe, lr=0.1).build(torch.nn.Linear(2, 2))


def test_the_manuals_example_gives_schuss_the_clipping():
    names = run_examples(ROOT / "docs" / "pretraining-hosts.md", of_olmo_core=True)
    recipe = schuss.load_recipe(names["train_module"].optim.recipe).to_dict()
    assert (recipe["lr"], recipe["max_grad_norm"]) == (1e-3, 1.0)
    assert isinstance(names["trainer"].callbacks["schuss"], MetricsCallback)
