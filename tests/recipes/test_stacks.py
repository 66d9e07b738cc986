"""Weights of more than two dimensions under a recipe's matrix rule."""

import copy
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

import schuss
from ranks import everything, on_ranks, take_steps
from support import assert_near, assert_same_bits, give_gradients, snapshot, twins_of

RECIPE = {"rule": "muon", "lr": 0.02, "ns_dtype": "fp32", "fallback": {"lr": 1e-3}}
# With the entry, the stack is alone in its group.
RECIPES = {"shared": RECIPE, "alone": {**RECIPE, "groups": [{"match": "qkv", "lr_mult": 2}]}}
# For each recipe, what the first release saved after 3 steps of `advance`, and its weights after 3 more.
RELEASED = Path(__file__).parents[1] / "released" / "format-1" / "stacks.pt"


def holding(name, shape, kind="Block"):
    model = type(kind, (nn.Module,), {})()
    model.register_parameter(name, nn.Parameter(torch.linspace(-1, 1, torch.Size(shape).numel()).view(shape)))
    model.out = nn.Linear(4, 6)
    return model


def rules_of(opt):
    return {name: group["rule"] for group in opt.param_groups for name in group["param_names"]}


@pytest.mark.parametrize(
    ("name", "shape", "kind"),
    [
        ("qkv", (3, 8, 8), "Block"),
        ("w", (4, 8, 8), "Block"),
        ("qkvo_w", (4, 12, 8), "Block"),
        ("up_proj", (4, 12, 8), "Block"),
        ("expert_w1", (16, 12, 8), "Block"),
        ("w1", (4, 12, 8), "SparseMoE"),
        ("weight", (4, 12, 8), "GroupedLinear"),
    ],
)
def test_a_clear_stack_trains_as_its_matrices_would(name, shape, kind, device, recwarn):
    model = holding(name, shape, kind).to(device)
    stack = model.get_parameter(name)
    twins = twins_of(list(stack))
    ours, apart = schuss.build(model, RECIPE), schuss.Muon(twins, lr=0.02, ns_dtype="fp32")
    stack.grad = torch.randn_like(stack)
    for twin, grad in zip(twins, stack.grad, strict=True):
        twin.grad = grad.cpu()
    ours.step(), apart.step()

    assert_near(list(stack), twins)
    assert "muon, stacked" in str(schuss.plan(model, RECIPE))
    assert not recwarn


@pytest.mark.parametrize(
    ("name", "shape"), [("w", (4, 12, 8)), ("q", (16, 4, 4)), ("qkv", (8, 3, 8)), ("qkv", (3, 2, 4, 8))]
)
def test_an_unclear_one_gets_the_fallback_and_a_warning_whose_entries_work(name, shape):
    model = holding(name, shape)
    with pytest.warns(UserWarning, match=f"leaves '{name}' to 'adamw'") as caught:
        assert rules_of(schuss.build(model, RECIPE))[name] == "adamw"

    assert f"{{match: '{name}', rule: muon, flatten: false}}" in str(caught[0].message)
    assert f"Warning: {caught[0].message}" in str(schuss.plan(model, RECIPE))
    for entry in ({"rule": "muon", "flatten": False}, {"rule": "adamw"}):
        assert rules_of(schuss.build(model, RECIPE, groups={"match": name, **entry}))[name] == entry["rule"]
        assert not schuss.plan(model, RECIPE, groups={"match": name, **entry}).warnings


@pytest.mark.parametrize(
    ("name", "shape", "keywords"),
    [
        ("pos_embed", (2, 8, 8), {}),
        ("cls", (1, 1, 8), {}),
        ("qkv", (3, 8, 8), {"infer_stacks": False}),
        ("qkv", (3, 8, 8), {"groups": {"match": "qkv", "rule": "adamw"}}),
        ("qkv", (3, 8, 8), {"groups": {"match": "qkv", "betas": (0.8, 0.9)}}),
    ],
)
def test_a_table_or_what_the_recipe_has_decided_gets_the_fallback_in_silence(name, shape, keywords, recwarn):
    assert rules_of(schuss.build(holding(name, shape), RECIPE, **keywords))[name] == "adamw"
    assert not recwarn


def test_a_rule_that_an_entry_names_takes_the_tensor_as_it_is():
    model = holding("qkv", (3, 8, 8))
    opt = schuss.build(model, rule="soap", groups={"match": "qkv", "rule": "soap"})
    give_gradients([model.qkv])
    opt.step()

    assert opt.state[model.qkv]["Q0"].shape == (3, 3)


