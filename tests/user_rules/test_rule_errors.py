"""What is wrong with a user's rule is said with its file and line, and with what to write."""

import copy
import math
import random
import re
import runpy

import pytest
import torch

import schuss
from own_rules import stable_adam
from support import assert_same_bits, give_gradients, random_parameters, snapshot


def define(folder, body, options="eps=1e-8", state='m="signed"', name="mine"):
    """The body starts in line 4."""
    file = folder / "rules.py"
    lines = [
        "import math, random, schuss, torch",
        f"@schuss.rule({state})",
        f"def {name}(g, p, s, t, {options}):",
    ]
    file.write_text("\n".join([*lines, *(f"    {line}" for line in body.split("; "))]))
    return runpy.run_path(str(file))[name]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("return torch.sin(g)", "'sin' is not supported. A rule may use .* @schuss.matrix_rule"),
        ("return g.cumsum(0)", "'cumsum' is not supported"),
        ("return g @ g.T", "'T' is not supported"),
        ("return torch.randn_like(g)", "'randn_like' is not supported"),
        ("return g if g.norm() > 1 else p", r"cannot decide by a tensor. Write torch.where\("),
        ("return g / max(1, g.norm())", "cannot decide by a tensor.*clamp"),
        ("return g / g.abs().max()", "maximum over a tensor is not supported"),
        ("return g.sum(dim=0)", "over the whole tensor"),
        ("return g.mean(0)", "over the whole tensor"),
        ("return g / g.norm(math.inf)", "positive finite"),
        ("return g / g.norm(eps)", r"positive finite constant.*Literal\[1, 2\]"),
        ("return g if t & 1 else p", "not on the bits of a number"),
        ("return g * ~(t > 1)", "not on the bits of a number"),
        ("return g / g.norm().item()", "Leave it out"),
        ("return g if isinstance(eps, int) else p", "cannot tell an int from a float"),
        ("return g if isinstance(eps, float) else p", "cannot tell an int from a float"),
        ("return g[0]", "cannot be indexed"),
        ("return g * g.shape[0]", r"ndim and numel\(\) are"),
        ("return g // 2", "not on a tensor's elements"),
        ("return g.div(2, rounding_mode='floor')", "rounding_mode"),
        ("return g.bfloat16()", "'bfloat16' is not supported"),
        ("return g.to(torch.float16)", "computes in float32"),
        ("return g.to(int)", "computes in float32"),
        ("return math.sqrt(g)", "Write torch.sqrt"),
        ("return sum(g for _ in range(t))", "loop's count a constant"),
        ("return g * {1: 0.5}.get(t, 1.0)", "needs a Python number"),
        ("return g * torch.ones(3)", "from outside the rule"),
        ("return s.v", "'v' is not declared. Add v=\"signed\" to the decorator"),
        ("s.m = [g]", "'m' is set to a list"),
        ("s.v = g", "'v' is not declared"),
        ("p.mul_(0.9)", "Return a direction"),
        ("p -= g", "Return a direction"),
        ("assert eps > 0", "(?s)AssertionError.*Check options outside"),
        ("return undefined", "NameError"),
    ],
)
def test_an_error_in_the_body_has_its_line(line, message, tmp_path):
    with pytest.raises(
        ValueError, match=rf"^{re.escape(str(tmp_path))}/rules.py:5: in the rule 'mine'"
    ) as raised:
        define(tmp_path, f"s.m = s.m + g; {line}; return g")
    assert re.search(message, str(raised.value))
    assert str(raised.value).endswith(line)


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        ({"body": "s.m = g"}, "must return one direction"),
        ({"body": "return g * random.random()"}, "two calls give different formulas"),
        ({"body": "n = 0; while n < t: n += 1; return g"}, "ways through the function"),
        ({"body": "for _ in range(500): g = g + 1; return g"}, "operations in a row"),
        ({"body": "return sum(g * eps**i for i in range(5, 45))"}, "There is room for 32"),
        ({"name": "AdamW"}, "'adamw' is the name of a built-in rule"),
        ({"state": "m='positive'"}, "'m' has the kind 'positive'"),
        ({"state": "m_scale='signed'"}, "the state 'm_scale' .* Rename it"),
        ({"state": "partial='signed'"}, "the state 'partial' .* Rename it"),
        ({"state": "step='signed'"}, "the state 'step' .* Rename it"),
        ({"state": ", ".join(f"m{i}='signed'" for i in range(5))}, "5 states, but a rule has room for 4"),
        ({"options": "a=(1,) * 13"}, "13 numbers, but a rule has room for 12"),
        ({"options": "caution=True"}, "the option 'caution' .* Rename it"),
        ({"options": "match=1"}, "the option 'match' .* Rename it"),
        ({"options": "eps"}, "'eps' is not a keyword with a default"),
        ({"options": "**options"}, "'options' is not a keyword with a default"),
        ({"options": "f=abs"}, "the default of 'f' is a builtin"),
    ],
)
def test_an_error_in_the_declaration_has_its_file(definition, message, tmp_path):
    with pytest.raises(ValueError, match=rf"rules.py:\d: in the rule '\w+', .*{message}"):
        define(tmp_path, **{"body": "return g", **definition})


