"""The matrix rules against the packages that they stand in for, and those packages' checkpoints."""

import copy
import inspect

import matrix_formulas as formulas
import pytest
import torch
from matrix_rules import RATES, assert_same_course, error, errors, noise, orthogonalise, parameters, run

import schuss
from support import assert_same_bits, parameters_of, snapshot, twins_of

pytestmark = pytest.mark.filterwarnings("ignore:This implementation of AdamW is deprecated")

MUON_SHAPES = [(24, 24), (16, 48), (48, 16)]
GALORE_SHAPES = [(8, 14), (14, 8), (8, 8), (5, 7), (9,)]
PROJECTIONS = ["std", "reverse_std", "left", "right", "full"]
ABSOLUTE = {"relative_step": False, "scale_parameter": False}


@pytest.fixture
def galore(monkeypatch):
    """galore-torch, whose singular vectors have whichever sign LAPACK gives them, with ours instead."""
    package = pytest.importorskip("galore_torch")
    projector = package.galore_projector.GaLoreProjector
    original = projector.get_orthogonal_matrix

    def signed(vectors, along):
        return vectors * vectors.gather(along, vectors.abs().argmax(along, keepdim=True)).sign()

    def with_signs(self, weights, rank, type):
        found = original(self, weights, rank, type)
        if type == "full":
            return [signed(found[0], 0), signed(found[1], 1)]
        return signed(found, 0 if type == "left" else 1)

    monkeypatch.setattr(projector, "get_orthogonal_matrix", with_signs)
    return package


def galore_groups(params, proj_type="std", rank=3):
    projected = {"rank": rank, "update_proj_gap": 4, "scale": 0.5, "proj_type": proj_type}
    return [{"params": params[:3], **projected}, {"params": params[3:]}]


def defaults_of(cls):
    arguments = inspect.signature(cls).parameters.values()
    return [(one.name, one.default) for one in arguments if one.default is not one.empty]


def test_the_classes_have_the_arguments_of_their_references(galore):
    assert defaults_of(schuss.Muon) == defaults_of(torch.optim.Muon)
    assert defaults_of(schuss.GaLoreAdafactor) == defaults_of(galore.GaLoreAdafactor)
    assert [*defaults_of(schuss.GaLoreAdamW), ("no_deprecation_warning", False)] == defaults_of(
        galore.GaLoreAdamW
    )


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize(
    "options",
    [{}, {"nesterov": False, "momentum": 0.8}, {"adjust_lr_fn": "match_rms_adamw", "ns_steps": 3}],
    ids=str,
)
def test_muon_is_torchs_to_within_the_rounding_of_bf16(options, dtype, device):
    ours = run(schuss.Muon(parameters(device, MUON_SHAPES), **RATES, **options, ns_dtype=dtype), range(5))
    theirs = run(torch.optim.Muon(parameters("cpu", MUON_SHAPES), **RATES, **options), range(5))

    assert_same_course(ours, theirs, 0.03)
    for p, twin in zip(parameters_of(ours), parameters_of(theirs), strict=True):
        assert error(ours.state[p]["momentum_buffer"], theirs.state[twin]["momentum_buffer"]) < 1e-6


def test_muon_in_16_bits_has_at_most_twice_the_error_of_torchs(device):
    exact = run(schuss.Muon(parameters(device, MUON_SHAPES), **RATES, ns_dtype="fp32"), range(5))
    theirs = run(torch.optim.Muon(parameters("cpu", MUON_SHAPES), **RATES), range(5))
    for dtype in ("bf16", "fp16"):
        ours = run(schuss.Muon(parameters(device, MUON_SHAPES), **RATES, ns_dtype=dtype), range(5))

        assert all(a <= 2 * b for a, b in zip(errors(ours, exact), errors(theirs, exact), strict=True))


