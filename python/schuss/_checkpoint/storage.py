"""Saves and resumes a run through torch.distributed.checkpoint, with any number of ranks.

Each save goes to a new folder. torch writes `.metadata` last, by renaming, so a folder that has it is whole.
"""

import os
import re
import shutil
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save

from schuss._checkpoint.entries import placed_like, room_for, with_contiguous_shards
from schuss._distributed.collectives import Axis, is_distributed, on_all_or_none
from schuss._model import Inventory
from schuss._step.driver import Group
from schuss._step.optimizer import Optimizer

_WHOLE = ".metadata"


def save_checkpoint(
    folder: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer,
    extra: Mapping[str, Any] | None = None,
    *,
    keep: int = 2,
) -> Path:
    """Adds a checkpoint to `folder`, which all ranks must see, and returns its path. Every rank calls it.

    Args:
        extra: Anything else that the run needs, such as its step. It should be the same on all ranks.
        keep: How many checkpoints stay. Older ones are removed once the new one is whole.
    """
    if not isinstance(keep, int) or keep < 1:
        raise ValueError(f"'keep' is {keep!r}. Keep at least one checkpoint.")
    names = _names(model, optimizer)
    saved = optimizer.state_dict()
    state, groups = saved.pop("state"), saved.pop("param_groups")
    groups = [{**group, "params": [names[index] for index in group["params"]]} for group in groups]
    content = {
        "model": with_contiguous_shards(get_model_state_dict(model)),
        "state": {names[index]: with_contiguous_shards(state[index]) for index in sorted(state)},
        # A tuple is stored as it is, where dicts and lists would be taken apart.
        "run": ({**saved, "param_groups": groups}, dict(extra or {})),
    }
    number = _first_rank_says(lambda: max(_saves(Path(folder)), default=0) + 1)
    path = Path(folder, f"save-{number:06d}")
    _quietly(save, content, path)
    _first_rank_says(lambda: _prune(Path(folder), keep))
    return path


def load_checkpoint(
    folder: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer, *, missing_ok: bool = False
) -> dict[str, Any]:
    """Loads the newest whole checkpoint in `folder`, or the one that `folder` is, and returns its `extra`.

    Args:
        missing_ok: If there is none, return an empty dict and leave the run to start afresh.
    """
    names = _names(model, optimizer)
    path = _first_rank_says(lambda: next(iter(_whole_saves(Path(folder))[::-1]), None))
    if path is None:
        if missing_ok:
            return {}
        raise FileNotFoundError(f"{folder} holds no whole checkpoint. To start afresh, pass missing_ok=True.")
    metadata = FileSystemReader(path).read_metadata()
    stored = {where: metadata.state_dict_metadata[key] for key, where in metadata.planner_data.items()}
    if ("run",) not in stored:
        raise ValueError(f"{path} was not written by save_checkpoint. Load it in the way that it was saved.")
    weights = get_model_state_dict(model)
    _check_weights(weights, stored, path)

    # The state is read as it was saved. Read into the live tensors, 8-bit codes would be cast like numbers.
    content: dict[str, Any] = {"state": _room_for_state(stored, optimizer, names), "run": None}
    _quietly(load, content, path)
    saved, extra = content["run"]
    everyone = [Axis()] if is_distributed() else []
    install = on_all_or_none(lambda: optimizer._loader({**saved, "state": content["state"]}, names), everyone)

    content = {"model": with_contiguous_shards(weights)}
    _quietly(load, content, path)
    set_model_state_dict(model, placed_like(content["model"], weights))
    optimizer._load(install)
    return dict(extra)


def _names(model: nn.Module, optimizer: Optimizer) -> list[str]:
    """The model's name for each of the optimizer's parameters."""
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"the optimizer is a {type(optimizer).__name__}. Pass one of schuss, unwrapped.")
    if optimizer._process_groups.norm is not None:
        raise ValueError(
            "after share_norm, ranks hold different tensors under the same names, which one checkpoint would "
            "mix up. Have each rank save its own state_dict()."
        )
    inventory = Inventory(model)
    known = {
        id(t): info.name for t, info in zip(inventory.tensors[::-1], inventory.described[::-1], strict=True)
    }
    groups: list[Group] = optimizer.param_groups
    names = [known.get(id(param), "") for group in groups for param in group["params"]]
    if "" in names:
        raise ValueError(f"parameter {names.index('')} of the optimizer is not the model's. Pass its model.")
    return names


def _check_weights(weights: Mapping[str, Any], stored: Mapping[tuple[str, ...], Any], path: Path) -> None:
    saved = {where[1]: getattr(entry, "size", None) for where, entry in stored.items() if where[0] == "model"}
    live = {name: weight.shape for name, weight in weights.items() if isinstance(weight, Tensor)}
    for name in [*live, *(name for name in saved if name not in weights)]:
        if name not in live or saved.get(name) != live[name]:
            there, here = (
                f"of shape {tuple(s[name] or ())}" if name in s else "missing" for s in (saved, live)
            )
            raise ValueError(f'"{name}" is {there} in {path}, but {here} in the model. Build the same model.')


def _room_for_state(
    stored: Mapping[tuple[str, ...], Any], optimizer: Optimizer, names: list[str]
) -> dict[str, dict[str, Any]]:
    groups, rule = optimizer.param_groups, optimizer._rule
    plan = optimizer._process_groups.rank_plan(groups, rule)
    placed = dict(zip(names, plan.parameters.values(), strict=True)) if plan else {}
    state: dict[str, dict[str, Any]] = {}
    outlines: dict[str, dict[str, Tensor]] = {}
    for name, key in (where[1:] for where in stored if where[0] == "state"):
        entry = stored["state", name, key]
        if isinstance(entry, TensorStorageMetadata):
            like = torch.empty(entry.size, dtype=entry.properties.dtype, device="meta")
            outlines.setdefault(name, {})[key] = like
        else:
            state.setdefault(name, {})[key] = None
    for name, outline in outlines.items():
        state.setdefault(name, {}).update(room_for(outline, placed.get(name), groups, rule))
    return state


def _saves(folder: Path) -> dict[int, Path]:
    found = ((re.fullmatch(r"save-(\d+)", path.name), path) for path in folder.glob("save-*/"))
    return dict(sorted((int(number[1]), path) for number, path in found if number))


def _whole_saves(folder: Path) -> list[Path]:
    return [path for path in (folder, *_saves(folder).values()) if (path / _WHOLE).is_file()]


def _prune(folder: Path, keep: int) -> None:
    kept = _whole_saves(folder)[-keep:]
    for path in _saves(folder).values():
        if path not in kept:
            (path / _WHOLE).unlink(missing_ok=True)
            shutil.rmtree(path)


def _first_rank_says(find: Callable[[], Any]) -> Any:
    """One rank looks at the folder, since another could see it a moment later, and changed."""
    if not is_distributed():
        return find()
    answer: list[Any] = [None]
    if dist.get_rank() == 0:
        try:
            answer = [find()]
        except OSError as error:
            answer = [error]
    dist.broadcast_object_list(answer)
    if isinstance(answer[0], OSError):
        raise answer[0]
    return answer[0]


def _quietly(operation: Callable[..., Any], content: dict[str, Any], path: Path) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is .* uninitialized")
        operation(content, checkpoint_id=path)
