"""`litgpt pretrain`, with schuss named in its config."""

import sys
from unittest import mock

import pytest
import torch
import yaml
from litgpt.__main__ import main
from litgpt.data import DataModule

from support import assert_same_bits

STEPS, LENGTH, BATCH = 6, 8, 2
ARGUMENTS = {"lr": 0.01, "weight_decay": 0.1, "betas": [0.9, 0.95]}


class Tokens(DataModule):
    """Every batch is the same, since litgpt's own loaders need more packages to resume."""

    def connect(self, **_):
        pass

    def train_dataloader(self):
        tokens = torch.randint(64, (BATCH, LENGTH + 1), generator=torch.Generator().manual_seed(0))
        return Loader(tokens, batch_size=BATCH)

    val_dataloader = train_dataloader


class Loader(torch.utils.data.DataLoader):
    def state_dict(self):
        return {}

    def load_state_dict(self, _):
        pass


def pretrain(folder, class_path, resume=None, precision="32-true", **init_args):
    model = {"n_layer": 1, "n_embd": 64, "n_head": 2, "block_size": LENGTH, "padded_vocab_size": 64}
    model["bias"] = False  # That of the keys has a gradient of pure rounding noise, which Adam magnifies.
    batches = {"global_batch_size": BATCH, "micro_batch_size": BATCH, "max_tokens": STEPS * BATCH * LENGTH}
    config = {
        "model_name": "tiny",
        "model_config": model,
        "optimizer": {"class_path": class_path, "init_args": ARGUMENTS | init_args},
        "data": {"class_path": f"{__name__}.Tokens"},
        "train": {**batches, "save_interval": 3, "lr_warmup_steps": 2, "max_norm": 0.5},
        "eval": {"max_iters": 1},
        "out_dir": str(folder),
        "precision": precision,
        "devices": 1,
        "logger_name": "csv",
        "resume": str(resume / "step-00000003" / "lit_model.pth") if resume else False,
    }
    path = folder.with_suffix(".yaml")
    path.write_text(yaml.safe_dump(config))
    with (
        mock.patch.object(sys, "argv", ["litgpt", "pretrain", "--config", str(path)]),
        torch.compiler.set_stance("force_eager"),
    ):
        main()
    return torch.load(folder / "final" / "lit_model.pth")


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    folder = tmp_path_factory.mktemp("litgpt") / "stock"
    return folder, pretrain(folder, "torch.optim.AdamW")["model"]


def assert_close(weights, expected):
    torch.testing.assert_close(weights, expected, rtol=1e-4, atol=2e-5)


def test_it_trains_as_torch_does_and_either_resumes_the_other(stock, tmp_path):
    folder, expected = stock
    ours = pretrain(tmp_path / "ours", "schuss.AdamW")
    assert "format_version" in ours["optimizer"]
    assert_close(ours["model"], expected)
    assert_close(pretrain(tmp_path / "from stock", "schuss.AdamW", folder)["model"], expected)
    assert_close(pretrain(tmp_path / "back", "torch.optim.AdamW", tmp_path / "ours")["model"], expected)


def test_bf16_weights_with_8_bit_state_resume_with_the_same_bits(tmp_path):
    options = {"precision": "bf16-true", "state_dtype": "int8"}
    whole = pretrain(tmp_path / "whole", "schuss.AdamW", **options)
    resumed = pretrain(tmp_path / "resumed", "schuss.AdamW", tmp_path / "whole", **options)
    assert whole["optimizer"]["state"][0]["exp_avg"].dtype == torch.uint8
    assert_same_bits(resumed["model"], whole["model"])
