"""The instructions of a clipped AdamW step with 8-bit state. Counting them needs no GPU."""

import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from schuss import _engine
from schuss._tools.bench import sass
from schuss._tools.bench.harness import Result, Row
from schuss._tools.bench.workloads import Workload

_OPTIONS: dict[str, Any] = {"master": "split8", "state_dtype": "int8", "max_grad_norm": 1.0}
_ELEMENTS_PER_THREAD = _ELEMENTS_PER_VECTOR = 8
_SHAPE = (16384, 768)

# callgrind starts late, as importing torch under it is slow. It counts between getppid and getpgrp.
_PROGRAM = f"""
import os, subprocess, torch, schuss
os.environ["SCHUSS_ISA"] = "avx2"
torch.set_num_threads(1)
torch.manual_seed(0)
weight = torch.randn(256, {_SHAPE[1]}).bfloat16().repeat({_SHAPE[0] // 256}, 1)
weight.grad = weight.flip(0)
optimizer = schuss.AdamW([weight], **{_OPTIONS})
optimizer.step()
subprocess.run(["callgrind_control", "--instr=on", str(os.getpid())], check=True)
os.getppid()
optimizer.step()
os.getpgrp()
os._exit(0)
"""


def _sm_90(workload: Workload) -> Iterator[Result]:
    if sass.tool("nvdisasm") is None:
        yield Result("per element", unit="", at_most=110, note="needs nvdisasm")
        return

    def kernels(**options: Any) -> list[str]:
        return _engine.precompile(90, {"rule": "adamw", **_OPTIONS, **options}, "bfloat16", "bfloat16")

    plain = kernels()
    for what, files in (("", plain), (" with metrics", set(kernels(metrics_every=1)) - set(plain))):
        # Only the update of 8-bit state reduces over the warp within its loop.
        found = {file: sass.shortest_loop(file, "REDUX") for file in files if "schuss_sweep" in file}
        ((file, loop),) = ((file, loop) for file, loop in found.items() if loop)
        integer = sum(map(sass.uses_integer_pipe, loop))
        usage = sass.resource_usage(file)
        yield Result(
            f"per element{what}", len(loop) / _ELEMENTS_PER_THREAD, "", at_most=None if what else 110
        )
        yield Result(
            "of those, on the integer pipe", integer / _ELEMENTS_PER_THREAD, "", at_most=None if what else 55
        )
        yield Result("registers", usage["REG"], "", at_most=128)  # for two blocks on an SM
        yield Result("spilled", usage["STACK"] + usage["LOCAL"], "B", at_most=0)


def _avx2(workload: Workload) -> Iterator[Result]:
    if workload.quick or not shutil.which("callgrind_control") or "avx2" not in _engine.instruction_sets():
        yield Result(
            "per vector", unit="", at_most=70, note="left out" if workload.quick else "needs valgrind"
        )
        return
    with tempfile.TemporaryDirectory() as folder:
        options = ["--instr-atstart=no", "--zero-before=getppid", "--dump-before=getpgrp"]
        command = ["valgrind", "--tool=callgrind", f"--callgrind-out-file={folder}/counts", *options]
        subprocess.run([*command, sys.executable, "-c", _PROGRAM], check=True, capture_output=True)
        (total,) = re.findall(r"^summary: (\d+)", Path(folder, "counts.1").read_text(), re.MULTILINE)
    yield Result("per vector", int(total) * _ELEMENTS_PER_VECTOR / (_SHAPE[0] * _SHAPE[1]), "", at_most=70)


def rows(device: torch.device, models: Sequence[str]) -> list[Row]:
    return [
        Row("sass", "Instructions in the sm_90 update loop, with split8 and int8", _sm_90, ["tiny"]),
        Row("callgrind", "Instructions in a whole step with AVX2, split8 and int8", _avx2, ["tiny"]),
    ]
