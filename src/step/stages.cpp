/// Runs a step's stages in order.
#include <algorithm>

#include "step/engine.h"

namespace schuss {

std::vector<Optimizer::Engine::Member*> Optimizer::Engine::pending(Ids ids, bool Member::*done) {
  if (next_ == Next::kNothing) throw Error("no step is in progress. Call begin() first.");
  std::vector<Member*> chosen;
  const auto choose = [&](Member& member) {
    if (!std::exchange(member.*done, true)) chosen.push_back(&member);
  };
  if (!ids) {
    std::ranges::for_each(members_, choose);
    return chosen;
  }
  for (const std::size_t id : *ids) {
    if (id < member_of_id_.size() && member_of_id_[id] >= 0) choose(members_[member_of_id_[id]]);
  }
  return chosen;
}

void Optimizer::Engine::add_to_batch(std::vector<Batch>& batches, const Member& member,
                                     const KernelKey& variant, bool line_sums) {
  DeviceQueue* queue = active_[member.queue];
  auto batch =
      std::ranges::find_if(batches, [&](const Batch& b) { return b.queue == queue && b.variant == variant; });
  if (batch == batches.end()) batch = batches.insert(batch, {queue, variant, line_sums, variant.columns()});
  batch->records.push_back(member.record);
  batch->sharded |= queue->records()[member.record].sharded_over != 0;
}

void Optimizer::Engine::measure(Ids ids) {
  const std::vector<Member*> members = pending(ids, &Member::measured);
  if (!step_.measured) return;
  std::vector<Batch> batches;
  for (const Member* member : members) {
    add_to_batch(batches, *member, binding_.kinds[member->kind].measure(step_.metrics), false);
  }
  for (Batch& batch : batches) batch.queue->sweep(batch.variant, batch.records, false);
}

/// One all-gather per axis, whatever the number of tensors.
void Optimizer::Engine::combine_shards(const std::vector<Batch>& batches) {
  u32 columns = 0;
  bool line_sums = false;
  for (const Batch& batch : batches) {
    columns |= batch.sharded ? batch.columns : 0;
    line_sums |= batch.sharded && batch.line_sums;
  }
  if (columns == 0 && !line_sums) return;
  for (std::size_t axis = 0; axis < axes_.size(); ++axis) {
    active_[0]->gather_sums(*axes_[axis], columns, line_sums);
    for (const Batch& batch : batches) {
      if (!batch.sharded) continue;
      Launch& launch = batch.queue->stage(Stage::kCombine, batch.jobs);
      launch.axis = i32(axis);
      launch.ranks = axes_[axis]->size();
      launch.columns = batch.columns;
      launch.line_sums = batch.line_sums;
    }
  }
}

void Optimizer::Engine::reduce() {
  measure({});
  if (next_ != Next::kReduce) return;
  next_ = Next::kDecide;
  if (!step_.measured) return;
  if (!axes_.empty()) {
    std::vector<Batch> all;
    for (const Member& member : members_)
      add_to_batch(all, member, {.measure = true, .summarise = step_.metrics}, false);
    for (Batch& batch : all) {
      batch.jobs = batch.queue->list(batch.records);
      batch.columns |= 1U << column::kPresent;
    }
    combine_shards(all);
  }
  if (!step_.totalled) return;
  for (DeviceQueue* p : active_) p->stage(Stage::kTotal);
  if (norm_group_ != nullptr) return active_[0]->gather_totals(*norm_group_);
  submit();
  Totals all = {0, 0, 0, kHuge};
  for (DeviceQueue* p : active_) {
    const Totals own = p->totals();
    all.add(own);
    all.first_nonfinite = lesser(all.first_nonfinite, own.first_nonfinite);
  }
  for (DeviceQueue* p : active_) p->set_totals(all);
}

void Optimizer::Engine::decide() {
  reduce();
  if (next_ != Next::kDecide) return;
  next_ = Next::kUpdate;
  for (DeviceQueue* p : active_) {
    Launch& launch = p->stage(Stage::kDecide);
    launch.pass = pass_;
    launch.ranks = step_.totalled && norm_group_ != nullptr ? norm_group_->size() : 0;
  }
  if (step_.kind != StepRecord::kOperation) remember_step();
}

void Optimizer::Engine::run_sweeps(const std::vector<Member*>& members, std::size_t left) {
  std::vector<Batch> batches;
  for (const Member* member : members) {
    const Sweeps& sweeps = sweeps_[member->kind];
    if (sweeps.size() < left) continue;
    const KernelKey& variant = sweeps[sweeps.size() - left];
    const rules::Access& access = binding_.kinds[member->kind].rule->passes[variant.pass];
    add_to_batch(batches, *member, variant, variant.factored && access.line_sums);
  }
  for (Batch& batch : batches) batch.jobs = batch.queue->sweep(batch.variant, batch.records, batch.line_sums);
  combine_shards(batches);
  for (const Batch& batch : batches) {
    if (left == 1 || (batch.variant.sums == 0 && !batch.line_sums)) continue;
    Launch& launch = batch.queue->stage(Stage::kSettle, batch.jobs);
    launch.pass = batch.variant.pass;
    launch.columns = batch.columns;
    launch.line_sums = batch.line_sums;
  }
}

void Optimizer::Engine::update(Ids ids) {
  decide();
  std::vector<Member*> pointwise;
  std::vector<Member*> matrices;
  for (Member* member : pending(ids, &Member::updated)) {
    (member->matrix != nullptr ? matrices : pointwise).push_back(member);
  }
  update_matrices(matrices);

  // Rules with fewer passes start later, so that all of them finish, and gather their metrics, together.
  std::size_t phases = 0;
  for (const Sweeps& sweeps : sweeps_) phases = std::max(phases, sweeps.size());
  for (std::size_t left = phases; left > 0; --left) run_sweeps(pointwise, left);
}

void Optimizer::Engine::submit() {
  // GPUs first, so that they work while the CPU does.
  for (const Device::Kind kind : {Device::cuda, Device::cpu}) {
    for (DeviceQueue* p : active_) {
      if (p->device().kind == kind) p->submit();
    }
  }
}

}  // namespace schuss
