"""FullyShardedDataParallel with use_orig_params=True, against OLMo's optimizer and against one process."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    FullOptimStateDictConfig,
    MixedPrecision,
    ShardedOptimStateDictConfig,
    ShardingStrategy,
    StateDictType,
    fully_shard,
)
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

import schuss
from ranks import on_ranks
from schuss._model import bare_names
from support import assert_same_bits
from upstream import import_upstream

CPU = torch.device("cpu")
ADAPTIVE = {"max_grad_norm_ratio": 0.3, "metrics_every": 1}


def net(dtype=torch.float32):
    """On two ranks, each of its two units has tensors that are cut and tensors that one rank has alone."""
    torch.manual_seed(0)
    block = nn.Sequential(nn.Linear(67, 70), nn.Tanh(), nn.Linear(70, 67), nn.LayerNorm(67))
    model = nn.Sequential(nn.Embedding(11, 67), block, nn.Linear(67, 11))
    model[2].weight = model[0].weight
    return model.to(dtype)


def wrapped(dtype=torch.float32, **options):
    model, options = net(dtype), {"use_orig_params": True, "device_id": CPU, **options}
    model[1] = FSDP(model[1], **options)
    return FSDP(model, **options)


def optimizer(model, rule="adamw", **options):
    named = list(model.named_parameters())
    groups = [{"params": [pair for pair in named if ("bias" in pair[0]) == is_bias]} for is_bias in (0, 1)]
    return schuss.Optimizer(groups, rule, **{"lr": 0.01, **options})


def backward(model, step):
    """All ranks see the same batch, so that on two or four the mean gradient has one process's bits."""
    tokens = torch.randint(11, (16,), generator=torch.Generator().manual_seed(step))
    (model(tokens).float().square().mean() * (1 + 3 * (step % 3))).backward()


def train(model, opt, steps):
    opt.train()
    for step in steps:
        opt.zero_grad()
        backward(model, step)
        opt.step()
    opt.zero_grad()


def weights(model):
    with FSDP.summon_full_params(model):
        names, params = zip(*model.named_parameters(), strict=True)
        return {name: p.detach().clone() for name, p in zip(bare_names(names), params, strict=True)}


def whole_state(opt):
    state = opt.full_state_dict()["state"]
    return {f"{index}.{key}": entry for index, entries in state.items() for key, entry in entries.items()}


def optim_state_dict(model, opt):
    """With offload_to_cpu, torch would leave a CPU's moments in the one buffer that it gathers all into."""
    config = FullOptimStateDictConfig(offload_to_cpu=False)
    with FSDP.state_dict_type(model, StateDictType.FULL_STATE_DICT, optim_state_dict_config=config):
        return FSDP.optim_state_dict(model, opt)


def _step_both(model, ours, twin, theirs, step):
    """With the same gradients, so that the rounding of weights does not feed back. Returns OLMo's metrics."""
    for each, opt in ((model, ours), (twin, theirs)):
        opt.zero_grad()
        backward(each, step)
    for p, other in zip(model.parameters(), twin.parameters(), strict=True):
        if p.grad is not None:
            other.grad.copy_(p.grad)
    metrics = theirs.clip_grads_and_collect_metrics(step, device=CPU)
    theirs.step()
    ours.step()
    torch.testing.assert_close(weights(model), weights(twin), rtol=2e-6, atol=1e-6)
    return {key: float(value) for key, value in metrics.items()}


def _like_olmo():
    olmo = import_upstream("olmo.optim")
    options = {"lr": 0.01, "betas": (0.9, 0.95), "weight_decay": 0.1}
    for clipping in ({"max_grad_norm": 300.0}, {"max_grad_norm_ratio": 0.3}):
        model, twin = wrapped(), wrapped()
        ours = schuss.build(model, {"rule": "adamw", **options, **clipping, "metrics_every": 1})
        names, params = zip(*twin.named_parameters(), strict=True)
        group = {"params": list(params), "param_names": list(names), "sharded": True, **clipping}
        theirs, rates = olmo.AdamW([group], **options), set()
        for step in range(1, 7):
            expected = _step_both(model, ours, twin, theirs, step)
            rates.add(expected["clipping_rate"])
            # OLMo has no moments to describe at first, and only its first rank has minima and maxima.
            for key, value in expected.items() if step > 1 and dist.get_rank() == 0 else ():
                assert ours.metrics()[key] == pytest.approx(value, rel=1e-5, abs=1e-6), (step, key, value)
        assert len(rates) > 1

        taken = schuss.AdamW(model.named_parameters(), **options, **clipping)
        taken.load_state_dict(FSDP.optim_state_dict_to_load(model, taken, optim_state_dict(twin, theirs)))
        _step_both(model, taken, twin, theirs, 8)


