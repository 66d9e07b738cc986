"""`offload` with sharding. Functions with an underscore run on every rank.

Without a GPU, CPU parameters are treated as remote, so that they go through the same buckets."""

import itertools
import json

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.nn import Parameter

import schuss
from conftest import needs_gpu, slow_if_emulated
from ranks import EMULATED, everything, gpt, on_device_ranks, on_ranks, run, spread, take_steps, whole
from sampling import sampled_product
from saving import load, save
from schuss._distributed import overlap
from schuss._step import offload
from support import assert_same_bits, parameters_of

CLIPPED = {"dtype": torch.bfloat16, "max_grad_norm": 1.0, "ema_decay": 0.5}
# Each has collectives inside its update.
WHOLE_TENSOR = [
    {"rule": "adamw", "max_grad_norm_ratio": 1.1, "metrics_every": 1, "caution": True},
    {"rule": "lamb", "weight_decay": 0.1},
    {"rule": "adafactor", "relative_step": False, "beta1": 0.9},
    {"rule": "prodigy", "lr": 1.0, "d0": 1e-3, "d_coef": 10.0, "skip_nonfinite": True},
]


def use_small_buckets():
    """With 3 ranks, the last one's shards would fill them differently."""
    offload.BUCKET_BYTES = 2200
    offload.is_remote = lambda tensor: True


def assert_state_is_on_the_host(opt):
    entries = [entry for state in opt.state.values() for entry in state.values()]
    assert entries
    assert all(getattr(entry, "_local_tensor", entry).is_cpu for entry in entries)


def assert_follows_one_process(opt, one):
    """The sums over a tensor are added in another order."""
    torch.testing.assert_close(everything(opt), everything(one), rtol=1e-5, atol=1e-6)
    assert opt.metrics() == pytest.approx(one.metrics(), rel=1e-5, abs=1e-7)


def _follow_one_process(device, kinds, folder, product):
    use_small_buckets()
    resumes = list(product(kinds, ("schuss", "torch", "full")))
    for kind in kinds:
        for options in (
            {"dtype": torch.bfloat16, "state_dtype": "fp32" if "tp" in kind else "int8"},
            CLIPPED,
        ):
            (_, one), (model, opt) = run("one", **options), run(kind, device=device, offload=True, **options)
            for each in (one, opt):
                take_steps(each, range(2))
            assert_same_bits(everything(opt), everything(one))
            assert_state_is_on_the_host(opt)
        for ours, theirs in zip(parameters_of(opt), parameters_of(one), strict=True):
            for read in (schuss.Optimizer.master_weight, schuss.Optimizer.averaged_weight):
                found = read(opt, ours)
                assert found.device == ours.device
                assert_same_bits(whole(found), read(one, theirs))
        ways = [way for saver, way in resumes if saver == kind]
        _resume(device, model, opt, one, kinds[0], ways, folder / kind)

    for kind, options in product(kinds, WHOLE_TENSOR[:1] if EMULATED else WHOLE_TENSOR):
        (_, one), (_, opt) = run("one", **options), run(kind, device=device, offload=True, **options)
        for each in (one, opt):
            take_steps(each, range(2))
        assert_follows_one_process(opt, one)


def _resume(device, model, saver, one, kind, ways, folder):
    for export in (schuss.Optimizer.full_state_dict, schuss.Optimizer.plain_state_dict):
        assert_same_bits(export(saver)["state"], export(one)["state"])
    take_steps(one, [2])
    for way in ways:
        other, loader = run(kind, device=device, offload=True, **CLIPPED)
        if way == "full":
            options = StateDictOptions(full_state_dict=True, cpu_offload=True, broadcast_from_rank0=True)
            save("schuss", folder / way, model, saver)
            load("schuss", folder / way, other, run_on(other))
            saved = get_optimizer_state_dict(model, saver, options=options)
            set_optimizer_state_dict(other, loader, saved, options=options)
        else:
            save(way, folder / way, model, saver)
            load(way, folder / way, other, loader)
        assert_state_is_on_the_host(loader)
        take_steps(loader, [2])
        assert_same_bits(everything(loader), everything(one))


def run_on(model):
    """An optimizer without `offload`, into which the checkpoint loads as well."""
    options = {key: value for key, value in CLIPPED.items() if key != "dtype"}
    return schuss.Optimizer(model.named_parameters(), **options)


def test_offloaded_shards_follow_one_process_and_resume(device, tmp_path):
    on_device_ranks(device, 3, _follow_one_process, device, ["zero", "fsdp"], tmp_path, sampled_product)


@pytest.mark.slow
def test_so_do_all_combinations_and_meshes_of_two_dimensions(tmp_path):
    on_ranks(3, _follow_one_process, "cpu", ["zero", "fsdp"], tmp_path, itertools.product)
    on_ranks(4, _follow_one_process, "cpu", ["reduce", "hsdp", "fsdp+tp"], tmp_path, itertools.product)


