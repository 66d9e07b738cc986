"""What a command runs on."""

import os
import time

import torch

from schuss import _engine


def gpus() -> dict[str, str]:
    """Each GPU's name in torch, and what it is."""
    if not torch.cuda.is_available():
        return {}
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return {
        f"cuda:{i}": f"{card.name} (sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB)"
        for i, card in enumerate(cards)
    }


def choose_device(name: str | None) -> torch.device:
    """The named device, or else the first GPU, or else the CPU. A GPU becomes torch's current one."""
    present = [*gpus(), "cpu"]
    chosen = "cuda:0" if name == "cuda" else name or present[0]
    if chosen not in present:
        raise ValueError(f"--device {name} is not on this machine. Choose from: {', '.join(present)}.")
    if chosen != "cpu":
        torch.cuda.set_device(chosen)
    return torch.device(chosen)


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        hardware = gpus()[str(device)]
    else:
        hardware = f"CPU ({_engine.instruction_set()}, threads: {torch.get_num_threads()})"
    return f"schuss {_engine.version()}, torch {torch.__version__}, {hardware}"


def memory_bytes(device: torch.device) -> int:
    """All that the device has, free or not."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def now(device: torch.device) -> float:
    """The time in seconds, once the device has done its work so far."""
    torch.get_device_module(device).synchronize(device)
    return time.perf_counter()
