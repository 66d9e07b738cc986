"""Every DTensor placement gives the run of one process, or is refused. Functions with an underscore run on
every rank."""

import pytest
import torch
import torch.distributed as dist
from matrix_ranks import take_exact_steps
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import schuss
from ranks import mesh_of, on_ranks, placed_like, take_steps, whole
from support import assert_same_bits

ROWS, COLUMNS = _StridedShard(0, split_factor=2), _StridedShard(1, split_factor=2)
# A shape, a mesh and placements.
STRIDED = {
    "packed_colwise": ((16, 6), (4,), [ROWS]),
    "packed_rowwise": ((5, 16), (4,), [_StridedShard(-1, split_factor=2)]),
    "uneven": ((13, 6), (2, 2), [Replicate(), _StridedShard(0, split_factor=3)]),
    "fsdp_over_colwise": ((8, 5), (2, 2), [ROWS, Shard(0)]),
    "fsdp_over_packed_rowwise": ((6, 8), (2, 2), [Shard(0), COLUMNS]),
    "within_shards": ((16, 5), (2, 2), [Shard(0), ROWS]),
    "both_ways": ((8, 12), (2, 2), [ROWS, COLUMNS]),
    "experts": ((2, 8, 5), (2, 2), [Shard(0), COLUMNS]),
}
RULES = {
    "adamw": {"dtype": torch.bfloat16},
    "lamb": {},
    "adafactor": {"relative_step": False},
    "muon": {"ns_dtype": "fp32", "flatten": False},
    "soap": {"precondition_frequency": 2, "flatten": False},
}


def run(rule, layouts, *, sharded, dtype=torch.float32, seed=0, **options):
    generator, model = torch.Generator().manual_seed(seed), nn.ParameterDict()
    for name, (shape, mesh, placements) in layouts.items():
        values = torch.randn(shape, generator=generator).to(dtype)
        model[name] = (
            distribute_tensor(values, mesh_of(mesh), placements, src_data_rank=None) if sharded else values
        )
    return model, schuss.Optimizer(model.named_parameters(), rule, lr=0.01, **options)


def outcome(model, opt):
    return {name: whole(p) for name, p in model.items()}, opt.full_state_dict()["state"]


def _strided_shards_train_and_resume_as_one_process(folder, product):
    cases = list(product(RULES, ("own", "whole", "torch", "folder", "folder, into one process")))
    for rule, half in product(RULES, (0, 1)):
        options = {"layouts": dict(list(STRIDED.items())[half::2]), **RULES[rule]}
        one, many = (run(rule, sharded=sharded, **options) for sharded in (False, True))
        for _, opt in (one, many):
            take_exact_steps(opt, range(3))
        expected = outcome(*many)
        torch.testing.assert_close(expected, outcome(*one), msg=f"{rule}: {{}}".format)
        torch.testing.assert_close(*(opt.plain_state_dict()["state"] for _, opt in (many, one)))

        full = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        for way in (way for its_rule, way in cases if its_rule == rule):
            model, opt = run(rule, sharded="one process" not in way, seed=1, **options)
            if "folder" in way:
                schuss.save_checkpoint(folder / rule, *many)
                schuss.load_checkpoint(folder / rule, model, opt)
                assert_same_bits(outcome(model, opt)[0], expected[0])
            elif way == "torch":
                set_optimizer_state_dict(
                    model, opt, get_optimizer_state_dict(*many, options=full), options=full
                )
            else:
                opt.load_state_dict(many[1].state_dict() if way == "own" else many[1].full_state_dict())
            assert_same_bits(opt.full_state_dict()["state"], expected[1])


def _8_bit_blocks_never_span_two_runs():
    # Every rank has 256 columns of the second, but in two runs of 128.
    layouts = {"blocks": ((4, 2048), (4,), [COLUMNS]), "halves": ((4, 1024), (4,), [COLUMNS])}
    one, many = (run("adamw", layouts, sharded=sharded, state_dtype="int8") for sharded in (False, True))
    take_steps(one[1], range(2))
    many[1].load_state_dict(one[1].state_dict())
    found = many[1].full_state_dict()["state"]
    assert_same_bits(found[0], one[1].state_dict()["state"][0])
    assert_same_bits(found[1], one[1].plain_state_dict()["state"][1])


def _a_strided_shard_that_is_cut_again_takes_only_what_needs_no_whole():
    layouts = {"w": ((16, 5), (2, 2), [ROWS, ROWS])}
    (one_model, one), (model, opt) = (run("lamb", layouts, sharded=sharded) for sharded in (False, True))
    for each in (one, opt):
        take_steps(each, range(2))
    torch.testing.assert_close(model["w"].to_local(), placed_like(one_model["w"].data, model["w"]).to_local())
    opt.load_state_dict(opt.state_dict())
    muon = run("muon", layouts, sharded=True)[1]
    for refused in (opt.full_state_dict, lambda: opt.load_state_dict(one.state_dict()), muon.step):
        with pytest.raises(ValueError, match="cut a _StridedShard again"):
            refused()


def _other_layouts_are_refused_by_name():
    def step(values, mesh, placement, rule="adamw", **layout):
        p = nn.Parameter(DTensor.from_local(values, mesh, [placement], **layout))
        p.grad = torch.ones_like(p)
        schuss.Optimizer([("w", p)], rule).step()

    line = mesh_of((4,))
    with pytest.raises(ValueError, match=r'"w" .* placement Partial, so this rank holds only a summand'):
        step(torch.ones(2, 2), line, Partial())
    with pytest.raises(ValueError, match=r'"w" has shape \([13], 2\), .* give it \(2, 2\)'):
        step(torch.ones(1 + dist.get_rank() % 2 * 2, 2), line, Shard(0), shape=(8, 2), stride=(2, 1))
    with pytest.raises(
        ValueError, match=r'"w" is sharded over a DeviceMesh that lists the ranks \[0, 2, 1, 3\]'
    ):
        step(torch.ones(2, 2), DeviceMesh("cpu", [0, 2, 1, 3]), Shard(0), "muon")


def _on_4_ranks(folder, product):
    _strided_shards_train_and_resume_as_one_process(folder, product)
    _8_bit_blocks_never_span_two_runs()
    _a_strided_shard_that_is_cut_again_takes_only_what_needs_no_whole()
    _other_layouts_are_refused_by_name()


def test_every_placement_gives_the_run_of_one_process_or_is_refused_by_name(tmp_path, product):
    on_ranks(4, _on_4_ranks, tmp_path, product)
