"""A step in a forked child, where OpenMP's threads are gone."""

import torch
from capped import capped

import schuss
from pointwise_rules import parameters, run
from support import snapshot


def digest(opt):
    return {key: value.double().sum().item() for key, value in snapshot(opt).items()}


def large():
    """Large enough for torch to use threads too, as it zeroes the state and copies the strided weight."""
    params = parameters(shapes=[(300_000,), (1000, 200)])
    params[1].data = params[1].data[:, ::2]
    matrices = {"params": parameters(shapes=[(200, 200)]), "rule": "muon", "ns_steps": 1}
    return schuss.AdamW([{"params": params}, matrices], max_grad_norm=1.0)


def test_a_forked_child_steps_saves_and_loads_after_its_parent_has_used_threads():
    def go_on(used, fresh):
        run(fresh, range(1))
        fresh.load_state_dict(run(used, range(1, 2)).state_dict())
        return digest(run(used, range(2, 3))), digest(run(fresh, range(2, 3)))

    expected = go_on(run(large(), range(1)), large())
    torch.set_num_threads(2)
    assert capped(go_on, run(large(), range(1)), large(), seconds=20) == expected
    assert torch.get_num_threads() == 2


def test_a_forked_child_steps_even_if_it_asks_for_threads():
    def step(opt):
        torch.set_num_threads(2)
        opt.step()
        torch.set_num_threads(1)
        return digest(opt)

    def stepped():
        return run(schuss.AdamW(parameters(shapes=[(300_000,)])), range(1))

    expected = step(stepped())
    assert capped(step, stepped(), seconds=20) == expected
