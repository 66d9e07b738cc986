"""What many tests share: exact comparison, and a reading of master weights without the engine."""

import torch


def parameters_of(opt):
    return [p for group in opt.param_groups for p in group["params"]]


def snapshot(opt):
    """A copy on the CPU of every weight and state entry, under keys such as "0.weight" and "0.exp_avg"."""
    return {
        f"{number}.{name}": torch.as_tensor(value).detach().to("cpu", copy=True)
        for number, p in enumerate(parameters_of(opt))
        for name, value in {"weight": p, **opt.state.get(p, {})}.items()
    }


def _bytes(tensor):
    return tensor.detach().cpu().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)


def assert_same_bits(actual, expected, what="the tensors"):
    """Compares two tensors or two snapshots. Unlike ==, it tells -0.0 from 0.0, and a NaN equals itself."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_same_bits(actual[key], expected[key], f"the two '{key}'")
        return
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), f"{what} differ in type or shape"
    actual, expected = _bytes(actual), _bytes(expected)
    is_same = torch.equal(actual, expected)
    assert is_same, f"{what} differ in {int((actual != expected).sum())} bytes"


def master_of(opt, p):
    """The fp32 value that the optimizer holds for a parameter."""
    state = opt.state.get(p, {})
    weight = p.detach().float()
    if "weight_remainder" not in state:
        return state.get("master_weight", weight).clone()
    remainder = state["weight_remainder"]
    # The remainder counts units of the last place that it adds to the weight's magnitude.
    unit = 1 << (16 - 8 * remainder.element_size())
    magnitude = (weight.abs().view(torch.int32) + remainder.int() * unit).clamp(min=0)
    return magnitude.view(torch.float32).copysign(weight)


def random_parameters(shapes, device="cpu", dtype=torch.float32):
    return [torch.nn.Parameter(torch.randn(shape).to(device, dtype)) for shape in shapes]


def twins_of(params, dtype=torch.float32):
    """Contiguous copies on the CPU, for a reference to train."""
    return [torch.nn.Parameter(p.detach().to("cpu", dtype, copy=True).contiguous()) for p in params]


def give_gradients(*models, scale=1.0):
    """Gives lists of parameters the same random gradients, in values that every dtype holds exactly."""
    for alike in zip(*models, strict=True):
        grad = (scale * torch.randn(alike[0].shape)).bfloat16().half()
        for p in alike:
            p.grad = grad.to(p.device, p.dtype, copy=True)


def assert_near(params, twins):
    """Equal but for the rounding of a few steps in fp32."""
    for p, twin in zip(params, twins, strict=True):
        torch.testing.assert_close(p.detach().cpu(), twin.detach().cpu(), rtol=2e-6, atol=1e-6)
