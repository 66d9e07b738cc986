/// Sets a step up: everything that can be refused is refused here.
#include <algorithm>

#include "recipe/schedule.h"
#include "step/engine.h"

namespace schuss {

void Optimizer::Engine::read_groups(std::span<const Group> groups) {
  next_ = Next::kNothing;
  groups_.clear();
  cache_.resize(groups.size());
  for (std::size_t i = 0; i < groups.size(); ++i) {
    CachedGroup& cached = cache_[i];
    try {
      if (cached.settings.rule == nullptr || cached.options != groups[i].options) {
        cached = {groups[i].options, Settings(groups[i].options)};
      }
      if (const char* option = cached.settings.host_option) {
        throw Error("'" + std::string(option) + "' belongs to the Python front end. Leave it out in C++.");
      }
    } catch (const Error& error) {
      throw Error("group " + std::to_string(i) + ": " + error.what());
    }
    groups_.push_back(&cached.settings);
  }
  shared_ = shared_settings(groups_);
}

std::vector<bool> Optimizer::Engine::groups_taking_part(const StepInputs& inputs, StepRecord& step) {
  const auto is_asked = [&](const rules::Access& access) { return access.operation == inputs.operation; };
  const auto has_it = [&](const NamedRule& named) {
    return std::ranges::any_of(named.rule->passes, is_asked);
  };
  if (std::ranges::none_of(named_rules(), has_it)) {
    throw Error("no rule has the operation '" + std::string(inputs.operation) + "'. Check its spelling.");
  }
  std::vector<bool> taking_part(groups_.size());
  pass_ = 0;
  for (std::size_t i = 0; i < groups_.size(); ++i) {
    const RuleInfo& rule = *groups_[i]->rule;
    const auto pass = std::ranges::find_if(rule.passes, is_asked);
    if (pass == rule.passes.end()) continue;
    const int number = static_cast<int>(pass - rule.passes.begin());
    const char* excuse = rule.excuse(groups_[i]->record.options, number);
    if (step.kind == StepRecord::kOperation) {
      step.needs_grad = pass->grad;
      pass_ = number;
    } else if (excuse != nullptr) {
      throw Error("group " + std::to_string(i) + " cannot take a step: " + excuse);
    }
    taking_part[i] = excuse == nullptr;
  }
  return taking_part;
}

void Optimizer::Engine::describe_step(const StepInputs& inputs, const std::vector<bool>& taking_part,
                                      StepRecord& step) const {
  const bool is_step = step.kind != StepRecord::kOperation;
  bool by_norm = false;
  bool by_global_norm = false;
  bool by_value = false;
  for (const Settings* group : groups_) {
    by_norm |= group->clips_by_norm();
    by_global_norm |= group->record.max_grad_norm != kUnset && group->record.max_grad_norm_ratio == kUnset;
    by_value |= group->record.max_grad_value != kUnset;
    for (const std::vector<ScheduleNode>& nodes : group->schedules) {
      if (!is_step || inputs.tokens || nodes.empty() || !counts_tokens(nodes.data())) continue;
      throw Error(std::string("a schedule counts tokens, but the step was not told how many. ") +
                  (inputs.part == StepInputs::whole
                       ? "Pass 'tokens' to each step."
                       : "With 'in_backward', give the schedule 'tokens_per_step'."));
    }
  }
  const bool spikes = shared_.skip_sigma != kUnset;
  if (inputs.part != StepInputs::whole && (by_global_norm || spikes || shared_.loss_scale.dynamic)) {
    throw Error(
        std::string(by_global_norm ? "'max_grad_norm'"
                    : spikes       ? "'skip_sigma'"
                                   : "a dynamic 'loss_scale'") +
        " needs every gradient before the first update, so it cannot go with 'in_backward'. Leave one "
        "out; 'max_grad_norm_ratio', 'max_grad_value' and a constant 'loss_scale' do work there.");
  }
  if (inputs.part != StepInputs::whole && (inputs.grad_scale || inputs.found_inf))
    throw Error("a step in parts cannot take 'grad_scale' or 'found_inf'. Use a constant 'loss_scale'.");
  if (inputs.loss && !spikes)
    throw Error("the step was given a 'loss', but only 'skip_sigma' uses one. Set that.");
  if (inputs.tokens.value_or(0) < 0)
    throw Error("'tokens' is negative. Pass the number of tokens in the batch.");

  step.skip_nonfinite =
      step.needs_grad &&
      (shared_.skip_stated ? shared_.skip_nonfinite : by_norm || by_value || spikes || shared_.scales_loss);
  const i64 attempt = attempts_ + (step.kind == StepRecord::kNextPart ? 0 : 1);
  step.metrics = is_step && shared_.metrics_every > 0 && attempt % shared_.metrics_every == 0;
  step.measured = step.needs_grad && (by_norm || step.skip_nonfinite || step.metrics) &&
                  std::ranges::find(taking_part, true) != taking_part.end();
  step.skip_sigma = shared_.skip_sigma;
  step.skip_window = shared_.skip_window;
  step.loss_scale = shared_.loss_scale;
  step.tokens = inputs.tokens.value_or(0);
  step.has_loss = inputs.loss.has_value();
}

DeviceQueue& Optimizer::Engine::queue(Device device) {
  const auto found = std::ranges::find(queues_, device, &DeviceQueue::device);
  return found != queues_.end() ? *found : queues_.emplace_back(device, allocator_);
}

void Optimizer::Engine::choose_partitions(const BindRequest& request, const StepInputs& inputs) {
  active_.clear();
  for (const Parameter& p : request.parameters) {
    const Device device = p.weight.device;
    if (takes_part(request, p) && std::ranges::find(active_, device, &DeviceQueue::device) == active_.end()) {
      active_.push_back(&queue(device));
    }
  }
  if (active_.empty()) active_.push_back(&leader());
  if (active_.size() > 1 && (!inputs.axes.empty() || inputs.norm_group != nullptr)) {
    throw Error("this rank has parameters on " + active_[0]->device().name() + " and " +
                active_[1]->device().name() + ". With sharding, keep each rank's on one device.");
  }
  if (inputs.part != StepInputs::whole &&
      (active_.size() > 1 || (inputs.part == StepInputs::next && active_ != last_.queues))) {
    throw Error("with 'in_backward' all parameters must be on one device. Use one optimizer per device.");
  }
  for (DeviceQueue* p : active_) p->backend().use(allocator_.stream(p->device()), inputs.threads);
}

bool Optimizer::Engine::check_capture(std::span<const Group> groups, const StepInputs& inputs) {
  if (std::ranges::none_of(active_, [](DeviceQueue* p) { return p->backend().capturing(); })) return false;
  if (!shared_.capturable) {
    throw Error(
        "a CUDA graph is being captured, which freezes every option but schedules and a tensor "
        "'lr' on the GPU. Pass capturable=True to accept that.");
  }
  if (active_.size() > 1)
    throw Error("a captured step must have all its parameters on one GPU. Split the optimizer.");
  const auto check_device = [gpu = active_[0]->device()](const std::optional<TensorView>& tensor,
                                                         const std::string& what) {
    if (!tensor || tensor->device == gpu) return;
    throw Error(what + " is on " + tensor->device.name() +
                ", so the CUDA graph being captured would never see it change. Pass a tensor on " +
                gpu.name() + ".");
  };
  check_device(inputs.loss, "'loss'");
  for (std::size_t i = 0; i < groups.size(); ++i)
    check_device(groups[i].lr, "'lr' of group " + std::to_string(i));
  if (active_ != current_ || active_[0]->ledger_groups() < groups_.size() ||
      shared_.loss_scale.dynamic > scale_started_) {
    throw Error("the optimizer is not set up on this GPU yet. Run one step before capturing a CUDA graph.");
  }
  return true;
}

Scalar Optimizer::Engine::scalar(const TensorView& tensor, const char* what, DeviceQueue& reader) {
  if (tensor.shape.elements() != 1 || tensor.dtype > DType::float64 || tensor.data == nullptr) {
    throw Error(std::string("'") + what + "' is " + name_of(tensor.dtype) + " of shape " +
                tensor.shape.repr() + ". Pass one floating-point element.");
  }
  static_assert(int(DType::float16) == Scalar::kFloat16 && int(DType::float64) == Scalar::kFloat64);
  const auto type = static_cast<Scalar::Type>(tensor.dtype);
  if (tensor.device == reader.device() && tensor.device.kind != Device::cpu) return {0, tensor.data, type};
  double bytes = 0;
  Backend& owner = queue(tensor.device).backend();
  if (tensor.device.kind != Device::cpu) owner.use(allocator_.stream(tensor.device), 0);
  owner.download(&bytes, tensor.data, size_of(tensor.dtype));
  return {Scalar{0, &bytes, type}.read()};
}

void Optimizer::Engine::distribute(StepTables& tables, std::span<const Group> groups,
                                   const StepInputs& inputs) {
  for (const Settings* group : groups_) {
    GroupRecord& record = tables.groups.emplace_back(group->record);
    for (int i = 0; i < 3; ++i) {
      if (group->schedules[i].empty()) continue;
      record.schedules[i] = i32(tables.schedules.size());
      tables.schedules.insert(tables.schedules.end(), group->schedules[i].begin(), group->schedules[i].end());
    }
  }
  members_.clear();
  member_of_id_.assign(tables.ids, -1);
  for (std::size_t index = 0; index < active_.size(); ++index) {
    DeviceQueue& p = *active_[index];
    if (inputs.loss) tables.step.loss = scalar(*inputs.loss, "loss", p);
    if (inputs.grad_scale) tables.step.grad_scale = scalar(*inputs.grad_scale, "grad_scale", p);
    if (inputs.found_inf) tables.step.found_inf = scalar(*inputs.found_inf, "found_inf", p);
    for (std::size_t i = 0; i < groups.size(); ++i) {
      const std::optional<TensorView>& tensor = groups[i].lr;
      if (!tensor || groups_[i]->rule->sets_rate(groups_[i]->record.options)) continue;
      Scalar& lr = tables.groups[i].lr = scalar(*tensor, "lr", p);
      read_number("lr", lr.value, kScheduledRange);
    }
    std::vector<TensorRecord> records;
    records.reserve(binding_.tensors.size());
    std::vector<bool> prepared(binding_.kinds.size());
    for (const Bound& tensor : binding_.tensors) {
      if (tensor.device != p.device()) continue;
      member_of_id_[tensor.record.id] = std::ssize(members_);
      members_.push_back({index, i32(records.size()), tensor.kind, tensor.matrix});
      records.push_back(tensor.record);
      if (prepared[tensor.kind]) continue;
      prepared[tensor.kind] = true;
      if (step_.measured) p.backend().prepare(binding_.kinds[tensor.kind].measure(step_.metrics));
      for (const KernelKey& variant : sweeps_[tensor.kind]) p.backend().prepare(variant);
    }
    p.begin(tables, std::move(records));
  }
}

void Optimizer::Engine::begin(std::span<const Group> groups, std::span<const Parameter> parameters,
                              const StepInputs& inputs) {
  read_groups(groups);
  constexpr StepRecord::Kind kByPart[] = {StepRecord::kWhole, StepRecord::kFirstPart, StepRecord::kNextPart};
  StepRecord step = {.kind = inputs.operation == "step" ? kByPart[inputs.part] : StepRecord::kOperation};
  const std::vector<bool> taking_part = groups_taking_part(inputs, step);
  describe_step(inputs, taking_part, step);

  const BindRequest request = {groups_, parameters, taking_part, step.needs_grad, inputs.axes.size()};
  check_parameters(request);
  std::size_t ids = inputs.parameter_count;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const std::size_t id = parameters[i].id.value_or(i);
    ids = std::max(ids, id + 1);
    if (id >= names_.size()) names_.resize(id + 1);
    if (names_[id] != parameters[i].name) names_[id] = parameters[i].name;
  }
  if (step.kind == StepRecord::kNextPart &&
      (last_.step.kind == StepRecord::kWhole || ids != last_.ids || groups.size() != last_.has_rate.size())) {
    throw Error(
        "the parts of a step must start with a first one, and all have the same groups and "
        "'parameter_count'. Change those between steps only.");
  }
  for (const Parameter& p : parameters) {
    if (!groups_[p.group]->matrix || !takes_part(request, p)) continue;
    if (inputs.algebra == nullptr) {
      throw Error("the rule '" + std::string(groups_[p.group]->named->name) +
                  "' multiplies matrices. Pass a LinearAlgebra in the step's inputs.");
    }
    // An owner has to learn whether any rank has a gradient.
    step.measured |= p.sharded_over != 0;
  }
  choose_partitions(request, inputs);
  const bool capturing = check_capture(groups, inputs);
  bind(request, allocator_, !capturing, binding_);

  sweeps_.clear();
  for (const SweepKind& kind : binding_.kinds) sweeps_.push_back(kind.sweeps(inputs.operation, step.metrics));
  axes_.assign(inputs.axes.begin(), inputs.axes.end());
  norm_group_ = inputs.norm_group;
  algebra_ = inputs.algebra;
  threads_ = inputs.threads;
  step.totalled = step.measured && (active_.size() > 1 || norm_group_ != nullptr);
  step_ = step;
  share_ledger(active_);
  StepTables tables = {.step = step, .ids = ids};
  distribute(tables, groups, inputs);
  // The last step's results lay in the memory that this one has just taken over.
  if (step.kind == StepRecord::kWhole || step.kind == StepRecord::kFirstPart) last_.queues.clear();
  begin_matrices();
  next_ = Next::kReduce;
}

void Optimizer::Engine::allocate(std::span<const Group> groups, std::span<const Parameter> parameters) {
  read_groups(groups);
  const std::vector<bool> all(groups.size(), true);
  const BindRequest request = {groups_, parameters, all, true, 32};
  check_parameters(request);
  bind(request, allocator_, true, binding_);
}

}  // namespace schuss
