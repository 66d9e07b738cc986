"""The kernels through the real NVRTC, their machine code, and their cache. None of it needs a GPU."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from schuss import _engine
from schuss._tools.bench import sass
from schuss._tools.bench.suites import instructions
from schuss.cli import app

pytestmark = pytest.mark.skipif(torch.version.cuda is None, reason="NVRTC comes with a CUDA build of torch")

MAINLY_SM_90 = [90, *(pytest.param(other, marks=pytest.mark.slow) for other in (80, 100))]
# Kept between runs. A file's name has a digest of its source.
LASTING_CACHE = Path(__file__).parents[2] / "build" / "kernels"

ADAMW = [
    ({"rule": "adamw", "metrics_every": 1}, "float32"),
    ({"rule": "adamw", "metrics_every": 1}, "bfloat16"),
    ({"rule": "adamw", "master": "split8", "state_dtype": "int8"}, "bfloat16"),
]
# Rules and formats know nothing of each other, so each appears once.
OTHERS = [
    ({"rule": "sgd"}, "float16"),
    ({"rule": "sgd", "master": "none"}, "float16"),
    ({"rule": "lion", "master": "stochastic"}, "bfloat16"),
    ({"rule": "lamb", "master": "fp32"}, "bfloat16"),
    ({"rule": "sophiag", "master": "none"}, "bfloat16"),
    ({"rule": "adamwschedulefree"}, "float32"),
    ({"rule": "sgdschedulefree"}, "float32"),
    ({"rule": "adafactor"}, "float32"),
    ({"rule": "rmsprop", "centered": True, "momentum": 0.9}, "float32"),
    *(
        ({"rule": rule}, "float32")
        for rule in ("adagrad", "nadam", "radam", "adamax", "adadelta", "asgd", "rprop")
    ),
    *(({"rule": rule}, "float32") for rule in ("ademamix", "stableadamw", "radamschedulefree", "prodigy")),
]
# The quick C++ tests in tests/cuda compile every rule and format with NVRTC too, for sm_90.
mainly_adamw = pytest.mark.parametrize(
    "cases", [pytest.param(ADAMW, id="adamw"), pytest.param(OTHERS, id="others", marks=pytest.mark.slow)]
)


@pytest.fixture(autouse=True)
def _lasting_cache(monkeypatch):
    monkeypatch.setenv("SCHUSS_CACHE_DIR", str(LASTING_CACHE))


@pytest.fixture
def cache(_lasting_cache, tmp_path, monkeypatch):
    """One that has only the stages, which are slow to compile."""
    shutil.copy(compiled(90, ADAMW[:1])[0], tmp_path)
    monkeypatch.setenv("SCHUSS_CACHE_DIR", str(tmp_path))
    return tmp_path


def compiled(architecture, cases):
    """The stages' file, and then those of the sweeps."""
    files = {file for group, dtype in cases for file in _engine.precompile(architecture, group, dtype, dtype)}
    return sorted(map(Path, files))


def kernel_name(file):
    return file.name.split("-")[0]


def precompile(*arguments):
    return CliRunner().invoke(app, ["precompile", *map(str, arguments)], catch_exceptions=False)


@mainly_adamw
@pytest.mark.parametrize("architecture", MAINLY_SM_90)
def test_every_rule_and_format_compiles(architecture, cases):
    files = compiled(architecture, cases)
    assert kernel_name(files[0]) == "schuss_stage"
    for file in files:
        assert f".text.{kernel_name(file)}\0".encode() in file.read_bytes()
    assert sass.run("cuobjdump", "--list-elf", files[-1]).strip().endswith(f".sm_{architecture}.cubin")


