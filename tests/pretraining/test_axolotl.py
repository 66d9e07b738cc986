"""axolotl's own way from a YAML file to a trained model, with and without the plugin."""

import json
import os
import random

import pytest
import torch
import yaml

os.environ.update(AXOLOTL_DO_NOT_TRACK="1", DO_NOT_TRACK="1", HF_HUB_OFFLINE="1", WANDB_MODE="disabled")

from axolotl.cli.config import load_cfg
from axolotl.common.datasets import load_datasets
from axolotl.integrations.base import PluginManager
from axolotl.train import train
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import schuss
from support import assert_same_bits

WORDS = ["<pad>", "<s>", "</s>", "<unk>", *(f"w{number}" for number in range(60))]
PLUGIN = {"plugins": ["schuss.axolotl.SchussPlugin"]}
LORA = {"adapter": "lora", "lora_r": 4, "lora_alpha": 8, "lora_dropout": 0.0, "lora_target_linear": True}
LORA |= {f"lora_{part}_kernel": False for part in ("mlp", "qkv", "o", "embedding")}  # They need a GPU.


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=len(WORDS), **sizes)).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = dict(zip(("pad_token", "bos_token", "eos_token", "unk_token"), WORDS, strict=False))
    PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)
    texts = (" ".join(random.Random(row).choices(WORDS[4:], k=10)) for row in range(16))
    (folder / "data.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    return folder


def run(base, folder, **keys):
    config = {
        "base_model": str(base),
        "datasets": [{"path": str(base / "data.jsonl"), "type": "completion"}],
        "dataset_prepared_path": str(base / "prepared"),
        "dataset_num_proc": 1,
        "dataloader_num_workers": 0,
        "output_dir": str(folder),
        "sequence_len": 16,
        "micro_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "max_steps": 4,
        "save_steps": 2,
        "logging_steps": 1,
        "learning_rate": 0.01,
        "weight_decay": 0.1,
        "warmup_steps": 1,
        "max_grad_norm": 0.5,
        "bf16": False,
        "fp16": False,
        "float32": True,
        "seed": 1,
    }
    path = folder.with_suffix(".yaml")
    path.write_text(yaml.safe_dump(config | keys))
    PluginManager.get_instance().plugins.clear()
    torch.manual_seed(0)
    cfg = load_cfg(str(path))
    model, _, trainer = train(cfg=cfg, dataset_meta=load_datasets(cfg=cfg))
    assert isinstance(trainer.optimizer.optimizer, schuss.Optimizer) == ("plugins" in keys)
    return model.state_dict(), trainer


def assert_close(weights, expected):
    torch.testing.assert_close(weights, expected, rtol=1e-4, atol=2e-5)


def norms(trainer):
    return [entry["grad_norm"] for entry in trainer.state.log_history if "grad_norm" in entry]


@pytest.mark.parametrize("keys", [{}, LORA], ids=["full", "lora"])
def test_it_trains_as_axolotl_does_and_either_resumes_the_other(base, tmp_path, keys):
    expected, stock = run(base, tmp_path / "stock", **keys)
    weights, ours = run(base, tmp_path / "ours", **keys, **PLUGIN)
    assert_close(weights, expected)
    assert norms(ours) == pytest.approx(norms(stock), rel=1e-4)
    assert len(norms(ours)) == 4
    for saver, plugin in (("stock", PLUGIN), ("ours", {})):
        resume = {"resume_from_checkpoint": str(tmp_path / saver / "checkpoint-2")}
        assert_close(run(base, tmp_path / f"from-{saver}", **keys, **plugin, **resume)[0], expected)


def test_a_recipe_is_followed_and_resumes_with_the_same_bits(base, tmp_path):
    keys = {**PLUGIN, "schuss_recipe": {"rule": "muon", "state_dtype": "int8", "fallback": {"lr": 1e-3}}}
    expected, trainer = run(base, tmp_path / "whole", **keys)
    assert {group["rule"] for group in trainer.optimizer.param_groups} == {"muon", "adamw"}
    resume = {"resume_from_checkpoint": str(tmp_path / "whole" / "checkpoint-2")}
    assert_same_bits(run(base, tmp_path / "resumed", **keys, **resume)[0], expected)


@pytest.mark.parametrize(("key", "value"), [("embedding_lr", 1e-4), ("optimizer", "adopt_adamw")])
def test_what_only_axolotls_own_optimizer_would_follow_is_refused(base, tmp_path, key, value):
    with pytest.raises(ValueError, match=f"'{key}'.*schuss_recipe"):
        run(base, tmp_path / "refused", **PLUGIN, **{key: value})
