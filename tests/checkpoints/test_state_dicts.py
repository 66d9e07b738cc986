import copy

import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

import schuss
from saving import through_a_file
from support import (
    assert_near,
    assert_same_bits,
    give_gradients,
    master_of,
    parameters_of,
    random_parameters,
    snapshot,
    twins_of,
)

pytestmark = pytest.mark.filterwarnings("ignore:Optimizer.load_state_dict currently casts")

SHAPES = [(5,), (3, 91), ()]
WARM_UP = {"name": "cosine", "warmup_steps": 4, "total_steps": 20}


def train(steps, *optimizers):
    for _ in range(steps):
        give_gradients(*map(parameters_of, optimizers))
        for opt in optimizers:
            opt.step()


def saved_on_cpu(opt):
    return through_a_file(opt.state_dict(), map_location="cpu")


def clones_of(opt):
    return [torch.nn.Parameter(p.detach().clone()) for p in parameters_of(opt)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("name", "options"), [("SGD", {"momentum": 0.9}), ("AdamW", {}), ("Lion", {})])
def test_a_resumed_run_has_the_bits_of_an_uninterrupted_one(name, options, dtype, device):
    cls = getattr(schuss, name)
    options = {"max_grad_norm_ratio": 1.01, "schedule": WARM_UP, **options}
    whole = cls(random_parameters(SHAPES, device, dtype), lr=0.01, **options)
    train(5, whole)
    resumed = cls(clones_of(whole), lr=123, **options)
    resumed.load_state_dict(saved_on_cpu(whole))
    assert_same_bits(snapshot(resumed), snapshot(whole))
    train(5, whole, resumed)
    assert_same_bits(snapshot(resumed), snapshot(whole))


@pytest.mark.parametrize("from_torch", [True, False])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "dampening": 0.5}),
        ("Adam", {"weight_decay": 0.1, "amsgrad": True}),
        ("AdamW", {"betas": (0.8, 0.9), "maximize": True}),
        ("Lion", {"betas": (0.8, 0.9), "weight_decay": 0.1}),
    ],
)
def test_a_run_moves_between_schuss_and_its_reference(name, options, from_torch, device, request):
    reference = request.getfixturevalue("olmo_optim").LionW if name == "Lion" else getattr(torch.optim, name)
    sides = [(reference, "cpu"), (getattr(schuss, name), device)]
    (old, old_device), (new, new_device) = sides if from_torch else reversed(sides)
    first = old(random_parameters(SHAPES, old_device), lr=0.01, **options)
    train(3, first)
    second = new([torch.nn.Parameter(p.detach().to(new_device)) for p in clones_of(first)])
    second.load_state_dict(saved_on_cpu(first))
    train(3, first, second)
    assert_near(parameters_of(second), parameters_of(first))


def test_torchs_checkpoint_keeps_our_clipping_and_sets_our_schedule(device):
    theirs = torch.optim.AdamW(random_parameters(SHAPES), lr=0.01)
    train(2, theirs)
    ours = schuss.AdamW(random_parameters(SHAPES, device), max_grad_norm=1.0, schedule=WARM_UP)
    ours.load_state_dict(theirs.state_dict())
    train(1, ours)
    assert ours.metrics()["clipping_rate"] == 1
    assert ours.metrics()["lr"] == 0.005


def test_torchs_bf16_checkpoint_goes_on_in_full_precision(device):
    theirs = torch.optim.AdamW(random_parameters(SHAPES, dtype=torch.bfloat16))
    train(3, theirs)
    ours = schuss.AdamW([torch.nn.Parameter(p.detach().to(device)) for p in clones_of(theirs)])
    wide = torch.optim.AdamW(twins_of(parameters_of(theirs)))
    for opt in (ours, wide):
        opt.load_state_dict(saved_on_cpu(theirs))
    train(3, ours, wide)
    assert_near([master_of(ours, p) for p in parameters_of(ours)], parameters_of(wide))


def test_a_remainder_that_torch_has_cast_is_dropped_with_a_warning(device):
    ours = schuss.AdamW(random_parameters([(9,)], device, torch.bfloat16))
    train(3, ours)
    theirs = torch.optim.AdamW(clones_of(ours))
    theirs.load_state_dict(saved_on_cpu(ours))
    with pytest.warns(UserWarning, match="'weight_remainder' of parameter 0"):
        ours.load_state_dict(theirs.state_dict())
    (p,) = parameters_of(ours)
    assert_same_bits(master_of(ours, p), p.float())


def test_loading_copies_the_state_and_leaves_the_state_dict_whole(device):
    first = schuss.AdamW(random_parameters(SHAPES, device))
    train(2, first)
    before = snapshot(first)
    saved = first.state_dict()
    first.load_state_dict(saved)
    second = schuss.AdamW(clones_of(first))
    second.load_state_dict(saved)
    assert_same_bits(snapshot(second), before)
    train(1, second)
    assert_same_bits(snapshot(first), before)


def test_an_optimizer_loads_its_own_state_in_another_order(device):
    opt = schuss.AdamW(random_parameters([(9,), (9,)], device))
    train(2, opt)
    before = snapshot(opt)
    saved = opt.state_dict()
    saved["param_groups"][0]["params"].reverse()
    opt.load_state_dict(saved)
    assert_same_bits(snapshot(opt)["0.exp_avg"], before["1.exp_avg"])
    assert_same_bits(snapshot(opt)["1.exp_avg"], before["0.exp_avg"])


