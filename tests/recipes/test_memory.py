"""The memory that a plan states, against the peak of real iterations."""

import ctypes
import platform
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

import schuss
from ranks import on_ranks
from schuss._step import offload
from schuss._tools.bench.meters import peak_bytes
from schuss._tools.demo.model import GPT

BF16, FP32 = torch.bfloat16, torch.float32
EXAMPLES = Path(__file__).parents[2] / "examples" / "recipes"
M_MMAP_THRESHOLD, M_PERTURB = -3, -6
on_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it measures through glibc's malloc")
slow = partial(pytest.param, marks=pytest.mark.slow)


class Net(nn.Module):
    """On one token, its activations are nothing beside its weights."""

    def __init__(self, width=256, layers=12, tied=False):
        super().__init__()
        self.tokens = nn.Embedding(8 * width + 1, width)
        self.layers = nn.Sequential(*(self.layer(width) for _ in range(layers)))
        self.lm_head = nn.Linear(width, 8 * width + 1, bias=False)
        if tied:
            self.lm_head.weight = self.tokens.weight

    @staticmethod
    def layer(width):
        return nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width))

    def forward(self):
        return self.lm_head(self.layers(self.tokens(torch.tensor([1])))).float().square().mean()


def model_of(dtype=FP32, frozen=False, **sizes):
    model = Net(**sizes).to(dtype)
    model.layers[:8].requires_grad_(not frozen)
    return model


def train(model, make_optimizer, wrap):
    if wrap == "fsdp":
        for module in (*model.layers, model):
            fully_shard(module)
    elif wrap in ("ddp", "bucket_view"):
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=wrap == "bucket_view")
    optimizer = make_optimizer(model)

    def iterate():
        model().backward()
        optimizer.step()
        optimizer.zero_grad()

    iterate()
    iterate()  # DDP has rebuilt its buckets after this one.
    return iterate


def measured_peak(make_optimizer, wrap, about_model):
    """Of the fullest rank's resident pages, so it counts what C++ and gloo allocate too."""
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, 16384)  # Freed tensors go back to the system,
    libc.mallopt(M_PERTURB, 1)  # and reserved memory counts before it is used, as on a GPU.
    # This loads the code, and has BLAS take its buffers.
    warm_up = train(model_of(**about_model | {"layers": 2, "frozen": False}), make_optimizer, wrap)
    before = resident_bytes()
    iterate = train(model_of(**about_model), make_optimizer, wrap)
    peak = torch.tensor(resident_bytes() - before + peak_bytes(iterate, torch.device("cpu")))
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    del warm_up
    return peak.item()


def resident_bytes():
    ctypes.CDLL(None).malloc_trim(0)
    return psutil.Process().memory_info().rss


def planned(recipe, wrap, about_model, device="cpu"):
    with torch.device("meta"):
        model = model_of(**about_model)
    return (
        schuss.plan(model, recipe).memory(dist.get_world_size(), fsdp=wrap == "fsdp", device=device).to_dict()
    )


def check_schuss(recipe, wrap, about_model):
    memory = planned(recipe, wrap, about_model)
    stated = memory["schuss"]
    if wrap == "bucket_view":
        (stated,) = (choice for choice in memory["choices"] if "bucket_view" in choice["name"])
    peak = measured_peak(lambda model: schuss.build(model, recipe), wrap, about_model)
    assert stated["total"] == pytest.approx(peak, rel=0.05), stated


def check_offload(recipe):
    """With the CPU standing in for the GPU, both parts are in one memory."""
    offload.is_remote = lambda tensor: True
    about_model = {"dtype": BF16, "width": 384}
    stated = planned(recipe, None, about_model, "cuda")["schuss"]
    assert stated["state"] == stated["masters"] == 0
    peak = measured_peak(lambda model: schuss.build(model, recipe), None, about_model)
    assert stated["total"] + stated["host"] == pytest.approx(peak, rel=0.05), stated


def check_torch(shard, wrap, about_model):
    def make(model):
        if shard:
            return ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, fused=True)
        return torch.optim.AdamW(model.parameters(), fused=True)

    dtype = str(about_model.get("dtype", FP32)).removeprefix("torch.")
    stated = planned({"shard": shard}, wrap, about_model)["torch_adamw"][dtype]
    peak = measured_peak(make, wrap, about_model)
    assert stated["total"] == pytest.approx(peak, rel=0.05), stated


MUON = {"rule": "muon", "ns_steps": 1}


