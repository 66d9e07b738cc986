"""timm's optimizer factory and scheduler, beside the optimizers that the same names give without schuss."""

import copy

import pytest
import timm
import torch
from timm.optim import create_optimizer_v2, list_optimizers
from timm.scheduler import CosineLRScheduler

import schuss.timm
from support import assert_near, assert_same_bits, give_gradients, parameters_of, snapshot

NAMES = [name.removeprefix("schuss-") for name in list_optimizers("schuss-*")]


def run(name, model, steps, saved=None, **options):
    opt = create_optimizer_v2(model, name, lr=0.01, weight_decay=0.05, layer_decay=0.75, **options)
    scheduler = CosineLRScheduler(opt, t_initial=6, warmup_t=2, warmup_lr_init=1e-3, t_in_epochs=False)
    if saved:
        opt.load_state_dict(copy.deepcopy(saved))
    for step in steps:
        scheduler.step_update(step)
        torch.manual_seed(step)
        give_gradients(parameters_of(opt))
        opt.step()
    return opt


@pytest.fixture
def model():
    return timm.create_model("test_vit", img_size=16, embed_dim=8, depth=2, num_classes=4)


@pytest.mark.parametrize("name", NAMES)
def test_a_name_with_the_prefix_trains_as_timms_own_and_resumes_it(name, model):
    ours, stock, resumed = (copy.deepcopy(model) for _ in range(3))
    assert isinstance(run(f"schuss-{name}", ours, range(4)), schuss.Optimizer)
    run(name, stock, range(4))
    run(f"schuss-{name}", resumed, range(2, 4), run(name, resumed, range(2)).state_dict())
    assert_near(ours.parameters(), stock.parameters())
    assert_near(resumed.parameters(), stock.parameters())


def test_further_keywords_are_engine_options(model):
    options = {"max_grad_norm": 1.0, "master": "split8"}
    whole, broken = model.bfloat16(), copy.deepcopy(model)
    expected = run("schuss-adamw", whole, range(4), **options)
    saved = run("schuss-adamw", broken, range(2), **options).state_dict()
    assert_same_bits(snapshot(run("schuss-adamw", broken, range(2, 4), saved, **options)), snapshot(expected))
    assert expected.metrics()["clipping_rate"] == 1
    assert expected.state[whole.head.weight]["weight_remainder"].element_size() == 1
