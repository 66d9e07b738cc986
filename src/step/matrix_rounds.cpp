#include "step/matrix_rounds.h"

#include <algorithm>
#include <cstddef>

namespace schuss {
namespace {

using Sweep = rules::Matrix<false>;

/// What an owner takes on at a time. On one CPU, little enough to stay in the cache from sweep to sweep.
i64 batch_elements(Device device, const Courier* courier) {
  return device.kind == Device::cpu && courier == nullptr ? 4 << 20 : 64 << 20;
}

i64 aligned(const Shape& shape) {
  return matrix::MatrixContext::kAlignment * ceil_div(shape.elements(), matrix::MatrixContext::kAlignment);
}

/// The fp32 copy of this rank's part, and on the owner of a sharded matrix that of the whole.
i64 copy_floats(const BoundMatrix& matrix) {
  return aligned(matrix.local) + (matrix.owned && matrix.local != matrix.whole ? aligned(matrix.whole) : 0);
}

/// The floats at this offset in a tensor's Sweep::Coefficients.
TensorView on_device(DeviceQueue& queue, std::size_t id, std::size_t offset, const Shape& shape) {
  u32* words = queue.tensor_steps_on_device()[id].coefficients.words;
  return {words + offset / 4, shape, DType::float32, queue.device()};
}

void undo_if_invalid(DeviceQueue& queue, std::size_t id, const matrix::View& out,
                     const matrix::View& previous, const matrix::View& norm) {
  const Undo undo = {static_cast<float*>(out.data), static_cast<float*>(previous.data),
                     static_cast<float*>(norm.data), out.shape.elements(), i64(id)};
  const Command command = {.stage = Stage::kUndo,
                           .teams = ceil_div(undo.elements, Undo::kChunk),
                           .launch = {.notices = queue.backend().notices(),
                                      .tensor_steps = queue.tensor_steps_on_device(),
                                      .undo = undo}};
  queue.backend().run({&command, 1});
}

/// Every rank of a courier comes to the same rounds, since they follow from whole shapes and owners alone.
std::vector<BoundParameters> rounds_of(BoundParameters matrices) {
  std::vector<BoundParameters> rounds;
  while (!matrices.empty()) {
    const DeviceQueue* queue = matrices[0]->kernels->queue;
    const Courier* courier = matrices[0]->matrix->courier;
    const auto others = std::stable_partition(matrices.begin(), matrices.end(), [&](const BoundParameter* p) {
      return p->kernels->queue == queue && p->matrix->courier == courier;
    });
    // By size, so that equal shapes meet, and so that owners have about as much to do in each round.
    std::stable_sort(matrices.begin(), others, [](const BoundParameter* a, const BoundParameter* b) {
      return a->matrix->whole.elements() > b->matrix->whole.elements();
    });
    struct Load {
      std::size_t round;
      i64 elements;
    };
    const i64 limit = batch_elements(queue->device(), courier);
    const std::size_t first = rounds.size();
    std::map<int, Load> by_owner;
    for (BoundParameter* p : std::span(matrices.begin(), others)) {
      const BoundMatrix& matrix = *p->matrix;
      // Where ranks have copies and not shards, each holds what all the owners work on.
      const i64 copies = courier != nullptr && !matrix.sharded ? courier->size() : 1;
      const i64 elements = matrix.whole.elements() * copies;
      Load& load = by_owner.try_emplace(matrix.owner, Load{first, 0}).first->second;
      if (load.elements > 0 && load.elements + elements > limit) load = {load.round + 1, 0};
      load.elements += elements;
      rounds.resize(std::max(rounds.size(), load.round + 1));
      rounds[load.round].push_back(p);
    }
    matrices.erase(matrices.begin(), others);
  }
  return rounds;
}

}  // namespace

void MatrixRounds::begin(BoundParameters matrices, const StepInputs& inputs) {
  for (auto& [queue, work] : work_) {
    work.context.release();
    work.steps.clear();
    work.left = 0;
  }
  std::map<DeviceQueue*, std::pair<i64, i64>> floats;  // Of the block, and of what the host allocates itself.
  std::size_t number = 0;
  for (const BoundParameters& round : rounds_of(std::move(matrices))) {
    DeviceQueue* queue = round[0]->kernels->queue;
    Work& work = work_.try_emplace(queue, allocator_).first->second;
    work.context.use(*inputs.algebra, queue->device(), inputs.threads);
    work.left += round.size();
    auto& [block, host] = floats[queue];
    std::pair<const matrix::Rule*, Shape> prepared = {};
    matrix::WorkingMemory one;
    i64 copies = 0;
    i64 batch = 0;
    i64 update = 0;
    for (BoundParameter* p : round) {
      p->matrix->round = number;
      copies += copy_floats(*p->matrix);
      if (!p->matrix->owned) continue;
      const std::pair kind(groups_[p->record.group].matrix.get(), p->matrix->whole);
      if (std::exchange(prepared, kind) != kind) one = kind.first->prepare(work.context, kind.second);
      batch += one.batch;
      update = greater(update, one.update);
      host = greater(host, one.host);
    }
    block = greater(block, copies + greater(batch, update));
    if (round[0]->matrix->courier != nullptr) host = greater(host, 2 * copies);  // To send and to receive.
    ++number;
  }
  for (const auto& [queue, needed] : floats) {
    Work& work = work_.at(queue);
    const std::shared_ptr<void> block = work.context.reserve(needed.first);
    if (queue->backend().capturing()) work.captured.push_back(block);
    // This is freed at once, and so is there for the host to take.
    if (needed.second > 0) allocator_.scratch(4 * needed.second, queue->device());
  }
}

void MatrixRounds::update(const BoundParameters& matrices, const RunSweeps& run_sweeps) {
  std::map<std::size_t, BoundParameters> rounds;
  for (BoundParameter* p : matrices) rounds[p->matrix->round].push_back(p);
  for (const auto& [number, round] : rounds) {
    update_round(round, run_sweeps);
    Work& work = work_.at(round[0]->kernels->queue);
    if ((work.left -= round.size()) == 0) work.context.release();
  }
}

void MatrixRounds::update_round(const BoundParameters& round, const RunSweeps& run_sweeps) {
  DeviceQueue& queue = *round[0]->kernels->queue;
  Courier* courier = round[0]->matrix->courier;
  i64 end = 0;
  for (const BoundParameter* p : round) end += copy_floats(*p->matrix);
  matrix::MatrixContext& context = work_.at(&queue).context;
  const matrix::View copies = context.make({end});
  const auto take = [&](const Shape& shape) { return copies.as(shape, end -= aligned(shape)).tensor(); };

  std::vector<Courier::Parcel> parcels;
  for (const BoundParameter* p : round) {
    const BoundMatrix& matrix = *p->matrix;
    TensorRecord& record = queue.record(p->index);
    const TensorView part = take(matrix.local);
    if (!record.has_grad && part.shape.elements() > 0) context.algebra().fill(Array::of(part), 0);
    record.planes[Sweep::kDirectionPlane].words = part.data;
    Courier::Parcel& parcel = parcels.emplace_back(Courier::Parcel{std::size_t(record.id), part});
    if (matrix.owned) parcel.whole = matrix.local == matrix.whole ? part : take(matrix.whole);
  }
  run_sweeps(round, 2);
  if (courier != nullptr) courier->gather(parcels);
  run_rules(round, parcels);
  if (courier != nullptr) courier->scatter(parcels);
  run_sweeps(round, 1);
}

void MatrixRounds::run_rules(const BoundParameters& round, std::span<const Courier::Parcel> parcels) {
  DeviceQueue& queue = *round[0]->kernels->queue;
  Work& work = work_.at(&queue);
  const auto settings_of = [&](std::size_t i) { return &groups_[round[i]->record.group]; };
  std::vector<std::size_t> due;
  std::map<const matrix::Rule*, std::vector<matrix::MatrixStack>> parts;
  for (std::size_t i = 0; i < round.size(); ++i) {
    const auto& [id, part, whole] = parcels[i];
    if (!whole) continue;
    const matrix::Rule* rule = settings_of(i)->matrix.get();
    // The step's one wait for a GPU.
    if (work.steps.empty() && (rule->needs_count || queue.device().kind == Device::cpu))
      work.steps = queue.tensor_steps();
    if (!work.steps.empty() && !work.steps[id].active) continue;
    std::ranges::copy(rule->parts(*whole), std::back_inserter(parts[rule]));
    due.push_back(i);
  }
  for (const auto& [rule, its_parts] : parts) rule->update_batch(work.context, its_parts);

  for (const std::size_t i : due) {
    const std::size_t id = parcels[i].parameter;
    const rules::MatrixOptions& sweeps = settings_of(i)->matrix->sweeps;
    matrix::MatrixStep step = {.x = *parcels[i].whole,
                               .count = work.steps.empty() ? 0 : i64(work.steps[id].count),
                               .rate = on_device(queue, id, offsetof(Sweep::Coefficients, inner_rate), {}),
                               .seed = formats::noise_key(settings_of(i)->record.seed, u32(id), 0),
                               .momentum = sweeps.inner_momentum,
                               .beta2 = sweeps.inner_beta2,
                               .undo_if_invalid = std::bind_front(undo_if_invalid, std::ref(queue), id)};
    if (settings_of(i)->matrix->needs_count) {
      const auto scheduled = work.steps[id].coefficients.get<Sweep::Coefficients>();
      step.momentum = scheduled.inner_momentum;
      step.beta2 = scheduled.inner_beta2;
    } else if (!settings_of(i)->schedules[GroupRecord::kBeta2].empty()) {
      step.beta2_on_device = on_device(queue, id, offsetof(Sweep::Coefficients, inner_average), {2, 1});
    }
    const bool worked = settings_of(i)->matrix->update_parameter(work.context, step, round[i]->matrix->state);
    volatile u64& failed = queue.backend().notices()->failed_decomposition;
    if (!worked && failed == 0) failed = id + 1;
  }
}

}  // namespace schuss
