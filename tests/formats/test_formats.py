"""Every storage format, under every rule."""

import copy
import io
import math

import pytest
import torch

import schuss
from pointwise_rules import advance, every_rule, parameters, run, set_gradients
from schuss import _engine
from support import assert_same_bits, master_of, parameters_of, snapshot

FORMATS = {
    "fp32-int8": (torch.float32, {"state_dtype": "int8"}),
    "split-bf16": (torch.bfloat16, {"master": "split", "state_dtype": "bf16"}),
    "split8-int8": (torch.bfloat16, {"master": "split8", "state_dtype": "int8"}),
    "stochastic-int8": (torch.bfloat16, {"master": "stochastic", "state_dtype": "int8"}),
    "master-fp32": (torch.bfloat16, {"master": "fp32"}),
    "none-bf16": (torch.bfloat16, {"master": "none", "state_dtype": "bf16"}),
    "fp16-int8": (torch.float16, {"state_dtype": "int8"}),
    "fp16-none": (torch.float16, {"master": "none"}),
}
every_format = pytest.mark.parametrize("storage", FORMATS)


def make(rule, storage, device="cpu", **options):
    dtype, own = FORMATS[storage]
    return rule.make(parameters(device, dtype=dtype), **own, **options)


@every_rule
@every_format
def test_a_resumed_run_has_the_same_bits(rule, storage, device):
    original = run(make(rule, storage, device), range(2))
    file = io.BytesIO()
    torch.save(original.state_dict(), file)
    file.seek(0)
    resumed = make(rule, storage, device)
    for target, source in zip(parameters_of(resumed), parameters_of(original), strict=True):
        target.data.copy_(source)
    resumed.load_state_dict(torch.load(file))
    assert_same_bits(snapshot(run(resumed, range(2, 4))), snapshot(run(original, range(2, 4))))


@every_rule
@every_format
def test_replicas_agree_whatever_their_instruction_set_threads_and_random_state(rule, storage, monkeypatch):
    results = []
    for number, instruction_set in enumerate(_engine.instruction_sets() * 2):
        monkeypatch.setenv("SCHUSS_ISA", instruction_set)
        torch.set_num_threads(1 + number % 2)
        torch.manual_seed(number)
        results.append(snapshot(run(make(rule, storage), range(3))))
        assert_same_bits(results[-1], results[0])


def test_instruction_sets_agree_on_8_bit_state_from_denormals_to_the_largest_float(monkeypatch):
    octaves = torch.linspace(-149, 127, 64)[:, None] - torch.rand(64, 300) * torch.randint(40, (64, 1))
    grad = torch.randn(64, 300).sign() * 2**octaves
    grad[::3, ::7] = 0
    grad[-1, :2] = torch.finfo().max
    results = []
    for instruction_set in _engine.instruction_sets():
        monkeypatch.setenv("SCHUSS_ISA", instruction_set)
        _, opt = steps_with(grad, 3, torch.zeros(64, 300), betas=(0.01, 0.5), state_dtype="int8")
        assert opt.plain_state_dict()["state"][0]["exp_avg"].isfinite().all()
        results.append(snapshot(opt))
        assert_same_bits(results[-1], results[0])


@every_rule
@every_format
@pytest.mark.filterwarnings("ignore:schuss skipped")
def test_a_skipped_step_leaves_no_trace(rule, storage, device):
    opt = run(make(rule, storage, device, skip_nonfinite=True), range(2))
    undisturbed = copy.deepcopy(opt)
    parameters_of(opt)[0].grad[-1, -1] = torch.nan
    advance(opt)
    assert_same_bits(snapshot(opt), snapshot(undisturbed))
    assert_same_bits(snapshot(run(opt, [2])), snapshot(run(undisturbed, [2])))


