"""A small GPT that predicts the next byte."""

import torch
from torch import Tensor, nn
from torch.nn import functional

VOCABULARY = 256


def _rotate(x: Tensor) -> Tensor:
    """Rotary positions. With learned ones, a model this small spends its first minute on byte pairs."""
    length, pairs = x.shape[-2], x.shape[-1] // 2
    frequencies = torch.logspace(0, -3, pairs, device=x.device)
    angles = torch.outer(torch.arange(length, device=x.device), frequencies)
    points = torch.view_as_complex(x.float().unflatten(-1, (pairs, 2)))
    return torch.view_as_real(points * torch.polar(torch.ones_like(angles), angles)).flatten(-2).type_as(x)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(_rotate(query), _rotate(key), value, is_causal=True)
        output: Tensor = self.out(mixed.transpose(1, 2).flatten(2))
        return output


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.attn_norm = nn.LayerNorm(width)
        self.attn = Attention(width, heads)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attn(self.attn_norm(x))
        output: Tensor = x + self.mlp(self.mlp_norm(x))
        return output


class GPT(nn.Module):
    """Its first weights depend on `seed` alone. Calling it on windows of text gives their loss."""

    def __init__(self, *, width: int = 128, layers: int = 4, heads: int = 4, seed: int = 0) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.lm_head = nn.Linear(width, VOCABULARY, bias=False)

        generator = torch.Generator().manual_seed(seed)
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=0.02, generator=generator)
            if isinstance(module, nn.Linear) and module.bias is not None:
                nn.init.zeros_(module.bias)

    def logits(self, inputs: Tensor) -> Tensor:
        logits: Tensor = self.lm_head(self.norm(self.blocks(self.tokens(inputs))))
        return logits.float()

    def forward(self, windows: Tensor, sampler: torch.Generator | None = None) -> Tensor:
        """Mean cross-entropy, in nats, of each byte given those before it in its row.

        With a `sampler`, the bytes to predict are drawn from the model's own predictions, as Sophia needs.
        """
        logits, targets = self.logits(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten()
        if sampler is not None:
            targets = torch.multinomial(logits.detach().softmax(-1), 1, generator=sampler).flatten()
        return functional.cross_entropy(logits, targets)
