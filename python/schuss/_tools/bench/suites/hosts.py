"""What other people's training loops do between a backward pass and the next forward pass."""

import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import nn

from schuss._tools.bench.harness import Peer, Race, Result, Row, first_line
from schuss._tools.bench.meters import Step
from schuss._tools.bench.workloads import Workload


def _model(workload: Workload) -> nn.Module:
    """Only parameters and gradients, under the names by which Trainer decides what decays."""
    model = nn.Module()
    for name, parameter in zip(workload.shapes, workload.parameters(), strict=True):
        *path, last = name.split(".")
        module = model
        for part in path:
            if not hasattr(module, part):
                module.add_module(part, nn.Module())
            module = module.get_submodule(part)
        module.register_parameter(last, parameter)  # type: ignore[arg-type]
    return model


def trainer(workload: Workload, stock: bool = False) -> Any:
    """With Trainer's defaults: torch's fused AdamW, a linear decay, and clipping to 1."""
    import transformers

    from schuss import hf

    with tempfile.TemporaryDirectory() as folder:
        args = transformers.TrainingArguments(folder, weight_decay=0.1, use_cpu=workload.device.type == "cpu")
        made = (transformers.Trainer if stock else hf.Trainer)(_model(workload), args)
    made.create_optimizer_and_scheduler(num_training_steps=10_000)
    made.optimizer = made.accelerator.prepare(made.optimizer)
    return made


def optimizer_step(trainer: Any) -> None:
    """The calls that Trainer's loop makes after the last micro-batch."""
    trainer._get_grad_norm(trainer.model, grad_norm=trainer._clip_grad_norm(trainer.model))
    trainer.optimizer.step()
    trainer.lr_scheduler.step()


def _contender(workload: Workload, stock: bool = False) -> Step:
    return partial(optimizer_step, trainer(workload, stock))


def _race(workload: Workload) -> Iterator[Result]:
    peer = Peer("the stock Trainer", partial(_contender, stock=True))
    try:
        for module in ("accelerate", "schuss.hf"):
            import_module(module)
    except ImportError as error:
        yield Result(f"vs {peer.name}", note=f"will not import: {first_line(error)}")
        return
    yield from Race(_contender, [peer])(workload)


def rows(device: torch.device, models: Sequence[str]) -> list[Row]:
    return [Row("trainer", "schuss.hf.Trainer's optimizer step", _race, models or ["distilgpt2"])]
