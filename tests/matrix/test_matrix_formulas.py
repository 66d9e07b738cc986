"""The matrix rules against their formulas in float64, and against what their references' code gave."""

import matrix_formulas as formulas
import pytest
import torch
from matrix_rules import (
    NANOCHAT_ITERATION,
    NANOCHAT_STAGES,
    RATES,
    error,
    gradient,
    noise,
    orthogonalise,
    parameters,
    run,
)

import schuss

GRAFTING = {"beta2": 0.999, "epsilon": 1e-8}


def assert_follows(opt, formula, options, steps, limit=1e-4, state=None, first=1):
    """Trains the optimizer's one parameter and a copy in float64. State of the same name must agree too."""
    (p,) = opt.param_groups[0]["params"]
    w = start = p.detach().cpu().double()
    state = {} if state is None else state
    for t in range(first, first + steps):
        w = formula(w, gradient(p.shape, t).double(), state, t, **RATES, **options)
    run(opt, range(first, first + steps))

    assert error(p, w, start) < limit
    for key in state.keys() & opt.state[p].keys():
        if not key.startswith("Q"):  # whose columns may have either sign
            assert error(opt.state[p][key], state[key]) < limit, key


# The plain form takes the square shapes, and the Gram form the others, except in bf16.
@pytest.mark.parametrize("shape", [(32, 32), (24, 64), (64, 24), (1, 40), (40, 1)], ids=str)
@pytest.mark.parametrize(("dtype", "limit"), [("fp32", 2e-5), ("fp16", 0.015), ("bf16", 0.03)])
def test_the_iteration_maps_the_singular_values_by_its_polynomials(shape, dtype, limit, device):
    matrix = noise(shape, 1)

    assert error(orthogonalise(matrix, device, ns_dtype=dtype), formulas.orthogonalised(matrix)) < limit


@pytest.mark.parametrize("shape", [(260, 260), (400, 270)], ids=str)
def test_symmetric_products_in_bands_give_the_same(shape, device):
    matrix = noise(shape, 1)

    assert error(orthogonalise(matrix, device, ns_dtype="fp32"), formulas.orthogonalised(matrix)) < 2e-5


@pytest.mark.parametrize("shape", [(12, 12), (8, 20)], ids=str)
@pytest.mark.parametrize(
    ("options", "table", "margin"),
    [
        ({"ns_coefficients": "you"}, formulas.YOU, 1),
        ({"ns_coefficients": "polar_express"}, formulas.POLAR_EXPRESS, 1.02),
        ({"ns_coefficients": formulas.YOU[:2]}, formulas.YOU[:2] + formulas.YOU[1:2] * 3, 1),
        ({"ns_coefficients": "you", "ns_steps": 3}, formulas.YOU[:3], 1),
        ({"ns_coefficients": (1.5, -0.5, 0), "ns_steps": 12}, [(1.5, -0.5, 0)] * 12, 1),
        ({"ns_coefficients": "quintic", "ns_margin": 1.5}, formulas.YOU, 1.5),
        ({"ns_coefficients": "polar_express", "ns_margin": 1.01}, formulas.POLAR_EXPRESS, 1.01),
        (
            {"ns_coefficients": "deepseekv4", "ns_steps": 10},
            formulas.JORDAN[:1] * 8 + [(2, -1.5, 0.5)] * 2,
            1,
        ),
        ({"ns_steps": 1}, formulas.JORDAN[:1], 1),
        ({"ns_steps": 0}, [], 1),
    ],
)
def test_a_table_is_cut_to_ns_steps_or_its_last_row_repeated(shape, options, table, margin, device):
    matrix = noise(shape, 1)
    found = orthogonalise(matrix, device, ns_dtype="fp32", **options)

    assert error(found, formulas.orthogonalised(matrix, table, margin)) < 2e-5


@pytest.mark.parametrize(
    ("table", "answer"),
    [
        ((3.4445, -4.775, 2.0315), (0.722876, 1.119204)),
        ("you", (1.018629, 1.005632)),
        ("polar_express", (0.946788, 0.878287)),
    ],
)
def test_each_table_gives_the_known_answer_for_a_diagonal_matrix(table, answer, device):
    found = orthogonalise(torch.tensor([[3.0, 0], [0, 4]]), device, ns_dtype="fp32", ns_coefficients=table)

    assert found.diag().tolist() == pytest.approx(answer, abs=5e-5)


