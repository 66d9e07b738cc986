"""Every way to save that the manual names, as a function that returns an unbroken run and a resumed one.

Each trains for 4 steps and saves after 2. The resumed run starts from other weights and a new optimizer.
"""

import os
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import fully_shard

import schuss
from ranks import mesh_of
from schuss._distributed.collectives import Axis, on_all_or_none

FAMILIES = {
    "AdamW": {"rule": "adamw"},
    "Adafactor": {"rule": "adafactor", "relative_step": False, "beta1": 0.9},
    "Schedule-Free": {"rule": "adamwschedulefree"},
    "Muon": {"rule": "muon"},
    "SOAP": {"rule": "soap", "precondition_frequency": 2},
    "GaLore": {"rule": "galore_adamw", "rank": 64, "update_proj_gap": 3},
    "Modifiers": {
        **{"rule": "adamw", "hyperball": True, "caution": True, "ema_decay": 0.75},
        "momentum_schedule": {"shape": "linear", "start": 0.5, "end": 0.9, "length": 4},
        "groups": [{"ndim": 1, "hyperball": False, "corrected_weight_decay": True, "weight_decay": 0.5}],
    },
}
STORAGES = {
    "fp32": (torch.float32, {}),
    "split": (torch.bfloat16, {}),
    "int8": (torch.bfloat16, {"state_dtype": "int8", "master": "stochastic"}),
}
PLACEMENTS = ("One process", "DDP", "`shard`", "FSDP2")
# All three keep progress outside the parameters' state. The window is too long to skip a step.
_PROGRESS = {"max_grad_norm": 0.5, "skip_sigma": 6, "skip_window": 16}
_SCHEDULE = {"name": "cosine", "warmup_steps": 1, "total_steps": 6}


