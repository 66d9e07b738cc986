"""Hugging Face's Trainer in one process: the stock one with our classes, and ours with a recipe."""

import math
import re
from functools import partial
from unittest import mock

import pytest
import torch
from tiny_gpt2 import (
    Trainers,
    assert_same_training,
    examples,
    gpt2,
    hf,
    logged,
    trained,
    transformers,
    weights,
)

import schuss
from schuss._tools.bench.suites import hosts
from schuss._tools.bench.workloads import Workload
from support import assert_same_bits, snapshot

ADAMW = {"lr": 0.01, "betas": (0.8, 0.9), "eps": 1e-4}
SCHEDULE_FREE = {"rule": "adamwschedulefree"}


@pytest.fixture
def trainers(tmp_path, device):
    return Trainers(tmp_path, device)


def test_our_class_trains_in_a_stock_trainer_as_torchs_does(trainers):
    assert_same_training(trained(trainers.stock((schuss.AdamW, ADAMW))), trained(trainers.stock()))


def test_a_stock_trainer_takes_an_optimizer_that_is_built_already(trainers):
    def run(kind):
        model = gpt2()
        optimizers = (kind(model.parameters(), **ADAMW), None)
        return trained(trainers.make(transformers.Trainer, model, {}, optimizers=optimizers))

    assert_same_training(run(schuss.AdamW), run(torch.optim.AdamW))


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"gradient_accumulation_steps": 3, "max_grad_norm": 0.1},
        {"lr_scheduler_type": "cosine", "warmup_steps": 0.5},
    ],
    ids=["plain", "accumulating", "cosine"],
)
def test_without_a_recipe_it_trains_as_the_stock_trainer_does(trainers, arguments):
    ours = trained(trainers.ours(**arguments))

    assert_same_training(ours, trained(trainers.stock(**arguments)))
    assert logged(ours, "optim/clipping_rate") == [1] * 6


def test_adafactor_is_set_up_as_the_stock_trainer_does_it(trainers):
    ours, stock = trainers.ours({"rule": "adafactor"}), trainers.stock(optim="adafactor")
    for trainer in (ours, stock):
        trainer.model.transformer.h[0].attn.c_attn.bias.requires_grad_(False)  # its noise would be scaled up
    assert_same_training(trained(ours), trained(stock))


@pytest.mark.parametrize("limit", [0.5, 0])
def test_trainers_own_passes_over_the_gradients_are_gone(trainers, limit):
    def norms_taken(trainer):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            trainer.train()
        return [
            event.key for event in profile.key_averages() if re.search("(vector|foreach)_norm", event.key)
        ]

    arguments = {"max_grad_norm": limit, "max_steps": 1}
    assert not norms_taken(trainers.ours(**arguments))
    assert norms_taken(trainers.stock(**arguments))


def test_what_the_recipe_says_wins_over_the_arguments(trainers):
    schedule = {"name": "cosine", "warmup_steps": 1, "total_steps": 8}
    recipe = {"lr": 0.02, "weight_decay": 0, "betas": [0.5, 0.6], "max_grad_norm": 0.1, "schedule": schedule}
    stock = trainers.stock(
        **{"learning_rate": 0.02, "weight_decay": 0, "adam_beta1": 0.5, "adam_beta2": 0.6},
        **{"max_grad_norm": 0.1, "warmup_steps": 1, "lr_scheduler_type": "cosine"},
        lr_scheduler_kwargs={"num_cycles": 0.5 * 5 / 7},
    )
    assert_same_training(trained(trainers.ours(recipe)), trained(stock))


def test_a_schedule_takes_its_length_and_warm_up_from_the_run_and_restarts_with_each(trainers, tmp_path):
    (tmp_path / "recipe.yaml").write_text("schedule: {name: cosine}")
    run = {"max_steps": -1, "num_train_epochs": 1}
    ours = trained(trainers.ours(tmp_path / "recipe.yaml", **run))
    stock = trained(trainers.stock(lr_scheduler_type="cosine", **run))

    assert_same_training(ours, stock)
    assert logged(trained(ours), "learning_rate") == pytest.approx(logged(stock, "learning_rate"))


