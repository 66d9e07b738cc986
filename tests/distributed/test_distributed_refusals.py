"""What ranks refuse, all together. Functions with an underscore run on every rank."""

import pytest
import torch
import torch.distributed as dist
from torch.nn import Parameter

import schuss
from ranks import on_ranks, run, take_steps


def _disagree():
    is_odd = dist.get_rank() == 3

    def step(params, **options):
        opt = schuss.AdamW(params, **options)
        take_steps(opt, [0])

    a = ("a", Parameter(torch.ones(8)))
    with pytest.raises(ValueError, match=r'rank 0 has parameter "b" .*\(4,\).* rank 3 has .*\(5,\)'):
        step([a, ("b", Parameter(torch.ones(4 + is_odd)))], shard=True)
    with pytest.raises(ValueError, match="rank 3 has no further parameter"):
        step([a, ("b", Parameter(torch.ones(4)))][: 2 - is_odd], shard=True)
    with pytest.raises(ValueError, match="rank 0 has a 'max_grad_norm' where rank 3 has no"):
        step([a], shard=True, max_grad_norm=None if is_odd else 1.0)
    assert a[1].eq(1).all()

    # On a 2x2 mesh, rank 0 shares no group with rank 3, and has to hear of it too.
    model, opt = run("hsdp")
    model.gain.requires_grad_(not is_odd)
    with pytest.raises(ValueError, match=r'rank 3 has parameter "gain" \(frozen'):
        take_steps(opt, [0])


def test_ranks_that_disagree_all_get_an_error_at_the_start():
    on_ranks(4, _disagree)


def _refuse():
    with pytest.raises(ValueError, match="'shard'"):
        take_steps(run("fsdp", shard=True)[1], [0])
    with pytest.raises(TypeError, match="process groups"):
        run("one")[1].share_norm([0, 1])


def test_what_cannot_go_together_is_refused_by_name():
    on_ranks(2, _refuse)
    with pytest.raises(ValueError, match=r"'reduce_grads'.*Set 'shard'"):
        run("one", reduce_grads=True, shard=False)
