"""Many ranks take the step that one process takes. Functions with an underscore run on every rank."""

import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial
from torch.nn import Parameter
from torch.nn.parallel import DistributedDataParallel

import schuss
from ranks import (
    assert_same_on_all_ranks,
    everything,
    give_gradients,
    gpt,
    on_mesh,
    on_ranks,
    placed_like,
    run,
    spread,
    take_steps,
    whole,
)
from schuss._distributed import buckets
from support import assert_same_bits

SHARDINGS = [(3, "fsdp"), (4, "zero"), (2, "reduce"), (2, "tp"), (4, "hsdp"), (4, "fsdp+tp")]
ELEMENTWISE = [
    {"rule": "adamw", "state_dtype": "int8", "dtype": torch.bfloat16},
    {"rule": "lion", "state_dtype": "bf16", "dtype": torch.bfloat16, "master": "stochastic"},
    {"rule": "sgd", "momentum": 0.9, "dtype": torch.float16},
    {"rule": "adam", "amsgrad": True, "weight_decay": 0.1},
    {"rule": "nadam"},
]
WHOLE_TENSOR = [
    {"rule": "adamw", "max_grad_norm": 1.0, "metrics_every": 1},
    {"rule": "adamw", "max_grad_norm_ratio": 1.1},
    {"rule": "lamb", "weight_decay": 0.1},
    {"rule": "adafactor", "relative_step": False, "beta1": 0.9},
    {"rule": "prodigy", "lr": 1.0, "d0": 1e-3, "d_coef": 10.0},
]


def _follow_one_process(kind, cases, device="cpu"):
    for options in cases:
        is_exact = options in ELEMENTWISE
        if "tp" in kind and options.get("state_dtype") == "int8":
            options = {**options, "state_dtype": "fp32"}  # what rows that are cut inside a block get
        (_, one), (_, many) = (run(way, device=device, **options) for way in ("one", kind))
        for opt in (one, many):
            take_steps(opt, range(3))
        found = everything(many)
        assert_same_on_all_ranks(found)
        assert many.metrics() == pytest.approx(one.metrics(), rel=1e-5, abs=1e-7)
        if is_exact:
            assert_same_bits(found, everything(one))
        else:  # float32 partial sums are added in another order
            torch.testing.assert_close(found, everything(one), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("world", "kind"), SHARDINGS)
def test_a_sharded_step_follows_one_process(world, kind, product):
    pairs = [*product(SHARDINGS, ELEMENTWISE), *product(SHARDINGS, WHOLE_TENSOR)]
    cases = [options for sharding, options in pairs if sharding == (world, kind)]
    on_ranks(world, _follow_one_process, kind, cases)


def _train_beside_torch(kind, device="cpu"):
    rank, world = dist.get_rank(), dist.get_world_size()
    reference, model = gpt(device=device), gpt(device=device)
    theirs = torch.optim.AdamW(reference.parameters(), lr=1e-3, eps=1e-4)
    options = spread(model, kind)
    if kind in ("ddp", "zero"):
        model = DistributedDataParallel(model, find_unused_parameters=True, gradient_as_bucket_view=True)
    ours = schuss.AdamW(model.parameters(), lr=1e-3, eps=1e-4, max_grad_norm=0.5, **options)
    for step in range(3):
        batch = torch.randint(256, (12, 9), generator=torch.Generator().manual_seed(step)).to(device)
        reference(batch).backward()
        norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
        model(batch if kind == "tp" else batch.chunk(world)[rank]).backward()
        for opt in (theirs, ours):
            opt.step()
            opt.zero_grad()
        assert ours.metrics()["total_grad_norm"] == pytest.approx(norm.item(), rel=1e-5)
    weights = dict(enumerate(map(whole, model.parameters())))
    assert_same_on_all_ranks(weights)
    torch.testing.assert_close(weights, dict(enumerate(map(whole, reference.parameters()))))


@pytest.mark.parametrize(("world", "kind"), [(3, "ddp"), (3, "zero"), (3, "reduce"), (2, "fsdp"), (2, "tp")])
def test_a_gpt_trained_on_many_ranks_follows_torch_on_the_whole_batch(world, kind):
    on_ranks(world, _train_beside_torch, kind)


