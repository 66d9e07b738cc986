"""What only a GPU can show: streams, graphs, the absence of waits, and the same bits as the CPU."""

import copy
import warnings

import pytest
import torch

import schuss
from conftest import needs_gpu

pytestmark = needs_gpu

SHAPES = [(0,), (1,), (3, 1031), (64, 512), (2, 5, 300), (70_001,)]
EVERYTHING = {
    "max_grad_norm": 1.0,
    "metrics_every": 1,
    "skip_sigma": 6,
    "loss_scale": {"initial": 4, "window": 2},
    "schedule": {"name": "cosine", "warmup_steps": 2, "total_steps": 10},
}
RULES = {
    "sgd": {"momentum": 0.9, "nesterov": True},
    "adam": {"amsgrad": True},
    "adamw": {},
    "lion": {},
    "sophiag": {},
    "adamwschedulefree": {"train_mode": True},
}
STORAGES = [
    (torch.float32, {}),
    (torch.bfloat16, {}),
    (torch.bfloat16, {"master": "split8", "state_dtype": "int8"}),
    (torch.bfloat16, {"master": "stochastic", "state_dtype": "bf16"}),
    (torch.float16, {}),
]


def random_tensors(seed, devices, dtype=torch.float32, offset=0):
    """One per shape. An offset puts each at an address that is aligned to one element only."""
    generator = torch.Generator().manual_seed(seed)
    for i, shape in enumerate(SHAPES):
        flat = torch.randn(offset + torch.Size(shape).numel(), generator=generator)
        yield flat.to(devices[i % len(devices)], dtype)[offset:].view(shape)


def parameters(devices=("cuda",), dtype=torch.float32, offset=0):
    return [torch.nn.Parameter(tensor) for tensor in random_tensors(0, devices, dtype, offset)]


def fill_grads(params, seed):
    for param, values in zip(params, random_tensors(seed, ["cpu"]), strict=True):
        if param.grad is None:
            param.grad = torch.empty_like(param)
        param.grad.copy_(values)


def assert_same(one, other):
    for a, b in zip(one.param_groups[0]["params"], other.param_groups[0]["params"], strict=True):
        assert torch.equal(a.cpu(), b.cpu())
        assert one.state[a].keys() == other.state[b].keys()
        for key, value in one.state[a].items():
            assert torch.equal(value.cpu(), other.state[b][key].cpu()), key


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(("dtype", "storage"), STORAGES)
def test_the_gpu_gives_the_same_bits_as_the_cpu(rule, dtype, storage):
    optimizers = []
    for device, offset in [("cpu", 0), ("cuda", 0), ("cuda", 1)]:
        params = parameters([device], dtype, offset)
        options = {"lr": 0.01, "weight_decay": 0.1, "max_grad_norm": 1.0, "metrics_every": 2}
        optimizers.append(schuss.Optimizer(params, rule, **options, **RULES[rule], **storage))
        for seed in range(1, 5):
            for param, grad in zip(params, random_tensors(seed, [device], dtype, offset), strict=True):
                param.grad = grad
            optimizers[-1].step()
    for on_gpu in optimizers[1:]:
        assert_same(optimizers[0], on_gpu)
        assert on_gpu.metrics() == pytest.approx(optimizers[0].metrics(), rel=1e-6, abs=1e-12, nan_ok=True)


@pytest.mark.parametrize("rule", ["adamw", "lamb", "adafactor"])
@pytest.mark.parametrize(("dtype", "storage"), STORAGES[::2])
def test_kernels_stay_in_bounds_and_within_rounding_of_the_cpu(rule, dtype, storage):
    """`make gpu-check` runs this one under compute-sanitizer too."""
    changes = []
    for device, offset in [("cpu", 0), ("cuda", 0), ("cuda", 1)]:
        params = parameters([device], dtype, offset)
        before = torch.cat([param.detach().flatten() for param in params]).float()
        own = {"relative_step": False} if rule == "adafactor" else {}
        optimizer = schuss.Optimizer(params, rule, lr=0.1, **own, **storage, **EVERYTHING)
        for seed in range(1, 4):
            fill_grads(params, seed)
            optimizer.step()
        changes.append((torch.cat([param.detach().flatten() for param in params]) - before).cpu())
    # Sums in another order move an fp32 value by an ulp, which tips one 16-bit rounding in thousands.
    bound = 1e-5 if dtype == torch.float32 else 2e-3
    assert all((change - changes[0]).norm() <= bound * changes[0].norm() for change in changes[1:])


