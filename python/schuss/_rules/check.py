"""`schuss.check_rule`: a compiled rule against its own function in float64."""

from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from schuss._rules.signature import Signature
from schuss._rules.user_pointwise import traced
from schuss._step.optimizer import Optimizer
from schuss._tracer.header import Access

Tensors = dict[str, Tensor]  # "the weight", and each state by its name

_WEIGHT = "the weight"
_STEPS = 4
# Less than a vector, around a tile, rows with a partial block of 8-bit codes, and more than one chunk.
_SHAPES = ((1,), (7,), (255,), (3, 5, 17), (16, 256), (9, 515), (65539,))


class _Format(NamedTuple):
    dtype: torch.dtype
    master: str
    state_dtype: str
    weight_bytes: float
    weight_rounding: float  # relative
    state_bytes: float
    state_rounding: float


_FORMATS = (
    _Format(torch.float32, "auto", "fp32", 4, 0, 4, 0),
    _Format(torch.bfloat16, "split", "fp32", 4, 0, 4, 0),
    _Format(torch.float16, "fp32", "bf16", 6, 0, 2, 2**-7),
    _Format(torch.bfloat16, "split8", "int8", 3, 2**-15, 1 + 4 / 256, 2**-3 + 2**-6),
)


def check_rule(
    function: Callable[..., Any], /, *, device: torch.device | str = "cpu", **options: Any
) -> None:
    """Compares the compiled rule with `function` run in float64, and prints its passes and memory traffic.

    Each step starts from the compiled rule's own weights and state, so errors do not add up. A difference
    beyond what rounding explains raises an AssertionError.

    Args:
        function: One that has `@schuss.rule`.
        device: Where the compiled rule runs.
        **options: Values for the function's options, `lr` and `weight_decay`.
    """
    if function not in traced:
        raise TypeError(f"check_rule takes a function that has @schuss.rule, but got {function!r}.")
    signature, header = traced[function]
    known = {"lr", "weight_decay", *(option.name for option in signature.options)}
    if unknown := sorted(options.keys() - known):
        raise TypeError(
            f"'{unknown[0]}' is not an option of '{signature.name}'. Choose from {sorted(known)}."
        )
    options = {"lr": 0.1, "weight_decay": 0.1, **options}
    lines = [f"{signature.name}: {len(header.passes)} pass{'es' if len(header.passes) > 1 else ''}"]
    for format in _FORMATS:
        _check_format(function, signature, format, torch.device(device), options)
        lines.append(
            f"  {_describe(format)}: {_traffic(header.passes, signature, format):.1f} bytes per element, "
            "agrees with float64"
        )
    print("\n".join(lines))


def _describe(format: _Format) -> str:
    master = "" if format.master == "auto" else f" with master={format.master!r}"
    return f"{str(format.dtype).removeprefix('torch.')} weights{master}, {format.state_dtype} state"


def _traffic(passes: list[Access], signature: Signature, format: _Format) -> float:
    """What a step reads and writes, without the sweep that clipping adds."""
    sizes = [format.weight_bytes]
    sizes += [4 if kind == "weight" else format.state_bytes for kind in signature.fields.values()]
    return sum(
        access.grad * format.dtype.itemsize
        + sum(size * ((access.reads >> i & 1) + 2 * (access.writes >> i & 1)) for i, size in enumerate(sizes))
        for access in passes
    )


