"""Whether the gradients that hooks see are those that the step would find."""

from collections.abc import Callable, Sequence

import torch.distributed as dist

from schuss._distributed.collectives import is_distributed
from schuss._distributed.dtensors import is_dtensor
from schuss._step import groups as _groups
from schuss._step.driver import Group


def check(groups: Sequence[Group], wants: Callable[[Group], bool], option: str, other_way: str) -> None:
    """FSDP2 calls hooks once it has averaged. DDP averages after them, and a pipeline scales after them.

    It waits for a step's first gradient, since accelerate shards a model after its optimizer is built."""
    if not is_distributed() or dist.get_world_size() == 1:
        return
    advice = f"Give the whole model to fully_shard, or {other_way}."
    for _, _, name in _groups.members(
        groups, lambda p, group: wants(group) and p.requires_grad and not is_dtensor(p)
    ):
        raise ValueError(
            f"{option} would use the gradient of {name} before DDP has averaged it. With several processes "
            f"it needs DTensors. {advice}"
        )
    meshes = (getattr(p, "device_mesh", None) for group in groups for p in group["params"])
    if not any(mesh is not None and mesh.size() == dist.get_world_size() for mesh in meshes):
        raise ValueError(
            f"{option} would use gradients that DDP or a pipeline has yet to average: no parameter's mesh "
            f"has all {dist.get_world_size()} ranks. {advice}"
        )
