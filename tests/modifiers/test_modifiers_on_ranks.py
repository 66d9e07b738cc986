"""The modifiers and the access to weights under every placement, against a plain run in one process."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import schuss
from ranks import give_gradients, on_ranks, placed_like, take_steps, whole
from schuss._step import offload
from support import assert_same_bits, parameters_of, snapshot

RAMP = {"shape": "linear", "start": 0.5, "end": 0.9, "length": 3}
ELEMENTWISE = {
    **{"cautious_wd": True, "corrected_weight_decay": True, "ema_decay": 0.75},
    **{"momentum_schedule": RAMP, "schedule": RAMP},
}
MUON = {"rule": "muon", "groups": [{"ndim": 3, "rule": "muon", "flatten": False}]}
RECIPES = {
    "elementwise": {**ELEMENTWISE, "beta2_schedule": RAMP},
    "caution": {"caution": True, "max_grad_norm_ratio": 2.0},
    "hyperball": {"hyperball": True, "ema_decay": 0.75},
    "lamb": {"rule": "lamb", "caution": True, "hyperball": True},
    "adafactor": {"rule": "adafactor", "relative_step": False, "hyperball": True, "beta1": 0.9},
    "muon": {**MUON, **ELEMENTWISE, "caution": True},
    "muonh": {**MUON, "hyperball": True, "ema_decay": 0.75},
}
# FSDP2 cuts the stack along each dimension in turn, and "strided" deals its matrices out in two runs.
KINDS = ("ddp", "shard", "fsdp0", "fsdp1", "fsdp2", "strided")


class Net(nn.Module):
    """Among 2 ranks, the first layer divides unevenly and `gain` leaves one empty."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(7, 301), nn.Linear(301, 6))
        self.stack = nn.Parameter(torch.randn(4, 6, 8) * torch.arange(1, 5).view(4, 1, 1))
        self.gain = nn.Parameter(torch.ones(1, 8))

    def forward(self, x):
        return self.body(x) @ self.stack * self.gain


def build(kind, recipe, dtype=torch.float32):
    model = Net().to(dtype)
    if kind == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    elif kind.startswith("fsdp"):
        mesh, dim = init_device_mesh("cpu", (2,)), int(kind[-1])
        fully_shard(model, mesh=mesh, shard_placement_fn=lambda p: Shard(dim if p.ndim == 3 else 0))
    elif kind == "strided":
        mesh, placement = init_device_mesh("cpu", (2,)), _StridedShard(0, split_factor=2)
        model.stack = nn.Parameter(distribute_tensor(model.stack, mesh, [placement], src_data_rank=None))
    options = {kind: True} if kind in ("shard", "offload", "in_backward") else {}
    return model, schuss.build(model, {"lr": 0.02, "weight_decay": 0.5, **recipe, **options})


def results(opt):
    found, options = {}, opt.param_groups[0]
    for number, p in enumerate(parameters_of(opt)):
        found[f"{number}.weight"] = whole(p).clone()
        found[f"{number}.master"] = whole(opt.master_weight(p))
        if options.get("ema_decay"):
            found[f"{number}.average"] = whole(opt.averaged_weight(p))
    state = opt.full_state_dict()["state"] if options.get("hyperball") else {}
    return found | {f"{n}.R": own["hyperball_R"] for n, own in state.items() if "hyperball_R" in own}


def _every_recipe_gives_the_results_of_one_process(product):
    for name, kind in dict.fromkeys([*product(RECIPES, KINDS), ("muon", "ddp")]):
        one, opt = (build(way, RECIPES[name])[1] for way in ("one", kind))
        for each in (one, opt):
            take_steps(each, range(3))
        # Shards add up their sums in another order.
        bound = 0 if name == "elementwise" else 2e-6
        torch.testing.assert_close(
            results(opt), results(one), rtol=bound, atol=bound, msg=f"{name}, {kind}: {{}}".format
        )
        if kind == "ddp" and "muon" in name:
            assert {placed.owner for placed in opt._driver().plan.parameters.values()} == {0, 1}