def test_an_optimizer_made_before_training_is_the_one_that_trains(trainers):
    trainer = trainers.ours({"schedule": {"name": "linear"}}, warmup_steps=0, max_steps=2)
    trainer.create_optimizer_and_scheduler(4)
    optimizer = trainer.optimizer

    assert logged(trained(trainer), "learning_rate") == pytest.approx([0.01, 0.0075])
    assert trainer.optimizer.optimizer is optimizer


def test_trainers_exemptions_from_decay_yield_to_the_recipe(trainers):
    def decays(recipe):
        groups = trainers.ours(recipe).create_optimizer().param_groups
        found = {name: group["weight_decay"] for group in groups for name in group["param_names"]}
        return [found[f"transformer.{name}"] for name in ("wte.weight", "ln_f.weight", "ln_f.bias")]

    assert decays({}) == [0.1, 0, 0]
    assert decays({"groups": [{"role": "norm", "weight_decay": 0.3}]}) == [0.1, 0.3, 0]
    assert decays({"weight_decay": 0.2}) == [0.2, 0.2, 0.2]


def test_other_rules_keep_their_own_betas_and_their_own_clipping(trainers):
    group = trainers.ours({"rule": "lion", "max_grad_value": 0.1}).create_optimizer().param_groups[0]
    assert (group["lr"], tuple(group["betas"]), group.get("max_grad_norm")) == (0.01, (0.9, 0.99), None)


def test_a_rule_that_picks_its_own_rate_gets_none_and_logs_none(trainers):
    trainer = trained(trainers.ours({"rule": "adafactor", "relative_step": True}, max_steps=2))

    assert trainer.optimizer.param_groups[0]["lr"] is None
    assert (len(logged(trainer, "loss")), logged(trainer, "learning_rate")) == (2, [])


def test_the_log_has_each_tensors_metrics_at_every_nth_step(trainers):
    trainer = trainers.ours({"metrics_every": 2}, max_steps=4, learning_rate=0)
    expected = trainer.model.transformer.wpe.weight.norm().item()

    assert logged(trained(trainer), "optim/param/transformer.wpe.weight.norm") == pytest.approx(
        [expected] * 2
    )


def test_updates_during_backward_wait_for_the_last_micro_batch(trainers):
    run = partial(trainers.ours, gradient_accumulation_steps=3, max_grad_norm=0)
    assert_same_bits(weights(trained(run({"in_backward": True}))), weights(trained(run())))


def test_spikes_are_judged_by_the_loss_of_the_whole_step(trainers):
    trainer = trained(trainers.ours({"skip_sigma": 6}, gradient_accumulation_steps=2, max_steps=3))

    judged = trainer.optimizer.state_dict()["param_groups"][0]["progress"]["losses"]
    assert judged == pytest.approx(logged(trainer, "loss"))


@pytest.mark.parametrize(
    ("recipe", "dtype"),
    [
        ({}, torch.float32),
        ({"schedule": {"name": "cosine"}, "max_grad_norm_ratio": 1.1, "state_dtype": "bf16"}, torch.bfloat16),
        (SCHEDULE_FREE, torch.float32),
        ({"groups": [{"role": "matrix", "rule": "muon"}]}, torch.float32),
    ],
    ids=["adamw", "scheduled in bf16", "schedule-free", "muon"],
)
def test_a_resumed_run_ends_with_the_same_bits(trainers, recipe, dtype):
    def run(resume=None):
        arguments = {"save_strategy": "steps", "gradient_accumulation_steps": 2}
        return trained(trainers.ours(recipe, gpt2().to(dtype), **arguments), resume)

    straight, resumed = run(), run(trainers.folder / "checkpoint-3")

    assert_same_bits(snapshot(resumed.optimizer), snapshot(straight.optimizer))
    for key in ("loss", "grad_norm", "learning_rate"):
        assert logged(resumed, key) == logged(straight, key)


