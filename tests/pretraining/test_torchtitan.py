"""torchtitan's Optim, meshes, overrides and CheckpointManager on gloo, with and without schuss.

Its Trainer and its models' attention need a GPU, so the model and the gradients here are our own.
"""

import gc
import warnings
from dataclasses import dataclass, replace
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.optim import (
    Adam,
    AdamW,
    DistMuon,
    LRSchedulersContainer,
    Optim,
    OptimizersContainer,
)
from torchtitan.config.override import OverrideConfig, apply_overrides, parse_cli_imports
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.distributed import ParallelismContext
from torchtitan.distributed.utils import init_distributed
from torchtitan.training_engine import TrainingEngine

import schuss
import schuss.torchtitan
from ranks import _PRELOADED, on_ranks, placed_like, whole
from support import assert_same_bits

_PRELOADED += ["schuss.torchtitan", "torchtitan.training_engine"]

STEPS, LAYERS = 6, 4
STOCK = Optim.Config(
    optimizer=OptimizersContainer.Config(
        optimizers=[
            Adam.Config(pattern=r"norm|bias", lr=0.02, weight_decay=0.01),
            AdamW.Config(pattern=r".*", lr=0.01),
        ]
    ),
    lr_scheduler=LRSchedulersContainer.Config(warmup_steps=2),
)


class Stage(nn.Module):
    """Like torchtitan's, it has some of the layers, under their names in the whole model."""

    def __init__(self, numbers):
        super().__init__()
        self.layers = nn.ModuleDict()
        for number in numbers:
            torch.manual_seed(number)
            parts = {
                "proj": nn.Linear(64, 65),
                "norm": nn.LayerNorm(65),
                "experts": nn.Linear(8, 6, bias=False),
            }
            self.layers[str(number)] = nn.ModuleDict(parts)


@dataclass
class Run:
    weights: dict
    norms: dict
    optim: Optim


def context_of(**degrees):
    config = ParallelismConfig(**{f"{kind}_parallel_degree": degree for kind, degree in degrees.items()})
    with mock.patch("torchtitan.distributed.parallelism_context.device_type", "cpu"):
        context = ParallelismContext.from_config(config, init_distributed(None), dump_folder="")
        context.build_mesh()
    return context


def stages_of(context, dtype):
    """With a pipeline each rank has two stages, as under an interleaved schedule."""
    pipeline = context.get_optional_mesh("pp")
    numbers = [[n] for n in range(LAYERS)][pipeline.get_local_rank() :: 2] if pipeline else [range(LAYERS)]
    stages = [Stage(own).to(dtype) for own in numbers]
    for stage in stages if context.dp_enabled else ():
        for layer in stage.layers.values() if context.ep_enabled else ():
            fully_shard(layer["experts"], mesh=context.get_mesh("ep"))
        fully_shard(stage, mesh=context.get_mesh("dp"))
    return stages


def train(context, folder, config, resume=None, dtype=torch.float32, factors=(), losses=()):
    gc.freeze()  # The checkpointer collects garbage often, which is slow among so many modules.
    stages = stages_of(context, dtype)
    pipeline = context.get_optional_mesh("pp")
    optim = config.build(
        model_parts=stages,
        parallelism_context=context,
        training_steps=STEPS,
        pp_has_last_stage=not pipeline or pipeline.get_local_rank() == 1,
    )
    saving = {"interval": 3, "initial_load_model_only": False}
    manager = CheckpointManager.Config(
        **saving, initial_load_path=resume and str(resume / "checkpoint/step-3")
    )
    checkpointer = manager.build(
        model_parts=stages,
        optimizers=optim.optimizers,
        lr_schedulers=optim.lr_schedulers,
        ema=None,
        extra_states={},
        sd_adapter=None,
        base_folder=str(folder),
    )
    assert checkpointer.load() == bool(resume)
    named = {name: param for stage in stages for name, param in stage.named_parameters()}
    norms = {}
    for step in range(4 if resume else 1, STEPS + 1):
        optim.zero_grad()
        for name, param in named.items():
            torch.manual_seed(1000 * step + sum(name.encode()))
            param.grad = placed_like(torch.randn(param.shape) * dict(factors).get(step, 1), param)
        with mock.patch("torchtitan.components.optim.optim.device_module"):
            norms[step] = optim.step(torch.tensor(dict(losses).get(step, 1.0)), current_step=step).item()
        if step == 3:
            checkpointer.save(step)
    checkpointer.close()
    return Run({name: whole(param) for name, param in named.items()}, norms, optim)


def ours(config=STOCK, **recipe):
    return schuss.torchtitan.optim(config, **recipe)


def assert_close(run, expected):
    torch.testing.assert_close(run.weights, expected.weights, rtol=2e-6, atol=1e-6)
    assert run.norms == pytest.approx({step: expected.norms[step] for step in run.norms}, rel=1e-5)


def _beside_the_stock_optimizer(folder, degrees):
    context = context_of(**degrees)
    expected = train(context, folder / "stock", STOCK)
    run = train(context, folder / "ours", ours())
    assert [type(optimizer) for optimizer in run.optim.optimizers] == [schuss.Optimizer]
    assert min(run.norms.values()) > STOCK.max_norm
    assert_close(run, expected)
    assert_same_bits(train(context, folder / "again", ours(), folder / "ours").weights, run.weights)
    assert_close(train(context, folder / "from stock", ours(), folder / "stock"), expected)
    back = train(context, folder / "back", STOCK, folder / "ours")
    assert_close(back, expected)
    assert all(optimizer.param_groups[0]["fused"] for optimizer in back.optim.optimizers)


