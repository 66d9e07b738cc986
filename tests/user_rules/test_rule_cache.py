"""When a user's rule is compiled, and where that is kept."""

import itertools
import os
import shutil
import subprocess
import sys

import pytest
import torch
from typer.testing import CliRunner

import schuss
from own_rules import EXAMPLES, MOMENTS, python_adamw
from schuss import _engine
from schuss.cli import app
from support import assert_same_bits, give_gradients, random_parameters, snapshot

_factors = itertools.count(2)


def new_rule():
    """One that this process has not loaded."""
    factor = next(_factors)

    @schuss.rule(**{'a"; #include <b>': "signed"})
    def uncached(g, p, s, t, *, scale=1.0):
        return factor * scale * torch.tanh(g) / t

    return factor


def stepped(**options):
    torch.manual_seed(0)
    params = random_parameters([(300,)])
    opt = schuss.Optimizer(params, "uncached", **options)
    give_gradients(params)
    opt.step()
    return opt


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    """Counts them, in an empty cache."""
    log, compiler = tmp_path / "log", tmp_path / "c++"
    log.touch()
    compiler.write_text(f'#!/bin/sh\necho >> "{log}"\nexec {shutil.which("c++")} "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("SCHUSS_CACHE_DIR", str(tmp_path / "a cache"))
    return lambda: len(log.read_text())


def test_no_number_compiles_again_and_no_name_reaches_the_compiler(compilations):
    new_rule()
    schuss.plan(torch.nn.Linear(2, 2), {"rule": "uncached"})
    assert compilations() == 0
    opt = stepped()
    opt.param_groups[0].update(lr=0.5, scale=3.0, weight_decay=0.1)
    opt.step()
    stepped(scale=2.0, max_grad_norm=1.0, caution=True, metrics_every=1)
    assert compilations() == 1
    assert 'a"; #include <b>' in opt.state[opt.param_groups[0]["params"][0]]


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("PATH", "/nowhere", r"no C\+\+ compiler on the PATH. Install g\+\+"),
        ("CXX", "no-such-compiler", "CXX is 'no-such-compiler', which is no program"),
        ("CXX", "false -m64", "false -m64' has failed. Set CXX"),
        ("TMPDIR", "/nowhere", "Set TMPDIR to a folder that can be written"),
    ],
)
def test_without_a_compiler_nothing_changes(variable, value, message, tmp_path, monkeypatch):
    new_rule()
    params = random_parameters([(3,), (3,)])
    opt = schuss.Optimizer([{"params": params[:1]}, {"params": params[1:], "rule": "uncached"}])
    give_gradients(params)
    before = snapshot(opt)
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("SCHUSS_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv(variable, value)
    with pytest.raises(
        ValueError, match=rf"test_rule_cache.py:\d+: the rule 'uncached' cannot be .*{message}"
    ):
        opt.step()
    assert_same_bits(snapshot(opt), before)


@pytest.mark.parametrize(
    "name", [pytest.param(s, marks=pytest.mark.slow) for s in _engine.instruction_sets()]
)
def test_every_instruction_set_gives_the_same_bits(name, monkeypatch):
    new_rule()
    expected = snapshot(stepped())
    monkeypatch.setenv("SCHUSS_ISA", name)
    assert_same_bits(snapshot(stepped()), expected)


RUN = f"""
import runpy, schuss, torch
runpy.run_path({str(EXAMPLES / "adam_atan2.py")!r})
p = torch.ones(5, requires_grad=True)
p.grad = torch.ones(5)
schuss.Optimizer([p], "adam_atan2", lr=0.5).step()
assert abs(p[0].item() - (1 - 0.5 * 1.27 * torch.pi / 4)) < 1e-6
"""


def run(**environment):
    subprocess.run([sys.executable, "-c", RUN], env=os.environ | environment, check=True)


@pytest.mark.slow
def test_later_processes_use_the_cache_unless_it_is_damaged_or_others_can_write_it(compilations, tmp_path):
    run()
    run()
    run(CXX="", PATH="/nowhere")
    assert compilations() == 1

    (module,) = tmp_path.rglob("*.so")
    module.write_bytes(module.read_bytes()[:5000])
    run()
    assert compilations() == 2
    module.parent.chmod(0o777)
    run()
    assert compilations() == 3


@pytest.mark.slow
@pytest.mark.skipif(shutil.which("clang++") is None, reason="clang++ is not installed")
def test_clang_gives_the_same_bits(monkeypatch):
    monkeypatch.setenv("CXX", "clang++")

    @schuss.rule(**MOMENTS)
    def by_clang(g, p, s, t, *, betas=(0.9, 0.999), eps=1e-8):
        return python_adamw(
            torch.where(g != g, g.exp().atan2(p) ** p.log().tanh(), g), p, s, t, betas=betas, eps=eps
        )

    def trained(rule):
        torch.manual_seed(0)
        params = random_parameters([(16, 515)], dtype=torch.bfloat16)
        opt = schuss.Optimizer(params, rule, weight_decay=0.1, state_dtype="int8")
        for _ in range(3):
            give_gradients(params)
            opt.step()
        return snapshot(opt)

    assert_same_bits(trained("by_clang"), trained("adamw"))


def command(*words):
    return CliRunner().invoke(app, list(map(str, words)))


def test_a_command_runs_a_file_of_rules(tmp_path):
    rules, recipe = tmp_path / "rules.py", tmp_path / "recipe.yaml"
    rules.write_text("import schuss\n@schuss.rule\ndef from_file(g, p, s, t):\n    return g.tanh()\n")
    recipe.write_text("rule: from_file\n")

    assert "--rules" in command("convert", recipe).output
    assert "rule: from_file" in command("convert", recipe, "--rules", rules).output


@pytest.mark.slow
@pytest.mark.skipif(torch.version.cuda is None, reason="NVRTC comes with a CUDA build of torch")
def test_precompile_covers_an_optimizer_with_two_rules(tmp_path, monkeypatch):
    monkeypatch.setenv("SCHUSS_CACHE_DIR", str(tmp_path))
    (tmp_path / "recipe.yaml").write_text("{rule: mars, groups: [{role: bias, rule: adam_atan2}]}")
    files = ("--rules", EXAMPLES / "mars.py", "--rules", EXAMPLES / "adam_atan2.py")
    done = command(
        "precompile", "--arch", "90", "--dtype", "float32", "--recipe", tmp_path / "recipe.yaml", *files
    )

    assert done.exit_code == 0, done.output
    # A stage kernel's name has the numbers of its users' rules.
    assert sorted(file.name.split("-")[0].count("_") - 1 for file in tmp_path.glob("*stage*.cubin")) == [
        1,
        1,
        2,
    ]
