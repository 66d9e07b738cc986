"""Trains one model on the same batches once for each storage format."""

import multiprocessing
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import schuss
from schuss._tools.demo.model import GPT
from schuss._tools.demo.text import Corpus
from schuss._tools.demo.training import MAX_GRAD_NORM, evaluate, scheduled, torchs_adamw, train

REFERENCE = "torch-fp32"
# The weights' type, and the options.
FORMATS: dict[str, tuple[torch.dtype, dict[str, Any]]] = {
    REFERENCE: (torch.float32, {}),
    "fp32-int8": (torch.float32, {"state_dtype": "int8"}),
    "split-fp32": (torch.bfloat16, {"master": "split"}),
    "split8-int8": (torch.bfloat16, {"master": "split8", "state_dtype": "int8"}),
    "stochastic-bf16": (torch.bfloat16, {"master": "stochastic", "state_dtype": "bf16"}),
    "stochastic-int8": (torch.bfloat16, {"master": "stochastic", "state_dtype": "int8"}),
    # The scale starts within fp16's range, or a short run would spend its steps on bringing it down.
    "fp16-fp32": (torch.float16, {"master": "fp32", "loss_scale": {"initial": 4096, "window": 100}}),
    "none-fp32": (torch.bfloat16, {"master": "none"}),
}


@dataclass(frozen=True)
class Study:
    title: str
    lr: float
    steps: int
    seeds: int
    batch: int = 8
    held_out: int = 256  # windows
    pretrained: str | None = None


STUDIES = {
    "demo": Study("The demo model", lr=1e-3, steps=1000, seeds=3),
    # Most updates are then below half of the gap between two bf16 weights.
    "low-rate": Study("The demo model at a low learning rate", lr=3e-5, steps=1000, seeds=3),
    "finetune": Study(
        "distilgpt2", lr=1e-4, steps=20, seeds=1, batch=2, held_out=12, pretrained="distilbert/distilgpt2"
    ),
}


@dataclass(frozen=True)
class Run:
    study: Study
    format: str
    seed: int
    first_loss: float | None  # of the reference alone
    loss: float


class _Pretrained(nn.Module):
    """A Hugging Face model, without dropout, that is called like the demo's."""

    def __init__(self, name: str) -> None:
        from transformers import AutoModelForCausalLM

        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()

    def forward(self, windows: Tensor) -> Tensor:
        logits = self.model(windows[:, :-1], use_cache=False).logits
        return functional.cross_entropy(logits.flatten(0, 1).float(), windows[:, 1:].flatten())


def _model_and_text(study: Study, seed: int) -> tuple[nn.Module, Corpus]:
    if not study.pretrained:
        return GPT(seed=seed), Corpus()
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(study.pretrained)
    corpus = Corpus(tokenize=lambda data: torch.tensor(tokenizer(data.decode(), verbose=False).input_ids))
    return _Pretrained(study.pretrained), corpus


def _run(device: torch.device, study: Study, name: str, seed: int) -> Run:
    torch.set_num_threads(1)
    dtype, options = FORMATS[name]
    model, corpus = _model_and_text(study, seed)
    model.to(device, dtype)
    held_out = corpus.held_out(study.held_out).to(device)
    adamw: dict[str, Any] = {"lr": study.lr, "betas": (0.9, 0.999), "weight_decay": 0.1}
    if name == REFERENCE:
        optimizer = torchs_adamw(model, **adamw)
    else:
        options = {**adamw, **options, "max_grad_norm": MAX_GRAD_NORM, "seed": seed}
        optimizer = schuss.AdamW(model.parameters(), **options)
    first_loss = evaluate(model, optimizer, held_out) if name == REFERENCE else None
    train(model, scheduled(optimizer, study.steps), corpus.batches(study.batch, seed=seed), study.steps)
    return Run(study, name, seed, first_loss, evaluate(model, optimizer, held_out))


def run_all(
    studies: Sequence[Study], names: Sequence[str], device: torch.device, workers: int
) -> Iterator[Run]:
    if any(study.pretrained for study in studies) and not find_spec("transformers"):
        raise ValueError("--study finetune needs transformers. Install it with: pip install transformers")
    jobs = [(study, name, seed) for study in studies for name in names for seed in range(study.seeds)]
    if workers == 1:
        yield from (_run(device, *job) for job in jobs)
        return
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        yield from pool.map(partial(_run, device), *zip(*jobs, strict=True))
