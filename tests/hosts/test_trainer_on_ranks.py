"""schuss.hf.Trainer on two ranks. Functions with an underscore run on each."""

import importlib.util
import itertools
import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

from ranks import assert_same_on_all_ranks, on_ranks
from support import assert_same_bits


def _under_ddp_it_trains_as_the_stock_trainer_does_and_resumes(trainers):
    from tiny_gpt2 import assert_same_training, trained, weights

    stock = trained(trainers.stock())
    for recipe in ({}, {"shard": True}):
        ours = trained(trainers.ours(recipe, save_strategy="steps"))
        assert isinstance(ours.model_wrapped, torch.nn.parallel.DistributedDataParallel)
        assert_same_training(ours, stock)
        assert_same_on_all_ranks(weights(ours))
        dist.barrier()
        assert_same_bits(
            weights(trained(trainers.ours(recipe), trainers.folder / "checkpoint-3")), weights(ours)
        )
        dist.barrier()


def _with_fsdp(trainer, version, saving):
    """accelerate would do this for `fsdp=True`, but only on an accelerator."""
    from accelerate import DistributedType, FullyShardedDataParallelPlugin, PartialState

    state = trainer.accelerator.state
    state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
    state.device = PartialState().device = torch.device("cpu")  # FSDP1 takes "cpu:0" for another device
    state.fsdp_plugin = plugin = FullyShardedDataParallelPlugin(
        fsdp_version=version, state_dict_type=saving, use_orig_params=version == 1 or None
    )
    if version == 1:  # From the CPU, it would return the same tensor for every moment.
        plugin.state_dict_config.offload_to_cpu = plugin.optim_state_dict_config.offload_to_cpu = False
    trainer.is_fsdp_enabled = True
    return trainer


def _under_fsdp_it_trains_as_under_ddp_and_resumes(trainers):
    from tiny_gpt2 import gpt2, logged, trained

    def make(recipe, **arguments):
        model = gpt2(tie_word_embeddings=False)  # transformers would compare tied ones on one rank alone
        return trainers.ours(recipe, model, eval_strategy="steps", eval_steps=3, **arguments)

    cases = {
        "FULL_STATE_DICT": {"schedule": {"name": "cosine"}, "shard": True},  # which FSDP takes over
        "SHARDED_STATE_DICT": {"rule": "adamwschedulefree"},
    }
    under_ddp = {saving: trained(make(recipe)) for saving, recipe in cases.items()}
    for version, (saving, recipe) in itertools.product((2, 1), cases.items()):
        folder = trainers.folder / f"{saving}-{version}"
        fsdp = trained(_with_fsdp(make(recipe, save_strategy="steps", output_dir=folder), version, saving))
        assert isinstance(fsdp.model_wrapped, FSDPModule if version == 2 else FullyShardedDataParallel)
        dist.barrier()
        resumed = trained(_with_fsdp(make(recipe), version, saving), folder / "checkpoint-3")
        for key in ("loss", "grad_norm", "eval_loss"):
            case = version, saving, key
            assert logged(fsdp, key) == pytest.approx(logged(under_ddp[saving], key), rel=1e-5), case
            assert logged(resumed, key) == logged(fsdp, key), case


def _everything(folder):
    ranks = {"RANK": str(dist.get_rank()), "LOCAL_RANK": str(dist.get_rank()), "WORLD_SIZE": "2"}
    os.environ.update(ranks, LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
    # On several CPU ranks, transformers 5.3 loads a checkpoint onto "cpu:0", which torch does not know.
    torch.serialization.register_package(0, lambda _: None, lambda data, to: data if to == "cpu:0" else None)
    from tiny_gpt2 import Trainers

    trainers = Trainers(folder, ddp_backend="gloo", gradient_accumulation_steps=2)
    _under_ddp_it_trains_as_the_stock_trainer_does_and_resumes(trainers)
    _under_fsdp_it_trains_as_under_ddp_and_resumes(Trainers(folder / "fsdp", ddp_backend="gloo"))


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="transformers is not installed")
def test_the_trainer_works_on_two_ranks(tmp_path):
    """One test, since importing transformers on each rank takes longer than all of its parts."""
    on_ranks(2, _everything, tmp_path)