def _own_matrices(device):
    use_small_buckets()
    for kind, options in (("zero", {"rule": "muon", "ns_dtype": "fp32"}), ("fsdp", {"rule": "dion"})):
        models = gpt(), gpt(device=device)
        more = {"offload": True, **spread(models[1], kind)}
        one, opt = (
            schuss.build(model, {"max_grad_norm": 1.0, "lr": 0.01, **options, **own})
            for model, own in zip(models, ({}, more), strict=True)
        )
        for each in (one, opt):
            take_steps(each, range(2))
        assert_state_is_on_the_host(opt)
        weights = ([whole(p) for p in model.parameters()] for model in models)
        torch.testing.assert_close(*weights, rtol=1e-4, atol=1e-5)


def _differ_between_ranks(device):
    """Under `share_norm`, with slices of unequal size and gradients that only one rank has."""
    use_small_buckets()
    rank, world = dist.get_rank(), dist.get_world_size()

    def trained(where, **options):
        torch.manual_seed(0)
        shared = [Parameter(torch.randn(30, 20).to(where)) for _ in range(3)]
        own = [Parameter(torch.full((100 + 900 * rank,), 1.0 + n, device=where)) for n in range(3)]
        for p in own:
            p.tensor_model_parallel = True
        groups = [{"params": own}, {"params": shared, "shard": True}]
        opt = schuss.Optimizer(groups, rule="lamb", max_grad_norm=1.0, **options)
        opt.share_norm(dist.group.WORLD)
        for p in (*shared, *own[rank:]):
            p.grad = torch.ones_like(p)
        opt.step()
        squares = 1800 + sum((100 + 900 * r) * max(0, 3 - r) for r in range(world))
        assert opt.metrics()["total_grad_norm"] == pytest.approx(squares**0.5)
        before = dict(enumerate(map(whole, parameters_of(opt))))
        own[2].grad[0] = torch.inf if rank == 0 else 1
        with pytest.warns(RuntimeWarning, match="not finite"):
            opt.step()
        assert_same_bits(dict(enumerate(map(whole, parameters_of(opt)))), before)
        return before

    torch.testing.assert_close(trained(device, offload=True), trained(device))


def _refuse_a_group_that_stays(device):
    params = [Parameter(torch.ones(4, device=device)) for _ in range(2)]
    opt = schuss.AdamW([{"params": params[:1], "offload": True}, {"params": params[1:]}], shard=True)
    with pytest.raises(ValueError, match="group 0 has 'offload' and group 1 has not"):
        opt.step()


def _run_all(device):
    for check in (_own_matrices, _differ_between_ranks, _refuse_a_group_that_stays):
        check(device)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[needs_gpu, *slow_if_emulated])])
def test_matrix_rules_and_share_norm_go_with_offload(device):
    on_device_ranks(device, 2, _run_all, device)


def _fetch_means_as_they_arrive(device):
    def trained(reduce_grads, way):
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(15, 15) for _ in range(3))).to(device)
        opt = schuss.AdamW(
            model.named_parameters(), reduce_grads=reduce_grads, offload=way, max_grad_norm=0.1
        )
        for step in range(3):
            generator = torch.Generator().manual_seed(step + 10 * dist.get_rank())
            for _ in range(1 + (step == 1)):
                model(torch.randn(4, 15, generator=generator).to(device)).square().mean().backward()
            fetched.clear()
            opt.step()
            opt.zero_grad()
        return everything(opt)

    def fetch(link, copies):
        fetched.extend(copies)
        return real(link, copies)

    use_small_buckets()
    overlap.SMALLEST_BUCKET_BYTES = 256  # so that a tensor takes several
    fetched, real, offload.Link.fetch = [], offload.Link.fetch, fetch
    plain = trained(True, True)
    for reduce_grads in ("overlap", "overlap_and_free"):
        expected = trained(reduce_grads, True)
        assert len(fetched) == 12
        assert_same_bits(trained(reduce_grads, "overlap"), expected)
        assert len(fetched) == 6  # the weights
        torch.testing.assert_close(expected, plain)


def test_reduced_gradients_start_down_during_backward(device):
    on_device_ranks(device, 2, _fetch_means_as_they_arrive, device)


def _train_from(configs):
    use_small_buckets()
    for config in configs:
        recipe = schuss.load_recipe(config)
        opt, one = schuss.build(gpt(), recipe), schuss.build(gpt(), recipe, shard=False, offload=False)
        assert all(group["shard"] and group["offload"] for group in opt.param_groups)
        before = everything(one)
        for each in (one, opt):
            take_steps(each, range(2))
        assert not torch.equal(everything(one)["gain"], before["gain"])
        assert_follows_one_process(opt, one)


def test_the_offload_configs_of_megatron_and_deepspeed_train(tmp_path):
    megatron, deepspeed = tmp_path / "megatron.txt", tmp_path / "deepspeed.json"
    megatron.write_text(
        "--optimizer adam --lr 0.01 --train-iters 10 --cpu-optimizer --use-distributed-optimizer --bf16"
    )
    zero = {"stage": 2, "offload_optimizer": {"device": "cpu", "pin_memory": True}}
    optimizer = {"type": "AdamW", "params": {"lr": 0.01}}
    deepspeed.write_text(
        json.dumps({"optimizer": optimizer, "gradient_clipping": 1, "zero_optimization": zero})
    )
    on_ranks(2, _train_from, [megatron, deepspeed])
