"""Keeps the work of gradient hooks in one order on a GPU."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


class OneStream:
    """Autograd calls a hook on the stream that its parameter was used on, and FSDP2 on one of its own. Work
    that shares buffers goes to the first of those, between what the current one does before and after."""

    def __init__(self) -> None:
        self.stream: torch.cuda.Stream | None = None

    @contextmanager
    def on(self, device: torch.device) -> Iterator[None]:
        current = torch.cuda.current_stream(device) if device.type == "cuda" else None
        if self.stream is None:
            self.stream = current
        own = self.stream
        if own is None or current is None or own == current or own.device != current.device:
            yield
            return
        own.wait_stream(current)
        try:
            with torch.cuda.stream(own):
                yield
        finally:
            current.wait_stream(own)
