"""Replaces torch's CUDA kernels by its CPU kernels, which run on the same memory and in stream order.

Like a kernel, a queued operator keeps addresses and not tensors, so it does not keep their memory alive.
"""

import ctypes
import functools
import itertools
import os
import traceback
import warnings
from collections import namedtuple
from numbers import Number

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

Counts = namedtuple("Counts", "launches uploads waits device_waits uploaded_bytes")

_runtime = ctypes.CDLL(os.environ["SCHUSS_EMULATED_GPU"])
_numbers = itertools.count()
_queued = {}

# These launch nothing.
_KEPT = {"empty", "empty_strided", "_efficientzerotensor", "resize_", "set_", "is_set_to", "record_stream"}
_KEPT |= {"_local_scalar_dense", "is_pinned", "_pin_memory"}
_INDEXING = ("index", "index_put_", "_index_put_impl_")


def counts():
    """schuss's launches and uploads so far, and everybody's waits."""
    out = (ctypes.c_size_t * len(Counts._fields))()
    _runtime.emulated_counts(out)
    return Counts(*out)


@ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_size_t)
@torch._disable_dynamo
def _run(number):
    work, captured = _queued[number]
    if not captured:
        del _queued[number]
    try:
        with torch.no_grad(), torch._C._DisableAutocast(), torch._C.DisableTorchFunction():
            work()
    except Exception:  # As on a GPU, the next wait reports a launch failure.
        traceback.print_exc()
        return False
    return True


def _enqueue(work):
    number = next(_numbers)
    _queued[number] = work, torch.cuda.is_current_stream_capturing()
    stream = torch._C._cuda_getCurrentRawStream(0)
    _runtime.emulated_enqueue(ctypes.c_void_p(stream), _run, ctypes.c_size_t(number))


def _laid_out_like(tensor, storage):
    view = torch.empty(0, dtype=tensor.dtype, device=storage.device)
    view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_neg(view, tensor.is_neg())
    return view


def _on_cpu(tensor):
    if not tensor.is_cuda:
        return tensor.clone()  # A launch reads its arguments at once.
    if tensor._is_zerotensor():  # It has no memory.
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
    storage = tensor.untyped_storage()
    cpu = torch.device("cpu")
    return _laid_out_like(
        tensor, torch._C._construct_storage_from_data_pointer(storage.data_ptr(), cpu, storage.nbytes())
    )


def _new_like(tensor, device):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def _copy(targets, sources):
    for target, source in zip(tree_leaves(targets), tree_leaves(sources), strict=True):
        if isinstance(target, torch.Tensor) and target.data_ptr() != source.data_ptr():
            target.copy_(source)


def _with_seed(seed, work):
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return work()


@torch._disable_dynamo
def _launch(op, *args, **kwargs):
    name = op._schema.name.removeprefix("aten::")
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    if name not in _INDEXING and any(tensor.is_cpu and tensor.ndim > 0 for tensor in tensors):
        raise RuntimeError(f"{op} expected all tensors to be on the same device, but found cuda:0 and cpu")

    seed = None
    if torch.Tag.nondeterministic_seeded in op.tags:
        generator = kwargs.pop("generator", None) or torch.cuda.default_generators[0]
        seed = hash((generator.initial_seed(), generator.get_offset())) % 2**32
        generator.set_offset(generator.get_offset() + 4)

    run = op
    declared = (isinstance(argument.type, torch.TensorType) for argument in op._schema.arguments)
    if any(is_tensor and isinstance(given, Number) for is_tensor, given in zip(declared, args, strict=False)):
        run = op.overloadpacket  # A number that torch had wrapped in a tensor needs another overload.

    def on_cpu():
        own_args, own_kwargs = tree_map_only(torch.Tensor, _on_cpu, (args, kwargs))
        call = functools.partial(run, *own_args, **own_kwargs)
        return call if seed is None else functools.partial(_with_seed, seed, call)

    if name.endswith("_"):
        _enqueue(on_cpu())
        return args[0] if op._schema.returns else None

    shapes = {id(tensor): _new_like(tensor, "meta") for tensor in tensors if tensor.is_cuda}
    shape_args, shape_kwargs = tree_map_only(torch.Tensor, lambda t: shapes.get(id(t), t), (args, kwargs))
    try:
        result = run(*shape_args, **shape_kwargs)
    except NotImplementedError:  # The result's shape depends on values, so a GPU waits too.
        torch.cuda.current_stream().synchronize()
        return tree_map_only(torch.Tensor, torch.Tensor.cuda, on_cpu()())

    given = {id(shapes[id(tensor)]): tensor for tensor in tensors if tensor.is_cuda}

    def allocate(shape):
        return given[id(shape)].resize_(shape.shape) if id(shape) in given else _new_like(shape, "cuda")

    result = tree_map_only(torch.Tensor, allocate, result)
    call, targets = on_cpu(), tree_map_only(torch.Tensor, _on_cpu, result)
    _enqueue(lambda: _copy(targets, call()))
    return result


def _replace_kernels():
    library = _replace_kernels.library = torch.library.Library("aten", "IMPL")  # It must stay alive.
    real_copy = torch.library.get_kernel("aten::copy_", "CUDA")

    @torch._disable_dynamo
    def copy_(keys, target, source, non_blocking=False):
        if target.is_cuda and source.is_cuda:
            return _launch(torch.ops.aten.copy_.default, target, source)
        return real_copy.call_boxed(keys, target, source, non_blocking)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Warning only once for all operators")
        library.impl("copy_", copy_, "CUDA", with_keyset=True)
        for qualified in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
            namespace, _, overload = qualified.partition("::")
            name, _, overload = overload.partition(".")
            if namespace != "aten" or name in _KEPT or name == "copy_":
                continue
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            if not op.is_view:
                library.impl(op, functools.partial(_launch, op), "CUDA")


def install():
    """torch calls this when it is imported."""
    torch.cuda._sleep = lambda cycles: None  # Every stream is busy until somebody waits for it.
    for attention in ("flash", "mem_efficient", "cudnn"):  # These have no CPU kernels.
        getattr(torch.backends.cuda, f"enable_{attention}_sdp")(False)
    torch.cuda._lazy_call(_replace_kernels)