@pytest.mark.parametrize(
    ("table", "theirs", "adjustment", "their_adjustment"),
    [
        ("you", "quintic", "match_rms_adamw", "match_rms_adamw"),
        (formulas.YOU[:4], formulas.YOU[:4], "spectral_unclamped", "rms_to_rms"),
        (formulas.JORDAN[0], "original", "none", None),
    ],
    ids=["you", "a list", "jordan"],
)
def test_muon_with_other_tables_and_rates_is_timms(table, theirs, adjustment, their_adjustment, device):
    timm = pytest.importorskip("timm.optim")
    group = {"params": parameters("cpu", MUON_SHAPES), "use_muon": True}
    reference = timm.Muon(
        [group], **RATES, nesterov=True, ns_coefficients=theirs, adjust_lr_fn=their_adjustment
    )
    ours = schuss.Muon(
        parameters(device, MUON_SHAPES),
        **RATES,
        ns_coefficients=table,
        adjust_lr_fn=adjustment,
        ns_dtype="fp32",
    )

    assert_same_course(run(ours, range(5)), run(reference, range(5)), 0.03)


@pytest.mark.parametrize("shape", [(32, 32), (24, 64), (64, 24)], ids=str)
def test_the_iteration_in_fp16_is_that_of_gram_newton_schulz(shape, device):
    package = pytest.importorskip("gram_newton_schulz")
    table = package.POLAR_EXPRESS_COEFFICIENTS
    matrix = noise(shape, 1)
    theirs = package.GramNewtonSchulz(ns_use_kernels=False, compile_kwargs=None)(matrix.clone())
    ours = orthogonalise(matrix, device, ns_coefficients=table, ns_dtype="fp16")
    exact = formulas.orthogonalised(matrix, table)

    assert error(ours, theirs) < 0.015
    assert error(ours, exact) <= 2 * error(theirs, exact)


@pytest.mark.parametrize(
    ("shapes", "ours", "theirs"),
    [
        ([(12, 12), (12, 13), (7,), (3, 4, 5)], {}, {}),
        ([(6, 20)], {"max_precond_dim": 10}, {"max_precondition_dim": 10}),
        ([(8, 8)], {"normalize_grads": True}, {"normalize_gradient": True}),
        ([(8, 8)], *[{"shampoo_beta": 0.8, "correct_bias": False, "precondition_frequency": 4}] * 2),
    ],
    ids=["defaults", "one side", "normalised", "other numbers"],
)
def test_soap_is_pytorch_optimizers(shapes, ours, theirs, device):
    package = pytest.importorskip("pytorch_optimizer")
    opt = schuss.Soap(parameters(device, shapes), **RATES, **ours)
    reference = package.SOAP(parameters("cpu", shapes), **RATES, **theirs)

    assert_same_course(run(opt, range(35)), run(reference, range(35)), 2e-4)


@pytest.mark.parametrize("proj_type", PROJECTIONS)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("GaLoreAdamW", RATES),
        ("GaLoreAdamW", {**RATES, "betas": (0.8, 0.9), "eps": 0.1, "correct_bias": False}),
        ("GaLoreAdafactor", {**RATES, **ABSOLUTE}),
        ("GaLoreAdafactor", {**RATES, "relative_step": False, "beta1": 0.9, "clip_threshold": 0.5}),
        ("GaLoreAdafactor", {"weight_decay": 0.5, "decay_rate": -0.5, "eps": (0.01, 2.0)}),
    ],
    ids=["adamw", "uncorrected", "adafactor", "scaled", "relative"],
)
def test_galore_is_galore_torchs_in_projected_and_plain_groups(name, options, proj_type, galore, device):
    # A small eps would make a sign of the rounding noise beside the diagonal of U' G V.
    if name == "GaLoreAdamW" and proj_type == "full":
        options = {**options, "eps": 0.1}
    ours = getattr(schuss, name)(galore_groups(parameters(device, GALORE_SHAPES), proj_type), **options)
    theirs = getattr(galore, name)(galore_groups(parameters("cpu", GALORE_SHAPES), proj_type), **options)

    assert_same_course(run(ours, range(11)), run(theirs, range(11)))


def test_a_rank_above_the_shorter_side_is_that_side(galore, device):
    ours = schuss.GaLoreAdamW(galore_groups(parameters(device, GALORE_SHAPES), rank=100), **RATES)
    theirs = galore.GaLoreAdamW(galore_groups(parameters("cpu", GALORE_SHAPES), rank=100), **RATES)

    assert_same_course(run(ours, range(6)), run(theirs, range(6)))


