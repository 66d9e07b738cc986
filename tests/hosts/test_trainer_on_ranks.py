"""schuss.hf.Trainer on two ranks. Functions with an underscore run on each."""

import importlib.util
import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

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


def _with_fsdp2(trainer, saving):
    """accelerate would do this for `fsdp=True`, but only on an accelerator."""
    from accelerate import DistributedType, FullyShardedDataParallelPlugin, PartialState

    state = trainer.accelerator.state
    state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
    state.fsdp_plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type=saving)
    trainer.is_fsdp_enabled = True
    return trainer


def _under_fsdp2_it_trains_as_under_ddp_and_resumes(trainers):
    from tiny_gpt2 import gpt2, logged, trained

    def make(recipe, **arguments):
        model = gpt2(tie_word_embeddings=False)  # transformers would compare tied ones on one rank alone
        return trainers.ours(recipe, model, eval_strategy="steps", eval_steps=3, **arguments)

    cases = {
        "FULL_STATE_DICT": {"schedule": {"name": "cosine"}, "shard": True},  # which FSDP2 takes over
        "SHARDED_STATE_DICT": {"rule": "adamwschedulefree"},
    }
    for saving, recipe in cases.items():
        ddp = trained(make(recipe))
        folder = trainers.folder / saving
        fsdp = trained(_with_fsdp2(make(recipe, save_strategy="steps", output_dir=folder), saving))
        assert isinstance(fsdp.model.transformer.wpe.weight, DTensor)
        dist.barrier()
        resumed = trained(_with_fsdp2(make(recipe), saving), folder / "checkpoint-3")
        for key in ("loss", "grad_norm", "eval_loss"):
            assert logged(fsdp, key) == pytest.approx(logged(ddp, key), rel=1e-5), key
            assert logged(resumed, key) == logged(fsdp, key), key


def _everything(folder):
    ranks = {"RANK": str(dist.get_rank()), "LOCAL_RANK": str(dist.get_rank()), "WORLD_SIZE": "2"}
    os.environ.update(ranks, LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
    # On several CPU ranks, transformers 5.3 loads a checkpoint onto "cpu:0", which torch does not know.
    torch.serialization.register_package(0, lambda _: None, lambda data, to: data if to == "cpu:0" else None)
    from tiny_gpt2 import Trainers

    trainers = Trainers(folder, ddp_backend="gloo", gradient_accumulation_steps=2)
    _under_ddp_it_trains_as_the_stock_trainer_does_and_resumes(trainers)
    _under_fsdp2_it_trains_as_under_ddp_and_resumes(Trainers(folder / "fsdp", ddp_backend="gloo"))


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="transformers is not installed")
def test_the_trainer_works_on_two_ranks(tmp_path):
    """One test, since importing transformers on each rank takes longer than all of its parts."""
    on_ranks(2, _everything, tmp_path)
