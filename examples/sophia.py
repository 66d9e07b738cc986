"""Trains a small language model with SophiaG, and refreshes its Hessian as the rule needs.

The estimate is the squared gradient of the loss against labels drawn from the model itself. The training
gradient will not do: it measures how wrong the model is, not how sharply the loss curves.

    python examples/sophia.py [STEPS]
"""

import sys
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import schuss

BATCH, CONTEXT = 512, 8  # The model predicts a byte from the 8 before it.
REFRESH_EVERY = 10
TEXT = torch.tensor(list("".join(topics.values()).encode()))  # Python's help texts
WINDOWS = TEXT.unfold(0, CONTEXT + 1, 1)


def sample() -> tuple[Tensor, Tensor]:
    windows = WINDOWS[torch.randint(len(WINDOWS), (BATCH,))]
    return windows[:, :-1], windows[:, -1]


def refresh_hessian(model: nn.Module, optimizer: schuss.SophiaG, inputs: Tensor) -> None:
    logits = model(inputs)
    labels = torch.multinomial(logits.detach().softmax(-1), 1).flatten()
    cross_entropy(logits, labels).backward()
    optimizer.update_hessian()  # clips as a step does
    optimizer.zero_grad()


def unclipped_share(optimizer: schuss.SophiaG) -> float:
    """How many elements take a step scaled by the Hessian, not a sign step. Tune `rho` for 0.1 to 0.5."""
    group = optimizer.param_groups[0]
    limit = group["rho"] * group["bs"]
    unclipped = [(s["exp_avg"].abs() < limit * s["hessian"]).flatten() for s in optimizer.state.values()]
    return torch.cat(unclipped).float().mean().item()


def main(steps: int) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Embedding(256, 32), nn.Flatten(), nn.Linear(32 * CONTEXT, 256), nn.GELU(), nn.Linear(256, 256)
    )
    optimizer = schuss.SophiaG(
        model.parameters(),
        lr=3e-3,
        betas=(0.9, 0.95),
        rho=0.3,
        bs=BATCH,  # predicted tokens, not sequences; with data parallelism, over all ranks
        weight_decay=0.2,
        max_grad_norm=1.0,
        schedule={"name": "linear", "warmup_fraction": 0.1, "total_steps": steps},
    )
    for step in range(steps):
        inputs, targets = sample()
        loss = cross_entropy(model(inputs), targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % REFRESH_EVERY == 0:
            refresh_hessian(model, optimizer, sample()[0])
            print(f"step {step:4}  loss {loss.item():.3f}  unclipped {unclipped_share(optimizer):.2f}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 400)
