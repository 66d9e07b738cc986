"""What holds for configs of every dialect: how they may be saved, and what bad ones get."""

import importlib
import sys

import pytest
import torch
import yaml
from omegaconf import OmegaConf
from samples import SAMPLES, parsed, quietly

import schuss
from ranks import on_ranks

OLMO = "optimizer: {name: adamw}\n"


def read(tmp_path, text, name="config.yaml", **keywords):
    path = tmp_path / name
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return schuss.load_recipe(path, **keywords).to_dict()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dialect", SAMPLES)
def test_a_dialect_is_recognised_by_content_alone(dialect, tmp_path):
    named = schuss.load_recipe(SAMPLES[dialect], dialect=dialect.upper()).to_dict()
    assert named["lr"] == 2e-3
    assert read(tmp_path, SAMPLES[dialect].read_text(), "config") == named


@pytest.mark.parametrize("dialect", SAMPLES)
def test_a_byte_order_mark_and_crlf_change_nothing(dialect, tmp_path):
    path = SAMPLES[dialect]
    saved = "\ufeff" + path.read_text().replace("\n", "  \r\n")
    assert read(tmp_path, saved, path.name) == schuss.load_recipe(path).to_dict()


def respelt(value, key=None):
    if isinstance(value, dict):
        return {k: respelt(v, k) for k, v in value.items()}
    if isinstance(value, list):
        return [respelt(item) for item in value]
    if value is None:
        return None
    return str(value).upper() if key in ("name", "type", "rule", "units", "lr_scheduler") else str(value)


@pytest.mark.parametrize("dialect", sorted(SAMPLES.keys() - {"megatron"}))
def test_quoted_values_any_letter_case_and_a_wandb_export_change_nothing(dialect):
    expected = schuss.load_recipe(SAMPLES[dialect]).to_dict()
    config = parsed(dialect)
    assert schuss.load_recipe(respelt(config)).to_dict() == expected
    export = {key: {"value": value} for key, value in config.items()} | {"_wandb": {"value": {}}}
    assert schuss.load_recipe(export).to_dict() == expected


def test_json_may_have_comments_and_trailing_commas(tmp_path):
    text = '// mine\n{\n\t"lr": 1e-4, /* peak */\n\t"betas": [0.8, 0.9,], # tuned\n}'
    assert read(tmp_path, text, "r.json") == {"rule": "adamw", "lr": 1e-4, "betas": [0.8, 0.9]}


def test_a_merged_key_may_be_overridden(tmp_path):
    text = "base: &base {name: adamw, learning_rate: 1}\noptimizer: {<<: *base, learning_rate: 1e-4}"
    with pytest.warns(UserWarning, match="'base'"):
        assert read(tmp_path, text)["lr"] == 1e-4


def test_tags_are_never_built(tmp_path):
    made = tmp_path / "made"
    call = f"!!python/object/apply:os.mkdir ['{made}']"
    text = f"hook: {call}\ndate: 2020-13-45\noptimizer: {{name: adamw, betas: !!python/tuple [0.5, 0.6]}}"
    with pytest.warns(UserWarning, match="'hook', 'date'"):
        assert read(tmp_path, text)["betas"] == [0.5, 0.6]
    with pytest.raises(ValueError, match=r"optimizer\.eps.*tagged"):
        read(tmp_path, f"optimizer:\n  name: adamw\n  eps: {call}")
    assert not made.exists()


