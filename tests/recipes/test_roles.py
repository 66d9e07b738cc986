"""Roles are right for real models as they are, whatever wraps them."""

import copy
import re

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import schuss

SMALL = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
LLAMA = SMALL | {"intermediate_size": 24, "num_key_value_heads": 2}


def roles_of(model):
    (group,) = schuss.plan(model).groups
    return dict(zip(group.names, group.roles, strict=True))


@pytest.mark.parametrize(
    ("kind", "settings", "expected", "tied"),
    [
        (
            "gpt2",
            SMALL,
            {"embedding": r"\.w[tp]e\.", "bias": "bias$", "norm": r"\.ln_", "matrix": r"\.c_"},
            {"lm_head.weight"},
        ),
        (
            "llama",
            LLAMA,
            {"embedding": "embed", "norm": "norm", "lm_head": "^lm_head", "matrix": "_proj"},
            set(),
        ),
        (
            "t5",
            SMALL | {"d_ff": 24, "d_kv": 8},
            {
                "embedding": "^shared|relative_attention_bias",
                "norm": "layer_norm",
                "matrix": "Attention|Dense",
            },
            {"encoder.embed_tokens.weight", "decoder.embed_tokens.weight", "lm_head.weight"},
        ),
        (
            "mixtral",
            LLAMA,
            {
                "embedding": "embed",
                "norm": "norm",
                "lm_head": "^lm",
                "expert": "experts",
                "matrix": "attn|gate",
            },
            set(),
        ),
        (
            "gpt_oss",
            LLAMA | {"num_local_experts": 4},
            {"bias": "bias$", "embedding": "embed", "norm": "norm", "lm_head": "^lm", "expert": "experts"}
            | {"vector": "sinks", "matrix": "attn|router"},
            set(),
        ),
    ],
)
def test_transformers_models_need_no_hints(kind, settings, expected, tied):
    auto = transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        model = auto.from_config(transformers.AutoConfig.for_model(kind, **settings))
    roles = roles_of(model)
    assert list(roles) == [name for name, _ in model.named_parameters()]
    assert roles == {
        name: next(r for r, words in expected.items() if re.search(words, name)) for name in roles
    }
    assert set(roles.values()) == set(expected)
    assert set(schuss.plan(model).left_out) == tied


class BitLinear(nn.Linear):
    def __init__(self):
        super().__init__(4, 4, bias=False)
        self.inner = nn.RMSNorm(4)


class LayerNormLinear(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer_norm_weight = nn.Parameter(torch.ones(4))
        self.weight = nn.Parameter(torch.ones(4, 4))


def test_the_owning_module_decides():
    layers = {
        "bit": BitLinear(),
        "fused": LayerNormLinear(),
        "ln_proj": nn.Linear(4, 4, bias=False),
        "wide": nn.LayerNorm((2, 4)),
        "batch": nn.BatchNorm1d(4),
        "act": nn.PReLU(),
        "table": nn.utils.parametrizations.orthogonal(nn.Embedding(4, 4)),
        "blocks": nn.Sequential(nn.ModuleDict({"ff_out": nn.Linear(4, 4, bias=False)})),
        "ff_out": nn.Linear(4, 4, bias=False),
    }
    assert roles_of(nn.ModuleDict(layers)) == {
        "bit.weight": "matrix",
        "bit.inner.weight": "norm",
        "fused.layer_norm_weight": "norm",
        "fused.weight": "matrix",
        "ln_proj.weight": "matrix",
        "wide.weight": "norm",
        "wide.bias": "bias",
        "batch.weight": "norm",
        "batch.bias": "bias",
        "act.weight": "vector",
        "table.parametrizations.weight.original": "embedding",
        "blocks.0.ff_out.weight": "matrix",
        "ff_out.weight": "lm_head",
    }


def test_a_head_that_comes_before_its_embedding_is_still_an_embedding():
    model = nn.ModuleDict({"lm_head": nn.Linear(4, 8, bias=False), "tokens": nn.Embedding(8, 4)})
    model.tokens.weight = model.lm_head.weight
    assert roles_of(model) == {"lm_head.weight": "embedding"}


@pytest.mark.parametrize(
    ("kind", "auto", "lora", "outside"),
    [
        ("llama", "CausalLM", {"modules_to_save": ["embed_tokens", "lm_head"]}, {"embedding", "lm_head"}),
        ("llama", "CausalLM", {"trainable_token_indices": [30, 31]}, {"embedding"}),
        (
            "llama",
            "CausalLM",
            {"target_modules": ["q_proj", "embed_tokens", "lm_head"]},
            {"embedding", "lm_head"},
        ),
        ("llama", "SequenceClassification", {"task_type": "SEQ_CLS"}, {"lm_head"}),
        ("llama", "SequenceClassification", {"target_modules": ["q_proj", "score"]}, {"lm_head"}),
        ("llama", "QuestionAnswering", {"task_type": "QUESTION_ANS"}, {"lm_head", "bias"}),
        ("roberta", "SequenceClassification", {"task_type": "SEQ_CLS"}, {"lm_head", "bias"}),
    ],
)
def test_embeddings_and_heads_that_peft_has_wrapped_stay_with_adamw(kind, auto, lora, outside):
    peft = pytest.importorskip("peft")
    config = transformers.AutoConfig.for_model(kind, **LLAMA)
    base = getattr(transformers, f"AutoModelFor{auto}").from_config(config)
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, **lora))
    groups = {group.options["rule"]: group for group in schuss.plan(model, {"rule": "muon"}).groups}

    hidden = [name for name, p in model.named_parameters() if p.requires_grad and ".layer" in name]
    assert groups["muon"].names == hidden
    assert set(groups["adamw"].roles) == outside


