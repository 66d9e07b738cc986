"""Keeps torch's learning rate schedulers in step with the groups that schuss adds, drops or reorders."""

import gc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch.optim.lr_scheduler import LRScheduler

from schuss._step.driver import Group

# What torch's schedulers keep in each group, and in lists with an entry for each group.
_GROUP_RATES = ("lr", "initial_lr", "max_lr", "min_lr", "swa_lr")
_GROUP_MOMENTA = ("base_momentum", "max_momentum")
_RATE_LISTS = ("base_lrs", "max_lrs", "_last_lr")
_OTHER_LISTS = ("lr_lambdas", "min_lrs", "base_momentums", "max_momentums")


class Origin(NamedTuple):
    """The earlier group whose schedule a group follows, and the ratio of their learning rates."""

    group: int
    ratio: float = 1.0


def scheduled_like(group: Group, ratio: float) -> Group:
    """What puts a new group at the point of its schedule that `group` has reached."""
    rates = {key: group[key] * ratio for key in _GROUP_RATES if group.get(key) is not None}
    return rates | {key: group[key] for key in _GROUP_MOMENTA if key in group}


def follower(groups: list[Group]) -> Callable[[Sequence[Origin]], None]:
    """Call it before `groups` change, and its result afterwards, with the origin of each group.

    A scheduler raises once it has fewer entries than there are groups. An optimizer has no reference to its
    schedulers, so they are looked for among all objects.
    """
    lists: list[tuple[LRScheduler, str]] = []
    initial = [group.get("initial_lr") for group in groups]
    for found in gc.get_objects() if any(rate is not None for rate in initial) else ():
        if not issubclass(type(found), LRScheduler):
            continue
        is_ours = getattr(getattr(found, "optimizer", None), "param_groups", None) is groups
        if is_ours:
            # One that has loaded its state dict already describes the saved groups, but for its functions.
            is_loaded = getattr(found, "base_lrs", initial) != initial
            names = ("lr_lambdas",) if is_loaded else (*_RATE_LISTS, *_OTHER_LISTS)
            lists += [(found, name) for name in names if len(getattr(found, name, ())) == len(groups)]

    def follow(origins: Sequence[Origin]) -> None:
        for scheduler, name in lists:
            old: list[Any] = getattr(scheduler, name)
            is_rate = name in _RATE_LISTS
            setattr(
                scheduler,
                name,
                [old[i] * ratio if is_rate and ratio != 1 else old[i] for i, ratio in origins],
            )

    return follow
