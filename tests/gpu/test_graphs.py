"""A captured step against eager ones, through all that could change an address which the graph keeps."""

import copy

import pytest
import torch

import schuss
from conftest import needs_gpu
from support import assert_same_bits, parameters_of, snapshot

pytestmark = [
    needs_gpu,
    pytest.mark.filterwarnings("ignore:schuss skipped", "ignore:The CUDA Graph is empty"),
]

SHAPES = [(0,), (1,), (3, 300), (700,)]
EVERYTHING = {
    "max_grad_norm": 1.0,
    "metrics_every": 1,
    "skip_sigma": 6,
    "loss_scale": {"initial": 4, "window": 2},
    "schedule": {"name": "cosine", "warmup_steps": 2, "total_steps": 10},
}


def noise(shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def parameters(shapes=SHAPES, dtype=torch.float32):
    params = [torch.nn.Parameter(noise(shape, 0).to("cuda", dtype)) for shape in shapes]
    for param in params:
        param.grad = torch.ones_like(param)
    return params


def capture(work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph


class Run:
    """An optimizer that has taken one step. It takes the later ones by replays, if `captured`."""

    def __init__(self, captured, dtype=torch.float32, **options):
        self.params = parameters(dtype=dtype)
        lr = torch.tensor(0.01, device="cuda")
        self.optimizer = schuss.AdamW(self.params, lr=lr, capturable=True, **EVERYTHING, **options)
        self.initial = copy.deepcopy(self.optimizer.state_dict())
        self.optimizer.step()
        self.step = capture(self.optimizer.step).replay if captured else self.optimizer.step

    def train(self, *seeds):
        for seed in seeds:
            for param in self.params:
                param.grad.copy_(noise(param.shape, seed))
            self.step()


def spoil_freed_memory():
    """Small tensors that take the place of whatever has been freed. A stray replay reads or writes them."""
    return [torch.full((size,), 777.0, device="cuda") for size in (1, 700, 900) for _ in range(12)]


def assert_replays_equal_eager_steps(history, **options):
    runs = [Run(captured, **options) for captured in (False, True)]
    for run in runs:
        history(run)
        bystanders = spoil_freed_memory()
        run.train(20, 21)
        assert (torch.cat(bystanders) == 777).all()
    eager, replayed = (run.optimizer for run in runs)
    assert_same_bits(snapshot(replayed), snapshot(eager))
    assert (
        replayed.state_dict()["param_groups"][0]["progress"]
        == eager.state_dict()["param_groups"][0]["progress"]
    )
    return eager, replayed


def test_replays_follow_the_rate_and_skip_like_eager_steps():
    def history(run):
        for seed in range(5):
            run.optimizer.param_groups[0]["lr"].mul_(0.9)
            run.train(seed)
        run.params[1].grad.fill_(float("nan"))
        run.step()
        run.optimizer.step()

    eager, replayed = assert_replays_equal_eager_steps(history)
    assert replayed.metrics() == pytest.approx(eager.metrics(), rel=0, abs=0, nan_ok=True)


@pytest.mark.parametrize("saved_as", [lambda lr: lr, torch.Tensor.cpu, float], ids=["cuda", "cpu", "float"])
def test_replays_follow_a_scheduler_after_a_load(saved_as):
    def history(run):
        scheduler = torch.optim.lr_scheduler.ExponentialLR(run.optimizer, 0.5)
        run.optimizer.step(), scheduler.step()
        saved = copy.deepcopy(run.optimizer.state_dict())
        saved["param_groups"][0]["lr"] = saved_as(saved["param_groups"][0]["lr"])
        run.train(1), scheduler.step()
        run.optimizer.load_state_dict(saved)
        run.train(2), scheduler.step()

    _, replayed = assert_replays_equal_eager_steps(history)
    assert replayed.param_groups[0]["lr"].item() == pytest.approx(0.0025)


def test_loading_the_state_from_before_the_warm_up_starts_the_replays_afresh():
    def history(run):
        run.train(1)
        run.optimizer.load_state_dict(run.initial)

    assert_replays_equal_eager_steps(history)


def test_replays_continue_from_a_state_dict_without_master_weights():
    def history(run):
        saved = run.optimizer.plain_state_dict()
        run.train(1)
        run.optimizer.load_state_dict(saved)

    assert_replays_equal_eager_steps(history, dtype=torch.bfloat16)


def test_replays_continue_from_the_live_state_dict_with_new_tensors_in_it():
    def history(run):
        run.train(1)
        saved = run.optimizer.state_dict()
        for entries in saved["state"].values():
            entries["exp_avg"] = entries["exp_avg"].neg()
        run.optimizer.load_state_dict(saved)

    assert_replays_equal_eager_steps(history)


def test_a_graph_outlives_larger_tables_and_shares_the_clock_with_a_later_group():
    def history(run):
        later = parameters([(5,)] * 40)
        run.optimizer.add_param_group({"params": later})
        run.optimizer.step()
        for param in later:
            param.grad = None

    assert_replays_equal_eager_steps(history)


def test_a_rate_that_is_replaced_stays_alive_for_the_graph():
    def history(run):
        group = run.optimizer.param_groups[0]
        run.optimizer.defaults["lr"] = group["lr"] = group["lr"].clone()

    assert_replays_equal_eager_steps(history)


def test_a_captured_backward_pass_sees_the_loss_scale_and_the_loss_change():
    def train(captured):
        (weight,) = parameters([(300,)])
        optimizer = schuss.AdamW([weight], capturable=True, **EVERYTHING)

        def step():
            optimizer.zero_grad()
            loss = weight.square().sum()
            optimizer.scale(loss).backward()
            optimizer.step(loss=loss)

        with torch.cuda.stream(side := torch.cuda.Stream()):
            side.wait_stream(torch.cuda.default_stream())
            step()
        torch.cuda.synchronize()
        run = capture(step).replay if captured else step
        for _ in range(5):
            run()
        return snapshot(optimizer), optimizer.state_dict()["param_groups"][0]["progress"]

    (eager, progress), (replayed, replayed_progress) = train(False), train(True)
    assert_same_bits(replayed, eager)
    assert replayed_progress == progress
    assert progress["loss_scale"] == 32


def test_rates_that_one_captured_tensor_cannot_hold_are_refused_before_the_load():
    groups = [{"params": [param]} for param in parameters()]
    optimizer = schuss.AdamW(groups, lr=torch.tensor(0.5, device="cuda"), capturable=True, **EVERYTHING)
    saved = copy.deepcopy(optimizer.state_dict())
    optimizer.step()
    capture(optimizer.step)
    before = snapshot(optimizer)
    saved["param_groups"][2]["lr"] = 0.25
    with pytest.raises(ValueError, match="groups 0 and 2 have different 'lr'"):
        optimizer.load_state_dict(saved)
    assert_same_bits(snapshot(optimizer), before)


@pytest.mark.parametrize(
    ("capturable", "work", "message"),
    [
        (False, lambda optimizer: optimizer.step(), "capturable=True"),
        (True, lambda optimizer: optimizer.step(), "Run one step"),
        (True, lambda optimizer: optimizer.scale(parameters_of(optimizer)[1]), "'loss_scale' is on the CPU"),
    ],
)
def test_a_capture_before_the_first_step_is_refused(capturable, work, message):
    lr = torch.tensor(0.01, device="cuda")
    optimizer = schuss.AdamW(parameters(), lr=lr, capturable=capturable, **EVERYTHING)
    with pytest.raises(ValueError, match=message):
        capture(lambda: work(optimizer))
    assert not optimizer.state


@pytest.mark.parametrize(
    ("lr", "loss", "name"),
    [
        (torch.tensor(0.01), None, "'lr' of group 0"),
        (0.01, torch.tensor(1.0), "'loss'"),
        (0.01, 1.0, "'loss'"),
    ],
)
def test_a_value_on_the_cpu_is_refused_in_a_capture(lr, loss, name):
    optimizer = schuss.AdamW(parameters(), lr=lr, capturable=True, **EVERYTHING)
    optimizer.step(loss=loss)
    with pytest.raises(ValueError, match=f"{name} is on cpu.* Pass a tensor on cuda:0"):
        capture(lambda: optimizer.step(loss=loss))
