"""What the modifiers cost."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from schuss._tools.bench import peers
from schuss._tools.bench.harness import Peer, Race, Row, Sweep, ceiling
from schuss._tools.bench.meters import Step
from schuss._tools.bench.ours import ADAMW_SWEEPS, adamw, clipped_adamw
from schuss._tools.bench.workloads import Workload

_EMA_DECAY = 0.999
_WITH_EMA = (Sweep(read=[4]), Sweep(read=[4], rewritten=[4, 4, 4, 4]))
_WITH_DRY_RUN = (Sweep(read=[4, 4, 4, 4]), *ADAMW_SWEEPS)


def torch_with_ema(workload: Workload) -> Step:
    parameters = workload.parameters()
    step = peers.clipped_fused(parameters)
    weights = [parameter.detach() for parameter in parameters]
    averages = [weight.clone() for weight in weights]
    return lambda: (step(), torch._foreach_lerp_(averages, weights, 1 - _EMA_DECAY))


def timm_with_caution(workload: Workload) -> Step:
    from timm.optim.adamw import AdamWLegacy

    step: Step = AdamWLegacy(workload.parameters(), **peers.ADAMW, caution=True).step
    return step


def rows(device: torch.device, models: Sequence[str]) -> list[Row]:
    def row(key: str, sweeps: Sequence[Sweep], *others: Peer) -> Row:
        options: dict[str, Any] = {key: True}
        return Row(key, f"AdamW with {key}", Race(partial(adamw, **options), others, sweeps))

    without = Peer("schuss without it", adamw, 1 / 1.05)
    with_ema = [Peer("clip + fused + _foreach_lerp_", torch_with_ema, 1.3), ceiling(_WITH_EMA, device)]
    averaging = Race(partial(clipped_adamw, ema_decay=_EMA_DECAY), with_ema, _WITH_EMA)
    dry_run = ceiling(_WITH_DRY_RUN, device)
    return [
        Row("ema", "AdamW with clipping and ema_decay", averaging),
        row("cautious_wd", ADAMW_SWEEPS, without),
        row("corrected_weight_decay", ADAMW_SWEEPS, without),
        row("caution", _WITH_DRY_RUN, Peer("timm", timm_with_caution, 3, needs="timm"), dry_run),
        row("hyperball", _WITH_DRY_RUN, dry_run),
    ]