@every_rule
@pytest.mark.parametrize("storage", ["fp32-int8", "split-bf16", "split8-int8", "fp16-int8"])
def test_a_rule_goes_where_it_would_in_fp32(rule, storage, device):
    narrow = make(rule, storage, device)
    wide = rule.make([torch.nn.Parameter(p.detach().float().clone()) for p in parameters_of(narrow)])
    start = parameters_of(wide)[0].detach().clone()
    for step in range(10):
        set_gradients(parameters_of(narrow), step)
        for p, source in zip(parameters_of(wide), parameters_of(narrow), strict=True):
            p.grad = source.grad.float()
        advance(narrow)
        advance(wide)
    expected = parameters_of(wide)[0].detach()
    error = master_of(narrow, parameters_of(narrow)[0]) - expected
    # An int8 moment gains an error of about 3% a step, and ten of those add in squares. A rule that takes a
    # sign turns a few steps right round.
    assert error.norm() <= (0.15 if "int8" in storage else 0.05) * (expected - start).norm()


def steps_with(grad, count, weight, **options):
    param = torch.nn.Parameter(weight)
    opt = schuss.AdamW([param], **{"weight_decay": 0, **options})
    param.grad = grad.to(weight)
    for _ in range(count):
        opt.step()
    return param, opt


@pytest.mark.parametrize("state_dtype", ["bf16", "int8"])
def test_the_second_moment_decays_though_each_step_moves_it_by_less_than_a_code(state_dtype, device):
    weight = torch.zeros(16, 1031, device=device)
    param, opt = steps_with(torch.randn(16, 1031), 1, weight, state_dtype=state_dtype)
    before = opt.plain_state_dict()["state"][0]["exp_avg_sq"]
    param.grad.zero_()
    for _ in range(500):
        opt.step()
    after = opt.plain_state_dict()["state"][0]["exp_avg_sq"]
    assert float(after.sum() / before.sum()) == pytest.approx(0.999**500, rel=0.01)
    assert (after > 0).all()


def test_a_block_of_many_octaves_has_the_error_of_three_mantissa_bits_and_no_bias(device):
    grad = torch.randn(64, 1024).sign() * 2 ** (-12 * torch.rand(64, 1024))
    _, opt = steps_with(grad, 1, torch.zeros(64, 1024, device=device), state_dtype="int8")
    error = opt.plain_state_dict()["state"][0]["exp_avg"] / (0.1 * grad) - 1
    # Rounding at random has a variance of gap^2 / 6, and over an octave 1 / x^2 averages 3 / (8 ln 2).
    assert float(error.std()) == pytest.approx(2**-3 * math.sqrt(3 / (8 * math.log(2)) / 6), rel=0.02)
    assert abs(error.mean()) < 1e-3


def test_int8_stays_nearer_to_fp32_than_bitsandbytes_where_gradients_differ_in_scale():
    """Its codes are finer than ours near a block's largest value, and coarser far below that."""
    bnb = pytest.importorskip("bitsandbytes")
    exact, ours, theirs = params = [torch.nn.Parameter(torch.zeros(16, 256)) for _ in range(3)]
    optimizers = [
        schuss.AdamW([exact]),
        schuss.AdamW([ours], state_dtype="int8"),
        bnb.optim.AdamW8bit([theirs]),
    ]
    scales = torch.randn(16, 256).exp()
    for _ in range(30):
        grad = scales * torch.randn(16, 256)
        for p, opt in zip(params, optimizers, strict=True):
            p.grad = grad.clone()
            opt.step()
    assert (ours - exact).norm() < (theirs - exact).norm()


@pytest.mark.parametrize(
    ("master", "moved"), [("split8", 0.1), ("fp32", 0.1), ("stochastic", 0.1), ("none", 0)]
)
def test_updates_too_small_for_bf16_add_up_unless_there_is_no_master(master, moved, device):
    weight = torch.full((8192,), 1.5, dtype=torch.bfloat16, device=device)
    param, opt = steps_with(torch.ones(8192), 100, weight, lr=1e-3, master=master)
    # split8 rounds each update to a multiple of 2^-15, which is 3% of this one.
    assert 1.5 - float(master_of(opt, param).mean()) == pytest.approx(moved, rel=0.015)