def test_it_resumes_a_stock_trainers_run_and_the_other_way_round(trainers):
    for first, second in ((trainers.stock, trainers.ours), (trainers.ours, trainers.stock)):
        straight = trained(first(save_strategy="steps"))
        assert_same_training(trained(second(), trainers.folder / "checkpoint-3"), straight)


def test_schedule_free_evaluates_saves_and_ends_with_the_averaged_weights(trainers):
    pytest.importorskip("schedulefree")
    run = {"eval_strategy": "steps", "eval_steps": 2, "lr_scheduler_type": "constant"}
    theirs = trained(trainers.stock(optim="schedule_free_adamw", **run))
    ours = trained(trainers.ours(SCHEDULE_FREE, eval_strategy="steps", eval_steps=2))

    assert_same_training(ours, theirs, ("loss", "grad_norm"))
    assert logged(ours, "eval_loss") == pytest.approx(logged(theirs, "eval_loss"), rel=1e-5)
    assert logged(ours, "learning_rate") == pytest.approx([0.005, *[0.01] * 5])

    theirs = trained(trainers.stock(optim="schedule_free_adamw", lr_scheduler_type="constant"))
    theirs.optimizer.eval()
    assert_same_training(trained(trainers.ours(SCHEDULE_FREE)), theirs, ("loss",))
    trained(trainers.ours(SCHEDULE_FREE, save_strategy="steps"))
    saved = transformers.GPT2LMHeadModel.from_pretrained(trainers.folder / "checkpoint-6")
    torch.testing.assert_close(dict(saved.named_parameters()), weights(theirs), rtol=0, atol=2e-6)


