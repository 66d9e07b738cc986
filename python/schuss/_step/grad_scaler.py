"""Works with torch.amp.GradScaler.

The scaler reads `_step_supports_amp_scaling` at each step. If that is false it unscales the gradients, waits
for its overflow flag, and leaves `step` out on an overflow. If it is true it sets `grad_scale` and
`found_inf` on the optimizer, and always calls `step`.

No one answer suits every host: Lightning refuses to clip for an optimizer that says true, and accelerate
takes any call of `step` for an update. Nor does the protocol let an optimizer tell the scaler of an overflow
on another rank. So the answer depends on the caller, and the scaler is taken from the caller's frame.
"""

import inspect
import itertools
import traceback
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler, OptState

from schuss._distributed.collectives import Axis, largest
from schuss._step import in_backward

if TYPE_CHECKING:
    from schuss._step.optimizer import Optimizer

# Enough for the `__getattr__` of a few wrappers between the caller and the optimizer.
_FRAMES = 8


class ScalerCall(NamedTuple):
    """A call of `scaler.step(stepped)`, where `stepped` is the optimizer or a wrapper around it."""

    scaler: GradScaler
    stepped: Any

    @property
    def flags(self) -> dict[torch.device, Tensor]:
        """What `scaler.update()` will read."""
        flags: dict[Any, Tensor] = self.scaler._found_inf_per_device(self.stepped)
        return flags


def supports_amp_scaling(optimizer: "Optimizer") -> bool:
    for frame, _ in itertools.islice(traceback.walk_stack(inspect.currentframe()), _FRAMES):
        if frame.f_code.co_name == "_optimizer_handles_unscaling":  # Lightning, which unscales if it may
            return _has_fp16_gradients(optimizer)
        if frame.f_code.co_name == "step" and isinstance(scaler := frame.f_locals.get("self"), GradScaler):
            return _prepare(optimizer, ScalerCall(scaler, frame.f_locals.get("optimizer", optimizer)))
    return True


def take_inputs(optimizer: "Optimizer") -> tuple[Tensor | None, Tensor | None]:
    """`grad_scale` and `found_inf` for this step, from a scaler or set by hand."""
    call, optimizer._scaler_call = optimizer._scaler_call, None
    attributes = vars(optimizer if call is None else call.stepped)
    grad_scale, found_inf = attributes.get("grad_scale"), attributes.get("found_inf")
    if grad_scale is None and found_inf is None:
        return None, None
    _refuse_in_backward(optimizer)
    if call is not None and (axes := _ranks(optimizer)):
        found_inf = _share_overflow(call, axes)
    return _as_float(grad_scale), _as_float(found_inf)


def _prepare(optimizer: "Optimizer", call: ScalerCall) -> bool:
    """Whether this call takes the fused route. On the other, the ranks agree on an overflow here."""
    _refuse_in_backward(optimizer)
    optimizer._reduce_in_backward.join(optimizer)
    if not optimizer._has_scaled_a_loss and any(group.get("loss_scale") for group in optimizer.param_groups):
        raise ValueError(
            "the step would divide the gradients by 'loss_scale' as well as by the GradScaler's scale, but "
            "optimizer.scale(loss) was never called. Set 'loss_scale' to None, or leave the GradScaler out."
        )
    if "found_inf" in vars(call.stepped):  # left by a step that raised; the scaler would multiply it in
        vars(call.stepped).pop("grad_scale", None)
    fused = _has_fp16_gradients(optimizer)
    if not fused:
        # This takes the place of the scaler's search for infinities, which runs the same kernel with a scale
        # of 1. So it costs nothing, and `.grad` ends up unscaled as with any of torch's optimizers.
        if call.scaler._per_optimizer_states[id(call.stepped)]["stage"] is OptState.READY:
            call.scaler.unscale_(call.stepped)
        fused = not _needs_step_left_out(optimizer, call)
    if fused:
        optimizer._scaler_call = call
    elif axes := _ranks(optimizer):
        _share_overflow(call, axes)
    return fused


def _needs_step_left_out(optimizer: "Optimizer", call: ScalerCall) -> bool:
    """Whether any code but ours would see a call of `step` on an overflow, and take it for an update."""
    has_hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return (
        call.stepped is not optimizer
        or not getattr(inspect.unwrap(optimizer.step), "__module__", "").startswith("schuss.")
        or type(call.scaler)._maybe_opt_step is not GradScaler._maybe_opt_step
        # Often only one rank has a hook, and all ranks must take one route.
        or (bool(has_hooks) and not _ranks(optimizer))
    )


def _has_fp16_gradients(optimizer: "Optimizer") -> bool:
    """`unscale_` refuses them. It goes by the parameters, since a rank may lack some gradients."""
    params = (param for group in optimizer.param_groups for param in group["params"] if param.requires_grad)
    return any((param.grad_dtype or param.dtype) == torch.float16 for param in params if param.is_leaf)


def _refuse_in_backward(optimizer: "Optimizer") -> None:
    if in_backward.wanted(optimizer.param_groups):
        raise ValueError(
            "'in_backward' updates before a GradScaler has checked and unscaled the gradients. Use a "
            "constant 'loss_scale' in the place of the scaler, or leave 'in_backward' out."
        )


def _ranks(optimizer: "Optimizer") -> Sequence[Axis]:
    """Those that take the step together, each of which may have gradients of its own."""
    plan = optimizer._process_groups.rank_plan(optimizer.param_groups, optimizer._rule)
    return () if plan is None else plan.everyone


def _share_overflow(call: ScalerCall, axes: Sequence[Axis]) -> Tensor:
    """Gives every rank's scaler the flag of all ranks, without waiting for the device."""
    scale = call.scaler._get_scale_async()
    assert scale is not None
    own = sum((flag.to(scale.device) for flag in call.flags.values()), scale.new_zeros(1))
    found_inf = largest(own, axes).to(scale.device)
    call.flags.clear()
    call.flags[scale.device] = found_inf
    return found_inf


def _as_float(value: Tensor | float | None) -> Tensor | None:
    if value is None:
        return None
    return (
        value.float() if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float32, device="cpu")
    )