def test_a_classifiers_head_is_a_head_but_a_layers_score_is_not():
    layers = {"score": nn.Linear(4, 3, bias=False)}
    model = nn.ModuleDict({**layers, "blocks": nn.Sequential(nn.ModuleDict(copy.deepcopy(layers)))})
    assert roles_of(model) == {"score.weight": "lm_head", "blocks.0.score.weight": "matrix"}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(8, 4)
        self.module = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4))
        self.logits = nn.Linear(4, 8, bias=False)

    def get_output_embeddings(self):
        return self.logits


@pytest.fixture
def two_ranks():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    yield
    dist.destroy_process_group()


def checkpointed(model):
    apply_activation_checkpointing(model, check_fn=lambda module: isinstance(module, nn.Linear))
    return model


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    for module in (model.module[0], model.logits, model):
        fully_shard(module, mesh=mesh)
    return model


def flattened(model, use_orig_params=True):
    options = {"device_id": torch.device("cpu"), "use_orig_params": use_orig_params}
    model.logits = FullyShardedDataParallel(model.logits, **options)
    return FullyShardedDataParallel(model, **options)


def replicated(model):
    return nn.parallel.DistributedDataParallel(model, init_sync=False)


def all_at_once(model):
    return torch.compile(replicated(checkpointed(model)), backend="eager")


@pytest.mark.usefixtures("two_ranks")
@pytest.mark.parametrize("wrap", [checkpointed, sharded, flattened, replicated, all_at_once])
def test_wrappers_do_not_change_the_plan(wrap):
    recipe = schuss.Recipe(
        groups=[{"match": "module.*", "ndim": 2, "lr_mult": 2}, {"role": "lm_head", "lr": 1}]
    )
    bare = schuss.plan(Net(), recipe)
    assert [group.names for group in bare.groups[1:]] == [["module.1.weight"], ["logits.weight"]]
    assert schuss.plan(wrap(Net()), recipe) == bare


@pytest.mark.usefixtures("two_ranks")
def test_a_zero_stage_is_left_to_fsdp2_or_refused_by_build():
    config = {"optimizer": {"type": "AdamW"}, "gradient_clipping": 1.0, "zero_optimization": {"stage": 3}}
    assert not schuss.build(sharded(Net()), config).param_groups[0]["shard"]

    partly = Net()
    fully_shard(partly.logits, mesh=init_device_mesh("cpu", (2,)))
    for model, keywords in ((partly, {}), (sharded(Net()), {"shard": True})):
        with pytest.raises(ValueError, match=r"weight' is a DTensor.*shard=False"):
            schuss.build(model, config, **keywords)


@pytest.mark.usefixtures("two_ranks")
def test_parameters_that_fsdp_has_merged_are_refused_with_the_fix():
    with pytest.raises(ValueError, match="use_orig_params=True"):
        schuss.plan(flattened(Net(), use_orig_params=False))