def test_an_empty_state_dict_starts_the_run_again(device):
    opt = schuss.AdamW(random_parameters(SHAPES, device), schedule=WARM_UP)
    empty = saved_on_cpu(opt)
    train(3, opt)
    opt.load_state_dict(empty)
    fresh = schuss.AdamW(clones_of(opt), schedule=WARM_UP)
    train(3, opt, fresh)
    assert_same_bits(snapshot(opt), snapshot(fresh))


def test_fixed_fields_survive_a_load():
    saved = schuss.AdamW(random_parameters(SHAPES), lr=0.5, eps=0.5).state_dict()
    opt = schuss.AdamW(random_parameters(SHAPES), lr=0.25, fixed_fields=["lr"])
    opt.load_state_dict(saved)
    assert (opt.param_groups[0]["lr"], opt.param_groups[0]["eps"]) == (0.25, 0.5)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda s: s["state"][1].update(exp_avg=torch.zeros(4)),
            r"'exp_avg' of parameter 1 .*\(4,\).*\(3, 91\)",
        ),
        (lambda s: s["state"][1].update(exp_avg=torch.zeros(91, 3)), "'exp_avg' of parameter 1"),
        (lambda s: s["state"][2].update(exp_avg="0"), "'exp_avg' of parameter 2 is str"),
        (lambda s: s["state"][2].update(exp_avg=torch.tensor(1)), "'exp_avg' of parameter 2 is torch.int64"),
        (lambda s: s["state"][2].pop("exp_avg_sq"), "parameter 2 lacks 'exp_avg_sq'"),
        (lambda s: s["state"][2].update(step=-1), "'step' of parameter 2"),
        (lambda s: s["state"][2].update(step=float("nan")), "'step' of parameter 2"),
        (lambda s: s["state"][2].update(step=torch.ones((), device="meta")), "'step' of parameter 2"),
        (lambda s: s["state"].update({2: torch.ones(3)}), "under 2 is no dictionary"),
        (lambda s: s.update(format_version=torch.ones(3)), "format version"),
        (lambda s: s["param_groups"][0].update(param_names=torch.ones(3)), "'param_names' in group 0"),
        (lambda s: s["param_groups"][0].update(lr=torch.ones(3)), "group 0 .*'lr'"),
        (lambda s: s["param_groups"][0].update(lr=torch.tensor(-1.0)), "group 0 .*'lr'"),
        (lambda s: s["param_groups"][0].update(lr=-1.0), "group 0 .*'lr'"),
        (lambda s: s["param_groups"][0].update(progress={"updates": "many"}), "updates"),
        (lambda s: s["param_groups"][0]["params"].pop(), "group 0 has 2 parameters"),
        (lambda s: s["param_groups"].append({"params": []}), "has 2 groups"),
        (lambda s: s.pop("state"), "lacks 'state'"),
    ],
)
def test_a_state_dict_that_does_not_fit_changes_nothing(spoil, message, device):
    opt = schuss.AdamW(random_parameters(SHAPES, device), schedule=WARM_UP)
    train(1, opt)
    saved = saved_on_cpu(opt)
    spoil(saved)
    train(1, opt)
    before, groups = snapshot(opt), opt.state_dict()["param_groups"]
    with pytest.raises(ValueError, match=message):
        opt.load_state_dict(saved)
    assert_same_bits(snapshot(opt), before)
    assert opt.state_dict()["param_groups"] == groups


def model_and_optimizer(device, name, **options):
    torch.manual_seed(0)
    model = torch.nn.Linear(5, 3, device=device, dtype=torch.bfloat16)
    cls = getattr(schuss, name)
    return model, cls(model.parameters(), lr=0.01, weight_decay=0.1, max_grad_norm_ratio=1.01, **options)


DUMMY_STEP_RULES = [("AdamW", {}), ("SGD", {}), ("SGD", {"momentum": 0.9, "dampening": 0.5})]


@pytest.mark.parametrize(("name", "options"), DUMMY_STEP_RULES)
def test_asking_for_a_distributed_state_dict_does_not_change_the_run(name, options, device):
    model, asked = model_and_optimizer(device, name, schedule=WARM_UP, **options)
    _, unasked = model_and_optimizer(device, name, schedule=WARM_UP, **options)
    assert get_optimizer_state_dict(model, asked)["state"]["weight"]["step"] == 0
    train(3, asked, unasked)
    asked.zero_grad()
    get_optimizer_state_dict(model, asked)
    assert_same_bits(snapshot(asked), snapshot(unasked))


@pytest.mark.parametrize(("name", "options"), DUMMY_STEP_RULES)
def test_a_distributed_state_dict_resumes_the_run(name, options, device):
    model, whole = model_and_optimizer(device, name, schedule=WARM_UP, **options)
    train(3, whole)
    other, resumed = model_and_optimizer(device, name, schedule=WARM_UP, **options)
    set_optimizer_state_dict(other, resumed, copy.deepcopy(get_optimizer_state_dict(model, whole)))
    other.load_state_dict(model.state_dict())
    train(3, whole, resumed)
    assert_same_bits(snapshot(resumed), snapshot(whole))


def test_a_first_step_at_a_rate_of_zero_still_counts(device):
    opt = schuss.AdamW(random_parameters(SHAPES, device), lr=0.0)
    train(1, opt)
    assert [state["step"] for state in opt.state.values()] == [1, 1, 1]
