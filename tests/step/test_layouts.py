"""Tensors whose memory is not what a flat loop expects."""

import copy

import pytest
import torch

import schuss
from support import (
    assert_near,
    assert_same_bits,
    give_gradients,
    master_of,
    random_parameters,
    snapshot,
    twins_of,
)


def transposed(x):
    return x.mT.contiguous().mT


def with_gaps(x):
    return x.repeat_interleave(2, dim=-1)[..., ::2]


def misaligned(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


def odd_stride_of_one(x):
    return x.as_strided(x.shape, (*x.stride()[:2], 1, 1))


def broadcast(x):
    return x[:1].expand(x.shape)


def lazily_negated(x):
    return x._neg_view()


LAYOUTS = [torch.clone, with_gaps, misaligned, channels_last, odd_stride_of_one]
CASES = [
    *[((2, 3, 1, 50), weight, grad) for weight in LAYOUTS for grad in LAYOUTS],
    *[
        ((8, 8), weight, grad)
        for weight in (torch.clone, transposed)
        for grad in (transposed, broadcast, lazily_negated)
    ],
    ((8, 8), transposed, torch.clone),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_result_does_not_depend_on_how_tensors_lie_in_memory(dtype, device):
    params = [weight(torch.randn(shape).to(device, dtype)).requires_grad_() for shape, weight, _ in CASES]
    twins = twins_of(params)
    ours, theirs = (
        schuss.AdamW(params, lr=0.01, max_grad_norm=1.0),
        torch.optim.AdamW(twins, lr=0.01, foreach=False),
    )
    for _ in range(3):
        for p, twin, (shape, _, grad) in zip(params, twins, CASES, strict=True):
            p.grad = grad(torch.randn(shape).to(device, dtype))
            twin.grad = torch.empty(shape).copy_(p.grad)
        torch.nn.utils.clip_grad_norm_(twins, 1.0)
        ours.step()
        theirs.step()
        ours.load_state_dict(ours.state_dict())
    assert_near([master_of(ours, p) for p in params], twins)
    assert_near([ours.state[p]["exp_avg"] for p in params], [theirs.state[p]["exp_avg"] for p in twins])


@pytest.mark.parametrize("view", [lambda x: x[:, ::2], lambda x: x[1:-1], lambda x: x[2:5, 3:20]])
def test_the_rest_of_a_parameters_buffer_is_untouched(view, device):
    buffer = torch.randn(7, 37, device=device)
    expected = buffer.clone()
    view(expected).sub_(0.5)
    p = torch.nn.Parameter(view(buffer))
    p.grad = torch.ones_like(p)
    schuss.SGD([p], lr=0.5).step()
    assert_same_bits(buffer, expected)


@pytest.mark.parametrize("layout", [torch.clone, transposed])
def test_state_that_a_host_has_replaced_is_used_however_it_lies(layout, device):
    params = [layout(torch.randn(8, 8, device=device)).requires_grad_()]
    twins = twins_of(params)
    ours, theirs = schuss.AdamW(params, lr=0.1), torch.optim.AdamW(twins, lr=0.1)
    for replace in (torch.clone, transposed, with_gaps, torch.clone):
        give_gradients(params, twins)
        ours.step()
        theirs.step()
        state = ours.state[params[0]]
        state.update(exp_avg=replace(state["exp_avg"]), step=int(state["step"]))
    assert_near(params, twins)


@pytest.mark.parametrize("sizes", [(1, 1, 0, 1, 0), (0, 1), (0, 0)])
def test_empty_tensors_do_not_disturb_their_neighbours(sizes, device):
    params = random_parameters([(n,) for n in sizes], device)
    twins = twins_of(params)
    give_gradients(params, twins)
    schuss.AdamW(params, lr=0.1, max_grad_norm=100.0, metrics_every=1).step()
    torch.optim.AdamW(twins, lr=0.1).step()
    assert_near(params, twins)


def test_a_tensor_listed_twice_is_updated_once(device):
    p = torch.zeros(3, device=device, requires_grad=True)
    p.grad = torch.ones_like(p)
    with pytest.warns(UserWarning, match="duplicate parameters"):
        opt = schuss.SGD([p, p], lr=1.0)
    opt.step()
    assert (p == -1).all()


@pytest.mark.parametrize(
    ("shape", "layout"),
    [((64, 64, 3, 3), channels_last), ((64, 4, 2, 32), channels_last), ((1024, 4), transposed)],
)
def test_8_bit_state_does_not_depend_on_the_order_of_a_weights_dimensions(shape, layout, device):
    (plain,) = random_parameters([shape], device)
    params = [plain, torch.nn.Parameter(layout(plain.detach().clone()))]
    opts = [schuss.AdamW([p], state_dtype="int8") for p in params]
    for _ in range(3):
        give_gradients(params[:1], params[1:])
        for opt in opts:
            opt.step()
            opt.load_state_dict(copy.deepcopy(opt.state_dict()))
    assert_same_bits(*map(snapshot, opts))


class Tagged(torch.nn.Parameter):
    pass


class Traced(torch.Tensor):
    """Its results are of its own class, by the default __torch_function__."""


def float8_wrapper(x):
    torchao = pytest.importorskip("torchao.float8.fsdp_utils")
    return torch.nn.Parameter(torchao.WeightWithDynamicFloat8CastTensor(x, None, torch.float8_e4m3fn))


@pytest.mark.parametrize("layout", [torch.clone, transposed])
@pytest.mark.parametrize(
    "subclass", [Tagged, lambda x: torch.nn.Parameter(x.as_subclass(Traced)), float8_wrapper]
)
def test_a_parameter_of_a_subclass_trains_as_a_plain_one_and_has_plain_state(subclass, layout, device):
    values = layout(torch.randn(8, 8).to(device, torch.bfloat16))
    params = [torch.nn.Parameter(values.clone()), subclass(values)]
    opts = [schuss.AdamW([p], lr=0.01) for p in params]
    for _ in range(3):
        slope = torch.randn(8, 8, device=device)
        for p, opt in zip(params, opts, strict=True):
            opt.zero_grad()
            (p * slope).sum().backward()
            opt.step()
            assert {type(entry) for entry in opt.state[p].values()} == {torch.Tensor}
            opt.load_state_dict(copy.deepcopy(opt.state_dict()))
    assert (params[0] == params[1]).all()
    assert_same_bits(*(opt.state[p] for p, opt in zip(params, opts, strict=True)))


@pytest.mark.parametrize("layout", [torch.clone, transposed])
def test_a_zero_tensor_is_a_gradient_of_zeros(layout, device):
    params = [layout(torch.randn(8, 8, device=device)).requires_grad_()]
    twins = twins_of(params)
    for (p,), opt in ((params, schuss.AdamW(params, lr=0.1)), (twins, torch.optim.AdamW(twins, lr=0.1))):
        for grad in (torch.ones_like(p), torch._efficientzerotensor(p.shape, device=p.device)):
            p.grad = grad
            opt.step()
    assert_near(params, twins)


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
