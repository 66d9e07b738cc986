"""The benchmark's parts: a comparison means something only if the peers do the same work."""

import json
import sys
from dataclasses import replace
from functools import partial, reduce
from importlib import import_module
from operator import xor

import pytest
import torch
from typer.testing import CliRunner

import schuss
from schuss import _engine
from schuss._tools.bench import compiled, peers
from schuss._tools.bench.harness import Peer, Race, Result, Row, allocated
from schuss._tools.bench.ours import adamw, clipped_adamw
from schuss._tools.bench.suites import core, matrices, memory, rules
from schuss._tools.bench.workloads import Workload
from schuss.cli import app

CPU = torch.device("cpu")
TINY = Workload("tiny", CPU)


@pytest.mark.parametrize(
    ("model", "tensors", "elements"),
    [("gpt2-124m", 148, 124_439_808), ("llama-1b", 146, 1_235_814_400), ("2000x1024", 2000, 2_048_000)],
)
def test_models_have_their_published_sizes(model, tensors, elements):
    workload = Workload(model, CPU)
    assert (len(workload.shapes), workload.elements) == (tensors, elements)


@pytest.mark.parametrize("threads", [1, 3])
def test_the_ceiling_reads_and_rewrites_every_byte_once(threads):
    generator = torch.Generator().manual_seed(0)

    def stream(dtype):
        lengths = [dtype.itemsize * size for size in (1, 63, 64, 65, 2**16, 2**17 + 5)]
        return [torch.randint(256, (n,), dtype=torch.uint8, generator=generator).view(dtype) for n in lengths]

    def as_bytes(streams):
        return torch.cat([tensor.view(torch.uint8) for tensors in streams for tensor in tensors])

    read = [stream(torch.float32), stream(torch.bfloat16)]
    rewritten = [stream(torch.int8), stream(torch.int16), stream(torch.float32)]
    read_before, rewritten_before = as_bytes(read), as_bytes(rewritten)

    assert _engine.Traffic(read, rewritten).run(threads) == reduce(xor, read_before.tolist())
    assert torch.equal(as_bytes(read), read_before)
    assert torch.equal(as_bytes(rewritten), ~rewritten_before)


def test_the_ceiling_refuses_lists_that_do_not_match():
    with pytest.raises(ValueError, match="same sizes"):
        _engine.Traffic([[torch.ones(3)]], [[torch.ones(4)]])


def weights_after_three_steps(contender):
    """Gradients change size between steps: Adam would otherwise hide a peer that does not clip."""
    weights, grads = [], []

    class Watched(Workload):
        def random(self, shape, dtype=torch.float32, seed=0):
            # Values follow the position in the whole model, so a flat buffer gets the same ones.
            made = grads if seed else weights
            start = sum(tensor.numel() for tensor in made) % self.elements
            whole = super().random((self.elements,), torch.bfloat16, seed).to(dtype)
            made.append(whole[start:][: torch.Size(shape).numel()].clone().view(shape))
            return made[-1]

    with torch.compiler.set_stance("force_eager"):
        step = contender(Watched("tiny", CPU))
        first_grads = [grad.clone() for grad in grads]
        for scale in (1, -16, 1 / 16):
            for grad, first in zip(grads, first_grads, strict=True):
                grad.copy_(scale * first)
            step()
    return torch.cat([weight.flatten() for weight in weights[: len(TINY.shapes)]])


BF16 = partial(clipped_adamw, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("ours", "peer"),
    [
        (adamw, peers.fused),
        (adamw, compiled.FlatAdamW),
        (clipped_adamw, peers.clip_and_fused),
        (clipped_adamw, peers.folded_norm),
        (clipped_adamw, partial(compiled.FlatAdamW, clip=True)),
        (clipped_adamw, peers.reductions_and_fused),
        (clipped_adamw, compiled.adamw_with_metrics),
        (BF16, peers.master_weights),
        (BF16, partial(compiled.FlatAdamW, dtype=torch.bfloat16, clip=True)),
        (core.lion, peers.eager_lion),
        (core.lion, compiled.lion),
    ],
)
def test_each_peer_takes_the_step_that_we_take(ours, peer):
    expected = weights_after_three_steps(ours)
    # Steps are 1e-5 or more. A bf16 weight near a tie may round the other way, by one unit.
    rtol = 2**-7 if expected.dtype == torch.bfloat16 else 0
    torch.testing.assert_close(weights_after_three_steps(peer), expected, rtol=rtol, atol=1e-7)


