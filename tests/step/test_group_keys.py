"""Keys that users and torch's schedulers write into a group take effect, or are reported."""

import copy
import warnings

import pytest
import torch
from torch.optim import lr_scheduler

import schuss
from support import assert_same_bits, parameters_of

pytestmark = pytest.mark.filterwarnings("error:schuss")

SCHEDULERS = {
    "one cycle": lambda opt: lr_scheduler.OneCycleLR(opt, 0.02, total_steps=10),
    "cyclic": lambda opt: lr_scheduler.CyclicLR(opt, 0.001, 0.02, step_size_up=3),
}


def make_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(*(torch.nn.Linear(6, 6) for _ in range(3)))


def step(model, opts, seed):
    generator = torch.Generator().manual_seed(seed)
    for p in model.parameters():
        p.grad = torch.randn(p.shape, generator=generator)
    for each in opts:
        each.step()


def weights(model):
    return [p for p in model.parameters() if p.ndim == 2]


@pytest.mark.parametrize("schedule", SCHEDULERS.values(), ids=SCHEDULERS)
@pytest.mark.parametrize(("rule", "option"), [("muon", "momentum"), ("normuon", "mu"), ("dion", "mu")])
def test_a_scheduler_cycles_the_momentum_of_a_matrix_rule_and_of_its_fallback(rule, option, schedule):
    model, reference = make_model(), make_model()
    recipe = {"rule": "muon", "weight_decay": 0.0, "groups": [{"match": "1.weight", "rule": rule}]}
    opt = schuss.build(model, recipe)
    scheduler = schedule(opt)
    biases = [layer.bias for layer in reference]
    adamw = torch.optim.AdamW(biases, weight_decay=0.0)
    by_hand = schuss.build(reference, recipe)
    (matrices,) = [group for group in by_hand.param_groups if "1.weight" in group["param_names"]]
    for group in by_hand.param_groups:
        group["lr"] = 0.0
    torch_scheduler = schedule(adamw)

    for seed in range(8):
        matrices.update({"lr": adamw.param_groups[0]["lr"], option: adamw.param_groups[0]["betas"][0]})
        step(reference, [by_hand, adamw, torch_scheduler], seed)
        step(model, [opt, scheduler], seed)

    torch.testing.assert_close([layer.bias for layer in model], biases, atol=1e-6, rtol=0)
    assert_same_bits(model[1].weight, reference[1].weight)


@pytest.mark.parametrize(
    ("rule", "option", "other"),
    [("normuon", "mu", "momentum"), ("dion", "mu", "momentum"), ("muon", "momentum", "mu")],
)
def test_momentum_and_mu_are_one_option_and_the_later_write_wins(rule, option, other):
    models = make_model(), make_model()
    plain = schuss.Optimizer(weights(models[0]), rule, **{option: 0.7})
    mixed = schuss.Optimizer([{"params": weights(models[1]), other: 0.7}], rule)
    for seed, (key, value) in enumerate(
        [(None, None), (None, None), (other, 0.5), (option, 0.2), (other, 0.9)]
    ):
        if key:
            plain.param_groups[0][option] = mixed.param_groups[0][key] = value
        if seed == 2:
            mixed.load_state_dict(copy.deepcopy(mixed.state_dict()))
        step(models[0], [plain], seed)
        step(models[1], [mixed], seed)

    for actual, expected in zip(parameters_of(mixed), parameters_of(plain), strict=True):
        assert_same_bits(actual, expected)


def reloaded(opt):
    opt.load_state_dict(copy.deepcopy(opt.state_dict()))
    return opt


@pytest.mark.parametrize("resume", [reloaded, copy.deepcopy])
@pytest.mark.parametrize("writes_first", [True, False])
def test_the_later_write_also_wins_before_the_first_step_and_across_a_resume(writes_first, resume):
    opt = schuss.NorMuon([{"params": weights(make_model()), "momentum": 0.7}])
    if not writes_first:
        opt = resume(opt)
    opt.param_groups[0]["mu"] = 0.2
    if writes_first:
        opt = resume(opt)
    opt.step()
    assert opt.param_groups[0]["mu"] == opt.param_groups[0]["momentum"] == 0.2


@pytest.mark.parametrize(
    ("rule", "key", "value"),
    [
        ("adamw", "momentum", 0.5),
        ("muon", "betas", (0.5, 0.9)),
        ("normuon", "eps", 1.0),
        ("sgd", "betas", (0, 0)),
    ],
)
def test_another_rules_option_is_reported_once_and_changes_nothing(rule, key, value):
    model = make_model()
    opt = schuss.Optimizer([{"params": weights(model), "my_label": 1}], rule)
    step(model, [opt], 0)
    before = dict(opt.param_groups[0])
    opt.param_groups[0][key] = value

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for seed in (1, 2):
            step(model, [opt], seed)

    (warning,) = caught
    assert f"'{key}' in group 0 has no effect under the rule '{rule}'" in str(warning.message)
    assert opt.param_groups[0] == {**before, key: value}


@pytest.mark.parametrize(("key", "value"), [("algorithm", "adamw"), ("use_muon", False)])
def test_another_packages_choice_of_a_rule_is_refused_unless_it_agrees(key, value):
    group = {"params": weights(make_model()), key: value}
    with pytest.raises(ValueError, match=f"group 0: '{key}' is .* Set 'rule' to 'adamw'"):
        schuss.Muon([dict(group)])

    assert schuss.Muon([{**group, "rule": "adamw"}]).param_groups[0][key] == value


@pytest.mark.filterwarnings("error")
def test_the_max_lr_of_one_cycle_is_not_taken_for_an_option_of_stableadamw():
    p = torch.nn.Parameter(torch.ones(3))
    p.grad = torch.ones(3)
    opt, resumed = schuss.Lion([p]), schuss.Lion([p])
    torch.optim.lr_scheduler.OneCycleLR(opt, max_lr=0.1, total_steps=10)
    opt.step()

    resumed.load_state_dict(opt.state_dict())

    assert resumed.param_groups[0]["betas"] == opt.param_groups[0]["betas"] != (0.9, 0.99)
