"""Prodigy's one estimate for all tensors: across groups, and on a problem in which it has to grow."""

import copy

import pytest
import torch

import schuss
from pointwise_rules import parameters, run, set_gradients
from support import assert_same_bits, parameters_of, snapshot

MOVING = {"d0": 0.01, "d_coef": 100.0}


def descend(opt, steps):
    """Towards weights of 1, from zeros: small first steps are then not lost to rounding."""
    for _ in range(steps):
        for p in parameters_of(opt):
            p.grad = (p.detach() - 1) * torch.linspace(0.5, 2, p.numel(), device=p.device).view(p.shape)
        opt.step()
    return opt


def zeros_in_groups(device="cpu"):
    first, *rest = (torch.nn.Parameter(torch.zeros_like(p)) for p in parameters(device))
    return [{"params": [first]}, {"params": rest, "weight_decay": 0.1}]


def test_d_grows_as_in_the_package_also_from_its_checkpoint(device):
    theirs = descend(pytest.importorskip("prodigyopt").Prodigy(zeros_in_groups()), 10)
    ours, resumed = (
        descend(schuss.Prodigy(zeros_in_groups(device)), 10),
        schuss.Prodigy(zeros_in_groups(device)),
    )
    resumed.load_state_dict(theirs.state_dict())
    for p, weight in zip(parameters_of(resumed), parameters_of(theirs), strict=True):
        p.data.copy_(weight)

    descend(theirs, 15)
    assert theirs.param_groups[0]["d"] > 1e-2
    for opt in (ours, resumed):
        # Each step's d comes from the steps before it, so their rounding errors multiply.
        assert descend(opt, 15).metrics()["d"] == pytest.approx(theirs.param_groups[0]["d"], rel=1e-4)
        torch.testing.assert_close(
            parameters_of(opt), parameters_of(theirs), rtol=1e-4, atol=0, check_device=False
        )
        assert [group["k"] for group in opt.state_dict()["param_groups"]] == [25, 25]


def test_other_rules_and_groups_without_a_rate_stay_out_of_the_sums(device):
    *params, other, still = parameters(device, [(5, 9), (7,), (3, 4), (6,)])
    start = still.detach().clone()
    groups = [{"params": [other], "rule": "lamb"}, {"params": [still], "lr": 0.0}, {"params": params}]
    mixed = schuss.Prodigy(groups, weight_decay=0.1, **MOVING)
    alone = schuss.Prodigy(copy.deepcopy(params), weight_decay=0.1, **MOVING)
    for step in range(5):
        set_gradients([*params, other, still], step)
        mixed.step()

    assert mixed.metrics()["d"] == run(alone, range(5)).metrics()["d"] > MOVING["d0"]
    torch.testing.assert_close(params, parameters_of(alone), rtol=0, atol=0)
    assert_same_bits(still, start)


def test_a_group_that_joins_later_takes_the_present_d(device):
    opt = descend(schuss.Prodigy(zeros_in_groups(device)), 20)
    d, late = opt.metrics()["d"], torch.nn.Parameter(torch.zeros(3, device=device))
    opt.add_param_group({"params": [late]})

    descend(opt, 1)

    assert late.tolist() == pytest.approx([d * 0.1 / 0.001**0.5] * 3, rel=1e-4)


def test_nothing_moves_while_all_gradients_have_been_zero(device):
    opt = schuss.Prodigy(parameters(device), weight_decay=0.5, d0=0.1)
    set_gradients(parameters_of(opt), 0, scale=0)

    opt.step()

    torch.testing.assert_close(parameters_of(opt), parameters(device), rtol=0, atol=0)
    assert opt.state_dict()["param_groups"][0]["k"] == 0


def test_a_negative_numerator_is_resumed(device):
    opt = schuss.Prodigy(parameters(device), d0=0.01)
    for scale in (1, -1):
        set_gradients(parameters_of(opt), 0, scale)
        opt.step()
    resumed = schuss.Prodigy(copy.deepcopy(parameters_of(opt)))

    resumed.load_state_dict(opt.state_dict())

    assert resumed.state_dict()["param_groups"][0]["d_numerator"] < 0
    assert_same_bits(snapshot(run(resumed, [2])), snapshot(run(opt, [2])))


@pytest.mark.parametrize("key", ["d_coef", "beta3"])
def test_groups_must_agree_on_how_d_is_estimated(key):
    first, second = zeros_in_groups()
    with pytest.raises(ValueError, match=f"'{key}' holds for the whole optimizer"):
        schuss.Prodigy([first, {**second, key: 0.5}])
