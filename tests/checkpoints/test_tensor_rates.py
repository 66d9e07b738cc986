"""A tensor `lr` stays the same object over a load, since schedulers, users and CUDA graphs hold it."""

import copy

import pytest
import torch

import schuss
from support import random_parameters


def two_groups(device, first, second):
    one, other = random_parameters([(3,), (4,)], device)
    return schuss.AdamW([{"params": [one], "lr": first}, {"params": [other], "lr": second}])


@pytest.mark.parametrize("saved_as", [float, torch.tensor])
def test_a_load_copies_into_the_live_tensor(saved_as, device):
    rates = [torch.tensor(1.0, device=device), torch.tensor([2.0], device=device)]
    opt = two_groups(device, *rates)
    opt.load_state_dict(two_groups("cpu", saved_as(0.5), saved_as(0.25)).state_dict())
    assert all(group["lr"] is lr for group, lr in zip(opt.param_groups, rates, strict=True))
    assert [lr.item() for lr in rates] == [0.5, 0.25]


def test_a_folder_holds_the_rate_on_the_cpu_and_not_on_the_first_ranks_gpu(device, tmp_path):
    model = torch.nn.Linear(2, 2).to(device)
    saver = schuss.AdamW(model.parameters(), lr=torch.tensor(0.5, device=device))
    schuss.save_checkpoint(tmp_path, model, saver)
    loader = schuss.AdamW(model.parameters())
    schuss.load_checkpoint(tmp_path, model, loader)
    lr = loader.param_groups[0]["lr"]
    assert (lr.item(), lr.is_cpu) == (0.5, True)


def test_groups_share_a_tensor_for_as_long_as_their_rates_agree(device):
    lr = torch.tensor(1.0, device=device)
    opt = two_groups(device, lr, lr)
    opt.load_state_dict(copy.deepcopy(opt.state_dict()))
    assert all(group["lr"] is lr for group in opt.param_groups)
    opt.load_state_dict(two_groups("cpu", 0.5, 0.25).state_dict())
    assert [(group["lr"].item(), group["lr"].device) for group in opt.param_groups] == [
        (0.5, lr.device),
        (0.25, lr.device),
    ]
