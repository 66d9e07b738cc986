"""What a rank knows of a gradient that it sends during backward, whether it then keeps it or frees it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from schuss._distributed import buckets
from schuss._distributed.rank_plan import PlacedParameter
from schuss._distributed.reduction import checked, cut_first, new_mean, reduction_of
from schuss._step import fingerprints
from schuss._step.gradient_hooks import GradientVersion

aten = torch.ops.aten


class SentGradient(ABC):
    """One parameter's, for as long as the same parameters are reduced in the same way."""

    fingerprint: fingerprints.Fingerprint | None = None  # of a `.grad` that was sent and is still there

    def __init__(self, placed: PlacedParameter) -> None:
        assert placed.sharers is not None
        self.placed, self.param, self.sharers = placed, placed.param, placed.sharers
        self.shape = cut_first(placed.param, placed).shape

    @abstractmethod
    def is_present(self) -> bool:
        """Whether `.grad` would be a tensor if nothing had been sent."""

    @abstractmethod
    def is_outdated(self) -> bool:
        """Whether this rank has anything that the mean lacks, as far as shows without the fingerprint."""

    @abstractmethod
    def was_sent(self) -> bool: ...

    def terms(self) -> int:
        """How many reductions have been added up in the mean."""
        return 0

    @abstractmethod
    def take(self) -> buckets.Reduction:
        """What to send now. All ranks call it alike."""

    @abstractmethod
    def mean(self) -> Tensor: ...

    @abstractmethod
    def release(self) -> None:
        """The step has used the mean."""


def outdated(gradients: Iterable[SentGradient]) -> set[SentGradient]:
    """With fingerprints to compare, it waits for the device."""
    found, doubtful, before, now = set(), [], [], []
    for gradient in gradients:
        if gradient.is_outdated():
            found.add(gradient)
        elif gradient.fingerprint is not None and gradient.param.grad is not None:
            doubtful.append(gradient)
            before.append(gradient.fingerprint)
            now.append(gradient.param.grad.detach())
    same = fingerprints.unchanged(before, now)
    return found | {gradient for gradient, is_same in zip(doubtful, same, strict=True) if not is_same}


class KeptGradient(SentGradient):
    """`.grad` stays this rank's own, so each reduction replaces the last."""

    _mean: Tensor | None = None
    _version: GradientVersion | None = None  # None if zeros were sent, or nothing

    def is_present(self) -> bool:
        return self.param.grad is not None

    def is_outdated(self) -> bool:
        grad = checked(self.param.grad, self.placed)
        return grad is not None if self._version is None else not self._version.matches(grad)

    def was_sent(self) -> bool:
        return self._mean is not None

    def take(self) -> buckets.Reduction:
        grad = checked(self.param.grad, self.placed)
        if self._mean is None:
            self._mean = new_mean(self.placed)
        self._version = self.fingerprint = None
        if grad is not None:
            self._version = GradientVersion(grad)
            self.fingerprint = fingerprints.take(grad.detach()) if fingerprints.can_take(grad) else None
        return reduction_of(self.placed, grad, self._mean)

    def mean(self) -> Tensor:
        assert self._mean is not None
        return self._mean

    def release(self) -> None:
        self._mean = self._version = self.fingerprint = None


class FreedGradientTensor(Tensor):
    """Takes the place of a freed gradient as `.grad`, and owns this rank's part of the mean.

    So `zero_grad` of a module drops that too, and code that reads gradients raises rather than finds none.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    own_mean: Tensor | None = None
    terms = 0
    unsent: Tensor | None = None  # what autograd has added since
    is_present = False
    described: str

    @staticmethod
    def __new__(cls, placed: PlacedParameter) -> "FreedGradientTensor":
        param = placed.param
        dtype = param.grad_dtype or param.dtype
        self: FreedGradientTensor = Tensor._make_wrapper_subclass(
            cls, param.shape, dtype=dtype, device=param.device
        )
        self.described = placed.name
        return self

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<the freed gradient of {self.described}>"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        first = args[0]
        if func is aten.add_.Tensor and isinstance(first, cls) and not kwargs and _is_like(args[1], first):
            # Autograd may go on using the tensor that it adds.
            first.unsent = args[1].clone() if first.unsent is None else first.unsent.add_(args[1])
            first.is_present = True
            return first
        if func is aten.zero_.default:
            first.own_mean, first.terms, first.unsent = None, 0, None
            return first
        if func is aten._foreach_zero_.default:
            for grad in first:
                grad.zero_()
            return None
        raise RuntimeError(
            f"{func} needs a gradient that reduce_grads='overlap_and_free' has sent and freed. Use the "
            "optimizer's 'max_grad_norm', 'loss_scale' and metrics() in the place of clip_grad_norm_, a "
            "GradScaler and norms of your own, or keep the gradients with reduce_grads='overlap'."
        )


def _is_like(addend: object, grad: Tensor) -> bool:
    return isinstance(addend, Tensor) and (addend.shape, addend.dtype) == (grad.shape, grad.dtype)


class FreedGradient(SentGradient):
    """Each reduction takes what autograd has found since the last, and adds to the mean."""

    def _freed(self) -> FreedGradientTensor | None:
        grad = self.param.grad
        return grad if isinstance(grad, FreedGradientTensor) else None

    def _unsent(self) -> Tensor | None:
        freed = self._freed()
        return checked(self.param.grad if freed is None else freed.unsent, self.placed)

    def is_present(self) -> bool:
        freed = self._freed()
        return self.param.grad is not None if freed is None else freed.is_present

    def is_outdated(self) -> bool:
        return self._unsent() is not None

    def was_sent(self) -> bool:
        return self.terms() > 0

    def terms(self) -> int:
        freed = self._freed()
        return 0 if freed is None else freed.terms

    def take(self) -> buckets.Reduction:
        grad, freed = self._unsent(), self._freed()
        if freed is None:
            freed = self.param.grad = FreedGradientTensor(self.placed)
            freed.is_present = grad is not None
        if freed.own_mean is None:
            freed.own_mean = new_mean(self.placed)
        freed.unsent, freed.terms = None, freed.terms + 1
        return reduction_of(self.placed, grad, freed.own_mean, accumulates=freed.terms > 1)

    def mean(self) -> Tensor:
        freed = self._freed()
        return new_mean(self.placed).zero_() if freed is None or freed.own_mean is None else freed.own_mean

    def release(self) -> None:
        self.param.grad = None
