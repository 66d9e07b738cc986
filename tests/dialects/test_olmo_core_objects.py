"""OLMo-core's config objects, and schedulers that a user has written."""

import math
import random
from dataclasses import dataclass, make_dataclass

import pytest

import schuss
from upstream import import_upstream

LR, BATCH = 3e-3, 4096


@pytest.fixture(scope="module")
def optim():
    return import_upstream("olmo_core.optim")


def train_module(optim, scheduler=None, **fields):
    """The real class needs packages for data loading. tests/pretraining reads that one."""
    fields = {"optim": optim.AdamWConfig(lr=LR), "scheduler": scheduler, "rank_microbatch_size": 8} | fields
    return make_dataclass("TrainModule", fields, bases=(import_upstream("olmo_core.config").Config,))(
        **fields
    )


def scheduler_of(optim, function, name="Own", **fields):
    return type(name, (optim.Scheduler,), {"get_lr": lambda _, *given: function(*given)})(**fields)


def assert_follows(recipe, scheduler, steps, unit=1):
    for step in range(1, steps + 1):
        expected = scheduler.get_lr(LR, step * unit, steps * unit)
        assert recipe.lr_at(step - 1) == pytest.approx(expected, rel=0, abs=1.001e-6 * LR), step


def test_an_object_gives_what_its_saved_form_gives(optim):
    overrides = [optim.OptimGroupOverride(["*.bias"], {"weight_decay": 0.0})]
    config = optim.SkipStepAdamWConfig(lr=LR, group_overrides=overrides, dtype="bfloat16")
    assert schuss.load_recipe(config) == schuss.load_recipe(config.as_config_dict())

    module = train_module(optim, optim.WSD(warmup=2, decay=3, decay_fraction=None), max_grad_norm=2.0)
    saved = schuss.load_recipe({"train_module": module.as_config_dict()}, total_steps=9)
    assert (saved.to_dict()["max_grad_norm"], saved.lr_at(0)) == (2.0, LR / 2)
    assert schuss.load_recipe(module, total_steps=9) == saved
    assert schuss.load_recipe({"train_module": module}, total_steps=9) == saved


def test_an_object_keeps_the_null_that_a_saved_config_loses(optim):
    assert schuss.load_recipe(optim.MuonConfig(adjust_lr=None)).to_dict()["adjust_lr_fn"] == "none"


@pytest.mark.parametrize("seed", range(6))
def test_a_users_scheduler_is_followed_at_every_step(optim, seed):
    draw = random.Random(seed)
    steps, drops, power = (
        draw.choice([1, 7, 900, 3000]),
        sorted(draw.random() for _ in range(3)),
        draw.random(),
    )

    def rate(peak, now, total):
        smooth = min(1, now / 5) * (1 + math.cos(math.pi * now / total)) / 2 * (1 + now) ** -power
        return 1e-5 + peak * smooth * 0.5 ** sum(now > drop * total for drop in drops)

    # It is known by its module and not by its name, which may be one of OLMo-core's.
    scheduler = scheduler_of(optim, rate, "CosWithWarmup", units=draw.choice(["steps", "tokens"]))
    experiment = {"train_module": train_module(optim, scheduler), "data_loader": {"global_batch_size": BATCH}}
    recipe = schuss.load_recipe(experiment, total_steps=steps)
    assert_follows(
        schuss.Recipe(recipe.to_dict()), scheduler, steps, BATCH if scheduler.units == "tokens" else 1
    )
    assert recipe.lr_at(2 * steps) == recipe.lr_at(steps - 1)


def test_a_subclass_inside_a_sequence_is_followed_too(optim):
    @dataclass
    class Halved(optim.CosWithWarmup):
        def get_lr(self, initial_lr, current, t_max):
            return super().get_lr(initial_lr, current, t_max) / 2

    stages = [optim.ConstantWithWarmup(warmup=3), Halved(warmup=2)]
    scheduler = optim.SequentialScheduler(schedulers=stages, schedulers_max=[5])
    assert_follows(schuss.load_recipe(train_module(optim, scheduler), total_steps=20), scheduler, 20)


@pytest.mark.parametrize(
    ("rate", "steps", "message"),
    [
        (lambda peak, now, _: math.nan if now == 3 else peak, 9, "gives nan at step 3"),
        (lambda peak, now, _: peak * (now % 2), 9000, "more than 2,000 straight pieces"),
        (lambda peak, *_: peak, 10**9, "more than 10,000,000 steps"),
        (lambda peak, *_: peak, None, "Pass total_steps"),
    ],
)
def test_a_function_that_cannot_be_followed_is_refused(optim, rate, steps, message):
    with pytest.raises(ValueError, match=message):
        schuss.load_recipe(train_module(optim, scheduler_of(optim, rate)), total_steps=steps)


def test_a_scheduler_that_reads_the_trainer_is_refused(optim):
    class OnPlateau(optim.ConstantScheduler):
        def set_lr(self, group, trainer):
            return trainer.get_metric("loss")

    with pytest.raises(ValueError, match=r"'train_module.scheduler' has its own set_lr"):
        schuss.load_recipe(train_module(optim, OnPlateau()), total_steps=9)


def test_a_saved_run_that_used_schuss_gives_its_recipe():
    own = {"rule": "muon", "lr": 1.0, "max_grad_norm": 2.0, "groups": [{"role": "norm", "weight_decay": 0.0}]}
    override = {"params": ["lm_head.*"], "opts": {"state_dtype": "bf16", "initial_lr": 0.1}}
    saved = {
        "_CLASS_": "schuss.olmo_core.SchussConfig",
        "recipe": own,
        "lr": 0.5,
        "group_overrides": [override],
    }
    entry = {"match": ["lm_head.*"], "exclusive": True, "state_dtype": "bf16", "lr": 0.1}
    assert schuss.load_recipe(saved) == schuss.Recipe(own, lr=0.5, fixed_fields=["lr"], groups=[entry])
    with pytest.raises(ValueError, match="'lr' is missing"):
        schuss.load_recipe({"type": "schuss", "recipe": {}})
