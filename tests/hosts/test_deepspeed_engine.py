"""DeepSpeed's engine with a client optimizer, on two ranks. Functions with an underscore run on each."""

import copy
import importlib.util
import os
from functools import partial

import pytest
import torch
import torch.distributed as dist
from regression import ADAMW, BATCHES, Net

import schuss
from ranks import on_ranks
from support import assert_near, assert_same_bits, parameters_of, snapshot

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("deepspeed"), reason="deepspeed is not installed"
)

WARM_UP = {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 4}}
UNDECAYED = [{"ndim": 1, "weight_decay": 0}]


def _engine(make, stage, **config):
    import deepspeed

    model = Net()
    zero = {"stage": stage, "sub_group_size": 50, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    config = {
        **{"train_micro_batch_size_per_gpu": 2, "gradient_clipping": 0.5, "scheduler": WARM_UP},
        **{"zero_optimization": zero, "zero_allow_untested_optimizer": True, **config},
    }
    return deepspeed.initialize(model=model, optimizer=make(model), config=config)[0]


def _train(engine, batches=BATCHES):
    """Returns the tensors that this rank's optimizer holds."""
    for batch in batches:
        engine.backward(engine(batch.chunk(2)[dist.get_rank()]))
        engine.step()
    return [p.detach().clone() for p in engine.basic_optimizer.state]


def ours(model, **options):
    return schuss.build(model, {**ADAMW, "groups": UNDECAYED}, **options)


def torchs(model):
    matrices, vectors = ([p for p in model.parameters() if p.ndim == ndim] for ndim in (2, 1))
    return torch.optim.AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0}], **ADAMW)


def _each_stage_trains_as_with_torchs_adamw():
    bf16 = {"bf16": {"enabled": True}}
    for stage, config in [(0, {}), (1, {}), (2, {}), (3, {}), (0, bf16), (2, bf16)]:
        actual = _train(_engine(ours, stage, **config))
        assert actual
        assert_near(actual, _train(_engine(torchs, stage, **config)))


def _zero_resumes_exactly(folder):
    for stage, groups in [(1, UNDECAYED), (2, []), (3, [])]:
        make = partial(schuss.build, recipe={**ADAMW, "groups": groups, "state_dtype": "bf16"})
        straight, resumed = _engine(make, stage), _engine(make, stage)
        _train(straight, BATCHES[:3])
        straight.save_checkpoint(folder / str(stage))
        resumed.load_checkpoint(folder / str(stage))
        expected, actual = (torch.cat(_train(engine, BATCHES[3:])) for engine in (straight, resumed))
        assert_same_bits(actual, expected)


def _without_zero_every_option_works():
    options = {"rule": "lamb", "max_grad_norm": 0.5, "schedule": {"name": "linear", "total_steps": 8}}
    engine = _engine(partial(ours, **options), 0, gradient_clipping=0, scheduler={})
    _train(engine)
    model = Net()
    alone = ours(model, **options)
    for batch in BATCHES:
        model(batch).backward()
        alone.step()
        alone.zero_grad()
    assert_near(engine.parameters(), model.parameters())


def _what_needs_whole_tensors_or_whole_steps_is_refused():
    cases = [
        (1, {"max_grad_norm": 1.0}, r"'max_grad_norm'.*'gradient_clipping'"),
        (2, {"groups": [{"ndim": 1, "schedule": 0.5}]}, r"'schedule'.*'scheduler'"),
        (2, {"rule": "adam8bit"}, "'state_dtype'"),
        (3, {"rule": "lamb"}, "the rule 'lamb'"),
        (1, {"groups": [{"ndim": 2, "rule": "muon"}]}, "the rule 'muon'"),
    ]
    for stage, options, message in cases:
        engine = _engine(partial(ours, **options), stage)
        with pytest.raises(ValueError, match=message):
            _train(engine)
        assert not any(engine.basic_optimizer.state.values())
    with pytest.raises(ValueError, match="'sophiag' needs the model's own parameters"):
        _engine(partial(ours, rule="sophiag"), 0, bf16={"enabled": True})


def _a_recipe_sees_the_shapes_of_partitioned_parameters():
    engine = _engine(ours, 3)
    assert engine.module[0].weight.numel() == 0
    matrices, _ = schuss.plan(engine, {"groups": UNDECAYED}).groups
    assert (matrices.names, matrices.elements) == (["0.weight", "2.weight"], 2 * 8 * 17)


def _everything(folder):
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK=str(dist.get_rank()), TRITON_CACHE_DIR=str(folder))
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # Its own Muon, which no test here runs, would import Inductor.
    import deepspeed

    # It would compile its own collectives first. Without them it uses gloo's.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    _each_stage_trains_as_with_torchs_adamw()
    _zero_resumes_exactly(folder)
    _without_zero_every_option_works()
    _what_needs_whole_tensors_or_whole_steps_is_refused()
    _a_recipe_sees_the_shapes_of_partitioned_parameters()


def test_every_zero_stage_gives_the_right_result_or_a_clear_refusal(tmp_path):
    """One test, since importing DeepSpeed on each rank takes longer than all of its parts."""
    on_ranks(2, _everything, tmp_path)


def test_plain_tensors_that_the_user_gives_are_not_taken_for_a_hosts_copies(device):
    flat = torch.ones(8, device=device, requires_grad=True)
    opt = schuss.SGD([flat], lr=1, max_grad_norm=1.0)
    flat.grad = torch.ones_like(flat)
    for stepped in (opt, copy.deepcopy(opt)):
        parameters_of(stepped)[0].grad = flat.grad
        stepped.step()
        assert snapshot(stepped)["0.weight"].tolist() == pytest.approx([1 - 8**-0.5] * 8)
