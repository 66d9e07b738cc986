"""Reads the SASS of a compiled CUDA kernel."""

import os
import re
import shutil
import subprocess
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

# What sm_90 runs on the pipe that Nsight Compute calls ALU, at half the rate of issue. It has the comparisons
# and selections of floats too. IMAD runs on the FMA pipe.
_INTEGER_PIPE = re.compile(
    r"(BMSK|CS2R|FCHK|FMNMX|FSEL|FSETP|IABS|IADD3|IMNMX|ISETP|LEA|LOP3|MOV|P2R|PLOP3|PRMT|R2P|SEL|SGXT|SHF"
    r"|VIADD|VIADDMNMX|VIMNMX3?)\b"
)


def tool(name: str) -> str | None:
    """One of the CUDA toolkit's binary utilities. Triton, which comes with torch, has copies."""
    triton = find_spec("triton")
    copies = [str(Path(triton.origin).parent / "backends/nvidia/bin")] if triton and triton.origin else []
    return shutil.which(name, path=os.pathsep.join([*copies, *os.get_exec_path()]))


def run(name: str, *arguments: str | Path) -> str:
    return subprocess.run([tool(name) or name, *arguments], capture_output=True, text=True, check=True).stdout


def resource_usage(cubin: str | Path) -> dict[str, int]:
    usage = run("cuobjdump", "--dump-resource-usage", cubin)
    return {name: int(count) for name, count in re.findall(r"(\w+):(\d+)", usage)}


def uses_integer_pipe(instruction: str) -> bool:
    return _INTEGER_PIPE.match(instruction) is not None


def shortest_loop(cubin: str | Path, opcode: str) -> list[str]:
    """The instructions of the shortest loop that has this opcode, without their predicates.

    Basic blocks that call a subroutine are left out: those are the rare cases of a division or a square root.
    """
    code: list[str] = []
    labels: dict[str, int] = {}
    branches: dict[int, str] = {}
    lines = r"^(\.L\w+):|^\s+/\*\w+\*/\s+(@\S+ )?(.*);"
    for label, predicate, instruction in re.findall(lines, run("nvdisasm", "-c", cubin), re.MULTILINE):
        if label:
            labels[label] = len(code)
            continue
        if predicate and instruction.startswith("BRA"):
            branches[len(code)] = re.findall(r"\.L\w+", instruction)[0]
        code.append(instruction)

    starts = sorted({*labels.values(), *(i + 1 for i, text in enumerate(code) if text.startswith("BRA"))})
    loops = []
    for end, label in branches.items():
        blocks = [code[a:b] for a, b in pairwise(starts) if labels[label] <= a <= end]
        loop = [text for block in blocks if not any(t.startswith("CALL") for t in block) for text in block]
        if any(text.startswith(opcode) for text in loop):
            loops.append(loop)
    return min(loops, key=len, default=[])
