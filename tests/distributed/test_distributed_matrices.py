"""Each matrix has one owner among the ranks. Functions with an underscore run on every rank."""

import copy
import itertools
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from matrix_ranks import COLUMNS, MESHES, ROWS, RULES, everywhere, layers, run, take_exact_steps
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

import schuss
from ranks import (
    assert_same_on_all_ranks,
    everything,
    from_all_ranks,
    give_gradients,
    gpt,
    on_ranks,
    spread,
    take_steps,
)
from schuss._distributed.courier import MeshCourier
from support import assert_same_bits, parameters_of

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is .* uninitialized")


CLIPPED = {"max_grad_norm": 1.0, "metrics_every": 1, "skip_nonfinite": True, "weight_decay": 0.1}
CLIPPED |= {"dtype": torch.bfloat16, "master": "fp32"}


def _follow_one_process(kinds, rules, device="cpu", product=itertools.product):
    for rule, (kind, options) in product(rules, [(kinds[0], {}), *((kind, CLIPPED) for kind in kinds)]):
        (_, one), (_, many) = (run(way, rule, device=device, **options) for way in ("one", kind))
        for opt in (one, many):
            take_exact_steps(opt, range(4), spoilt=1 if options else None)
        found, holders = everywhere(many)
        torch.testing.assert_close(found, everything(one), msg=f"{rule}, {kind}: {{}}".format)
        if options:
            assert many.metrics() == pytest.approx(one.metrics(), rel=1e-5, abs=1e-7)
        owned = {"normuon": "variance_neuron", "dion": "momentum", "shampoo": "filtered_grad"}
        key = {**owned, "dion2": "momentum", "soap": "exp_avg", "muon": None}.get(rule, "projector_right")
        assert key is None or holders[f"tall/{key}"] == 1


def _follow_one_process_on_a_gpt(kinds, product):
    for kind, rule in product(kinds, ("muon", "galore_adafactor")):
        models = gpt(), gpt()
        spread(models[1], kind)
        options = {"rule": rule, "lr": 0.01, "max_grad_norm": 1.0, **RULES[rule]}
        one, many = (schuss.build(model, **options) for model in models)
        for opt in (one, many):
            take_exact_steps(opt, range(2))
        torch.testing.assert_close(everywhere(many)[0], everything(one))


def _follow_on_3_ranks(product):
    _follow_one_process(["zero", "line"], RULES, product=product)
    _follow_one_process(["reduce", "copies"], ["normuon"])
    _follow_one_process_on_a_gpt(["fsdp"], product)


def _follow_on_4_ranks(product):
    _follow_one_process(["square"], RULES, product=product)
    _follow_one_process_on_a_gpt(["hsdp", "fsdp+tp"], product)


@pytest.mark.parametrize(("world", "follow"), [(3, _follow_on_3_ranks), (4, _follow_on_4_ranks)])
def test_every_matrix_rule_follows_one_process_however_the_matrices_are_cut(world, follow, product):
    on_ranks(world, follow, product)


def test_a_single_rank_owns_everything_on_the_back_end_of_the_device(device):
    on_ranks(
        1,
        _follow_one_process,
        ["zero"],
        ["muon", "soap"],
        device,
        backend="nccl" if device == "cuda" else "gloo",
    )


class Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if "c10d" in operator.namespace:
            self.names.append(operator.name())
        return operator(*args, **(kwargs or {}))


def step_watched(opt):
    """Takes a step. Returns the shapes that this rank has worked on, and its collectives."""
    give_gradients(opt, 0)
    with (
        mock.patch.object(MeshCourier, "gather", autospec=True, side_effect=MeshCourier.gather) as gather,
        Collectives() as collectives,
    ):
        opt.step()
    parcels = [parcel for call in gather.call_args_list for parcel in call.args[1]]
    shapes = sorted(tuple(whole.shape) for _, _, whole in parcels if whole is not None)
    return shapes, collectives.names


def numbered(shapes):
    return {f"m{number}": shape for number, shape in enumerate(shapes)}


def _share_the_work():
    # In this order, dealing in turn would give one rank all the large ones.
    shapes = numbered([(32, 32), (4, 4), (4, 4), (4, 4)] * 4)
    for kind in ("zero", "square"):
        _, opt = run(kind, "dion", shapes, rank_fraction=1.0)
        assert step_watched(opt)[0] == [(4, 4)] * 3 + [(32, 32)]
        held = [state for state in opt.state.values() if "Q" in state]
        assert sum(state["momentum"].numel() + state["Q"].numel() for state in held) == 2 * (1024 + 3 * 16)
        assert [state["step"] for state in opt.state.values()] == [1] * 17

    # Frozen matrices are no work, however large.
    model, opt = run("zero", "muon", numbered([(64, 64)] * 3 + [(4, 4)] * 4))
    for name in ("m0", "m1", "m2"):
        model[name].requires_grad_(False)
    assert step_watched(opt)[0].count((4, 4)) == 1


def _count_collectives():
    with mock.patch.dict(MESHES, line=((4,), [[ROWS], [COLUMNS]]), square=((2, 2), [[ROWS, COLUMNS]])):
        for kind, dimensions in (("zero", 1), ("line", 1), ("square", 2)):
            found = []
            for matrices in (4, 19):
                _, opt = run(kind, "muon", numbered([(6, 6)] * matrices))
                take_steps(opt, [0])
                found.append(step_watched(opt)[1])
            assert found[0] == found[1]
            assert sum("alltoall" in name for name in found[0]) == 2 * dimensions, found[0]


