"""torch.amp.GradScaler gives the run that it gives torch's optimizers, by either of its routes."""

import copy
import math
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

import schuss
from ranks import on_mesh, on_ranks
from schuss._step import graphs
from support import assert_near, assert_same_bits, master_of, random_parameters, snapshot, twins_of

SHAPES = [(16, 8), (8,)]
OVERFLOWS = [True, False, False, True, False, False]


def scaler_for(device):
    return torch.amp.GradScaler(device, init_scale=256, growth_interval=2)


def loss_of(params, step, overflow=False):
    """Its gradients, scaled or not, are exact in fp16."""
    generator = torch.Generator().manual_seed(step)
    slopes = [torch.randint(-8, 9, p.shape, generator=generator).to(p.device) / 8 for p in params]
    loss = sum((p.float() * slope).sum() for p, slope in zip(params, slopes, strict=True))
    return loss * (math.inf if overflow else 1)


def train(params, opt, scaler, unscale_first=False, scale=lambda loss: loss):
    for step, overflow in enumerate(OVERFLOWS):
        opt.zero_grad()
        scaler.scale(scale(loss_of(params, step, overflow))).backward()
        if unscale_first:
            scaler.unscale_(opt)
        scaler.step(opt)
        scaler.update()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("dtype", "unscale_first"), [(torch.float32, False), (torch.float32, True), (torch.float16, False)]
)
@pytest.mark.parametrize(
    "options",
    [
        {"rule": "adamw"},
        {"rule": "adamw", "max_grad_norm": 1.0, "skip_sigma": 6.0, "metrics_every": 1},
        {"rule": "sgd", "momentum": 0.9, "dampening": 0.5, "schedule": {"name": "cosine", "total_steps": 6}},
        {"rule": "lamb", "max_grad_norm_ratio": 1.1},
        {"rule": "soap"},
    ],
    ids=lambda options: options["rule"],
)
def test_a_scaled_run_is_the_plain_run_without_its_overflows(options, dtype, unscale_first, device):
    params = random_parameters(SHAPES[:1], device, dtype)
    twins = copy.deepcopy(params)
    scaled, plain = (schuss.Optimizer(own, lr=0.01, **options) for own in (params, twins))
    with mock.patch.object(torch.Tensor, "item", side_effect=AssertionError("this would wait for a GPU")):
        train(params, scaled, scaler_for(device), unscale_first)
    for step in (step for step, overflow in enumerate(OVERFLOWS) if not overflow):
        plain.zero_grad()
        loss_of(twins, step).backward()
        plain.step()
    assert_same_bits(snapshot(scaled), snapshot(plain))
    assert scaled.metrics() == plain.metrics() | {"skipped_steps": sum(OVERFLOWS)}
    assert scaled.state_dict()["param_groups"] == plain.state_dict()["param_groups"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_weights_and_scale_follow_torchs_adamw(dtype, device):
    params = random_parameters(SHAPES, device, dtype)
    twins = twins_of(params)
    ours, scalers = schuss.AdamW(params, lr=0.01), [scaler_for(device), scaler_for("cpu")]
    train(params, ours, scalers[0])
    train(twins, torch.optim.AdamW(twins, lr=0.01), scalers[1])
    assert_near([master_of(ours, p) for p in params], twins)
    assert scalers[0].state_dict() == scalers[1].state_dict()
    if dtype == torch.float32:
        assert_near([p.grad for p in params], [twin.grad for twin in twins])


def test_the_attributes_may_be_set_by_hand(device):
    p = torch.zeros(4, device=device, requires_grad=True)
    p.grad = torch.full_like(p, 6.0)
    opt = schuss.SGD([p], lr=1.0)
    assert opt._step_supports_amp_scaling
    for found_inf, expected in ((0, -2), (1, -2), (0, -4)):
        opt.grad_scale = torch.tensor([3.0], device=device)
        opt.found_inf = torch.tensor(found_inf, device=device)
        opt.step()
        assert (p.tolist(), opt.metrics()["skipped"]) == ([expected] * 4, found_inf)


def test_attributes_that_a_graph_has_captured_stay_alive_when_they_are_deleted(monkeypatch):
    (p,) = random_parameters([(4,)])
    p.grad = torch.ones_like(p)
    opt = schuss.SGD([p])
    opt.grad_scale, opt.found_inf = torch.tensor(3.0), torch.tensor(0)
    captured = [weakref.ref(opt.grad_scale), weakref.ref(opt.found_inf)]
    monkeypatch.setattr(graphs, "is_capturing", lambda: True)
    opt.step()
    del opt.grad_scale, opt.found_inf
    assert [tensor() for tensor in captured] == [3, 0]


class Forwarding:
    def __init__(self, opt):
        self.opt = opt

    def __getattr__(self, name):
        return getattr(self.opt, name)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_wrapper_that_forwards_attributes_gets_unscaled_updates(dtype):
    params = random_parameters(SHAPES, dtype=dtype)
    twins = twins_of(params)
    opt = schuss.SGD(params, lr=0.01)
    train(params, Forwarding(opt), scaler_for("cpu"))
    train(twins, torch.optim.SGD(twins, lr=0.01), scaler_for("cpu"))
    assert_near([master_of(opt, p) for p in params], twins)


def test_hooks_and_subclasses_see_no_step_that_overflowed():
    calls = []

    class Counting(schuss.SGD):
        def step(self):
            calls.append("subclass")
            super().step()

    params = random_parameters(SHAPES)
    hooked = schuss.SGD(params)
    hooked.register_step_post_hook(lambda *_: calls.append("hook"))
    for opt in (hooked, Counting(params)):
        train(params, opt, scaler_for("cpu"))
    assert calls == ["hook"] * 4 + ["subclass"] * 4


def test_a_step_that_raised_leaves_no_scale_behind():
    params = random_parameters(SHAPES, dtype=torch.float16)
    twins = twins_of(params)
    opt, scaler = schuss.SGD(params, lr=0.01), scaler_for("cpu")
    opt.param_groups[0]["momentum"] = "much"
    with pytest.raises(ValueError, match="'momentum'"):
        train(params, opt, scaler)
    opt.param_groups[0]["momentum"] = 0
    train(params, opt, scaler)
    train(twins, torch.optim.SGD(twins, lr=0.01), scaler_for("cpu"))
    assert_near([master_of(opt, p) for p in params], twins)


@pytest.mark.parametrize("loss_scale", [4.0, {"initial": 4.0}], ids=str)
def test_both_scales_are_divided_out_and_one_that_is_never_applied_is_refused(loss_scale, device):
    params = random_parameters(SHAPES, device, torch.float16)
    twins = twins_of(params)
    opt = schuss.SGD(params, lr=0.01, loss_scale=loss_scale)
    with pytest.raises(ValueError, match="Set 'loss_scale' to None"):
        train(params, opt, scaler_for(device))
    train(params, opt, scaler_for(device), scale=opt.scale)
    train(twins, torch.optim.SGD(twins, lr=0.01), scaler_for("cpu"))
    assert_near([master_of(opt, p) for p in params], twins)


def test_updates_during_backward_are_refused():
    params = random_parameters(SHAPES)
    with pytest.raises(ValueError, match=r"'in_backward'.*constant 'loss_scale'"):
        train(params, schuss.SGD(params, in_backward=True), scaler_for("cpu"))


def _skip_together():
    rank = dist.get_rank()
    for way in ("plain", "unscale first", "fp16", "wrapped", "hook on one rank", "no gradients", "stages"):
        torch.manual_seed(0)
        params = random_parameters(SHAPES, dtype=torch.float16 if way == "fp16" else torch.float32)
        twins = twins_of(params)
        opt = schuss.AdamW(params, lr=0.01, **({} if way == "stages" else {"reduce_grads": True}))
        if way == "stages":
            opt.share_norm(dist.group.WORLD)
        if way == "hook on one rank" and rank == 0:
            opt.register_step_post_hook(lambda *_: None)
        stepped = Forwarding(opt) if way == "wrapped" else opt
        scaler, reference = scaler_for("cpu"), scaler_for("cpu")
        for step, overflow in enumerate(OVERFLOWS):
            opt.zero_grad()
            loss = scaler.scale(loss_of(params, step, overflow and rank == 1))
            if way != "no gradients":
                loss.backward()
            elif rank == 1:
                (2 * loss).backward()
            if way == "unscale first":
                scaler.unscale_(opt)
            scaler.step(stepped)
            scaler.update()
        train(twins, torch.optim.AdamW(twins, lr=0.01), reference)
        assert scaler.state_dict() == reference.state_dict(), way
        torch.testing.assert_close(params, [twin.to(params[0].dtype) for twin in twins], msg=way)

    for kind in (torch.amp.GradScaler, ShardedGradScaler):
        params = [on_mesh(torch.ones(4, 4), 0)]
        opt, scaler = schuss.SGD(params, lr=1.0, max_grad_norm=100.0), kind("cpu", init_scale=256)
        for overflow in (False, True, False):
            opt.zero_grad()
            scaler.scale(params[0].to_local().sum() * (math.inf if overflow and rank == 1 else 1)).backward()
            scaler.step(opt)
            scaler.update()
        assert (scaler.get_scale(), params[0].full_tensor().unique().tolist()) == (128, [-1])


def test_an_overflow_on_one_rank_skips_the_step_and_lowers_the_scale_on_all():
    on_ranks(2, _skip_together)
