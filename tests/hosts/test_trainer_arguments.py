"""`optim`, `optim_args` and a DeepSpeed config's "auto", against the stock Trainer with the real packages."""

import sys
import warnings
from functools import partial

import pytest
import torch
from tiny_gpt2 import Trainers, assert_same_training, llama, logged, trained, transformers, weights

import schuss
from schuss.dialects._context import Context
from schuss.dialects._hf_optim import optim_options
from schuss.dialects._section import Section
from support import assert_same_bits, snapshot

slow = pytest.mark.slow
GALORE = {
    "optim_target_modules": ["mlp", r".*\.q_proj"],
    "optim_args": "rank=4, update_proj_gap=50, scale=0.5",
}
# What Trainer does not pass on to GaLore, at its defaults.
GALORE |= {"weight_decay": 0.0, "adam_beta1": 0.9, "adam_beta2": 0.999, "adam_epsilon": 1e-8}
CONSTANT = {"lr_scheduler_type": "constant"}
# These first steps are as large where a gradient is little more than rounding noise.
SMALL_RATE = {"learning_rate": 1e-4}


@pytest.fixture
def trainers(tmp_path, device):
    return Trainers(tmp_path, device)


def import_package_of(optim, monkeypatch):
    packages = {
        "stable": "optimi",
        "schedule": "schedulefree",
        "galore": "galore_torch",
        "torch_8": "torchao",
    }
    packages |= dict.fromkeys(("bit", "bnb", "ademamix"), "bitsandbytes")
    with monkeypatch.context() as patch:
        if optim == "stable_adamw":  # whose import fails with triton and no GPU
            patch.setitem(sys.modules, "triton", None)
        pytest.importorskip(next((package for part, package in packages.items() if part in optim), "torch"))


def case(optim, optim_args=None, marks=(), **arguments):
    return pytest.param({"optim": optim, "optim_args": optim_args, **arguments}, id=optim, marks=marks)


@pytest.mark.parametrize(
    "arguments",
    [
        case("sgd", "momentum=0.9, nesterov=True"),
        case("adagrad", "lr_decay=0.1,eps=1e-4", marks=slow),
        case("rmsprop", "momentum=0.5, alpha=0.9, eps=1e-4, centered=true", marks=slow),
        case("rmsprop_bnb", marks=slow, **SMALL_RATE),
        case("adafactor", marks=slow, **SMALL_RATE),
        case("lion_32bit"),
        case("ademamix", "beta1=0.7, beta3=0.99, alpha=2, t_alpha=4, t_beta3=4, eps=1e-3", marks=slow),
        case("stable_adamw", "decouple_lr=True", marks=slow),
        case("schedule_free_adamw", "r=0.5, weight_lr_power=1", marks=slow, **CONSTANT),
        case("schedule_free_radam", marks=slow, **CONSTANT),
        case("schedule_free_sgd", "r=1", marks=slow, **CONSTANT),
        case("galore_adamw", marks=slow, **GALORE | SMALL_RATE),
        # The stock Trainer's scheduler does not reach its layerwise optimizers.
        case("galore_adamw_layerwise", **GALORE | SMALL_RATE | CONSTANT),
        case("galore_adafactor", marks=slow, **GALORE | SMALL_RATE | {"optim_target_modules": "all-linear"}),
    ],
)
def test_optim_and_its_arguments_train_as_in_the_stock_trainer(trainers, arguments, monkeypatch):
    import_package_of(arguments["optim"], monkeypatch)
    ours, stock = (trained(make(None, llama(), **arguments)) for make in (trainers.ours, trainers.stock))
    stock.optimizer.eval()  # The stock Trainer leaves Schedule-Free in train mode.

    assert_same_training(ours, stock, ("loss",))


def distance(first, second):
    return torch.cat([(first[name] - second[name]).flatten() for name in first]).norm()


def wide():
    """Tensors under 4,096 elements keep 32-bit state, here and in bitsandbytes."""
    return llama(hidden_size=64, intermediate_size=64, vocab_size=64)


