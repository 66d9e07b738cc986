"""Gradients that are reduced during backward. Functions with an underscore run on every rank."""

import contextlib
import copy
import warnings
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn import Parameter
from torch.utils.checkpoint import checkpoint

import schuss
from ranks import on_ranks, small_buckets
from schuss._distributed import overlap
from schuss._tools.demo.model import GPT
from support import assert_same_bits, snapshot

KEEP, FREE = MODES = ("overlap", "overlap_and_free")


def windows(*seeds):
    generator = torch.Generator().manual_seed(hash((dist.get_rank(), *seeds)) % 2**32)
    return torch.randint(256, (2, 9), generator=generator)


def gpt(dtype=torch.float32):
    """Its blocks are single layers, since the tests' time goes by the number of tensors."""
    model = GPT(width=20, layers=0)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model.blocks.extend(torch.nn.Linear(20, 20) for _ in range(3))
    return model.to(dtype)


def weights_and_state(opt):
    """This rank's part of them."""
    return {key: getattr(tensor, "_local_tensor", tensor) for key, tensor in snapshot(opt).items()}


def trained(mode, backward, dtype=torch.float32, steps=2, **options):
    """schuss.build's groups list the parameters in another order than backward finds them."""
    model = gpt(dtype)
    opt = schuss.build(model, {"lr": 0.01, "max_grad_norm": 0.5, "reduce_grads": mode, **options})
    for step in range(steps):
        backward(model, opt, step)
        opt.step()
        opt.zero_grad()
    return weights_and_state(opt)


def once(model, opt, step):
    model(windows(step)).backward()


def under_no_sync(model, opt, step):
    with opt.no_sync():
        model(windows(step, 0)).backward()
    model(windows(step, 1)).backward()


def checkpointed(use_reentrant, blocks=(0, 1, 2)):
    def backward(model, opt, step):
        x = model.tokens(windows(step))
        for number in blocks:
            x = checkpoint(model.blocks[number], x, use_reentrant=use_reentrant)
        # The first hook is that of a backward pass within the backward pass.
        checkpoint(lambda x: model.lm_head(model.norm(x)), x, use_reentrant=use_reentrant).std().backward()

    return backward


def skipping_a_block(model, opt, step):
    x = model.blocks[0](model.tokens(windows(step)))
    if step != dist.get_rank():
        x = model.blocks[1](x)
    model.lm_head(model.norm(x)).std().backward()
    dist.barrier()  # as for logging the loss


LOOPS = (once, under_no_sync, checkpointed(False), checkpointed(True))


def _train_like_the_plain_form(product):
    small_buckets()
    cases = [(loop, torch.float32, {}) for loop in LOOPS]
    cases += [
        (under_no_sync, torch.bfloat16, {"state_dtype": "int8"}),
        (once, torch.float32, {"rule": "muon"}),
    ]
    for (loop, dtype, options), mode in product(cases, MODES):
        assert_same_bits(trained(mode, loop, dtype, **options), trained(True, loop, dtype, **options))

    # Where a freed gradient goes in several parts, those are added in another order.
    for loop in (skipping_a_block, checkpointed(True, blocks=(0, 1, 0, 0))):
        expected = trained(True, loop, steps=3, rule="sgd", momentum=0.9)
        assert_same_bits(trained(KEEP, loop, steps=3, rule="sgd", momentum=0.9), expected)
        torch.testing.assert_close(
            trained(FREE, loop, steps=3, rule="sgd", momentum=0.9), expected, rtol=0, atol=1e-7
        )


def test_a_gpt_trains_to_the_bits_of_the_plain_form(product):
    on_ranks(3, _train_like_the_plain_form, product)


@contextlib.contextmanager
def bytes_sent():
    sizes, send = [], dist.all_to_all_single

    def counted(received, table, **options):
        sizes.append(table.nbytes)
        return send(received, table, **options)

    with mock.patch.object(dist, "all_to_all_single", counted):
        yield sizes


