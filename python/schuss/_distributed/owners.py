"""Which rank works on which matrix. Every rank comes to the same answer by itself."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor, nn

from schuss import _engine
from schuss._step.driver import Group, owned_keys

Team = tuple[tuple[int, ...], ...]  # for each dimension of a mesh, the ranks that this one has along it


@dataclass(frozen=True)
class Matrix:
    """A parameter of a matrix rule, and the ranks that could work on it."""

    param: Tensor
    team: Team
    work: float
    keeps_state: bool
    turn: int  # 0 for the constructor's groups, and counting up for those added since


@dataclass(frozen=True)
class Ownership:
    matrix: Matrix
    owner: int


def owned_state(param: Tensor, group: Group, rule: str) -> set[str]:
    """The names of the state that only the parameter's owner keeps."""
    if not _engine.is_matrix_rule(group, rule):
        return set()
    return owned_keys(_engine.state_specs(group, rule, "float32", param.shape))


def assign(matrices: Iterable[Matrix], earlier: dict[Tensor, Ownership]) -> dict[Tensor, Ownership]:
    """The largest work goes first, each to the rank that has least. A matrix that has an owner keeps it.

    Groups that were added later come later, so that a resumed run finds the owners that it had.
    """
    assigned: dict[Tensor, Ownership] = {}
    loads: dict[Team, list[float]] = {}

    def owner_of(matrix: Matrix) -> int | None:
        before = earlier.get(matrix.param)
        return before.owner if before and before.matrix.team == matrix.team else None

    def order(matrix: Matrix) -> tuple[bool, bool, int, float]:
        return owner_of(matrix) is None, not matrix.param.requires_grad, matrix.turn, -matrix.work

    for matrix in sorted(matrices, key=order):
        load = loads.setdefault(matrix.team, [0.0] * math.prod(map(len, matrix.team)))
        owner = owner_of(matrix)
        owner = load.index(min(load)) if owner is None else owner
        load[owner] += matrix.work * matrix.param.requires_grad or 1
        assigned[matrix.param] = Ownership(matrix, owner)
    return assigned


def averaged_by(wrapper: nn.parallel.DistributedDataParallel) -> list[Tensor]:
    """The parameters that have the same gradients on all of its ranks."""
    return [p for name, p in wrapper.module.named_parameters() if name not in wrapper.parameters_to_ignore]


Deed = Ownership  # Optimizers pickled by release 0.1.0 use this name.
