"""The wheel, as `make test-wheel` has installed it: in an empty virtualenv, with no compiler on the path."""

import importlib.metadata
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import schuss

PACKAGE = Path(schuss.__file__).parent

_STEP_BESIDE_TORCH = """
import os, re
from pathlib import Path
import {}
import schuss, torch

def threads():
    return set(os.listdir("/proc/self/task"))

torch.set_num_threads(1)
weight = torch.ones(1 << 22)
weight.grad = torch.ones(1 << 22)
optimizer = schuss.AdamW([weight])
torch.set_num_threads(4)
before = threads()
optimizer.step()
pool = threads()
assert len(pool - before) == 3
weight.add_(1)
assert threads() == pool
print(*set(re.findall(r"/\\S*/lib[gi]?omp\\S*", Path("/proc/self/maps").read_text())))
"""


def test_it_is_a_typed_manylinux_wheel_that_brings_no_library_of_its_own():
    distribution = importlib.metadata.distribution("schuss")
    assert PACKAGE.is_relative_to(sys.prefix)
    assert "-manylinux_" in distribution.read_text("WHEEL")
    assert distribution.version == schuss.__version__
    names = [file.name for file in distribution.files]
    assert [name.partition(".")[0] for name in names if ".so" in name] == ["_engine"]
    assert {"py.typed", "_engine.pyi"} <= set(names)


@pytest.mark.parametrize("first", ["torch", "schuss._engine"])
def test_it_steps_on_the_threads_of_torchs_openmp_runtime_whichever_is_imported(first):
    command = [sys.executable, "-c", _STEP_BESIDE_TORCH.format(first)]
    runtimes = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.split()
    assert [Path(file).parent for file in runtimes] == [Path(torch.__file__).resolve().parent / "lib"]


def test_its_adamw_follows_torchs():
    torch.manual_seed(0)
    ours = torch.randn(131, 515)
    theirs = ours.clone()
    optimizers = schuss.AdamW([ours]), torch.optim.AdamW([theirs])
    for _ in range(3):
        ours.grad = theirs.grad = torch.randn_like(ours)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs, rtol=2e-6, atol=1e-6)


def test_its_command_runs_the_demo(tmp_path):
    subprocess.run(["schuss", "demo", "--steps", "5"], cwd=tmp_path, check=True)
    assert (tmp_path / "schuss-demo.png").exists()