def _like_one_process(cases, **wrapping):
    for dtype, rule, options, exact in cases:
        model, alone = wrapped(dtype, **wrapping), net(dtype)
        opt, reference = optimizer(model, rule, **options), optimizer(alone, rule, **options)
        train(model, opt, range(4))
        train(alone, reference, range(4))
        compare = assert_same_bits if exact else torch.testing.assert_close
        compare(weights(model), weights(alone))
        compare(whole_state(opt), whole_state(reference))


CASES = [
    (torch.float32, "adamw", {"state_dtype": "bf16", "ema_decay": 0.9}, True),
    (torch.bfloat16, "lion", {"cautious_wd": True, "weight_decay": 0.1}, True),
    (torch.float32, "lamb", {"max_grad_norm": 1.0}, False),
    (torch.float32, "prodigy", {"lr": 1.0, "d0": 1e-4, "skip_nonfinite": True}, False),
]


def _skips_together():
    model = wrapped()
    opt = optimizer(model, max_grad_norm=1.0)
    train(model, opt, [0])
    before = weights(model)
    backward(model, 1)
    if dist.get_rank() == 1:
        next(p.grad for p in model.parameters() if p.grad is not None)[0] = float("nan")
    with pytest.warns(RuntimeWarning, match="skipped"):
        opt.step()
    opt.zero_grad()
    assert_same_bits(weights(model), before)


def _evaluates_averages():
    model, alone, tokens = wrapped(), net(), torch.arange(11)
    outputs = []
    for each in (model, alone):
        opt = optimizer(each, ema_decay=0.5)
        train(each, opt, range(3))
        with torch.no_grad():
            before = each(tokens)
            with opt.averaged_weights():
                averaged = each(tokens)
            outputs.append({"before": before, "averaged": averaged, "after": each(tokens)})
    assert not torch.equal(outputs[0]["before"], outputs[0]["averaged"])
    assert_same_bits(*outputs)


def _schedule_free_trains_on_after_an_evaluation():
    """Either FSDP keeps the root's gathered weights after a forward pass without a backward pass."""
    mesh, tokens = init_device_mesh("cpu", (dist.get_world_size(),)), torch.arange(11)
    outputs = []
    for model in (net(), wrapped(), fully_shard(net(), mesh=mesh)):
        opt = optimizer(model, "adamwschedulefree")
        for steps in (range(2), range(2, 3)):
            train(model, opt, steps)
            opt.eval()
            with torch.no_grad():
                evaluated = model(tokens)
        outputs.append(evaluated)
    for sharded in outputs[1:]:
        assert_same_bits(sharded, outputs[0])


def _steps():
    _like_one_process(CASES)
    _skips_together()
    _evaluates_averages()
    _schedule_free_trains_on_after_an_evaluation()


def _through_fsdp(model, opt, new_model, new, folder):
    saved = optim_state_dict(model, opt)
    new_model.load_state_dict(model.state_dict())
    new.load_state_dict(FSDP.optim_state_dict_to_load(new_model, new, saved))


def _through_fsdps_shards(model, opt, new_model, new, folder):
    """As accelerate does for SHARDED_STATE_DICT."""

    def shards(model):
        config = ShardedOptimStateDictConfig(offload_to_cpu=False)
        return FSDP.state_dict_type(model, StateDictType.SHARDED_STATE_DICT, optim_state_dict_config=config)

    new_model.load_state_dict(model.state_dict())
    with shards(model):
        dcp.save(FSDP.optim_state_dict(model, opt), checkpoint_id=folder / "shards")
    with shards(new_model):
        dcp.load(room := FSDP.optim_state_dict(new_model, new), checkpoint_id=folder / "shards")
        new.load_state_dict(FSDP.optim_state_dict_to_load(new_model, new, room))


def _through_torch(model, opt, new_model, new, folder):
    options = StateDictOptions(full_state_dict=True)
    model_state, state = get_state_dict(model, opt, options=options)
    set_state_dict(new_model, new, model_state_dict=model_state, optim_state_dict=state, options=options)


def _by_rank(model, opt, new_model, new, folder):
    new_model.load_state_dict(model.state_dict())
    new.load_state_dict(copy.deepcopy(opt.state_dict()))


def _as_a_whole(model, opt, new_model, new, folder):
    new_model.load_state_dict(model.state_dict())
    new.load_state_dict(opt.full_state_dict())


def _through_a_folder(model, opt, new_model, new, folder):
    schuss.save_checkpoint(folder, model, opt)
    schuss.load_checkpoint(folder, new_model, new)


WAYS = (_through_fsdp, _through_fsdps_shards, _through_torch, _by_rank, _as_a_whole, _through_a_folder)


