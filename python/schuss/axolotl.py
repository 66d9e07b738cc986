"""A plugin that makes axolotl's trainers schuss ones. The manual is docs/pretraining-hosts.md."""

from typing import Any

from axolotl.integrations.base import BasePlugin
from pydantic import BaseModel

from schuss import hf

__all__ = ["SchussPlugin"]

# axolotl makes groups of its own for these, in the method that schuss replaces.
_GROUPING = ("loraplus_lr_ratio", "embedding_lr", "embedding_lr_scale", "lr_groups")


class _Arguments(BaseModel):
    schuss_recipe: dict[str, Any] | str | None = None


class SchussPlugin(BasePlugin):
    """Named under `plugins`. The key `schuss_recipe` holds a recipe or its path."""

    def get_input_args(self) -> str:
        return f"{__name__}.{_Arguments.__name__}"

    def post_trainer_create(self, cfg: Any, trainer: Any) -> None:
        """By now axolotl and other plugins have chosen the trainer's class."""
        for key in _GROUPING:
            if cfg.get(key) is not None:
                raise ValueError(
                    f"'{key}' belongs to axolotl's own optimizer. Take it out, and give those parameters an "
                    "'lr' or 'lr_mult' among the 'groups' of schuss_recipe."
                )
        if trainer.optimizer_cls_and_kwargs is not None:
            raise ValueError(
                f"'optimizer' is {cfg.optimizer}, which axolotl builds itself. Make it adamw_torch, and give "
                "schuss_recipe the 'rule' and its options."
            )
        stock: type = type(trainer)
        trainer.__class__ = hf._combined(stock)
        trainer._init_schuss(cfg.get("schuss_recipe"))
