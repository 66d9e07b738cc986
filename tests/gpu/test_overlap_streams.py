"""Gradients that are reduced during backward, on a GPU. Functions with an underscore run on every rank."""

import torch
import torch.distributed as dist

import schuss
from conftest import needs_gpu
from ranks import on_device_ranks
from schuss._distributed import overlap

SHAPES = [(6, 4), (5,), (9, 8), (3, 2)]


def _reduce_from_several_streams():
    """Each parameter's hook runs on a stream of its own, which is kept busy."""
    overlap.SMALLEST_BUCKET_BYTES = 128
    world, rank = dist.get_world_size(), dist.get_rank()
    streams = [torch.cuda.Stream() for _ in SHAPES]
    torch.autograd.graph.set_warn_on_accumulate_grad_stream_mismatch(False)
    for mode in ("overlap", "overlap_and_free"):
        params = [torch.nn.Parameter(torch.zeros(shape).cuda()) for shape in SHAPES]
        patterns = [torch.arange(1.0, 1 + p.numel()).view(p.shape) for p in params]
        inputs = [pattern.cuda() for pattern in patterns]
        opt = schuss.SGD(params, lr=1, reduce_grads=mode)
        main, total = torch.cuda.current_stream(), 0
        for step in range(3):
            for micro_batch in range(2):
                factor, terms = 1 + step + 3 * micro_batch, []
                # In the last step the gradients come in another order, so that some wait for their turn.
                for p, x, stream in list(zip(params, inputs, streams, strict=True))[
                    :: -1 if step == 2 else 1
                ]:
                    stream.wait_stream(main)
                    with torch.cuda.stream(stream):
                        terms.append((p * x).sum() * (factor + 2 * rank))
                        terms[-1].register_hook(lambda _: torch.cuda._sleep(2_000_000))
                    main.wait_stream(stream)
                torch.stack(terms).sum().backward()
                total += factor + world - 1
            opt.step()
            opt.zero_grad()
        assert [p.tolist() for p in params] == [(-total * pattern).tolist() for pattern in patterns], mode


@needs_gpu
def test_gradients_from_several_streams_reach_the_buckets():
    on_device_ranks("cuda", 2, _reduce_from_several_streams)