def test_a_pointwise_rule_has_no_stacks_to_infer():
    with pytest.raises(ValueError, match=r"'infer_stacks'.*'adamw'"):
        schuss.Recipe(infer_stacks=False)
    assert schuss.Recipe(schuss.Recipe(rule="muon", infer_stacks=False), rule="sgd") == schuss.Recipe(
        rule="sgd"
    )


def start(recipe, **keywords):
    model = holding("qkv", (3, 4, 4))
    opt = schuss.build(model, recipe, **keywords)
    return model, opt, torch.optim.lr_scheduler.LambdaLR(opt, lambda step: 1 / (1 + step))


def advance(model, opt, scheduler, steps):
    for step in steps:
        for p in model.parameters():
            p.grad = (torch.arange(p.numel()).square() * (7 + step) % 31 - 15.0).view(p.shape) / 64
        opt.step()
        scheduler.step()


@pytest.mark.parametrize("scheduler_first", [False, True])
@pytest.mark.parametrize("name", RECIPES)
def test_a_stack_that_the_release_trained_with_adamw_goes_on_with_it(name, scheduler_first):
    saved = released = torch.load(RELEASED, weights_only=True)[name]
    for step in range(3, 6):
        model, opt, scheduler = run = start(RECIPES[name])
        advance(*run, [0])  # State of the other rule, which has to go.
        model.load_state_dict(saved["model"])
        if scheduler_first:
            scheduler.load_state_dict(saved["scheduler"])
        with pytest.warns(UserWarning, match='1 stacked weights, such as "qkv", with the fallback'):
            opt.load_state_dict(saved["optimizer"])
        scheduler.load_state_dict(saved["scheduler"])
        torch.testing.assert_close(opt.state_dict()["state"], saved["optimizer"]["state"], rtol=0, atol=0)
        advance(*run, [step])
        saved = {
            key: part.state_dict() for key, part in zip(("model", "optimizer", "scheduler"), run, strict=True)
        }

    assert rules_of(opt)["qkv"] == "adamw"
    torch.testing.assert_close(model.state_dict(), released["later"], rtol=0, atol=1e-6)


@pytest.mark.filterwarnings("ignore:schuss. the saved run trained")
@pytest.mark.parametrize("name", RECIPES)
def test_a_later_checkpoint_moves_the_stack_back_and_a_refused_one_moves_nothing(name):
    old = torch.load(RELEASED, weights_only=True)[name]["optimizer"]
    _, opt, _ = run = start(RECIPES[name])
    advance(*run, range(2))
    new, before = copy.deepcopy(opt.state_dict()), snapshot(opt)
    with pytest.raises(ValueError, match="exp_avg"):
        opt.load_state_dict({**old, "state": {**old["state"], 0: {"step": 3, "exp_avg": torch.zeros(9)}}})
    assert_same_bits(snapshot(opt), before)

    opt.load_state_dict(old)
    opt.load_state_dict(new)

    assert rules_of(opt)["qkv"] == "muon"
    assert_same_bits(snapshot(opt), before)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_without_inference_the_groups_have_the_keys_that_dcp_finds_in_a_checkpoint_of_the_release(tmp_path):
    old = torch.load(RELEASED, weights_only=True)["shared"]
    dcp.save(old["named"], checkpoint_id=tmp_path)
    model, opt, _ = start(RECIPE, infer_stacks=False)
    dcp.load(room := get_optimizer_state_dict(model, opt), checkpoint_id=tmp_path)
    set_optimizer_state_dict(model, opt, room)

    torch.testing.assert_close(opt.state_dict()["state"], old["optimizer"]["state"], rtol=0, atol=0)


def _resume_sharded(folder):
    def sharded(**keywords):
        torch.manual_seed(0)
        model = holding("qkv", (3, 6, 6))
        return model, schuss.build(model, RECIPE, shard=True, **keywords)

    (model, opt), (other, resumed) = sharded(infer_stacks=False), sharded()
    take_steps(opt, range(2))
    schuss.save_checkpoint(folder, model, opt)
    with pytest.warns(UserWarning, match="with the fallback"):
        schuss.load_checkpoint(folder, other, resumed)
    take_steps(opt, range(2, 4)), take_steps(resumed, range(2, 4))
    assert_same_bits(everything(resumed), everything(opt))


def test_sharded_state_of_a_stack_under_the_fallback_is_resumed(tmp_path):
    on_ranks(2, _resume_sharded, tmp_path)
