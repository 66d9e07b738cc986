"""Trains a small GPT, and sends the optimizer's metrics to TensorBoard.

python examples/tensorboard_metrics.py [FOLDER]
tensorboard --logdir runs
"""

import sys
from itertools import islice

import torch
from torch.utils.tensorboard import SummaryWriter

import schuss
from schuss._tools.demo.model import GPT
from schuss._tools.demo.text import Corpus


def main(folder: str, steps: int = 200) -> None:
    torch.manual_seed(0)
    model = GPT()
    # The rate and the gradient norm come with every step, and each tensor's figures with every fifth.
    optimizer = schuss.AdamW(model.named_parameters(), lr=1e-3, max_grad_norm=1.0, metrics_every=5)
    with SummaryWriter(folder) as writer:
        for step, batch in enumerate(islice(Corpus().batches(), steps), 1):
            model(batch).backward()
            optimizer.step()
            optimizer.zero_grad()
            for key, value in optimizer.metrics().items(): writer.add_scalar(key, value, step)  # fmt: skip  # noqa: E701


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "runs/schuss")
