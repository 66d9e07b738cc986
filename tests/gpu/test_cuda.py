"""What only a GPU can show: streams, the absence of waits, and the same bits as the CPU."""

import warnings

import pytest
import torch

import schuss
from conftest import needs_gpu, slow_if_emulated
from schuss._tools.bench import workloads
from schuss._tools.bench.suites import launch
from support import assert_near, give_gradients, random_parameters

pytestmark = needs_gpu

SHAPES = [(0,), (1,), (3, 1031), (16, 512), (2, 5, 300), (35_001,)]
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
STORAGES = {
    "fp32": (torch.float32, {}),
    "split": (torch.bfloat16, {}),
    "int8": (torch.bfloat16, {"master": "split8", "state_dtype": "int8"}),
    "stochastic": (torch.bfloat16, {"master": "stochastic", "state_dtype": "bf16"}),
    "fp16": (torch.float16, {}),
}


def random_tensors(seed, devices, dtype=torch.float32, offset=0):
    """One per shape. An offset puts each at an address that is aligned to one element only."""
    generator = torch.Generator().manual_seed(seed)
    for i, shape in enumerate(SHAPES):
        flat = torch.cat([torch.zeros(offset), torch.randn(shape, generator=generator).flatten()])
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


def with_every_storage(rules, storages, quick):
    cases = [(f"{rule}-{storage}", rule, *STORAGES[storage]) for rule in rules for storage in storages]
    return pytest.mark.parametrize(
        ("rule", "dtype", "storage"),
        [
            pytest.param(*case, id=name, marks=[] if name in quick else slow_if_emulated)
            for name, *case in cases
        ],
    )


@with_every_storage(RULES, STORAGES, quick=["adamw-fp32", "adamw-int8"])
def test_the_gpu_gives_the_same_bits_as_the_cpu(rule, dtype, storage):
    """With AdamW this is the smoke test of `make gpu-check`."""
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


@with_every_storage(
    ["adamw", "lamb", "adafactor"], ["fp32", "int8", "fp16"], quick=["adamw-fp32", "lamb-fp32"]
)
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


@pytest.mark.parametrize("rule", ["adamw", "lamb", pytest.param("adafactor", marks=slow_if_emulated)])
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


def test_muon_follows_the_cpu_on_a_side_stream():
    shapes = [(24, 40), (40, 24), (24, 40)]
    on_cpu = random_parameters(shapes)
    on_gpu = [torch.nn.Parameter(param.detach().cuda()) for param in on_cpu]
    optimizers = [
        schuss.Muon(params, lr=0.01, ns_dtype="fp32", max_grad_norm=1.0) for params in (on_cpu, on_gpu)
    ]
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            give_gradients(on_cpu, on_gpu)
            for optimizer in optimizers:
                optimizer.step()
        assert_near(on_gpu, on_cpu)


def test_the_launch_benchmark_tries_each_setting_and_finds_the_same_bits(monkeypatch):
    settings = {
        "SCHUSS_CUDA_UPDATE_CHUNK": [256],
        "SCHUSS_CUDA_MEASURE_CHUNK": [512],
        "SCHUSS_CUDA_BLOCKS_PER_SM": [3],
    }
    monkeypatch.setattr(launch, "SETTINGS", settings)
    monkeypatch.setitem(workloads.MODELS, "tiny", {"weight": (3, 300)})
    gpu = torch.device("cuda:0")
    results = list(launch.rows(gpu, ())[0].measure(workloads.Workload("tiny", gpu)))
    assert [result.measure for result in results[:3]] == [
        f"{name}={value}" for name, (value,) in settings.items()
    ]
    assert all(result.value for result in results), results


@pytest.mark.parametrize(
    ("name", "value"),
    [("UPDATE_CHUNK", "1000"), ("UPDATE_CHUNK", "0"), ("MEASURE_CHUNK", "8192k"), ("BLOCKS_PER_SM", "9")],
)
def test_a_launch_size_that_cannot_be_is_refused(name, value, monkeypatch):
    monkeypatch.setenv(f"SCHUSS_CUDA_{name}", value)
    params = parameters()
    fill_grads(params, 1)
    optimizer = schuss.AdamW(params)
    with pytest.raises(ValueError, match=f"SCHUSS_CUDA_{name} is '{value}'. Unset it, or give"):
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
