"""Importing this adds optimizers such as "schuss-adamw" to timm. The manual is docs/pretraining-hosts.md."""

from dataclasses import replace

from timm.optim._optim_factory import default_registry

import schuss

_CLASSES = {
    "Adadelta": ("adadelta",),
    "Adagrad": ("adagrad",),
    "Adam": ("adam",),
    "Adamax": ("adamax",),
    "AdamW": ("adamw", "cadamw"),
    "Lion": ("lion", "clion"),
    "NAdam": ("nadam",),
    "RAdam": ("radam", "radamw"),
    "RMSprop": ("rmsprop",),
    "SGD": ("sgd", "momentum", "nesterov"),
}

# Each keeps the defaults that timm gives its namesake. timm would split a name at an underscore.
for _class, _names in _CLASSES.items():
    for _name in _names:
        _info = default_registry.get_optimizer_info(_name)
        default_registry.register(replace(_info, name=f"schuss-{_name}", opt_class=getattr(schuss, _class)))