def _check_format(
    function: Callable[..., Any],
    signature: Signature,
    format: _Format,
    device: torch.device,
    options: Mapping[str, Any],
) -> None:
    generator = torch.Generator().manual_seed(0)

    def draw(shape: tuple[int, ...]) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(
            device, format.dtype
        )

    params = [draw(shape).requires_grad_() for shape in _SHAPES]
    optimizer = Optimizer(
        params, signature.name, master=format.master, state_dtype=format.state_dtype, **options
    )
    group = optimizer.param_groups[0]
    names = (*signature.engine_options, *(option.name for option in signature.options))

    def eager(grad: Tensor, before: Tensors, step: int) -> Tensors:
        state = SimpleNamespace(**{name: before[name].clone() for name in signature.fields})
        weight = before[_WEIGHT]
        direction = function(grad.clone(), weight.clone(), state, step, **{key: group[key] for key in names})
        after = {_WEIGHT: weight * (1 - group["lr"] * group["weight_decay"]) - group["lr"] * direction}
        return after | {name: torch.zeros_like(weight) + value for name, value in vars(state).items()}

    def read() -> list[Tensors]:
        saved = optimizer.plain_state_dict()["state"]
        weights = [optimizer.master_weight(param).cpu() for param in params]
        return [
            {_WEIGHT: weight}
            | {
                name: saved[i][name] if i in saved else weight * (kind == "weight")
                for name, kind in signature.fields.items()
            }
            for i, weight in enumerate(weights)
        ]

    before = read()
    for step in range(1, _STEPS + 1):
        grads = [draw(shape) for shape in _SHAPES]
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad
        optimizer.step()
        after = read()
        for param, grad, old, new in zip(params, grads, before, after, strict=True):
            expected, slack = _reference(eager, grad.cpu(), old, step, generator)
            for name, kind in {_WEIGHT: "", **signature.fields}.items():
                where = (
                    f"{signature.origin}: in the rule '{signature.name}', at step {step} of a tensor of "
                    f"shape {tuple(param.shape)} with {_describe(format)}, {repr(name) if kind else name}"
                )
                is_narrow = kind != "" and optimizer.state[param][name].dtype != torch.float32
                rounding = format.state_rounding if is_narrow else format.weight_rounding * (kind == "")
                _compare(where, kind, new[name], expected[name], slack[name], rounding)
        before = after


def _reference(
    eager: Callable[[Tensor, Tensors, int], Tensors],
    grad: Tensor,
    before: Tensors,
    step: int,
    generator: torch.Generator,
) -> tuple[Tensors, Tensors]:
    """The results in float64, and how far rounding may move each element.

    That is measured: by running in float32, and by moving each input a few float32 roundings either way. So
    an element that cancels, or lies at the jump of a `sign` or a `where`, gets the room that it needs, and no
    other does.
    """
    inputs = {"the gradient": grad.double(), **{name: value.double() for name, value in before.items()}}

    def run(changed: Tensors) -> Tensors:
        return eager(changed["the gradient"], changed, step)

    expected = run(inputs)
    others = [run({name: value.float() for name, value in inputs.items()})]
    for _ in range(3):
        noise = {
            name: 2**-21 * torch.randn(value.shape, generator=generator, dtype=torch.float64, device="cpu")
            for name, value in inputs.items()
        }
        others += [
            run({name: x * (1 + sign * noise[name]) for name, x in inputs.items()}) for sign in (1, -1)
        ]
    slack = {}
    for name, value in expected.items():
        moved = torch.stack([(other[name] - value).abs() for other in others]).nan_to_num(torch.inf).amax(0)
        slack[name] = 8 * moved + 2**-20 * (value.abs() + value.abs().median())
    return expected, slack


def _compare(where: str, kind: str, actual: Tensor, expected: Tensor, slack: Tensor, rounding: float) -> None:
    if not expected.isfinite().all():
        raise AssertionError(
            f"{where} is not finite when the function runs in float64. Guard its divisions, roots and "
            "logarithms."
        )
    if kind == "nonnegative" and (expected < -slack).any():
        raise AssertionError(
            f'{where} becomes negative, which 8-bit state would lose. Declare it as "signed".'
        )
    if rounding > 2**-3:  # 8-bit codes reach down to 15 octaves below the largest value of their block.
        slack = slack + expected.abs().amax() * 2**-14
    excess = ((actual - expected).abs() - slack - rounding * expected.abs()).nan_to_num(torch.inf).flatten()
    if excess.max() > 0:
        worst = int(excess.argmax())
        raise AssertionError(
            f"{where} has {actual.flatten()[worst]:.9g} in element {worst}, but the function gives "
            f"{expected.flatten()[worst]:.9g} in float64. Look for something that it reads from outside, "
            "which was fixed when it was traced."
        )
