"""Runs the Python blocks of the README and the docs: each page's in order, in one namespace."""

import os
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import schuss
from conftest import needs_gpu
from ranks import on_ranks

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def megatrons_names():
    dense, experts = (list(torch.nn.Linear(8, 8).parameters()) for _ in range(2))
    alone, _ = dist.new_subgroups(1)
    replicas = dict.fromkeys(("data_parallel", "expert_data_parallel"), dist.group.WORLD)
    return {"dense": dense, "experts": experts, "tp_group": alone, "ep_group": alone, **replicas}


def trainers_names():
    import datasets
    import deepspeed
    from tokenizers import Tokenizer, models

    from hosts.tiny_gpt2 import ARGUMENTS, TEXT, llama, transformers

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # which it would compile first
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(50)}, unk_token="w0"))
    Path("ds_config.json").write_text('{"optimizer": {"type": "AdamW", "params": {"lr": "auto"}}}')
    saving = {"output_dir": "run", "save_strategy": "steps", "use_cpu": True}
    return {
        "model": llama(),
        "args": transformers.TrainingArguments(**ARGUMENTS | saving),
        "data": datasets.Dataset.from_list(TEXT),
        "tokenizer": transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w1"),
    }


# What a page's text tells the reader to bring, beyond `model`.
NAMES = {"distributed.md": megatrons_names, "hosts.md": trainers_names}
RANKS = {"distributed.md": 2, "precision.md": 1, "hosts.md": 1}
MARKS = {"cuda.md": needs_gpu, "hosts.md": pytest.mark.slow}


def run_examples(page, of_olmo_core=False):
    """OLMo-core's examples need its own virtualenv, where tests/pretraining runs them."""
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.LayerNorm(16), torch.nn.Linear(16, 8))
    namespace = {"torch": torch, "schuss": schuss, "model": model, **NAMES.get(page.name, dict)()}
    text = page.read_text("utf-8")
    blocks = [block for block in BLOCK.finditer(text) if ("schuss.olmo_core" in block[1]) == of_olmo_core]
    for block in blocks:
        # So that a traceback has the page's own line numbers.
        padding = "\n" * text.count("\n", 0, block.start(1))
        exec(compile(padding + block[1], str(page), "exec"), namespace)
    return namespace


def run_examples_on_a_rank(page, folder):
    os.chdir(folder)
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK=str(dist.get_rank()), TRITON_CACHE_DIR=str(folder))
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    torch.manual_seed(0)
    run_examples(page)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=MARKS.get(page.name, ()))
        for page in PAGES
        if BLOCK.search(page.read_text("utf-8"))
    ],
)
def test_the_examples_of_a_page_run(page, tmp_path, monkeypatch):
    if page.name in RANKS:
        on_ranks(RANKS[page.name], run_examples_on_a_rank, page, tmp_path)
    else:
        monkeypatch.chdir(tmp_path)
        run_examples(page)


def test_no_python_block_escapes_being_run():
    for page in PAGES:
        fences = re.findall(
            r"^[ \t>]*(?:```|~~~).*py.*", page.read_text("utf-8"), re.MULTILINE | re.IGNORECASE
        )
        assert set(fences) <= {"```python"}, f"{page.name}: only an unindented ```python block is run"
