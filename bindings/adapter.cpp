#include "adapter.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>

namespace schuss::python {
namespace {

/// The fields of `Placement` in _step/driver.py.
constexpr int kShard = 0, kShardedOver = 1, kCounted = 2, kCourier = 3, kOwner = 4, kPlacements = 5;

Shape to_shape(nb::handle sequence) {
  const nb::tuple tuple =
      PyTuple_Check(sequence.ptr()) ? nb::borrow<nb::tuple>(sequence) : nb::tuple(sequence);
  std::array<std::int64_t, Shape::kMaxDimensions + 1> extents;
  const std::size_t size = std::min(tuple.size(), extents.size());
  for (std::size_t i = 0; i < size; ++i) extents[i] = nb::cast<std::int64_t>(tuple[i]);
  return Shape(std::span(extents.data(), size));
}

/// A tensor's hash is its address, and having Python say so would cost more than the rest of its reading.
nb::object state_of(nb::handle state, nb::handle parameter) {
  const auto hash = reinterpret_cast<Py_hash_t>(parameter.ptr());
  PyObject* entries = _PyDict_GetItem_KnownHash(state.ptr(), parameter.ptr(), hash);
  if (entries == nullptr && PyErr_Occurred() != nullptr) throw nb::python_error();
  return nb::borrow(entries);
}

/// The local tensor of a DTensor, and anything else as it is.
nb::object local_tensor(nb::handle tensor) {
  static const nb::handle name = interned("_local_tensor");
  return is_tensor_or_parameter(tensor) ? nb::borrow(tensor) : nb::getattr(tensor, name, tensor);
}

}  // namespace

Shard to_shard(nb::handle shard) {
  const auto fields = nb::cast<nb::tuple>(shard);
  return {to_shape(fields[0]), to_shape(fields[1]), nb::cast<bool>(fields[2])};
}

void Adapter::read(const nb::list& groups, const nb::dict& state, nb::handle driver, bool needs_grad,
                   const std::optional<std::vector<ParameterIndex>>& only) {
  release();
  driver_ = nb::borrow(driver);
  state_ = state;
  in_place_ = nb::cast<bool>(driver.attr(interned("reads_in_place")));
  placements_ = driver.attr(interned("placements"));
  const auto as_list = [](const nb::object& items) {
    return !items ? nb::list() : PyList_Check(items.ptr()) ? nb::borrow<nb::list>(items) : nb::list(items);
  };
  const nb::handle grad = interned("grad");
  count_ = 0;
  for (std::size_t number = 0; number < groups.size(); ++number) {
    const nb::object group = groups[number];
    const nb::list parameters = as_list(group[interned("params")]);
    const nb::list names = as_list(item(group, interned("param_names")));
    const nb::object flag = item(group, interned("main_grad"));
    const nb::handle main_grad = flag && nb::bool_(flag) ? interned("main_grad") : nb::handle();
    const auto read_one = [&](std::size_t position) {
      if (position >= parameters.size()) throw nb::index_error();
      Held& held = held_.emplace_back(Held{count_ + position, parameters[position], group});
      if (names.size() == parameters.size()) held.name = names[position];
      held.grad = needs_grad && main_grad ? nb::getattr(held.parameter, main_grad, nb::none()) : nb::none();
      if (needs_grad && held.grad.is_none()) held.grad = nb::getattr(held.parameter, grad);
      add(held, number, needs_grad);
    };
    position_.resize(std::max(position_.size(), count_ + parameters.size()));
    for (std::size_t i = 0; i < (only ? only->size() : parameters.size()); ++i) {
      if (!only && i + 4 < parameters.size()) prefetch(PyList_GET_ITEM(parameters.ptr(), i + 4));
      if (!only || (*only)[i].first == number) read_one(only ? (*only)[i].second : i);
    }
    count_ += parameters.size();
  }
}

void Adapter::add(Held& held, std::size_t group, bool needs_grad) {
  Parameter parameter = {.group = group, .id = held.id};
  position_[held.id] = held_.size() - 1;
  nb::object placements = nb::none();
  if (!placements_.is_none()) {
    const auto placement = nb::cast<nb::tuple>(placements_[held.id]);
    if (!placement[kShard].is_none()) parameter.shard = &shards_.emplace_back(to_shard(placement[kShard]));
    parameter.sharded_over = nb::cast<std::uint32_t>(placement[kShardedOver]);
    parameter.counted = nb::cast<bool>(placement[kCounted]);
    if (const nb::object courier = placement[kCourier]; !courier.is_none()) {
      const auto known =
          std::ranges::find_if(couriers_, [&](const auto& other) { return other.is(courier); });
      parameter.courier = known != couriers_.end() ? &*known : &couriers_.emplace_back(courier);
      parameter.owner = nb::cast<int>(placement[kOwner]);
    }
    placements = placement[kPlacements];
  }
  held.is_dtensor = !placements.is_none();
  const bool is_sliced = parameter.shard != nullptr && !held.is_dtensor;
  const bool is_idle = needs_grad && held.grad.is_none() && !is_sliced;
  if (is_idle && parameter.sharded_over == 0) return;
  held.state = state_of(state_, held.parameter);
  // Another rank may have a gradient for a shard, and will wait for this one's sums.
  if (is_idle && !held.state && !nb::cast<bool>(held.parameter.attr("requires_grad"))) return;
  if (!held.state) held.state = item(state_, held.parameter);  // A subclass may have a hash of its own.
  if (held.name) nb::try_cast(held.name, parameter.name);

  if (!in_place_ || is_sliced || !read_in_place(held, placements, parameter)) {
    const std::string name = describe(held);
    held.stand_in = driver_.attr("localize")(held.id, held.parameter, held.grad, held.group, name);
    if (held.stand_in.is_none()) return;
    parameter.weight = view(held.stand_in.attr("weight"), name);
    const nb::object grad = held.stand_in.attr("grad");
    parameter.grad = grad.is_none() ? std::nullopt : std::optional(view(grad, "the gradient of " + name));
  }
  held.device = parameter.weight.device;
  parameters_.push_back(parameter);
}

bool Adapter::read_in_place(Held& held, nb::handle placements, Parameter& parameter) {
  static const nb::handle is_neg = interned("is_neg");
  const std::optional<TensorView> weight =
      try_view(held.is_dtensor ? local_tensor(held.parameter) : held.parameter);
  if (!weight) return false;
  parameter.weight = *weight;
  if (held.grad.is_none()) return true;
  nb::object grad = held.grad;
  if (held.is_dtensor) {
    static const nb::handle names[] = {interned("_spec"), interned("placements")};
    const nb::object spec = nb::getattr(grad, names[0], nb::none());
    if (spec.is_none() || !nb::getattr(spec, names[1]).equal(placements)) return false;
    grad = local_tensor(grad);
  }
  parameter.grad = try_view(grad);
  // Neither a ZeroTensor nor a lazily negated gradient holds its own values.
  return parameter.grad && parameter.grad->data != nullptr && grad.attr(is_neg)().is(Py_False);
}

void Adapter::release() {
  parameters_.clear();
  shards_.clear();
  couriers_.clear();
  held_.clear();
  driver_ = state_ = placements_ = {};
}

nb::list Adapter::originals() const {
  nb::list tensors;
  for (const Parameter& p : parameters_) tensors.append(held_[position_[p.id.value_or(0)]].parameter);
  return tensors;
}

std::string Adapter::describe(const Held& held) {
  return "parameter " +
         (held.name ? "\"" + std::string(nb::str(held.name).c_str()) + "\"" : std::to_string(held.id));
}

nb::object Adapter::stand_in(const Held& held) const {
  if (held.stand_in) return held.stand_in;
  return driver_.attr("stand_in")(held.parameter, nb::none(), held.group, describe(held));
}

std::optional<TensorView> Adapter::find(std::size_t id, const char* name) {
  const Held& own = held(id);
  nb::object tensor;
  if (own.stand_in) {
    tensor = own.stand_in.attr("find")(name);
  } else if (own.state) {
    tensor = item(own.state, interned(name));
  }
  if (!tensor || tensor.is_none()) return std::nullopt;
  std::optional<TensorView> found = try_view(own.is_dtensor ? local_tensor(tensor) : tensor);
  if (found && (own.stand_in || found->device == own.device)) return found;
  if (!own.stand_in) tensor = driver_.attr("adopt")(own.parameter, name);
  return view(tensor, "the state '" + std::string(name) + "' of " + describe(own));
}

TensorView Adapter::create(std::size_t id, const StateSpec& spec, Device /*device*/) {
  const Held& own = held(id);
  const nb::object tensor = own.stand_in || own.is_dtensor ? stand_in(own).attr("create")(spec)
                                                           : driver_.attr("create")(own.parameter, spec);
  return view(tensor, "the new state of " + describe(own));
}

void Adapter::convert(std::size_t id, const StateSpec& spec) {
  stand_in(held(id)).attr("convert")(spec.name, describe(held(id)));
}

std::shared_ptr<void> Adapter::scratch(std::size_t bytes, Device device) {
  const nb::gil_scoped_acquire gil;
  const nb::module_ torch = nb::module_::import_("torch");
  nb::object tensor =
      torch.attr("empty")(bytes, nb::arg("dtype") = torch.attr("uint8"), nb::arg("device") = device.name());
  void* data = view(tensor, "the optimizer's working memory").data;
  return {data, [owner = tensor.release()](void*) {
            const nb::gil_scoped_acquire gil;
            owner.dec_ref();
          }};
}

void* Adapter::stream(Device device) {
  const nb::gil_scoped_acquire gil;
  return current_stream(device);
}

PythonCourier::PythonCourier(nb::handle courier)
    : courier_(nb::borrow(courier)),
      size_(nb::cast<int>(courier_.attr("size"))),
      rank_(nb::cast<int>(courier_.attr("rank"))) {}

void PythonCourier::send(const char* method, std::span<const Parcel> parcels) const {
  const nb::gil_scoped_acquire gil;
  nb::list tuples;
  for (const auto& [id, part, whole] : parcels) {
    tuples.append(nb::make_tuple(id, to_tensor(part), whole ? to_tensor(*whole) : nb::none()));
  }
  courier_.attr(method)(tuples);
}

void PythonCollective::all_gather(const TensorView& own, const TensorView& all) {
  const nb::gil_scoped_acquire gil;
  ranks_.attr("all_gather")(to_tensor(own), to_tensor(all));
}

}  // namespace schuss::python
