"""A run that diverges, with nothing set to skip its steps."""

import pytest
import torch
from subjects import every_subject, shapes_for

import schuss
from pointwise_rules import advance, parameters, run

pytestmark = pytest.mark.filterwarnings("ignore:schuss could not decompose")


@every_subject
def test_no_gradient_breaks_a_step_off_or_keeps_its_state_from_loading(rule, device):
    for value in (0, 1e-42, 1e38, torch.inf, torch.nan):
        params = parameters(device, shapes_for(rule))
        opt = rule.make(params)
        for _ in range(4):
            for p in params:
                p.grad = torch.full_like(p, value)
            advance(opt)
        opt.load_state_dict(opt.state_dict())
        assert len({float(opt.state[p]["step"]) for p in params}) == 1
        assert not value < 1 or all(p.isfinite().all() for p in params)


def test_a_factor_past_the_range_of_fp32_overflows_as_arithmetic_does(device):
    (weight,) = parameters(device, [(6, 4)])
    run(schuss.GaLoreAdamW([weight], rank=2, scale=1e300), [0])
    assert not weight.isfinite().any()
