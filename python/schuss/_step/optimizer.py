"""The one optimizer, as torch and its hosts expect to see it."""

import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from schuss import _engine
from schuss._checkpoint import (
    foreign,
    full,
    hosts,
    loading,
    packages,
    state_dicts,
    unloaded,
    wrappers,
)
from schuss._checkpoint.callers import find_caller
from schuss._checkpoint.options import Passed, keys_passed
from schuss._distributed.collectives import is_distributed, mean_loss
from schuss._distributed.process_groups import ProcessGroups
from schuss._step import (
    conflicts,
    deepspeed_checks,
    driver_choice,
    fsdp1_checks,
    grad_scaler,
    graphs,
    in_backward,
    state_requests,
)
from schuss._step import groups as _groups
from schuss._step.driver import Group, StepDriver
from schuss._step.gradient_hooks import GradientHooks
from schuss._step.group_keys import GroupKeys
from schuss._step.modifier_checks import ModifierChecks, record_peak_rate
from schuss._step.offload_overlap import OffloadInBackward
from schuss._step.overlap import ReduceInBackward
from schuss._step.usage_warnings import UsageWarnings
from schuss._step.weights import Weights, note_writes

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from schuss._step.recipe_groups import RecipeGroups


class Optimizer(torch.optim.Optimizer):
    """Runs any rule, with clipping, schedules, master weights and metrics, in two sweeps over memory.

    Args:
        params: Parameters, named parameters or groups, as torch takes them. A group may name its own `rule`.
        rule: The update rule's name.
        **options: Options of that rule and of the engine.
    """

    # Arguments that choose among torch's implementations of one rule. Every step here is fused, so they are
    # only kept in the groups, where torch looks for them when it loads a state dict.
    _KERNEL_CHOICES: ClassVar[tuple[str, ...]] = ("foreach", "fused")

    _recipe_groups: "RecipeGroups | None" = None  # from `schuss.build`
    _was_asked_for_state = False
    _has_stepped = False

    # From a pickle of release 0.1.0: the model's parameters, with None for one that is not trained.
    _registered: Sequence[Tensor | None] = ()

    # Whether every group was added with nn.Parameters. If so, a plain tensor in one is a host's copy.
    _was_given_parameters = True

    # From consolidate_state_dict until the state changes: all of it on one rank, and nothing on the others.
    _consolidated: dict[int, dict[str, Any]] | None = None

    _passed: Passed | None = None
    _last_driver: tuple[object, StepDriver] | None = None  # with what it was chosen by
    _has_scaled_a_loss = False
    _scaler_call: grad_scaler.ScalerCall | None = None
    _captured: graphs.CapturedTensors | None = None

    def __init__(self, params: ParamsT, rule: str = "adamw", **options: Any) -> None:
        options = _groups.checked(rule, {"rule": rule, **options})
        self._setup(params, options["rule"], {**_groups.rule_defaults(rule), **options})
        self._passed = Passed(options, self.defaults)

    def _setup(self, params: ParamsT, rule: str, defaults: Group) -> None:
        passed = keys_passed(type(self), defaults)
        self._rule = rule
        self._create_helpers([])
        self._process_groups = ProcessGroups()
        self._process_groups.take(defaults, None)
        choices = {key: defaults.pop(key) for key in self._KERNEL_CHOICES if key in defaults}
        super().__init__(params, {**_groups.checked(rule, defaults), **choices})
        self._passed = Passed(passed, self.defaults)
        self._process_groups.first_groups = len(self.param_groups)
        self._engine.progress(self.param_groups)  # which checks the groups against each other
        self._all_groups = self.param_groups  # ZeRO shows one at a time
        self._hook_gradients()

    def _create_helpers(self, groups: list[Group]) -> None:
        """Those that a pickle leaves out. `groups` are the pickle's."""
        self._engine = _engine.Engine(self._rule)
        self._group_keys = GroupKeys(groups, self._rule)
        self._modifier_checks = ModifierChecks()
        self._usage_warnings = UsageWarnings()
        self._weights = Weights()

    def _hook_gradients(self) -> None:
        self._in_backward = in_backward.InBackward()
        self._offload_in_backward = OffloadInBackward()
        self._reduce_in_backward = ReduceInBackward()
        self._hooks = GradientHooks([self._reduce_in_backward, self._in_backward, self._offload_in_backward])
        self._hooks.claim(self)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        return vars(self).get("_step_supports_amp_scaling", True) and grad_scaler.supports_amp_scaling(self)

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, value: bool) -> None:
        vars(self)["_step_supports_amp_scaling"] = value

    def add_param_group(self, param_group: Group) -> None:
        with _engine.Uninterrupted():
            if self._recipe_groups and isinstance(param_group, dict):
                self._recipe_groups.prepare_added(self, param_group)
            self._add_group(param_group)

    def _admit_unfrozen(self) -> list[Tensor]:
        """Between the parts of an `in_backward` step, positions in the groups must stay."""
        if not self._recipe_groups or self._in_backward.updated or self._holds_copies():
            return []
        with _engine.Uninterrupted():
            return self._recipe_groups.admit_unfrozen(self)

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        if state_requests.answer_for_unfrozen(self):
            super().zero_grad(set_to_none)

    def _add_group(self, param_group: Group) -> None:
        if not isinstance(param_group, dict):
            raise TypeError(f"a group must be a dict, but is a {type(param_group).__name__}.")
        defaults = _groups.defaults_for(param_group, self._rule, self.defaults)
        try:
            group = _groups.checked_group(self._rule, {**defaults, **param_group})
        except ValueError as error:
            raise ValueError(f"group {len(self.param_groups)}: {error}") from None
        foreign = self.defaults.keys() - group.keys()
        record_peak_rate(group)
        param_group.update(group)
        self._process_groups.take(param_group, len(self.param_groups))
        super().add_param_group(param_group)
        for key in foreign:
            del param_group[key]
        _groups.drop_repeats(param_group)
        try:
            fsdp1_checks.check(self.param_groups, self._rule)
            _groups.check_matrices(self.param_groups, self._rule)
            conflicts.check(self.param_groups)
            in_backward.check(self)
        except ValueError:
            self.param_groups.pop()
            raise
        self._group_keys.align([param_group])
        self._was_given_parameters &= deepspeed_checks.are_parameters(param_group)
        if hasattr(self, "_hooks"):  # or else a later group may yet fail the constructor
            self._hooks.claim(self)

    @torch.compiler.disable
    def step(
        self,
        closure: Callable[[], Any] | None = None,
        *,
        loss: Tensor | float | None = None,
        tokens: int | None = None,
    ) -> Any:
        """Updates every parameter that has a gradient. Gradients are never written.

        Args:
            closure: Computes the gradients and returns the loss, which is returned in turn.
            loss: For `skip_sigma` to judge beside the gradient norm. With many ranks, their mean is judged.
            tokens: The number of tokens in this batch, for schedules that count them.
        """
        result = self._evaluate(closure)
        with _engine.Uninterrupted():
            self._step(loss, tokens)
        return result

    @staticmethod
    def _evaluate(closure: Callable[[], Any] | None) -> Any:
        if closure is None:
            return None
        with torch.enable_grad():
            return closure()

    def _step(self, loss: Tensor | float | None, tokens: int | None) -> None:
        """What subclasses call: torch wraps each class's `step`, so hooks would fire twice through that."""
        self._weights.refuse_while_averaged("step")
        if self._holds_copies():
            deepspeed_checks.check(self.param_groups, self._all_groups, self._rule)
        elif not self._has_stepped and self.param_groups is not self._all_groups:
            wrappers.restore_clock(self._engine, self.param_groups, self.state)
        self._has_stepped = True
        grad_scale, found_inf = grad_scaler.take_inputs(self)
        if state_requests.is_request(self):
            state_requests.answer(self)
            return
        self._admit_unfrozen()
        self._reduce_in_backward.finish(self)
        if isinstance(loss, Tensor):
            loss = loss.detach()
        elif loss is not None:
            loss = torch.tensor(loss, dtype=torch.float64, device="cpu")
        try:
            if self._in_backward.updated or in_backward.wanted(self.param_groups):
                self._in_backward.finish(self, loss)
            else:
                loss = None if loss is None else mean_loss(loss)
                self._run(loss=loss, tokens=tokens, grad_scale=grad_scale, found_inf=found_inf)
        finally:
            self._hooks.after_step(self)
        self._reduce_in_backward.release()
        self._usage_warnings.after_step(self.param_groups, self._has_hessian)

    @torch.compiler.disable
    def update_hessian(self) -> None:
        """Averages the gradients, unscaled and clipped as in a step, into the Hessian of SophiaG groups."""
        if self._has_hessian():
            with _engine.Uninterrupted():
                self._reduce_in_backward.finish(self)
                self._run(operation="update_hessian")
                self._usage_warnings.note_hessian()

    def train(self) -> None:
        """Moves the weights of Schedule-Free groups to where gradients are taken. Call it before training."""
        self._switch_mode(train=True)

    def eval(self) -> None:
        """Moves the weights of Schedule-Free groups to their average. Call it before evaluating or saving."""
        self._switch_mode(train=False)

    def metrics(self) -> dict[str, float]:
        """The figures of the last step. On a GPU this waits for that step."""
        metrics = dict(self._engine.metrics())
        self._warn_of_skips()
        return metrics

    def scale(self, loss: Tensor) -> Tensor:
        """The loss times `loss_scale`, to call `backward` on. The step unscales."""
        self._has_scaled_a_loss = True
        scale = self._engine.loss_scale(self.param_groups)
        graphs.check_loss_scale(scale, self.param_groups)
        return loss.float() * (scale.to(loss.device) if scale.is_cuda else scale)

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """Backward passes in this block only add to the gradients, even with `in_backward`."""
        before, self._hooks.accumulating = self._hooks.accumulating, True
        try:
            yield
        finally:
            self._hooks.accumulating = before

    def no_sync(self) -> AbstractContextManager[None]:
        """`accumulating()` by DDP's name: backward passes in this block send nothing to other ranks."""
        return self.accumulating()

    def master_weight(self, param: Tensor) -> Tensor:
        """The full-precision weight, as an fp32 copy laid out like `param`. With `shard`, all ranks call."""
        return self._weights.master_weight(self, param)

    def set_master_weight(self, param: Tensor, value: Tensor) -> None:
        """Writes the weight and its master together. Every rank that holds `param` calls it."""
        self._weights.set_master_weight(self, param, value)

    def averaged_weight(self, param: Tensor) -> Tensor:
        """The average that `ema_decay` keeps, as `master_weight` gives the weight."""
        return self._weights.averaged_weight(self, param)

    def averaged_weights(self) -> AbstractContextManager[None]:
        """In this block the model holds the averages. Afterwards its own weights are back, bit for bit."""
        return self._weights.averaged_weights(self)

    def plain_state_dict(self) -> dict[str, Any]:
        """A copy on the CPU of the state as the rule's reference keeps it: in fp32, with no masters."""
        plain = state_dicts.plain(self.state_dict(), self.param_groups, self._driver())
        return foreign.with_torch_names(packages.for_packages(plain, self.param_groups, self._rule))

    def state_dict(self) -> dict[str, Any]:
        self._weights.refuse_while_averaged("be saved")
        self._group_keys.align(self.param_groups)
        caller = find_caller()
        hosts.prepare_for(caller, self)
        skips = state_dicts.write_progress(self._engine, self.param_groups)
        self._warn_of_skips()
        own = super().state_dict()
        if is_distributed():
            own = state_dicts.with_tensor_order(own, self.param_groups, self._rule)
        return hosts.state_dict_for(caller, self, state_dicts.stamp(own) | skips)

    def full_state_dict(self) -> dict[str, Any]:
        """The state dict with whole tensors on the CPU, however it is sharded. Every rank calls it."""
        return foreign.with_torch_names(full.gather(self, self.state_dict()))

    def consolidate_state_dict(self, to: int = 0) -> None:
        """Makes `state_dict()` on the rank `to` whole, until the next step or load. Every rank calls it."""
        self._consolidated = hosts.consolidated(self, to)

    def share_norm(
        self,
        group: "ProcessGroup",
        *,
        tensor_parallel: "ProcessGroup | None" = None,
        expert_parallel: "ProcessGroup | None" = None,
    ) -> None:
        """Takes the gradient norm, and the decision to skip, together with ranks that hold other tensors.

        Copies are known by Megatron's attributes: a parameter that is `shared` is not counted.

        Args:
            group: The ranks that together hold the model.
            tensor_parallel: Its first rank counts the parameters that are not `tensor_model_parallel`.
            expert_parallel: Its first rank counts the parameters whose `allreduce` is not False.
        """
        self._process_groups = self._process_groups.with_norm(group, tensor_parallel, expert_parallel)

    @torch.compiler.disable
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads one of ours or one of the rule's reference. If it does not fit, nothing is changed."""
        if full.is_filled_template(state_dict):
            loading.apply(self, full.loader(self, state_dict))
        else:
            loading.apply(self, loading.prepare(self, unloaded.without_unloaded(dict(state_dict))))

    def __getstate__(self) -> dict[str, Any]:
        self._weights.refuse_while_averaged("be pickled or copied")
        self._group_keys.align(self.param_groups)
        progress = self._engine.progress(self.param_groups)
        own = {"_rule": self._rule, "_ties": self._process_groups.fresh(), "_registered": self._registered}
        own |= {"_was_given_parameters": self._was_given_parameters, "_all_groups": self.param_groups}
        own |= {"_recipe_groups": copy.copy(self._recipe_groups)}
        return {**super().__getstate__(), **own, "_progress": progress}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        progress = state.pop("_progress", None)
        if "_ties" in state:  # its name in pickles
            state["_process_groups"] = state.pop("_ties")
        super().__setstate__(state)
        if progress is not None:
            self._create_helpers(self.param_groups)
            self._engine.restore(self.param_groups, wrappers.estimated_clock(self.state) | progress)
            self._hook_gradients()
            if self._recipe_groups:
                self._recipe_groups.attach(self)

    def _holds_copies(self) -> bool:
        return self._was_given_parameters and deepspeed_checks.are_copies(self.param_groups)

    def _driver(self) -> StepDriver:
        return driver_choice.current(self)

    def _run(self, **inputs: Any) -> None:
        self._weights.refuse_while_averaged(inputs.get("operation", "step"))
        self._consolidated = None
        if not self._in_backward.updated:  # once a step, also with `in_backward`
            self._group_keys.apply(self.param_groups)
            if "operation" not in inputs:
                self._modifier_checks.before_step(self)
        params = self._driver().step(self._engine, **inputs)
        if graphs.is_capturing():
            self._captured = self._captured or graphs.CapturedTensors()
            scalars = inputs.get("loss"), vars(self).get("grad_scale"), vars(self).get("found_inf")
            self._captured.add(self.param_groups, self.state, params, scalars)
        self._warn_of_skips()

    @torch.compiler.disable
    def _switch_mode(self, *, train: bool) -> None:
        behind = [group for group in self.param_groups if group.get("train_mode", train) != train]
        if not behind:
            return
        with _engine.Uninterrupted():
            self._run(operation="train" if train else "eval", needs_grad=False)
            for group in behind:
                group["train_mode"] = train
            note_writes([param for group in behind for param in group["params"]])

    def _has_hessian(self) -> bool:
        rules = {group.get("rule", self._rule) for group in self.param_groups}
        return any("update_hessian" in _engine.rule_traits(rule).operations for rule in rules)

    def _warn_of_skips(self) -> None:
        if message := self._engine.take_warning():
            warnings.warn(f"schuss {message}", RuntimeWarning, stacklevel=2)