def test_schedule_free_leaves_the_best_checkpoints_weights_as_they_are(trainers):
    class Stop(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = state.global_step == 4

    best = {
        "eval_strategy": "steps",
        "eval_steps": 3,
        "save_strategy": "steps",
        "load_best_model_at_end": True,
    }
    trainer = trainers.ours(SCHEDULE_FREE, **best)
    trainer.add_callback(Stop())
    (expected,) = logged(trained(trainer), "eval_loss")

    assert trainer.evaluate()["eval_loss"] == expected


def test_under_a_loss_scaler_it_clips_unscaled_gradients_and_logs_the_overflow(trainers, device):
    from accelerate.utils import AutocastKwargs

    def run(trainer):
        # What fp16=True sets up, but only on a GPU. Autocast stays off: its rounding would part the runs.
        trainer.accelerator.autocast_handler = AutocastKwargs(enabled=False)
        trainer.accelerator.scaler = torch.amp.GradScaler(device, init_scale=1024)
        trainer.accelerator.native_amp = True
        factors = iter([1, 1, math.inf, 1, 1, 1])
        trainer.model.transformer.ln_f.weight.register_hook(lambda grad: grad * next(factors))
        with mock.patch.object(trainer.accelerator.state, "_mixed_precision", "fp16"):
            return trained(trainer)

    ours, stock = run(trainers.ours()), run(trainers.stock())

    assert_same_training(ours, stock, ("loss",))
    assert logged(ours, "optim/skipped") == [0, 0, 1, 0, 0, 0]
    assert logged(ours, "grad_norm") == pytest.approx(list(filter(math.isfinite, logged(stock, "grad_norm"))))


def test_lora_gets_state_only_for_its_adapters_and_resumes_exactly(trainers):
    peft = pytest.importorskip("peft")

    def lora():
        config = peft.LoraConfig(r=2, target_modules=["c_fc"], fan_in_fan_out=True, task_type="CAUSAL_LM")
        return peft.get_peft_model(gpt2(), config)

    ours = trained(trainers.ours(model=lora(), save_strategy="steps"))

    assert_same_training(ours, trained(trainers.stock(model=lora())))
    assert [tuple(p.shape) for p in ours.optimizer.state] == [(2, 16), (64, 2)]
    assert_same_bits(
        weights(trained(trainers.ours(model=lora()), trainers.folder / "checkpoint-3")), weights(ours)
    )


@pytest.mark.parametrize(
    ("recipe", "arguments", "message"),
    [
        ({}, {"optim": "sgd"}, r"'optim'.*'recipe'"),
        ({"loss_scale": "dynamic"}, {}, r"'loss_scale'.*fp16=True"),
        ({"groups": [{"role": "bias", "schedule": 0.5}]}, {}, r"Group 2 .*top-level 'schedule'"),
        ({"groups": [{"match": "absent"}]}, {}, r"groups\[0\]"),
        ({"weight_decy": 0.1}, {}, "weight_decy"),
    ],
)
def test_what_cannot_be_honoured_is_refused_before_training(trainers, recipe, arguments, message):
    with pytest.raises(ValueError, match=message):
        trainers.ours(recipe, **arguments).create_optimizer()


def test_a_second_optimizer_is_refused(trainers):
    with pytest.raises(ValueError, match="builds its optimizer from 'recipe'"):
        trainers.make(hf.Trainer, None, {}, optimizer_cls_and_kwargs=(schuss.AdamW, {}))


def test_deepspeed_is_refused_with_the_way_that_works(trainers):
    def set_up_for_deepspeed(trainer, *_, **__):
        stock(trainer, *_, **__)
        trainer.is_deepspeed_enabled = True  # as `deepspeed=` does, but only on an accelerator

    stock = transformers.Trainer.__init__
    with (
        mock.patch.object(transformers.Trainer, "__init__", set_up_for_deepspeed),
        pytest.raises(ValueError, match=r"'deepspeed'.*optimizer_cls_and_kwargs"),
    ):
        trainers.ours()


def test_updates_during_backward_are_refused_under_a_loss_scaler(trainers, device):
    trainer = trainers.ours({"in_backward": True}, max_grad_norm=0)
    trainer.accelerator.scaler = torch.amp.GradScaler(device)
    with pytest.raises(ValueError, match=r"'in_backward'.*fp16"):
        trainer.train()


def test_the_benchmarks_two_trainers_take_the_same_step(device):
    workload = Workload("tiny", torch.device(device))
    ours, stock = hosts.trainer(workload), hosts.trainer(workload, stock=True)
    before = weights(ours)
    for trainer in (ours, stock):
        hosts.optimizer_step(trainer)

    torch.testing.assert_close(weights(ours), weights(stock), rtol=0, atol=1e-7)
    assert not any(map(torch.equal, weights(ours).values(), before.values()))
    assert next(iter(hosts.rows(workload.device, ())[0].measure(workload))).peer_ms > 0


@pytest.mark.slow
def test_fine_tuning_distilgpt2_gives_stock_adamws_losses_and_resumes_exactly(tmp_path, device):
    from schuss._tools.demo.text import Corpus

    name = "distilbert/distilgpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    corpus = Corpus(context=31, tokenize=lambda data: torch.tensor(tokenizer.encode(data[:50_000].decode())))
    data = examples(next(corpus.batches(16)))
    usual = {"learning_rate": 1e-4, "adam_beta1": 0.9, "adam_beta2": 0.999, "adam_epsilon": 1e-8}
    trainers = Trainers(tmp_path, device, **usual, max_grad_norm=1.0, max_steps=8, save_steps=4)

    def run(kind, resume=None, **arguments):
        model = transformers.AutoModelForCausalLM.from_pretrained(name)
        return trained(trainers.make(kind, model, arguments, data), resume)

    stock = logged(run(transformers.Trainer), "loss")
    ours = run(hf.Trainer, save_strategy="steps")
    resumed = run(hf.Trainer, tmp_path / "checkpoint-4")

    assert logged(ours, "loss") == pytest.approx(stock, rel=1e-5)
    assert logged(resumed, "loss") == logged(ours, "loss")
    assert_same_bits(weights(resumed), weights(ours))