@pytest.mark.parametrize(
    ("optim", "in_32_bits"),
    [
        ("adamw_8bit", "adamw_torch"),
        pytest.param("lion_8bit", "lion_32bit", marks=slow),
        pytest.param("ademamix_8bit", "ademamix", marks=slow),
        pytest.param("rmsprop_bnb_8bit", "rmsprop", marks=slow),
    ],
)
def test_8_bit_names_train_as_bitsandbytes_does_and_resume_its_run(trainers, optim, in_32_bits, monkeypatch):
    import_package_of(optim, monkeypatch)
    checkpoint = trainers.folder / "checkpoint-3"

    def run(make, name=optim, resume=None, **arguments):
        return trained(make(None, wide(), optim=name, learning_rate=1e-3, **arguments), resume)

    exact = weights(run(trainers.stock, in_32_bits))
    stock = run(trainers.stock, save_strategy="steps")
    taken_over = run(trainers.ours, resume=checkpoint)
    ours = run(trainers.ours, save_strategy="steps")

    # Each is judged by the run that does not round. Rounding at random has sqrt(2) times the error of
    # rounding to the nearest. The rest of the factor is for our coarser codes near a block's largest value,
    # and depends on the gradients. tests/formats has the error that follows from the format alone.
    error = distance(weights(stock), exact)
    assert error < 0.2 * distance(dict(wide().named_parameters()), exact)
    assert distance(weights(ours), exact) < 2 * error
    assert distance(weights(taken_over), exact) < 2 * error
    for layer, is_coded in ((lambda m: m.lm_head, True), (lambda m: m.model.embed_tokens, False)):
        for trainer in (ours, stock):
            state = trainer.optimizer.state[layer(trainer.model).weight].values()
            assert any(getattr(entry, "dtype", None) == torch.uint8 for entry in state) == is_coded
    assert_same_bits(snapshot(run(trainers.ours, resume=checkpoint).optimizer), snapshot(ours.optimizer))


@pytest.mark.parametrize("optim", [pytest.param("galore_adamw", marks=slow), "galore_adamw_8bit_layerwise"])
def test_galore_resumes_exactly(trainers, optim):
    def run(resume=None):
        return trained(trainers.ours(None, wide(), optim=optim, save_strategy="steps", **GALORE), resume)

    assert_same_bits(weights(run()), weights(run(trainers.folder / "checkpoint-3")))


@pytest.mark.parametrize(
    "targets",
    ["all-linear", r".*\.mlp\..*", "lm_head", ["mlp", "k_proj"], [r".*attn.[qv]_proj"], [".*.up_proj"]],
)
def test_galores_layers_are_trainers_without_the_model_too_or_refused(trainers, targets):
    pytest.importorskip("galore_torch")
    arguments = GALORE | {"optim": "galore_adamw", "optim_target_modules": targets}
    ours, stock = (make(None, llama(), **arguments) for make in (trainers.ours, trainers.stock))
    names = {p: name for name, p in stock.model.named_parameters()}
    expected = [names[p] for p in stock.create_optimizer().param_groups[1]["params"]]

    def projected(optimizer):
        return [
            name for group in optimizer.param_groups if group.get("rank") for name in group["param_names"]
        ]

    assert projected(ours.create_optimizer()) == expected
    read = partial(optim_options, Section(arguments), Context({}, trainers.folder, None))
    if "[" in targets[0]:
        with pytest.raises(ValueError, match="List the layers"):
            read()
    else:
        assert projected(schuss.build(ours.model, read())) == expected


def test_every_name_of_transformers_is_built_or_refused_with_the_list(trainers):
    refused, notices = set(), set()
    for name in (member.value for member in transformers.training_args.OptimizerNames):
        arguments = GALORE if name.startswith("galore") else CONSTANT
        trainer = trainers.ours(None, llama(), optim=name, **arguments)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                groups = trainer.create_optimizer().param_groups
            except ValueError as error:
                refused |= {name} if "Choose from: adamw_torch, " in str(error) else {str(error)}
                continue
        notices |= {name for warning in caught if f"'optim' is {name}" in str(warning.message)}
        assert (groups[-1].get("state_dtype") == "int8") == ("8bit" in name or "4bit" in name), name
        assert {bool(group.get("in_backward")) for group in groups} == {"layerwise" in name}, name

    assert refused == {"lomo", "adalomo", "grokadamw", "apollo_adamw", "apollo_adamw_layerwise"}
    paged = {f"paged_{rule}_{bits}bit" for rule in ("adamw", "lion", "ademamix") for bits in (8, 32)}
    assert notices == {*paged, "adamw_torch_4bit"}


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        ({"optim": "adamw_torch_8bit", "optim_args": "bf16_stochastic_round=True"}, {"master": "stochastic"}),
        (
            {"optim": "adamw_anyprecision", "optim_args": "momentum_dtype=bfloat16,variance_dtype=bfloat16"},
            {"state_dtype": "bf16"},
        ),
    ],
)
def test_optim_args_choose_the_storage(trainers, arguments, options):
    assert options.items() <= trainers.ours(**arguments).create_optimizer().param_groups[0].items()


