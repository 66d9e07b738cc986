import json
import math
import os
import re
import subprocess
import sys
from functools import partialmethod
from unittest import mock

import pytest
import torch
from matplotlib.image import imread
from typer.testing import CliRunner

import schuss
from schuss import _engine
from schuss._tools.bench.workloads import MODELS
from schuss._tools.demo.model import GPT
from schuss._tools.demo.text import Corpus
from schuss._tools.demo.training import train
from schuss.cli import app


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def few_windows(monkeypatch):
    """Evaluating on all the held-out text would take most of a short run's time."""
    monkeypatch.setattr(Corpus, "held_out", partialmethod(Corpus.held_out, 4))


def run(command):
    result = CliRunner().invoke(app, command, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def figures(output, name):
    """Training loss, held-out loss, optimizer time, whole time and state size from the demo's table."""
    (line,) = (line for line in output.splitlines() if line.startswith(f"│ {name} "))
    return list(map(float, re.findall(r"\d+\.\d+", line)))


def test_help_imports_neither_torch_nor_matplotlib():
    command = [sys.executable, "-X", "importtime", "-m", "schuss", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(name in result.stdout for name in ("demo", "bench", "info"))
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "matplotlib"}


def test_info_shows_version_instruction_set_threads_and_gpu():
    output = run("info")
    assert re.search(rf"schuss +{_engine.version()}\n", output)
    assert re.search(rf"instruction set +{_engine.instruction_set()} ", output)
    assert re.search(rf"threads +{torch.get_num_threads()}\n", output)
    assert (torch.cuda.get_device_name(0) if torch.cuda.is_available() else "none") in output


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("demo --data missing.txt", "missing.txt"),
        ("demo --data short.txt", "short.txt holds 5 bytes"),
        ("demo --recipe missing.yaml", "missing.yaml"),
        ("demo --steps 0", "--steps"),
        ("demo --plot missing/loss.png", "no folder missing"),
        ("demo --device cuda:99", "--device cuda:99 is not on this machine"),
        ("bench --device gpu", "Choose from"),
        ("bench --suite cor", "Choose from: core"),
        ("bench --row clipping", "clip, bf16"),
        ("bench --model gpt5", "gpt2-124m"),
        ("bench --device cpu --also-isa mmx", "--also-isa mmx"),
        ("bench --json missing/results.json", "no folder missing"),
        ("precompile --arch 90 --dialect olmo --set dialect=olmo", "each key once"),
    ],
)
def test_a_mistake_gets_one_message_before_any_work(command, message, tmp_path):
    (tmp_path / "short.txt").write_text("short")
    result = CliRunner().invoke(app, command, catch_exceptions=False)
    assert result.exit_code in (1, 2)
    assert message in result.output
    assert [path.name for path in tmp_path.iterdir()] == ["short.txt"]


def test_the_demo_learns_as_torch_does_and_saves_a_plot(few_windows):
    output = run("demo --steps 10")
    ours, theirs = figures(output, "schuss AdamW"), figures(output, "torch fused AdamW")
    assert ours[1] < 0.8 * math.log(256)
    assert ours[:2] == pytest.approx(theirs[:2], abs=1e-3)
    assert ours[4] == theirs[4]
    narrow = figures(output, "schuss 8-bit, bf16")
    assert narrow[:2] == pytest.approx(theirs[:2], rel=0.01)
    assert narrow[4] == pytest.approx(3 / 8 * theirs[4], rel=0.05)
    assert imread("schuss-demo.png").std() > 0


def test_the_demo_trains_on_a_file_of_any_bytes(tmp_path, few_windows):
    (tmp_path / "$x_[red]^$.txt").write_bytes(b"\xff\x00" * 400)
    output = run("demo --steps 3 --data $x_[red]^$.txt --plot loss.png")
    assert "$x_[red]^$.txt" in output
    assert figures(output, "schuss AdamW")[1] < 4  # English takes many more steps to get there
    assert (tmp_path / "loss.png").exists()


def test_the_demo_races_recipes_and_measures_their_state(tmp_path, few_windows):
    (tmp_path / "two.yaml").write_text("{rule: adamw, lr: 0.001}")
    (tmp_path / "one.yaml").write_text("{rule: lion, lr: 0.0001}")
    output = run("demo --steps 2 --recipe two.yaml --recipe one.yaml")
    megabytes = sum(parameter.nbytes for parameter in GPT().parameters()) / 1e6
    assert figures(output, "two")[4] == pytest.approx(2 * megabytes, abs=0.01)
    assert figures(output, "one")[4] == pytest.approx(megabytes, abs=0.01)
    # The steps to the first one's final loss, which Lion's small rate does not reach.
    assert re.search(r"│ two .* 2 │\n│ one .* never │", output)


