"""A matrix rule in a recipe: which parameters get it, in which form, and what the others get."""

import re

import pytest
import torch
from torch import nn

import schuss
from support import assert_near, give_gradients, twins_of

RULES = {
    "muon": {},
    "normuon": {},
    "dion": {"rank_fraction": 0.5},
    "dion2": {},
    "shampoo": {"max_preconditioner_dim": 8},
    "soap": {},
    "galore_adamw": {"rank": 2},
    "galore_adamw8bit": {"rank": 2},
    "galore_adamw8bit_per_layer": {"rank": 2},
    "galore_adafactor": {"rank": 2},
}
SMALL = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
LLAMA = SMALL | {"intermediate_size": 24, "num_key_value_heads": 2, "head_dim": 8}
EXPERTS = LLAMA | {"num_local_experts": 3, "num_experts_per_tok": 1}


class Net(nn.Module):
    def __init__(self, tied=False):
        super().__init__()
        self.embed = nn.Embedding(11, 8)
        self.norm = nn.LayerNorm(8)
        self.up = nn.Linear(8, 12)
        self.down = nn.Linear(12, 8, bias=False)
        self.lm_head = nn.Linear(8, 11, bias=False)
        if tied:
            self.lm_head.weight = self.embed.weight

    def forward(self, tokens):
        return self.lm_head(self.down(self.up(self.norm(self.embed(tokens))).tanh()))


def transformer(kind, settings):
    transformers = pytest.importorskip("transformers")
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **settings))


def options_of(model, recipe, **keywords):
    groups = schuss.plan(model, recipe, **keywords).groups
    return {name: group.options for group in groups for name in group.names}


def names_with(rule, model, recipe):
    return {name for name, options in options_of(model, recipe).items() if options["rule"] == rule}


def pick(options, *keys):
    return [options.get(key) for key in keys]


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("rule", RULES)
def test_hidden_matrices_get_the_rule_and_the_rest_adamw(rule, tied):
    net = Net(tied)
    opt = schuss.build(net, {"rule": rule, **RULES[rule]})
    rules = {name: group["rule"] for group in opt.param_groups for name in group["param_names"]}
    hidden = ("up.weight", "down.weight")
    assert rules == {name: rule if name in hidden else "adamw" for name, _ in net.named_parameters()}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rule", RULES)
def test_the_planned_bytes_of_state_are_what_the_optimizer_holds(rule, dtype, device):
    net = nn.ModuleDict(
        {
            "net": Net(),
            "wide": nn.Linear(8, 2048),
            "conv": nn.Conv2d(3, 4, 2),
            "experts": nn.ParameterList([torch.zeros(3, 6, 4)]),
        }
    ).to(device, dtype)
    recipe = {"rule": rule, **RULES[rule], "groups": {"match": "net.up.weight", "split_sizes": [8, 4]}}
    if rule in ("shampoo", "soap"):  # Only the 8-bit formats need a large tensor.
        del net["wide"]
    opt = schuss.build(net, recipe)
    give_gradients(list(net.parameters()))
    opt.step()
    held = sum(tensor.nbytes for state in opt.state.values() for tensor in state.values())
    assert schuss.plan(net, recipe).state_bytes == held


@pytest.mark.parametrize(
    "recipe",
    [
        {"rule": "muon", "lr": 0.02, "fallback": {"lr": 3e-4, "betas": [0.9, 0.95]}},
        {"lr": 3e-4, "betas": [0.9, 0.95], "groups": [{"role": "matrix", "rule": "muon", "lr": 0.02}]},
    ],
    ids=["fallback", "entry"],
)
def test_one_recipe_does_the_work_of_two_optimizers_a_scheduler_and_a_clip(recipe, device):
    net = Net().to(device)
    opt = schuss.build(
        net,
        recipe,
        weight_decay=0.1,
        max_grad_norm=1.0,
        schedule={"name": "cosine", "total_steps": 4},
        groups=[
            {"role": ["norm", "bias", "embedding"], "weight_decay": 0},
            {"match": "lm_head.*", "lr_mult": 0.5},
        ],
    )
    params = list(net.parameters())
    embed, gain, shift, up, bias, down, head = twins = twins_of(params)
    groups = [{"params": [embed, gain, shift, bias], "weight_decay": 0}, {"params": [head], "lr": 1.5e-4}]
    both = [
        schuss.Muon([up, down], lr=0.02, ns_dtype="fp32"),
        torch.optim.AdamW(groups, lr=3e-4, betas=(0.9, 0.95), weight_decay=0.1),
    ]
    schedulers = [torch.optim.lr_scheduler.CosineAnnealingLR(one, 4) for one in both]
    next(group for group in opt.param_groups if group["rule"] == "muon")["ns_dtype"] = "fp32"
    for _ in range(3):
        give_gradients(params, twins)
        opt.step()
        nn.utils.clip_grad_norm_(twins, 1.0)
        for part in (*both, *schedulers):
            part.step()
    assert_near(params, twins)


