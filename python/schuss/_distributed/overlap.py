"""Reduces gradients during backward, with the same collectives on all ranks, whatever their hooks do.

Ranks may differ in which gradients they get, in what order and how often, and in how many backward passes
they run. So the traffic is a series of rounds, each opened by an all-reduce of the ranks' `_Status`:

- If a rank is in backward, the round is *full*: every gradient goes, in the order of the earlier steps, and
  zeros for a missing one. That rank knows as much, so it does not wait for the answer.
- Otherwise, and in the first step, which has no order yet, only what is outdated on some rank goes.

A rank that is further on than another joins that one's rounds until it has caught up.
"""

import itertools
import warnings
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from schuss._distributed import agreement, buckets
from schuss._distributed.collectives import Axis
from schuss._distributed.rank_plan import PlacedParameter, RankPlan
from schuss._distributed.reduction import Means
from schuss._distributed.sent_gradients import FreedGradient, KeptGradient, SentGradient, outdated
from schuss._step.driver import Group
from schuss._step.streams import OneStream

OnMean = Callable[[PlacedParameter, Tensor], None]  # is told of this rank's part of each mean, as it arrives

# The last bucket cannot be hidden, so a model has at least this many, unless they would be tiny.
FEWEST_BUCKETS = 16
SMALLEST_BUCKET_BYTES = 1 << 20


