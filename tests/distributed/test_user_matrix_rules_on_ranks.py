"""`@schuss.matrix_rule` on several ranks, against one process."""

import pytest
import torch
import torch.distributed as dist

import schuss
import user_matrix_rules  # noqa: F401
from ranks import gpt, on_ranks, spread, take_steps, whole
from saving import load, save
from support import assert_same_bits

CASES = [("sketching", {}), ("two_sided", {"dtype": torch.bfloat16, "state_dtype": "int8"})]
SHAPES_SEEN = []


@schuss.matrix_rule(sketch="signed")
def sketching(g, p, s, t, *, fails_at=0):
    SHAPES_SEEN.append(tuple(g.shape))
    if t == fails_at and g.shape == (160, 40):
        raise ArithmeticError("no inverse")
    new = g @ torch.randn(g.shape[1], 2)
    s.sketch = new if t == 1 else s.sketch + new
    return g * s.sketch.tanh().mean(1, keepdim=True)


def build(kind, rule, dtype=torch.float32, **options):
    model = gpt(dtype)
    options |= spread(model, kind)
    return model, schuss.build(model, {"rule": rule, "lr": 0.01, "weight_decay": 0.1}, **options)


def everything(model, opt):
    state = opt.full_state_dict()["state"]
    found = {f"{index}.{key}": entry for index, entries in state.items() for key, entry in entries.items()}
    return found | {name: whole(p) for name, p in model.named_parameters()}


def _trains_and_reshards(folder, kinds, cases=CASES):
    for rule, options in cases:
        alone = build("one", rule, **options)
        SHAPES_SEEN.clear()
        take_steps(alone[1], range(len(kinds)))
        calls, previous = sorted(SHAPES_SEEN), None
        SHAPES_SEEN.clear()
        for step, kind in enumerate(kinds):
            model, opt = build(kind, rule, **options)
            if previous is not None:
                schuss.save_checkpoint(folder / rule, *previous)
                in_steps = len(SHAPES_SEEN)
                schuss.load_checkpoint(folder / rule, model, opt)
                del SHAPES_SEEN[in_steps:]  # A load calls the function to check the state's shapes.
            take_steps(opt, [step])
            previous = model, opt
        everyone = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, SHAPES_SEEN)

        # Under tensor parallelism, a matrix that it does not cut has an owner in each data-parallel mesh.
        assert "fsdp+tp" in kinds or sorted(shape for own in everyone for shape in own) == calls
        assert_same_bits(everything(*previous), everything(*alone))


def _resumes_through_torch(folder):
    (model, opt), (new_model, new) = build("fsdp", "two_sided"), build("fsdp", "two_sided")
    take_steps(opt, range(3))
    save("torch", folder, model, opt)
    load("torch", folder, new_model, new)
    for each in (opt, new):
        take_steps(each, range(3, 5))
    assert_same_bits(everything(new_model, new), everything(model, opt))


def _all_raise_and_go_on():
    runs = [build(kind, "sketching", fails_at=2) for kind in ("one", "zero", "fsdp")]
    for _, opt in runs:
        take_steps(opt, [0])
        with pytest.raises(
            (ArithmeticError, RuntimeError), match=r"on_ranks.py:\d+: .*mlp.0.weight.*no inverse"
        ):
            take_steps(opt, [1])
        take_steps(opt, [2])
    for sharded in runs[1:]:
        assert_same_bits(everything(*sharded), everything(*runs[0]))


def _different_rules_all_raise():
    gain = 1 + dist.get_rank()

    @schuss.matrix_rule
    def scaled(g, p, s, t):
        return gain * g

    with pytest.raises(ValueError, match=r"ranks disagree.*scaled"):
        take_steps(build("fsdp", "scaled")[1], [0])


def _replicas_and_other_drivers():
    """Gradients come from a backward pass, which is the same on all ranks."""
    tokens, found = torch.arange(8).view(1, 8), []
    for kind, options in (
        ("one", {}),
        ("ddp", {}),
        ("fsdp", {"in_backward": True}),
        ("zero", {"offload": True}),
    ):
        model = gpt()
        model.gain.requires_grad_(False)
        options |= spread(model, kind)
        wrapper = torch.nn.parallel.DistributedDataParallel(model) if kind == "ddp" else model
        opt = schuss.build(wrapper, {"rule": "sketching", "lr": 0.01}, **options)
        torch.manual_seed(dist.get_rank())
        for _ in range(2):
            wrapper(tokens).square().mean().backward()
            opt.step()
            opt.zero_grad()
        found.append(everything(model, opt))
    for other in found[1:]:
        assert_same_bits(other, found[0])


def _on_two(folder):
    _trains_and_reshards(folder, ("fsdp", "zero"), CASES[:1])
    _all_raise_and_go_on()
    _different_rules_all_raise()


def test_owners_run_the_function_and_checkpoints_move_its_state(tmp_path):
    on_ranks(2, _on_two, tmp_path)


def _further_ways(folder):
    _resumes_through_torch(folder)
    _replicas_and_other_drivers()


@pytest.mark.slow
def test_with_torchs_checkpoints_ddp_in_backward_and_offload(tmp_path):
    on_ranks(2, _further_ways, tmp_path)


@pytest.mark.slow
def test_on_meshes_of_two_dimensions(tmp_path):
    on_ranks(4, _trains_and_reshards, tmp_path, ("hsdp", "fsdp+tp", "zero"))