def test_a_recipe_adds_to_optim_and_wins_over_it(trainers):
    recipe = {"rule": "lion", "betas": [0.5, 0.6], "groups": [{"match": "*wpe*", "state_dtype": "bf16"}]}
    groups = trainers.ours(recipe, optim="lion_8bit").create_optimizer().param_groups

    assert [group["state_dtype"] for group in groups] == ["fp32", "bf16", "int8", "int8"]
    assert {tuple(group["betas"]) for group in groups} == {(0.5, 0.6)}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"optim_args": "amsgrad=True"}, "'optim_args.amsgrad' has no effect"),
        ({"optim": "sgd", "optim_args": "weight_decay=1"}, "'optim_args.weight_decay' has no effect"),
        ({"optim_target_modules": ["mlp"]}, "'optim_target_modules' has no effect"),
        ({"optim": "galore_adamw", **GALORE, "weight_decay": 0.1}, "'weight_decay' does not reach GaLore"),
        ({"optim": "schedule_free_adamw"}, "without the scheduler"),
        ({"optim": "schedule_free_radam", "lr_scheduler_type": "constant_with_warmup"}, "without the sched"),
    ],
)
def test_an_argument_that_is_not_used_gets_a_warning(trainers, arguments, message):
    with pytest.warns(UserWarning, match=message):
        trainers.ours(None, llama(), **arguments).create_optimizer()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"optim": "sgd", "optim_args": "momentum"}, "'optim_args' must be pairs"),
        ({"optim": "sgd", "optim_args": "momentum=high"}, "'optim_args.momentum' must be a number"),
        ({"optim": "sgd", "optim_args": "momentun=0.9"}, "Did you mean 'momentum'"),
        ({"optim": "galore_adamw"}, "'optim_target_modules' is None"),
        ({"optim": "galore_adamw", "optim_target_modules": ["norm"]}, "names no nn.Linear"),
    ],
)
def test_bad_arguments_are_refused_by_name(trainers, arguments, message):
    with pytest.raises(ValueError, match=message):
        trainers.ours(None, llama(), **arguments).create_optimizer()


def auto(*keys):
    return dict.fromkeys(keys, "auto")


ENGINE = {"fp16": auto("enabled"), "bf16": auto("enabled"), **auto("gradient_clipping", "train_batch_size")}


@pytest.mark.filterwarnings("error:The config")
@pytest.mark.parametrize("optim", ["adamw_torch", "adafactor"])
def test_a_deepspeed_config_without_an_optimizer_leaves_all_to_the_arguments(trainers, optim):
    ours, plain = (trained(trainers.ours(recipe, optim=optim)) for recipe in (ENGINE, None))
    assert_same_bits(weights(ours), weights(plain))


@pytest.mark.parametrize("stated", [{}, pytest.param({"eps": 0.5}, marks=slow)])
def test_auto_is_filled_as_transformers_fills_it(trainers, stated):
    from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig

    lengths = auto("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps")
    config = ENGINE | {
        "optimizer": {"type": "AdamW", "params": auto("lr", "betas", "eps", "weight_decay") | stated},
        "scheduler": {"type": "WarmupDecayLR", "params": lengths},
    }
    ours = trained(trainers.ours(config, warmup_steps=0.5))
    filled = HfTrainerDeepSpeedConfig(config)
    filled.trainer_config_process(ours.args)
    filled.mismatches.clear()  # transformers would refuse a stated value that differs from the argument
    filled.trainer_config_finalize(ours.args, ours.model, 6)

    assert "auto" not in str(filled.config)
    assert_same_bits(weights(ours), weights(trained(trainers.ours(filled.config))))
    assert max(logged(ours, "learning_rate")) == pytest.approx(0.01)
