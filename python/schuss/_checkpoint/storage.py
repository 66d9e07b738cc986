"""Saves and resumes a run through torch.distributed.checkpoint, with any number of ranks.

torch takes dicts and lists apart, and loads only the parts that it is asked for. A tuple it stores as it is,
so whatever is no weight or state tensor is saved in one.
"""

import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint._nested_dict import unflatten_state_dict
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_any

from schuss._checkpoint import folders, full, loading
from schuss._checkpoint.entries import placed_like, room_for, with_contiguous_shards
from schuss._checkpoint.formats import with_tensors_on_cpu
from schuss._distributed.collectives import Axis, is_distributed, on_all_or_none
from schuss._model import Inventory
from schuss._step.driver import Group
from schuss._step.optimizer import Optimizer

Where = tuple[Any, ...]  # the keys that lead to an item of a checkpoint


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
    if full.flat_plan(optimizer):  # torch saves only boxes, so each rank writes some of the tensors whole.
        world = Axis()
        saved = full.gather(optimizer, saved, keep=lambda index: index % world.size == world.rank)
    state, groups = saved.pop("state"), saved.pop("param_groups")
    groups = [{**group, "params": [names[index] for index in group["params"]]} for group in groups]
    weights, extra_state = _split(get_model_state_dict(model))
    split = {names[index]: _split(state[index]) for index in sorted(state)}
    content = {
        "model": with_contiguous_shards(weights),
        "state": {name: with_contiguous_shards(tensors) for name, (tensors, _) in split.items()},
        "model_objects": {name: (value,) for name, value in extra_state.items()},
        "state_objects": {name: (objects,) for name, (_, objects) in split.items() if objects},
        "run": ({**saved, "param_groups": with_tensors_on_cpu(groups)}, dict(extra or {})),
    }
    with folders.new_save(Path(folder), keep) as path:
        _quietly(save, content, path)
    return path


def load_checkpoint(
    folder: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer, *, missing_ok: bool = False
) -> dict[str, Any]:
    """Loads the newest whole checkpoint in `folder`, or the one that `folder` is, and returns its `extra`.

    If that checkpoint is damaged or does not fit, it raises a ValueError and changes nothing.

    Args:
        missing_ok: If there is none, return an empty dict and leave the run to start afresh.
    """
    names = _names(model, optimizer)
    path = folders.newest_save(Path(folder))
    if path is None:
        if missing_ok:
            return {}
        raise FileNotFoundError(f"{folder} holds no whole checkpoint. To start afresh, pass missing_ok=True.")
    metadata = folders.read_metadata(path)
    stored = {where: metadata.state_dict_metadata[key] for key, where in metadata.planner_data.items()}
    if ("run",) not in stored:
        raise ValueError(f"{path} was not written by save_checkpoint. Load it in the way that it was saved.")
    weights, extra_state = _split(get_model_state_dict(model))
    _check_model(weights, extra_state, stored, path)

    # The state is read as it was saved. Read into the live tensors, 8-bit codes would be cast like numbers.
    rooms = _room_for_state(stored, optimizer, names) | _room_for_objects(stored, extra_state)
    read = _read(rooms, path)
    (saved, extra), state = read["run"], read.get("state", {})
    for name, (objects,) in read.get("state_objects", {}).items():
        state.setdefault(name, {}).update(objects)
    extra_state |= read.get("model", {}) | {
        name: value for name, (value,) in read.get("model_objects", {}).items()
    }
    everyone = [Axis()] if is_distributed() else []
    install = on_all_or_none(lambda: loading.prepare(optimizer, {**saved, "state": state}, names), everyone)

    content = {"model": with_contiguous_shards(weights)}
    _quietly(load, content, path)
    _set_model(model, placed_like(content["model"], weights) | extra_state)
    loading.apply(optimizer, install)
    return dict(extra)


