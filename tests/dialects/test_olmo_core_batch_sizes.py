"""OLMo-core's BatchSizeSchedulerCallback, against that callback itself."""

import random
from types import SimpleNamespace

import pytest
import torch
from samples import rates

import schuss
from upstream import import_upstream

SCHEDULERS = [
    None,
    {"type": "wsd", "warmup": 3, "warmup_min_lr": 1e-4, "decay_fraction": 0.2, "decay_min_lr": 1e-4},
    {"type": "cos_with_warmup", "units": "tokens", "warmup": 20, "warmup_min_lr": 1e-4},
]


def experiment(scheduler, duration, sizes, schedule, optim="adamw"):
    callback = {"batch_sizes": sizes, "schedule": schedule}
    return {
        "train_module": {"optim": {"type": optim, "lr": 1e-3}, "scheduler": scheduler},
        "data_loader": {"global_batch_size": 4},
        "trainer": {"max_duration": duration, "callbacks": {"batchwup": callback}},
    }


def their_rates(scheduler, duration, sizes, schedule):
    """The callback and the scheduler, around as little of a trainer as they look at."""
    train, data = import_upstream("olmo_core.train"), import_upstream("olmo_core.data.data_loader")

    class Loader:
        global_batch_size = data.DataLoaderBase.global_batch_size
        _global_batch_size, batches_processed, dp_world_size = 4, 0, 1

    class Trainer(SimpleNamespace):
        max_steps, _get_max_steps = train.Trainer.max_steps, train.Trainer._get_max_steps
        max_tokens, _get_max_tokens = train.Trainer.max_tokens, train.Trainer._get_max_tokens
        tokens_per_batch = property(lambda self: self.data_loader.global_batch_size)

    module = object.__new__(train.train_module.TransformerTrainModule)
    module.optim = torch.optim.AdamW([torch.zeros(1)], lr=1e-3)
    module.scheduler = scheduler and import_upstream("olmo_core.optim").Scheduler.from_dict(dict(scheduler))
    trainer = Trainer(train_module=module, data_loader=Loader(), max_duration=train.Duration(**duration))
    vars(trainer).update(global_step=0, global_train_tokens_seen=0, epoch=1, callbacks={})
    callback = train.callbacks.BatchSizeSchedulerCallback(sizes, [train.Duration(**at) for at in schedule])
    callback.trainer = trainer
    callback.post_attach()
    while trainer.global_train_tokens_seen + 16 <= trainer.max_tokens:
        callback.pre_load_batch()
        trainer.data_loader.batches_processed += 1
        trainer.global_step += 1
        trainer.global_train_tokens_seen += trainer.tokens_per_batch
        group = module.optim.param_groups[0]
        yield module.scheduler.set_lr(group, trainer) if scheduler else group["lr"]


@pytest.mark.parametrize("scheduler", SCHEDULERS, ids=["none", "steps", "tokens"])
def test_the_rates_follow_the_batch_size_as_in_olmo_core(scheduler):
    for rng in map(random.Random, range(30)):
        duration = rng.choice([{"value": 40, "unit": "steps"}, {"value": 300, "unit": "tokens"}])
        unit, last = rng.choice([("steps", 20), ("tokens", 100)])
        schedule = [{"value": at, "unit": unit} for at in (0, *sorted(rng.sample(range(1, last), 3)))]
        arguments = (scheduler, duration, rng.sample([1, 2, 4, 8, 16], 4), schedule)
        expected = list(their_rates(*arguments))
        recipe = schuss.load_recipe(experiment(*arguments))
        assert rates(recipe, range(len(expected))) == pytest.approx(expected, rel=1e-9), arguments


@pytest.mark.parametrize(
    ("sizes", "starts", "more", "cause"),
    [
        ([4, 8], [1, 2], {}, "rise from 0"),
        ([4, 8], [0], {}, "a point for each"),
        ([4, 6], [0, 2], {}, "no whole factor"),
        ([4, 8], [0, 2], {"optim": "lion"}, "is no Adam"),
    ],
)
def test_a_schedule_that_olmo_core_refuses_is_refused(sizes, starts, more, cause):
    schedule = [{"value": at, "unit": "steps"} for at in starts]
    with pytest.raises(ValueError, match=cause):
        schuss.load_recipe(experiment(None, None, sizes, schedule, **more))
