"""Refuses pairs of the options that say where and when a step runs. The engine judges all other options."""

from collections.abc import Sequence

from schuss._step.driver import Group

_REDUCED_EARLY = {
    "main_grad": "hooks do not see it being written. Set 'reduce_grads' to True",
    "capturable": "the ranks agree on the host on what is left to send. Set 'reduce_grads' to True",
}

# By an option: the options that no group may have beside it, each with the reason and the fix.
_IN_ANY_GROUP = {
    "offload": {"capturable": "a graph holds no CPU work. Leave one out"},
    "in_backward": dict.fromkeys(
        ("main_grad", "shard", "capturable"), "that needs whole steps. Leave it out"
    ),
}

# By an option and its value: those that the same group may not set to True.
_IN_ONE_GROUP = {
    ("offload", "overlap"): {
        "main_grad": "hooks do not see it being written. Set 'offload' to True",
        "in_backward": "that copies each gradient from its hook already. Set 'offload' to True",
        "reduce_grads": "the ranks would average the gradients only in the step. Set that to 'overlap' too",
    },
    ("reduce_grads", "overlap"): _REDUCED_EARLY,
    ("reduce_grads", "overlap_and_free"): _REDUCED_EARLY,
}


def check(groups: Sequence[Group]) -> None:
    for (option, value), reasons in _IN_ONE_GROUP.items():
        for other, reason in reasons.items():
            if any(group.get(option) == value and group.get(other) is True for group in groups):
                raise ValueError(f"{option}={value!r} cannot go with '{other}' set to True: {reason}.")
    for option, reasons in _IN_ANY_GROUP.items():
        for other, reason in reasons.items():
            if all(any(group.get(key) for group in groups) for key in (option, other)):
                raise ValueError(f"'{option}' cannot go with '{other}': {reason}.")
