"""Text to train on, as windows of bytes."""

from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor


def _language_reference() -> bytes:
    """What `help()` prints. Its topics overlap, and a repeated paragraph would not be held out."""
    paragraphs = "\n\n".join(topics.values()).split("\n\n")
    return "\n\n".join(dict.fromkeys(paragraphs)).encode()


def _bytes(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


class Corpus:
    """A file, or by default Python's language reference. A tenth is held out, from all over it."""

    def __init__(
        self, path: Path | None = None, *, context: int = 64, tokenize: Callable[[bytes], Tensor] = _bytes
    ) -> None:
        data = path.read_bytes() if path else _language_reference()
        self.size = len(data)
        self.window = context + 1
        if self.size < 10 * self.window:
            raise ValueError(
                f"{path} holds {self.size} bytes, too few to train on and hold some out. "
                f"Give a text of at least {10 * self.window} bytes."
            )
        tokens = tokenize(data)
        passages = tokens.tensor_split(10 * min(32, len(tokens) // (10 * self.window)))
        self._training = torch.cat([passage for i, passage in enumerate(passages) if i % 10 != 9])
        self._held_out = torch.cat(passages[9::10])

    def batches(self, size: int = 8, *, seed: int = 0) -> Iterator[Tensor]:
        """Endless random batches of training windows, the same for the same seed."""
        generator = torch.Generator().manual_seed(seed)
        windows = self._training.unfold(0, self.window, 1)
        while True:
            yield windows[torch.randint(len(windows), (size,), generator=generator)].long()

    def held_out(self, size: int = 64) -> Tensor:
        """At most `size` windows that do not overlap, spread evenly over the held-out text."""
        stride = max(self.window, len(self._held_out) // size)
        return self._held_out.unfold(0, self.window, stride)[:size].long()
