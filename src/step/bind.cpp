#include "step/bind.h"

#include <algorithm>

namespace schuss {
namespace {

std::size_t id_of(const BindRequest& request, const Parameter& parameter) {
  return parameter.id.value_or(&parameter - request.parameters.data());
}

[[noreturn]] void refuse(const BindRequest& request, const Parameter& parameter,
                         const std::string& predicate) {
  throw Error(describe_parameter(parameter.name, id_of(request, parameter)) + " " + predicate);
}

std::string describe(const Shape& shape, DType dtype, Device device) {
  return std::string(name_of(dtype)) + " of shape " + shape.repr() + " on " + device.name();
}

bool has_aligned_memory(const TensorView& tensor) {
  if (tensor.data == nullptr) return tensor.shape.elements() == 0;
  return reinterpret_cast<std::uintptr_t>(tensor.data) % size_of(tensor.dtype) == 0;
}

/// Weights that are mapped from a file may start at any byte, and the CPU's sweeps take them as they are.
bool has_memory(const TensorView& tensor) {
  return (tensor.device.kind == Device::cpu && tensor.data != nullptr) || has_aligned_memory(tensor);
}

StorageLayout layout_of(const BindRequest& request, const Parameter& p) {
  try {
    return {*request.groups[p.group], p.weight.dtype, p.weight.shape, p.shard};
  } catch (const Error& error) {
    refuse(request, p, error.what());
  }
}

void check_grad(const BindRequest& request, const Parameter& p, const TensorView& grad) {
  if (grad.shape != p.weight.shape || grad.device != p.weight.device || grad.dtype > DType::float16) {
    refuse(request, p,
           "is " + describe(p.weight.shape, p.weight.dtype, p.weight.device) + ", but its gradient is " +
               describe(grad.shape, grad.dtype, grad.device) +
               ". Give it one of the same shape and device, in float32, bfloat16 or float16.");
  }
  if (!has_memory(grad)) refuse(request, p, "has a gradient without aligned memory of its own. Pass a copy.");
}

/// Two threads would update shared memory twice over, in no fixed order.
void check_overlap(const BindRequest& request) {
  struct Span {
    const char *begin, *end;
    const Parameter* parameter;
  };
  std::vector<Span> spans;
  spans.reserve(request.parameters.size());
  for (const Parameter& p : request.parameters) {
    const auto* begin = static_cast<const char*>(p.weight.data);
    const std::size_t bytes = p.weight.shape.elements() * size_of(p.weight.dtype);
    if (bytes > 0 && takes_part(request, p)) spans.push_back({begin, begin + bytes, &p});
  }
  std::ranges::sort(spans, std::less(), &Span::begin);
  for (std::size_t i = 1; i < spans.size(); ++i) {
    if (!std::less()(spans[i].begin, spans[i - 1].end)) continue;
    const auto [one, other] = std::minmax(spans[i - 1].parameter, spans[i].parameter);
    refuse(request, *other,
           "shares memory with " + describe_parameter(one->name, id_of(request, *one)) +
               ". Tie them as one parameter, and list it once.");
  }
}

bool is_owned(const Parameter& p) { return p.courier == nullptr || p.owner == p.courier->rank(); }

void attach(TensorRecord& record, BoundMatrix* matrix, StateRole slot, const TensorView& state) {
  void* data = state.data;
  auto* floats = static_cast<float*>(data);
  switch (slot.kind) {
    case StateRole::kStep:
      record.step = floats;
      break;
    case StateRole::kStarted:
      record.started = floats;
      break;
    case StateRole::kOwned:
      matrix->state[slot.index] = state;
      break;
    case StateRole::kNormAverage:
      record.norm_average = floats;
      break;
    case StateRole::kWords:
      record.planes[slot.index].words = data;
      break;
    case StateRole::kExtra:
      record.planes[slot.index].extra = data;
      break;
    case StateRole::kLine:
      record.line_state[slot.index] = floats;
  }
}

void check_state(const BindRequest& request, const Parameter& p, const StateSpec& spec,
                 const TensorView& state) {
  if (state.shape != spec.shape || state.dtype != spec.dtype || state.device != p.weight.device) {
    refuse(request, p,
           "has the state '" + std::string(spec.name) + "' as " +
               describe(state.shape, state.dtype, state.device) + ", but needs " +
               describe(spec.shape, spec.dtype, p.weight.device) +
               ". After moving a model or changing a format, load the optimizer's state dict again.");
  }
  if (!has_aligned_memory(state)) {
    refuse(request, p, "has the state '" + std::string(spec.name) + "' without memory. Bring it back first.");
  }
}

/// Attaches the state that exists, and says whether that is all of it.
bool find_state(const BindRequest& request, const Parameter& p, const StorageLayout& layout,
                Allocator& allocator, bool may_convert, TensorRecord& record, BoundMatrix* matrix) {
  bool complete = true;
  int moments = 0;
  int found_moments = 0;
  layout.each_state([&](const StateSpec& spec, StateRole slot) {
    if (spec.owned && !is_owned(p)) return;
    std::optional<TensorView> state = allocator.find(record.id, spec.name);
    if (state && may_convert && (state->dtype != spec.dtype || state->shape != spec.shape)) {
      allocator.convert(record.id, spec);
      state = allocator.find(record.id, spec.name);
    }
    const int moment = slot.kind == StateRole::kWords || slot.kind == StateRole::kLine ? 1 : 0;
    moments += moment;
    complete &= state.has_value();
    if (!state) return;
    found_moments += moment;
    check_state(request, p, spec, *state);
    attach(record, matrix, slot, *state);
  });
  record.restart = moments > 0 && found_moments == 0;
  return complete;
}

}  // namespace

std::string describe_parameter(std::string_view name, std::size_t id) {
  return "parameter " + (name.empty() ? std::to_string(id) : "\"" + std::string(name) + "\"");
}

bool takes_part(const BindRequest& request, const Parameter& p) {
  return request.group_takes_part[p.group] && (p.grad || p.sharded_over != 0 || !request.needs_grad);
}

void check_parameters(const BindRequest& request) {
  std::vector<bool> seen;
  for (const Parameter& p : request.parameters) {
    if (p.group >= request.groups.size()) {
      refuse(request, p,
             "is in group " + std::to_string(p.group) + ", which does not exist. Pass that group.");
    }
    const std::size_t id = id_of(request, p);
    if (id >= Notice::kElsewhere) refuse(request, p, "has too large an id. Number the parameters from 0.");
    if (id >= seen.size()) seen.resize(2 * id + 1);
    if (seen[id]) refuse(request, p, "has the id of an earlier one. Give each its own.");
    seen[id] = true;
    if (!takes_part(request, p)) continue;
    if (u64(p.sharded_over) >> request.axes != 0 || (p.sharded_over != 0 && p.shard == nullptr)) {
      refuse(request, p, "is marked as sharded. Give its shard, and each of its axes in the step's inputs.");
    }
    if (request.groups[p.group]->matrix &&
        (p.courier != nullptr ? p.owner < 0 || p.owner >= p.courier->size() : p.sharded_over != 0)) {
      refuse(request, p,
             "is shared between ranks under a matrix rule. Give it a courier, and an owner among its ranks.");
    }
    if (!has_memory(p.weight)) refuse(request, p, "has no memory behind it. Materialise it before the step.");
    if (p.grad) check_grad(request, p, *p.grad);
  }
  check_overlap(request);
}

void bind(const BindRequest& request, Allocator& allocator, bool may_create, Binding& out) {
  out.tensors.clear();
  out.kinds.clear();
  out.matrices.clear();
  std::vector<std::pair<const Parameter*, std::size_t>> incomplete;
  for (const Parameter& p : request.parameters) {
    if (!takes_part(request, p)) continue;
    const std::size_t id = id_of(request, p);
    // An operation on the state alone has nothing to do for a parameter that has never been updated.
    if (!request.needs_grad && !allocator.find(id, "step")) continue;
    const StorageLayout layout = layout_of(request, p);
    TensorRecord record = {.planes = {{p.weight.data}},
                           .grad = p.grad ? p.grad->data : nullptr,
                           .local = layout.local,
                           .whole = layout.whole,
                           .first = layout.first,
                           .id = i32(id),
                           .group = i32(p.group),
                           .sharded_over = p.sharded_over,
                           .has_grad = p.grad.has_value(),
                           .counted = p.counted};
    BoundMatrix* matrix = nullptr;
    if (layout.settings.matrix) {
      matrix = &out.matrices.emplace_back(BoundMatrix{layout.shape, layout.whole_shape, p.courier, p.owner,
                                                      is_owned(p), p.sharded_over != 0,
                                                      std::vector<TensorView>(layout.owned.size())});
    }
    if (!find_state(request, p, layout, allocator, may_create, record, matrix)) {
      if (!may_create) refuse(request, p, "has no state yet. Run one step before capturing a CUDA graph.");
      incomplete.emplace_back(&p, out.tensors.size());
    }
    const SweepKind kind = SweepKind::of(layout, p.grad ? p.grad->dtype : p.weight.dtype);
    const std::size_t position = std::ranges::find(out.kinds, kind) - out.kinds.begin();
    if (position == out.kinds.size()) out.kinds.push_back(kind);
    out.tensors.push_back({record, p.weight.device, position, matrix});
  }
  for (const auto& entry : incomplete) {
    const Parameter& p = *entry.first;
    TensorRecord& record = out.tensors[entry.second].record;
    layout_of(request, p).each_state([&](const StateSpec& spec, StateRole slot) {
      if ((spec.owned && !is_owned(p)) || allocator.find(record.id, spec.name)) return;
      const TensorView state = allocator.create(record.id, spec, p.weight.device);
      check_state(request, p, spec, state);
      attach(record, out.tensors[entry.second].matrix, slot, state);
    });
  }
}

SweepKind SweepKind::of(const StorageLayout& layout, DType grad) {
  static_assert(int(DType::bfloat16) == formats::kBf16 && int(DType::float16) == formats::kFp16);
  SweepKind kind = {layout.settings.rule, layout.unused,   layout.stored,
                    layout.scratch,       layout.factored, formats::Format(grad)};
  std::ranges::copy(layout.formats, kind.planes);
  return kind;
}

KernelKey SweepKind::measure(bool metrics) const {
  return {.measure = true, .summarise = metrics ? 1U : 0U, .grad = grad};
}

Sweeps SweepKind::sweeps(std::string_view operation, bool metrics) const {
  Sweeps all;
  for (std::size_t pass = 0; pass < rule->passes.size(); ++pass) {
    const rules::Access& access = rule->passes[pass];
    if (access.operation != operation) continue;
    KernelKey v = {.rule = rule->id,
                   .pass = int(pass),
                   .reads = access.reads & ~unused,
                   .writes = access.writes & stored,
                   .sums = access.sums,
                   .factored = factored && (access.line_sums || access.line_factors),
                   .grad = access.grad ? grad : formats::kFp32};
    v.reads |= v.writes;
    for (int p = 0; p < kPlanes; ++p) v.planes[p] = (v.reads >> p & 1) != 0 ? planes[p] : formats::kFp32;
    all.push_back(v);
  }
  if (!metrics) {
    all.back().sums = 0;
    return all;
  }
  // Metrics describe values before the update, so a plane is summarised by the pass that first writes it.
  u32 left = stored & ~scratch;
  for (KernelKey& v : all) {
    v.summarise = (&v == &all.back() ? v.reads : v.writes) & left;
    left &= ~v.summarise;
  }
  return all;
}

}  // namespace schuss
