"""The benchmark on a user's own model: the step on its shapes, and whole iterations."""

import copy
import json

import pytest
import torch
from typer.testing import CliRunner

from schuss._tools.bench import bf16_products, own_model
from schuss._tools.bench.suites import iterations
from schuss._tools.demo.model import GPT
from schuss.cli import app

transformers = pytest.importorskip("transformers")
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def model():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "vocab_size": 50}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=2))


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    model.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setattr("schuss._engine.instruction_set", lambda: "avx2")  # AVX-512 gets a second run.
    monkeypatch.setattr("gc.collect", lambda: 0)  # which would walk all of transformers for each peer
    monkeypatch.setattr(iterations, "BATCHES", {"cpu": ((1, 4, 1), (2, 8, 1))})

    def run(*words):
        fixed = ["bench", "--device=cpu", "--quick", "--seconds=0", f"--json={tmp_path / 'out.json'}"]
        result = CliRunner().invoke(app, [*fixed, *words], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.output, json.loads((tmp_path / "out.json").read_text())["runs"][0]["results"]

    return run


def test_the_step_is_timed_on_the_shapes_of_a_folder(model, folder, bench):
    assert list(own_model.shapes_of(folder, CPU).values()) == [p.shape for p in model.parameters()]
    output, results = bench("--model", folder)
    assert f"{model.num_parameters():,} parameters." in output
    assert {r["row"] for r in results if r["peer_ms"] and r["model"] == folder} == {"clip", "bf16", "split8"}
    assert "missed" not in output
    assert {r["met"] for r in results} == {None}


def test_a_model_that_does_not_fit_loses_its_last_layers_and_says_so(model, folder, monkeypatch, capsys):
    monkeypatch.setattr(
        own_model, "_room", lambda _: own_model._BYTES_PER_ELEMENT * model.num_parameters() - 1
    )
    kept = [p.shape for name, p in model.named_parameters() if ".1." not in name]
    assert list(own_model.shapes_of(folder, CPU).values()) == kept
    assert "1 of its 2 layers" in capsys.readouterr().out
    monkeypatch.setattr(own_model, "_room", lambda _: 1)
    with pytest.raises(ValueError, match="does not fit"):
        own_model.shapes_of(folder, CPU)


@pytest.mark.parametrize(("row", "setups"), [("full", 4), pytest.param("lora", 2, marks=pytest.mark.slow)])
def test_iterations_end_in_a_table_of_each_set_up_and_batch(row, setups, folder, bench):
    output, results = bench("--suite=iterations", f"--row={row}", "--model", folder)
    lines = [line.split("|")[1:-1] for line in output.splitlines() if line.startswith("| ")][1:]
    assert [len(line) for line in lines] == [7] * 2 * setups
    assert [line[1].strip() for line in lines[::setups]] == ["1 x 4", "2 x 8"]
    stock, ours = (results[i : i + 4] for i in (0, 4 * setups - 4))
    assert 0 < ours[1]["value"] < ours[0]["value"]
    assert ours[2]["value"] == pytest.approx(stock[0]["value"] / ours[0]["value"])


def test_the_stock_iteration_trains_as_ours_does():
    model = GPT(width=16, layers=1)
    stock, ours = (iterations.Training(copy.deepcopy(model), setup, CPU) for setup in iterations.FP32)
    for tokens in torch.randint(256, (3, 2, 9)):
        stock.iterate(tokens)
        ours.iterate(tokens)
    # Each step moves a weight by about 1e-4.
    torch.testing.assert_close(ours.model.lm_head.weight, stock.model.lm_head.weight, rtol=0, atol=1e-7)
    assert (ours.model.lm_head.weight - model.lm_head.weight).abs().median() > 1e-5


def test_products_through_fp32_give_what_torchs_own_give():
    x, y = torch.randn(2, 3, 8, 8).bfloat16()

    def products():
        return x @ y, x[0] @ y[0], torch.addmm(x[1], x[0], y[0], alpha=2)

    with bf16_products.through_fp32():
        widened = products()
    torch.testing.assert_close(widened, products())
