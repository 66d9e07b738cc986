"""Which matrices a parameter consists of, and how it lies in memory."""

import copy

import pytest
import torch
from matrix_rules import RULES, error, every_rule, gradient, parameters, run

from support import assert_same_bits, parameters_of

# A parameter's shape, the options, and its matrices.
CUTS = {
    "stack": ((3, 4, 5), {"flatten": False}, lambda x: list(x)),
    "stack of stacks": ((2, 2, 5, 4), {"flatten": False}, lambda x: list(x.flatten(0, 1))),
    "kernel": ((7, 2, 2, 2), {"flatten": True}, lambda x: [x.flatten(1)]),
    "transposed": ((4, 5), {"transposed": True}, lambda x: [x.T]),
    "split_sizes": ((15, 5), {"split_sizes": [6, 4, 5]}, lambda x: x.split([6, 4, 5])),
    "num_heads": ((15, 4), {"num_heads": 3}, lambda x: x.chunk(3)),
    "transposed heads": ((4, 10), {"num_heads": 2, "transposed": True}, lambda x: x.T.chunk(2)),
    "heads of a kernel": ((10, 2, 2), {"num_heads": 2, "flatten": True}, lambda x: x.flatten(1).chunk(2)),
    "heads of a stack": ((2, 10, 4), {"num_heads": 2, "flatten": False}, lambda x: list(x.reshape(4, 5, 4))),
    "all at once": (
        (2, 5, 10),
        {"split_sizes": [4, 6], "transposed": True, "flatten": False},
        lambda x: [block for matrix in x for block in matrix.T.split([4, 6])],
    ),
}


def start_alike(opt):
    """Dion draws a first Q of its own for each matrix."""
    if opt.defaults["rule"] == "dion":
        run(opt, [0], torch.zeros_like)
        for q in (entry for state in opt.state.values() for key, entry in state.items() if key.endswith("Q")):
            q.copy_(torch.eye(*q.shape[-2:]))
    return opt


@every_rule
@pytest.mark.parametrize(("shape", "options", "matrices"), CUTS.values(), ids=CUTS)
def test_the_matrices_of_a_parameter_train_as_separate_ones_would(rule, shape, options, matrices, device):
    (p,) = parameters(device, [shape])
    starts = matrices(p.detach().clone())
    blocks = [torch.nn.Parameter(start.clone(memory_format=torch.contiguous_format)) for start in starts]
    whole, apart = start_alike(rule.make([p], **options)), start_alike(rule.make(blocks))
    for step in range(5):
        run(whole, [step])
        whole.load_state_dict(copy.deepcopy(whole.state_dict()))
        for block, grad in zip(blocks, matrices(p.grad), strict=True):
            block.grad = grad.contiguous()
        apart.step()

    assert max(map(error, matrices(p.detach()), blocks, starts)) < 1e-4


@pytest.mark.parametrize("name", ["muon", "normuon"])
@pytest.mark.parametrize(
    "shapes",
    [[(4, 9), (9, 4), (6, 6), (4, 9), (6, 6), (4, 8)], [(2, 750_000), (750_000, 2), (4, 9), (2, 750_000)]],
    ids=["small", "more than the CPU takes at once"],
)
def test_a_batch_equals_a_loop(name, shapes, device):
    params = parameters(device, shapes)
    starts, twins = copy.deepcopy(params), copy.deepcopy(params)
    run(RULES[name].make(params), [0])

    for p, twin, start in zip(params, twins, starts, strict=True):
        twin.grad = p.grad
        RULES[name].make([twin]).step()
        assert error(p, twin, start) < 1e-4


def test_transposing_the_problem_transposes_muons_step(device):
    (p,) = parameters(device, [(5, 12)])
    start, twin = p.detach().clone(), torch.nn.Parameter(p.detach().T.contiguous())
    opt = RULES["muon"].make([p, twin], adjust_lr_fn="none")
    for step in range(3):
        p.grad = gradient(p.shape, step).to(device)
        twin.grad = p.grad.T
        opt.step()

    assert error(twin.T, p, start) < 2e-5


@every_rule
@pytest.mark.parametrize(
    ("shape", "strided"),
    [
        ((7, 2, 2, 2), lambda x: x.contiguous(memory_format=torch.channels_last)),
        ((4, 5), lambda x: x.T.contiguous().T),
        ((4, 5), lambda x: x.repeat_interleave(2, 1)[:, ::2]),
        ((4, 5), lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)),
    ],
    ids=["channels_last", "by columns", "with gaps", "unaligned"],
)
def test_the_layout_in_memory_makes_no_difference(rule, shape, strided, device):
    plain = rule.on(device, [shape], flatten=True)
    p = torch.nn.Parameter(strided(parameters_of(plain)[0].detach()))
    strides = p.stride()
    opt = run(rule.make([p], flatten=True), range(2))
    opt.load_state_dict(copy.deepcopy(opt.state_dict()))
    run(opt, range(2, 5))

    assert p.stride() == strides
    assert_same_bits(p, parameters_of(run(plain, range(5)))[0])


@every_rule
@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1)], ids=str)
def test_a_single_row_or_column_moves_against_its_gradient(rule, shape, device):
    opt = run(rule.on(device, [shape], weight_decay=0), range(5), torch.abs)

    assert (parameters_of(opt)[0] - parameters(device, [shape])[0]).sum() < 0
