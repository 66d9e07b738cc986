import gc
import itertools
import os
import re
import signal
import sys
from collections import defaultdict

import pytest
import torch

from sampling import covering, sampled_product
from upstream import import_upstream

NO_GPU = "this machine has no CUDA device"
EMULATED = "SCHUSS_EMULATED_GPU" in os.environ  # under tests/cuda/emulate

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason=NO_GPU)
# Each further kernel is compiled twice there, by NVRTC and for the host.
slow_if_emulated = [pytest.mark.slow] if EMULATED else []

# A product of parameters with more cases than this runs as a covering sample, and the rest is slow.
MOST_COMBINATIONS = 4

# What the emulated GPU cannot show, and why.
NOT_EMULATED = {
    "test_a_tensor_past_two_to_the_31_elements_is_updated_to_its_end": "would take minutes",
    "test_two_optimizers_step_in_two_threads": "serves one thread at a time",
    "test_threads_that_share_an_optimizer_lose_no_step": "serves one thread at a time",
    "test_lives_in_two_threads_do_not_touch_each_other": "serves one thread at a time",
    "test_every_collective_runs_on_the_back_end_of_the_device": "has no NCCL",
    "test_a_single_rank_owns_everything_on_the_back_end_of_the_device": "has no NCCL",
    "test_ctrl_c_leaves_a_call_whole_or_not_begun": "runs Python code, which Ctrl-C would interrupt",
    "test_ctrl_c_leaves_a_load_whole_or_not_begun": "runs Python code, which Ctrl-C would interrupt",
}


def pytest_addoption(parser):
    parser.addoption("--cuda", action="store_true", help="only the tests that need a GPU")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """A GPU machine has few packages and no network, so there a file that needs another is skipped."""
    report = yield
    if collector.config.getoption("--cuda") and report.failed:
        missing = re.search(r"No module named '(?!schuss)\w+'|transformers \d\S* lacks", report.longreprtext)
        if missing:
            report.outcome, report.longrepr = (
                "skipped",
                (str(collector.path), 0, f"it needs a package that is missing or too old: {missing[0]}"),
            )
    return report


def _is_for_gpu(item):
    return any(mark.kwargs.get("reason") == NO_GPU for mark in item.iter_markers("skipif"))


def _mark_combinations_slow(items):
    """Each test has a sample of its own, so that between them they meet many pairs."""
    by_test = defaultdict(dict)
    for item in items:
        if hasattr(item, "callspec") and not item.get_closest_marker("slow") and not _is_for_gpu(item):
            by_test[item.path.name, item.originalname][tuple(item.callspec._idlist)] = item
    for (_, name), cases in by_test.items():
        if len(cases) > MOST_COMBINATIONS:
            for case in cases.keys() - covering(list(cases), name):
                cases[case].add_marker(pytest.mark.slow)


def pytest_collection_modifyitems(config, items):
    _mark_combinations_slow(items)
    for item in filter(_is_for_gpu, items if EMULATED else ()):
        if reason := NOT_EMULATED.get(item.originalname):
            item.add_marker(pytest.mark.skip(f"{item.originalname}: the emulated GPU {reason}"))
    if config.getoption("--cuda"):
        config.hook.pytest_deselected(items=[item for item in items if not _is_for_gpu(item)])
        items[:] = filter(_is_for_gpu, items)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The hosts' imports leave a great many objects, which the garbage collector would keep walking."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # Otherwise nanobind reports what other packages hold as leaks.


@pytest.fixture(params=["sample", pytest.param("all", marks=pytest.mark.slow)])
def product(request):
    """itertools.product for a test that loops by itself, as one on several ranks does."""
    return sampled_product if request.param == "sample" else itertools.product


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def _one_thread_and_a_seed():
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_accumulation_under_way():
    """accelerate keeps that for the whole process, and skips steps after a test that has ended in one."""
    if state := sys.modules.get("accelerate.state"):
        state.GradientState()._set_sync_gradients(True)


@pytest.fixture
def ctrl_c():
    """Makes SIGINT raise KeyboardInterrupt. A job in the background starts with it ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture(scope="session")
def olmo_optim():
    return import_upstream("olmo.optim")