def _use_every_collective(device, folder):
    for kind in ("fsdp", "zero", "reduce") if device == "cuda" else ["reduce"]:  # gloo has tests of its own
        _follow_one_process(kind, ELEMENTWISE + WHOLE_TENSOR, device)
        _train_beside_torch(kind, device)
    options = {"dtype": torch.bfloat16, "device": device, "state_dtype": "int8", "skip_sigma": 6}
    (model, saver), (other, loader) = run("fsdp", **options), run("zero", **options)
    give_gradients(saver, 0)
    saver.step(loss=1.5)
    schuss.save_checkpoint(folder, model, saver)
    schuss.load_checkpoint(folder, other, loader)
    loader.share_norm(dist.group.WORLD)
    for opt in (saver, loader):
        take_steps(opt, [1])
    assert_same_bits(everything(loader), everything(saver))
    assert_same_bits(loader.full_state_dict()["state"], saver.full_state_dict()["state"])
    assert schuss.any_nonfinite(math.inf)
    assert not schuss.any_nonfinite(torch.ones((), device=device))


def test_every_collective_runs_on_the_back_end_of_the_device(device, tmp_path):
    on_ranks(1, _use_every_collective, device, tmp_path, backend="nccl" if device == "cuda" else "gloo")


def _split_odd_tensors(bucket_bytes, direct_bytes):
    def odd():
        torch.manual_seed(0)
        shapes = [(), (1,), (0, 4), (7, 0), (10,), (50, 300), (2, 9, 40), (8, 3, 2, 2), (4, 12)]
        values = [torch.randn(shape) for shape in shapes]
        values[-2] = values[-2].to(memory_format=torch.channels_last)
        values += [torch.randn(9, 7).t(), torch.randn(20, 6).bfloat16()]
        return [(f"p{number}", Parameter(tensor)) for number, tensor in enumerate(values)]

    buckets.BUCKET_BYTES, buckets.DIRECT_BYTES = bucket_bytes, direct_bytes
    for reduce_grads in (False, True):
        one = schuss.AdamW(odd(), state_dtype="int8")
        many = schuss.AdamW(odd(), state_dtype="int8", shard=True, reduce_grads=reduce_grads)
        for step in range(2):
            for opt in (one, many):
                give_gradients(opt, step)
                for p in opt.param_groups[0]["params"]:
                    p.grad = p.grad.mul(4).round()  # whole numbers, whose sum over ranks is exact
                    p.grad += (dist.get_rank() - 1) * (opt is many and reduce_grads)
                    p.grad += 0.0  # no negative zeros
                opt.step()
        assert_same_bits(everything(many), everything(one))


@pytest.mark.parametrize(("bucket_bytes", "direct_bytes"), [(1000, 1 << 30), (1 << 20, 1)])
def test_zero_takes_any_shape_and_stride_through_buckets_of_any_size(bucket_bytes, direct_bytes):
    on_ranks(3, _split_odd_tensors, bucket_bytes, direct_bytes)


def _weigh_state():
    shapes = [(5003, 64), *[(64, 64), (64,)] * 4, (2, 300, 64)]
    params = [Parameter(torch.ones(shape, dtype=torch.bfloat16)) for shape in shapes]
    for p in params:
        p.grad = torch.ones_like(p)
    opt = schuss.AdamW(params, shard=True)
    opt.step()
    entries = [entry for state in opt.state.values() for entry in state.values()]
    held = sum(getattr(entry, "_local_tensor", entry).untyped_storage().nbytes() for entry in entries)
    assert held == pytest.approx(10 * sum(p.numel() for p in params) / 4, rel=0.01)


def test_each_rank_holds_its_share_of_the_state_although_one_embedding_dominates():
    on_ranks(4, _weigh_state)


def _spoil_the_last_rank(kind):
    model, opt = run(kind, loss_scale={"initial": 1024, "hysteresis": 1})
    take_steps(opt, [0])
    before = everything(opt)
    give_gradients(opt, 1)
    if dist.get_rank() == dist.get_world_size() - 1:
        grad = model.lm_head.weight.grad
        (grad.to_local() if isinstance(grad, DTensor) else grad)[-1, -1] = math.nan
    with pytest.warns(RuntimeWarning, match="skipped a step"):
        opt.step()
    assert opt.metrics()["skipped"] == 1
    assert opt.scale(torch.ones(())) == 512
    assert_same_bits(everything(opt), before)


@pytest.mark.parametrize(("world", "kind"), [(2, "fsdp"), (3, "zero"), (2, "reduce"), (4, "hsdp"), (2, "tp")])
def test_a_nan_on_one_rank_skips_the_step_and_lowers_the_scale_on_all(world, kind):
    on_ranks(world, _spoil_the_last_rank, kind)


