"""A fused optimizer engine for training language models, with a drop-in PyTorch front end."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from schuss._build import build as build
    from schuss._classes import SGD as SGD
    from schuss._classes import Adafactor as Adafactor
    from schuss._classes import Adam as Adam
    from schuss._classes import AdamW as AdamW
    from schuss._classes import AdamWScheduleFree as AdamWScheduleFree
    from schuss._classes import Lamb as Lamb
    from schuss._classes import Lion as Lion
    from schuss._classes import SGDScheduleFree as SGDScheduleFree
    from schuss._classes import SophiaG as SophiaG
    from schuss._distributed.collectives import any_nonfinite as any_nonfinite
    from schuss._distributed.storage import load_checkpoint as load_checkpoint
    from schuss._distributed.storage import save_checkpoint as save_checkpoint
    from schuss._matrix_classes import Dion as Dion
    from schuss._matrix_classes import GaLoreAdafactor as GaLoreAdafactor
    from schuss._matrix_classes import GaLoreAdamW as GaLoreAdamW
    from schuss._matrix_classes import Muon as Muon
    from schuss._matrix_classes import NorMuon as NorMuon
    from schuss._matrix_classes import Shampoo as Shampoo
    from schuss._matrix_classes import Soap as Soap
    from schuss._optimizer import Optimizer as Optimizer
    from schuss._plan import plan as plan
    from schuss._recipe import Recipe as Recipe
    from schuss.dialects import load_recipe as load_recipe

# Each name is imported at first use, so that the command line starts without torch.
_HOMES = {
    "Adafactor": "_classes",
    "Adam": "_classes",
    "AdamW": "_classes",
    "AdamWScheduleFree": "_classes",
    "Dion": "_matrix_classes",
    "GaLoreAdafactor": "_matrix_classes",
    "GaLoreAdamW": "_matrix_classes",
    "Lamb": "_classes",
    "Lion": "_classes",
    "Muon": "_matrix_classes",
    "NorMuon": "_matrix_classes",
    "Optimizer": "_optimizer",
    "Recipe": "_recipe",
    "SGD": "_classes",
    "SGDScheduleFree": "_classes",
    "Shampoo": "_matrix_classes",
    "Soap": "_matrix_classes",
    "SophiaG": "_classes",
    "any_nonfinite": "_distributed.collectives",
    "build": "_build",
    "load_checkpoint": "_distributed.storage",
    "load_recipe": "dialects",
    "plan": "_plan",
    "save_checkpoint": "_distributed.storage",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'schuss' has no attribute '{name}'")
    return getattr(import_module(f"schuss.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
