"""`share_norm`, and `shard` over a process group. Functions with an underscore run on every rank."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
from torch.nn import Parameter

import schuss
from ranks import everything, gpt, on_ranks, take_steps
from support import assert_same_bits


def _marked(squares, **marks):
    p = Parameter(torch.zeros(4))
    p.grad = torch.full((4,), math.sqrt(squares / 4))
    vars(p).update(marks)
    return p


def _count_like_megatron():
    rank = dist.get_rank()
    pairs, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
    across, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])

    def norm(groups, group, **roles):
        opt = schuss.SGD(groups, max_grad_norm=1.0)
        opt.share_norm(group, **roles)
        copy.deepcopy(opt).step()
        opt.step()
        assert all(p.ne(0).all() for group in opt.param_groups for p in group["params"])
        return opt.metrics()["total_grad_norm"]

    # Two stages of two tensor-parallel ranks: slices of 4 and 5, a duplicate of 16, a tied embedding of 144.
    embedding = _marked(72, tensor_model_parallel=True, shared=rank >= 2)
    first_stage = [_marked(4 + rank, tensor_model_parallel=True), _marked(16)]
    params = [embedding, *(first_stage if rank < 2 else [])]
    assert norm(params, dist.group.WORLD, tensor_parallel=pairs) == pytest.approx(13)

    # Dense weights of 9 on all ranks, and experts of 16 and 144 that each have two replicas.
    def mixture(dense, experts):
        expert = _marked(144 if rank % 2 else 16, allreduce=False)
        return [{"params": [_marked(9)], "shard": dense}, {"params": [expert], "shard": experts}]

    for group in (pairs, dist.group.WORLD):
        assert norm(mixture(True, across), group, expert_parallel=pairs) == pytest.approx(13)
    assert norm(mixture(False, False), pairs, expert_parallel=pairs) == pytest.approx(13)
    with pytest.raises(ValueError, match="parameter 1 differs between the ranks"):
        norm(mixture(True, True), pairs, expert_parallel=pairs)

    # Prodigy's sums count each tensor once too: a slice on each rank, and a duplicate.
    def estimate(numbers, group=None):
        params = [_marked(1 + number, tensor_model_parallel=number < 4) for number in numbers]
        opt = schuss.Prodigy(params)
        if group:
            opt.share_norm(group, tensor_parallel=group)
        for step in range(6):
            for number, p in zip(numbers, params, strict=True):
                p.grad *= -1 if number == step else 1
            opt.step()
        return opt.metrics()["d"]

    assert estimate([rank, 9], dist.group.WORLD) == pytest.approx(estimate([0, 1, 2, 3, 9]), rel=1e-12)
    assert estimate([rank, 9]) != pytest.approx(estimate([0, 1, 2, 3, 9]), rel=1e-3)


def test_duplicates_shared_embeddings_and_experts_count_once():
    on_ranks(4, _count_like_megatron)


def _shard_over_a_subgroup():
    pairs, _ = dist.new_subgroups(2)
    model = gpt()
    many = schuss.build(model, {"groups": [{"role": "bias", "weight_decay": 0}]}, shard=pairs)
    one = schuss.build(gpt(), {"groups": [{"role": "bias", "weight_decay": 0}]})
    assert schuss.plan(model, shard=pairs) == schuss.plan(model, shard=True)
    for opt in (one, many):
        take_steps(opt, [dist.get_rank() // 2])
    assert_same_bits(everything(many, pairs), everything(one))
    assert many.state[model.tokens.weight]["exp_avg"].to_local().shape == (128, 40)
    assert [group["shard"] for group in [many.defaults, *many.param_groups]] == [True] * 3


def test_shard_takes_a_process_group_and_keeps_it_out_of_the_groups():
    on_ranks(4, _shard_over_a_subgroup)
