"""Every rule that the engine names: the table of formulas, and then the matrix rules, which are not in it."""

from functools import partial

import pytest

import schuss
from pointwise_rules import ALIASES, RULES, Rule
from schuss import _engine

# Each goes to the rules that have it, so that a few steps on small matrices take every path.
_BRISK = {
    **{"lr": 0.01, "weight_decay": 0.1, "relative_step": False, "rank": 3, "rank_fraction": 0.5},
    **{
        "precondition_frequency": 2,
        "update_proj_gap": 3,
        "max_precond_dim": 40,
        "max_preconditioner_dim": 70,
    },
}


def _optimizer(name, params, **options):
    try:
        return schuss.Optimizer(params, name, **options)
    except ValueError as error:
        if "state_dtype" not in str(error):
            raise
    return schuss.Optimizer(params, name, **{**options, "state_dtype": "fp32"})


def _matrix_rule(name):
    options = {key: value for key, value in _BRISK.items() if _engine.is_option(name, key)}
    return Rule(name, partial(_optimizer, name), None, options)


_KNOWN = {*ALIASES, *(rule.name for rule in RULES)}
# The names for GaLore in 8 bits only preset options that the tests choose anyway.
MATRIX_RULES = [
    _matrix_rule(name) for name in _engine.rule_names() if name not in _KNOWN and "8bit" not in name
]
SUBJECTS = [*RULES, *MATRIX_RULES]

every_subject = pytest.mark.parametrize("rule", SUBJECTS, ids=str)


def shapes_for(rule):
    """Small, and with rows that end in a partial vector."""
    return [(5, 67), (9, 4), (6, 6), (1, 3)] if rule.formula is None else [(5, 67), (2, 3, 7), (37,), ()]
