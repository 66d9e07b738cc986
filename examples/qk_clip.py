"""Keeps attention logits bounded under Muon with QK-clip, as Kimi K2 does (arXiv:2507.20534).

After each step, a head whose largest logit was above the threshold has its query and key rows scaled down.
The model is bf16, so the scaling has to reach the master weights too.

    python examples/qk_clip.py [STEPS]
"""

import sys

import torch
from torch import Tensor, nn

import schuss

WIDTH, HEADS, LENGTH = 64, 4, 16
THRESHOLD = 10.0  # Kimi K2 has 100.


class Attention(nn.Module):
    """Records each head's largest logit. With data parallelism, all-reduce that with MAX before the clip."""

    def __init__(self) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.max_logits = torch.zeros(HEADS)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (
            layer(x).unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        logits = q @ k.mT / q.shape[-1] ** 0.5
        self.max_logits = logits.detach().float().amax((0, 2, 3))
        mixed: Tensor = self.out((logits.softmax(-1) @ v).transpose(1, 2).flatten(2))
        return mixed


def qk_clip(optimizer: schuss.Optimizer, attention: Attention, threshold: float) -> None:
    # A logit that is not finite comes from a batch that overflowed, and must not reach the weights.
    largest = attention.max_logits.nan_to_num(nan=0.0, posinf=0.0)
    row_scales = (threshold / largest.clamp(min=threshold)).sqrt().repeat_interleave(WIDTH // HEADS)
    for weight in (attention.query.weight, attention.key.weight):
        optimizer.set_master_weight(weight, optimizer.master_weight(weight) * row_scales[:, None])


def train(steps: int, threshold: float) -> tuple[float, float]:
    """Learns to copy each token, for which ever sharper attention pays. Returns the last loss and logit."""
    torch.manual_seed(0)
    attention = Attention().bfloat16()
    optimizer = schuss.Muon(attention.parameters(), lr=0.05, weight_decay=0.0)
    for _ in range(steps):
        tokens = torch.randn(8, LENGTH, WIDTH).bfloat16()
        loss = (attention(tokens) - tokens).float().square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        qk_clip(optimizer, attention, threshold)
    return loss.item(), attention.max_logits.max().item()


if __name__ == "__main__":
    for threshold in (1e9, THRESHOLD):
        loss, logit = train(int(sys.argv[1]) if len(sys.argv) > 1 else 100, threshold)
        print(f"threshold {threshold:8g}  loss {loss:.3f}  largest logit {logit:.1f}")