def test_galore_projects_on_factors_that_are_computed_in_bands(galore, device):
    u, _, vh = torch.linalg.svd(noise((260, 300), 1), full_matrices=False)
    signal = u[:, :3] * torch.tensor([900, 600, 300]) @ vh[:3]
    options = {"rank": 3, "update_proj_gap": 2, "scale": 1, "proj_type": "std"}
    ours = schuss.GaLoreAdamW([{"params": parameters(device, [signal.shape]), **options}], **RATES, eps=0.1)
    theirs = galore.GaLoreAdamW([{"params": parameters("cpu", [signal.shape]), **options}], **RATES, eps=0.1)

    assert_same_course(run(ours, range(3), signal.add), run(theirs, range(3), signal.add))


def test_adam_with_the_decay_after_the_update_is_galore_torchs_unprojected(galore, device):
    options = {**RATES, "eps": 1e-6, "eps_before_correction": True, "decay_after_update": True}
    ours = schuss.AdamW(parameters(device), **options)

    assert_same_course(
        run(ours, range(8)), run(galore.GaLoreAdamW(parameters("cpu"), **RATES), range(8)), 2e-6
    )


def test_muon_and_torchs_load_each_others_checkpoints(device):
    options = {**RATES, "momentum": 0.9, "adjust_lr_fn": "match_rms_adamw"}
    throughout = run(torch.optim.Muon(parameters("cpu", MUON_SHAPES), **options), range(6))
    first = run(torch.optim.Muon(parameters("cpu", MUON_SHAPES), **options), range(2))

    second = schuss.Muon(
        [torch.nn.Parameter(p.detach().to(device)) for p in parameters_of(first)], ns_dtype="fp32"
    )
    second.load_state_dict(first.state_dict())
    run(second, range(2, 4))
    third = torch.optim.Muon(twins_of(parameters_of(second)))
    third.load_state_dict(second.state_dict())

    assert_same_course(run(third, range(4, 6)), throughout, 0.03)


@pytest.mark.parametrize("rank", [3, 7])
@pytest.mark.parametrize("proj_type", PROJECTIONS)
@pytest.mark.parametrize(
    ("name", "options"),
    [("GaLoreAdamW", {"eps": 0.1}), ("GaLoreAdafactor", ABSOLUTE)],
    ids=["adamw", "adafactor"],
)
def test_galore_resumes_from_galore_torchs_checkpoint(name, options, proj_type, rank, galore, device):
    groups = galore_groups(parameters("cpu", GALORE_SHAPES), proj_type, rank)
    theirs = run(getattr(galore, name)(groups, **RATES, **options), range(2))
    params = [torch.nn.Parameter(p.detach().to(device, copy=True)) for p in parameters_of(theirs)]
    ours = getattr(schuss, name)(galore_groups(params, rank=1))

    ours.load_state_dict(theirs.state_dict())

    assert all(isinstance(entry, torch.Tensor) for state in ours.state.values() for entry in state.values())
    assert_same_course(run(ours, range(2, 7)), run(theirs, range(2, 7)))


def test_soap_resumes_from_a_checkpoint_with_its_authors_lists(device):
    shapes = [(6, 6), (20, 6), (7,)]
    options = {**RATES, "max_precond_dim": 10, "precondition_frequency": 3}
    first = run(schuss.Soap(parameters(device, shapes), **options), range(5))
    saved = copy.deepcopy(first.state_dict())
    for state, shape in zip(saved["state"].values(), shapes, strict=True):
        state.update({key: [state.pop(f"{key}{i}", []) for i in range(len(shape))] for key in ("GG", "Q")})
        state.update(step=int(state["step"]), precondition_frequency=3, shampoo_beta=0.95)
        del state["started"]
    second = schuss.Soap(copy.deepcopy(parameters_of(first)))

    second.load_state_dict({"state": saved["state"], "param_groups": [{"params": [0, 1, 2], **options}]})

    assert_same_bits(snapshot(run(second, range(5, 8))), snapshot(run(first, range(5, 8))))


def test_pytorch_optimizers_soap_checkpoint_is_refused_since_its_average_is_not_rotated():
    package = pytest.importorskip("pytorch_optimizer")
    saved = run(package.SOAP(parameters("cpu")), range(2)).state_dict()
    opt = run(schuss.Soap(parameters("cpu")), range(2))
    before = snapshot(opt)

    with pytest.raises(ValueError, match="pytorch-optimizer's SOAP"):
        opt.load_state_dict(saved)
    assert_same_bits(snapshot(opt), before)
