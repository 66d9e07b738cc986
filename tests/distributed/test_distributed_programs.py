"""The example and the benchmark, on two ranks. Functions with an underscore run on every rank."""

import json
import os
import runpy
import shutil
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from ranks import on_ranks
from schuss.cli import bench


def _launched():
    """As torchrun would, but the ranks have already met."""
    os.environ.update(TORCHELASTIC_RUN_ID="test", RANK=str(dist.get_rank()))
    return mock.patch.multiple(dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT)


def _run_the_example(folder):
    def run(name, *arguments):
        sys.argv[1:] = [str(folder / name), *arguments]
        with _launched():
            runpy.run_path(str(Path(__file__).parents[2] / "examples/train_distributed.py"))["main"]()

    run("straight", "--steps=2")
    if dist.get_rank() == 0:
        shutil.copytree(folder / "straight", folder / "resumed")
    run("straight", "--steps=3")
    run("resumed", "--steps=3", "--parallel=fsdp")


def test_the_example_resumes_alike_under_zero_and_fsdp(tmp_path):
    on_ranks(2, _run_the_example, tmp_path)
    found = []
    for name in ("straight", "resumed"):
        dcp_to_torch_save(tmp_path / name / "save-000002", tmp_path / "whole.pt")
        found.append(torch.load(tmp_path / "whole.pt", weights_only=False))
        assert found[-1]["state"]["tokens.weight"]["step"] == 3
    torch.testing.assert_close(found[0]["model"], found[1]["model"])


def _run_the_benchmark(file):
    with _launched():
        bench.command(model=["tiny"], seconds=0.05 * dist.get_rank(), json_file=file)


def test_the_benchmark_compares_with_both_peers_although_the_ranks_clocks_differ(tmp_path):
    on_ranks(2, _run_the_benchmark, tmp_path / "results.json")
    (run,) = json.loads((tmp_path / "results.json").read_text())["runs"]
    assert [result["row"] for result in run["results"] if result["peer_ms"]] == ["zero", "zero", "fsdp"]
    assert [result["met"] for result in run["results"] if result["at_most"] == 1.1] == [True, True]


def _run_the_overlap_suite(file):
    with _launched():
        bench.command(suite=["overlap"], model=["tiny"], seconds=0, json_file=file)


@pytest.mark.slow
def test_the_benchmark_of_whole_iterations_fills_every_row(tmp_path):
    on_ranks(2, _run_the_overlap_suite, tmp_path / "results.json")
    (run,) = json.loads((tmp_path / "results.json").read_text())["runs"]
    rows = Counter(result["row"] for result in run["results"] if result["value"] is not None)
    assert rows == {"loopback": 6, "slow_link": 3, "rank_peak": 4, "free": 3}
