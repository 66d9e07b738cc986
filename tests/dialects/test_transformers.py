"""transformers' TrainingArguments, against transformers itself."""

import copy
import json

import pytest
import torch
from samples import SAMPLES, option_by_name, parsed, quietly, rates

import schuss

transformers = pytest.importorskip("transformers")

SCHEDULES = [
    *((name, {}) for name in ("linear", "cosine", "constant", "constant_with_warmup", "inverse_sqrt")),
    ("cosine", {"num_cycles": 1.25}),
    ("cosine_with_restarts", {"num_cycles": 4}),
    ("polynomial", {"lr_end": 1e-4, "power": 2}),
    ("inverse_sqrt", {"timescale": 7}),
    ("cosine_with_min_lr", {"min_lr": 1e-4}),
    ("cosine_with_min_lr", {"min_lr_rate": 0.3, "num_cycles": 0.25}),
    ("cosine_warmup_with_min_lr", {"min_lr_rate": 0.1}),
    ("cosine_warmup_with_min_lr", {"min_lr": 1e-4, "warmup_lr_rate": 0.2}),
    ("warmup_stable_decay", {"num_decay_steps": 6}),
    ("warmup_stable_decay", {"num_decay_steps": 6, "num_stable_steps": 2, "num_cycles": 0.3}),
    ("warmup_stable_decay", {"num_decay_steps": 6, "warmup_type": "cosine", "decay_type": "1-sqrt"}),
    ("warmup_stable_decay", {"num_decay_steps": 6, "warmup_type": "1-sqrt", "decay_type": "linear"}),
    ("warmup_stable_decay", {"num_decay_steps": 0, "min_lr_ratio": 0.2}),
]
RUN = {"output_dir": "out", "learning_rate": 2e-3, "max_steps": 20}


@pytest.mark.filterwarnings("ignore:.*(has no warm-up|num_stable_steps|lr_scheduler.step)")
@pytest.mark.parametrize(("name", "options"), SCHEDULES, ids=lambda value: str(value)[:40])
def test_the_rates_are_trainers(name, options):
    for warmup in (0, 1, 4, 0.33, *(() if name in ("warmup_stable_decay", "polynomial") else (20, 25))):
        config = RUN | {"lr_scheduler_type": name, "lr_scheduler_kwargs": options, "warmup_steps": warmup}
        steps = transformers.TrainingArguments.get_warmup_steps(type("Arguments", (), config), 20)
        opt = torch.optim.SGD([torch.zeros(1)], lr=2e-3)
        theirs = transformers.get_scheduler(name, opt, steps, 20, options)
        expected = [2e-3 * theirs.lr_lambdas[0](n) for n in range(20)]
        assert rates(schuss.load_recipe(config), range(20)) == pytest.approx(expected, rel=1e-9), warmup


def test_saved_arguments_load_without_a_warning_and_train_as_trainer_does(tmp_path, recwarn):
    stated = parsed("transformers") | {"output_dir": str(tmp_path), "use_cpu": True, "report_to": []}
    arguments = transformers.TrainingArguments(**stated)
    (tmp_path / "arguments.json").write_text(arguments.to_json_string())
    torch.manual_seed(0)
    layers = {"norm": torch.nn.RMSNorm(4), "fc": torch.nn.Linear(4, 4), "ln": torch.nn.LayerNorm(4)}
    layers |= {name: torch.nn.Linear(4, 4) for name in ("q_norm", "normal", "LayerNorm")}
    model = torch.nn.ModuleDict(layers)
    trainer = transformers.Trainer(copy.deepcopy(model), arguments)
    trainer.create_optimizer_and_scheduler(12)
    recwarn.clear()
    opt = schuss.build(model, tmp_path / "arguments.json")
    assert not recwarn.list
    for _ in range(12):
        for ours, theirs in zip(model.parameters(), trainer.model.parameters(), strict=True):
            ours.grad = torch.randn_like(ours)
            theirs.grad = ours.grad.clone()
        torch.nn.utils.clip_grad_norm_(trainer.model.parameters(), arguments.max_grad_norm)
        for stepper in (opt, trainer.optimizer, trainer.lr_scheduler):
            stepper.step()
    torch.testing.assert_close(model.state_dict(), trainer.model.state_dict(), rtol=1e-6, atol=1e-6)


