"""The comparison with torchao means something only if both do the same work."""

import pytest
import torch

from conftest import needs_gpu, slow_if_emulated
from schuss._tools.bench import peers
from schuss._tools.bench.suites import offload
from schuss._tools.bench.workloads import Workload

pytestmark = [needs_gpu, *slow_if_emulated]


@pytest.fixture
def tiny(monkeypatch):
    pytest.importorskip("torchao")
    monkeypatch.setattr(offload, "BATCH", (2, 8))
    return Workload("tiny", torch.device("cuda", 0))


def test_torchao_clips_and_takes_the_step_that_we_take(tiny, monkeypatch):
    monkeypatch.setattr(peers, "MAX_GRAD_NORM", 1e-6)  # so that `eps` shows what Adam would hide

    def change(contender, **options):
        model, first = (gpt(tiny, torch.float32) for _ in range(2))
        monkeypatch.setattr(offload, "gpt", lambda *_: model)
        contender(tiny, torch.float32, **options)()
        pairs = zip(model.parameters(), first.parameters(), strict=True)
        return torch.cat([(after - before).detach().flatten() for after, before in pairs]).cpu()

    gpt = offload.gpt
    ours = change(offload.ours)
    torch.testing.assert_close(change(offload.torchao), ours, rtol=0, atol=5e-7)
    assert (change(offload.torchao, clips=False) - ours).abs().mean() > 1e-5


def test_each_peer_is_timed(tiny):
    _, in_bf16 = offload.rows(tiny.device, ["tiny"])
    ratios = [result.value for result in in_bf16.measure(tiny) if result.measure.startswith("vs ")]
    assert len(ratios) == 3
    assert all(ratio > 0 for ratio in ratios)
