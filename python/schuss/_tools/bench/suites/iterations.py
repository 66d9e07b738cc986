"""Whole iterations (forward, backward, clipping, step) and their peak memory, beside the stock set-up."""

import copy
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from schuss._tools.bench import bf16_products, peers
from schuss._tools.bench.harness import Result, Row, first_line
from schuss._tools.bench.meters import peak_bytes
from schuss._tools.bench.ours import clipping_optimizer
from schuss._tools.bench.workloads import MODELS, Workload
from schuss._tools.demo.model import GPT, VOCABULARY
from schuss._tools.demo.training import state_bytes
from schuss._tools.machine import now

DISTILGPT2, SMOLLM2, DEMO = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M", "the demo's GPT"
# Sequences, their length, and how many iterations are timed: a small batch and a large one.
BATCHES = {"cpu": ((1, 64, 5), (4, 128, 3)), "cuda": ((1, 512, 30), (8, 1024, 15))}
DEMO_BATCHES = ((8, 64, 30), (128, 64, 5))
_COLUMNS = {"iteration": "ms", "optimizer": "ms", "speed-up": "x", "peak memory": "MB"}


@dataclass(frozen=True)
class SetUp:
    name: str
    dtype: torch.dtype | None = None  # to which the model is cast
    autocast: bool = False
    options: dict[str, Any] | None = None  # of schuss.AdamW; without any, clip_grad_norm_ and fused AdamW


# In each, the first is the stock set-up.
BF16 = (
    SetUp("torch, fp32 weights and autocast", autocast=True),
    SetUp("torch, bf16 weights without a master", torch.bfloat16),
    SetUp("schuss, bf16 weights", torch.bfloat16, options={}),
    SetUp("schuss, split8 and int8", torch.bfloat16, options={"master": "split8", "state_dtype": "int8"}),
)
LORA = (SetUp("torch", autocast=True), SetUp("schuss", autocast=True, options={}))
FP32 = (SetUp("torch"), SetUp("schuss", options={}))


@dataclass
class Training:
    """One set-up with a model of its own. Between iterations it holds no gradients."""

    model: nn.Module
    setup: SetUp
    device: torch.device
    times: list[tuple[float, float]] = field(default_factory=list)  # of the iteration, and of its optimizer

    def __post_init__(self) -> None:
        self.model.to(self.device, self.setup.dtype).train()
        trained: list[Tensor] = [p for p in self.model.parameters() if p.requires_grad]
        self.optimizer: torch.optim.Optimizer
        if self.setup.options is None:
            self.optimizer = peers.fused_adamw(trained)
            self.step = peers.clipped(trained, self.optimizer)
        else:
            self.optimizer = clipping_optimizer(trained, **self.setup.options)
            self.step = self.optimizer.step

    def iterate(self, tokens: Tensor) -> None:
        start = now(self.device)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.setup.autocast):
            if isinstance(self.model, GPT):
                loss = self.model(tokens)
            else:
                loss = self.model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        middle = now(self.device)
        self.step()
        stepped = now(self.device)
        self.optimizer.zero_grad()
        self.times.append((now(self.device) - start, stepped - middle))

    def peak(self, tokens: Tensor) -> int | None:
        """Its weights and state, and the most that an iteration takes beyond them."""
        taken = peak_bytes(partial(self.iterate, tokens), self.device)
        held = sum(p.nbytes for p in self.model.parameters()) + state_bytes(self.optimizer)
        return None if taken is None else held + taken


def _pretrained(workload: Workload, dtype: torch.dtype = torch.float32) -> nn.Module:
    from transformers import AutoModelForCausalLM

    # torch's fused attention has products of its own, which `bf16_products` cannot reach.
    attention = "eager" if bf16_products.are_slow(workload.device) else None
    model: nn.Module = AutoModelForCausalLM.from_pretrained(
        workload.model, dtype=dtype, attn_implementation=attention, trust_remote_code=False
    )
    return model


def _with_lora(workload: Workload) -> nn.Module:
    """peft keeps the adapters in fp32."""
    import peft

    config = peft.LoraConfig(r=16, target_modules="all-linear")
    model: nn.Module = peft.get_peft_model(_pretrained(workload, torch.bfloat16), config)
    return model