ALIASES = "a0: &a0 [1, 1]\n" + "".join(f"a{i}: &a{i} [*a{i - 1}, *a{i - 1}]\n" for i in range(1, 60))
MERGES = "a0: &a0 {x: 1}\n" + "".join(f"a{i}: &a{i} {{<<: [*a{i - 1}, *a{i - 1}]}}\n" for i in range(1, 60))
BAD_FILES = {
    "repeat": ("lr: 1\nrule: sgd\nlr: 2", "c.yaml", "'lr' is repeated at line 3"),
    "json repeat": ('{"lr": 1, "lr": 2}', "c.json", "'lr' is repeated"),
    "hjson repeat": ('{"lr": 1, "lr": 2,}', "c.json", "'lr' is repeated"),
    "empty": ("# nothing\n", "c.yaml", "is empty"),
    "prose": ("hello", "c.yaml", "neither a dictionary nor flags"),
    "cut short": ('{"optimizer": {"type": "Adam"', "c.json", "not valid JSON.*line 1"),
    "open comment": ('{"lr": 1 /* peak', "c.json", "not valid JSON"),
    "tab": ("optimizer:\n\tname: adamw", "c.yaml", r"not valid YAML at line 2, '\\tname"),
    "no-break space": (OLMO + "scheduler:\n\xa0\xa0t_warmup: 5", "c.yaml", "Line 3 is indented with"),
    "two documents": ("lr: 1\n---\nlr: 2", "c.yaml", "single document"),
    "utf-16": ("lr: 1".encode("utf-16"), "c.yaml", "Save the file as UTF-8"),
    "large": ("#" * (4 * 2**20 + 1), "c.yaml", "larger than 4 MiB"),
    "deep yaml": ("a: " + "[" * 40 + "]" * 40, "c.yaml", "32 levels"),
    "endless yaml": ("a: " + "[" * 100_000, "c.yaml", "(32 levels|nesting depth)"),
    "deep json": ("[" * 100_000, "c.json", "32 levels"),
    "aliases": (ALIASES, "c.yaml", "200,000 values"),
    "merges": (MERGES, "c.yaml", "200,000 values"),
    "cycle": ("a: &a [*a]", "c.yaml", "200,000 values"),
    "unknown dialect": ("optimizer: {lr: 1}", "c.yaml", "Name the dialect"),
    "optimizer for rule": ("optimizer: adamw\nlr: 1", "c.yaml", "a recipe, which has 'rule'"),
    "stray key of OLMo": ("rule: adamw\nmax_duration: 9", "c.yaml", "unknown key 'max_duration'"),
    "stray key of DeepSpeed": ("lr: 1\ngradient_clipping: 1", "c.yaml", "unknown key 'gradient_clipping'"),
    "flags of another program": ("--max_steps 9 --weight_decay 1", "c.txt", "'weight_decay' is no key"),
    "a rate by Trainer's name": ("learning_rate: 1", "c.yaml", "unknown key 'learning_rate'"),
    "torchtune": ("output_dir: a\noptimizer: {_component_: b}", "c.yaml", "Name the dialect"),
    "toml repeat": ("[training]\nsteps = 1\nsteps = 2\n", "c", "not valid TOML.*line 3"),
    "empty toml": ("# nothing\n", "c.toml", "is empty"),
    "toml from a web page": ("[training]\nsteps =\xa01", "c.toml", "Line 2 has a no-break space"),
    "deep toml": ("a = " + "[" * 100_000, "c.toml", "32 levels"),
    "no file for DeepSpeed": ("--lr 1 --train-iters 9 --deepspeed", "c.txt", "Add --deepspeed_config"),
    "our typo": ("weight_decya: 0.1", "c.yaml", "weight_decya.*weight_decay"),
    "typo": ("optimizer: {name: adamw, weight_decya: 1}", "c.yaml", "optimizer.weight_decya.*'weight_decay'"),
    "top-level typo": (OLMO + "max_grad_nrom: 1", "c.yaml", "max_grad_nrom.*'max_grad_norm'"),
    "section typo": (OLMO + "schedular: {t_warmup: 1}", "c.yaml", "schedular.*'scheduler'"),
    "name typo": ("optimizer: {name: adamww}", "c.yaml", "optimizer.name.*Did you mean 'adamw'"),
    "decimal comma": (OLMO + "max_grad_norm: 0,5", "c.yaml", "max_grad_norm.*a number.*0,5"),
    "bool for a number": (OLMO + "max_grad_norm: yes", "c.yaml", "max_grad_norm.*a number"),
    "empty number": ("optimizer:\n  learning_rate:", "c.yaml", "optimizer.learning_rate' is empty"),
    "null number": ('{"type": "adamw", "lr": null}', "c.json", "'lr' is missing"),
    "nan": (OLMO + "max_grad_norm: .nan", "c.yaml", "max_grad_norm.*a number"),
}


@pytest.mark.parametrize("case", BAD_FILES)
def test_a_bad_file_gets_its_name_and_the_cause(case, tmp_path):
    text, name, cause = BAD_FILES[case]
    with pytest.raises(ValueError, match=f"{name}.*{cause}"):
        read(tmp_path, text, name)


def test_a_dictionary_that_holds_itself_is_refused():
    config = {}
    config["optimizer"] = config
    with pytest.raises(ValueError, match="32 levels"):
        schuss.load_recipe(config)


