"""A hand-written loop under accelerate, and under torch.compile."""

import pytest
import torch
from regression import ADAMW, BATCHES, Net, plain_training

import schuss
from support import assert_near, assert_same_bits, snapshot


@pytest.fixture
def accelerator(device):
    accelerate = pytest.importorskip("accelerate")

    def forget():
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        accelerate.state.GradientState._reset_state()

    forget()
    yield lambda **options: accelerate.Accelerator(cpu=device == "cpu", **options)
    forget()


def train(accelerator, model, opt, batches):
    for batch in batches:
        with accelerator.accumulate(model):
            opt.train()
            accelerator.backward(model(batch))
            opt.step()
            opt.zero_grad()


def test_accumulated_gradients_are_clipped_and_applied_as_in_plain_torch(accelerator):
    host, model = accelerator(gradient_accumulation_steps=2), Net()
    ours = schuss.AdamW(model.parameters(), **ADAMW, max_grad_norm=0.5)
    train(host, *host.prepare(model, ours), BATCHES)

    assert_near(model.parameters(), plain_training(clip=0.5, accumulate=2))
    assert ours.metrics()["clipping_rate"] == 1


@pytest.mark.parametrize(
    ("rule", "dtype"), [("adamw", torch.bfloat16), ("adamwschedulefree", torch.float32)], ids=str
)
def test_save_state_and_load_state_resume_exactly(accelerator, tmp_path, rule, dtype):
    def prepared():
        host, model = accelerator(mixed_precision="bf16"), Net().to(dtype)
        recipe = {"rule": rule, "max_grad_norm": 0.5, "schedule": {"name": "linear", "total_steps": 8}}
        return host, *host.prepare(model, schuss.build(model, recipe))

    host, model, straight = prepared()
    train(host, model, straight, BATCHES[:3])
    host.save_state(tmp_path)
    train(host, model, straight, BATCHES[3:])
    host, model, resumed = prepared()
    host.load_state(tmp_path)
    train(host, model, resumed, BATCHES[3:])

    assert_same_bits(snapshot(resumed), snapshot(straight))


@pytest.mark.parametrize("compiled", ["model", "step", "everything"])
def test_torch_compile_changes_no_result_and_compiles_only_at_first(compiled, device):
    torch.compiler.reset()
    model = Net().to(device)
    forward = torch.compile(model, backend="aot_eager") if compiled == "model" else model
    opt = schuss.build(forward, ADAMW, max_grad_norm=0.5)

    def step():
        opt.step()
        opt.zero_grad()

    def everything(batch):
        forward(batch).backward()
        step()

    if compiled == "step":
        step = torch.compile(step, backend="aot_eager")
    if compiled == "everything":
        everything = torch.compile(everything, backend="aot_eager")
    for number, batch in enumerate(BATCHES):
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            everything(batch)

    assert_near(model.parameters(), plain_training(clip=0.5))
    assert opt.param_groups[0]["param_names"][0] == "0.weight"
