"""Small runs for the tests of saving and loading."""

import warnings
from contextlib import contextmanager

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict


def layer(dtype=torch.float32):
    """Its matrix is just large enough for 8-bit state."""
    torch.manual_seed(0)
    return torch.nn.Linear(64, 64, dtype=dtype)


def train(opt, steps, scheduler=None):
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for p in (p for group in opt.param_groups for p in group["params"]):
            p.grad = torch.randn(p.shape, generator=generator, dtype=torch.float32, device="cpu").to(p.dtype)
        opt.step()
        opt.zero_grad()
        if scheduler:
            scheduler.step()
    return opt


def through_dcp(folder, model, saver, loader, partial=False):
    """Both optimizers train `model`."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is .* uninitialized")
        dcp.save(get_optimizer_state_dict(model, saver), checkpoint_id=folder)
        room = get_optimizer_state_dict(model, loader)
        dcp.load(room, checkpoint_id=folder, planner=dcp.DefaultLoadPlanner(allow_partial_load=partial))
    set_optimizer_state_dict(model, loader, room)
    return loader


@contextmanager
def warnings_of_schuss():
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(w.message) for w in caught if str(w.message).startswith("schuss")]