@mainly_adamw
def test_the_kernels_compile_with_the_oldest_nvrtc(cases):
    """Its front end crashes on constructs that later ones accept."""
    folder = Path(sys.prefix) / "old-nvrtc" / "nvidia" / "cuda_nvrtc" / "lib"
    if not folder.exists():
        pytest.skip("`make test` installs the oldest NVRTC")
    program = f"""
import ctypes, glob
for library in sorted(glob.glob("{folder}/libnvrtc[-.][bs]*")):
    ctypes.CDLL(library)
from schuss import _engine
for group, dtype in {cases}:
    print(*_engine.precompile(90, group, dtype, dtype), sep="\\n")
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    files = set(map(Path, result.stdout.splitlines()))
    assert set(map(kernel_name, files)) == set(map(kernel_name, compiled(90, cases)))


@pytest.mark.parametrize("architecture", MAINLY_SM_90)
def test_the_adamw_kernels_spill_no_registers(architecture):
    for file in compiled(architecture, ADAMW)[1:]:
        usage = sass.resource_usage(file)
        assert usage["STACK"] == usage["LOCAL"] == 0, usage


def test_the_benchmark_counts_the_instructions_of_the_8_bit_loop():
    count, integer, *_ = (result.value for result in instructions.rows(None, ())[0].measure(None))
    # AdamW's own arithmetic, with its division and square root, is over 20 instructions on other pipes.
    assert 20 < integer < count - 20


@pytest.mark.parametrize("architecture", MAINLY_SM_90)
def test_the_adamw_kernels_load_128_bits_at_a_time_and_use_no_atomics(architecture):
    stages, *sweeps = compiled(architecture, ADAMW[:2])
    for file in (stages, *sweeps):
        code = sass.run("nvdisasm", "--print-code", "--no-dataflow", file)
        assert not re.search(r"\b(ATOM|RED)[GS]?\.", code), file.name
        assert file == stages or re.search(r"\bLDG?\.E[.A-Z]*\.128\b", code), file.name


def test_the_command_compiles_what_its_options_ask_for(cache):
    result = precompile("--arch", "9.0", "--arch", "SM_90a", "--dtype", "float32", "--set", "rule=sgd")
    assert result.output == f"3 kernels are in {cache}\n"
    filled = sorted(cache.iterdir())
    assert compiled(90, [({"rule": "sgd"}, "float32")]) == filled


@pytest.fixture
def asked(monkeypatch):
    """What the command asks the engine for, without compiling the hundreds of kernels."""
    calls = []
    monkeypatch.setattr(_engine, "precompile", lambda *job: calls.append(job) or ["cache/kernel"])
    return calls


def test_by_default_the_command_compiles_every_rule_for_fp32_and_bf16(asked):
    assert precompile("--arch", "sm_80", "--arch", "sm_100").exit_code == 0
    types = [("float32", "float32"), ("bfloat16", "bfloat16"), ("bfloat16", "float32")]
    assert {(number, group["rule"], *pair) for number, group, *pair in asked} == {
        (number, rule, *pair) for number in (80, 100) for rule in _engine.rule_names(True) for pair in types
    }
    assert all(group.get("rank") for _, group, _, _ in asked if group["rule"].startswith("galore"))


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        ("rule: muon", {("muon", "fp32"), ("adamw", "fp32")}),
        ("{rule: galore_adamw8bit, rank: 4}", {("galore_adamw8bit", "int8"), ("adamw", "int8")}),
        ("{rule: soap, fallback: {rule: lion, state_dtype: bf16}}", {("soap", "fp32"), ("lion", "bf16")}),
    ],
)
def test_the_command_covers_a_matrix_rules_fallback(recipe, expected, asked, tmp_path):
    (tmp_path / "recipe.yaml").write_text(recipe)
    assert precompile("--arch", "90", "--recipe", tmp_path / "recipe.yaml").exit_code == 0
    assert {(group["rule"], group.get("state_dtype", "fp32")) for _, group, _, _ in asked} == expected


def test_the_command_covers_any_overlap_of_a_recipes_entries(asked, tmp_path):
    recipe = tmp_path / "recipe.yaml"
    rates = "".join(f"\n  - {{match: 'layers.{i}.*', lr: {i + 1}e-5}}" for i in range(100))
    recipe.write_text(f"""
schedule: {{name: cosine}}
groups:
  - {{role: matrix, state_dtype: int8, max_grad_value: 1}}
  - {{role: embedding, state_dtype: bf16}}
  - {{role: norm, max_grad_norm: 1}}
  - {{match: "head.*", amsgrad: true}}{rates}
