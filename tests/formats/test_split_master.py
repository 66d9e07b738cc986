"""bf16 parameters that train as if they were fp32."""

import copy

import pytest
import torch

import schuss
from support import assert_near, assert_same_bits, give_gradients, master_of, random_parameters, twins_of

SHAPES = [(), (17,), (3, 257)]
RULES = [("SGD", {"momentum": 0.9}), ("Adam", {}), ("AdamW", {"amsgrad": True}), ("Lion", {})]


class Twins:
    """The same optimizer over bf16 parameters and over fp32 copies of them."""

    def __init__(self, device, name="AdamW", **options):
        self.params = random_parameters(SHAPES, device, torch.bfloat16)
        self.wide = [torch.nn.Parameter(p.detach().float()) for p in self.params]
        options = {"lr": 1e-3, "weight_decay": 0.1, "max_grad_norm": 1.0, **options}
        self.opt, self.wide_opt = (getattr(schuss, name)(ps, **options) for ps in (self.params, self.wide))

    def assert_in_step_for(self, steps):
        for _ in range(steps):
            give_gradients(self.params, self.wide)
            self.opt.step()
            self.wide_opt.step()
        for p, twin in zip(self.params, self.wide, strict=True):
            assert_same_bits(master_of(self.opt, p), twin)
            assert ((p.float() - twin).abs() <= twin.abs() * 2**-8).all()


@pytest.mark.parametrize(("name", "options"), RULES)
def test_a_split_master_has_every_bit_of_an_fp32_twin(name, options, device):
    twins = Twins(device, name, **options)
    twins.assert_in_step_for(100)
    assert twins.opt.state[twins.params[1]]["weight_remainder"].dtype == torch.int16


@pytest.mark.parametrize("zero", [0.0, -0.0])
@pytest.mark.parametrize(("name", "options"), RULES)
def test_zeroed_weights_train_on_from_zero(name, options, zero, device):
    twins = Twins(device, name, **options)
    for _ in range(3):
        twins.assert_in_step_for(5)
        for p in [*twins.params[1:], *twins.wide[1:]]:
            p.data[..., ::2] = zero
    twins.assert_in_step_for(5)


@pytest.mark.parametrize("size", [1e-30, 1.0, 1e30])
def test_overwritten_weights_train_on_from_a_value_that_rounds_to_them(size, device):
    twins = Twins(device)
    twins.assert_in_step_for(5)
    for p, twin in zip(twins.params, twins.wide, strict=True):
        p.data.copy_(size * torch.randn(p.shape))
        twin.data.copy_(master_of(twins.opt, p))
        assert ((twin - p.float()).abs() <= p.float().abs() * 2**-8).all()
    twins.assert_in_step_for(5)


def test_every_finite_weight_survives_every_extreme_remainder(device):
    weights = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    weights = weights[weights.isfinite()].to(device)
    for remainder in (-(2**15), -1, 0, 2**15 - 1):
        p = torch.nn.Parameter(weights.clone())
        p.grad = torch.zeros_like(p)
        opt = schuss.SGD([p], lr=1.0)
        opt.step()
        opt.state[p]["weight_remainder"].fill_(remainder)
        opt.step()
        assert torch.equal(p, weights)


@pytest.mark.parametrize("how", ["load_state_dict", "data"])
def test_a_step_does_not_undo_a_weight_load(how, device):
    model = torch.nn.Linear(9, 9, bias=False, device=device, dtype=torch.bfloat16)
    torch.nn.init.ones_(model.weight)
    model.weight.grad = torch.ones_like(model.weight)
    opt = schuss.AdamW(model.parameters(), lr=1e-3)
    opt.step()
    if how == "data":
        model.weight.data = torch.full_like(model.weight, 5.0)
    else:
        model.load_state_dict({"weight": torch.full((9, 9), 5.0)})
    opt.step()
    assert (model.weight == 5).all()


@pytest.mark.parametrize("model_first", [True, False])
def test_model_and_optimizer_load_in_either_order(model_first, device):
    twins = Twins(device)
    twins.assert_in_step_for(5)
    params = random_parameters(SHAPES, device, torch.bfloat16)
    opt = schuss.AdamW(params)
    loads = [
        lambda: [p.data.copy_(saved) for p, saved in zip(params, twins.params, strict=True)],
        lambda: opt.load_state_dict(copy.deepcopy(twins.opt.state_dict())),
    ]
    for load in loads if model_first else reversed(loads):
        load()
    twins.params, twins.opt = params, opt
    twins.assert_in_step_for(5)


def test_updates_too_small_for_bf16_add_up(device):
    p = torch.ones(3, dtype=torch.bfloat16, device=device, requires_grad=True)
    p.grad = torch.ones_like(p)
    opt = schuss.SGD([p], lr=2**-14)
    for _ in range(256):
        opt.step()
    assert (p == 1 - 2**-6).all()


FLOATS = [torch.float32, torch.bfloat16, torch.float16]


@pytest.mark.parametrize("grad_dtype", FLOATS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_gradient_may_have_another_dtype_than_its_parameter(dtype, grad_dtype, device):
    params = random_parameters(SHAPES, device, dtype)
    twins = twins_of(params)
    ours = schuss.AdamW(params, lr=0.01, max_grad_norm=1.0)
    theirs = torch.optim.AdamW(twins, lr=0.01, foreach=False)
    for _ in range(5):
        for p, twin in zip(params, twins, strict=True):
            p.grad_dtype = grad_dtype
            p.grad = torch.randn(p.shape).to(device, grad_dtype)
            twin.grad = p.grad.to("cpu", torch.float32, copy=True)
        torch.nn.utils.clip_grad_norm_(twins, 1.0)
        ours.step()
        theirs.step()
    assert_near([master_of(ours, p) for p in params], twins)