def test_cpu_and_gpu_parameters_share_one_norm_and_one_skip():
    optimizers = []
    for devices in (["cpu"], ["cuda", "cpu"]):
        params = parameters(devices)
        optimizers.append(schuss.AdamW(params, max_grad_norm=1.0))
        fill_grads(params, 1)
        optimizers[-1].step()
        params[2].grad[0, 0] = float("nan")
        with pytest.warns(RuntimeWarning, match="parameter 2"):
            optimizers[-1].step(), optimizers[-1].metrics()
        fill_grads(params, 2)
        optimizers[-1].step()
    assert_same(*optimizers)
    assert optimizers[1].metrics() == pytest.approx(optimizers[0].metrics(), rel=1e-12)


def delay():
    """Keeps the current stream busy for most of a second, and returns an event that follows that."""
    torch.cuda._sleep(1_500_000_000)
    return torch.cuda.current_stream().record_event()


def test_a_step_waits_its_turn_on_the_current_stream():
    param = torch.nn.Parameter(torch.zeros(100_000, device="cuda"))
    param.grad = torch.zeros_like(param)
    optimizer = schuss.SGD([param], lr=1.0, skip_nonfinite=True)
    optimizer.step()
    param.grad.fill_(0.0)  # so that this kernel is loaded, which would wait for the device
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        delayed = delay()
        param.grad.fill_(2.0)
        optimizer.step()
        assert not delayed.query()
    torch.cuda.synchronize()
    assert (param == -2).all()


@pytest.mark.parametrize("rule", ["adamw", "lamb", "adafactor"])
def test_no_step_waits_for_the_gpu_and_queued_ones_keep_their_own_options(rule):
    def run(queued):
        params = parameters()
        own = {"relative_step": False} if rule == "adafactor" else {}
        optimizer = schuss.Optimizer(params, rule, lr=0.01, **own, **EVERYTHING)
        loss = torch.ones((), device="cuda")
        fill_grads(params, 1)
        optimizer.scale(loss)
        optimizer.step(loss=loss)
        optimizer.scale(loss)
        delayed = delay() if queued else None
        for step in range(20):
            optimizer.param_groups[0]["lr"] = 0.01 / (1 + step)
            optimizer.scale(loss)
            optimizer.step(loss=loss)
            if not queued:
                torch.cuda.synchronize()
        assert not queued or not delayed.query()
        return optimizer

    assert_same(run(queued=False), run(queued=True))


def test_the_report_of_a_skip_waits_until_the_gpu_has_got_there():
    params = parameters()
    optimizer = schuss.AdamW([(f"p{i}", param) for i, param in enumerate(params)], max_grad_norm=1.0)
    fill_grads(params, 1)
    optimizer.step()
    params[3].grad[-1, -1] = float("inf")
    delay()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        optimizer.step()
    with pytest.warns(RuntimeWarning, match='"p3"'):
        assert optimizer.metrics()["skipped"] == 1


@pytest.mark.filterwarnings("ignore:schuss skipped")
def test_replays_of_a_captured_step_equal_eager_steps():
    optimizers = []
    for captured in (False, True):
        params = parameters()
        lr = torch.tensor(0.01, device="cuda")
        optimizer = schuss.AdamW(params, lr=lr, capturable=True, **EVERYTHING)
        fill_grads(params, 1)
        optimizer.step()
        step = optimizer.step
        if captured:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                optimizer.step()
            step = graph.replay
        for seed in range(2, 9):
            fill_grads(params, seed)
            lr.mul_(0.9)
            if seed == 4:
                params[1].grad.fill_(float("nan"))
            if seed == 6:
                optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
            (optimizer.step if seed == 7 else step)()
        optimizers.append(optimizer)
    assert_same(*optimizers)
    assert optimizers[1].metrics() == pytest.approx(optimizers[0].metrics(), rel=0, abs=0, nan_ok=True)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize(("capturable", "message"), [(False, "capturable=True"), (True, "Run one step")])
def test_a_capture_that_would_go_wrong_is_refused(capturable, message):
    params = parameters()
    fill_grads(params, 1)
    optimizer = schuss.AdamW(params, capturable=capturable)
    with pytest.raises(ValueError, match=message), torch.cuda.graph(torch.cuda.CUDAGraph()):
        optimizer.step()
    assert not optimizer.state


def test_a_tensor_past_two_to_the_31_elements_is_updated_to_its_end():
    if torch.cuda.mem_get_info()[0] < 16e9:
        pytest.skip("takes 14 GB of GPU memory")
    param = torch.nn.Parameter(torch.zeros(2**31 + 5, dtype=torch.bfloat16, device="cuda"))
    param.grad = torch.ones_like(param)
    optimizer = schuss.SGD([param], lr=1.0, master="none", max_grad_norm=float("inf"))
    optimizer.step()
    assert param.min() == param.max() == -1
    assert optimizer.metrics()["total_grad_norm"] == (2**31 + 5) ** 0.5
