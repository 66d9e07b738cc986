"""Without a GPU, CPU parameters are treated as remote, so that they go through the same buckets."""

import copy
import signal
import weakref

import pytest
import torch

import schuss
from pointwise_rules import every_rule, parameters, run, set_gradients
from schuss._step import offload as _offload
from support import assert_same_bits, parameters_of, snapshot

SHAPES = [(5, 1031), (37,), (), (0, 3), (64, 65), (2, 3, 7), (300,)]
SCHEDULE = {"name": "cosine", "warmup_steps": 2, "total_steps": 8, "first_step": 1}


@pytest.fixture(autouse=True)
def _small_buckets_for_every_device(monkeypatch):
    monkeypatch.setattr(_offload, "BUCKET_BYTES", 256)
    monkeypatch.setattr(_offload, "is_remote", lambda tensor: True)


@pytest.fixture
def slow_link(monkeypatch):
    """Copies happen as late as they may: when they, or later ones of their stream, are waited for."""
    log, down, up = [], [], []

    class SlowLink(_offload.Link):
        def __init__(self, device):
            self._down, self._up = down, up

        def follow_sends(self):
            pass

        def _start(self, stream, copies):
            for target, source in copies:
                if stream is self._down:
                    target.fill_(torch.nan)
                stream.append((target, source))
            log.append("fetch" if stream is self._down else "send")
            end = len(stream)

            def wait():
                log.append("wait")
                for target, source in filter(None, stream[:end]):
                    target.copy_(source)
                stream[:end] = [None] * end

            return wait

    monkeypatch.setattr(_offload, "Link", SlowLink)
    return log


@pytest.fixture
def late_copies(device, request):
    """The emulated GPU runs them late by itself."""
    if device == "cpu":
        request.getfixturevalue("slow_link")


def pair(device, make=schuss.AdamW, dtype=torch.float32, **options):
    """An offloading optimizer, and a plain one on the CPU."""
    return [
        make(parameters(where, SHAPES, dtype), offload=offload, **options)
        for where, offload in ((device, True), ("cpu", False))
    ]


def assert_agree(optimizers):
    assert_same_bits(*map(snapshot, optimizers))


@every_rule
def test_every_rule_gives_the_bits_of_a_cpu_step(rule, device):
    optimizers = pair(device, rule.make, max_grad_norm=1.0, schedule=SCHEDULE)
    for opt in optimizers:
        run(opt, range(3)).eval()
    assert_agree(optimizers)


@pytest.mark.parametrize("everything", [True, False])
def test_prodigy_waits_for_all_weights_before_it_sums_over_them(everything, slow_link, device):
    def make(params, offload=False):
        groups = [{"params": params[:3], "offload": offload and everything}, {"params": params[3:]}]
        return schuss.Prodigy(groups, d0=0.01, d_coef=100.0, offload=offload)

    ours, theirs = (run(make(parameters(device, SHAPES), offload), range(4)) for offload in (True, False))

    assert ours.metrics()["d"] == pytest.approx(theirs.metrics()["d"], rel=1e-5)
    torch.testing.assert_close(snapshot(ours), snapshot(theirs))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_grad_norm": 1.0, "metrics_every": 1, "schedule": SCHEDULE},
        {"dtype": torch.bfloat16, "max_grad_norm_ratio": 0.5},
        {"dtype": torch.bfloat16, "master": "stochastic", "state_dtype": "int8"},
        {"dtype": torch.float16, "loss_scale": {"initial": 4, "window": 2}},
    ],
    ids=str,
)
@pytest.mark.usefixtures("late_copies")
def test_nothing_is_used_before_it_has_arrived(options, device):
    optimizers = [run(opt, range(4)) for opt in pair(device, **options)]
    assert_agree(optimizers)
    assert optimizers[0].metrics() == pytest.approx(optimizers[1].metrics(), rel=0, abs=0, nan_ok=True)


@pytest.mark.parametrize("max_grad_norm", [None, 1.0])
def test_a_bucket_goes_up_while_later_ones_are_still_coming_down(slow_link, max_grad_norm):
    run(schuss.AdamW(parameters(shapes=[(64,)] * 3), offload=True, max_grad_norm=max_grad_norm), [0])
    measuring = ["wait"] * 3 if max_grad_norm else []
    assert slow_link[:-4] == ["fetch"] * 6 + measuring + ["wait", "send"] * 3


