"""A user's rule under sharding."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel

import own_rules
import schuss
from ranks import on_ranks, run, take_steps, whole
from support import parameters_of


def sums_are_over_whole_tensors():
    own_rules.example("mars")
    for rule in (own_rules.stable_adam.__name__, "mars"):
        torch.manual_seed(0)
        _, alone = run("one", rule=rule, max_grad_norm=20.0)
        take_steps(alone, range(3))
        for kind in ("fsdp", "zero", "reduce", "tp"):
            torch.manual_seed(0)
            _, sharded = run(kind, rule=rule, max_grad_norm=20.0)
            take_steps(sharded, range(3))
            for p, expected in zip(parameters_of(sharded), parameters_of(alone), strict=True):
                torch.testing.assert_close(whole(p), expected.detach(), rtol=1e-6, atol=1e-7)


def rules_that_differ_are_refused():
    factor = 1 + dist.get_rank()

    @schuss.rule
    def by_rank(g, p, s, t):
        return factor * g

    for kind in ("fsdp", "zero"):
        _, opt = run(kind, rule="by_rank")
        with pytest.raises(ValueError, match=r"the ranks disagree: rank 0 has .*by_rank with the digest"):
            take_steps(opt, range(1))


def flat_pieces_have_no_ndim():
    model = FullyShardedDataParallel(
        torch.nn.Linear(4, 4), use_orig_params=True, device_id=torch.device("cpu")
    )
    with pytest.raises(ValueError, match="the rule 'mars' needs each tensor's shape"):
        schuss.Optimizer(model.parameters(), "mars")


def all_checks():
    sums_are_over_whole_tensors()
    rules_that_differ_are_refused()
    flat_pieces_have_no_ndim()


def test_sums_are_right_across_shards_and_ranks_with_other_rules_all_raise():
    on_ranks(2, all_checks)