def test_the_fallback_inherits_the_rate_the_decay_and_engine_options_and_nothing_else():
    recipe = {"rule": "soap", "lr": 0.5, "weight_decay": 0.2, "betas": [0.1, 0.2], "max_grad_norm": 3}
    keys = ("rule", "lr", "weight_decay", "betas", "max_grad_norm")
    assert pick(options_of(Net(), recipe)["up.bias"], *keys) == ["adamw", 0.5, 0.2, [0.9, 0.999], 3]
    own = options_of(Net(), recipe, fallback={"rule": "Lion", "lr": "1e-4", "max_grad_norm": None})
    assert pick(own["up.bias"], *keys) == ["lion", 1e-4, 0.2, [0.9, 0.99], None]
    assert pick(own["up.weight"], *keys) == ["soap", 0.5, 0.2, [0.1, 0.2], 3]


def test_what_the_fallback_turns_off_stays_off_in_the_optimizer():
    recipe = {"rule": "galore_adamw8bit", "rank": 2, "schedule": {"name": "linear", "total_steps": 9}}
    opt = schuss.build(Net(), recipe, fallback={"schedule": None, "state_dtype": "fp32"})
    assert [(group["schedule"] is None, group["state_dtype"]) for group in opt.param_groups] == [
        (True, "fp32"),
        (False, "int8"),
    ]


def test_a_rule_that_finds_its_own_rate_leaves_the_fallback_its_default():
    options = options_of(Net(), {"rule": "galore_adafactor", "rank": 2, "lr": None})
    assert [options[name]["lr"] for name in ("up.weight", "up.bias")] == [None, 1e-3]


def test_a_fixed_field_of_the_matrix_rule_does_not_burden_the_fallback():
    opt = schuss.build(Net(), rule="muon", fixed_fields=["lr", "momentum"])
    assert [list(group["fixed_fields"]) for group in opt.param_groups] == [["lr"], ["lr", "momentum"]]


def test_an_entry_moves_a_parameter_to_the_other_side_and_to_that_sides_options():
    recipe = {"rule": "muon", "lr": 0.02, "ns_steps": 3, "fallback": {"lr": 1e-4, "eps": 1e-5}}
    entries = [
        {"role": "matrix", "momentum": 0.5, "weight_decay": 0.3},
        {"role": "lm_head", "betas": [0.1, 0.2]},
        {"match": "down.*", "rule": "adamw"},
        {"role": "lm_head", "rule": "muon"},
    ]
    options = options_of(Net(), recipe, groups=entries)
    keys = ("rule", "lr", "weight_decay", "eps", "momentum", "ns_steps")
    assert pick(options["up.weight"], *keys) == ["muon", 0.02, 0.3, 1e-7, 0.5, 3]
    assert pick(options["down.weight"], *keys) == ["adamw", 1e-4, 0.3, 1e-5, None, None]
    assert pick(options["lm_head.weight"], *keys) == ["muon", 0.02, 0.1, 1e-7, 0.95, 3]


@pytest.mark.parametrize("has_bias", [True, False], ids=["beside others", "alone in the fallback"])
def test_a_head_that_was_saved_among_the_hidden_matrices_starts_afresh_under_the_fallback(has_bias):
    def run(head, lr=0.02):
        layers = {"hidden": nn.Linear(4, 4, bias=has_bias), head: nn.Linear(4, 3, bias=False)}
        model = nn.ModuleDict(layers).bfloat16()
        for p in model.parameters():
            p.grad = torch.ones_like(p)
        return model, schuss.build(model, {"rule": "muon", "lr": lr, "fallback": {"lr": 1e-3}})

    before, saver = run("last", lr=0.05)
    saver.step()
    saver.step()
    saved = saver.state_dict()
    saved["param_groups"][0]["param_names"] = ["hidden.weight", "score.weight"]  # as release 0.1.0 had it
    model, opt = run("score")
    with pytest.warns(UserWarning, match="^schuss") as caught:
        opt.load_state_dict(saved)

    assert '"score.weight". They start without moments' in str(caught[0].message)
    head = opt.state[model.score.weight]
    assert torch.equal(head["weight_remainder"], saver.state[before.last.weight]["weight_remainder"])
    opt.step()
    assert [(group["rule"], group["lr"]) for group in opt.param_groups] == [("muon", 0.05), ("adamw", 1e-3)]
    assert [opt.state[p]["step"].item() for p in (model.hidden.weight, model.score.weight)] == [3, 1]
    torch.testing.assert_close(head["exp_avg"], torch.full((3, 4), 0.1))