def _keep_owners():
    shapes = numbered([(8, 8), (12, 8), (6, 6), (16, 4), (5, 5)])

    def grown(kind, steps):
        _, opt = run(kind, "shampoo", shapes)
        take_steps(opt, steps)
        opt.add_param_group({"params": list(layers("one", {"late": (24, 24), "later": (9, 9)}).items())})
        return opt

    one, many = (grown(kind, range(2)) for kind in ("one", "zero"))
    for opt in (one, many):
        take_steps(opt, [2])
    resumed = grown("zero", [])
    resumed.load_state_dict(copy.deepcopy(many.state_dict()))
    for p, q in zip(parameters_of(resumed), parameters_of(many), strict=True):
        p.data.copy_(q)
    for opt in (one, many, resumed):
        opt.param_groups[0]["precondition_frequency"] = 1
        opt.param_groups[2]["precondition_frequency"] = 1000
        parameters_of(opt)[1].requires_grad_(False)
    twin = copy.deepcopy(many)
    for opt in (one, many, resumed, twin):
        take_steps(opt, range(3, 5))
    for opt in (many, resumed, twin):
        assert_same_bits(everywhere(opt)[0], everything(one))

    many.param_groups[0]["shard"] = False
    with pytest.raises(ValueError, match="group 0 no longer has 'shard'"):
        take_steps(many, [5])


def _shard_late():
    (_, one), (_, many) = (run("one", "soap") for _ in range(2))
    for opt in (one, many):
        take_steps(opt, range(2))
    many.param_groups[0]["shard"] = True
    for opt in (one, many):
        take_steps(opt, [2])
    found, holders = everywhere(many)
    assert_same_bits(found, everything(one))
    assert (holders["tall/exp_avg"], holders["stack/exp_avg"]) == (1, 4)


def _leave_the_owner_without_a_gradient():
    """Its part counts as zeros and stays as it is, as under any rule."""
    (reference, one), (model, many) = (run(kind, "dion", {"tall": (8, 3)}) for kind in ("one", "zero"))
    first = model["tall"].detach().clone()
    for opt in (one, many):
        give_gradients(opt, 0)
    reference["tall"].grad[:2] = 0
    if dist.get_rank() == 0:
        model["tall"].grad = None
    for opt in (one, many):
        opt.step()
    torch.testing.assert_close(model["tall"], torch.cat([first[:2], reference["tall"][2:]]))
    assert many.state[model["tall"]]["step"] == 1


def _disagree():
    is_odd = dist.get_rank() == 3
    for kind, rule, key, values in (
        ("zero", "muon", "ns_steps", (5, 3)),
        ("square", "galore_adamw", "rank", (3, 2)),
    ):
        _, opt = run(kind, rule, **{key: values[is_odd]})
        before = everything(opt)
        with pytest.raises(
            ValueError, match=f'{key}={values[0]} for parameter "row" where rank 3 has {key}='
        ):
            take_steps(opt, [0])
        assert_same_bits(everything(opt), before)


def _own():
    _share_the_work()
    _count_collectives()
    _keep_owners()
    _shard_late()
    _leave_the_owner_without_a_gradient()
    _disagree()


def test_owners_share_work_and_state_evenly_in_few_collectives_and_keep_their_matrices():
    on_ranks(4, _own)


def _train_under_ddp():
    rank, world = dist.get_rank(), dist.get_world_size()
    for rule in ("muon", "dion"):
        reference, model = gpt(), DistributedDataParallel(gpt(), find_unused_parameters=True)
        one, many = (schuss.build(m, rule=rule, max_grad_norm=1.0, **RULES[rule]) for m in (reference, model))
        for step in range(2):
            batch = torch.randint(256, (6, 9), generator=torch.Generator().manual_seed(step))
            model(batch.chunk(world)[rank]).backward()
            for p, q in zip(reference.parameters(), model.parameters(), strict=True):
                p.grad = q.grad
            for opt in (one, many):
                opt.step()
            many.zero_grad()
        assert_same_on_all_ranks(everything(many))
        (torch.testing.assert_close if rule == "muon" else assert_same_bits)(
            everything(many), everything(one)
        )
        # Each rank's state dict is whole, and taking it needs no other rank.
        if rank == 1:
            for saved in (
                many.state_dict(),
                many.full_state_dict(),
                pickle.loads(pickle.dumps(many)).state_dict(),
            ):
                torch.testing.assert_close(saved["state"], one.state_dict()["state"])

        worked_on = from_all_ranks(step_watched(many)[0])
        shared = [[(40, 40), (120, 40)], [(40, 160)], [(160, 40)]]
        assert sorted(worked_on) == (shared if rule == "muon" else [[]] * 3), worked_on

    # What DDP leaves alone is each rank's own, and one matrix among many ranks is not padded.
    model = layers("one", {"shared": (6, 6), "expert": (6, 6)})
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["expert"])
    many, one = (
        schuss.build(m, rule="muon", **RULES["muon"])
        for m in (DistributedDataParallel(model), layers("one", {"shared": (6, 6), "expert": (6, 6)}))
    )
    for opt in (one, many):
        give_gradients(opt, 0)
        named = dict(zip(opt.param_groups[0]["param_names"], parameters_of(opt), strict=True))
        named["expert"].grad += rank
        opt.step()
    torch.testing.assert_close(everything(many), everything(one))


def test_under_ddp_muon_shares_its_work_and_every_rank_keeps_all_state():
    on_ranks(3, _train_under_ddp)
