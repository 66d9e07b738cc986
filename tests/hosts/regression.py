"""A small regression, and the loop in plain torch that a host's training is compared with."""

import torch
from torch import nn

ADAMW = {"lr": 0.01, "betas": (0.8, 0.9), "weight_decay": 0.1}
BATCHES = list(torch.randn(6, 4, 8, generator=torch.Generator().manual_seed(0)))


class Net(nn.Sequential):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Linear(8, 17), nn.LayerNorm(17), nn.Linear(17, 8))

    def forward(self, batch):
        batch = batch.to(self[0].weight)
        return (super().forward(batch) - batch).float().square().mean()


def plain_training(kind=torch.optim.AdamW, clip=None, accumulate=1, **options):
    model = Net()
    opt = kind(model.parameters(), **ADAMW, **options)
    for number, batch in enumerate(BATCHES, 1):
        (model(batch) / accumulate).backward()
        if number % accumulate == 0:
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            opt.step()
            opt.zero_grad()
    return list(model.parameters())
