"""A fused optimizer engine for training language models, with a drop-in PyTorch front end."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from schuss._build import build as build
    from schuss._checkpoint.storage import load_checkpoint as load_checkpoint
    from schuss._checkpoint.storage import save_checkpoint as save_checkpoint
    from schuss._distributed.collectives import any_nonfinite as any_nonfinite
    from schuss._plan import plan as plan
    from schuss._recipe import Recipe as Recipe
    from schuss._rules.check import check_rule as check_rule
    from schuss._rules.classes import SGD as SGD
    from schuss._rules.classes import Adafactor as Adafactor
    from schuss._rules.classes import Adam as Adam
    from schuss._rules.classes import AdamW as AdamW
    from schuss._rules.classes import AdamWScheduleFree as AdamWScheduleFree
    from schuss._rules.classes import Lamb as Lamb
    from schuss._rules.classes import Lion as Lion
    from schuss._rules.classes import SGDScheduleFree as SGDScheduleFree
    from schuss._rules.classes import SophiaG as SophiaG
    from schuss._rules.matrix_classes import Dion as Dion
    from schuss._rules.matrix_classes import Dion2 as Dion2
    from schuss._rules.matrix_classes import GaLoreAdafactor as GaLoreAdafactor
    from schuss._rules.matrix_classes import GaLoreAdamW as GaLoreAdamW
    from schuss._rules.matrix_classes import Muon as Muon
    from schuss._rules.matrix_classes import NorMuon as NorMuon
    from schuss._rules.matrix_classes import Shampoo as Shampoo
    from schuss._rules.matrix_classes import Soap as Soap
    from schuss._rules.package_classes import AdEMAMix as AdEMAMix
    from schuss._rules.package_classes import Prodigy as Prodigy
    from schuss._rules.package_classes import RAdamScheduleFree as RAdamScheduleFree
    from schuss._rules.package_classes import StableAdamW as StableAdamW
    from schuss._rules.torch_classes import ASGD as ASGD
    from schuss._rules.torch_classes import Adadelta as Adadelta
    from schuss._rules.torch_classes import Adagrad as Adagrad
    from schuss._rules.torch_classes import Adamax as Adamax
    from schuss._rules.torch_classes import NAdam as NAdam
    from schuss._rules.torch_classes import RAdam as RAdam
    from schuss._rules.torch_classes import RMSprop as RMSprop
    from schuss._rules.torch_classes import Rprop as Rprop
    from schuss._rules.user_matrix import matrix_rule as matrix_rule
    from schuss._rules.user_pointwise import rule as rule
    from schuss._step.optimizer import Optimizer as Optimizer
    from schuss.dialects import load_recipe as load_recipe

    __version__: str

# Each name is imported at first use, so that the command line starts without torch.
_HOMES = {
    "Adadelta": "_rules.torch_classes",
    "Adafactor": "_rules.classes",
    "Adagrad": "_rules.torch_classes",
    "Adam": "_rules.classes",
    "Adamax": "_rules.torch_classes",
    "AdamW": "_rules.classes",
    "AdamWScheduleFree": "_rules.classes",
    "AdEMAMix": "_rules.package_classes",
    "ASGD": "_rules.torch_classes",
    "Dion": "_rules.matrix_classes",
    "Dion2": "_rules.matrix_classes",
    "GaLoreAdafactor": "_rules.matrix_classes",
    "GaLoreAdamW": "_rules.matrix_classes",
    "Lamb": "_rules.classes",
    "Lion": "_rules.classes",
    "Muon": "_rules.matrix_classes",
    "NAdam": "_rules.torch_classes",
    "NorMuon": "_rules.matrix_classes",
    "Optimizer": "_step.optimizer",
    "Prodigy": "_rules.package_classes",
    "RAdam": "_rules.torch_classes",
    "RAdamScheduleFree": "_rules.package_classes",
    "Recipe": "_recipe",
    "RMSprop": "_rules.torch_classes",
    "Rprop": "_rules.torch_classes",
    "SGD": "_rules.classes",
    "SGDScheduleFree": "_rules.classes",
    "Shampoo": "_rules.matrix_classes",
    "Soap": "_rules.matrix_classes",
    "SophiaG": "_rules.classes",
    "StableAdamW": "_rules.package_classes",
    "any_nonfinite": "_distributed.collectives",
    "build": "_build",
    "check_rule": "_rules.check",
    "load_checkpoint": "_checkpoint.storage",
    "load_recipe": "dialects",
    "matrix_rule": "_rules.user_matrix",
    "plan": "_plan",
    "rule": "_rules.user_pointwise",
    "save_checkpoint": "_checkpoint.storage",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("schuss._engine").version()
    if name in ("LBFGS", "SparseAdam"):
        raise AttributeError(
            f"schuss has no {name}, which does not fit a fused step. Use torch.optim.{name}."
        )
    if name not in _HOMES:
        raise AttributeError(f"module 'schuss' has no attribute '{name}'")
    return getattr(import_module(f"schuss.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