def test_the_speedruns_options_are_in_a_group_only_where_they_are_stated():
    entries = [{"match": "up.weight", "renormalize": True}]
    options = options_of(Net(), {"rule": "muon", "beta2": 0.9, "groups": entries})
    found = [
        {"beta2", "renormalize", "ns_margin"} & options[name].keys()
        for name in ("up.weight", "down.weight", "up.bias")
    ]
    assert found == [{"beta2", "renormalize"}, {"beta2"}, set()]


def test_total_steps_reaches_the_fallbacks_schedule():
    recipe = {"rule": "muon", "schedule": {"name": "cosine"}, "fallback": {"schedule": {"name": "linear"}}}
    rest, hidden = schuss.plan(Net(), recipe, lr=1, total_steps=8).groups
    assert [rest.value_at("lr", 2), hidden.value_at("lr", 2)] == pytest.approx([0.75, 0.8535534])


def test_a_fallback_survives_a_round_trip_in_its_own_types():
    recipe = schuss.Recipe(rule="Muon", fallback={"rule": "ADAMW", "lr": "3e-4", "betas": (0.9, "0.95")})
    assert recipe.to_dict() == {
        "rule": "muon",
        "fallback": {"rule": "adamw", "lr": 3e-4, "betas": [0.9, 0.95]},
    }
    assert schuss.Recipe(recipe.to_dict()) == recipe


def test_the_keyword_rule_keeps_the_fallback_only_for_another_matrix_rule():
    recipe = schuss.Recipe(rule="muon", momentum=0.9, fallback={"lr": 1e-4})
    assert schuss.Recipe(recipe, rule="soap").to_dict() == {"rule": "soap", "fallback": {"lr": 1e-4}}
    assert schuss.Recipe(recipe, rule="adamw").to_dict() == {"rule": "adamw"}


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ({"fallback": {"lr": 1}}, "'fallback'.*'adamw' takes every parameter"),
        ({"rule": "muon", "fallback": "adamw"}, "'fallback'"),
        ({"rule": "muon", "fallback": {"rule": "soap"}}, "'fallback'.*Choose a pointwise one"),
        ({"rule": "muon", "fallback": {"rule": "adamx"}}, r"'fallback\.rule'"),
        ({"rule": "muon", "fallback": {"beta": [0.9, 0.95]}}, "fallback.*Did you mean 'betas'"),
        ({"rule": "muon", "fallback": {"lr": -1}}, "'fallback'.*'lr'"),
        ({"rule": "muon", "betas": [0.9, 0.95]}, "betas"),
        ({"rule": "muon", "groups": {"role": "bias", "rule": "muon"}}, r"norm\.bias.*needs matrices"),
        ({"rule": "muon", "groups": {"match": "up.*", "momentum": 0.9}}, r"up\.bias.*'momentum'"),
        ({"rule": "galore_adamw"}, r"up\.weight.*no 'rank'"),
        ({"rule": "galore_adamw", "groups": {"match": "up.weight", "rank": 2}}, r"down\.weight.*no 'rank'"),
        ({"groups": {"width_power": 9}}, "width_power"),
    ],
)
def test_a_recipe_that_cannot_work_is_refused_with_its_cause(recipe, message):
    with pytest.raises(ValueError, match=message):
        schuss.plan(Net(), recipe)


def test_without_modules_an_embedding_is_not_taken_for_a_hidden_matrix():
    named = list(Net().named_parameters())
    with pytest.raises(ValueError, match=r"'embed\.weight' could be an embedding.*Pass the model"):
        schuss.plan(named, rule="muon")
    stated = [{"rule": "adamw"}, {"match": "up.weight", "rule": "muon"}]
    assert names_with("muon", named, {"rule": "muon", "groups": stated}) == {"up.weight"}


