"""`reduce_grads`: each rank gets its part of the mean gradient."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from schuss._distributed import buckets
from schuss._distributed.collectives import Axis
from schuss._distributed.rank_plan import PlacedParameter
from schuss._step.driver import Group, check_plain

Means = dict[int, Tensor | None]  # by the parameter's id(); None if no rank has a gradient


def cut_first(tensor: Tensor, placed: PlacedParameter) -> Tensor:
    """A view whose first dimension is the one that ZeRO cuts."""
    assert placed.local_shard is not None
    dim = placed.local_shard.cuts[0]
    return tensor.detach().movedim(dim, 0) if dim else tensor.detach()


def by_sharers(parameters: Iterable[PlacedParameter]) -> Iterable[tuple[Axis, list[PlacedParameter]]]:
    """Those under ZeRO, in sets that can share buckets."""
    sets: dict[tuple[Axis, object], list[PlacedParameter]] = defaultdict(list)
    for placed in parameters:
        if placed.sharers is not None:
            sets[placed.sharers, placed.seen].append(placed)
    return ((sharers, found) for (sharers, _), found in sets.items())


def new_mean(placed: PlacedParameter) -> Tensor:
    assert placed.local_shard is not None
    return placed.param.new_empty(placed.local_shard.shape, dtype=torch.float32)


def reduction_of(
    placed: PlacedParameter, grad: Tensor | None, mean: Tensor, accumulates: bool = False
) -> buckets.Reduction:
    whole = None if grad is None else cut_first(grad, placed)
    return buckets.Reduction(whole, cut_first(mean, placed), accumulates)


def checked(grad: Tensor | None, placed: PlacedParameter) -> Tensor | None:
    if grad is not None:
        check_plain(grad, f"the gradient of {placed.name}")
    return grad


def mean_gradients(parameters: Sequence[PlacedParameter], groups: Sequence[Group]) -> Means:
    """Averages gradients over the ranks. A missing one counts as zeros, unless all ranks lack it."""
    means: Means = dict.fromkeys(id(placed.param) for placed in parameters)
    for sharers, found in by_sharers(placed for placed in parameters if placed.param.requires_grad):
        sliced = []
        for placed, grad in _present_anywhere(found, groups, sharers):
            mean = means[id(placed.param)] = new_mean(placed)
            if placed.sharded_over:
                sliced.append((placed, reduction_of(placed, grad, mean)))
            else:
                own = mean.new_zeros(1) if grad is None else grad.detach().float().reshape(1)
                mean.copy_(sharers.gathered(own).mean())
        shapes = [cut_first(placed.param, placed).shape for placed, _ in sliced]
        device, in_flight = found[0].param.device, buckets.InFlight()
        scatter = buckets.ReduceScatter(shapes, sharers, device, in_flight, buckets.BUCKET_BYTES)
        for _, reduction in sliced:
            scatter.add(reduction)
        in_flight.wait()
    return means


def _present_anywhere(
    parameters: list[PlacedParameter], groups: Sequence[Group], sharers: Axis
) -> list[tuple[PlacedParameter, Tensor | None]]:
    """Those for which any rank has a gradient, each with this rank's."""
    grads = [_grad(placed, groups[placed.group]) for placed in parameters]
    has = torch.tensor([grad is not None for grad in grads], dtype=torch.int32, device="cpu")
    anywhere = has.to(parameters[0].param.device, non_blocking=True, copy=True)
    dist.all_reduce(anywhere, group=sharers.group)
    # Reading the answer would wait for the GPU, and a rank that has every gradient knows it.
    counts = (has if has.all() else anywhere).tolist()
    return [(placed, grad) for placed, grad, count in zip(parameters, grads, counts, strict=True) if count]


def _grad(placed: PlacedParameter, group: Group) -> Tensor | None:
    main = getattr(placed.param, "main_grad", None) if group.get("main_grad") else None
    return checked(placed.param.grad if main is None else main, placed)
