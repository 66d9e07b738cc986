"""Ranks run random backward passes, and the overlapped reduction still gives the mean of their gradients."""

import contextlib
import random
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.nn import Parameter
from torch.utils.checkpoint import checkpoint

import schuss
from ranks import on_ranks, small_buckets

KEEP, FREE = "overlap", "overlap_and_free"
SHAPES = [(), (1,), (0, 4), (5,), (7, 3), (2, 9, 4), (40, 6), (3, 2)]


def random_passes(rng, may_differ):
    """Of one rank in one step: whether each is under no_sync, and its terms with their checkpointing."""
    return [
        (
            rng.random() < 0.3,
            [
                (number, rng.randint(-9, 9), rng.choice((None, None, False, True)))
                for number in rng.choices(range(len(SHAPES)), k=rng.randint(1, 10))
            ],
        )
        for _ in range(rng.randint(0, 3) if may_differ else 1)
    ]


def pattern(number):
    return torch.arange(torch.Size(SHAPES[number]).numel()).view(SHAPES[number]) % 7 - 3


def run_pass(params, terms):
    loss = torch.zeros((), requires_grad=True)
    for number, factor, reentrant in terms:

        def add(loss, number=number, factor=factor):
            return loss + factor * (params[number] * pattern(number)).sum()

        loss = add(loss) if reentrant is None else checkpoint(add, loss, use_reentrant=reentrant)
    loss.backward()


def _follow_random_histories(seeds):
    """All numbers are small multiples of a quarter, so that every order of summing gives the same."""
    small_buckets(8)
    warnings.filterwarnings("ignore", "schuss: most gradients changed")
    world, rank = dist.get_world_size(), dist.get_rank()
    pair = dist.new_subgroups(2)[0]
    for seed in seeds:
        rng = random.Random(seed)
        params = [Parameter(torch.zeros(shape)) for shape in SHAPES]
        modes = rng.choice(([KEEP], [FREE], [KEEP, FREE, True]))
        modes = [rng.choice(modes) for _ in params]
        in_pairs = [seed % 2 and number % 3 == 0 for number in range(len(params))]  # as experts are
        groups = [
            {"params": [p], "reduce_grads": mode, "shard": pair if own else True}
            for p, mode, own in zip(params, modes, in_pairs, strict=True)
        ]
        opt = schuss.SGD(groups, lr=1, momentum=0.5, skip_sigma=1e9)
        twins = [Parameter(torch.zeros(shape, dtype=torch.float64)) for shape in SHAPES]
        reference = torch.optim.SGD(twins, lr=1, momentum=0.5)
        for step in range(4):
            may_differ = rng.random() < 0.7
            everyones = [random_passes(rng, may_differ) for _ in range(world)]
            for is_silent, terms in everyones[rank]:
                with opt.no_sync() if is_silent else contextlib.nullcontext():
                    run_pass(params, terms)
            opt.step(loss=1.0 if step % 2 else None)
            opt.zero_grad()
            for number, twin in enumerate(twins):
                sharers = everyones[rank // 2 * 2 :][:2] if in_pairs[number] else everyones
                factors = [f for own in sharers for _, terms in own for n, f, _ in terms if n == number]
                twin.grad = sum(factors) * pattern(number).double() / len(sharers) if factors else None
            reference.step()
            assert [p.tolist() for p in params] == [twin.tolist() for twin in twins], (seed, step)


# The first seeds draw each mode alone, and mixed modes with and without a second process group.
@pytest.mark.parametrize("seeds", [(0, 1, 5, 6), pytest.param(range(40), marks=pytest.mark.slow)], ids=str)
def test_ranks_with_any_gradients_in_any_order_and_any_number_of_passes_get_the_mean(seeds):
    on_ranks(4, _follow_random_histories, seeds)
