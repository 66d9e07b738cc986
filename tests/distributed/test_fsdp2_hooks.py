"""Work in FSDP2's hooks, against a step after backward. Functions with an underscore run on every rank."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import schuss
from ranks import EMULATED, everything, on_device_ranks, on_ranks, whole
from schuss._step import offload
from support import assert_same_bits

SCHEDULE = {"name": "linear", "warmup_steps": 2, "total_steps": 8, "first_step": 1}


class Net(nn.Module):
    """Its tensors divide unevenly, `gain` leaves ranks empty, and `extra` is used only on request."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.gain = nn.Parameter(torch.ones(1, 7))
        self.first, self.extra = nn.Linear(7, 7), nn.Linear(7, 7)
        self.mlp = nn.Sequential(nn.Linear(7, 10), nn.Tanh(), nn.Linear(10, 7))

    def forward(self, batch, extra=False):
        x = torch.randn(4, 7, generator=torch.Generator().manual_seed(batch)).to(self.gain)
        hidden = checkpoint(self.mlp, self.first(x * self.gain), use_reentrant=False)
        return ((self.extra(hidden) if extra else hidden) - x).square().mean()


def sharded(mesh, **policies):
    model = Net().to(mesh.device_type)
    if "tp" in mesh.mesh_dim_names:
        parallelize_module(model.mlp, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        mesh = mesh["shard"]
    for module in (model.first, model.mlp, model.extra, model):
        fully_shard(module, mesh=mesh, **policies)
    return model


def mesh_of(device, **sizes):
    sizes = sizes or {"shard": dist.get_world_size()}
    return init_device_mesh(device, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def train(model, opt, mesh):
    """The second step accumulates in FSDP's gathered gradients, and the third in the sharded ones."""
    batch = 100 * mesh["shard"].get_local_rank() + 1000 * (dist.get_rank() // 2 if mesh.ndim > 1 else 0)
    for step in range(3):
        if step == 1:
            model.set_requires_gradient_sync(False)
            model(batch + 10).backward()
            model.set_requires_gradient_sync(True)
        if step == 2:
            with opt.accumulating():
                model(batch + 20, extra=True).backward()
        model(batch + step, extra=step == 1).backward()
        assert (model.first.weight.grad is None) == bool(opt.param_groups[0].get("in_backward"))
        opt.step()
        opt.zero_grad()
    return opt


def assert_agree(mesh, options, early=None, **policies):
    models = [sharded(mesh, **policies) for _ in range(2)]
    during, after = (
        train(model, schuss.build(model, {"lr": 0.01, "schedule": SCHEDULE, **options, **own}), mesh)
        for model, own in zip(models, (early or {"in_backward": True}, {}), strict=True)
    )
    if options.get("rule") == "muon":
        torch.testing.assert_close(everything(during), everything(after))
    else:
        assert_same_bits(everything(during), everything(after))
    assert during.metrics() == pytest.approx(after.metrics(), rel=1e-12)
    assert not torch.equal(everything(during)["extra.weight"], Net().extra.weight)


def _follow_a_step_after_backward(device):
    offload.is_remote = lambda tensor: True
    mesh, adaptive = mesh_of(device), {"max_grad_norm_ratio": 0.5, "metrics_every": 1}
    assert_agree(mesh, adaptive, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    assert_agree(mesh, {"offload": True, **adaptive})
    assert_agree(mesh, {"offload": True, "max_grad_norm": 0.1}, early={"offload": "overlap"})
    _clip_after_the_hooks(mesh)
    assert_agree(mesh, {}, offload_policy=CPUOffloadPolicy(pin_memory=device == "cuda"))
    if not EMULATED:  # where each further kernel takes seconds to compile
        assert_agree(mesh, {"rule": "lamb"}, reshard_after_forward=False)
        assert_agree(mesh, {"rule": "adafactor", "relative_step": False})
        assert_agree(mesh, {"rule": "muon", "ns_dtype": "fp32"})
        _skip_on_all_ranks(mesh)


def _clip_after_the_hooks(mesh):
    optimizers = []
    for way in ("overlap", True):
        model = sharded(mesh)
        optimizers.append(schuss.AdamW(model.named_parameters(), offload=way))
        model(dist.get_rank()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01, foreach=True)
        optimizers[-1].step()
    assert_same_bits(*map(everything, optimizers))


def _skip_on_all_ranks(mesh):
    """Only the first rank's shard of the gradient is not finite."""
    model = sharded(mesh)

    def spoil(param):
        if dist.get_rank() == 0:
            param.grad.to_local()[0, 0] = torch.nan

    model.first.weight.register_post_accumulate_grad_hook(spoil)
    opt = schuss.AdamW(model.named_parameters(), in_backward=True, skip_nonfinite=True)
    with pytest.warns(RuntimeWarning, match="not finite"):
        model(dist.get_rank()).backward(), opt.step(), opt.metrics()
    assert torch.equal(whole(model.first.weight), Net().first.weight)
    assert not torch.equal(whole(model.first.bias), Net().first.bias)


def test_updates_under_fsdp2_are_those_of_a_step_after_backward(device):
    on_device_ranks(device, 2, _follow_a_step_after_backward, device)


def _on_two_dimensions():
    for sizes in ({"replicate": 2, "shard": 2}, {"replicate": 4, "shard": 1}, {"shard": 2, "tp": 2}):
        assert_agree(mesh_of("cpu", **sizes), {"max_grad_norm_ratio": 0.5, "metrics_every": 1})


@pytest.mark.slow
def test_so_are_those_with_replicas_and_tensor_parallelism():
    on_ranks(4, _on_two_dimensions)


def _refuse():
    def assert_refused(model, reason, prepare=lambda opt: None, **options):
        before = dict(enumerate(whole(p).clone() for p in model.parameters()))
        opt = schuss.AdamW(model.named_parameters(), **(options or {"in_backward": True}))
        prepare(opt)
        with pytest.raises(ValueError, match=reason):
            model(0, extra=True).backward()
        after = (p for group in opt.param_groups for p in group["params"])
        assert_same_bits(dict(enumerate(map(whole, after))), before)

    assert_refused(DistributedDataParallel(Net()), '"module.gain" before DDP has averaged it.*fully_shard')
    assert_refused(DistributedDataParallel(Net()), "offload='overlap' .* before DDP", offload="overlap")
    assert_refused(sharded(mesh_of("cpu", stage=2, shard=1)["shard"]), "no parameter's mesh has all 2 ranks")
    assert_refused(sharded(mesh_of("cpu")), "share_norm", lambda opt: opt.share_norm(dist.group.WORLD))


def _shard_after_the_optimizer_is_built():
    """As accelerate does. The first step finds the new parameters, and hooks them for the next."""
    mesh = mesh_of("cpu")
    opt, model = schuss.AdamW(Net().parameters(), in_backward=True), sharded(mesh)
    opt.param_groups[0]["params"] = list(model.parameters())
    for step in range(2):
        model(step).backward()
        assert (model.gain.grad is None) == (step == 1)
        opt.step()
    assert opt.state[model.gain]["step"] == 2


def test_gradients_that_others_have_yet_to_average_are_refused():
    on_ranks(2, _refuse)


def test_a_model_may_be_sharded_after_its_optimizer_is_built():
    on_ranks(2, _shard_after_the_optimizer_is_built)
