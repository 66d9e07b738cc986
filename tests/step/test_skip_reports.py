"""What a skipped step says about itself, and the count of skips."""

import copy
import io
import math
import re
import statistics
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

import ranks
import schuss

pytestmark = pytest.mark.filterwarnings("ignore:schuss skipped", "ignore:torch.distributed is")

# The embedding's gradient is always the largest, which is no news.
USUAL = {"embedding": 100.0, "gate": 1.0, "up": 2.0, "down": 3.0, "head": 4.0}
SPIKES = {"skip_sigma": 6, "skip_window": 8}
WOBBLE = [1 + step % 3 / 1024 for step in range(8)]


def model_of(names=USUAL, device="cpu"):
    return torch.nn.ParameterDict([(name, torch.ones(4, device=device)) for name in names])


def step_with(opt, norms, **arguments):
    """Gives each tensor a gradient of that norm, and returns the step's warning, if any."""
    for name, p in zip(opt.param_groups[0]["param_names"], opt.param_groups[0]["params"], strict=True):
        p.grad = torch.full_like(p, norms[name] / 2) if name in norms else None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        opt.step(**arguments)
        opt.metrics()  # A GPU may report only now.
    assert len(caught) <= 1
    return str(caught[0].message) if caught else None


def settled(model, **options):
    """After eight steps, in which only the loss and the embedding's gradient have varied."""
    opt = schuss.AdamW(model.named_parameters(), **SPIKES, **options)
    for wobble in WOBBLE:
        assert step_with(opt, USUAL | {"embedding": 100 * wobble}, loss=wobble) is None
    return opt


def threshold(history):
    return statistics.mean(history) + 6 * statistics.stdev(history)


def suspects(message):
    return re.findall(r'parameter "([\w.]+)" (?!is)', message)


def test_a_spike_in_the_gradient_norm_gives_its_figures_and_the_tensors_that_rose_most(device):
    opt = settled(model_of(device=device))
    norms = USUAL | {"gate": 50, "down": 90, "up": 10}
    history = [math.hypot(100 * wobble, 1, 2, 3, 4) for wobble in WOBBLE]

    assert step_with(opt, norms, loss=1.0) == (
        f"schuss skipped a step (1 so far): at step 9, the gradient norm spiked to "
        f"{math.hypot(*norms.values()):g}, above the threshold of {threshold(history):g}. Gradient norms "
        'that stand out: parameter "down" 90 (usually 3), parameter "gate" 50 (usually 1), '
        'parameter "up" 10 (usually 2).'
    )


@pytest.mark.parametrize(
    ("loss", "head", "reason"),
    [
        (7.5, 5, rf"the loss spiked to 7.5, above the threshold of {threshold(WOBBLE):g}"),
        (7.5, 500, r"the gradient norm spiked to 509.916, above [^,]*, and the loss spiked to 7.5, [^,]*"),
        (math.inf, 5, "the loss is inf"),
        (1.0, math.inf, 'the gradient of parameter "head" is not finite'),
        (math.nan, math.nan, 'the gradient of parameter "head" is not finite, and the loss is nan'),
    ],
)
def test_each_kind_of_skip_names_its_cause(loss, head, reason, device):
    opt = settled(model_of(device=device))
    message = step_with(opt, USUAL | {"head": head}, loss=loss)
    assert re.search(
        rf'at step 9, {reason}\. Gradient norms that stand out: parameter "head" {head} ', message
    )
    assert len(suspects(message)) == 3


def test_gradients_that_are_not_finite_come_first_and_missing_ones_never(device):
    opt = schuss.SGD(model_of(device=device).named_parameters(), loss_scale=8)
    assert step_with(opt, {"head": math.nan, "gate": 8, "up": math.inf}) == (
        'schuss skipped a step (1 so far): at step 1, the gradient of parameter "up" is not finite at a '
        'loss scale of 8. Gradient norms that stand out: parameter "up" inf, parameter "head" nan, '
        'parameter "gate" 1.'
    )
    assert suspects(step_with(opt, {"down": math.nan})) == ["down"]


def test_the_suspects_are_the_three_greatest_rises_among_many_tensors(device):
    names = [f"p{number}" for number in range(700)]  # more than a block has threads
    opt = schuss.SGD(model_of(names, device).named_parameters(), skip_nonfinite=True)
    before, after = (dict(zip(names, torch.randint(1, 30, (700,)).tolist(), strict=True)) for _ in range(2))
    step_with(opt, before)
    after["p300"] = math.inf
    assert suspects(step_with(opt, after)) == sorted(names, key=lambda name: before[name] - after[name])[:3]


