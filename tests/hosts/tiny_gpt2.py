"""A GPT-2 and a Llama of a few thousand weights, their data, and Trainers for them."""

import os

import pytest
import torch

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")

from schuss import hf  # noqa: E402

# Attention's key bias has no gradient but rounding noise, which the usual eps would blow up into whole steps.
ARGUMENTS = {
    **{"max_steps": 6, "warmup_steps": 2, "learning_rate": 0.01, "weight_decay": 0.1, "adam_epsilon": 1e-4},
    **{"adam_beta1": 0.8, "adam_beta2": 0.9, "max_grad_norm": 0.5, "optim": "adamw_torch"},
    **{"per_device_train_batch_size": 2, "logging_steps": 1, "save_strategy": "no", "save_steps": 3},
    **{"report_to": [], "disable_tqdm": True, "dataloader_pin_memory": False},
}


def gpt2(**config):
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, **config, bos_token_id=0, eos_token_id=0)
    )


def llama(**config):
    """Its layers are nn.Linear, as GaLore needs, and it has no bias whose gradient is only rounding noise."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes | config, num_hidden_layers=1))


def examples(rows):
    return [{"input_ids": row, "labels": row} for row in rows]


TEXT = examples(torch.randint(50, (16, 8), generator=torch.Generator().manual_seed(0)))


class Trainers:
    """Makes Trainers that share a folder and arguments. Further keywords are TrainingArguments."""

    def __init__(self, folder, device="cpu", **arguments):
        self.folder = folder
        self.arguments = {**ARGUMENTS, "output_dir": folder, "use_cpu": device == "cpu", **arguments}

    def make(self, kind, model, arguments, data=TEXT, **keywords):
        args = transformers.TrainingArguments(**self.arguments | arguments)
        model = gpt2() if model is None else model
        return kind(model, args, train_dataset=data, eval_dataset=data[:4], **keywords)

    def stock(self, optimizer=None, model=None, **arguments):
        return self.make(transformers.Trainer, model, arguments, optimizer_cls_and_kwargs=optimizer)

    def ours(self, recipe=None, model=None, **arguments):
        return self.make(hf.Trainer, model, arguments, recipe=recipe)


def trained(trainer, resume=None):
    torch.manual_seed(0)  # for dropout
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return trainer


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def weights(trainer):
    return {name: p.detach().cpu().clone() for name, p in trainer.model.named_parameters()}


def assert_same_training(actual, expected, keys=("loss", "grad_norm", "learning_rate")):
    """But for fp32 rounding. A step moves a weight by about 0.01."""
    for key in keys:
        assert len(logged(actual, key)) == actual.state.global_step
        torch.testing.assert_close(logged(actual, key), logged(expected, key), rtol=1e-5, atol=1e-12)
    torch.testing.assert_close(weights(actual), weights(expected), rtol=0, atol=2e-6)
