"""`schuss convert` and `schuss plan`."""

import json
import re
import subprocess
import sys

import pytest
from samples import SAMPLES
from typer.testing import CliRunner

import schuss
from schuss.cli import app


def run(*words):
    return CliRunner().invoke(app, [str(word) for word in words])


@pytest.fixture
def llama_70b(tmp_path):
    pytest.importorskip("transformers")
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 32000}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8}
    names = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(json.dumps(sizes | heads | names))
    return tmp_path


@pytest.mark.parametrize("form", [[], ["--json"]])
@pytest.mark.parametrize("dialect", SAMPLES)
def test_a_converted_config_loads_to_the_same_recipe(dialect, form, tmp_path):
    (tmp_path / "recipe").write_text(run("convert", SAMPLES[dialect], *form).stdout)
    assert schuss.load_recipe(tmp_path / "recipe").to_dict() == schuss.load_recipe(SAMPLES[dialect]).to_dict()


def test_convert_takes_keywords_and_keeps_warnings_out_of_the_recipe(tmp_path):
    (tmp_path / "flags").write_text("--lr 1")
    result = run("convert", tmp_path / "flags", "--json", "--total-steps", 9, "--set", "betas=[0.5, 6e-1]")
    recipe = json.loads(result.stdout)
    assert (recipe["betas"], recipe["schedule"]["total_steps"]) == ([0.5, 0.6], 9)
    assert result.stderr.startswith(f"Warning: {tmp_path / 'flags'} (megatron): '--optimizer' is adam")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["absent.yaml"], "Error: absent.yaml: No such file"),
        ([SAMPLES["olmo"], "--dialect", "deepspeed"], "optimizer.type"),
        ([SAMPLES["olmo"], "--set", "lr"], "KEY=VALUE"),
        ([SAMPLES["olmo"], "--set", "source=1"], "source"),
        ([SAMPLES["olmo"], "--set", "model=1"], "no key of a recipe"),
        ([SAMPLES["olmo"], "--set", "fp16=perhaps"], "true or false"),
    ],
)
def test_a_mistake_is_one_message(words, cause):
    result = run("convert", *words)
    assert (result.exit_code, result.stdout) == (1, "")
    assert result.stderr.startswith("Error: ")
    assert cause in result.stderr


def test_convert_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "schuss", "convert", SAMPLES["olmo"]]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "torch" not in {line.split("|")[-1].strip() for line in result.stderr.splitlines()}


def test_a_70b_model_is_planned_without_weights(llama_70b):
    plan = json.loads(run("plan", SAMPLES["olmo"], "--model", llama_70b, "--json").stdout)
    undecayed = 32000 * 8192 + 161 * 8192
    elements = 68_976_648_192
    assert sorted(group["elements"] for group in plan["groups"]) == [undecayed, elements - undecayed]
    # Two fp32 moments and 16 more bits of each bf16 weight, and a step count for each tensor.
    assert plan["state_bytes"] == pytest.approx(10 * elements, rel=1e-6)


def test_plan_gives_the_memory_of_one_rank_beside_torchs(llama_70b):
    words = ("plan", SAMPLES["olmo"], "--model", llama_70b, "--world-size", 64, "--fsdp")
    memory = json.loads(run(*words, "--json").stdout)["memory"]
    share = 68_976_648_192 / 64
    per_element = {"weights": 2, "gradients": 2, "masters": 2, "state": 8}
    assert {key: memory["schuss"][key] / share for key in per_element} == pytest.approx(per_element, rel=1e-5)
    assert [peer["state"] / share for peer in memory["torch_adamw"].values()] == [8, 4]
    saved = {choice["name"]: choice["saves"] / share for choice in memory["choices"]}
    assert [saved["master=stochastic"], saved["state_dtype=int8"]] == pytest.approx(
        [2, 6 - 8 / 256], rel=1e-3
    )
    text = run(*words).stdout
    assert re.search(r"\noptimizer state +8\.622 +8\.622 +4\.311\n", text)
    assert "because its module, of the class LlamaRMSNorm," in text
    assert "  model.layers.*.input_layernorm.weight (80)\n" in text


def test_plan_prints_its_groups_and_draws_the_schedules(tmp_path):
    pytest.importorskip("transformers")
    sizes = {"model_type": "gpt2", "n_layer": 1, "n_embd": 8, "n_head": 2}
    (tmp_path / "config.json").write_text(json.dumps(sizes))
    result = run("plan", SAMPLES["olmo"], "--model", tmp_path, "--plot", tmp_path / "rates.svg")
    assert "transformer.wte.weight" in result.stdout
    assert "max_grad_norm" in (tmp_path / "rates.svg").read_text()


@pytest.mark.parametrize("config", ["{}", '{"model_type": "llama", "hidden_size": "wide"}'])
def test_a_model_that_cannot_be_made_is_one_message(config, tmp_path):
    (tmp_path / "config.json").write_text(config)
    result = run("plan", SAMPLES["olmo"], "--model", tmp_path)
    assert result.exit_code == 1
    assert f"Error: --model {tmp_path}" in result.stderr


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["absent.yaml", "--model", "."], "absent.yaml: No such file"),
        ([SAMPLES["olmo"], "--model", "./absent"], "no such folder"),
        ([SAMPLES["olmo"], "--model", ".", "--plot", "absent/rates.png"], "no folder absent"),
    ],
)
def test_plan_checks_its_paths_before_it_makes_the_model(words, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")
    result = run("plan", *words)
    assert result.exit_code != 0
    assert cause in result.stderr