def _split(entries: Mapping[Any, Any]) -> tuple[dict[str, Any], dict[Any, Any]]:
    """The tensors, with whatever holds shards, and a copy on the CPU of the other objects. A module's extra
    state is an object even if it is a tensor, since its shape may change."""
    tensors, objects = {}, {}
    for key, value in entries.items():
        is_tensor = isinstance(value, Tensor) and isinstance(key, str) and not key.endswith("_extra_state")
        if is_tensor or tree_any(lambda leaf: isinstance(leaf, DTensor), value):
            tensors[key] = value
        else:
            objects[key] = with_tensors_on_cpu(value)
    return tensors, objects


def _set_model(model: nn.Module, content: dict[str, Any]) -> None:
    """Under DDP or torch.compile, torch would take an extra state of None for a missing one."""
    none: Any = object()

    def restore(_: nn.Module, state_dict: dict[str, Any], *__: Any) -> None:
        state_dict.update({key: None for key, value in state_dict.items() if value is none})

    with model.register_load_state_dict_pre_hook(restore):
        set_model_state_dict(model, {key: none if value is None else value for key, value in content.items()})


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


def _check_model(
    weights: Mapping[str, Any], objects: Mapping[str, Any], stored: Mapping[Where, Any], path: Path
) -> None:
    def described(name: str, shape: Any) -> str:
        return "present" if shape is None or name in objects else f"of shape {tuple(shape)}"

    saved = {
        where[1]: described(where[1], getattr(entry, "size", None) if len(where) == 2 else None)
        for where, entry in stored.items()
        if where[0] in ("model", "model_objects")
    }
    live = {
        name: described(name, getattr(value, "shape", None)) for name, value in {**weights, **objects}.items()
    }
    # Format 1 has no trace of an empty dict.
    empty = {name for name, value in objects.items() if isinstance(value, dict) and not value}
    for name in [*live, *saved]:
        there, here = saved.get(name, "missing"), live.get(name, "missing")
        if there != here and name not in empty:
            raise ValueError(f'"{name}" is {there} in {path}, but {here} in the model. Build the same model.')


def _key(where: Where) -> str:
    return ".".join(map(str, where))


def _read(rooms: Mapping[Where, Tensor | None], path: Path) -> dict[str, Any]:
    """Reads each tensor into its room, and each object in the place of None. Nests them as saved."""
    flat = {_key(where): room for where, room in rooms.items()}
    _quietly(load, flat, path)
    return unflatten_state_dict(flat, {_key(where): where for where in rooms})


def _empty(entry: Any, device: str) -> Tensor | None:
    if not isinstance(entry, TensorStorageMetadata):
        return None
    return torch.empty(entry.size, dtype=entry.properties.dtype, device=device)


def _room_for_objects(
    stored: Mapping[Where, Any], extra_state: Mapping[str, Any]
) -> dict[Where, Tensor | None]:
    """Format 1 has a module's extra state among the weights, taken apart."""
    return {
        where: _empty(entry, "cpu")
        for where, entry in stored.items()
        if where[0] != "state" and (where[0] != "model" or where[1] in extra_state)
    }


def _room_for_state(
    stored: Mapping[Where, Any], optimizer: Optimizer, names: list[str]
) -> dict[Where, Tensor | None]:
    groups, rule = optimizer.param_groups, optimizer._rule
    plan = optimizer._process_groups.rank_plan(groups, rule)
    placed = dict(zip(names, plan.parameters.values(), strict=True)) if plan else {}
    rooms = {where: _empty(entry, "meta") for where, entry in stored.items() if where[0] == "state"}
    tensors: dict[str, dict[Where, Tensor]] = {}
    for where, like in list(rooms.items()):
        if like is not None:
            tensors.setdefault(where[1], {})[where] = like
            del rooms[where]
    for name, likes in tensors.items():
        own = room_for(
            {_key(where[2:]): like for where, like in likes.items()}, placed.get(name), groups, rule
        )
        rooms |= {where: own[_key(where[2:])] for where in likes if _key(where[2:]) in own}
    return rooms


def _quietly(operation: Callable[..., Any], content: dict[str, Any], path: Path) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is .* uninitialized")
        operation(content, checkpoint_id=path)