@on_glibc
@pytest.mark.parametrize(
    ("ranks", "wrap", "recipe", "about_model"),
    [
        (1, None, {"max_grad_norm": 1}, {"dtype": BF16, "tied": True}),
        (2, "ddp", {"shard": True}, {}),
        (2, "fsdp", MUON, {"dtype": BF16}),
        slow(1, None, {"master": "split8", "state_dtype": "int8"}, {"dtype": BF16}),
        slow(1, None, {"master": "fp32", "ema_decay": 0.9}, {"dtype": torch.float16, "frozen": True}),
        slow(1, None, {"in_backward": True, "state_dtype": "bf16"}, {}),
        slow(1, None, {"rule": "adafactor"}, {"tied": True}),
        slow(1, None, MUON, {}),
        slow(1, None, {"rule": "soap"}, {"layers": 6, "width": 192}),
        slow(1, None, {"rule": "galore_adamw", "rank": 16, "in_backward": True}, {}),
        slow(2, "bucket_view", MUON, {}),
        slow(3, "ddp", {"rule": "dion", "shard": True}, {}),
        slow(2, None, {"reduce_grads": True}, {"dtype": BF16}),
        slow(2, None, {"reduce_grads": "overlap"}, {}),
        slow(3, None, {"reduce_grads": "overlap_and_free"}, {"dtype": BF16, "width": 512}),
        slow(2, "fsdp", {}, {"tied": True}),
        slow(2, "fsdp", {"in_backward": True}, {}),
        slow(2, "fsdp", {**MUON, "in_backward": True}, {}),
        slow(3, "fsdp", {}, {"frozen": True, "width": 512}),
    ],
)
def test_the_stated_peak_is_within_5_percent_of_the_measured_one(ranks, wrap, recipe, about_model):
    on_ranks(ranks, check_schuss, recipe, wrap, about_model)


@on_glibc
@pytest.mark.parametrize(
    ("ranks", "wrap", "shard", "about_model"),
    [(1, None, False, {"dtype": BF16}), slow(2, "ddp", True, {}), slow(2, "fsdp", False, {})],
)
def test_so_is_the_peak_stated_for_torch(ranks, wrap, shard, about_model):
    on_ranks(ranks, check_torch, shard, wrap, about_model)


@on_glibc
@pytest.mark.slow
def test_so_is_the_sum_of_the_device_and_the_host_with_offload():
    on_ranks(1, check_offload, {"offload": True, "max_grad_norm": 1})


@pytest.fixture
def weightless():
    with torch.device("meta"):
        return model_of(BF16, layers=2)


@pytest.mark.parametrize("recipe", [{"max_grad_norm": 1}, {"rule": "soap", "shard": True}])
@pytest.mark.parametrize("world_size", [1, 8])
def test_a_choice_saves_what_planning_with_it_saves(weightless, recipe, world_size):
    memory = schuss.plan(weightless, recipe).memory(world_size).to_dict()
    assert {"master=split8", "master=stochastic"} < {choice["name"] for choice in memory["choices"]}
    for choice in (choice for choice in memory["choices"] if "bucket_view" not in choice["name"]):
        plan = schuss.plan(weightless, recipe, **choice["keywords"])
        total = plan.memory(world_size, fsdp=choice["name"] == "FSDP2").to_dict()["schuss"]["total"]
        assert (choice["total"], choice["saves"]) == (total, memory["schuss"]["total"] - total), choice


def test_a_choice_that_changes_nothing_or_is_refused_is_not_offered(weightless):
    memory = schuss.plan(weightless.float(), skip_sigma=6).memory(device="cpu").to_dict()
    assert [choice["name"] for choice in memory["choices"]] == ["state_dtype=bf16", "state_dtype=int8"]


@pytest.mark.parametrize(
    ("recipe", "keywords", "words"),
    [
        ({}, {"world_size": 0}, "world size is 0"),
        ({}, {"world_size": 2.5}, "whole number"),
        ({}, {"device": "tpu"}, "'cuda' or 'cpu'"),
        ({"shard": True}, {"fsdp": True}, "Leave 'shard'"),
        ({"in_backward": True}, {"world_size": 2}, "needs FSDP2"),
        ({"groups": [{"ndim": 1, "offload": True}]}, {"fsdp": True}, "all groups or for none"),
        ({"in_backward": True, "max_grad_norm": 1}, {}, "max_grad_norm"),
    ],
)
def test_a_run_that_could_not_start_is_refused(weightless, recipe, keywords, words):
    with pytest.raises(ValueError, match=words):
        schuss.plan(weightless, recipe).memory(**keywords)


@pytest.mark.parametrize("file", sorted(EXAMPLES.glob("*.yaml")), ids=lambda file: file.stem)
def test_on_one_rank_the_masters_and_the_state_are_those_of_the_plan(file):
    with torch.device("meta"):
        plan = schuss.plan(GPT(layers=1).bfloat16(), file, total_steps=100)
    stated = plan.memory().to_dict()["schuss"]
    assert stated["masters"] + stated["state"] == plan.state_bytes