""")
    result = precompile("--arch", "90", "--recipe", recipe, "--set", "total_steps=9", "--dtype", "float32")
    assert result.exit_code == 0, result.output
    groups = [group for _, group, _, _ in asked]
    assert {(group.get("state_dtype"), group.get("amsgrad")) for group in groups} == {
        (state, amsgrad) for state in (None, "bf16", "int8") for amsgrad in (None, True)
    }
    assert not any("max_grad_value" in group and "max_grad_norm" in group for group in groups)
    assert len(groups) < 50


def test_the_command_compiles_each_rule_of_a_recipe(tmp_path):
    recipe = tmp_path / "recipe.json"
    recipe.write_text(
        '{"betas": [0.9, 0.95], "groups": [{"role": "bias", "rule": "adafactor", "lr_mult": 2}]}'
    )
    expected = compiled(90, [({"rule": rule}, "float32") for rule in ("adamw", "adafactor")])
    result = precompile("--arch", "sm_90", "--recipe", recipe, "--dtype", "float32")
    assert result.output == f"{len(expected)} kernels are in {LASTING_CACHE}\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--arch h100", "--arch cannot be 'h100'. Write it as sm_90"),
        ("--arch sm_11", "cannot compile for sm_11. It knows sm_"),
        ("--arch sm_90 --dtype float64", "Choose from: float32, bfloat16, float16"),
        ("--arch sm_90 --dtype float16 --set master=split", "'master' must be 'auto', 'fp32' or 'none'"),
        ("--arch sm_90 --set rule=adamx", "adamx"),
        ("--arch sm_90 --recipe absent.yaml", "absent.yaml"),
    ],
)
def test_bad_input_is_one_message_and_compiles_nothing(arguments, message, tmp_path, monkeypatch):
    monkeypatch.setenv("SCHUSS_CACHE_DIR", str(tmp_path))
    result = precompile(*arguments.split())
    assert result.exit_code == 1
    assert message in result.output
    assert not any(tmp_path.iterdir())


def test_a_cache_that_cannot_be_written_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SCHUSS_CACHE_DIR", str(tmp_path / "file" / "cache"))
    result = precompile("--arch", "sm_90")
    assert result.exit_code == 1
    assert re.search(r"file/cache/?' cannot be written\. Set SCHUSS_CACHE_DIR", result.output)


@pytest.mark.parametrize(("variable", "below"), [("XDG_CACHE_HOME", "schuss"), ("HOME", ".cache/schuss")])
def test_the_cache_is_in_the_users_cache_folder_by_default(variable, below, tmp_path, monkeypatch):
    (tmp_path / below).mkdir(parents=True)
    for file in compiled(90, OTHERS[:1]):
        shutil.copy(file, tmp_path / below)
    monkeypatch.setenv("SCHUSS_CACHE_DIR", "")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv(variable, str(tmp_path))
    assert {file.parent for file in compiled(90, OTHERS[:1])} == {tmp_path / below}


def test_a_damaged_file_is_compiled_again_and_a_whole_one_is_not(cache):
    stages, sweep, _ = compiled(90, OTHERS[:1])
    whole, untouched = sweep.read_bytes(), stages.stat().st_ino
    for damaged in (b"", whole[:5], whole[:-100], whole[:500] + bytes([whole[500] ^ 1]) + whole[501:]):
        sweep.write_bytes(damaged)
        compiled(90, OTHERS[:1])
        assert sweep.read_bytes() == whole
    assert stages.stat().st_ino == untouched


def test_many_processes_fill_one_cache_at_once(cache):
    # They take NVRTC from this process, as importing torch would be most of their work.
    libraries = sorted(set(re.findall(r"/\S*libnvrtc\S*", Path("/proc/self/maps").read_text())))
    program = f"""
import ctypes
from schuss import _engine
for library in {libraries}:
    ctypes.CDLL(library)
print(flush=True), input()
_engine.precompile(90, {{"rule": "sgd"}}, "float16", "float16")
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    processes = [subprocess.Popen([sys.executable, "-c", program], **pipes) for _ in range(6)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        os.write(process.stdin.fileno(), b"\n")
    for process in processes:
        process.communicate()
        assert process.returncode == 0
    left = {file: file.stat().st_ino for file in cache.iterdir()}
    assert {file: file.stat().st_ino for file in compiled(90, OTHERS[:1])} == left


def test_neither_the_cpu_path_nor_precompile_looks_for_the_driver():
    program = """
import contextlib, schuss
from schuss import _engine
with contextlib.suppress(ValueError):  # It looks for NVRTC, which shows that the log tells such things.
    _engine.precompile(0, {"rule": "sgd"}, "float32", "float32")
import torch
param = torch.ones(3, requires_grad=True)
param.grad = torch.ones(3)
optimizer = schuss.AdamW([param], max_grad_norm=1.0)
optimizer.step(), optimizer.metrics(), optimizer.state_dict()
"""
    environment = {**os.environ, "LD_DEBUG": "files"}
    log = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True, check=True
    )
    wanted = set(
        re.findall(r"file=(\w+)\S* \[0\];  (?:needed|dynamically loaded) by \S*/_engine\.", log.stderr)
    )
    assert "libnvrtc" in wanted
    assert "libcuda" not in wanted


def test_a_missing_nvrtc_says_what_to_install(tmp_path):
    # The loader gives up at the first file of the name, so these hide a toolkit that the machine may have.
    for name in ("libnvrtc.so", "libnvrtc.so.12", "libnvrtc.so.13"):
        (tmp_path / name).touch()
    program = "from schuss import _engine; _engine.precompile(90, {'rule': 'sgd'}, 'float32', 'float32')"
    environment = {**os.environ, "LD_LIBRARY_PATH": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert re.search("ValueError: NVRTC.* is missing. Install a CUDA build of torch", result.stderr)
