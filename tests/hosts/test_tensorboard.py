"""The example that sends metrics to TensorBoard, read back with TensorBoard's own reader."""

import runpy
from pathlib import Path

import pytest


def test_the_example_writes_each_metric_at_its_step(tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    runpy.run_path(str(Path(__file__).parents[2] / "examples/tensorboard_metrics.py"))["main"](tmp_path, 5)

    events = reader.EventAccumulator(str(tmp_path)).Reload()
    assert [(e.step, e.value) for e in events.Scalars("lr")] == [
        (n, pytest.approx(1e-3)) for n in range(1, 6)
    ]
    (embedding,) = events.Scalars("grad/tokens.weight.norm")
    assert embedding.step == 5
    assert 0 < embedding.value < events.Scalars("total_grad_norm")[-1].value