def test_state_lives_on_the_host_and_resumes_there(device):
    options = {"dtype": torch.bfloat16, "state_dtype": "int8"}
    first, second = (pair(device, **options)[0] for _ in range(2))
    run(first, range(2))
    for source, target in zip(parameters_of(first), parameters_of(second), strict=True):
        target.data.copy_(source)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    for opt in (first, second):
        state = run(opt, range(2, 4)).state[parameters_of(opt)[0]]
        assert all(entry.is_cpu for entry in state.values())
        assert device == "cpu" or all(entry.is_pinned() for entry in state.values())
    assert_agree([first, second])


def test_state_that_a_framework_moved_to_the_device_comes_back(device):
    optimizers = [run(opt, [0]) for opt in pair(device)]
    for state in optimizers[0].state.values():
        state.update({key: entry.to(device) for key, entry in state.items()})
    assert_agree([run(opt, [1]) for opt in optimizers])


def test_outside_writes_missing_gradients_and_strided_tensors_are_respected(device):
    optimizers = pair(device, max_grad_norm=1.0)
    for opt in optimizers:
        params = parameters_of(run(opt, [0]))
        params[0].data.mul_(2)
        params[4].data = params[4].data.repeat(1, 2)[:, ::2]
        set_gradients(params, 1)
        params[0].grad = params[0].grad.t().contiguous().t()
        params[1].grad = None
        opt.step()
    assert_agree(optimizers)


def test_a_group_may_stay_on_its_device(device):
    optimizers = []
    for where, offload in ((device, True), ("cpu", False)):
        params = parameters(where, SHAPES)
        groups = [{"params": params[:2], "offload": False}, {"params": params[2:]}]
        optimizers.append(run(schuss.AdamW(groups, offload=offload, max_grad_norm=1.0), range(2)))
    assert optimizers[0].state[parameters_of(optimizers[0])[0]]["exp_avg"].device.type == device
    # Two devices add up the norm in another order.
    torch.testing.assert_close(*map(snapshot, optimizers))


def test_a_skipped_step_changes_nothing(device):
    opt = run(pair(device, dtype=torch.bfloat16, max_grad_norm=1.0)[0], [0])
    before = snapshot(opt)
    parameters_of(opt)[-1].grad[-1] = torch.inf
    with pytest.warns(RuntimeWarning, match="parameter 6"):
        opt.step()
    assert_same_bits(snapshot(opt), before)


@pytest.mark.usefixtures("ctrl_c")
def test_an_interrupt_between_buckets_leaves_a_whole_step(device, monkeypatch):
    optimizers = pair(device)

    def interrupt_once(link, copies):
        monkeypatch.setattr(_offload.Link, "send", send)
        signal.raise_signal(signal.SIGINT)
        send(link, copies)

    send = _offload.Link.send
    monkeypatch.setattr(_offload.Link, "send", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        run(optimizers[0], [0])
    run(optimizers[1], [0])
    assert_agree(optimizers)


def backward(opt, step, scale=lambda loss: loss):
    """Each gradient is the same on every device."""
    generator = torch.Generator().manual_seed(step)
    factors = [torch.randn(p.shape, generator=generator).to(p) for p in parameters_of(opt)]
    scale(sum((p * factor).sum() for p, factor in zip(parameters_of(opt), factors, strict=True))).backward()


def overlapped_pair(device, **options):
    return [
        schuss.AdamW(parameters(where, SHAPES), offload=offload, **options)
        for where, offload in ((device, "overlap"), ("cpu", False))
    ]


@pytest.mark.usefixtures("late_copies")
@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1.0, "metrics_every": 1}], ids=str)
def test_gradients_that_hooks_have_fetched_give_the_same_bits(options, device):
    optimizers = overlapped_pair(device, **options)
    for opt in optimizers:
        for step in range(3):
            backward(opt, step)
            opt.step()
            opt.zero_grad()
    assert_agree(optimizers)
    assert optimizers[0].metrics() == pytest.approx(optimizers[1].metrics(), rel=0, abs=0, nan_ok=True)


