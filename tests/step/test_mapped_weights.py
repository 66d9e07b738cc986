import pytest
import torch

import schuss
from support import assert_same_bits, snapshot


def at_an_odd_address(values):
    memory = bytearray(values.nbytes + 1)
    tensor = torch.frombuffer(memory, dtype=values.dtype, offset=1).view(values.shape).copy_(values)
    assert tensor.data_ptr() % 2 == 1
    return tensor


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_weights_mapped_from_a_file_may_start_at_any_byte(dtype):
    # distilgpt2's do, as transformers loads it.
    weight, grad = torch.randn(2, 5, 1031).to(dtype)
    results = []
    for place in (torch.clone, at_an_odd_address):
        param = torch.nn.Parameter(place(weight))
        param.grad = place(grad)
        opt = schuss.AdamW([param], max_grad_norm=1.0, metrics_every=1)
        opt.step()
        results.append(snapshot(opt))
    assert_same_bits(*results)