@pytest.mark.parametrize("shape", [(24, 24), (16, 48)], ids=str)
def test_a_matrix_of_rank_one_stays_one_in_fp32(shape, device):
    matrix = torch.outer(noise(shape[0], 1), noise(shape[1], 2))

    assert error(orthogonalise(matrix, device, ns_dtype="fp32"), formulas.orthogonalised(matrix)) < 1e-3


@pytest.mark.parametrize("dtype", ["auto", "fp32", "fp16", "bf16"])
@pytest.mark.parametrize("shape", [(32, 32), (24, 64)], ids=str)
def test_an_ill_conditioned_matrix_never_blows_up(shape, dtype, device):
    u, _, vh = torch.linalg.svd(noise(shape, 1), full_matrices=False)
    places = torch.arange(shape[0])
    for values in (torch.logspace(0, -4, shape[0]), places < 1, places < 4):
        for table in ((3.4445, -4.775, 2.0315), "you", "polar_express"):
            found = orthogonalise(u * values @ vh, device, ns_dtype=dtype, ns_coefficients=table)

            assert torch.linalg.matrix_norm(found, 2) <= 1.3, (values, table)


@pytest.mark.parametrize("scale", [2.0**-20, 2.0**40])
def test_fp16_works_on_gradients_outside_its_range(scale, device):
    matrix = noise((8, 20), 1)

    assert (
        error(orthogonalise(matrix * scale, device, ns_dtype="fp16"), formulas.orthogonalised(matrix)) < 0.015
    )


@pytest.mark.parametrize("shape", [(9, 20), (20, 9)], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nesterov": False, "momentum": 0.8},
        {"momentum_sum": True},
        {"momentum_sum": True, "nesterov": False},
        *({"adjust_lr_fn": name} for name in formulas.RATE_FACTORS),
    ],
    ids=str,
)
def test_muon_follows_its_formula(shape, options, device):
    opt = schuss.Muon(parameters(device, [shape]), **RATES, **options, ns_dtype="fp32")

    assert_follows(opt, formulas.muon, options, 6, 2e-5)


@pytest.mark.parametrize("shape", [(9, 20), (20, 9)], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nesterov": True, "mu": 0.8, "muon_beta2": 0.5},
        {"adjust_lr": None},
        {"adjust_lr": "spectral_norm"},
    ],
    ids=str,
)
def test_normuon_follows_its_formula(shape, options, device):
    opt = schuss.NorMuon(parameters(device, [shape]), **RATES, **options, ns_dtype="fp32")

    assert_follows(opt, formulas.normuon, options, 6, 2e-5)


@pytest.mark.parametrize("shape", [(9, 20), (20, 9), (9, 9)], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {"row_equilibrate": True},
        {"renormalize": True},
        {"beta2": 0.5},
        {"beta2": 0.9, "neuron_axis": "rows"},
        {"adjust_weight_decay": True},
        {**NANOCHAT_STAGES, "cautious_wd": True, "adjust_weight_decay": True},
    ],
    ids=str,
)
def test_muon_follows_nanochats_formula(shape, options, device):
    opt = schuss.Muon(parameters(device, [shape]), **RATES, **options, **NANOCHAT_ITERATION)

    assert_follows(opt, formulas.nanochat, options, 6, 2e-5)


def test_an_adjusted_decay_follows_the_shape_of_a_parameters_matrices(device):
    params = parameters(device, [(18, 2), (2, 18, 1)])
    opt = schuss.Muon(params, **RATES, adjust_weight_decay=True, num_heads=9, flatten=False)
    run(opt, [0], torch.zeros_like)

    for p, start, k in zip(params, parameters(device, [(18, 2), (2, 18, 1)]), (1, 2**0.5), strict=True):
        torch.testing.assert_close(p, start * (1 - 0.05 * 0.1 * k))
    with pytest.raises(ValueError, match=r"parameter 0 has shape \(18, 2\).*'adjust_weight_decay'"):
        schuss.Muon(params[:1], adjust_weight_decay=True, split_sizes=[16, 2])


@pytest.mark.parametrize("scale", [1, 2.0**-22])
def test_nanochats_stages_leave_a_zero_row_alone_and_keep_their_floors(scale, device):
    matrix = noise((12, 8), 1) * scale
    matrix[3] = 0
    found = orthogonalise(matrix, device, **NANOCHAT_ITERATION, **NANOCHAT_STAGES)
    expected = formulas.nanochat(0 * matrix.double(), matrix.double(), {}, 1, 1, 0, 0, **NANOCHAT_STAGES)

    assert not found[3].any()
    assert error(found, -expected / 1.5**0.5) < 2e-5