def test_steps_that_a_grad_scaler_skips_are_counted_in_silence():
    model = model_of()
    opt, scaler = schuss.AdamW(model.named_parameters(), **SPIKES), torch.amp.GradScaler("cpu")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        scaler.scale(model["up"].sum() * math.inf).backward()
        scaler.step(opt)
    assert opt.metrics()["skipped_steps"] == 1
    assert "(2 so far): at step 2," in step_with(opt, USUAL, loss=math.nan)


def test_a_skipped_update_of_the_hessian_is_no_skipped_step():
    model = model_of()
    opt = schuss.SophiaG(model.named_parameters(), skip_nonfinite=True)
    step_with(opt, USUAL)
    model["up"].grad.fill_(math.nan)
    with pytest.warns(RuntimeWarning, match="skipped 'update_hessian' after step 1: .*\"up\" is not finite"):
        opt.update_hessian()
    step_with(opt, USUAL)
    assert opt.metrics()["skipped_steps"] == 0


def through_a_file(model, opt, other_model, other, folder):
    torch.save(opt.state_dict(), file := io.BytesIO())
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    return other


def through_a_folder(model, opt, other_model, other, folder):
    schuss.save_checkpoint(folder, model, opt)
    schuss.load_checkpoint(folder, other_model, other)
    return other


def through_torchs_checkpoint(model, opt, other_model, other, folder):
    dcp.save(get_optimizer_state_dict(model, opt), checkpoint_id=folder)
    dcp.load(saved := get_optimizer_state_dict(other_model, other), checkpoint_id=folder)
    set_optimizer_state_dict(other_model, other, saved)
    return other


def through_a_pickle(model, opt, *_):
    return copy.deepcopy(opt)


@pytest.mark.parametrize(
    ("resume", "options"),
    [
        (through_a_file, {}),
        (through_a_folder, {}),
        (through_a_pickle, {}),
        (through_torchs_checkpoint, {"metrics_every": 10}),
    ],
)
def test_the_count_of_skips_and_the_number_of_the_step_survive_a_resume(resume, options, tmp_path):
    models = model_of(), model_of()
    opt, other = (schuss.AdamW(m.named_parameters(), max_grad_norm=1.0, **options) for m in models)
    for up in (1, math.nan, 1, math.nan, 1):
        step_with(opt, USUAL | {"up": up})
    resumed = resume(models[0], opt, models[1], other, tmp_path)

    assert "skipped a step (3 so far): at step 6," in step_with(resumed, {"up": math.nan})
    assert step_with(resumed, USUAL) is None
    assert resumed.metrics()["skipped_steps"] == 3


@pytest.mark.parametrize("by_torch", [False, True])
def test_a_run_that_has_skipped_can_go_back_to_a_distributed_checkpoint_from_before(by_torch, tmp_path):
    model = model_of()
    opt = schuss.AdamW(model.named_parameters(), max_grad_norm=1.0)
    state_dict = (lambda: get_optimizer_state_dict(model, opt)) if by_torch else opt.state_dict
    step_with(opt, USUAL)
    dcp.save(state_dict(), checkpoint_id=tmp_path)
    step_with(opt, USUAL | {"up": math.nan})
    step_with(opt, USUAL)

    dcp.load(state_dict(), checkpoint_id=tmp_path)

    assert opt.state[model["up"]]["step"] == 1


def _report_on_every_rank():
    rank = dist.get_rank()

    model, opt = ranks.run("fsdp", **SPIKES)
    for _ in range(4):
        ranks.take_steps(opt, [0])
    ranks.give_gradients(opt, 0)
    grad = model.lm_head.weight.grad
    usual = ranks.whole(grad).double().norm()
    grad.to_local().mul_(100 if rank == 1 else 1)
    figures = f"{ranks.whole(grad).double().norm():g} (usually {usual:g})"
    with pytest.warns(RuntimeWarning, match=re.escape(f'stand out: parameter "lm_head.weight" {figures}')):
        opt.step()

    own = [["embedding", "gate"], ["up", "down", "head"]][rank]
    stage = schuss.AdamW(model_of(own).named_parameters(), **SPIKES)
    stage.share_norm(dist.group.WORLD)
    for _ in range(4):
        step_with(stage, USUAL)
    spike, overflow = (step_with(stage, USUAL | {"down": down}) for down in (300, math.inf))
    assert "at step 5, the gradient norm spiked to 316.261," in spike
    assert ["stands out most is on rank 1 of", 'stand out: parameter "down" 300'][rank] in spike
    assert ["a gradient on rank 1 of", 'the gradient of parameter "down"'][rank] in overflow
    assert sorted(suspects(overflow)) == sorted(own)


def test_every_rank_reports_on_whole_tensors_or_points_to_the_rank_that_has_them():
    ranks.on_ranks(2, _report_on_every_rank)