def test_an_omegaconf_object_is_resolved_only_where_it_is_read():
    config = OmegaConf.create(
        OLMO + "save_folder: ${oc.env:NO_SUCH_VARIABLE}\nseed: 3\nmax_grad_norm: ${seed}"
    )
    assert schuss.load_recipe(config).to_dict()["max_grad_norm"] == 3


def test_a_command_line_may_start_with_its_program_and_a_file_name_may_look_like_one(tmp_path):
    flags = "--optimizer adamw --lr 0.5 --train-iters 9"
    assert schuss.load_recipe(f"torchrun pretrain_gpt.py {flags}") == schuss.load_recipe(flags)
    (tmp_path / "run --lr").write_text("lr: 2")
    assert schuss.load_recipe(str(tmp_path / "run --lr")).lr_at(0) == 2


def test_an_empty_flag_keeps_its_default():
    config = {"optimizer": {"type": "Adam", "params": {"bias_correction": None}}}
    assert quietly(config).to_dict()["bias_correction"] is True


ONE_CYCLE = {"type": "OneCycle", "params": {"cycle_min_lr": 0.1, "cycle_max_lr": 1}}
TAGGED = {
    "optimizer": {"SGD": {"params": [{"params": "*", "tag": "a"}]}},
    "schedulers": [{"ConstantLR": {"learning_rate": 1, "param_group_tags": "a"}}],
}


@pytest.mark.parametrize(
    ("config", "keyword"),
    [
        ({"optimizer": {"type": "SGD"}, "scheduler": ONE_CYCLE, "gradient_clipping": 1}, "total_steps"),
        *(({"trainer": {"init": TAGGED}}, keyword) for keyword in ("lr", "total_steps", "warmup_steps")),
        (SAMPLES["olmo"], "resume_step"),
    ],
)
def test_a_keyword_that_cannot_take_effect_is_a_warning(config, keyword):
    with pytest.warns(UserWarning, match=keyword):
        schuss.load_recipe(config, **{keyword: 5})


def test_a_dialect_must_fit_the_form_of_the_file():
    with pytest.raises(ValueError, match="is a list of flags"):
        schuss.load_recipe(SAMPLES["megatron"], dialect="olmo")
    with pytest.raises(ValueError, match="Did you mean 'olmo-core'"):
        schuss.load_recipe(SAMPLES["olmo"], dialect="olmo_core")


@pytest.mark.parametrize("dialect", SAMPLES)
def test_keywords_override_every_dialect(dialect):
    recipe = schuss.load_recipe(SAMPLES[dialect], lr=0.5, max_grad_norm=3).to_dict()
    assert (recipe["lr"], recipe["max_grad_norm"]) == (0.5, 3)
    with pytest.raises(ValueError, match=r"weight_decya.*weight_decay"):
        schuss.load_recipe(SAMPLES[dialect], weight_decya=0.5)


@pytest.mark.parametrize("dialect", sorted(SAMPLES.keys() - {"cerebras", "protenix"}))
def test_keywords_move_the_warm_up_and_the_horizon(dialect):
    recipe = schuss.load_recipe(SAMPLES[dialect], warmup_steps=50, total_steps=1000)
    assert recipe.lr_at(45) < recipe.lr_at(51) == pytest.approx(2e-3, rel=1e-3)
    assert recipe.lr_at(990) > recipe.lr_at(1001) == recipe.lr_at(2000)


def _build_without_parsers(folder):
    for name in [name for name in sys.modules if name.startswith("schuss") and name != "schuss._engine"]:
        del sys.modules[name]
    sys.modules.update(hjson=None, omegaconf=None, yaml=None, tomli=None, tree_sitter=None)
    build = importlib.import_module("schuss").build
    for recipe in ({"lr": 0.5}, folder / "recipe.json", folder / "recipe.yaml"):
        if recipe == folder / "recipe.yaml":
            sys.modules["yaml"] = yaml
        assert build(torch.nn.Linear(2, 2), recipe).param_groups[0]["lr"] == 0.5


def test_a_parser_is_imported_only_for_a_file_that_needs_it(tmp_path):
    """In a forked process, which imports schuss anew but has torch already."""
    (tmp_path / "recipe.json").write_text('{"lr": 0.5}')
    (tmp_path / "recipe.yaml").write_text("lr: 0.5")
    on_ranks(1, _build_without_parsers, tmp_path)
