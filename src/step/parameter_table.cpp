#include "step/parameter_table.h"

#include <algorithm>

namespace schuss {
namespace {

constexpr std::size_t kIdLimit = (1U << 30) - 1;

std::string describe(const Shape& shape, DType dtype, Device device) {
  return std::string(name_of(dtype)) + " of shape " + shape.repr() + " on " + device.name();
}

bool has_aligned_memory(const TensorView& tensor) {
  if (tensor.data == nullptr) return tensor.shape.elements() == 0;
  return (reinterpret_cast<std::uintptr_t>(tensor.data) & (size_of(tensor.dtype) - 1)) == 0;
}

/// Weights that are mapped from a file may start at any byte, and the CPU's sweeps take them as they are.
bool has_memory(const TensorView& tensor) {
  return (tensor.device.kind == Device::cpu && tensor.data != nullptr) || has_aligned_memory(tensor);
}

bool is_owned(const Parameter& p) { return p.courier == nullptr || p.owner == p.courier->rank(); }

void check(const BoundParameter& entry, const Parameter& p, const Settings& settings, std::size_t axes) {
  if (u64(p.sharded_over) >> axes != 0 || (p.sharded_over != 0 && p.shard == nullptr))
    entry.refuse("is marked as sharded. Give its shard, and each of its axes in the step's inputs.");
  if (settings.matrix &&
      (p.courier != nullptr ? p.owner < 0 || p.owner >= p.courier->size() : p.sharded_over != 0)) {
    entry.refuse(
        "is shared between ranks under a matrix rule. Give it a courier, and an owner among its ranks.");
  }
  if (!has_memory(p.weight)) entry.refuse("has no memory behind it. Materialise it before the step.");
  if (!p.grad) return;
  const TensorView& grad = *p.grad;
  if (grad.shape != p.weight.shape || grad.device != p.weight.device || grad.dtype > DType::float16) {
    entry.refuse("is " + describe(p.weight.shape, p.weight.dtype, p.weight.device) +
                 ", but its gradient is " + describe(grad.shape, grad.dtype, grad.device) +
                 ". Give it one of the same shape and device, in float32, bfloat16 or float16.");
  }
  if (!has_memory(grad)) entry.refuse("has a gradient without aligned memory of its own. Pass a copy.");
}

bool is_current(const BoundParameter& entry, const Parameter& p, u64 structure) {
  const auto fields = [](const Shard& s) { return std::tie(s.global_shape, s.offset, s.even_columns); };
  return entry.structure == structure && entry.weight.dtype == p.weight.dtype &&
         entry.weight.device == p.weight.device && entry.weight.shape == p.weight.shape &&
         (p.shard != nullptr ? entry.shard && fields(*entry.shard) == fields(*p.shard) : !entry.shard) &&
         (!entry.matrix || entry.matrix->owned == is_owned(p));
}

void derive(BoundParameter& entry, const Parameter& p, const Settings& settings, u64 structure) try {
  const StorageLayout layout(settings, p.weight.dtype, p.weight.shape, p.shard);
  const double decay_factor = settings.matrix ? settings.matrix->decay_factor_of(layout.whole_shape) : 1;
  // Nothing is refused from here on, or the next step would take a half-derived entry for a current one.
  entry.structure = structure;
  entry.weight = p.weight;
  entry.shard = p.shard != nullptr ? std::optional(*p.shard) : std::nullopt;
  entry.state.clear();
  layout.each_state([&](const StateSpec& spec, StateRole role) {
    if (!spec.owned || (is_owned(p) && !settings.matrix->host_keeps_state))
      entry.state.emplace_back(spec, role);
  });
  entry.kind = SweepKind::of(layout, p.weight.dtype);
  entry.record = {.dry_matrices = layout.dry_matrices(),
                  .decay_factor = decay_factor,
                  .local = layout.local,
                  .whole = layout.whole,
                  .first = layout.first,
                  .id = entry.record.id,
                  .dimensions = u8(layout.whole_shape.size())};
  entry.matrix.reset(settings.matrix ? new BoundMatrix{layout.shape, layout.whole_shape, is_owned(p),
                                                       std::vector<TensorView>(layout.owned.size())}
                                     : nullptr);
  entry.kernels = nullptr;
  entry.searched = 0;
} catch (const Error& error) {
  entry.refuse(error.what());
}

/// Takes over what may differ from step to step.
void patch(BoundParameter& entry, const Parameter& p) {
  if (std::exchange(entry.weight.data, p.weight.data) != p.weight.data) entry.searched = 0;
  entry.grad = p.grad ? p.grad->data : nullptr;
  entry.kind.grad = formats::Format(p.grad ? p.grad->dtype : p.weight.dtype);
  entry.measured = entry.updated = false;
  TensorRecord& record = entry.record;
  record.planes[0].words = p.weight.data;
  record.group = i32(p.group);
  record.sharded_over = p.sharded_over;
  record.has_grad = p.grad.has_value();
  record.counted = p.counted;
  if (!entry.matrix) return;
  entry.matrix->courier = p.courier;
  entry.matrix->owner = p.owner;
  entry.matrix->sharded = p.sharded_over != 0;
}

void attach(BoundParameter& p, const StateSpec& spec, StateRole role, const TensorView& state) {
  if (state.shape != spec.shape || state.dtype != spec.dtype || state.device != p.weight.device) {
    p.refuse("has the state '" + std::string(spec.name) + "' as " +
             describe(state.shape, state.dtype, state.device) + ", but needs " +
             describe(spec.shape, spec.dtype, p.weight.device) +
             ". After moving a model or changing a format, load the optimizer's state dict again.");
  }
  if (!has_aligned_memory(state))
    p.refuse("has the state '" + std::string(spec.name) + "' without memory. Bring it back first.");
  auto* floats = static_cast<float*>(state.data);
  if (role.kind == StateRole::kStep) p.record.step = floats;
  if (role.kind == StateRole::kStarted) p.record.started = floats;
  if (role.kind == StateRole::kNormAverage) p.record.norm_average = floats;
  if (role.kind == StateRole::kWords) p.record.planes[role.index].words = state.data;
  if (role.kind == StateRole::kExtra) p.record.planes[role.index].extra = state.data;
  if (role.kind == StateRole::kLine) p.record.line_state[role.index] = floats;
  if (role.kind == StateRole::kScalar) p.record.scalars[role.index] = floats;
  if (role.kind == StateRole::kAverage) p.record.average = floats;
  if (role.kind == StateRole::kAverageStarted) p.record.average_started = floats;
  if (role.kind == StateRole::kRadii) p.record.radii = floats;
  if (role.kind == StateRole::kOwned) p.matrix->state[role.index] = state;
}

}  // namespace

std::string BoundParameter::describe() const {
  return "parameter " + (name.empty() ? std::to_string(record.id) : "\"" + name + "\"");
}

void BoundParameter::refuse(const std::string& predicate) const { throw Error(describe() + " " + predicate); }

BoundParameters ParameterTable::select(const GroupTable& groups, const StepOutline& step,
                                       std::span<const Parameter> parameters, std::size_t axes) {
  const auto id_of = [&](const Parameter& p) { return p.id.value_or(&p - parameters.data()); };
  for (const Parameter& p : parameters) {
    if (id_of(p) >= kIdLimit)
      throw Error("the id " + std::to_string(id_of(p)) + " is too large. Number the parameters from 0.");
    if (id_of(p) >= size()) entries_.resize(id_of(p) + 1);
  }
  ++calls_;
  BoundParameters chosen;
  chosen.reserve(parameters.size());
  bool moved = false;
  for (const Parameter& p : parameters) {
    BoundParameter& entry = entries_[id_of(p)];
    entry.record.id = i32(id_of(p));
    if (entry.name != p.name) entry.name = p.name;
    if (p.group >= groups.size())
      entry.refuse("is in group " + std::to_string(p.group) + ", which does not exist. Pass that group.");
    if (std::exchange(entry.passed, calls_) == calls_)
      entry.refuse("has the id of an earlier one. Give each its own.");
    if (!step.takes_part[p.group] || (step.record.needs_grad && !p.grad && p.sharded_over == 0)) continue;
    check(entry, p, groups[p.group], axes);
    // An operation on the state alone has nothing to do for a parameter that has never been updated.
    if (!step.record.needs_grad && !allocator_.find(id_of(p), "step")) continue;
    const u64 structure = groups.structure(p.group);
    if (!is_current(entry, p, structure)) derive(entry, p, groups[p.group], structure);
    patch(entry, p);
    moved |= entry.searched == 0 || entry.searched != last_search_ || entry.wave > 0;
    entry.chosen = calls_;
    chosen.push_back(&entry);
  }
  if (moved) order_overlaps(chosen);
  return chosen;
}

/// Parameters that share memory are updated one after the other, in the order in which they were passed.
void ParameterTable::order_overlaps(const BoundParameters& parameters) {
  struct Span {
    std::uintptr_t begin, end;
    std::size_t position;
  };
  std::vector<Span> spans;
  last_search_ = calls_;
  for (BoundParameter* const& p : parameters) {
    p->searched = calls_;
    p->wave = 0;
    const auto begin = reinterpret_cast<std::uintptr_t>(p->weight.data);
    const std::size_t bytes = p->record.local.elements() * size_of(p->weight.dtype);
    if (bytes > 0) spans.push_back({begin, begin + bytes, std::size_t(&p - parameters.data())});
  }
  std::ranges::sort(spans, {}, &Span::begin);
  for (auto first = spans.begin(), last = first; first != spans.end(); first = last) {
    for (std::uintptr_t end = first->end; last != spans.end() && last->begin < end; ++last)
      end = std::max(end, last->end);
    std::ranges::sort(first, last, {}, &Span::position);
    for (auto span = first; span != last; ++span) parameters[span->position]->wave = int(span - first);
  }
}

bool ParameterTable::find_state(BoundParameter& p, bool may_convert) {
  std::size_t found = 0;
  bool has_moments = false;
  bool found_moments = false;
  for (const auto& [spec, role] : p.state) {
    std::optional<TensorView> state = allocator_.find(p.record.id, spec.name);
    if (state && may_convert && (state->dtype != spec.dtype || state->shape != spec.shape)) {
      allocator_.convert(p.record.id, spec);
      state = allocator_.find(p.record.id, spec.name);
    }
    const bool is_moment = role.kind == StateRole::kWords || role.kind == StateRole::kLine;
    has_moments |= is_moment;
    if (role.kind == StateRole::kAverage) p.record.restart_average = !state;
    if (!state) continue;
    attach(p, spec, role, *state);
    found_moments |= is_moment;
    ++found;
  }
  p.record.restart = has_moments && !found_moments;
  return found == p.state.size();
}

void ParameterTable::attach_state(const BoundParameters& parameters, bool may_create) {
  BoundParameters incomplete;
  for (BoundParameter* p : parameters) {
    if (find_state(*p, may_create)) continue;
    if (!may_create) p->refuse("has no state yet. Run one step before capturing a CUDA graph.");
    incomplete.push_back(p);
  }
  for (BoundParameter* p : incomplete) {
    for (const auto& [spec, role] : p->state) {
      if (allocator_.find(p->record.id, spec.name)) continue;
      attach(*p, spec, role, allocator_.create(p->record.id, spec, p->weight.device));
    }
  }
}

void ParameterTable::choose_kernels(BoundParameter& p, DeviceQueue& queue, std::string_view operation,
                                    const StepRecord& step) {
  const auto fits = [&](const Kernels& k) {
    return k.queue == &queue && k.kind == p.kind && k.operation == operation && k.measured == step.measured &&
           k.metrics == step.metrics;
  };
  if (p.kernels != nullptr && fits(*p.kernels)) return;
  auto found = std::ranges::find_if(kernels_, fits);
  if (found == kernels_.end()) {
    const std::vector<KernelKey> sweeps = p.kind.sweeps(operation, step.metrics);
    for (const KernelKey& key : sweeps) {
      if (step.measured || !key.measure) queue.backend().prepare(key, *p.kind.rule);
    }
    kernels_.push_back({&queue, p.kind, std::string(operation), step.measured, step.metrics, sweeps});
    found = kernels_.end() - 1;
  }
  queue.cut(p.record.local, found->sweeps, p.jobs);
  p.kernels = &*found;
}

}  // namespace schuss
