"""Bad input is refused by name, before anything is written."""

import math

import pytest
import torch

import schuss
from support import assert_same_bits, give_gradients, random_parameters, snapshot


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": -1}, "'lr'"),
        ({"lr": math.inf}, "'lr'"),
        ({"lr": None}, "'lr'"),
        ({"eps": math.nan}, "'eps'"),
        ({"betas": (0.9,)}, "'betas"),
        ({"betas": (0.9, 1.0)}, "'betas"),
        ({"weight_decay": "much"}, "'weight_decay'"),
        ({"max_grad_norm": 0}, "'max_grad_norm'.*None turns it off"),
        ({"max_grad_norm": 1, "max_grad_value": 1}, "'max_grad_value' excludes 'max_grad_norm'"),
        ({"metrics_every": 0.5}, "'metrics_every'"),
        ({"master": "double"}, "'master'"),
        ({"differentiable": True}, "'differentiable' is not supported"),
    ],
    ids=str,
)
def test_a_bad_option_is_refused_wherever_it_is_set(options, message, device):
    params = random_parameters([(3,), (3,)], device)
    with pytest.raises(ValueError, match=message):
        schuss.AdamW(params, **options)

    opt = schuss.AdamW(params[:1])
    with pytest.raises(ValueError, match=f"group 1: .*{message}"):
        opt.add_param_group({"params": params[1:], **options})
    opt.add_param_group({"params": params[1:]})

    opt.param_groups[1].update(options)
    give_gradients(params)
    before = snapshot(opt)
    with pytest.raises(ValueError, match=f"group 1: .*{message}"):
        opt.step()
    assert_same_bits(snapshot(opt), before)


def test_a_misspelt_option_gets_a_suggestion():
    with pytest.raises(ValueError, match=r"'max_gard_norm'.*Did you mean 'max_grad_norm'"):
        schuss.AdamW(random_parameters([(3,)]), max_gard_norm=1.0)


def test_groups_must_agree_on_what_holds_for_the_whole_step():
    first, second = random_parameters([(3,), (3,)])
    with pytest.raises(ValueError, match="'skip_nonfinite' holds for the whole optimizer"):
        schuss.SGD(
            [{"params": first}, {"params": second, "skip_nonfinite": False}], skip_nonfinite=True
        ).step()


class Sealed(torch.Tensor):
    """A wrapper subclass that implements no operation."""

    def __new__(cls, like):
        return cls._make_wrapper_subclass(cls, like.shape, device=like.device)

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        return NotImplemented


def with_grad(tensor, grad=None):
    tensor.grad = torch.ones_like(tensor) if grad is None else grad
    return tensor


def without_memory(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


BAD_PARAMETERS = {
    "is sparse": lambda good: with_grad(torch.ones_like(good), torch.ones_like(good).to_sparse()),
    "is float64": lambda good: with_grad(good.double()),
    "is complex64": lambda good: with_grad(good.cfloat()),
    "is int16": lambda good: with_grad(good.short()),
    "is on the device 'meta'": lambda good: with_grad(good.to("meta")),
    "is a Sealed": lambda good: with_grad(Sealed(good), good.clone()),
    "is an expanded view": lambda good: with_grad(good.clone().expand(2, 4, 4)),
    "has 9 dimensions": lambda good: with_grad(good.new_ones([1] * 9)),
    "has no memory": lambda good: without_memory(with_grad(good.clone())),
    "has no memory behind": lambda good: without_memory(with_grad(good.clone().t())),
    "has a gradient without": lambda good: with_grad(good.clone(), without_memory(good.clone())),
    "is an expanded view, or": lambda good: with_grad(good.flatten().clone().unfold(0, 4, 2)),
}


@pytest.mark.parametrize("complaint", BAD_PARAMETERS)
def test_a_parameter_that_cannot_be_updated_is_named_and_its_neighbours_are_spared(complaint, device):
    good = with_grad(torch.randn(4, 4, device=device))
    before = good.clone()
    opt = schuss.AdamW([("good", good), ("bad", BAD_PARAMETERS[complaint](good))])
    with pytest.raises(ValueError, match=f'parameter "bad" {complaint}'):
        opt.step()
    assert_same_bits(good, before)
    assert not opt.state

    opt.param_groups[0]["params"][1].grad = None
    opt.step()
    assert opt.state[good]["step"] == 1


@pytest.mark.parametrize(
    ("key", "spoil"),
    [
        ("exp_avg", lambda x: x[:2]),
        ("exp_avg", lambda x: x.flatten()),
        ("exp_avg", lambda x: x.long()),
        ("exp_avg", lambda x: x.to_sparse()),
        ("exp_avg", lambda x: x.to("meta")),
        ("exp_avg", lambda x: x.tolist()),
        ("exp_avg", lambda x: without_memory(x.clone())),
        ("step", lambda x: x.repeat(2)),
        ("step", lambda x: "one"),
    ],
)
def test_state_that_no_longer_fits_is_refused_at_the_step(key, spoil, device):
    params = random_parameters([(4, 4), (4, 4)], device)
    opt = schuss.AdamW(params)
    give_gradients(params)
    opt.step()
    before = snapshot(opt)
    state = opt.state[params[1]]
    kept, state[key] = state[key], spoil(state[key])
    with pytest.raises(ValueError, match=f"(?=.*parameter 1).*'{key}'"):
        opt.step()
    state[key] = kept
    assert_same_bits(snapshot(opt), before)


def test_a_gradient_of_another_shape_is_refused(device):
    (p,) = random_parameters([(4, 4)], device)
    give_gradients([p])
    p.data = torch.zeros(5, 4, device=device)
    with pytest.raises(ValueError, match=r"\(5, 4\).*its gradient .*\(4, 4\)"):
        schuss.SGD([p]).step()
    assert not p.any()