@pytest.mark.parametrize(
    ("ranks", "degrees"),
    [(2, {}), (4, {"pipeline": 2}), (4, {"expert": 2})],
    ids=["fsdp", "pipeline", "experts"],
)
def test_it_clips_and_trains_as_torchtitan_does_and_either_resumes_the_other(tmp_path, ranks, degrees):
    on_ranks(ranks, _beside_the_stock_optimizer, tmp_path, degrees)


def _with_other_state(folder):
    sharded, pipeline = context_of(), context_of(pipeline=2)
    more = {"state_dtype": "int8", "skip_sigma": 6}
    for rule in ({}, {"rule": "muon", "lr": 0.02}, {"rule": "soap", "state_dtype": "fp32"}):
        config, saver = ours(**more | rule), folder / rule.get("rule", "adamw")
        first = train(sharded, saver, config, dtype=torch.bfloat16)
        again = train(sharded, saver.with_suffix(".again"), config, saver, torch.bfloat16)
        assert_same_bits(again.weights, first.weights)

    # The stages of a pipeline find their state, and the history of spikes, in a checkpoint without stages.
    config = ours(rule="soap", skip_sigma=6, groups=[{"match": "layers.0.*", "lr_mult": 0.5}])
    first = train(sharded, folder / "whole", config)
    with warnings.catch_warnings(action="ignore"):  # that a stage lacks the first layer
        staged = train(pipeline, folder / "staged", config, folder / "whole")
    torch.testing.assert_close(staged.weights, {name: first.weights[name] for name in staged.weights})
    progress = staged.optim.optimizers.optimizers[0].state_dict()["param_groups"][0]["progress"]
    assert progress["norms"] == pytest.approx(list(first.norms.values()))

    expected = train(sharded, folder / "stock", STOCK)
    taken = train(sharded, folder / "taken", ours(**more), folder / "stock")
    torch.testing.assert_close(taken.weights, expected.weights, rtol=0, atol=2e-3)
    with pytest.raises(ValueError, match="state_dtype='int8'"):
        train(sharded, folder / "wide", ours(), folder / "adamw", torch.bfloat16)


def test_8_bit_state_master_weights_and_matrix_rules_resume(tmp_path):
    on_ranks(2, _with_other_state, tmp_path)


def _with_bad_steps(folder):
    context, nan = context_of(pipeline=2), float("nan")
    only_here = {"factors": {2: nan if torch.distributed.get_rank() == 0 else 1}}
    with warnings.catch_warnings(action="ignore"):
        for bad in (only_here, {"losses": {2: nan}}):
            with pytest.raises(RuntimeError, match="not finite"):
                train(context, folder / "stops", ours(), **bad)
        skipping = train(context, folder / "skips", ours(skip_nonfinite=True), **only_here)
        spiking = train(context, folder / "spike", ours(skip_sigma=6, skip_window=8), losses={5: 50.0})
    for run in (skipping, spiking):
        assert all(weight.isfinite().all() for weight in run.weights.values())
        assert {int(state["step"]) for state in run.optim.optimizers.optimizers[0].state.values()} == {
            STEPS - 1
        }


def test_a_bad_step_on_one_stage_stops_all_of_them_or_is_skipped_by_all(tmp_path):
    on_ranks(2, _with_bad_steps, tmp_path)


def build(config):
    context = mock.Mock(**{"get_optional_mesh.return_value": None})
    return config.build(
        model_parts=[Stage([0])], parallelism_context=context, training_steps=STEPS, pp_has_last_stage=True
    )


def test_the_command_line_selects_it_and_its_keys_override_the_config():
    config = TrainingEngine.Config(optim=STOCK)
    flag = 'schuss.torchtitan.optim={"eps": 1e-6, "groups": [{"role": "bias", "lr_mult": 0.5}]}'
    apply_overrides(OverrideConfig(imports=parse_cli_imports([flag])), config)
    groups = build(config.optim).optimizers.optimizers[0].param_groups
    found = {name: (g["rule"], g["initial_lr"], g["eps"]) for g in groups for name in g["param_names"]}
    assert found["layers.0.proj.weight"] == ("adamw", 0.01, 1e-6)
    assert found["layers.0.norm.weight"] == ("adam", 0.02, 1e-6)
    assert found["layers.0.proj.bias"] == ("adam", 0.01, 1e-6)


def test_hooks_on_the_container_run_once_a_step():
    """That is where torchtitan's models balance their experts."""
    optim, hook = build(ours()), mock.Mock(return_value=None)
    optim.optimizers.register_step_pre_hook(hook)
    for param in optim.parameters:
        param.grad = torch.ones_like(param)
    with mock.patch("torchtitan.components.optim.optim.device_module"):
        optim.step(torch.tensor(1.0), current_step=1)
    hook.assert_called_once()


def with_optimizers(*optimizers):
    return replace(STOCK, optimizer=OptimizersContainer.Config(optimizers=list(optimizers)))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (ours(replace(STOCK, enable_cuda_graph=True)), "enable_cuda_graph"),
        (ours(schedule={"name": "constant"}), "'schedule'"),
        (ours(with_optimizers(AdamW.Config(pattern="proj"))), "layers.0.norm.weight"),
        (ours(with_optimizers(AdamW.Config(pattern="."), AdamW.Config(pattern="norm"))), "'norm' matches no"),
        (
            ours(
                with_optimizers(DistMuon.Config(pattern=".", compute_sharding_by_fqn={}, bucket_configs=[]))
            ),
            "DistMuon.*'rule'",
        ),
    ],
)
def test_what_it_cannot_follow_is_refused(config, message):
    with pytest.raises(ValueError, match=message):
        build(config)