def test_rounding_noise_differs_between_seeds_and_between_parameters(device):
    weights = []
    for seed in (0, 1):
        params = [torch.ones(512, dtype=torch.bfloat16, device=device) for _ in range(2)]
        for p in params:
            p.grad = torch.ones_like(p)
        schuss.SGD(params, lr=2**-9, master="stochastic", seed=seed).step()
        weights += [tuple(p.tolist()) for p in params]
    assert len(set(weights)) == 4


@pytest.mark.parametrize("state_dtype", ["bf16", "int8"])
@pytest.mark.parametrize("size", [0.0, 1e-42, 1e-20, 1.0, 1e18])
@pytest.mark.parametrize("outlier", [0.0, 1e9])
def test_no_gradient_makes_a_narrow_state_take_a_huge_step(state_dtype, size, outlier, device):
    grad = size * torch.randn(5, 1031)
    grad[:, [3, -1]] += outlier
    weight = torch.zeros(5, 1031, device=device)
    param, opt = steps_with(grad, 1, weight, lr=1.0, state_dtype=state_dtype)
    for step in range(5):
        before = param.detach().clone()
        param.grad = (grad if step % 2 else torch.zeros_like(grad)).to(device)
        opt.step()
        # In fp32, these gradients move no weight by more than the rate.
        assert (param - before).abs().max() <= 1.1


@pytest.mark.parametrize("columns", [32, 255, 256, 257, 1031])
def test_a_block_never_reaches_into_the_next_row(columns, device):
    sizes = torch.tensor([1e-12, 1e12]).repeat(64)[:, None]
    grad = sizes * (1 + torch.rand(128, columns))
    _, opt = steps_with(grad, 1, torch.zeros(128, columns, device=device), state_dtype="int8")
    state = opt.plain_state_dict()["state"][0]
    # A block that spans two octaves or less keeps at least five bits of mantissa.
    torch.testing.assert_close(state["exp_avg"], 0.1 * grad, rtol=2**-5, atol=0)
    torch.testing.assert_close(state["exp_avg_sq"], 0.001 * grad**2, rtol=2**-5, atol=0)


def test_small_tensors_and_groups_that_opt_out_keep_fp32_state(device):
    params = parameters(device, [(64, 64), (63, 64), (8192,), (1024, 31), (64, 64)])
    groups = [{"params": params[:4]}, {"params": params[4:], "state_dtype": "fp32"}]
    opt = run(schuss.Optimizer(groups, rule="adam8bit"), [0])
    assert [opt.state[p]["exp_avg"].dtype for p in params] == [torch.uint8] + [torch.float32] * 4


@pytest.mark.parametrize("master", ["split", "split8", "stochastic"])
def test_fp16_weights_refuse_a_master_that_needs_bf16(master, device):
    with pytest.raises(ValueError, match="float16, for which 'master' must be"):
        run(schuss.AdamW(parameters(device, dtype=torch.float16), master=master), [0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_main_grad_takes_the_place_of_grad(dtype, device):
    params = parameters(device, dtype=dtype)
    twins = [torch.nn.Parameter(p.detach().float()) for p in params]
    opt = schuss.AdamW(params, main_grad=True, max_grad_norm=1.0)
    reference = torch.optim.AdamW(twins)
    sizes = [p.numel() for p in params]
    buffer = torch.empty(sum(sizes), device=device)
    for p, part in zip(params, buffer.split(sizes), strict=True):
        p.main_grad = part.view(p.shape)
    params[0].grad = torch.full_like(params[0], torch.nan)
    for _ in range(3):
        before = buffer.normal_().clone()
        for p, twin in zip(params, twins, strict=True):
            twin.grad = p.main_grad.clone()
        torch.nn.utils.clip_grad_norm_(twins, 1.0)
        reference.step()
        opt.step()
        assert_same_bits(buffer, before)
    torch.testing.assert_close([master_of(opt, p) for p in params], twins)


def test_a_parameter_without_a_main_grad_uses_its_grad(device):
    runs = [run(schuss.AdamW(parameters(device), main_grad=flag), range(2)) for flag in (True, False)]
    assert_same_bits(*map(snapshot, runs))