@pytest.mark.parametrize("shape", [(10, 24), (24, 10), (10, 10), (1, 7)], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"fraction": 0.6, "ef_decay": 0.5, "adjust_lr": "rms_norm"},
        {"fraction": 0.01, "ef_decay": 0.1, "adjust_lr": None},
    ],
    ids=str,
)
def test_dion2_follows_its_formula(shape, options, device):
    opt = schuss.Dion2(parameters(device, [shape]), **RATES, **options, ns_dtype="fp32")

    assert_follows(opt, formulas.dion2, options, 12, 2e-5)


@pytest.mark.parametrize("shape", [(9, 20), (20, 9)], ids=str)
def test_dion2_on_all_rows_is_muon_without_nesterov(shape, device):
    (ours,), (muon,), (start,) = (parameters(device, [shape]) for _ in range(3))
    run(schuss.Dion2([ours], **RATES, fraction=1, ns_dtype="fp32"), range(6))
    like = {"nesterov": False, "adjust_lr_fn": "spectral_norm", "ns_coefficients": "polar_express"}
    run(schuss.Muon([muon], **RATES, **like, momentum_sum=True, ns_dtype="fp32"), range(6))

    assert error(ours, muon, start) < 2e-5


def test_dion2_goes_by_the_l1_norm_and_takes_the_earlier_of_equal_rows(device):
    p = torch.nn.Parameter(torch.zeros(40, 50, device=device))
    p.grad = noise(p.shape, 1).sign().to(device)
    p.grad[0] = 40 * torch.eye(50)[0]  # the largest in the L2 norm
    p.grad[30] *= 2
    schuss.Dion2([p], fraction=0.1).step()

    assert p.any(1).nonzero().flatten().tolist() == [1, 2, 3, 30]


@pytest.mark.parametrize("shape", [(10, 24), (24, 10), (10, 10)], ids=str)
@pytest.mark.parametrize(
    ("ranks", "rank", "options"),
    [
        ({}, 10, {}),
        ({"rank_fraction": 0.25}, 3, {"mu": 0.5, "epsilon": 0.1}),
        ({"rank_fraction": 0.25, "rank_multiple_of": 4}, 4, {}),
        ({"rank_fraction": 0.9, "rank_multiple_of": 8}, 10, {}),
        ({"rank_fraction": 0.01}, 1, {}),
    ],
    ids=str,
)
def test_dion_follows_its_formula(shape, ranks, rank, options, device):
    (p,) = parameters(device, [shape])
    opt = schuss.Dion([p], **RATES, **ranks, **options)
    first = noise((10, rank), 7)
    opt.state[p]["Q"] = first.to(device, copy=True)

    assert_follows(opt, formulas.dion, options, 20, state={"Q": first.double()})


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"grafting_config": GRAFTING, "betas": (0.9, 0.999)},
        {"grafting_config": {"beta2": 0.5, "epsilon": 0.1}, "betas": (0.0, 0.9), "epsilon": 0.5},
        {"grafting_config": GRAFTING, "betas": (0.9, 0.99), "use_bias_correction": False},
        {"betas": (0.9, 0.99), "use_decoupled_weight_decay": False},
    ],
    ids=["plain", "grafted", "other numbers", "uncorrected", "coupled"],
)
@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((), {}),
        ((5,), {}),
        ((6, 7), {"max_preconditioner_dim": 7}),
        ((9, 14), {"max_preconditioner_dim": 6}),
        ((2, 3), {}),
        ((2, 3), {"use_merge_dims": False}),
        ((3, 4, 5), {"max_preconditioner_dim": 4}),
        ((2, 1, 3, 5), {"max_preconditioner_dim": 6}),
    ],
    ids=["scalar", "vector", "matrix", "blocks", "merged", "unmerged", "order 3", "partly merged"],
)
def test_shampoo_follows_its_formula(shape, layout, options, device):
    # By the start every factor has full rank. Before that, rounding would set its least eigenvalues.
    options = {**options, **layout, "precondition_frequency": 4, "start_preconditioning_step": 10}
    opt = schuss.Shampoo(parameters(device, [shape]), **RATES, **options)

    assert_follows(opt, formulas.shampoo, options, 14)


