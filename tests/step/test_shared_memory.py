"""Parameters that share memory are updated one after the other, as torch does with foreach=False."""

import pytest
import torch
from torch import nn
from torch.distributed import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import schuss
from ranks import on_ranks
from schuss._step import offload
from support import assert_near, give_gradients

VIEWS = {
    "the same": [lambda w: w, lambda w: w],
    "three in a chain": [lambda w: w[:3], lambda w: w[4:], lambda w: w[2:5]],
    "transposed": [lambda w: w, lambda w: w.t()],
    "gaps last": [lambda w: w, lambda w: w[:, :3]],
    "gaps first": [lambda w: w[:, ::2], lambda w: w[1:]],
    "gaps in both": [lambda w: w[:, :5], lambda w: w[:, 3:]],
    "interleaved": [lambda w: w[:, :4], lambda w: w[:, 4:]],
}
# Weight decay makes the order count.
RULES = {
    "sgd": (schuss.SGD, torch.optim.SGD, {"momentum": 0.9}),
    "adamw": (schuss.AdamW, torch.optim.AdamW, {}),
}


def follows_torch(views, rule, device, **options):
    ours, theirs, own = RULES[rule]
    buffers = [torch.randn(6, 8, generator=torch.Generator().manual_seed(0)).to(d) for d in (device, "cpu")]
    params, twins = ([nn.Parameter(view(buffer)) for view in views] for buffer in buffers)
    settings = {"lr": 0.1, "weight_decay": 1.0, **own}
    optimizers = ours(params, **settings, **options), theirs(twins, **settings, foreach=False)
    for step in range(4):
        give_gradients(params, twins)
        if step == 2:
            params[0].grad = twins[0].grad = None
        if limit := options.get("max_grad_norm"):
            nn.utils.clip_grad_norm_(twins, limit)
        for optimizer in optimizers:
            optimizer.step()
    assert_near(buffers[:1], buffers[1:])


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("views", VIEWS)
def test_no_update_is_lost(views, rule, device):
    follows_torch(VIEWS[views], rule, device, max_grad_norm=1.0)


@pytest.mark.parametrize("views", VIEWS)
def test_no_update_is_lost_with_offload(views, device, monkeypatch):
    monkeypatch.setattr(offload, "is_remote", lambda tensor: True)
    follows_torch(VIEWS[views], "adamw", device, offload=True, max_grad_norm=1.0)


@pytest.mark.parametrize("rule", ["lamb", "adafactor", "muon"])
@pytest.mark.parametrize("views", VIEWS)
def test_a_rule_with_several_passes_gives_what_one_optimizer_for_each_does(views, rule):
    buffers = [torch.randn(6, 8, generator=torch.Generator().manual_seed(0)) for _ in range(2)]
    params, twins = ([nn.Parameter(view(buffer)) for view in VIEWS[views]] for buffer in buffers)
    options = {"rule": rule, "weight_decay": 1.0} | ({} if rule == "adafactor" else {"lr": 0.1})
    optimizers = [schuss.Optimizer(own, **options) for own in (params, *([twin] for twin in twins))]
    for _ in range(2):
        give_gradients(params, twins)
        for optimizer in optimizers:
            optimizer.step()
    assert torch.equal(*buffers)


def test_parameters_may_come_to_share_memory_and_cease_to():
    params, twins = ([nn.Parameter(torch.ones(70_000)) for _ in range(2)] for _ in range(2))
    optimizers = schuss.SGD(params, 0.1, weight_decay=1), torch.optim.SGD(twins, 0.1, weight_decay=1)
    for tie in (torch.clone, torch.detach, torch.detach, torch.clone):
        give_gradients(params, twins)
        for (first, second), optimizer in zip((params, twins), optimizers, strict=True):
            second.data = tie(first.data)
            optimizer.step()
    assert_near(params, twins)


def _share_memory_on_ranks():
    torch.manual_seed(0)
    for views in VIEWS.values():
        follows_torch(views, "adamw", "cpu", shard=True, max_grad_norm=1.0, metrics_every=1)

    mesh, whole = init_device_mesh("cpu", (4,)), torch.randn(8, 8)
    sharded = distribute_tensor(whole.clone(), mesh, [Shard(0)])
    params, twins = ([nn.Parameter(weight) for _ in range(2)] for weight in (sharded, whole))
    options = {"lr": 0.1, "weight_decay": 1.0}
    ours, theirs = schuss.AdamW(params, **options), torch.optim.AdamW(twins, **options, foreach=False)
    for _ in range(3):
        give_gradients(twins)
        for p, twin in zip(params, twins, strict=True):
            p.grad = distribute_tensor(twin.grad, mesh, [Shard(0)])
        ours.step()
        theirs.step()
        moment = ours.state[params[0]]["exp_avg"]
        moment._local_tensor = moment._local_tensor.t().contiguous().t()  # as a host may leave it
    assert_near([sharded.full_tensor()], [whole])


def test_no_update_is_lost_among_ranks_even_if_one_has_an_empty_shard():
    on_ranks(4, _share_memory_on_ranks)