def test_tracing_leaves_math_and_the_module_as_they_were():
    before = dict(vars(math)), set(globals())

    @schuss.rule
    def with_math(g, p, s, t):
        return g * math.sqrt(float(t))

    def unsteady(g, p, s, t):
        return g * random.random()

    with pytest.raises(ValueError, match="two calls"):
        schuss.rule(unsteady)
    assert (dict(vars(math)), set(globals())) == before
    assert with_math(torch.ones(1), None, None, 4).item() == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epz": 1}, "'epz' is not an option of the rule 'picky'. Did you mean 'eps'"),
        ({"eps": None}, "'eps' must be a finite number"),
        ({"eps": math.nan}, "'eps' must be a finite number"),
        ({"pair": 0.5}, "'pair' must be a list of 2 numbers"),
        ({"flag": 2}, "'flag' must be true or false"),
        ({"kind": "b"}, r"'kind' must be one of \['a'\]"),
        ({"momentum_schedule": {"shape": "constant", "value": 0.5}}, "has no momentum"),
    ],
)
def test_its_options_are_checked(options, message, tmp_path):
    define(tmp_path, "return g", "eps=1e-8, pair=(1, 2), flag=False, kind='a'", name="picky")
    with pytest.raises(ValueError, match=message):
        schuss.Optimizer(random_parameters([(3,)]), "picky", **options)


def test_a_recipe_or_checkpoint_that_names_an_unknown_rule_says_so():
    with pytest.raises(ValueError, match=r"cannot be 'not_imported'.*registered first"):
        schuss.load_recipe({"rule": "adamw", "groups": [{"role": "bias", "rule": "not_imported"}]})

    params = random_parameters([(3,)])
    opt = schuss.Optimizer(params, stable_adam.__name__)
    give_gradients(params)
    opt.step()
    saved, before = copy.deepcopy(opt.state_dict()), snapshot(opt)
    assert "exp_avg_sq" not in repr(saved["param_groups"])
    saved["param_groups"][0]["rule"] = "not_imported"
    for loader in (opt, schuss.AdamW(params)):
        with pytest.raises(ValueError, match=r"saved under the rule 'not_imported', which is not registered"):
            loader.load_state_dict(saved)
    assert_same_bits(snapshot(opt), before)


def test_a_rule_needs_no_state_and_a_running_optimizer_never_changes_its_formula(tmp_path):
    params = random_parameters([(300,)])
    give_gradients(params)
    expected = params[0].detach() - 0.5 * params[0].grad.sign()
    define(tmp_path, "return eps * g.sign()", "eps=1.0", state="", name="edited")
    opt = schuss.Optimizer(params, "edited", lr=0.5)
    opt.step()
    assert_same_bits(params[0].detach(), expected)
    define(tmp_path, "u = eps * g.sign(); return u", "eps=1.0", state="", name="edited")
    opt.step()

    define(tmp_path, "return eps * g.sign()", "eps=2.0", state="", name="edited")
    before = snapshot(opt)
    for eps in (1.0, 3.0):
        opt.param_groups[0]["eps"] = eps
        with pytest.raises(ValueError, match=r"'edited' has been defined anew at .*rules.py:2"):
            opt.step()
    assert_same_bits(snapshot(opt), before)
    new = schuss.Optimizer(params, "edited")
    assert new.defaults["eps"] == 2
    new.load_state_dict(opt.state_dict())
    new.step()
    assert new.state[params[0]]["step"] == 3


@pytest.mark.parametrize(
    "condition",
    [
        "isinstance(g, torch.Tensor) and torch.is_tensor(s.m) and not isinstance(g, float)",
        "isinstance(eps, (int, float)) and not torch.is_tensor(eps)",
        "isinstance(0.5, float) and isinstance(t > 1, bool)",
    ],
)
def test_a_test_of_a_type_has_the_answer_that_it_has_outside_the_rule(condition, tmp_path):
    """A wrong answer would fail the assertion while the function is traced."""
    assert define(tmp_path, f"assert {condition}; return g").__name__ == "mine"
