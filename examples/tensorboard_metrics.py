"""Trains a model of byte pairs, and sends the optimizer's metrics to TensorBoard.

python examples/tensorboard_metrics.py [FOLDER]
tensorboard --logdir runs
"""

import sys
from collections import OrderedDict
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.tensorboard import SummaryWriter

import schuss


def main(folder: str, steps: int = 200) -> None:
    torch.manual_seed(0)
    text = torch.tensor(list(Path(__file__).read_bytes()))
    model = nn.Sequential(OrderedDict(tokens=nn.Embedding(256, 64), head=nn.Linear(64, 256)))
    # The rate and the gradient norm come with every step, and each tensor's figures with every fifth.
    optimizer = schuss.AdamW(model.named_parameters(), lr=1e-3, max_grad_norm=1.0, metrics_every=5)
    with SummaryWriter(folder) as writer:
        for step in range(1, steps + 1):
            cross_entropy(model(text[:-1]), text[1:]).backward()
            optimizer.step()
            optimizer.zero_grad()
            for key, value in optimizer.metrics().items():
                writer.add_scalar(key, value, step)


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "runs/schuss")
