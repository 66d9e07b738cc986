"""Gives each caller of `state_dict()` what it needs for nothing to be lost, or refuses."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from schuss._checkpoint import foreign, fsdp1, full, unloaded
from schuss._checkpoint.callers import Caller, Purpose
from schuss._checkpoint.match_parameters import WHOLE_RUN
from schuss._distributed.collectives import all_ranks_arrive, is_distributed
from schuss._step.weights import create_all_state

if TYPE_CHECKING:
    from torch.distributed.checkpoint.state_dict import StateDictOptions

    from schuss._step.optimizer import Optimizer

# The first rank has written the weights by the time that it asks, so the others are normally waiting.
_SECONDS_TO_ARRIVE = 30


def prepare_for(caller: Caller, optimizer: Optimizer) -> None:
    """accelerate reads a sharded FSDP1 checkpoint into what a new optimizer gives, and runs no dummy step."""
    if caller.purpose is Purpose.FSDP1 and not any(optimizer.state.values()):
        create_all_state(optimizer)


def state_dict_for(caller: Caller, optimizer: Optimizer, own: dict[str, Any]) -> dict[str, Any]:
    """`own` is this rank's part."""
    is_for_fsdp1 = caller.purpose in (Purpose.FSDP1, Purpose.TORCH_GET, Purpose.TORCH_SET) or (
        caller.purpose is Purpose.UNKNOWN and not optimizer._consolidated
    )
    if is_for_fsdp1 and (plan := full.flat_plan(optimizer)):
        return fsdp1.for_optim_state_dict(own, plan)
    if caller.purpose is Purpose.TORCH_GET:
        return _for_torch(optimizer, own, caller.variables["options"])
    if caller.purpose is Purpose.TORCH_SET:
        saved, options = caller.variables["optim_state_dict"], caller.variables["info"]
        return full.template(optimizer, own, None if options.broadcast_from_rank0 else saved)
    if caller.purpose in (Purpose.OWN_PART, Purpose.FSDP1):
        return own
    # Only here, since torch.distributed.checkpoint would look for these names in older checkpoints.
    return foreign.with_torch_names(_for_saving(caller, optimizer, own))


def _for_saving(caller: Caller, optimizer: Optimizer, own: dict[str, Any]) -> dict[str, Any]:
    if whole := optimizer._consolidated:
        return {**own, "state": {key: dict(entries) for key, entries in whole.items()}}
    if caller.purpose is Purpose.UNKNOWN or not full.is_divided(optimizer):
        return own
    # Once the state is consolidated on another rank, this one's part will do only if it is not written.
    is_written = dist.get_rank() == 0 or caller.package == "transformers"
    if whole is not None and not (is_written and own["state"]):
        return own
    if caller.purpose is Purpose.SAVED_BY_FIRST_RANK and all_ranks_arrive(_SECONDS_TO_ARRIVE):
        # With save_on_each_node, the first rank of every machine writes.
        keeps = dist.get_rank() == 0 or os.environ.get("LOCAL_RANK") == "0"
        return full.gather(optimizer, own, keep=keeps)
    other_way = {"accelerate": "call save_state on every rank", "transformers": "use schuss.hf.Trainer"}
    raise ValueError(
        f"the optimizer's state is sharded, and {caller.package} would save only the first rank's part. Call "
        "consolidate_state_dict() on every rank before each save, or "
        f"{other_way.get(caller.package, 'use schuss.save_checkpoint')}."
    )


def consolidated(optimizer: Optimizer, to: int) -> dict[int, dict[str, Any]] | None:
    """None if every rank has all the state anyway: Lightning consolidates any optimizer that offers it."""
    ranks = dist.get_world_size() if is_distributed() else 1
    if not isinstance(to, int) or not 0 <= to < ranks:
        raise ValueError(f"'to' is {to!r}. Give a rank from 0 to {ranks - 1}.")
    if not full.is_divided(optimizer):
        return None
    whole = full.gather(optimizer, optimizer.state_dict(), keep=dist.get_rank() == to)
    return dict(whole["state"])


def _for_torch(
    optimizer: Optimizer, saved: dict[str, Any], options: StateDictOptions | None
) -> dict[str, Any]:
    if options and options.flatten_optimizer_state_dict:
        repeat_progress(saved)
    if not options or not options.full_state_dict:
        unloaded.remember(saved["state"])
        return saved
    if full.is_divided(optimizer):
        saved = full.gather(optimizer, saved, keep=not options.cpu_offload or dist.get_rank() == 0)
    return full.with_int32_remainders(saved)


def repeat_progress(saved: dict[str, Any]) -> None:
    """A flattened checkpoint lists a group's keys under each of its parameters. Once pipeline stages are cut
    elsewhere, any of them may be in a first group, where the progress of the run is looked for.

    An optimizer without a step is about to load. It asks for no more than every checkpoint has."""
    first, *others = saved["param_groups"]
    if any(entries.get("step", 0) > 0 for entries in saved["state"].values()):
        for group in others:
            group.update({key: first[key] for key in WHOLE_RUN if key in first})