def test_the_demos_seed_changes_the_run(tmp_path, few_windows):
    (tmp_path / "one.yaml").write_text("rule: adamw")
    outputs = (run(f"demo --steps 1 --recipe one.yaml {seed}") for seed in ("", "--seed 0", "--seed 1"))
    default, same, other = (figures(output, "one")[:2] for output in outputs)
    assert default == same != other


def test_a_bad_recipe_stops_the_race_before_it_starts(tmp_path):
    (tmp_path / "good.yaml").write_text("rule: adamw")
    (tmp_path / "bad.yaml").write_text("{rule: adamw, lr: -1}")
    result = CliRunner().invoke(app, "demo --steps 100000 --recipe good.yaml --recipe bad.yaml")
    assert result.exit_code == 1
    assert re.search(r"Error: bad: .*-1", result.output)


def test_held_out_text_is_never_trained_on(tmp_path):
    (tmp_path / "text").write_bytes(bytes(range(256)))
    corpus = Corpus(tmp_path / "text", context=8)
    trained, held_out = next(corpus.batches(10_000)).unique(), corpus.held_out().unique()
    assert len(trained) > 220
    assert len(held_out) >= 9
    assert not torch.isin(held_out, trained).any()


def test_the_model_cannot_see_the_byte_that_it_predicts():
    model, logits = GPT(width=16, layers=1), []
    model.lm_head.register_forward_hook(lambda _module, _inputs, output: logits.append(output[0]))
    model(torch.tensor([[1, 2, 3, 4]]))
    model(torch.tensor([[1, 2, 9, 4]]))
    assert torch.equal(logits[0][:2], logits[1][:2])
    assert not torch.equal(logits[0][2], logits[1][2])


def test_a_training_run_depends_on_its_seed_alone():
    def losses(seed):
        model, corpus = GPT(width=16, layers=1, seed=seed), Corpus(context=8)
        return train(model, schuss.AdamW(model.parameters()), corpus.batches(seed=seed), 3).losses

    assert losses(1) == losses(1) != losses(2)


def bench(options, tmp_path):
    with mock.patch("gc.collect"):  # which would walk all that other tests have imported, for each peer
        output = run(f"bench --model tiny --seconds 0 --json results.json {options}")
    return output, json.loads((tmp_path / "results.json").read_text())["runs"]


@pytest.mark.slow
def test_the_suites_of_time_on_the_host_modifiers_and_memory_measure_every_row(tmp_path):
    _, (first, *_) = bench(
        "--device cpu --suite host_time --suite modifiers --suite memory --quick", tmp_path
    )
    unmeasured = {r["note"] for r in first["results"] if r["value"] is None}
    assert unmeasured <= {"left out", "not measurable here", "only the emulated GPU counts bytes"}
    assert {r["suite"] for r in first["results"]} == {"host_time", "modifiers", "memory"}


def test_the_benchmark_reports_every_row_with_its_verdict(tmp_path, monkeypatch):
    monkeypatch.setitem(MODELS, "2000x1024", MODELS["148x8"])
    monkeypatch.setattr(_engine, "instruction_set", lambda: "avx2")  # AVX-512 gets a second run.
    output, runs = bench("--suite core --suite sizes --quick", tmp_path)
    results = runs[0]["results"]
    assert {r["row"] for r in results} == {"adamw", "clip", "bf16", "metrics", "small", "lion", "size"}
    assert all(r["measure"] in output for r in results)
    assert all(r["value"] is not None or r["note"] for r in results)
    compared = [r for r in results if r["peer_ms"] and r["at_least"]]
    assert len(compared) >= 6
    for r in compared:
        assert r["value"] == pytest.approx(r["peer_ms"] / r["schuss_ms"])
        assert r["met"] == (r["value"] >= r["at_least"])


def run_in_this_process(command, env):
    """In place of subprocess.run, whose process would take seconds to import torch."""
    assert command[:3] == [sys.executable, "-m", "schuss"]
    with mock.patch.dict(os.environ, env):
        return subprocess.CompletedProcess(command, CliRunner().invoke(app, command[3:]).exit_code)


@pytest.mark.parametrize("start", [run_in_this_process, pytest.param(subprocess.run, marks=pytest.mark.slow)])
def test_the_benchmark_repeats_a_row_with_another_instruction_set(start, tmp_path, monkeypatch):
    monkeypatch.setattr("schuss._tools.bench.runner.subprocess", mock.Mock(run=start))
    other = next(name for name in _engine.instruction_sets() if not name.startswith("avx"))
    _, (first, second) = bench(f"--device cpu --row lion --quick --also-isa {other}", tmp_path)
    assert (first["instruction_set"], second["instruction_set"]) == (_engine.instruction_set(), other)
    assert {(r["row"], r["model"]) for r in second["results"]} == {("lion", "tiny")}
