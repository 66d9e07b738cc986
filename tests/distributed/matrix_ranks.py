"""Small models under the matrix rules, cut among ranks in every way."""

import math
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import schuss
from ranks import everything, from_all_ranks, give_gradients, mesh_of
from support import assert_same_bits, parameters_of

RULES = {
    "muon": {"ns_dtype": "fp32"},
    "normuon": {"ns_dtype": "fp32"},
    "dion": {"rank_fraction": 0.5},
    "dion2": {"fraction": 0.5, "ns_dtype": "fp32"},
    "shampoo": {"precondition_frequency": 2, "max_preconditioner_dim": 8},
    "soap": {"precondition_frequency": 2},
    "galore_adamw": {"rank": 3, "update_proj_gap": 2},
    "galore_adafactor": {"rank": 3, "update_proj_gap": 2, "relative_step": False},
}
# Among 3 or 4 ranks they divide unevenly, and the first leaves ranks empty, whichever way it is cut.
SHAPES = {
    "row": (1, 2),
    "tall": (13, 6),
    "wide": (5, 11),
    "twin": (5, 11),
    "fused": (10, 7),
    "stack": (3, 6, 5),
}
FORMS = {"fused": {"split_sizes": [4, 6]}, "stack": {"flatten": False}}
R, ROWS, COLUMNS = Replicate(), Shard(0), Shard(1)
# The parameters take these placements in turn, so that they meet in one collective.
MESHES = {
    "line": ((3,), [[ROWS], [COLUMNS], [R], [COLUMNS], [ROWS], [ROWS]]),
    "copies": ((3,), [[R]]),
    "square": ((2, 2), [[ROWS, COLUMNS], [R, ROWS], [COLUMNS, R], [R, R], [ROWS, ROWS], [ROWS, Shard(-1)]]),
}


def layers(kind, shapes, dtype=torch.float32, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    values = {
        name: torch.randn(shape, generator=generator).to(device, dtype) for name, shape in shapes.items()
    }
    if kind in MESHES:
        shape, placements = MESHES[kind]
        mesh = mesh_of(shape)
        for number, name in enumerate(name for name in values if values[name].ndim > 1):
            placed = placements[number % len(placements)]
            values[name] = distribute_tensor(values[name], mesh, placed, src_data_rank=None)
    return nn.ParameterDict({name: nn.Parameter(tensor) for name, tensor in values.items()})


def run(kind, rule, shapes=SHAPES, dtype=torch.float32, device="cpu", **options):
    """A model, whose vector gets AdamW, and its optimizer. With the kind "one", they know no other rank."""
    model = layers(kind, {**shapes, "vector": (7,)}, dtype, device)
    plain = [(name, model[name]) for name in shapes if name not in FORMS]
    groups = [{"params": plain}, {"params": [("vector", model["vector"])], "rule": "adamw"}]
    groups += [{"params": [(name, model[name])], **FORMS[name]} for name in shapes if name in FORMS]
    sharding = {"zero": {"shard": True}, "reduce": {"shard": True, "reduce_grads": True}}.get(kind, {})
    return model, schuss.Optimizer(groups, rule, **{"lr": 0.01, **RULES[rule], **sharding, **options})


def local(tensor):
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def take_exact_steps(opt, steps, spoilt=None):
    """Squares of whole numbers add up alike in any order. SOAP's bases of a null space would turn one ulp of
    the clip factor into another result."""
    for step in steps:
        give_gradients(opt, step)
        for p in parameters_of(opt):
            local(p.grad).mul_(4).round_().add_(0.0)
        if step != spoilt:
            opt.step()
            continue
        local(parameters_of(opt)[1].grad).fill_(math.nan)
        with pytest.warns(RuntimeWarning, match="skipped a step"):
            opt.step()
    opt.zero_grad()


def everywhere(opt):
    """All weights and state, wherever they are, and the number of ranks that have each."""
    own = everything(opt)
    everyone = from_all_ranks(own) if dist.is_initialized() else [own]
    found = {key: value for theirs in everyone for key, value in theirs.items()}
    assert_same_bits(own, {key: found[key] for key in own})
    return found, Counter(key for theirs in everyone for key in theirs)