def test_a_matrix_rule_that_no_parameter_gets_is_a_warning():
    with pytest.warns(UserWarning, match="No parameter gets the rule 'muon'"):
        schuss.build(nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 1)), rule="muon")


def test_width_power_scales_each_rate_by_the_parameters_last_dimension():
    options = options_of(Net(), {"lr": 6, "groups": {"role": "matrix", "width_power": -1, "lr_mult": 2}})
    assert [options[name]["lr"] for name in ("up.weight", "down.weight", "up.bias")] == [1.5, 1, 6]


def assert_steps_as(model, name, as_matrices, device):
    """The parameter moves as the [outputs, inputs] matrices in it would, each as a parameter of its own."""
    options = {"lr": 0.1, "ns_dtype": "fp32", "adjust_lr": "spectral_norm"}
    param = model.to(device).get_parameter(name)
    twins = twins_of(as_matrices(param))
    ours, apart = schuss.build(model, rule="normuon", **options), schuss.NorMuon(twins, **options)
    param.grad = torch.randn_like(param)
    for twin, grad in zip(twins, as_matrices(param.grad), strict=True):
        twin.grad = grad.cpu().contiguous()
    ours.step(), apart.step()
    assert_near(as_matrices(param), twins)


@pytest.mark.parametrize(
    ("kind", "settings", "name", "as_matrices"),
    [
        ("gpt2", SMALL, "transformer.h.0.mlp.c_fc.weight", lambda w: [w.T]),
        ("llama", LLAMA, "model.layers.0.mlp.up_proj.weight", lambda w: [w]),
        ("mixtral", EXPERTS, "model.layers.0.mlp.experts.down_proj", list),
        ("gpt_oss", EXPERTS, "model.layers.0.mlp.experts.down_proj", lambda w: list(w.mT)),
        ("llama4_text", EXPERTS, "model.layers.0.feed_forward.experts.down_proj", lambda w: list(w.mT)),
    ],
)
def test_transformers_models_need_no_hints(kind, settings, name, as_matrices, device):
    model = transformer(kind, settings)
    inside = {n for n, p in model.named_parameters() if ".0." in n and p.ndim > 1 and "bias" not in n}
    assert names_with("muon", model, {"rule": "muon"}) == inside
    outputs = 16 if "down" in name else {"gpt2": 64, "llama": 24}[kind]
    assert as_matrices(model.get_parameter(name))[0].shape[0] == outputs
    assert_steps_as(model, name, as_matrices, device)


def test_a_convolutions_kernel_is_one_matrix_and_a_table_of_positions_none(device):
    model = nn.Sequential(nn.Conv2d(3, 5, 2), nn.Conv1d(5, 4, 3))
    model.positions = nn.Parameter(torch.zeros(1, 6, 4))
    assert names_with("muon", model, {"rule": "muon"}) == {"0.weight", "1.weight"}
    assert_steps_as(model, "0.weight", lambda w: [w.flatten(1)], device)


def test_an_option_that_does_not_suit_a_matrix_is_refused_at_every_step_until_it_is_mended():
    layer = nn.Linear(2, 18, bias=False)
    opt = schuss.build(layer, rule="muon", split_sizes=[16, 2])
    give_gradients([layer.weight])
    opt.param_groups[0]["adjust_weight_decay"] = True
    for _ in range(2):
        with pytest.raises(ValueError, match="'adjust_weight_decay' has no one value"):
            opt.step()
    opt.param_groups[0]["adjust_weight_decay"] = False
    opt.step()
    assert opt.state[layer.weight]["step"] == 1


def test_a_stated_form_wins_over_the_layers():
    options = options_of(transformer("gpt2", SMALL), {"rule": "muon", "transposed": False})
    assert options["transformer.h.0.mlp.c_fc.weight"]["transposed"] is False


def test_a_printed_plan_tells_the_forms_apart():
    model = nn.ModuleDict(
        {
            "linear": transformer("gpt2", SMALL).transformer.h[0].mlp.c_fc,
            "conv": nn.Conv1d(5, 4, 3),
            "experts": nn.ParameterList([torch.zeros(3, 6, 4)]),
        }
    )
    rows = str(schuss.plan(model, rule="galore_adamw", rank=2)).splitlines()[1:-1]
    assert [re.split("  +", row)[1] for row in rows] == [
        "galore_adamw, rank 2, transposed",
        "adamw",
        "galore_adamw, rank 2, flattened",
        "galore_adamw, rank 2, stacked",
    ]
