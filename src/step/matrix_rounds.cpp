#include "step/matrix_rounds.h"

#include <algorithm>
#include <cstddef>

#include "matrix/rounds.h"

namespace schuss {
namespace {

using Sweep = rules::Matrix<false>;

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

void run_recode(DeviceQueue& queue, const matrix::Recoding& moment) {
  const Shape& shape = moment.values.shape;
  const bool blocked = moment.stored.scales.has_value();
  const Recode recode = {.values = static_cast<float*>(moment.values.data),
                         .words = moment.stored.values.data,
                         .scales = blocked ? static_cast<u32*>(moment.stored.scales->data) : nullptr,
                         .columns = blocked ? shape[shape.size() - 1] : shape.elements(),
                         .noise_key = moment.noise_key,
                         .has_sign = moment.kind == rules::Field::kSigned,
                         .encodes = moment.encodes};
  const Command command = {
      .stage = Stage::kRecode,
      .teams = shape.elements() / recode.columns * ceil_div(recode.columns, formats::kBlock),
      .launch = {.recode = recode}};
  queue.backend().run({&command, 1});
}

matrix::RoundMember member_of(const BoundMatrix& matrix, const Settings& settings) {
  const i64 copies = matrix.courier != nullptr && !matrix.sharded ? matrix.courier->size() : 1;
  return {settings.matrix.get(), matrix.local, matrix.whole, matrix.owner, matrix.owned, copies};
}

}  // namespace

void MatrixRounds::begin(BoundParameters matrices, const StepInputs& inputs) {
  for (auto& [queue, work] : work_) {
    work.context.release();
    work.steps.clear();
    work.left = 0;
  }
  std::map<DeviceQueue*, matrix::RoundMemory> floats;
  std::size_t number = 0;
  while (!matrices.empty()) {
    DeviceQueue* queue = matrices[0]->kernels->queue;
    const Courier* courier = matrices[0]->matrix->courier;
    const auto others = std::stable_partition(matrices.begin(), matrices.end(), [&](const BoundParameter* p) {
      return p->kernels->queue == queue && p->matrix->courier == courier;
    });
    std::vector<matrix::RoundMember> members;
    for (const BoundParameter* p : std::span(matrices.begin(), others))
      members.push_back(member_of(*p->matrix, groups_[p->record.group]));
    Work& work = work_.try_emplace(queue, allocator_).first->second;
    work.context.use(*inputs.algebra, queue->device(), inputs.threads);
    work.left += members.size();
    std::pair<const matrix::Rule*, Shape> prepared = {};
    for (const matrix::Round& round : matrix::rounds_of(members, queue->device(), courier != nullptr)) {
      for (const std::size_t i : round) {
        matrices[i]->matrix->round = number;
        const std::pair kind(members[i].rule, members[i].whole);
        if (members[i].owned && std::exchange(prepared, kind) != kind)
          kind.first->prepare(work.context, kind.second);
      }
      floats[queue].make_room(work.context, members, round, courier != nullptr);
      ++number;
    }
    matrices.erase(matrices.begin(), others);
  }
  for (const auto& [queue, needed] : floats) {
    Work& work = work_.at(queue);
    const std::shared_ptr<void> block = work.context.reserve(needed.block);
    if (queue->backend().capturing()) work.captured.push_back(block);
    // This is freed at once, and so is there for the host to take.
    if (needed.host > 0) allocator_.scratch(4 * needed.host, queue->device());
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
  for (const BoundParameter* p : round)
    end += matrix::copy_floats(member_of(*p->matrix, groups_[p->record.group]));
  matrix::MatrixContext& context = work_.at(&queue).context;
  const matrix::View copies = context.make({end});
  const auto take = [&](const Shape& shape) {
    return copies.as(shape, end -= matrix::aligned_floats(shape)).tensor();
  };
  const auto parcel_for = [&](const BoundParameter* p, int plane) {
    const BoundMatrix& matrix = *p->matrix;
    TensorRecord& record = queue.record(p->index);
    const TensorView part = take(matrix.local);
    if (!record.has_grad && part.shape.elements() > 0) context.algebra().fill(Array::of(part), 0);
    record.planes[plane].words = part.data;
    Courier::Parcel parcel = {std::size_t(record.id), part};
    if (matrix.owned) parcel.whole = matrix.local == matrix.whole ? part : take(matrix.whole);
    return parcel;
  };

  std::vector<Courier::Parcel> parcels;
  std::vector<Courier::Parcel> weights;
  for (const BoundParameter* p : round) {
    parcels.push_back(parcel_for(p, Sweep::kDirectionPlane));
    if (groups_[p->record.group].matrix->sweeps.copies_weight)
      weights.push_back(parcel_for(p, Sweep::kWeightCopyPlane));
  }
  run_sweeps(round, 2);
  if (courier != nullptr) courier->gather(parcels);
  if (courier != nullptr && !weights.empty()) courier->gather(weights);
  run_rules(round, parcels, weights);
  if (courier != nullptr) courier->scatter(parcels);
  run_sweeps(round, 1);
}

void MatrixRounds::run_rules(const BoundParameters& round, std::span<const Courier::Parcel> parcels,
                             std::span<const Courier::Parcel> weights) {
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
    matrix::MatrixStep step = {.id = id,
                               .x = *parcels[i].whole,
                               .count = work.steps.empty() ? 0 : i64(work.steps[id].count),
                               .rate = on_device(queue, id, offsetof(Sweep::Coefficients, inner_rate), {}),
                               .seed = formats::noise_key(settings_of(i)->record.seed, u32(id), 0),
                               .momentum = sweeps.inner_momentum,
                               .beta2 = sweeps.inner_beta2,
                               .undo_if_invalid = std::bind_front(undo_if_invalid, std::ref(queue), id),
                               .recode = std::bind_front(run_recode, std::ref(queue))};
    if (sweeps.copies_weight)
      step.weight = *std::ranges::find(weights, id, &Courier::Parcel::parameter)->whole;
    if (settings_of(i)->matrix->needs_count) {
      const auto scheduled = work.steps[id].coefficients.get<Sweep::Coefficients>();
      step.momentum = scheduled.inner_momentum;
      step.beta2 = scheduled.inner_beta2;
      step.lr = scheduled.rate;
      step.weight_decay = scheduled.weight_decay;
    } else if (!settings_of(i)->schedules[GroupRecord::kBeta2].empty()) {
      step.beta2_on_device = on_device(queue, id, offsetof(Sweep::Coefficients, inner_average), {2, 1});
    }
    const bool worked = settings_of(i)->matrix->update_parameter(work.context, step, round[i]->matrix->state);
    volatile u64& failed = queue.backend().notices()->failed_decomposition;
    if (!worked && failed == 0) failed = id + 1;
  }
}

}  // namespace schuss