def test_hooks_fetch_each_gradient_once_and_the_step_only_the_weights(monkeypatch):
    def fetch(link, copies):
        fetched.extend(source.data_ptr() for _, source in copies)
        return real(link, copies)

    fetched, real = [], _offload.Link.fetch
    monkeypatch.setattr(_offload.Link, "fetch", fetch)
    opt = schuss.AdamW(parameters(shapes=[(64,)] * 3), offload="overlap", max_grad_norm=1.0)
    with opt.accumulating():
        backward(opt, 0)
    assert fetched == []
    backward(opt, 1)
    assert sorted(fetched) == sorted(p.grad.data_ptr() for p in parameters_of(opt))
    opt.step()
    assert fetched[3:] == [p.data_ptr() for p in parameters_of(opt)]


def _replace(params):
    params[0].grad, params[1].grad = -params[0].grad, None
    params[4].grad.data = 2 * params[4].grad


AFTER_BACKWARD = {
    "accumulation": lambda opt: backward(opt, 9),
    "clip_grad_norm_": lambda opt: torch.nn.utils.clip_grad_norm_(parameters_of(opt)[1:3], 0.0, foreach=True),
    "clip_grad_value_": lambda opt: torch.nn.utils.clip_grad_value_(parameters_of(opt), 0.1, foreach=True),
    "zero_grad": lambda opt: opt.zero_grad(set_to_none=False),
    "new gradients": lambda opt: _replace(parameters_of(opt)),
    "scaling through .data": lambda opt: parameters_of(opt)[4].grad.data.mul_(256),
    "negation through .data": lambda opt: parameters_of(opt)[4].grad.data.neg_(),
    "one bit through .data": lambda opt: parameters_of(opt)[0].grad.data.view(torch.int32)[2, 9].add_(1),
    "new weights": lambda opt: parameters_of(opt)[0].data.mul_(2),
}


@pytest.mark.parametrize("change", AFTER_BACKWARD.values(), ids=AFTER_BACKWARD)
def test_what_changes_after_the_hooks_reaches_the_step(change, device):
    optimizers = overlapped_pair(device, betas=(0.0, 0.9))  # so that the state holds the gradient's bits
    for opt in optimizers:
        backward(opt, 0)
        if device == "cuda":
            torch.cuda.synchronize()  # so that the copies have the old values
        change(opt)
        opt.step()
    assert_agree(optimizers)


def test_gradients_that_a_scaler_unscales_are_fetched_again(device):
    optimizers = overlapped_pair(device)
    for opt, where in zip(optimizers, (device, "cpu"), strict=True):
        scaler = torch.amp.GradScaler(where, init_scale=1024)
        backward(opt, 0, scaler.scale)
        if where == "cuda":
            torch.cuda.synchronize()
        scaler.step(opt)
    assert_agree(optimizers)


def test_a_fetched_gradient_is_not_kept_alive(device):
    opt, _ = overlapped_pair(device)
    backward(opt, 0)
    grad = weakref.ref(parameters_of(opt)[0].grad)
    opt.zero_grad()
    assert grad() is None


@pytest.mark.parametrize("option", ["main_grad", "in_backward", "reduce_grads"])
def test_overlap_is_refused_where_no_gradient_could_start_early(option):
    with pytest.raises(ValueError, match=f"offload='overlap' cannot go with '{option}' set to True"):
        schuss.AdamW(parameters(), offload="overlap", **{option: True})


def test_capturing_an_offloaded_step_is_refused():
    with pytest.raises(ValueError, match="'offload' cannot go with 'capturable'"):
        schuss.AdamW(parameters(), offload=True, capturable=True)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="this machine has no CUDA device")
def test_copies_wait_for_a_busy_cuda_stream_and_leave_nothing_on_the_gpu():
    shapes = [(2048, 2048)] * 4
    opt = schuss.AdamW(parameters("cuda", shapes), offload=True)
    params = parameters_of(opt)
    set_gradients(params, 0)
    allocated = torch.cuda.memory_allocated()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        for p in params:
            p.grad.neg_()
        opt.step()
        assert torch.cuda.memory_allocated() <= allocated
    assert_agree([opt, run(schuss.AdamW(parameters("cpu", shapes), maximize=True), [0])])