class Net(nn.Module):
    """The first matrix is large enough for 8-bit state, and the head divides unevenly."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.body = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 6), nn.Linear(6, 6))
        self.lm_head = nn.Linear(6, 3)

    def forward(self, x):
        return {"loss": self.lm_head(self.body(x.to(self.lm_head.bias.dtype))).float().square().mean()}


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def barrier():
    if dist.is_initialized():
        dist.barrier()


def batch(step):
    return torch.randn(8, 64, generator=torch.Generator().manual_seed(10 * step + rank()))


@dataclass(frozen=True)
class Cell:
    way: str
    placement: str
    family: str
    storage: str
    one_file: bool = True  # under FSDP2, whether a host saves a full state dict or a sharded one

    def model(self, seed):
        return Net(seed).to(STORAGES[self.storage][0])

    @property
    def recipe(self):
        recipe = {"lr": 0.01, **_PROGRESS, **FAMILIES[self.family], **STORAGES[self.storage][1]}
        recipe["schedule"] = None if self.family == "Schedule-Free" else _SCHEDULE
        return recipe | ({"shard": True} if self.placement == "`shard`" else {})

    def placed(self, seed):
        model = self.model(seed)
        if self.placement == "FSDP2":
            fully_shard(model, mesh=mesh_of((2,)))
        elif self.placement != "One process":
            model = nn.parallel.DistributedDataParallel(model)
        return model, schuss.build(model, self.recipe)


def train(model, opt, steps, backward=torch.Tensor.backward):
    opt.train()
    for step in steps:
        backward(model(batch(step))["loss"])
        opt.step()
        opt.zero_grad()


def in_a_loop(save, load, cell, folder):
    model, unbroken = cell.placed(seed=0)
    train(model, unbroken, range(2))
    save(folder, model, unbroken)
    train(model, unbroken, range(2, 4))
    barrier()
    model, resumed = cell.placed(seed=1)
    load(folder, model, resumed)
    train(model, resumed, range(2, 4))
    return unbroken, resumed


def _with_weights_by_rank(optimizer_file, state_dict):
    """`state_dict` gives what this rank is to write, or None."""

    def save(folder, model, opt):
        torch.save(model.state_dict(), folder / f"model{rank()}.pt")
        if saved := state_dict(opt):
            torch.save(saved, folder / optimizer_file.format(rank()))

    def load(folder, model, opt):
        model.load_state_dict(torch.load(folder / f"model{rank()}.pt"))
        opt.load_state_dict(torch.load(folder / optimizer_file.format(rank())))

    return partial(in_a_loop, save, load)


def _full(opt):
    whole = opt.full_state_dict()
    return whole if rank() == 0 else None


def _consolidated(opt):
    opt.consolidate_state_dict()
    return opt.state_dict() if rank() == 0 else None


def _through_torch(**options):
    options = StateDictOptions(**options)

    def get(model, opt):
        keys = ("model_state_dict", "optim_state_dict")
        return dict(zip(keys, get_state_dict(model, opt, options=options), strict=True))

    def save(folder, model, opt):
        content = get(model, opt)
        if not options.full_state_dict:
            dcp.save(content, checkpoint_id=folder)
        elif rank() == 0:
            torch.save(content, folder / "full.pt")

    def load(folder, model, opt):
        if not options.full_state_dict:
            dcp.load(content := get(model, opt), checkpoint_id=folder)
        elif options.broadcast_from_rank0 and rank() != 0:
            content = {"model_state_dict": {}, "optim_state_dict": {}}
        else:
            content = torch.load(folder / "full.pt")
        # torch cannot broadcast without a process group.
        used = options if dist.is_initialized() else replace(options, broadcast_from_rank0=False)
        if not used.broadcast_from_rank0:
            set_state_dict(model, opt, **content, options=used)
            return
        # One by one, since `set_state_dict` takes an empty dict to mean that there is no model to load.
        set_optimizer_state_dict(model, opt, content["optim_state_dict"], options=used)
        set_model_state_dict(model, content["model_state_dict"], options=used)

    return partial(in_a_loop, save, load)


@contextmanager
def new_accelerate_state():
    from accelerate.state import AcceleratorState, GradientState

    def forget():
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()

    forget()
    try:
        yield
    finally:
        forget()


def _switch_to_fsdp2(accelerator, cell):
    """accelerate would do this for an FSDP plugin, but not on a CPU."""
    from accelerate import DistributedType, FullyShardedDataParallelPlugin, PartialState

    accelerator.state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
    accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, state_dict_type="FULL_STATE_DICT" if cell.one_file else "SHARDED_STATE_DICT"
    )


def under_accelerate(cell, folder):
    from accelerate import Accelerator

    def run(seed, first_half):
        with new_accelerate_state():
            host, model = Accelerator(cpu=True), cell.model(seed)
            if cell.placement == "FSDP2":
                _switch_to_fsdp2(host, cell)
            opt = schuss.build(model, cell.recipe)
            model, prepared = host.prepare(model, opt)
            first_half(host, model, prepared)
            barrier()
            train(model, prepared, range(2, 4), host.backward)
        return opt

    def train_and_save(host, model, opt):
        train(model, opt, range(2), host.backward)
        host.save_state(folder)

    return run(0, train_and_save), run(1, lambda host, *_: host.load_state(folder))


def under_trainer(cell, folder, *, stock, callbacks=None):
    import transformers

    from schuss import hf

    class Stock(transformers.Trainer):
        def create_optimizer(self, model=None):
            if self.optimizer is None:
                self.optimizer = schuss.build(model or self.model, cell.recipe)
            return self.optimizer

        def _save_checkpoint(self, *arguments):
            """torchrun would stop the other ranks when the first one raises."""
            everyone = [Axis()] if dist.is_initialized() else []
            on_all_or_none(partial(super()._save_checkpoint, *arguments), everyone)

    def run(seed, resume=None):
        with new_accelerate_state():
            args = transformers.TrainingArguments(
                folder,
                **{"max_steps": 4, "save_steps": 2, "save_strategy": "no" if resume else "steps"},
                **{"lr_scheduler_type": "constant", "max_grad_norm": 0, "per_device_train_batch_size": 2},
                **{"use_cpu": True, "ddp_backend": "gloo" if dist.is_initialized() else None},
                **{"report_to": [], "disable_tqdm": True, "ddp_find_unused_parameters": False},
            )
            data = [{"x": x} for x in torch.randn(16, 64, generator=torch.Generator().manual_seed(0))]
            kind = Stock if stock else partial(hf.Trainer, recipe=cell.recipe)
            trainer = kind(cell.model(seed), args, train_dataset=data, callbacks=callbacks)
            if cell.placement == "FSDP2":
                _switch_to_fsdp2(trainer.accelerator, cell)
                trainer.is_fsdp_enabled = True
            trainer.train(resume_from_checkpoint=resume)
        barrier()
        return trainer.optimizer.optimizer

    return run(0), run(1, str(folder / "checkpoint-2"))


def under_lightning(cell, folder):
    import lightning
    from lightning.pytorch import callbacks, strategies
    from lightning.pytorch.plugins.environments import LightningEnvironment

    class Module(lightning.LightningModule):
        def __init__(self, seed):
            super().__init__()
            self.net = cell.model(seed)

        def configure_model(self):
            if cell.placement == "FSDP2":
                fully_shard(self.net, mesh=mesh_of((2,)))

        def configure_optimizers(self):
            return schuss.build(self, cell.recipe)

        def training_step(self, _):
            self.optimizers().train()
            return self.net(batch(self.global_step))["loss"]

    def run(seed, resume=None):
        strategy = "auto" if cell.placement == "One process" else "ddp"
        if cell.placement == "FSDP2":
            strategy = strategies.ModelParallelStrategy(2, 1, save_distributed_checkpoint=not cell.one_file)
        saver = callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=0 if resume else -1)
        trainer = lightning.Trainer(
            **{"accelerator": "cpu", "devices": 2 if dist.is_initialized() else 1, "strategy": strategy},
            **dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False),
            **{"max_epochs": 2, "callbacks": [saver], "use_distributed_sampler": False},
            plugins=[LightningEnvironment()],
        )
        trainer.fit(Module(seed), torch.utils.data.DataLoader(range(2)), ckpt_path=resume)
        barrier()
        return trainer.optimizers[0]

    return run(0), run(1, folder / "epoch=0.ckpt")


def join_hosts_to_ranks():
    """What torchrun would have set."""
    world = str(dist.get_world_size())
    os.environ.update(RANK=str(rank()), LOCAL_RANK=str(rank()), WORLD_SIZE=world, LOCAL_WORLD_SIZE=world)
    os.environ.update(MASTER_ADDR="127.0.0.1", HF_HUB_DISABLE_TELEMETRY="1")


# By their words in the manual's table.
WAYS = {
    "`state_dict()`, a file for each rank": _with_weights_by_rank("{}.pt", lambda opt: opt.state_dict()),
    "`full_state_dict()`": _with_weights_by_rank("whole.pt", _full),
    "`consolidate_state_dict()`": _with_weights_by_rank("whole.pt", _consolidated),
    "`schuss.save_checkpoint`": partial(in_a_loop, schuss.save_checkpoint, schuss.load_checkpoint),
    "torch's sharded state dict": _through_torch(),
    "torch's flattened state dict": _through_torch(flatten_optimizer_state_dict=True),
    "torch's full state dict": _through_torch(full_state_dict=True),
    "torch's full state dict, on rank 0 only": _through_torch(
        full_state_dict=True, cpu_offload=True, broadcast_from_rank0=True
    ),
}
HOSTS = {
    "accelerate's `save_state`": under_accelerate,
    "`schuss.hf.Trainer`": partial(under_trainer, stock=False),
    "the stock Trainer": partial(under_trainer, stock=True),
    "Lightning": under_lightning,
}
WAYS |= HOSTS


def both_runs(cell, root):
    folder = Path(root, f"{list(WAYS).index(cell.way)}-{PLACEMENTS.index(cell.placement)}")
    folder = folder / cell.family / cell.storage / str(cell.one_file)
    folder.mkdir(parents=True, exist_ok=True)
    return WAYS[cell.way](cell, folder)
