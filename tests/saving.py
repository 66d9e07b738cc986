"""What the tests of checkpoints share, in one process and on ranks."""

import io

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import schuss


def through_a_file(saved, **options):
    file = io.BytesIO()
    torch.save(saved, file)
    return torch.load(io.BytesIO(file.getvalue()), **{"weights_only": True, **options})


def _as_torch_does(way, model, opt):
    options = StateDictOptions(flatten_optimizer_state_dict=way == "flat")
    keys = ("model_state_dict", "optim_state_dict")
    return dict(zip(keys, get_state_dict(model, opt, options=options), strict=True))


def save(way, folder, model, opt):
    """The way is "schuss", or torch.distributed.checkpoint as "torch" or "flat"."""
    if way == "schuss":
        schuss.save_checkpoint(folder, model, opt, {"step": 2})
    else:
        dcp.save(_as_torch_does(way, model, opt), checkpoint_id=folder)


def load(way, folder, model, opt):
    if way == "schuss":
        assert schuss.load_checkpoint(folder, model, opt) == {"step": 2}
        return
    dcp.load(content := _as_torch_does(way, model, opt), checkpoint_id=folder)
    set_state_dict(model, opt, **content)


def state_only(everything):
    """Leaves the weights out of what `ranks.everything` returns."""
    return {key: value for key, value in everything.items() if "/" in key}


class WithExtraState(torch.nn.Linear):
    def __init__(self, extra=None):
        super().__init__(2, 2)
        self.extra = extra

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, extra):
        self.extra = extra
