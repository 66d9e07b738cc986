"""What the planner needs to know about each parameter of a torch model, whatever wraps it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias, TypeGuard

from torch import Tensor, nn

from schuss._attention_heads import head_counts

Model: TypeAlias = nn.Module | Iterable[nn.Module] | Iterable[tuple[str, Tensor]]

# The attributes under which FSDP, activation checkpointing and torch.compile keep what they wrap.
_WRAPPED = frozenset({"_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod"})
# These keep it under "module", a name that models also use for layers of their own.
_MODULE_WRAPPERS = frozenset({"DistributedDataParallel", "DataParallel", "Float16Module", "DeepSpeedEngine"})


class Described(NamedTuple):
    """One name of one parameter, as schuss::ParameterInfo holds it."""

    name: str
    shape: Sequence[int]
    dtype: str
    module_classes: tuple[str, ...]
    trainable: bool
    in_output_head: bool
    tied_to: int | None
    expert_group: str | None
    attention_heads: int = 0


def bare_names(names: Iterable[str]) -> list[str]:
    """Without what DDP, FSDP, activation checkpointing and torch.compile put into them."""
    parts = [[part for part in str(name).split(".") if part not in _WRAPPED] for name in names]
    while parts and all(len(name) > 1 and name[0] == "module" for name in parts):
        parts = [name[1:] for name in parts]
    return [".".join(name) for name in parts]


def _is_named(item: object) -> TypeGuard[tuple[str, Tensor]]:
    return isinstance(item, tuple) and len(item) == 2 and isinstance(item[1], Tensor)


@lru_cache(maxsize=1024)
def _class_names(kind: type) -> tuple[str, ...]:
    return tuple(base.__name__ for base in kind.__mro__[:-1])


class Inventory:
    """A model's parameters in its own order. A tied tensor stands once for each of its names."""

    def __init__(self, model: Model) -> None:
        self.tensors: list[Tensor] = []
        self.described: list[Described] = []
        self.replicators: list[nn.parallel.DistributedDataParallel] = []
        self._first_position: dict[int, int] = {}
        self._heads: set[int] = set()
        self._whole_shapes: dict[int, Sequence[int]] = {}

        items = [model] if isinstance(model, nn.Module) else list(model)
        self.modules = [item for item in items if isinstance(item, nn.Module)]
        names = iter(bare_names(item[0] for item in items if _is_named(item)))
        for position, item in enumerate(items):
            if isinstance(item, nn.Module):
                self._visit(item, f"{position}." if len(items) > 1 else "", (), in_head=False)
            elif _is_named(item):
                self._add(next(names), item[1], (), in_head=False)
            else:
                raise TypeError(
                    f"A recipe needs the names of parameters, but got a {type(item).__name__}. "
                    "Pass the model itself, or model.named_parameters()."
                )

    def find_attention_heads(self) -> None:
        counts = head_counts(self.modules)
        pairs = zip(self.described, self.tensors, strict=True)
        self.described = [info._replace(attention_heads=counts.get(id(p), 0)) for info, p in pairs]

    def is_under_fsdp2(self) -> bool:
        """Whether `fully_shard` has taken the whole model, and not just some of its layers."""
        kinds: list[type] = [type(module) for module in self.modules]
        return bool(kinds) and all("FSDPModule" in _class_names(kind) for kind in kinds)

    def _visit(self, module: nn.Module, prefix: str, owner: tuple[str, ...], *, in_head: bool) -> None:
        kind: type = type(module)
        classes = _class_names(kind)
        if hasattr(kind, "get_output_embeddings"):
            self._heads.add(id(module.get_output_embeddings()))  # type: ignore[operator]
        if "FullyShardedDataParallel" in classes:
            self._note_whole_shapes(module, prefix)
        if isinstance(module, nn.parallel.DistributedDataParallel):
            self.replicators.append(module)
        in_head = in_head or id(module) in self._heads
        # peft keeps an adapter beside the layer that it wraps. That of an embedding is a table too.
        if isinstance(adapted := module._modules.get("base_layer"), nn.Embedding):
            table: type = type(adapted)
            owner = _class_names(table)

        for name, tensor in module._parameters.items():
            if tensor is not None:
                self._add(prefix + name, tensor, owner or classes, in_head=in_head)
        for name, child in module._modules.items():
            if child is None:
                continue
            wrapped = name in _WRAPPED or (name == "module" and not _MODULE_WRAPPERS.isdisjoint(classes))
            # torch's parametrizations move a layer's weight into containers below the layer.
            inherited = owner or (classes if name == "parametrizations" else ())
            self._visit(child, prefix if wrapped else f"{prefix}{name}.", inherited, in_head=in_head)

    def _note_whole_shapes(self, wrapper: nn.Module, prefix: str) -> None:
        """FSDP1 shows each parameter as a flat piece, from which no role or `ndim` could be told."""
        flat = getattr(wrapper, "_flat_param", None)
        if flat is None:
            return
        if flat._params is None:
            raise ValueError(
                f"FSDP has merged the parameters of '{prefix[:-1] or 'the model'}' into one, "
                "so a recipe cannot tell them apart. Wrap it with use_orig_params=True."
            )
        self._whole_shapes.update(zip(map(id, flat._params), flat._shapes, strict=True))

    def _add(self, name: str, tensor: Tensor, classes: tuple[str, ...], *, in_head: bool) -> None:
        if nn.parameter.is_lazy(tensor):
            raise ValueError(
                f"'{name}' has no shape yet. Run the model once, so that its lazy layers get one."
            )
        first = self._first_position.setdefault(id(tensor), len(self.tensors))
        is_expert = not getattr(tensor, "allreduce", True)
        self.described.append(
            Described(
                name=name,
                shape=tuple(self._whole_shapes.get(id(tensor), getattr(tensor, "ds_shape", tensor.shape))),
                dtype=str(tensor.dtype).removeprefix("torch."),
                module_classes=classes,
                trainable=tensor.requires_grad,
                in_output_head=in_head,
                tied_to=first if first < len(self.tensors) else None,
                expert_group=getattr(tensor, "group_name", "experts") if is_expert else None,
            )
        )
        self.tensors.append(tensor)
