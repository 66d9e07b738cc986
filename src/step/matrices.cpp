/// Updates the parameters of matrix rules: a sweep, the trip to each matrix's owner, the rule, the trip back,
/// and a sweep. Only some of them are under way at a time, since each needs an fp32 copy.
#include <algorithm>
#include <map>

#include "step/engine.h"

namespace schuss {
namespace {

using Sweep = rules::Matrix<false>;

/// What an owner takes on at a time. On one CPU, little enough to stay in the cache from sweep to sweep.
i64 batch_elements(Device device, const Courier* courier) {
  return device.kind == Device::cpu && courier == nullptr ? 4 << 20 : 64 << 20;
}

}  // namespace

/// Every rank of a courier comes to the same rounds, since they follow from whole shapes and owners alone.
std::vector<std::vector<Optimizer::Engine::Member*>> Optimizer::Engine::rounds_of(
    std::vector<Member*> members) const {
  std::vector<std::vector<Member*>> rounds;
  while (!members.empty()) {
    const std::size_t queue = members[0]->queue;
    const Courier* courier = members[0]->matrix->courier;
    const auto others = std::stable_partition(members.begin(), members.end(), [&](const Member* member) {
      return member->queue == queue && member->matrix->courier == courier;
    });
    // By size, so that equal shapes meet, and so that owners have about as much to do in each round.
    std::stable_sort(members.begin(), others, [](const Member* a, const Member* b) {
      return a->matrix->whole.elements() > b->matrix->whole.elements();
    });
    struct Load {
      std::size_t round;
      i64 elements;
    };
    const i64 limit = batch_elements(active_[queue]->device(), courier);
    const std::size_t first = rounds.size();
    std::map<int, Load> by_owner;
    for (Member* member : std::span(members.begin(), others)) {
      const BoundMatrix& matrix = *member->matrix;
      // Where ranks have copies and not shards, each holds what all the owners work on.
      const i64 copies = courier != nullptr && !matrix.sharded ? courier->size() : 1;
      const i64 elements = matrix.whole.elements() * copies;
      Load& load = by_owner.try_emplace(matrix.owner, Load{first, 0}).first->second;
      if (load.elements > 0 && load.elements + elements > limit) load = {load.round + 1, 0};
      load.elements += elements;
      rounds.resize(std::max(rounds.size(), load.round + 1));
      rounds[load.round].push_back(member);
    }
    members.erase(members.begin(), others);
  }
  return rounds;
}

void Optimizer::Engine::update_round(const std::vector<Member*>& members) {
  DeviceQueue& queue = *active_[members[0]->queue];
  Courier* courier = members[0]->matrix->courier;
  if (!matrix_context_) matrix_context_ = std::make_unique<matrix::MatrixContext>(allocator_);
  matrix::MatrixContext& context = *matrix_context_;
  context.use(*algebra_, queue.device(), threads_);

  std::vector<matrix::View> memory;
  std::vector<Courier::Parcel> parcels;
  for (const Member* member : members) {
    const BoundMatrix& matrix = *member->matrix;
    TensorRecord& record = queue.record(member->record);
    const TensorView part = memory.emplace_back(context.make(matrix.local)).tensor();
    if (!record.has_grad && part.shape.elements() > 0) algebra_->fill(memory.back(), 0);
    record.planes[Sweep::kDirectionPlane].words = part.data;
    Courier::Parcel& parcel = parcels.emplace_back(Courier::Parcel{std::size_t(record.id), part});
    if (!matrix.owned) continue;
    parcel.whole =
        matrix.local == matrix.whole ? part : memory.emplace_back(context.make(matrix.whole)).tensor();
  }
  run_sweeps(members, 2);
  submit();
  if (courier != nullptr) courier->gather(parcels);
  run_matrix_rules(members, parcels);
  if (courier != nullptr) courier->scatter(parcels);
  run_sweeps(members, 1);
  submit();
}

void Optimizer::Engine::run_matrix_rules(const std::vector<Member*>& members,
                                         std::span<const Courier::Parcel> parcels) {
  DeviceQueue& queue = *active_[members[0]->queue];
  const auto settings_of = [&](std::size_t i) { return groups_[queue.record(members[i]->record).group]; };
  // A rule without state may as well work on a step that is skipped, and so need not wait to be told.
  bool waits = queue.device().kind == Device::cpu;
  for (std::size_t i = 0; i < members.size(); ++i) waits |= settings_of(i)->matrix->updates_each;
  const std::vector<TensorStep> steps = waits ? queue.tensor_steps() : std::vector<TensorStep>();

  std::map<const matrix::Rule*, std::vector<matrix::MatrixStack>> parts;
  std::vector<std::pair<std::size_t, matrix::View>> wholes;
  for (std::size_t i = 0; i < members.size(); ++i) {
    const auto& [id, part, whole] = parcels[i];
    if (!whole || (waits && !steps[id].active)) continue;
    const matrix::Rule* rule = settings_of(i)->matrix.get();
    std::ranges::copy(rule->parts(*whole), std::back_inserter(parts[rule]));
    if (rule->updates_each) wholes.emplace_back(i, *whole);
  }
  for (const auto& [rule, its_parts] : parts) rule->update_batch(*matrix_context_, its_parts);

  for (const auto& [i, whole] : wholes) {
    const std::size_t id = parcels[i].parameter;
    const matrix::MatrixStep step = {.x = whole,
                                     .count = i64(steps[id].count),
                                     .rate = steps[id].coefficients.get<Sweep::Coefficients>().inner_rate,
                                     .seed = formats::noise_key(settings_of(i)->record.seed, u32(id), 0)};
    if (settings_of(i)->matrix->update_parameter(*matrix_context_, step, members[i]->matrix->state)) continue;
    if (!failure_) {
      failure_ = "could not decompose a matrix of " + describe_parameter(names_[id], id) +
                 ", and keeps the last good result. If a gradient was not finite, set 'skip_nonfinite'.";
    }
  }
}

}  // namespace schuss
