"""A second stage of a run keeps the moments of the first, and starts its own schedule."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from samples import small_model
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

import schuss

OLMO = {
    "optimizer": {"name": "adamw", "learning_rate": 1e-3},
    "scheduler": {"name": "linear_with_warmup", "t_warmup": 0, "alpha_f": 0},
    "max_duration": 10,
    "load_path": "first/step4",
}
CORE = {
    "train_module": {"optim": {"type": "adamw"}, "scheduler": {"type": "linear_with_warmup", "warmup": 0}},
    "trainer": {"max_duration": {"value": 10, "unit": "steps"}},
}
PROTENIX = "--max_steps 10 --adam.use_adamw true"
SECOND = OLMO | {"restore_dataloader": False}
STAGES = {
    "restore_dataloader": (OLMO, SECOND),
    "reset_trainer_state": (OLMO, OLMO | {"reset_trainer_state": True}),
    "load_trainer_state": (CORE, CORE | {"trainer": CORE["trainer"] | {"load_trainer_state": False}}),
    "skip_load_scheduler": (PROTENIX, f"{PROTENIX} --skip_load_scheduler true"),
    "a third stage": (SECOND, SECOND | {"load_path": "second/step4"}),
}


def train(model, opt, steps):
    used = []
    for _ in range(steps):
        model(torch.arange(4)).square().sum().backward()
        opt.step()
        opt.zero_grad()
        used.append(opt.metrics()["lr"] if isinstance(opt, schuss.Optimizer) else None)
    return used


def by_state_dict(model, old, new, folder):
    new.load_state_dict(copy.deepcopy(old.state_dict()))


def by_dcp(model, old, new, folder):
    dcp.save({"opt": get_optimizer_state_dict(model, old)}, checkpoint_id=folder)
    state = {"opt": get_optimizer_state_dict(model, new)}
    dcp.load(state, checkpoint_id=folder, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    set_optimizer_state_dict(model, new, state["opt"])


def by_folder(model, old, new, folder):
    schuss.save_checkpoint(folder, model, old)
    schuss.load_checkpoint(folder, model, new)


@pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:TypedStorage")
@pytest.mark.parametrize(
    ("case", "load"),
    [*((case, by_state_dict) for case in STAGES), *(("restore_dataloader", f) for f in (by_dcp, by_folder))],
)
def test_a_new_stage_starts_its_schedule_and_then_resumes_it(case, load, tmp_path):
    model, (before, config) = small_model(), STAGES[case]
    first, second, resumed = (schuss.build(model, recipe) for recipe in (before, config, config))
    expected = [schuss.load_recipe(config).lr_at(n) for n in range(4)]
    train(model, first, 4)
    load(model, first, second, tmp_path / "first")
    assert second.state[model.head.weight]["exp_avg"].equal(first.state[model.head.weight]["exp_avg"])
    used = train(model, second, 2)
    load(model, second, resumed, tmp_path / "second")
    assert used + train(model, resumed, 2) == pytest.approx(expected)
    assert resumed.state[model.head.weight]["step"] == 8


@pytest.mark.filterwarnings("ignore:.*The checkpoint sets")
def test_a_new_stage_may_follow_torchs_optimizer():
    model = small_model()
    first, second = torch.optim.AdamW(model.parameters()), schuss.build(model, SECOND)
    train(model, first, 12)
    second.load_state_dict(first.state_dict())
    assert train(model, second, 2) == pytest.approx([9e-4, 8e-4])
