#include "adapter.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

namespace schuss::python {
namespace {

/// Parameters whose tensors are prefetched together.
constexpr std::size_t kBlock = 32;

/// A tensor's hash is its address, and having Python say so would cost more than the rest of its reading.
nb::object state_of(nb::handle state, nb::handle parameter) {
  const auto hash = reinterpret_cast<Py_hash_t>(parameter.ptr());
  PyObject* entries = _PyDict_GetItem_KnownHash(state.ptr(), parameter.ptr(), hash);
  if (entries == nullptr && PyErr_Occurred() != nullptr) throw nb::python_error();
  return nb::borrow(entries);
}

}  // namespace

Shard to_shard(nb::handle shard) {
  return {Shape(nb::cast<Extents>(shard[0])), Shape(nb::cast<Extents>(shard[1])), nb::cast<bool>(shard[2])};
}

void Adapter::read_placements(const nb::object& source) {
  placements_source_.reset();
  placements_.clear();
  couriers_.clear();
  for (const nb::handle own : source) {
    const nb::object courier = own.attr("courier");
    const auto known = std::ranges::find_if(couriers_, [&](const auto& other) { return other.is(courier); });
    placements_.push_back(
        {own.attr("shard").is_none() ? std::nullopt : std::optional(to_shard(own.attr("shard"))),
         nb::cast<std::uint32_t>(own.attr("sharded_over")), nb::cast<bool>(own.attr("counted")),
         courier.is_none()          ? nullptr
         : known != couriers_.end() ? &*known
                                    : &couriers_.emplace_back(courier),
         nb::cast<int>(own.attr("owner")), own.attr("placements")});
  }
  placements_source_ = source;
}

void Adapter::read(const nb::list& groups, const nb::dict& state, nb::handle driver, bool needs_grad,
                   const std::optional<std::vector<ParameterIndex>>& only) {
  release();
  driver_ = nb::borrow(driver);
  state_ = state;
  in_place_ = nb::cast<bool>(driver.attr(interned("reads_in_place")));
  if (const nb::object own = driver.attr(interned("placements")); !own.is(placements_source_))
    read_placements(own);
  const auto as_list = [](const nb::object& items) {
    return !items ? nb::list() : PyList_Check(items.ptr()) ? nb::borrow<nb::list>(items) : nb::list(items);
  };
  count_ = 0;
  for (std::size_t number = 0; number < groups.size(); ++number) {
    const nb::object group = groups[number];
    const nb::list parameters = as_list(group[interned("params")]);
    const nb::list names = as_list(item(group, interned("param_names")));
    const nb::object flag = item(group, interned("main_grad"));
    const bool main_grad = flag && nb::bool_(flag);
    for (std::size_t i = 0; i < (only ? only->size() : parameters.size()); ++i) {
      const auto [in_group, position] = only ? (*only)[i] : ParameterIndex(number, i);
      if (in_group != number || position >= parameters.size()) continue;
      Held& held =
          held_.emplace_back(Held{count_ + position, number, main_grad, parameters[position], group});
      if (names.size() == parameters.size()) held.name = names[position];
    }
    count_ += parameters.size();
  }
  position_.resize(count_);
  const nb::handle grad = interned("grad");
  for (std::size_t first = 0; first < held_.size(); first += kBlock) {
    for (Held& held : prefetched(first, &Held::parameter)) {
      if (needs_grad && held.main_grad) held.grad = nb::getattr(held.parameter, "main_grad", nb::none());
      if (needs_grad && held.grad.is_none()) held.grad = nb::getattr(held.parameter, grad);
    }
    for (Held& held : prefetched(first, &Held::grad)) add(held, needs_grad);
  }
}

std::span<Adapter::Held> Adapter::prefetched(std::size_t first, nb::object Held::*member) {
  const std::span block(&held_[first], std::min(kBlock, held_.size() - first));
  for (const Held& held : block) {
    if (held.*member && block.size() > 1) objects_.push_back(held.*member);
  }
  prefetch(objects_);
  return block;
}

void Adapter::add(Held& held, bool needs_grad) {
  Parameter parameter = {.group = held.group_number, .id = held.id};
  position_[held.id] = &held - held_.data();
  if (!placements_.empty()) {
    const Placement& own = placements_.at(held.id);
    parameter.shard = own.shard ? &*own.shard : nullptr;
    parameter.sharded_over = own.sharded_over;
    parameter.counted = own.counted;
    parameter.courier = own.courier;
    parameter.owner = own.owner;
    held.is_dtensor = !own.placements.is_none();
  }
  const bool is_sliced = parameter.shard != nullptr && !held.is_dtensor;
  const bool is_idle = needs_grad && held.grad.is_none() && !is_sliced;
  if (is_idle && parameter.sharded_over == 0) return;
  held.state = state_of(state_, held.parameter);
  // Another rank may have a gradient for a shard, and will wait for this one's sums.
  if (is_idle && !held.state && !nb::cast<bool>(held.parameter.attr("requires_grad"))) return;
  if (!held.state) held.state = item(state_, held.parameter);  // A subclass may have a hash of its own.
  if (held.name) nb::try_cast(held.name, parameter.name);

  if (!in_place_ || is_sliced || !read_in_place(held, parameter)) {
    const std::string name = describe(held);
    held.stand_in = driver_.attr("localize")(held.id, held.parameter, held.grad, held.group, name);
    if (held.stand_in.is_none()) return;
    parameter.weight = view(held.stand_in.attr("weight"), name);
    const nb::object grad = held.stand_in.attr("grad");
    parameter.grad = grad.is_none() ? std::nullopt : std::optional(view(grad, "the gradient of " + name));
  }
  held.device = parameter.weight.device;
  parameters_.push_back(parameter);
  originals_.append(held.parameter);
}

bool Adapter::read_in_place(const Held& held, Parameter& parameter) {
  static const nb::handle is_neg = interned("is_neg");
  const std::optional<TensorView> weight = try_view(held.local(held.parameter));
  if (!weight) return false;
  parameter.weight = *weight;
  if (held.grad.is_none()) return true;
  if (held.is_dtensor) {
    Placement& own = placements_[held.id];
    const nb::handle spec = dtensor_spec(held.grad);
    if (!spec || (!spec.is(own.grad_spec) && !spec.attr(interned("placements")).equal(own.placements)))
      return false;
    if (!spec.is(own.grad_spec)) own.grad_spec = nb::borrow(spec);
  }
  const nb::handle grad = held.local(held.grad);
  parameter.grad = try_view(grad);
  // Neither a ZeroTensor nor a lazily negated gradient holds its own values.
  return parameter.grad && parameter.grad->data != nullptr && grad.attr(is_neg)().is(Py_False);
}

void Adapter::release() {
  parameters_.clear();
  held_.clear();
  prefetched_ = 0;
  originals_ = {};
  driver_ = state_ = {};
}

std::string Adapter::describe(const Held& held) {
  return "parameter " +
         (held.name ? "\"" + std::string(nb::str(held.name).c_str()) + "\"" : std::to_string(held.id));
}

nb::object Adapter::stand_in(const Held& held) const {
  if (held.stand_in) return held.stand_in;
  return driver_.attr("stand_in")(held.parameter, nb::none(), held.group, describe(held));
}

void Adapter::call_driver(const char* method, std::size_t id, const nb::tuple& arguments) {
  const Held& own = held(id);
  driver_.attr(method)(id, own.parameter, own.group, describe(own), *arguments);
}

std::optional<TensorView> Adapter::find(std::size_t id, const char* name) {
  for (; prefetched_ <= position_[id]; prefetched_ += kBlock) prefetched(prefetched_, &Held::state);
  const Held& own = held(id);
  nb::object tensor;
  if (own.stand_in) {
    tensor = own.stand_in.attr("find")(name);
  } else if (own.state) {
    tensor = item(own.state, interned(name));
  }
  if (!tensor || tensor.is_none()) return std::nullopt;
  std::optional<TensorView> found = try_view(own.local(tensor));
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