def bucket_bytes(elements: int) -> int:
    return min(buckets.BUCKET_BYTES, max(SMALLEST_BUCKET_BYTES, 4 * elements // FEWEST_BUCKETS))


def buckets_in_flight(frees: bool) -> int:
    """Backward waits while this many are under way, so a run that keeps its gradients anyway has more."""
    return 2 if frees else 4


class _Stage(IntEnum):
    IN_STEP = 0
    AFTER_BACKWARD = 1
    IN_BACKWARD = 2


class _Status(NamedTuple):
    """Of one gradient. The ranks that share it learn the greatest of each field."""

    present: int
    outdated: int
    terms: int
    negated_terms: int
    arrival: int  # which hook of a backward pass was its last, from 1


class OverlappedReduction:
    """`gradients` are on one device. `axes` are their process groups, in the same order on all ranks."""

    def __init__(self, gradients: Sequence[SentGradient], axes: Sequence[Axis], on_mean: OnMean) -> None:
        self.gradients, self._axes, self._on_mean = gradients, axes, on_mean
        self._by_param = {id(gradient.param): gradient for gradient in gradients}
        self._frees = any(isinstance(gradient, FreedGradient) for gradient in gradients)
        self._in_flight = buckets.InFlight(buckets_in_flight(self._frees))
        self._bucket_bytes = {
            axis: bucket_bytes(sum(g.param.numel() for g in gradients if g.sharers is axis)) for axis in axes
        }
        self._order: list[SentGradient] = []  # the same on all ranks
        self._arrivals = dict.fromkeys(gradients, 0)  # the latest so far, on any rank
        self._status: dict[SentGradient, _Status] = {}  # from the last round
        self._unsent = OrderedDict[SentGradient, buckets.ReduceScatter]()  # of the current round

        # Of this rank's backward pass. Reentrant checkpoints call a hook once for each that uses a parameter.
        self._hooks_called = 0
        self._calls: Counter[SentGradient] = Counter()
        self._usual_calls: Counter[SentGradient] = Counter()
        self._ready: dict[SentGradient, int] = {}  # with their bytes
        self._ready_bytes = 0

        self._one_stream = OneStream()
        self._failure: str | None = None
        self._has_warned = False

    @property
    def _device(self) -> torch.device:
        return self.gradients[0].param.device

    def on_gradient(self, param: Tensor) -> None:
        if (gradient := self._by_param.get(id(param))) is None:
            return
        with self._working():
            if self._order and not self._hooks_called:
                self._announce_full_round()
            self._hooks_called += 1
            self._arrivals[gradient] = max(self._arrivals[gradient], self._hooks_called)
            self._calls[gradient] += 1
            is_complete = self._calls[gradient] == max(1, self._usual_calls[gradient])
            if is_complete and (gradient in self._unsent or not self._order):
                self._ready[gradient] = 4 * param.numel()
                self._ready_bytes += self._ready[gradient]
            if self._order:
                # A gradient that a bucket's worth of later ones has overtaken is taken for unused.
                while self._unsent and (next(iter(self._unsent)) in self._ready or self._has_ready_bucket()):
                    self._send_next()
            elif self._frees and self._has_ready_bucket(share=0.5):
                self._exchange_status(_Stage.IN_BACKWARD)
                self._send_outdated()

    def after_backward(self) -> None:
        """Until now the others may be waiting for this rank, so it must not yet wait for them elsewhere."""
        if not self._hooks_called:
            return
        with self._working():
            self._end_backward()
            if self._frees and not self._order:
                self._wait_for_others(_Stage.AFTER_BACKWARD)
                self._send_outdated()

    def join(self) -> None:
        """Returns once all ranks have called it, so that other collectives may follow."""
        with self._working():
            self._end_backward()
            self._wait_for_others(_Stage.IN_STEP)

    def finish(self) -> None:
        """Brings the means up to date, and fixes the order for the backward passes to come."""
        self.join()
        self._warn_if_sent_twice()
        with self._working():
            self._send_outdated()
        if any(self._arrivals.values()):
            self._order = sorted(self.gradients, key=lambda g: (not self._arrivals[g], self._arrivals[g]))

    def means(self) -> Means:
        return {id(g.param): g.mean() if self._status[g].present else None for g in self.gradients}

    def release(self) -> None:
        for gradient in self.gradients:
            gradient.release()

    def _has_ready_bucket(self, share: float = 1) -> bool:
        return self._ready_bytes >= share * max(self._bucket_bytes.values())

    def _end_backward(self) -> None:
        self._send_rest()
        if self._hooks_called:
            self._hooks_called, self._usual_calls, self._calls = 0, self._calls, Counter()

    def _wait_for_others(self, stage: _Stage) -> None:
        while self._exchange_status(stage) > stage:
            if self._order:
                self._queue(self._order)
                self._send_rest()
            else:
                self._send_outdated()

    def _announce_full_round(self) -> None:
        for axis in self._axes:
            # Made on its device, since a copy to a GPU would wait for that.
            status = axis.carrier(torch.empty(0, dtype=torch.int32, device="cpu"))
            status = status.new_full((1 + len(_Status._fields) * len(self.gradients),), _Stage.IN_BACKWARD)
            work: Any = dist.all_reduce(status, dist.ReduceOp.MAX, axis.group, async_op=True)
            self._in_flight.add(work.wait)
        self._queue(self._order)

    def _exchange_status(self, stage: _Stage) -> int:
        """Returns the stage of the rank that is furthest behind."""
        # Within backward, autograd may yet add to the other gradients.
        unsent = outdated(self._ready if stage == _Stage.IN_BACKWARD else self.gradients)
        own = {g: _Status(g.is_present(), g in unsent, g.terms(), -g.terms(), 0) for g in self.gradients}
        behind, arrivals = int(stage), self._arrivals
        for axis in self._axes:
            rows = (own[g]._replace(arrival=arrivals[g]) for g in self.gradients)
            values = [behind, *itertools.chain.from_iterable(rows)]
            status = axis.carrier(torch.tensor(values, dtype=torch.int32, device="cpu"))
            dist.all_reduce(status, dist.ReduceOp.MAX, axis.group)
            status = status.cpu()
            behind, table = int(status[0]), status[1:].view(len(own), -1).tolist()
            found = dict(zip(self.gradients, map(_Status._make, table), strict=True))
            arrivals = {g: row.arrival for g, row in found.items()}
            self._status |= {g: row for g, row in found.items() if g.sharers is axis}
        if behind == _Stage.IN_STEP:
            self._arrivals = arrivals
            self._check_terms()
        return behind

    def _check_terms(self) -> None:
        for gradient, status in self._status.items():
            if status.terms != -status.negated_terms:
                raise ValueError(
                    f"only some ranks have dropped the gradient of {gradient.placed.name}, after "
                    "reduce_grads='overlap_and_free' had averaged it. Call zero_grad() on all ranks alike."
                )

    def _send_outdated(self) -> None:
        # Ranks that share one process group may find different gradients of another outdated.
        for axis in self._axes:
            self._queue([g for g in self.gradients if g.sharers is axis and self._status[g].outdated])
        self._send_rest()

    def _queue(self, gradients: Sequence[SentGradient]) -> None:
        for axis, run in itertools.groupby(gradients, lambda gradient: gradient.sharers):
            members = list(run)
            shapes, size = [gradient.shape for gradient in members], self._bucket_bytes[axis]
            scatter = buckets.ReduceScatter(shapes, axis, self._device, self._in_flight, size)
            self._unsent.update(dict.fromkeys(members, scatter))

    def _send_next(self) -> None:
        gradient, scatter = next(iter(self._unsent.items()))
        reduction = gradient.take()
        if self._one_stream.stream is not None and reduction.grad is not None:
            reduction.grad.record_stream(self._one_stream.stream)
        scatter.add(reduction._replace(on_arrival=lambda: self._on_mean(gradient.placed, gradient.mean())))
        del self._unsent[gradient]
        self._ready_bytes -= self._ready.pop(gradient, 0)

    def _send_rest(self) -> None:
        while self._unsent:
            self._send_next()
        self._in_flight.wait()
        self._ready, self._ready_bytes = {}, 0

    def _warn_if_sent_twice(self) -> None:
        again = sum(g.param.numel() for g in self.gradients if self._status[g].outdated and g.was_sent())
        if not self._has_warned and 2 * again > sum(g.param.numel() for g in self.gradients):
            self._has_warned = True
            warnings.warn(
                "schuss: most gradients changed after their hooks had sent them, so step() sends them again. "
                "Use 'max_grad_norm' and 'loss_scale' in the place of clip_grad_norm_ and a GradScaler, or "
                "set 'reduce_grads' to True.",
                stacklevel=2,
            )

    @contextmanager
    def _working(self) -> Iterator[None]:
        if self._failure is not None:
            raise RuntimeError(
                f"an earlier reduction of gradients has failed ({self._failure}), and the ranks are out of "
                "step. Restart all of them from the last checkpoint."
            )
        try:
            with self._one_stream.on(self._device):
                yield
        except ValueError:  # refused before anything was changed
            raise
        except BaseException as error:
            self._failure = type(error).__name__
            raise


def reduction_for(
    plan: RankPlan, groups: list[Group], rule: str, on_mean: OnMean
) -> OverlappedReduction | None:
    """A scalar is left to the step: it is not cut, and all ranks need the same bits of its mean."""
    kinds = {"overlap": KeptGradient, "overlap_and_free": FreedGradient}
    asked = [p for p in plan.parameters.values() if groups[p.group].get("reduce_grads") in kinds]
    axes = [axis for axis in plan.spans if any(placed.sharers is axis for placed in asked)]
    # Not with the other stages of a pipeline, whose backward passes may be waiting for this one.
    agreement.check(plan, groups, rule, axes)
    gradients = [
        kinds[groups[placed.group]["reduce_grads"]](placed)
        for placed in asked
        if placed.param.requires_grad and placed.sharded_over
    ]
    for gradient in gradients:
        if gradient.param.device != gradients[0].param.device:
            raise ValueError(
                f"{gradients[0].placed.name} and {gradient.placed.name} are on different devices, but "
                "gradients overlap backward on one only. Set 'reduce_grads' to True for the other's group."
            )
    return OverlappedReduction(gradients, axes, on_mean) if gradients else None
