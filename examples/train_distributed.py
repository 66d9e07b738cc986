"""Trains a small Transformer on several ranks, saves as it goes, and resumes where it left off.

    torchrun --standalone --nproc-per-node 2 examples/train_distributed.py run --steps 40
    torchrun --standalone --nproc-per-node 3 examples/train_distributed.py run --steps 80 --parallel fsdp

The second command goes on from step 40, with another number of ranks and another kind of sharding.
"""

import argparse
import os
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

import schuss

BATCH = 24  # windows of text in a step, over all ranks
CONTEXT, WIDTH = 64, 64
RECIPE = {
    "rule": "adamw",
    "lr": 3e-3,
    "betas": [0.9, 0.95],
    "weight_decay": 0.1,
    "max_grad_norm": 1.0,
    "state_dtype": "int8",
    "schedule": {"name": "cosine", "warmup_steps": 10, "total_steps": 1000},
    "groups": [{"role": ["norm", "bias", "embedding"], "weight_decay": 0}],
}


class Model(nn.Module):
    """Calling it on windows of bytes gives the loss of predicting each from those before it."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True) for _ in range(2)
        )
        self.lm_head = nn.Linear(WIDTH, 256)

    def forward(self, windows: Tensor) -> Tensor:
        x = self.tokens(windows[:, :-1]) + self.positions(torch.arange(CONTEXT, device=windows.device))
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, device=x.device)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return cross_entropy(self.lm_head(x).flatten(0, 1), windows[:, 1:].flatten())


def train(folder: str, steps: int, parallel: str, device: torch.device) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if BATCH % ranks:
        raise SystemExit(f"{ranks} ranks cannot share a batch of {BATCH} evenly. Change BATCH.")

    torch.manual_seed(0)
    model = Model().to(device)
    if parallel == "fsdp":
        mesh = init_device_mesh(device.type, (ranks,))
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh)
    else:
        model = DistributedDataParallel(model)
    optimizer = schuss.build(model, RECIPE, shard=parallel == "zero")

    done = schuss.load_checkpoint(folder, model, optimizer, missing_ok=True).get("step", 0)
    text = torch.tensor(list("".join(topics.values()).encode()))  # Python's help texts
    windows = text.unfold(0, CONTEXT + 1, 1)
    for step in range(done + 1, steps + 1):
        batch = windows[torch.randint(len(windows), (BATCH,), generator=torch.Generator().manual_seed(step))]
        loss = model(batch.chunk(ranks)[rank].to(device))
        if schuss.any_nonfinite(loss):
            raise SystemExit(f"The loss of step {step} is not finite.")
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 20 == 0 or step == steps:
            path = schuss.save_checkpoint(folder, model, optimizer, {"step": step})
            if rank == 0:
                norm = optimizer.metrics()["total_grad_norm"]
                print(
                    f"step {step}: loss on rank 0 {loss.item():.3f}, gradient norm {norm:.4f}, saved {path}"
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", help="for checkpoints")
    parser.add_argument("--steps", type=int, default=40, help="the step to stop after")
    parser.add_argument("--parallel", choices=["ddp", "zero", "fsdp"], default="zero")
    arguments = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        train(arguments.folder, arguments.steps, arguments.parallel, device)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