def _compare(trainings: Sequence[Training], tokens: Tensor, rounds: int, batch: str) -> Iterator[Result]:
    for training in trainings:
        if not training.times:
            training.iterate(tokens[:1, :8])  # makes the state
    peaks = [training.peak(tokens) for training in trainings]
    for training in rounds * list(trainings):
        training.iterate(tokens)
    medians = [list(map(statistics.median, zip(*one.times[-rounds:], strict=True))) for one in trainings]
    for training, (whole, optimizer), peak in zip(trainings, medians, peaks, strict=True):
        values = (1e3 * whole, 1e3 * optimizer, medians[0][0] / whole, peak and peak / 1e6)
        for (what, unit), value in zip(_COLUMNS.items(), values, strict=True):
            note = "not measurable here" if value is None else ""
            yield Result(f"{batch}: {training.setup.name}: {what}", value, unit, note=note)


def _measure(
    make: Callable[[Workload], nn.Module], setups: Sequence[SetUp], workload: Workload
) -> Iterator[Result]:
    try:
        model: Any = make(workload)
    except (ImportError, OSError) as error:
        yield Result("this row", note=f"will not load: {first_line(error)}")
        return
    device, is_demo = workload.device, isinstance(model, GPT)
    vocabulary = VOCABULARY if is_demo else model.get_input_embeddings().num_embeddings
    trainings = [Training(copy.deepcopy(model), setup, device) for setup in setups]
    del model
    in_bf16 = any(setup.autocast or setup.dtype for setup in setups)
    with bf16_products.through_fp32() if in_bf16 and bf16_products.are_slow(device) else nullcontext():
        for sequences, length, rounds in DEMO_BATCHES if is_demo else BATCHES[device.type]:
            # The demo's model takes one more token, the last that it predicts.
            tokens = workload.tokens(vocabulary, sequences, length + is_demo)
            yield from _compare(trainings, tokens, rounds, f"{sequences} x {length}")


def rows(device: torch.device, models: Sequence[str]) -> list[Row]:
    if shapes_only := [model for model in models if model in MODELS]:
        raise ValueError(
            f"--model {shapes_only[0]} has only shapes, but the suite 'iterations' runs a model. Give a "
            f"folder, or a name on the Hugging Face Hub such as {DISTILGPT2}."
        )
    full = partial(_measure, _pretrained, BF16)
    demo = Row("demo", "Pretraining in fp32", partial(_measure, lambda _: GPT(), FP32), [DEMO])
    return [
        Row("full", "Fine-tuning in bf16", full, models or [DISTILGPT2, SMOLLM2]),
        Row("full_fp32", "Fine-tuning in fp32", partial(_measure, _pretrained, FP32), models or [DISTILGPT2]),
        Row("lora", "LoRA in bf16", partial(_measure, _with_lora, LORA), models or [SMOLLM2]),
        *([] if models else [demo]),
    ]


def _cell(value: float | None, unit: str) -> str:
    if value is None:
        return ""
    if unit == "x":
        return f"{value:.2f}x"
    return f"{value:.1f}" if value < 100 else f"{value:,.0f}"


def summary(records: Sequence[dict[str, Any]]) -> str:
    """A Markdown table with a line for each set-up and batch."""
    lines: dict[tuple[str, ...], list[str]] = {}
    for record in records:
        *labels, what = record["measure"].split(": ")
        if what in _COLUMNS:
            training = f"{record['title']}, {record['model'].rpartition('/')[2]}"
            lines.setdefault((training, *labels), []).append(_cell(record["value"], record["unit"]))
    table = [
        "| Training | Batch | Set-up | Iteration, ms | Of that, optimizer | Speed-up | Peak memory, MB |",
        "|---|---|---|--:|--:|--:|--:|",
    ]
    above = ("", "")
    for (training, batch, setup), cells in lines.items():
        labels = [training * (training != above[0]), batch * ((training, batch) != above), setup]
        table.append(f"| {' | '.join([*labels, *cells])} |")
        above = (training, batch)
    return "\n".join(table)
