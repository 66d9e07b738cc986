"""The classes of torch.optim that configs name and that are a rule of the same name, with its defaults."""

from schuss._recipe import rule_defaults
from schuss.dialects._section import Options

TORCH_RULES = ("Adadelta", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop")


def torch_rule(name: str) -> Options:
    """Without `lr`, for which each dialect has its own keys."""
    rule = name.lower()
    return {"rule": rule} | {key: value for key, value in rule_defaults(rule).items() if key != "lr"}