def _masters_and_averages_are_read_and_written_alike(product):
    for kind, master in product(KINDS, ("split", "split8", "fp32", "stochastic")):
        optimizers = [
            build(k, {"master": master, "ema_decay": 0.75}, torch.bfloat16)[1] for k in (kind, "one")
        ]
        for opt in optimizers:
            torch.manual_seed(1)
            for p in parameters_of(opt):
                opt.set_master_weight(p, torch.randn(p.shape))
            take_steps(opt, range(2))
            for p in parameters_of(opt):
                read = opt.master_weight(p)
                assert getattr(read, "placements", None) == getattr(p, "placements", None)
                opt.set_master_weight(p, read * 0.999)
            take_steps(opt, [2])
        opt, one = optimizers
        before = results(opt)
        if (kind, master) != ("strided", "stochastic"):  # Its noise follows the order of the ranks.
            assert_same_bits(before, results(one))
        with opt.averaged_weights():
            for number, p in enumerate(parameters_of(opt)):
                assert_same_bits(whole(p), before[f"{number}.average"].bfloat16())
                assert_same_bits(whole(opt.master_weight(p)), before[f"{number}.master"])
        assert_same_bits(results(opt), before)


def _fsdp_gathers_anew_on_entering_and_leaving_the_block():
    outputs = []
    for model, opt in (build(kind, {"ema_decay": 0.75}) for kind in ("fsdp0", "one")):
        take_steps(opt, range(2))
        x = torch.ones(1, 7)
        with torch.no_grad():
            trained = model(x)
            with opt.averaged_weights():
                outputs.append(model(x))
            assert_same_bits(model(x), trained)
        assert not outputs[-1].equal(trained)
    torch.testing.assert_close(*outputs)


def _their_state_is_resharded_or_starts_afresh(folder, product):
    # Without the options, the loader takes them from the checkpoint.
    cases = product(itertools.pairwise((*KINDS, "ddp")), (RECIPES["muonh"], MUON))
    for number, ((saving, loading), recipe) in enumerate(cases):
        model, saver = build(saving, RECIPES["muonh"], torch.bfloat16)
        take_steps(saver, range(2))
        schuss.save_checkpoint(folder / str(number), model, saver)
        model, loader = build(loading, recipe, torch.bfloat16)
        schuss.load_checkpoint(folder / str(number), model, loader)
        assert_same_bits(results(loader), results(saver))

    model, old = build("shard", {})
    take_steps(old, range(2))
    schuss.save_checkpoint(folder / "old", model, old)
    model, new = build("fsdp1", RECIPES["hyperball"])
    take_steps(new, range(3))
    schuss.load_checkpoint(folder / "old", model, new)
    start = whole(model.stack)
    take_steps(new, [2])
    torch.testing.assert_close(whole(new.averaged_weight(model.stack)), start.lerp(whole(model.stack), 0.25))
    torch.testing.assert_close(new.state[model.stack]["hyperball_R"], start.norm(dim=(1, 2)))


def _only_a_matrix_that_is_zero_on_all_ranks_is_refused():
    for kind in KINDS:
        for rows in (3, 6):
            model, opt = build(kind, {"hyperball": True})
            stack = getattr(model, "module", model).stack
            values = torch.ones(stack.shape)
            values[1, :rows] = 0
            opt.set_master_weight(stack, placed_like(values, stack))
            give_gradients(opt, 0)
            if rows == 3:
                opt.step()
                continue
            with pytest.raises(ValueError, match='stack" holds a matrix of zeros'):
                opt.step()


def _ranks_that_differ_in_a_modifier_are_told_so():
    opt = build("shard", {"caution": dist.get_rank() == 0})[1]
    with pytest.raises(ValueError, match=r"the ranks disagree.*caution=True"):
        take_steps(opt, [0])


def _everything(folder, product):
    _every_recipe_gives_the_results_of_one_process(product)
    _masters_and_averages_are_read_and_written_alike(product)
    _fsdp_gathers_anew_on_entering_and_leaving_the_block()
    _their_state_is_resharded_or_starts_afresh(folder, product)
    _only_a_matrix_that_is_zero_on_all_ranks_is_refused()
    _ranks_that_differ_in_a_modifier_are_told_so()


def test_two_ranks(tmp_path, product):
    on_ranks(2, _everything, tmp_path, product)


@pytest.mark.parametrize("kind", ["offload", "in_backward"])
@pytest.mark.parametrize("name", RECIPES)
def test_offload_and_in_backward_give_the_bits_of_a_plain_step(name, kind, monkeypatch):
    monkeypatch.setattr(offload, "is_remote", lambda tensor: True)
    monkeypatch.setattr(offload, "BUCKET_BYTES", 256)
    runs = [build(k, RECIPES[name], torch.bfloat16) for k in (kind, "one")]
    for x, (model, opt) in itertools.product(torch.randn(3, 5, 7).bfloat16(), runs):
        model(x).square().mean().backward()
        opt.step()
        opt.zero_grad()
    assert_same_bits(*(snapshot(opt) for _, opt in runs))
