#include "step/active_step.h"

#include <algorithm>
#include <functional>

namespace schuss {
namespace {

bool has_global_sums(const BoundParameter* p) { return p->kind.rule->global_sums; }

}  // namespace

ActiveStep::ActiveStep(Persistent& optimizer, std::span<const Group> groups,
                       std::span<const Parameter> parameters, const StepInputs& inputs)
    : optimizer_(optimizer),
      ids_(inputs.parameter_count),
      axes_(inputs.axes.begin(), inputs.axes.end()),
      norm_group_(inputs.norm_group) {
  const StepOutline outline = optimizer.groups.outline(inputs, optimizer.run.attempts);
  step_ = outline.record;
  pass_ = outline.pass;
  parameters_ = optimizer.parameters.select(optimizer.groups, outline, parameters, axes_.size());
  for (const Parameter& p : parameters) ids_ = std::max(ids_, p.id.value_or(&p - parameters.data()) + 1);
  BoundParameters matrices;
  for (BoundParameter* p : parameters_) {
    if (!p->matrix) continue;
    matrices.push_back(p);
    if (inputs.algebra == nullptr) {
      throw Error("the rule '" + std::string(optimizer.groups[p->record.group].named->name) +
                  "' multiplies matrices. Pass a LinearAlgebra in the step's inputs.");
    }
    // An owner has to learn whether any rank has a gradient.
    step_.measured |= p->matrix->sharded;
  }
  choose_queues(inputs);
  for (DeviceQueue* queue : queues_) queue->backend().prepare_rules(optimizer.groups.compiled_rules());
  step_.devices = u16(queues_.size());
  step_.totalled = step_.measured && (queues_.size() > 1 || norm_group_ != nullptr);
  optimizer.parameters.attach_state(parameters_, !check_capture(groups, inputs));
  optimizer.run.move_to(queues_, optimizer.groups);
  for (DeviceQueue* queue : queues_) fill(*queue, groups, inputs);
  if (step_.kind == StepRecord::kWhole || step_.kind == StepRecord::kFirstPart) optimizer.last.forget();
  optimizer.matrices.begin(std::move(matrices), inputs);
}

void ActiveStep::choose_queues(const StepInputs& inputs) {
  for (const BoundParameter* p : parameters_) {
    if (std::ranges::find(queues_, p->weight.device, &DeviceQueue::device) == queues_.end())
      queues_.push_back(&optimizer_.queues[p->weight.device]);
  }
  if (queues_.empty()) queues_.push_back(&optimizer_.run.home());
  if (queues_.size() > 1 && (!axes_.empty() || norm_group_ != nullptr)) {
    throw Error("this rank has parameters on " + queues_[0]->device().name() + " and " +
                queues_[1]->device().name() + ". With sharding, keep each rank's on one device.");
  }
  if (inputs.part != StepInputs::whole)
    optimizer_.last.check_part(inputs.part, queues_, optimizer_.groups.size(), ids_);
  for (DeviceQueue* queue : queues_) queue->use_current_stream(inputs.threads);
}

/// Returns whether the step is being captured into a CUDA graph.
bool ActiveStep::check_capture(std::span<const Group> groups, const StepInputs& inputs) const {
  if (std::ranges::none_of(queues_, [](DeviceQueue* q) { return q->backend().capturing(); })) return false;
  if (!optimizer_.groups.shared().capturable) {
    throw Error(
        "a CUDA graph is being captured, which freezes every option but schedules and a tensor "
        "'lr' on the GPU. Pass capturable=True to accept that.");
  }
  if (queues_.size() > 1)
    throw Error("a captured step must have all its parameters on one GPU. Split the optimizer.");
  const auto check_device = [gpu = queues_[0]->device()](const std::optional<TensorView>& tensor,
                                                         const std::string& what) {
    if (!tensor || tensor->device == gpu) return;
    throw Error(what + " is on " + tensor->device.name() +
                ", so the CUDA graph being captured would never see it change. Pass a tensor on " +
                gpu.name() + ".");
  };
  check_device(inputs.loss, "'loss'");
  check_device(inputs.grad_scale, "'grad_scale'");
  check_device(inputs.found_inf, "'found_inf'");
  for (std::size_t i = 0; i < groups.size(); ++i)
    check_device(groups[i].lr, "'lr' of group " + std::to_string(i));
  if (!optimizer_.run.is_on(queues_, optimizer_.groups))
    throw Error("the optimizer is not set up on this GPU yet. Run one step before capturing a CUDA graph.");
  return true;
}

Scalar ActiveStep::scalar(const TensorView& tensor, const char* what, DeviceQueue& reader) {
  if (tensor.shape.elements() != 1 || tensor.dtype > DType::float64 || tensor.data == nullptr) {
    throw Error(std::string("'") + what + "' is " + name_of(tensor.dtype) + " of shape " +
                tensor.shape.repr() + ". Pass one floating-point element.");
  }
  static_assert(int(DType::float16) == Scalar::kFloat16 && int(DType::float64) == Scalar::kFloat64);
  const auto type = static_cast<Scalar::Type>(tensor.dtype);
  if (tensor.device == reader.device() && tensor.device.kind != Device::cpu) return {0, tensor.data, type};
  double bytes = 0;
  DeviceQueue& owner = optimizer_.queues[tensor.device];
  if (tensor.device.kind != Device::cpu) owner.use_current_stream();
  owner.backend().download(&bytes, tensor.data, size_of(tensor.dtype));
  return {Scalar{0, &bytes, type}.read()};
}

void ActiveStep::fill(DeviceQueue& queue, std::span<const Group> groups, const StepInputs& inputs) {
  StepTables tables = {.step = step_, .ids = ids_};
  if (inputs.loss) tables.step.loss = scalar(*inputs.loss, "loss", queue);
  if (inputs.grad_scale) tables.step.grad_scale = scalar(*inputs.grad_scale, "grad_scale", queue);
  if (inputs.found_inf) tables.step.found_inf = scalar(*inputs.found_inf, "found_inf", queue);
  for (const Settings* group : optimizer_.groups.all()) {
    const std::optional<TensorView>& lr = groups[tables.groups.size()].lr;
    GroupRecord& record = tables.groups.emplace_back(group->record);
    const bool reads_tensor = lr && !group->rule->sets_rate(record.options);
    // No checkpoint would hold a peak that only this optimizer remembers.
    if (group->lr_is_peak && (reads_tensor || record.lr.value != record.max_lr)) {
      throw Error(
          "'corrected_weight_decay' divides by the peak learning rate, but 'lr' has changed or is a tensor. "
          "Set 'max_lr_snapshot' to the peak.");
    }
    if (reads_tensor) {
      record.lr = scalar(*lr, "lr", queue);
      read_number("lr", record.lr.value, kScheduledRange);
    }
    for (int i = 0; i < GroupRecord::kSchedules; ++i) {
      if (group->schedules[i].empty()) continue;
      record.schedules[i] = i32(tables.schedules.size());
      tables.schedules.insert(tables.schedules.end(), group->schedules[i].begin(), group->schedules[i].end());
    }
  }
  queue.begin(std::move(tables));
  for (BoundParameter* p : parameters_) {
    if (p->weight.device != queue.device()) continue;
    optimizer_.parameters.choose_kernels(*p, queue, inputs.operation, step_);
    p->index = queue.add(p->record, p->grad, p->jobs);
  }
  int most_ranks = 0;
  for (const Collective* axis : axes_) most_ranks = std::max(most_ranks, axis->size());
  queue.allocate(most_ranks, norm_group_ != nullptr ? norm_group_->size() : 0);
}

bool ActiveStep::is_half_done() const {
  return next_ == Next::kUpdate && !std::ranges::all_of(parameters_, &BoundParameter::updated);
}

BoundParameters ActiveStep::take(Ids ids, bool BoundParameter::*done) {
  BoundParameters taken;
  const std::size_t count = ids ? ids->size() : parameters_.size();
  for (std::size_t i = 0; i < count; ++i) {
    BoundParameter* p = ids ? optimizer_.parameters.chosen((*ids)[i]) : parameters_[i];
    if (p != nullptr && !std::exchange(p->*done, true)) taken.push_back(p);
  }
  return taken;
}

std::vector<ActiveStep::Batch> ActiveStep::batches_of(const BoundParameters& parameters, std::size_t left) {
  std::vector<Batch> batches;
  auto batch = batches.end();
  const Kernels* kernels = nullptr;
  for (const BoundParameter* p : parameters) {
    const std::size_t passes = p->kernels->passes();
    if (left == kDryRun ? !p->kernels->sweeps.back().is_dry_run() : left > passes) continue;
    const std::size_t sweep = left == kMeasure ? 0 : left == kDryRun ? passes + 1 : passes + 1 - left;
    if (std::exchange(kernels, p->kernels) != p->kernels) {
      const KernelKey& key = kernels->sweeps[sweep];
      const bool line_sums =
          left == kDryRun || (key.factored && kernels->kind.rule->passes[key.pass].line_sums);
      batch =
          std::ranges::find_if(batches, [&](auto& b) { return b.queue == kernels->queue && b.key == key; });
      if (batch == batches.end())
        batch = batches.insert(batch, {kernels->queue, key, line_sums, left == kDryRun ? 0 : key.columns()});
    }
    batch->jobs.push_back(&p->jobs.by_sweep[sweep]);
    batch->sharded |= p->record.sharded_over != 0;
  }
  return batches;
}

void ActiveStep::measure(Ids ids) {
  if (!step_.measured || next_ != Next::kReduce) return;
  for (const Batch& batch : batches_of(take(ids, &BoundParameter::measured), kMeasure))
    batch.queue->sweep(batch.key, batch.jobs, false);
}

/// One all-gather per axis, whatever the number of tensors.
void ActiveStep::combine_shards(const std::vector<Batch>& batches) {
  u32 columns = 0;
  bool line_sums = false;
  for (const Batch& batch : batches) {
    columns |= batch.sharded ? batch.columns : 0;
    line_sums |= batch.sharded && batch.line_sums;
  }
  if (columns == 0 && !line_sums) return;
  for (std::size_t axis = 0; axis < axes_.size(); ++axis) {
    queues_[0]->gather_sums(*axes_[axis], columns, line_sums);
    for (const Batch& batch : batches) {
      if (!batch.sharded) continue;
      Launch& launch = batch.queue->stage(Stage::kCombine, batch.listed);
      launch.axis = i32(axis);
      launch.ranks = axes_[axis]->size();
      launch.columns = batch.columns;
      launch.line_sums = batch.line_sums;
    }
  }
}

void ActiveStep::reduce() {
  if (next_ != Next::kReduce) return;
  measure({});
  next_ = Next::kDecide;
  if (step_.measured && !axes_.empty()) {
    std::vector<Batch> all = batches_of(parameters_, kMeasure);
    for (Batch& batch : all) {
      batch.listed = batch.queue->list(batch.jobs, false);
      batch.columns |= 1U << column::kPresent;
    }
    combine_shards(all);
  }
  if (!step_.totalled) return;
  for (DeviceQueue* queue : queues_) queue->stage(Stage::kTotal);
  if (norm_group_ != nullptr) return queues_[0]->gather_totals(*norm_group_);
  submit();
  Totals all = {};
  for (DeviceQueue* queue : queues_) all.add(queue->totals());
  for (DeviceQueue* queue : queues_) queue->set_totals(all);
}

void ActiveStep::decide() {
  reduce();
  if (std::exchange(next_, Next::kUpdate) == Next::kUpdate) return;
  for (DeviceQueue* queue : queues_) {
    Launch& launch = queue->stage(Stage::kDecide);
    launch.pass = pass_;
    launch.ranks = step_.totalled && norm_group_ != nullptr ? norm_group_->size() : 0;
  }
  if (step_.kind == StepRecord::kOperation) return;
  if (step_.kind != StepRecord::kNextPart) ++optimizer_.run.attempts;
  optimizer_.last.record(step_, queues_, optimizer_.groups, parameters_, ids_);
}

std::vector<ActiveStep::Batch> ActiveStep::sweep(const BoundParameters& parameters, std::size_t left) {
  std::vector<Batch> batches = batches_of(parameters, left);
  for (Batch& batch : batches) batch.listed = batch.queue->sweep(batch.key, batch.jobs, batch.line_sums);
  combine_shards(batches);
  return batches;
}

void ActiveStep::settle(const std::vector<Batch>& batches, Stage stage) {
  for (const Batch& batch : batches) {
    if (batch.key.sums == 0 && !batch.line_sums) continue;
    Launch& launch = batch.queue->stage(stage, batch.listed);
    launch.pass = batch.key.pass;
    launch.columns = batch.columns;
    launch.line_sums = batch.line_sums;
  }
}

void ActiveStep::run_sweeps(const BoundParameters& parameters, std::size_t left) {
  if (left == 1) settle(sweep(parameters, kDryRun), Stage::kSettleModifiers);
  const std::vector<Batch> batches = sweep(parameters, left);
  if (left > 1) settle(batches, Stage::kSettle);
}

void ActiveStep::run_global_pass() {
  BoundParameters own = parameters_;
  std::erase_if(own, std::not_fn(has_global_sums));
  const std::vector<Batch> batches = sweep(own, 2);
  for (DeviceQueue* queue : queues_)
    queue->stage(Stage::kTotalRuleSums).columns = batches.empty() ? 0 : batches[0].columns;
  if (norm_group_ != nullptr) queues_[0]->gather_rule_sums(*norm_group_);
  if (queues_.size() > 1) {
    submit();
    RuleSums all = {};
    for (DeviceQueue* queue : queues_) all.add(queue->rule_sums());
    for (DeviceQueue* queue : queues_) queue->set_rule_sums(all);
  }
  for (DeviceQueue* queue : queues_)
    queue->stage(Stage::kAdvanceBySums).ranks = norm_group_ != nullptr ? norm_group_->size() : 0;
  settle(batches, Stage::kSettle);
}

void ActiveStep::update(Ids ids) {
  decide();
  if (!std::exchange(has_updated_, true) && step_.global_group >= 0) run_global_pass();
  BoundParameters later = take(ids, &BoundParameter::updated);
  for (int wave = 0; !later.empty(); ++wave) {
    BoundParameters pointwise;
    BoundParameters matrices;
    std::size_t passes = 0;
    for (BoundParameter* p : std::exchange(later, {})) {
      (p->wave > wave ? later : p->matrix ? matrices : pointwise).push_back(p);
      passes = std::max(passes, p->kernels->passes());
    }
    optimizer_.matrices.update(matrices, [&](const BoundParameters& round, std::size_t left) {
      run_sweeps(round, left);
      submit();
    });
    BoundParameters without_global = passes > 1 ? pointwise : BoundParameters();
    std::erase_if(without_global, has_global_sums);
    // Rules with fewer passes start later, so that all of them finish, and gather their metrics, together.
    for (std::size_t left = passes; left > 1; --left) run_sweeps(without_global, left);
    run_sweeps(pointwise, 1);
  }
}

void ActiveStep::submit() {
  // GPUs first, so that they work while the CPU does.
  for (const Device::Kind kind : {Device::cuda, Device::cpu}) {
    for (DeviceQueue* queue : queues_) {
      if (queue->device().kind == kind) queue->submit();
    }
  }
}

}  // namespace schuss
