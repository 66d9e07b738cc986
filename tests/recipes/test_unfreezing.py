"""A parameter that is frozen at `build` trains by the recipe once it is unfrozen."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.fsdp import fully_shard
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR, OneCycleLR, SequentialLR

import schuss
from ranks import on_ranks, whole
from support import assert_near, assert_same_bits

pytestmark = pytest.mark.filterwarnings("ignore:.*(only frozen parameters|No parameter gets the rule)")

ADAMW = {
    "lr": 0.01,
    "weight_decay": 0.1,
    "groups": [{"match": ["*.bias", "tokens.*"], "weight_decay": 0, "lr": 0.03}],
}
MUON = {"rule": "muon", "lr": 0.02, "fallback": {"rule": "adamw", "lr": 0.004}}
SCHEDULERS = {
    "none": lambda opt: None,
    "lambda": lambda opt: LambdaLR(opt, lambda step: 1 / (1 + step)),
    "sequential": lambda opt: SequentialLR(
        opt, [LambdaLR(opt, lambda step: (1 + step) / 3), CosineAnnealingLR(opt, 8)], [3]
    ),
    "one cycle": lambda opt: OneCycleLR(opt, [g["lr"] for g in opt.param_groups], 9, cycle_momentum=False),
}


class Net(nn.Module):
    def __init__(self, dtype=torch.float32):
        super().__init__()
        torch.manual_seed(0)
        self.tokens, self.body, self.lm_head = nn.Embedding(8, 16), nn.Linear(16, 16), nn.Linear(16, 8)
        self.to(dtype)

    def forward(self, step):
        tokens = torch.randint(8, (12,), generator=torch.Generator().manual_seed(step))
        return nn.functional.cross_entropy(
            self.lm_head(self.body(self.tokens(tokens)).tanh()).float(), tokens
        )

    def at(self, step):
        """The body trains from step 2, and the embedding from step 4."""
        self.body.requires_grad_(step >= 2)
        self.tokens.requires_grad_(step >= 4)
        return self


def train(model, opt, steps, scheduler=None):
    for step in steps:
        model.at(step)(step).backward()
        opt.step()
        opt.zero_grad()
        if scheduler:
            scheduler.step()


def weights(model):
    return {name: whole(p) for name, p in model.named_parameters()}


@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize("recipe", [ADAMW, MUON], ids=["adamw", "muon"])
def test_it_trains_as_if_it_had_been_in_its_group_all_along(recipe, scheduler):
    late, early = Net().at(0), Net()
    for model in (late, early):
        opt = schuss.build(model, recipe)
        train(model, opt, range(7), SCHEDULERS[scheduler](opt))
    assert_near(late.parameters(), early.parameters())
    assert not torch.equal(late.tokens.weight, Net().tokens.weight)


@pytest.mark.parametrize(
    "options", [{"schedule": {"name": "cosine", "total_steps": 9}}, {"in_backward": True}], ids=str
)
def test_its_first_gradient_is_not_lost(options):
    late, early = Net().at(0), Net()
    for model in (late, early):
        train(model, schuss.build(model, MUON, **options), range(6))
    assert_near(late.parameters(), early.parameters())


def test_a_grad_scaler_unscales_its_first_gradient():
    late, early = Net().at(0), Net()
    for model in (late, early):
        opt, scaler = schuss.build(model, {"rule": "sgd", "lr": 0.1}), torch.amp.GradScaler("cpu")
        for step in range(5):
            opt.zero_grad()
            scaler.scale(model.at(step)(step)).backward()
            scaler.unscale_(opt)
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(opt)
            scaler.update()
    assert_near(late.parameters(), early.parameters())


@pytest.mark.filterwarnings("ignore:schuss. the state dict lacks")
@pytest.mark.parametrize("built_at", [0, 2, 4])
@pytest.mark.parametrize("saved_at", [1, 3, 5])
@pytest.mark.parametrize("recipe", [ADAMW, MUON], ids=["adamw", "muon"])
def test_a_resumed_run_has_the_same_bits_whatever_is_frozen_when_it_is_built(recipe, saved_at, built_at):
    def start(step):
        model = Net(torch.bfloat16).at(step)
        opt = schuss.build(model, recipe, master="stochastic")
        return model, opt, SCHEDULERS["lambda"](opt)

    straight, resumed = start(0), start(built_at)
    train(*straight[:2], range(saved_at), straight[2])
    for source, target in zip(straight, resumed, strict=True):
        target.load_state_dict(copy.deepcopy(source.state_dict()))
    for model, opt, scheduler in (straight, resumed):
        train(model, opt, range(saved_at, 7), scheduler)
    assert_same_bits(weights(resumed[0]), weights(straight[0]))


def test_a_load_says_what_starts_afresh_and_one_that_fails_changes_no_group():
    model = Net().at(0)
    opt = schuss.build(model, MUON)
    train(model, opt, range(1))
    early = copy.deepcopy(opt.state_dict())
    with pytest.warns(UserWarning, match=r'lacks 3 of the parameters, such as "body.bias"'):
        schuss.build(Net(), MUON).load_state_dict(early)

    train(model, opt, range(1, 5))
    damaged, fresh = opt.state_dict(), schuss.build(model.at(0), MUON)
    damaged["state"][0] = {**damaged["state"][0], "exp_avg": torch.zeros(3)}
    with pytest.raises(ValueError, match="'exp_avg'"):
        fresh.load_state_dict(damaged)
    assert [group["param_names"] for group in fresh.param_groups] == [["lm_head.weight", "lm_head.bias"]]


def test_torchs_run_over_all_parameters_is_taken_over_with_the_state_of_frozen_ones():
    theirs, ours = Net(), Net().at(0)
    reference, opt = torch.optim.AdamW(theirs.parameters(), lr=0.01), schuss.build(ours, {"lr": 0.01})
    train(theirs, reference, range(5))
    ours.load_state_dict(theirs.state_dict())
    opt.load_state_dict(copy.deepcopy(reference.state_dict()))
    train(theirs, reference, range(5, 7))
    train(ours, opt, range(5, 7))
    assert_near(ours.parameters(), theirs.parameters())


def test_predicates_and_exclusions_hold_also_in_a_pickled_copy():
    model = Net().at(0)
    recipe = {"groups": [{"tag": "flat", "lr": 0.5}, {"match": "tokens.*", "exclude": True}]}
    opt = schuss.build(model, recipe, predicates={"flat": lambda _, p: p.ndim == 1})
    model, opt = pickle.loads(pickle.dumps((model, opt)))
    train(model, opt, range(5))
    assert [(group["param_names"], group["lr"]) for group in opt.param_groups] == [
        (["body.weight", "lm_head.weight"], 0.001),
        (["body.bias", "lm_head.bias"], 0.5),
    ]


@pytest.mark.parametrize("backward_first", [False, True])
def test_a_group_that_the_user_adds_needs_no_names_and_resumes(backward_first):
    def run(make):
        model = Net().at(0)
        opt = make(model)
        train(model, opt, range(2))
        if backward_first:
            model.at(2)(2).backward()
        opt.add_param_group({"params": model.at(2).body.parameters(), "lr": 0.1})
        train(model, opt, [2])
        saved, opt = opt.state_dict(), make(model.at(0))
        opt.add_param_group({"params": model.body.parameters()})
        opt.load_state_dict(saved)
        train(model, opt, [3])
        return model.parameters()

    expected = run(lambda model: torch.optim.AdamW(model.lm_head.parameters(), lr=0.01))
    assert_near(run(lambda model: schuss.build(model, {"lr": 0.01})), expected)


def test_a_frozen_parameter_that_a_host_replaces_is_freed_and_its_successor_trains():
    model = Net().at(0)
    opt = schuss.build(model, ADAMW)
    old = weakref.ref(model.body.weight)
    model.body.weight = nn.Parameter(model.body.weight.clone(), requires_grad=False)
    gc.collect()
    assert old() is None
    train(model, opt, range(3))
    assert opt.state[model.body.weight]["step"] == 1


def _unfreeze_and_resume(folder):
    def start(step, kind):
        model = Net().at(step)
        if kind == "fsdp":
            for module in (model.tokens, model.body, model):
                fully_shard(module)
        return model, schuss.build(model, MUON, **({"reduce_grads": True} if kind == "zero" else {}))

    expected = start(0, "one")
    train(*expected, range(6))
    for kind in ("fsdp", "zero"):
        straight, resumed = start(0, kind), start(0, kind)
        train(*straight, range(3))
        schuss.save_checkpoint(folder / kind, *straight)
        schuss.load_checkpoint(folder / kind, *resumed)
        runs = [straight, resumed]
        if kind == "fsdp":
            runs.append(by_torch := start(0, kind))
            by_torch[0].at(2).load_state_dict(straight[0].state_dict())
            assert "body.weight" in get_optimizer_state_dict(*by_torch)["state"]
            set_optimizer_state_dict(*by_torch, get_optimizer_state_dict(*straight))
        for model, opt in runs:
            train(model, opt, range(3, 6))
            assert_same_bits(weights(model), weights(straight[0]))
        torch.testing.assert_close(weights(straight[0]), weights(expected[0]), rtol=0, atol=1e-3)
        dist.barrier()


def test_ranks_take_it_in_together_and_resume(tmp_path):
    on_ranks(2, _unfreeze_and_resume, tmp_path)