@pytest.mark.parametrize(
    ("row", "peer"),
    [
        pytest.param(row, peer, id=f"{row.key}-{peer.name}")
        for row in rules.rows(CPU, ())
        for peer in row.measure.peers[:-1]  # The last only moves the bytes.
    ],
)
def test_each_peer_of_a_rule_takes_the_step_that_we_take(row, peer, monkeypatch):
    with monkeypatch.context() as patch:
        if peer.needs == "optimi":  # whose import fails with triton and no GPU
            patch.setitem(sys.modules, "triton", None)
        pytest.importorskip(peer.needs or "torch")
    expected = weights_after_three_steps(row.measure.ours)
    torch.testing.assert_close(weights_after_three_steps(peer.make), expected, rtol=0, atol=1e-7)


def test_a_peer_that_is_not_installed_stays_in_the_table():
    absent = Peer("absent", peers.fused, at_least=2, needs="a_package_that_does_not_exist")
    result = next(Race(adamw, [absent])(TINY))
    assert (result.measure, result.note, result.met) == ("vs absent", "not installed", None)


@pytest.mark.parametrize(
    ("source", "note"),
    [
        ("import a_dependency_that_is_absent", "will not import: No module"),
        ("raise OSError('no .so')", "will not run: no .so"),
    ],
)
def test_a_peer_that_is_broken_says_so_and_the_row_goes_on(source, note, tmp_path, monkeypatch):
    (tmp_path / "broken_peer.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    broken = Peer("broken", lambda workload: import_module("broken_peer"), needs="broken_peer")
    first, second, *_ = Race(adamw, [broken, Peer("torch", peers.fused)])(TINY)
    assert first.note.startswith(note)
    assert second.value > 0


def test_each_row_is_saved_as_it_ends_and_a_failed_one_stops_no_other(tmp_path, monkeypatch):
    report = tmp_path / "report.json"

    def saved_rows():
        return [result["row"] for result in json.loads(report.read_text())["runs"][0]["results"]]

    def fail(workload):
        raise RuntimeError(f"after {saved_rows()}")

    good = Row("first", "", lambda workload: [Result("one", 1.0)])
    monkeypatch.setattr(_engine, "instruction_set", lambda: "avx2")  # AVX-512 gets a second run.
    monkeypatch.setattr(core, "rows", lambda *_: [good, Row("second", "", fail), replace(good, key="third")])
    result = CliRunner().invoke(
        app, ["bench", "--suite=core", "--device=cpu", f"--json={report}", "--model=tiny"]
    )
    assert result.exit_code == 1
    assert "RuntimeError: after ['first']" in result.output
    assert "These rows failed, each with a traceback above: second." in result.output
    assert saved_rows() == ["first", "second", "third"]


def test_a_step_that_allocates_and_frees_a_temporary_misses_the_memory_target():
    result = allocated(lambda: torch.ones(5_000_000).sum(), TINY)
    if result.value is None:
        pytest.skip("this system does not report peak memory")
    assert result.value > 15
    assert result.met is False


def test_the_memory_suite_counts_every_byte_of_the_weights_and_their_state():
    # 81,152 of these 84,160 parameters are in matrices large enough for int8, which have 1,076 blocks.
    results = {r.measure: r.value for r in memory.rows(CPU, ())[0].measure(TINY)}
    narrow = (2 * 81_152 + 8 * 1076 + 8 * 3008) / 84_160
    expected = {"split and fp32": 12, "split8 and int8": 3 + narrow, "stochastic and int8": 2 + narrow}
    assert results == pytest.approx(expected, abs=0.01)


def test_the_plain_iteration_is_muon():
    ours, theirs = matrices.matrices(TINY), matrices.matrices(TINY)
    start = torch.cat([p.detach().flatten() for p in ours])
    steps = [schuss.Muon(ours, lr=0.02, ns_dtype="fp32").step, matrices.plain_muon(torch.float32, theirs)]
    for step in 2 * steps:
        step()

    own, other = (torch.cat([p.detach().flatten() for p in side]) - start for side in (ours, theirs))
    assert (own - other).norm() < 2e-5 * other.norm()


def test_every_row_of_the_matrix_rules_measures_something():
    for package in ("galore_torch", "pytorch_optimizer"):
        pytest.importorskip(package)
    results = [result for row in matrices.rows(CPU, ()) for result in row.measure(TINY)]

    assert [result.value > 0 for result in results] == [True] * 5