def _send_during_backward():
    small_buckets(16)
    for mode in MODES:
        for loop in (*LOOPS, checkpointed(True, blocks=(0, 1, 2, 0))):
            model = gpt()
            opt = schuss.build(model, {"reduce_grads": mode})
            total = 4 * sum(p.numel() for p in model.parameters())
            loop(model, opt, 0)
            opt.step()
            opt.zero_grad()
            with bytes_sent() as sizes:
                so_far = []
                model.tokens.weight.register_hook(lambda _, log=so_far, sizes=sizes: log.append(sum(sizes)))
                loop(model, opt, 1)
                in_backward = sum(sizes)
                opt.step()
            assert total <= in_backward == sum(sizes) < 1.1 * total, "each gradient goes once"
            assert so_far[-1] > 0.9 * (total - model.tokens.weight.nbytes), "and before the last one is there"
            assert not any(so_far[:-1]), "no_sync() sends nothing"


def test_each_gradient_is_sent_once_and_before_backward_ends():
    on_ranks(2, _send_during_backward)


def _hold_few_gradients():
    small_buckets(24)
    model = gpt()
    model.unused = Parameter(torch.ones(3))
    params = list(model.parameters())
    opt = schuss.build(model, {"reduce_grads": FREE})
    seen, held = [], []

    def note(grad):
        held.append(sum(storage().nbytes() for storage in seen if storage() is not None))
        seen.append(weakref.ref(grad.untyped_storage()))

    for p in params:
        p.register_hook(note)
    for step in range(4):
        for micro_batch in range(2):
            x = model.tokens(windows(step, micro_batch))
            for number in (0, 1, 2) if step < 3 else (0, 1):
                x = model.blocks[number](x)
            model.lm_head(model.norm(x)).std().backward()
        opt.step()
        assert all(p.grad is None for p in params)
    assert max(held) <= overlap.bucket_bytes(sum(p.numel() for p in params))


def test_freed_gradients_never_pile_up_even_in_the_first_step_or_behind_unused_ones():
    on_ranks(2, _hold_few_gradients)


def _change_gradients_after_their_hooks():
    small_buckets()

    def changing(change):
        def backward(model, opt, step):
            once(model, opt, step)
            if dist.get_rank() == 1:
                change(model.lm_head.weight)

        return backward

    def discarding(zero_grad):
        def backward(model, opt, step):
            once(model, opt, 10 + step)
            zero_grad(model, opt)
            once(model, opt, step)

        return backward

    def after_an_error(model, opt, step):
        with model.blocks[1].bias.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
            once(model, opt, step)
        opt.zero_grad()
        once(model, opt, step)

    for change in (
        lambda p: p.grad.neg_(),
        lambda p: p.grad.data.neg_(),
        lambda p: p.grad.data[3, 5].mul_(1.001),
        lambda p: setattr(p, "grad", -p.grad),
        lambda p: setattr(p.grad, "data", -p.grad),
        lambda p: setattr(p, "grad", None),
    ):
        assert_same_bits(trained(KEEP, changing(change)), trained(True, changing(change)))
    expected = trained(True, once)
    for loop in (
        discarding(lambda model, opt: model.zero_grad()),
        discarding(lambda model, opt: model.zero_grad(set_to_none=False)),
        discarding(lambda model, opt: opt.zero_grad(set_to_none=False)),
        after_an_error,
    ):
        for mode in MODES:
            assert_same_bits(trained(mode, loop), expected)

    def clipping(model, opt, step):
        once(model, opt, step)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01, foreach=True)

    def unscaling(model, opt, step):
        scaler = torch.amp.GradScaler("cpu")
        scaler.scale(model(windows(step))).backward()
        scaler.unscale_(opt)

    for loop in (clipping, unscaling):
        with pytest.warns(UserWarning, match="sends them again") as caught:
            assert_same_bits(trained(KEEP, loop), trained(True, loop))
        assert len(caught) == 1
        with pytest.raises(RuntimeError, match=r"has sent and freed.*'max_grad_norm', 'loss_scale'"):
            trained(FREE, loop)


def test_gradients_that_change_after_their_hooks_are_sent_again_and_freed_ones_cannot_be_read():
    on_ranks(2, _change_gradients_after_their_hooks)