def _judge_losses():
    rank = dist.get_rank()
    assert not schuss.any_nonfinite(torch.tensor(1e38))
    assert schuss.any_nonfinite(torch.tensor([1.0, math.nan if rank == 1 else 1.0]))
    assert schuss.any_nonfinite(-math.inf if rank == 0 else 1e300)

    _, opt = run("ddp", skip_sigma=6, skip_window=4)
    give_gradients(opt, 0)
    for step in range(6):
        opt.step(loss=1 + 0.01 * (step % 2))
        assert opt.metrics()["skipped"] == 0
    with pytest.warns(RuntimeWarning, match="spike"):
        opt.step(loss=100.0 if rank == 1 else 1.0)
    assert_same_on_all_ranks(everything(opt))


def test_a_bad_loss_on_one_rank_is_a_bad_loss_on_all():
    on_ranks(2, _judge_losses)
    assert schuss.any_nonfinite(math.nan)
    assert not schuss.any_nonfinite(torch.ones(3))


def _leave_a_rank_without_gradients():
    rank = dist.get_rank()
    clips = {"max_grad_norm": 1.0}
    for rule, options in (("adamw", clips), ("lamb", clips), ("adamw", {"skip_nonfinite": True})):
        p, unused = on_mesh(torch.ones(4, 2), 0), on_mesh(torch.ones(4), 0)
        opt = schuss.Optimizer([p, unused], rule, **options)
        p.grad = placed_like(torch.ones(4, 2), p) if rank == 0 else None
        opt.step()
        assert opt.metrics()["total_grad_norm"] == 2
        assert (opt.state[p]["step"], opt.state[unused]["step"]) == (1, 0)
        assert (whole(p) < 1).tolist() == [[True] * 2] * 2 + [[False] * 2] * 2

    p, unused = Parameter(torch.zeros(4)), Parameter(torch.ones(4))
    opt = schuss.SGD([p, unused], lr=1, weight_decay=0.5, shard=True, reduce_grads=True)
    p.grad = torch.ones(4) if rank == 0 else None
    opt.step()
    assert (p.tolist(), unused.tolist()) == ([-0.5] * 4, [1] * 4)

    # A warm-up's first step looks like a checkpoint's request for state on a rank that sees only zeros.
    p = on_mesh(torch.ones(2), 0)
    p.grad = placed_like(torch.tensor([0.0, 3.0]), p)
    opt = schuss.AdamW([p], lr=0, max_grad_norm=1.0)
    opt.step()
    assert opt.metrics()["total_grad_norm"] == 3


def test_a_rank_without_gradients_hangs_nobody():
    on_ranks(2, _leave_a_rank_without_gradients)


def _step_with_summands():
    p = on_mesh(torch.zeros(3))
    p.grad = DTensor.from_local(torch.full((3,), 1.0 + dist.get_rank()), p.device_mesh, [Partial()])
    schuss.SGD([p], lr=1).step()
    assert p.to_local().tolist() == [-3] * 3


def test_a_partial_gradient_is_summed():
    on_ranks(2, _step_with_summands)


def _cut_columns():
    for columns, is_narrow in ((768, True), (767, False), (600, False)):
        values = torch.randn(8, columns, generator=torch.Generator().manual_seed(0))
        many = schuss.AdamW([("w", on_mesh(values.clone(), 1))], state_dtype="int8")
        one = schuss.AdamW([("w", Parameter(values))], state_dtype="int8" if is_narrow else "fp32")
        for opt in (one, many):
            take_steps(opt, range(2))
        assert_same_bits(everything(many), everything(one))


def test_rows_keep_8_bit_state_exactly_when_all_ranks_cut_them_between_blocks():
    on_ranks(3, _cut_columns)


def _count_gathers():
    for layers in (1, 5):
        params = [on_mesh(torch.ones(4, 4), 0) for _ in range(layers)]
        opt = schuss.AdamW([(f"p{i}", p) for i, p in enumerate(params)], max_grad_norm=1.0)
        take_steps(opt, [0])
        give_gradients(opt, 1)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            opt.step()
        assert sum(event.name.startswith("c10d::") for event in profile.events()) == 1


def test_a_clipped_step_takes_one_collective_whatever_the_number_of_tensors():
    on_ranks(2, _count_gathers)


def _switch_modes():
    (_, one), (_, many) = (run(kind, rule="adamwschedulefree") for kind in ("one", "zero"))
    for opt in (one, many):
        opt.train()
        take_steps(opt, range(3))
        opt.eval()
    assert_same_bits(everything(many), everything(one))
    assert_same_bits(many.plain_state_dict()["state"], one.plain_state_dict()["state"])


def test_zero_gathers_the_weights_that_eval_moves():
    on_ranks(3, _switch_modes)


def test_without_a_process_group_one_process_has_the_only_share(device):
    (_, one), (_, alone) = (run(kind, device=device) for kind in ("one", "reduce"))
    for opt in (one, alone):
        take_steps(opt, range(2))
    assert_same_bits(everything(alone), everything(one))
