"""averaged_weight and averaged_weights() in one process."""

import copy
import pickle

import pytest
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import schuss
from checkpoints.runs import layer, train
from schuss._step import offload
from support import assert_same_bits, give_gradients, parameters_of, snapshot


@pytest.mark.parametrize("offloaded", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_the_block_holds_torchs_average_and_gives_the_exact_weights_back(
    dtype, offloaded, device, monkeypatch
):
    monkeypatch.setattr(offload, "is_remote", lambda tensor: True)
    model = layer(dtype).to(device)
    twin = copy.deepcopy(model).float().cpu()
    opt = schuss.AdamW(model.parameters(), lr=0.01, ema_decay=0.75, offload=offloaded)
    theirs, average = (
        torch.optim.AdamW(twin.parameters(), lr=0.01),
        AveragedModel(twin, multi_avg_fn=get_ema_multi_avg_fn(0.75)),
    )
    average.update_parameters(twin)
    for _ in range(3):
        give_gradients(list(model.parameters()), list(twin.parameters()))
        opt.step()
        theirs.step()
        average.update_parameters(twin)
    before, master = snapshot(opt), opt.master_weight(model.weight)

    def evaluate_and_fail():
        with opt.averaged_weights():
            with opt.averaged_weights():
                pass
            for p, expected in zip(model.parameters(), average.parameters(), strict=True):
                torch.testing.assert_close(opt.averaged_weight(p), expected.detach().to(device))
                assert_same_bits(p, opt.averaged_weight(p).to(dtype))
            assert_same_bits(opt.master_weight(model.weight), master)
            opt.averaged_weight(model.weight).zero_()
            torch.nn.init.zeros_(model.bias)
            raise KeyError

    with pytest.raises(KeyError):
        evaluate_and_fail()
    assert_same_bits(snapshot(opt), before)
    opt.step()


def test_a_parameter_that_has_not_stepped_has_its_master_weight_as_its_average():
    model = layer(torch.bfloat16)
    opt = schuss.AdamW(model.parameters(), ema_decay=0.5)
    assert_same_bits(opt.averaged_weight(model.bias), model.bias.float())
    opt.set_master_weight(model.bias, value := torch.randn(64))
    give_gradients([model.weight])
    opt.step()
    assert_same_bits(opt.averaged_weight(model.bias), value)
    bias = model.bias.clone()
    with opt.averaged_weights():
        assert_same_bits(model.bias, bias)


def test_a_group_without_the_option_keeps_its_weights_and_has_no_average():
    model = layer()
    groups = [{"params": [model.weight], "ema_decay": 0.5}, {"params": [model.bias]}]
    opt = train(schuss.AdamW(groups), range(2))
    weight, bias = model.weight.clone(), model.bias.clone()
    with opt.averaged_weights():
        assert model.bias.equal(bias)
        assert not model.weight.equal(weight)
    with pytest.raises(ValueError, match=r"parameter 1 has no average.*'ema_decay'"):
        opt.averaged_weight(model.bias)
    with pytest.raises(ValueError, match="'ema_decay'"), schuss.AdamW([model.bias]).averaged_weights():
        pass


def test_whatever_would_take_the_averages_for_the_trained_weights_is_refused(tmp_path):
    model = layer()
    opt = schuss.AdamWScheduleFree(model.parameters(), ema_decay=0.5, in_backward=True)
    opt.train()
    saved = copy.deepcopy(train(opt, range(2)).state_dict())
    schuss.save_checkpoint(tmp_path, model, opt)
    before = snapshot(opt)
    with opt.averaged_weights():
        for call in (
            *(opt.step, opt.eval, opt.state_dict),
            lambda: model(torch.ones(64)).sum().backward(),
            lambda: copy.deepcopy(opt),
            lambda: opt.load_state_dict(saved),
            lambda: schuss.save_checkpoint(tmp_path, model, opt),
            lambda: schuss.load_checkpoint(tmp_path, model, opt),
            lambda: opt.set_master_weight(model.bias, torch.ones(64)),
        ):
            with pytest.raises(RuntimeError, match=r"inside `with averaged_weights\(\):`"):
                call()
    assert_same_bits(snapshot(opt), before)
    model(torch.ones(64)).sum().backward()
    with pytest.raises(RuntimeError, match="has begun a step"), opt.averaged_weights():
        pass


def test_autocast_does_not_keep_the_other_weights_and_a_pickle_has_the_average():
    model, x = layer(), torch.randn(64)
    opt = train(schuss.AdamW(model.parameters(), lr=0.1, ema_decay=0.9), range(2))
    with torch.autocast("cpu"):
        trained = model(x)
        with opt.averaged_weights():
            assert not model(x).equal(trained)
        assert model(x).equal(trained)
    twin = pickle.loads(pickle.dumps(opt))
    with twin.averaged_weights():
        assert_same_bits(parameters_of(twin)[0], opt.averaged_weight(model.weight))