def test_shampoo_follows_its_formula_on_factors_that_are_computed_in_bands(device):
    options = {"precondition_frequency": 3, "grafting_config": GRAFTING}
    opt = schuss.Shampoo(parameters(device, [(260, 200)]), **RATES, **options)

    assert_follows(opt, formulas.shampoo, options, 4)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((8, 9), {}),
        ((8, 8), {"betas": (0.8, 0.9), "eps": 0.1, "precondition_frequency": 3}),
        ((8, 8), {"shampoo_beta": 0.7, "correct_bias": False}),
        ((9, 8), {"normalize_grads": True}),
        ((6, 20), {"max_precond_dim": 10}),
        ((20, 6), {"max_precond_dim": 10}),
        ((6, 6), {"max_precond_dim": 0}),
        ((3, 4, 5), {}),
        ((2, 3, 7), {"merge_dims": True, "max_precond_dim": 7}),
        ((7,), {}),
        ((), {}),
    ],
    ids=str,
)
def test_soap_follows_its_formula(shape, options, device):
    opt = schuss.Soap(parameters(device, [shape]), **RATES, **options)

    assert_follows(opt, formulas.soap, options, 24, 2e-4)


@pytest.mark.parametrize(("shape", "options"), [((5,), {"precondition_1d": True}), ((4, 12), {})], ids=str)
def test_soap_follows_its_formula_from_a_basis_that_one_gradient_leaves_open(shape, options, device):
    (p,) = parameters(device, [shape])
    opt = run(schuss.Soap([p], **RATES, **options), [1])
    state = {key: value.cpu().double() for key, value in opt.state[p].items() if key[0] in "GQ"}

    assert len(state) == 2 * len(shape)
    assert_follows(opt, formulas.soap, options, 23, 2e-4, state, first=2)


def _shampoo(block):
    timing = {"precondition_frequency": 4, "start_preconditioning_step": 8}
    return {"betas": (0.9, 0.999), "grafting_config": GRAFTING, "max_preconditioner_dim": block, **timing}


_HALF = {"rank_fraction": 0.5}

# What each rule's upstream code makes of the problem below, in fp32.
KNOWN_ANSWERS = [
    ("shampoo", (2, 3), _shampoo(3), (1.020434, 0.938834, 1.351678, 1.253299, 0.234061, 1.594706)),
    ("shampoo", (2, 3), _shampoo(2), (1.018269, 0.927855, 1.340156, 1.240935, 0.221032, 1.597901)),
    ("shampoo", (2, 3), _shampoo(8), (1.049064, 0.930453, 1.351061, 1.224340, 0.312667, 1.594024)),
    ("dion", (2, 3), _HALF, (1.072042, 0.758513, 1.304429, 1.116786, 0.532192, 1.549134)),
    ("dion", (2, 3), {}, (0.764443, 0.984451, 1.541508, 1.398491, 0.310761, 1.424198)),
    ("dion", (3, 2), _HALF, (0.948486, 0.837924, 1.413938, 0.216195, 1.018051, 0.504316)),
    (
        "soap",
        (2, 3),
        {"precondition_frequency": 4},
        (0.835907, 0.641626, 1.780764, 1.552271, 0.736899, 1.123637),
    ),
    ("normuon", (3, 2), {"ns_dtype": "fp32"}, (0.921958, 0.888851, 1.104857, 0.741716, 0.935656, 0.817921)),
]


@pytest.mark.parametrize(("name", "shape", "options", "answer"), KNOWN_ANSWERS)
def test_twelve_steps_give_the_known_answer(name, shape, options, answer, device):
    p = torch.nn.Parameter(torch.ones(shape, device=device))
    opt = schuss.Optimizer([p], name, lr=0.1, weight_decay=0.01, **options)
    if name == "dion":
        opt.state[p]["Q"] = torch.eye(2, 1 if options else 2, device=device)
    i, j = torch.arange(shape[0], device=device)[:, None], torch.arange(shape[1], device=device)
    for t in range(1, 13):
        p.grad = ((7 * i * i + 3 * j * j + 5 * i * j + 11 * t * (i + 1) + 13 * t * t * (j + 1)) % 17 - 8) / 8
        opt.step()

    # NorMuon's reference rounds the momentum to bf16 on its way into the iteration.
    assert p.flatten().tolist() == pytest.approx(answer, abs=1e-3 if name == "normuon" else 5e-5)
