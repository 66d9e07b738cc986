"""QK-clip reads and writes master weights after every step, so that must not stall the host."""

import torch

import schuss
from conftest import EMULATED, needs_gpu
from support import assert_same_bits


@needs_gpu
def test_reading_and_writing_a_master_weight_does_not_wait():
    value = torch.randn(8, 300).cuda()
    param = torch.nn.Parameter(value.bfloat16())
    opt = schuss.AdamW([param])

    def double():
        opt.set_master_weight(param, 2 * opt.master_weight(param))

    opt.set_master_weight(param, value)
    double()
    torch.cuda.set_sync_debug_mode("error")
    try:
        double()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    if EMULATED:
        from emulated_gpu import counts

        before = counts()
        for _ in range(10):
            double()
        assert (counts().waits, counts().device_waits) == (before.waits, before.device_waits)
    assert_same_bits(opt.master_weight(param), value * 2 ** (12 if EMULATED else 2))