def _resumes(folder, cases):
    warnings.filterwarnings("ignore", "optim_state.* is not on rank")
    for dtype, options in cases:
        model = wrapped(dtype)
        opt = optimizer(model, **options)
        train(model, opt, range(3))
        resumed = []
        for way in WAYS:
            new_model = wrapped(dtype)
            new = optimizer(new_model, **options)
            way(model, opt, new_model, new, folder)
            resumed.append((new_model, new))
        train(model, opt, range(3, 5))
        for new_model, new in resumed:
            train(new_model, new, range(3, 5))
            assert_same_bits(weights(new_model), weights(model))
            assert_same_bits(whole_state(new), whole_state(opt))
            assert new.metrics() == opt.metrics()


def _reshards(folder):
    """From one process, with 8-bit state, and back to it."""
    alone, model = net(), wrapped()
    narrow, wide, opt = optimizer(alone, state_dtype="int8"), optimizer(alone), optimizer(model)
    train(alone, narrow, range(2))
    schuss.save_checkpoint(folder, alone, narrow)
    schuss.load_checkpoint(folder, model, opt)
    wide.load_state_dict(narrow.state_dict())
    train(model, opt, [2])
    train(alone, wide, [2])
    schuss.save_checkpoint(folder, model, opt)
    again = net()
    last = optimizer(again)
    schuss.load_checkpoint(folder, again, last)
    assert_same_bits(weights(again), weights(alone))
    assert_same_bits(whole_state(last), whole_state(wide))


def _refuses():
    model = wrapped()
    shaped = [
        {"rule": "muon"},
        {"rule": "adafactor", "lr": None},
        {"state_dtype": "int8"},
        {"hyperball": True},
    ]
    for options in shaped:
        with pytest.raises(ValueError, match=r"needs each tensor's shape.*fully_shard"):
            optimizer(model, **options)
    with pytest.raises(ValueError, match=r"'muon' needs each tensor's shape.*fully_shard"):
        schuss.build(model, {"rule": "muon"})
    with pytest.raises(ValueError, match=r"'prodigy'.*skip_nonfinite=True"):
        optimizer(model, "prodigy")
    for key in ("shard", "reduce_grads", "offload", "in_backward"):
        with pytest.raises(ValueError, match=f"'{key}' cannot go with FullyShardedDataParallel"):
            optimizer(model, **{key: True})
    opt = optimizer(model)
    with pytest.raises(ValueError, match="'offload' cannot go with"):
        opt.add_param_group({"params": [("plain", nn.Parameter(torch.ones(3)))], "offload": True})
    train(model, opt, [0])
    with FSDP.summon_full_params(model), pytest.raises(ValueError, match="summon_full_params"):
        opt.step()
    opt.param_groups[0]["state_dtype"] = "int8"
    with pytest.raises(ValueError, match=r"8-bit state needs.*fully_shard"):
        opt.step()
    merged = wrapped(use_orig_params=False)
    with pytest.raises(ValueError, match="use_orig_params=True"):
        schuss.AdamW(merged.parameters()).step()


def _checkpoints(folder):
    _resumes(folder, [(torch.bfloat16, {**ADAPTIVE, "state_dtype": "bf16", "master": "split8"})])
    _reshards(folder)


def _mixed_precision():
    """OLMo's default. torch's AdamW is the reference, since one process has no such forward pass."""
    precision = MixedPrecision(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    model, twin = wrapped(mixed_precision=precision), wrapped(mixed_precision=precision)
    opt, theirs = schuss.AdamW(model.parameters(), max_grad_norm=1.0), torch.optim.AdamW(twin.parameters())
    train(model, opt, [0])
    backward(twin, 0)
    norm = twin.clip_grad_norm_(1.0)
    theirs.step()
    assert opt.metrics()["total_grad_norm"] == pytest.approx(float(norm), rel=1e-5)
    torch.testing.assert_close(weights(model), weights(twin))


def _other_strategies(folder):
    _mixed_precision()
    _like_one_process(CASES[:1], sharding_strategy=ShardingStrategy.SHARD_GRAD_OP)
    _like_one_process(CASES[:1], sharding_strategy=ShardingStrategy.NO_SHARD)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    groups = (mesh.get_group("shard"), mesh.get_group("replicate"))
    _like_one_process(CASES, sharding_strategy=ShardingStrategy.HYBRID_SHARD, process_group=groups)
    sgd, free = {"rule": "sgd"}, {"rule": "adamwschedulefree"}
    _resumes(folder, [(torch.float32, sgd), (torch.float32, free), (torch.bfloat16, {})])


@pytest.mark.slow
def test_it_takes_the_steps_and_the_checkpoint_of_olmos_optimizer(olmo_optim):
    on_ranks(2, _like_olmo)


def test_it_takes_the_steps_of_one_process():
    on_ranks(2, _steps)


def test_each_way_of_saving_resumes_exactly(tmp_path):
    on_ranks(2, _checkpoints, tmp_path)


def test_what_needs_a_shape_is_refused():
    on_ranks(2, _refuses)


@pytest.mark.slow
def test_other_strategies_and_rules_on_four_ranks(tmp_path):
    on_ranks(4, _other_strategies, tmp_path)
