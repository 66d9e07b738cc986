"""`with_schuss` on TRL's trainers, on Seq2SeqTrainer and on a user's own."""

import pytest
import torch
from tiny_gpt2 import TEXT, Trainers, assert_same_training, hf, llama, logged, trained, transformers, weights

import schuss
from support import assert_same_bits


@pytest.fixture
def trainers(tmp_path, device):
    return Trainers(tmp_path, device, gradient_accumulation_steps=2, max_steps=4, save_steps=2)


def assert_it_trains_and_resumes_as(stock_class, make, folder):
    """`make(cls, **arguments)` gives a trainer. Each of the two also resumes the other's run."""
    our_class, checkpoint = hf.with_schuss(stock_class), folder / "checkpoint-2"
    stock = trained(make(stock_class, save_strategy="steps"))
    assert_same_training(trained(make(our_class), checkpoint), stock)

    ours = trained(make(our_class, save_strategy="steps"))
    assert isinstance(ours, stock_class)
    assert isinstance(ours.optimizer.optimizer, schuss.Optimizer)
    assert_same_training(ours, stock)
    assert stock.state.log_history[0].keys() < ours.state.log_history[0].keys()
    assert_same_bits(weights(trained(make(our_class), checkpoint)), weights(ours))
    assert_same_training(trained(make(stock_class), checkpoint), ours)


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(50)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w1", eos_token="w2")


def words(tokens):
    return "".join(f"w{token} " for token in tokens.tolist())


@pytest.mark.parametrize(
    ("method", "has_lora"),
    [
        ("SFT", True),
        pytest.param("SFT", False, marks=pytest.mark.slow),
        pytest.param("DPO", True, marks=pytest.mark.slow),
        pytest.param("DPO", False, marks=pytest.mark.slow),
    ],
)
def test_trls_trainers_train_and_resume_as_with_the_stock_optimizer(trainers, method, has_lora, monkeypatch):
    trl, datasets, peft = map(pytest.importorskip, ("trl", "datasets", "peft"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    parts = [list(map(words, example["input_ids"].split(3))) for example in TEXT]
    columns = ("prompt", "completion") if method == "SFT" else ("prompt", "chosen", "rejected")
    data = datasets.Dataset.from_list([dict(zip(columns, row, strict=False)) for row in parts])
    base = trainers.folder / "base"  # from which DPO also loads its reference model
    llama().save_pretrained(base)

    def make(cls, **arguments):
        # TRL turns autocast on by default, whose rounding would part the runs.
        args = getattr(trl, f"{method}Config")(**trainers.arguments | arguments, bf16=False)
        lora = peft.LoraConfig(r=2, task_type="CAUSAL_LM") if has_lora else None
        torch.manual_seed(0)
        return cls(str(base), args=args, train_dataset=data, processing_class=tokenizer(), peft_config=lora)

    assert_it_trains_and_resumes_as(getattr(trl, f"{method}Trainer"), make, trainers.folder)


def t5():
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0))


@pytest.mark.slow
def test_seq2seq_trainer_trains_resumes_and_generates(trainers):
    def make(cls, recipe=None, **arguments):
        args = transformers.Seq2SeqTrainingArguments(
            **trainers.arguments | arguments, predict_with_generate=True
        )
        return cls(t5(), args, train_dataset=TEXT, **{"recipe": recipe} if recipe else {})

    assert_it_trains_and_resumes_as(transformers.Seq2SeqTrainer, make, trainers.folder)

    ours = trained(make(hf.with_schuss(transformers.Seq2SeqTrainer), {"rule": "muon"}, max_steps=1))
    assert {group["rule"] for group in ours.optimizer.param_groups} == {"muon", "adamw"}
    generated = ours.predict(TEXT[:1]).predictions[0, :3].tolist()
    prompt = TEXT[0]["input_ids"][None].to(ours.model.device)
    assert generated == ours.model.generate(prompt, max_new_tokens=2)[0].tolist()


def test_a_subclass_keeps_its_own_step_and_private_names(trainers):
    class Doubled(transformers.Trainer):
        def __init__(self, *args, **keywords):
            super().__init__(*args, **keywords)
            self._recipe = 2
            self.create_optimizer()

        def _loss(self, model, inputs):
            return self._recipe * model(**self._prepare_inputs(inputs)).loss

        def training_step(self, model, inputs, num_items_in_batch=None):
            loss = self._loss(model, inputs)
            self.accelerator.backward(loss)
            return loss.detach()

    stock = trained(trainers.make(Doubled, llama(), {"max_grad_norm": 0}))
    ours = trainers.make(hf.with_schuss(Doubled), llama(), {"max_grad_norm": 0}, recipe={"in_backward": True})

    assert_same_training(trained(ours), stock, ("loss",))
    assert logged(ours, "optim/skipped") == [0] * 4


class WithItsOwnOptimizer:
    def create_optimizer(self, model=None):
        self.optimizer = torch.optim.SGD(self.model.parameters())
        return self.optimizer


def test_a_subclass_own_optimizer_is_never_dropped_or_left_unclipped_in_silence(trainers):
    with pytest.warns(UserWarning, match="Before's own create_optimizer will not be used"):
        before = hf.with_schuss(type("Before", (WithItsOwnOptimizer, transformers.Trainer), {}))
    assert isinstance(trainers.make(before, None, {}).create_optimizer(), schuss.Optimizer)

    with pytest.raises(ValueError, match="After was given a SGD"):
        trainers.make(type("After", (WithItsOwnOptimizer, hf.Trainer), {}), None, {}).train()


def test_each_class_is_made_once_and_only_from_a_trainer():
    made = hf.with_schuss(transformers.Seq2SeqTrainer)

    assert made is hf.with_schuss(transformers.Seq2SeqTrainer) is hf.with_schuss(made)
    assert hf.with_schuss(transformers.Trainer) is hf.Trainer
    with pytest.raises(TypeError, match=r"subclass of transformers\.Trainer"):
        hf.with_schuss(transformers.TrainingArguments)
