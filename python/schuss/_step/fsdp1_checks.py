"""Refuses what cannot work on the flat pieces of FSDP1, also where it happens to leave tensors whole."""

from schuss import _engine
from schuss._step.driver import Group
from schuss._step.groups import is_flattened

_MEASURING = ("max_grad_norm", "max_grad_norm_ratio", "skip_nonfinite")


def check(groups: list[Group], rule: str) -> None:
    flat = [group for group in groups if any(map(is_flattened, group["params"]))]
    for group in groups if flat else ():
        _check_placement_options(group)
    for group in flat:
        _check_needs_no_shape(group, rule)
        own = str(group.get("rule", rule))
        if _engine.rule_traits(own).global_sums and not any(map(group.get, _MEASURING)):
            raise ValueError(
                f"the rule '{own}' adds up over all tensors, and under FullyShardedDataParallel only the "
                "sums of clipping or skipping tell a rank which of them have a gradient. Set "
                "skip_nonfinite=True."
            )


def _check_placement_options(group: Group) -> None:
    instead = {
        "shard": "It shards the state itself, so leave that out",
        "offload": "Give it cpu_offload=CPUOffload(offload_params=True)",
        "in_backward": "Leave that out",
    }
    if key := next(filter(group.get, instead), None):
        key, fix = "reduce_grads" if group.get("reduce_grads") else key, instead[key]
        raise ValueError(f"'{key}' cannot go with FullyShardedDataParallel. {fix}, or use fully_shard.")


def _check_needs_no_shape(group: Group, rule: str) -> None:
    if group.get("hyperball"):
        what = "'hyperball'"
    elif str(group.get("state_dtype")).lower() == "int8":
        what = "8-bit state"
    elif _engine.is_matrix_rule(group, rule) or _engine.rule_traits(group.get("rule", rule)).reads_ndim:
        what = f"the rule '{group.get('rule', rule)}'"
    else:
        return
    raise ValueError(
        f"{what} needs each tensor's shape, but FullyShardedDataParallel shows the optimizer flat pieces. "
        "Shard the model with torch.distributed.fsdp.fully_shard."
    )
