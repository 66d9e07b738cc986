"""OLMo-core and torchtitan take the gradient norm and the skip flag of every step, and must not stall."""

import pytest
import torch

import schuss
from conftest import EMULATED
from schuss._pretraining import last_step


@pytest.mark.filterwarnings("ignore:schuss skipped")
def test_the_norm_and_the_skip_come_as_tensors_that_outlive_the_next_step(device):
    param = torch.nn.Parameter(torch.zeros(4, 100, device=device))
    opt = schuss.AdamW([param], max_grad_norm=1.0)
    with pytest.raises(ValueError, match="no step"):
        last_step(opt)
    reports = []
    for value in (0.5, float("inf"), 2.0):
        param.grad = torch.full_like(param, value)
        opt.step()
        if EMULATED:
            from emulated_gpu import counts

            before = counts()
        reports.append(last_step(opt))
        assert not EMULATED or (counts().waits, counts().device_waits) == (before.waits, before.device_waits)
    found = [(report.grad_norm.item(), report.skipped.item()) for report in reports]
    assert found == [(10.0, 0.0), (float("inf"), 1.0), (40.0, 0.0)]
    assert {report.grad_norm.device for report in reports} == {param.device}


def test_a_step_that_measured_nothing_has_no_norm():
    param = torch.nn.Parameter(torch.zeros(4))
    param.grad, opt = torch.ones(4), schuss.AdamW([param], metrics_every=2)
    opt.step()
    assert last_step(opt) == (None, 0.0, False)
    opt.step()
    assert last_step(opt) == (2.0, 0.0, True)
