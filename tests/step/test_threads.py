"""The same bits from any number of threads and any instruction set, and life among threads."""

import platform
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import schuss
from schuss import _engine
from support import assert_same_bits, snapshot

SHAPES = [(), (15,), (257,), (3, 1031), (2 * 65536 + 1,)]
RULES = [("SGD", {"momentum": 0.9}), ("AdamW", {"amsgrad": True}), ("Lion", {})]
SETS = ["neon"] if platform.machine() in ("aarch64", "arm64") else ["baseline", "avx2", "avx512"]


def optimizer(name="AdamW", device="cpu", **options):
    generator = torch.Generator().manual_seed(0)
    params = []
    for dtype in (torch.float32, torch.bfloat16):
        for shape in SHAPES:
            params.append(torch.randn(shape, generator=generator).to(device, dtype))
            params[-1].grad = torch.randn(shape, generator=generator).to(device, dtype)
    return getattr(schuss, name)(
        params, lr=0.01, weight_decay=0.1, max_grad_norm=1, metrics_every=1, **options
    )


def outcome(opt, steps=3):
    for _ in range(steps):
        opt.step()
    metrics = {key: torch.tensor(value, dtype=torch.float64) for key, value in opt.metrics().items()}
    return snapshot(opt) | metrics


def test_every_thread_flushes_denormals_if_the_caller_does():
    def second_moment(threads):
        torch.set_num_threads(threads)
        param = torch.zeros(1 << 21)
        param.grad = torch.full_like(param, 1e-19)
        opt = schuss.AdamW([param])
        opt.step()
        return opt.state[param]["exp_avg_sq"].view(torch.int32)

    assert second_moment(3).all()
    assert torch.set_flush_denormal(True)
    try:
        assert not second_moment(3).any()
    finally:
        torch.set_flush_denormal(False)
    assert second_moment(3).all()


@pytest.mark.parametrize("instruction_set", SETS)
@pytest.mark.parametrize(("name", "options"), RULES)
def test_no_bit_depends_on_threads_or_the_instruction_set(name, options, instruction_set, monkeypatch):
    if instruction_set not in _engine.instruction_sets():
        pytest.skip(f"this machine cannot run {instruction_set}")
    monkeypatch.setenv("SCHUSS_ISA", SETS[0])
    expected = outcome(optimizer(name, **options))
    monkeypatch.setenv("SCHUSS_ISA", instruction_set)
    assert _engine.instruction_set() == instruction_set
    for threads in (1, 2, 5):
        opt = optimizer(name, **options)
        torch.set_num_threads(threads)
        assert_same_bits(outcome(opt), expected)


def test_an_instruction_set_that_the_machine_lacks_is_an_error(monkeypatch):
    opt = optimizer()
    before = snapshot(opt)
    monkeypatch.setenv("SCHUSS_ISA", "altivec")
    with pytest.raises(ValueError, match=f"SCHUSS_ISA is 'altivec'.*{SETS[0]}"):
        opt.step()
    assert_same_bits({key: snapshot(opt)[key] for key in before}, before)
    monkeypatch.delenv("SCHUSS_ISA")
    assert_same_bits(outcome(opt), outcome(optimizer()))


@pytest.mark.parametrize("threads_each", [1, 2])
def test_two_optimizers_step_in_two_threads(threads_each, device):
    expected = outcome(optimizer(device=device), 10)
    torch.set_num_threads(threads_each)
    with ThreadPoolExecutor(2) as pool:
        for result in pool.map(outcome, [optimizer(device=device) for _ in range(2)], [10, 10]):
            assert_same_bits(result, expected)


def test_threads_that_share_an_optimizer_lose_no_step(device):
    opt = optimizer(device=device)
    opt.step()

    def work():
        for _ in range(20):
            opt.step()
            opt.state_dict()
            assert opt.metrics()["clipping_rate"] == 1

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(2) as pool:
            for future in [pool.submit(work), pool.submit(work)]:
                future.result()
    finally:
        sys.setswitchinterval(interval)
    assert_same_bits(outcome(opt, 0), outcome(optimizer(device=device), 41))
