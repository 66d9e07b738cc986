import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import schuss
from pointwise_rules import RULES
from support import assert_same_bits, snapshot

SCHEDULE = {"name": "linear", "warmup_steps": 2, "total_steps": 8, "first_step": 1}


class Net(nn.Module):
    """Its head is tied to its embedding, and `extra` is used only on request."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.tokens = nn.Linear(65, 64, bias=False)
        self.middle = nn.Linear(64, 64)
        self.extra = nn.Linear(64, 64)

    def forward(self, batch, extra=False):
        x = torch.randn(4, 65, generator=torch.Generator().manual_seed(batch)).to(self.tokens.weight)
        hidden = self.middle(self.tokens(x)).tanh()
        hidden = self.extra(hidden) if extra else hidden
        return (hidden @ self.tokens.weight - x).square().mean()


def train(model, opt, steps):
    for step in steps:
        opt.scale(model(step, extra=step % 2 == 1)).backward()
        opt.step()
        opt.zero_grad()


def pair(make=schuss.AdamW, device="cpu", dtype=torch.float32, **options):
    """Equal models, the first updated during backward and the second after it."""
    models = [Net().to(device, dtype) for _ in range(2)]
    return [(m, make(m.named_parameters(), in_backward=m is models[0], **options)) for m in models]


def assert_agree(runs):
    assert_same_bits(*(snapshot(opt) for _, opt in runs))


# Prodigy is refused.
@pytest.mark.parametrize("rule", [rule for rule in RULES if rule.name != "prodigy"], ids=str)
def test_every_rule_gives_the_bits_of_a_step_after_backward(rule, device):
    runs = pair(rule.make, device, schedule=SCHEDULE)
    for run in runs:
        train(*run, range(5))
    assert_agree(runs)


@pytest.mark.parametrize(
    "options",
    [
        {"max_grad_norm_ratio": 0.5},
        {"max_grad_value": 1e-3},
        {"loss_scale": 1024},
        {"dtype": torch.bfloat16, "master": "stochastic", "state_dtype": "int8"},
        {"offload": True},
    ],
    ids=str,
)
def test_options_that_need_one_gradient_at_a_time_work(options, device):
    runs = pair(device=device, schedule=SCHEDULE, metrics_every=2, **options)
    for run in runs:
        train(*run, range(4))
    assert_agree(runs)
    assert runs[0][1].metrics() == pytest.approx(runs[1][1].metrics(), rel=1e-12)


def test_a_gradient_is_applied_and_freed_before_backward_goes_on(device):
    (model, _opt), _ = pair(device=device)
    before, seen = model.middle.weight.detach().clone(), []
    model.tokens.weight.register_hook(
        lambda _: seen.append((model.middle.weight.grad, torch.equal(model.middle.weight, before)))
    )
    model(0).backward()
    assert seen == [(None, False)]
    assert all(p.grad is None for p in model.parameters())


def test_accumulated_gradients_are_applied_once_even_if_the_last_batch_does_not_reach_them(device):
    runs = pair(device=device, schedule=SCHEDULE)
    for model, opt in runs:
        for step in range(3):
            with opt.accumulating():
                model(step, extra=True).backward()
                model(10 + step).backward()
            if step != 1:
                model(20 + step).backward()
            opt.step()
            opt.zero_grad()
    assert_agree(runs)


def test_the_schedule_moves_once_a_step_with_gradients_or_without():
    (model, opt), _ = pair(lr=1.0, schedule=SCHEDULE)
    rates = []
    for step in range(5):
        if step != 2:
            model(step).backward()
        opt.step()
        rates.append(opt.metrics()["lr"])
    assert rates == pytest.approx([0.5, 1, 5 / 6, 4 / 6, 3 / 6])


def test_hooks_in_two_threads_move_the_schedule_once(monkeypatch):
    """Autograd has a thread for each device, so a model that spans several has its hooks called so."""
    first, second = (nn.Parameter(torch.zeros(())) for _ in range(2))
    opt = schuss.SGD([first, second], lr=1.0, in_backward=True, schedule=SCHEDULE)

    def start_the_other_hook(_):
        monkeypatch.undo()
        wait([pool.submit(second.backward)], timeout=0.1)

    monkeypatch.setattr(torch.autograd.graph, "increment_version", start_the_other_hook)
    with ThreadPoolExecutor(1) as pool:
        first.backward()
    opt.step()
    assert (first.item(), second.item()) == (-0.5, -0.5)


def test_a_second_backward_in_one_step_is_refused_and_changes_nothing():
    (model, opt), _ = pair()
    model(0).backward()
    before = snapshot(opt)
    with pytest.raises(RuntimeError, match=r'"middle\..*second gradient.*accumulating'):
        model(1).backward()
    opt.step()
    assert_same_bits(snapshot(opt), before)


def test_activation_checkpointing_changes_nothing(device):
    runs = pair(device=device)
    for model, opt in runs:
        checkpoint(model, 0, use_reentrant=False).backward()
        opt.step()
    assert_agree(runs)


def test_a_gradient_that_is_not_finite_skips_its_own_parameter():
    (model, opt), _ = pair(skip_nonfinite=True)
    before = copy.deepcopy(model)
    model.middle.weight.register_hook(lambda grad: grad * torch.nan)
    with pytest.warns(RuntimeWarning, match="middle.weight"):
        model(0).backward()
    opt.step()
    assert torch.equal(model.middle.weight, before.middle.weight)
    assert not torch.equal(model.tokens.weight, before.tokens.weight)
    assert opt.metrics()["skipped"] == 1


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"max_grad_norm": 1.0}, "'max_grad_norm' needs every gradient"),
        ({"loss_scale": "dynamic"}, "dynamic 'loss_scale' needs every gradient"),
        ({"skip_sigma": 6}, "'skip_sigma' needs every gradient"),
        ({"main_grad": True}, "'main_grad'"),
        ({"shard": True}, "'shard'"),
        ({"schedule": {"name": "linear", "unit": "tokens", "total_tokens": 99}}, "'tokens_per_step'"),
    ],
    ids=str,
)
def test_what_cannot_work_is_refused_at_construction(options, reason):
    with pytest.raises(ValueError, match=reason):
        schuss.AdamW(Net().parameters(), in_backward=True, **options)


def test_a_conflict_that_is_set_later_is_refused_at_the_first_gradient():
    (model, opt), _ = pair()
    opt.param_groups[0]["main_grad"] = True
    with pytest.raises(ValueError, match="'in_backward' cannot go with 'main_grad'"):
        model(0).backward()
    assert not opt.state


def test_a_refused_group_is_not_added():
    (_, opt), _ = pair()
    with pytest.raises(ValueError, match="max_grad_norm"):
        opt.add_param_group({"params": nn.Linear(2, 2).named_parameters(), "max_grad_norm": 1.0})
    assert len(opt.param_groups) == 1


def test_plain_tensors_on_several_ranks_are_refused_even_if_they_join_later(monkeypatch):
    (model, opt), _ = pair()
    before = snapshot(opt)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    with pytest.raises(ValueError, match="DDP"):
        model(0).backward()
    with pytest.raises(ValueError, match="DDP"):
        opt.step()
    assert_same_bits(snapshot(opt), before)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_updating_in_backward(duplicate):
    original, _ = pair(schedule=SCHEDULE)
    train(*original, range(2))
    runs = [original, duplicate(original)]
    for model, opt in runs:
        model(2).backward()
        assert model.tokens.weight.grad is None
        opt.step()
    assert_agree(runs)


def test_groups_may_be_added_unfrozen_or_left_to_the_step():
    runs = []
    for in_backward in (True, False):
        model = Net()
        model.tokens.requires_grad_(False)
        opt = schuss.AdamW(model.tokens.parameters(), in_backward=in_backward, schedule=SCHEDULE)
        opt.add_param_group({"params": model.middle.parameters()})
        opt.add_param_group({"params": model.extra.parameters(), "in_backward": False})
        train(model, opt, range(2))
        model.tokens.requires_grad_(True)
        train(model, opt, range(2, 4))
        model(4, extra=True).backward()
        freed = [layer.weight.grad is None for layer in model.children()]
        assert freed == [in_backward, in_backward, False]
        opt.step()
        runs.append((model, opt))
    assert_agree(runs)


def test_a_dropped_optimizer_is_freed_and_stops_updating():
    model = Net()
    dropped = weakref.ref(schuss.AdamW(model.parameters(), in_backward=True))
    gc.collect()
    model(0).backward()
    assert dropped() is None
    assert model.tokens.weight.grad is not None


@pytest.mark.parametrize("in_backward", [True, False])
def test_a_newer_optimizer_takes_the_parameters_over(in_backward):
    (model, old), _ = pair()
    new = schuss.SGD(model.parameters(), momentum=0.9, in_backward=in_backward)
    train(model, new, range(2))
    assert not old.state
    assert new.state[model.tokens.weight]["step"] == 2