def _go_through_a_runs_events(folder):
    """A warm-up from 0, an overflow, a refused step, unfreezing, a Hessian, a resume and a copy."""
    small_buckets()
    warnings.filterwarnings("ignore", "schuss skipped a step|schuss: The checkpoint sets lr")

    def run(mode):
        def start():
            model = gpt()
            model.blocks[0].requires_grad_(False)
            recipe = {"rule": "sophiag", "lr": 0, "loss_scale": {"initial": 256}, "reduce_grads": mode}
            return model, schuss.build(model, recipe)

        model, opt = start()
        for step in range(7):
            if step == 3:
                schuss.save_checkpoint(folder / str(mode), model, opt)
                model, opt = start()
                schuss.load_checkpoint(folder / str(mode), model, opt)
            model.blocks[0].requires_grad_(step >= 4)
            if step == 5:
                model, opt = copy.deepcopy((model, opt))
            overflows = (step, dist.get_rank()) == (2, 1)
            opt.scale(model(windows(step)) * (torch.inf if overflows else 1)).backward()
            if step == 1:
                opt.update_hessian()
                opt.param_groups[0]["lr"] = "fast"
                with pytest.raises(ValueError, match="'lr'"):
                    opt.step()
            for group in opt.param_groups:
                group["lr"] = 0.01 * step
            opt.step()
            model.zero_grad()
        assert opt.state[model.tokens.weight]["step"] == 6
        return weights_and_state(opt)

    expected = run(True)
    for mode in MODES:
        assert_same_bits(run(mode), expected)


def test_whatever_happens_in_a_run_leaves_the_bits_of_the_plain_form(tmp_path):
    on_ranks(2, _go_through_a_runs_events, tmp_path)


def _refuse_on_all_ranks():
    rank = dist.get_rank()
    p = Parameter(torch.zeros(4 + rank))
    opt = schuss.SGD([p], reduce_grads=FREE)
    with pytest.raises(ValueError, match=r"the ranks disagree.*\(4,\).*\(5,\)"):
        p.sum().backward()

    p = Parameter(torch.zeros(4))
    opt = schuss.SGD([p], lr=1, reduce_grads=FREE)
    p.sum().backward()
    if rank == 1:
        opt.zero_grad()
    with pytest.raises(ValueError, match=r"only some ranks have dropped .* parameter 0"):
        opt.step()
    opt.zero_grad()
    p.sum().backward()
    opt.step()
    assert p.tolist() == [-1] * 4

    table = torch.nn.Embedding(4, 2, sparse=True)
    opt = schuss.SGD(table.named_parameters(), reduce_grads=FREE)
    with pytest.raises(ValueError, match=r'gradient of parameter "weight" is sparse'):
        table(torch.tensor([1])).sum().backward()


def test_what_cannot_be_reduced_rightly_is_refused_on_all_ranks():
    on_ranks(2, _refuse_on_all_ranks)


@pytest.mark.parametrize("mode", MODES)
def test_the_option_is_checked_and_one_process_steps_as_usual(mode):
    p = Parameter(torch.zeros(2))
    for key in ("main_grad", "capturable", "in_backward"):
        with pytest.raises(ValueError, match=f"'{key}'"):
            schuss.SGD([p], reduce_grads=mode, **{key: True})
    with pytest.raises(ValueError, match="Set 'shard'"):
        schuss.SGD([p], reduce_grads=mode, shard=False)
    with pytest.raises(ValueError, match=f"Did you mean '{mode}'"):
        schuss.SGD([p], reduce_grads=mode + "s")
    for typed, clean in ((mode.title(), mode), ("True", True), ("false", False)):
        assert schuss.SGD([p], reduce_grads=typed).param_groups[0]["reduce_grads"] == clean

    opt = schuss.SGD([p], lr=1, reduce_grads=mode)
    with opt.no_sync():
        p.sum().backward()
    p.sum().backward()
    opt.step()
    assert (p.tolist(), opt.param_groups[0]["shard"]) == ([-2, -2], True)