@pytest.mark.filterwarnings("error")
def test_flags_give_the_recipe_of_the_file():
    flags = """torchrun --nproc_per_node 2 sft.py --learning_rate 2e-3 --adam_beta2 0.95 --weight-decay 0.1
        --max_grad_norm 0.5 --lr_scheduler_type cosine_with_min_lr --lr_scheduler_kwargs '{"min_lr": 2e-4}'
        --warmup_ratio 0.3 --max_steps 12 --bf16"""
    assert schuss.load_recipe(flags) == schuss.load_recipe(SAMPLES["transformers"])


def test_a_run_in_epochs_needs_its_length_only_for_a_schedule_that_ends():
    config = {"learning_rate": 1, "num_train_epochs": 3, "max_steps": -1}
    assert schuss.load_recipe(config | {"lr_scheduler_type": "constant"}).lr_at(5) == 1
    assert schuss.load_recipe(config, total_steps=10).lr_at(5) == 0.5
    with pytest.raises(ValueError, match="Pass total_steps"):
        schuss.load_recipe(config)


def test_optim_chooses_the_rule():
    more = {"optim": "schedule_free_adamw", "lr_scheduler_type": "constant", "warmup_steps": 3}
    recipe = schuss.load_recipe(RUN | more).to_dict()
    assert (recipe["rule"], recipe["warmup_steps"]) == ("adamwschedulefree", 3)
    assert option_by_name(RUN | {"optim": "lion_8bit"}, "state_dtype")["head.weight"] == "int8"


def test_schedule_free_radam_has_no_warm_up_of_its_own_to_take_the_schedulers_place():
    config = RUN | {"optim": "schedule_free_radam", "lr_scheduler_type": "constant"}
    assert schuss.load_recipe(config, warmup_steps=4).lr_at(2) == 1e-3
    with pytest.warns(UserWarning, match="has no warm-up"):
        schuss.load_recipe(config | {"warmup_steps": 4})


def test_a_deepspeed_config_takes_the_place_of_what_it_states(tmp_path):
    config = RUN | {"weight_decay": 0.1, "max_grad_norm": 3, "fp16": True, "warmup_steps": 4}
    engine = {"gradient_clipping": "auto", "fp16": {"enabled": "auto", "loss_scale": 8}}
    (tmp_path / "ds.json").write_text(json.dumps(engine | {"zero_optimization": {"stage": 2}}))
    (tmp_path / "run.json").write_text(json.dumps(config | {"deepspeed": "ds.json"}))
    plain = quietly(config).to_dict()
    assert schuss.load_recipe(tmp_path / "run.json").to_dict() == plain | {"loss_scale": 8, "shard": True}

    lion = {"optimizer": {"type": "Lion", "params": {"lr": 0.5, "weight_decay": "auto"}}}
    recipe = schuss.load_recipe(config | {"deepspeed": engine | lion})
    assert (recipe.to_dict()["rule"], recipe.lr_at(2)) == ("lion", 0.25)
    assert set(option_by_name(recipe, "weight_decay").values()) == {0.1}

    scheduler = {"type": "WarmupLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": "auto"}}
    assert schuss.load_recipe(config | {"deepspeed": engine | {"scheduler": scheduler}}).lr_at(19) == 2e-3


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"output_dir": "out", "max_steps": 9}, "TRL's trainers have defaults of their own"),
        (RUN | {"fp16": True}, "loss_scale='dynamic'"),
        (RUN | {"lr_scheduler_type": "constant", "warmup_steps": 3}, "has no warm-up"),
        (RUN | {"lora_lr": 1}, "not read: 'lora_lr'"),
    ],
)
def test_what_may_surprise_is_a_warning(config, message):
    with pytest.warns(UserWarning, match=message):
        schuss.load_recipe(config)


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ({"lr_scheduler_type": "reduce_lr_on_plateau"}, "follows a metric"),
        ({"lr_scheduler_kwargs": {"min_lr": 1e-4}}, "min_lr' is not a known key"),
        ({"lr_scheduler_kwargs": "min_lr=1"}, "or JSON"),
        ({"lr_scheduler_type": "cosine_with_min_lr"}, "min_lr_rate' is missing"),
        ({"optim": "lomo"}, "Choose from"),
        ({"weight_decya": 0.1}, "Did you mean 'weight_decay'"),
        ({"deepspeed": "absent.json"}, "absent.json"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(more, cause):
    with pytest.raises(ValueError, match=cause):
        schuss.load_recipe(RUN | more)
