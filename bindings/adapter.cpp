#include "adapter.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "values.h"

namespace schuss::python {
namespace {

/// Options that the Python front end carries out itself.
constexpr std::string_view kFrontEnd[] = {"main_grad", "offload", "in_backward", "shard", "reduce_grads"};

Shape to_shape(nb::handle sequence) { return Shape(nb::cast<std::vector<std::int64_t>>(sequence)); }

nb::object item(nb::handle dict, nb::handle key) {
  PyObject* value = PyDict_GetItemWithError(dict.ptr(), key.ptr());
  if (value == nullptr && PyErr_Occurred() != nullptr) throw nb::python_error();
  return nb::borrow(value);
}

/// After a backward pass none of torch's records is in the cache, and waiting for each in turn would be most
/// of a step over small tensors. In these tight loops the waits overlap.
void prefetch_state(const nb::dict& state) {
  std::vector<PyObject*> objects;
  objects.reserve(4 * state.size());
  PyObject* entries = nullptr;
  for (Py_ssize_t i = 0; PyDict_Next(state.ptr(), &i, nullptr, &entries) != 0;) {
    PyObject* entry = nullptr;
    for (Py_ssize_t j = 0; PyDict_Next(entries, &j, nullptr, &entry) != 0;) objects.push_back(entry);
  }
  for (PyObject* object : objects) prefetch(object);
}

/// A tensor hashes in Python, which would cost more than the rest of its reading. But state is mostly in
/// the parameters' order, so this walks along with them.
class StateCursor {
 public:
  explicit StateCursor(nb::handle state) : state_(state) { advance(); }

  nb::object take_if_next(nb::handle parameter) {
    if (!key_.is(parameter)) return {};
    nb::object value = std::move(value_);
    advance();
    return value;
  }

 private:
  void advance() {
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    const bool more = PyDict_Next(state_.ptr(), &position_, &key, &value) != 0;
    key_ = nb::borrow(more ? key : nullptr);
    value_ = nb::borrow(more ? value : nullptr);
  }

  nb::handle state_;
  Py_ssize_t position_ = 0;
  nb::object key_, value_;
};

}  // namespace

Shard to_shard(nb::handle shard) {
  return {to_shape(shard[0]), to_shape(shard[1]), nb::cast<bool>(shard[2])};
}

Group read_group(nb::handle group, const std::string& rule) {
  const auto entries = nb::cast<nb::dict>(group);
  Group result = {{{"rule", entries.contains("rule") ? to_value(entries["rule"], "rule") : Value(rule)}}};
  const auto* text = result.options.at("rule").get_if<std::string>();
  const std::string name = text != nullptr ? *text : result.options.at("rule").repr();
  for (const auto [key, value] : entries) {
    std::string_view option;
    if (!nb::try_cast(key, option) || !is_option(name, option)) continue;
    if (std::ranges::find(kFrontEnd, option) != std::end(kFrontEnd)) {
      result.options[option] = false;
      continue;
    }
    if (option == "lr" && (result.lr = try_view(value)) && result.lr->dtype <= DType::float64) {
      result.options["lr"] = 0.0;
      continue;
    }
    if (option == "lr") result.lr.reset();
    result.options[option] = to_value(value, option);
  }
  return result;
}

void Adapter::read(const nb::list& groups, const nb::dict& state, nb::handle host, bool needs_grad,
                   const std::optional<std::vector<ParameterIndex>>& only) {
  release();
  host_ = nb::borrow(host);
  plain_ = nb::cast<bool>(host.attr("plain"));
  state_ = state;
  struct Source {
    nb::list parameters, names;
    std::size_t first_id;
    bool main_grad;
  };
  std::vector<Source> sources;
  count_ = 0;
  for (const nb::handle group : groups) {
    const nb::object names = item(group, key("param_names"));
    const nb::object main_grad = item(group, key("main_grad"));
    sources.push_back({nb::list(nb::handle(group["params"])),
                       names ? nb::list(nb::handle(names)) : nb::list(), count_,
                       main_grad && nb::bool_(main_grad)});
    count_ += sources.back().parameters.size();
  }
  held_.resize(count_);
  if (!only) prefetch_state(state);

  StateCursor cursor(state);
  const auto read_one = [&](std::size_t group, std::size_t position) {
    const Source& source = sources.at(group);
    Held held = {.parameter = source.parameters[position]};
    if (source.names.size() == source.parameters.size()) held.name = source.names[position];
    held.state = cursor.take_if_next(held.parameter);
    add(std::move(held), group, source.first_id + position, groups[group], source.main_grad, needs_grad);
  };
  if (only) {
    for (const auto& [group, position] : *only) read_one(group, position);
    return;
  }
  for (std::size_t group = 0; group < sources.size(); ++group) {
    const nb::list& list = sources[group].parameters;
    for (std::size_t i = 0; i < list.size(); ++i) {
      if (i + 4 < list.size()) prefetch(PyList_GET_ITEM(list.ptr(), i + 4));
      read_one(group, i);
    }
  }
}

void Adapter::add(Held held, std::size_t group, std::size_t id, nb::handle options, bool main_grad,
                  bool needs_grad) {
  if (main_grad) held.grad = nb::getattr(held.parameter, key("main_grad"), nb::none());
  if (!main_grad || held.grad.is_none()) held.grad = nb::getattr(held.parameter, key("grad"));
  if (!needs_grad) held.grad = nb::none();
  const bool has_grad = !held.grad.is_none();
  if (needs_grad && !has_grad && plain_ && is_plain(held.parameter)) return;
  if (!held.state) held.state = item(state_, held.parameter);

  Parameter parameter = {.group = group, .id = id};
  if (held.name) nb::try_cast(held.name, parameter.name);
  const std::optional<TensorView> weight = plain_ ? try_view(held.parameter) : std::nullopt;
  if (weight && has_grad) parameter.grad = try_view(held.grad);
  // Neither a ZeroTensor nor a lazily negated gradient holds its own values.
  const bool direct = weight && (!has_grad || (parameter.grad && parameter.grad->data != nullptr &&
                                               held.grad.attr(key("is_neg"))().is(Py_False)));
  held.options = nb::borrow(options);
  Held& kept = held_[id] = std::move(held);
  if (direct) {
    parameter.weight = *weight;
    kept.device = weight->device;
  } else {
    localize(kept, parameter, options);
    if (kept.local.is_none()) return;
  }
  parameters_.push_back(parameter);
}

void Adapter::localize(Held& held, Parameter& parameter, nb::handle options) {
  const std::string name = describe(parameter.id.value_or(0));
  held.local = host_.attr("localize")(held.parameter, held.grad, options, name);
  if (held.local.is_none()) return;
  parameter.weight = view(held.local.attr("weight"), name);
  const nb::object grad = held.local.attr("grad");
  parameter.grad = grad.is_none() ? std::nullopt : std::optional(view(grad, "the gradient of " + name));
  if (const nb::object shard = held.local.attr("shard"); !shard.is_none()) {
    parameter.shard = &shards_.emplace_back(to_shard(shard));
  }
  parameter.sharded_over = nb::cast<std::uint32_t>(held.local.attr("sharded_over"));
  parameter.counted = nb::cast<bool>(held.local.attr("counted"));
  if (const nb::object courier = held.local.attr("courier"); !courier.is_none()) {
    const auto known = std::ranges::find_if(couriers_, [&](const Post& post) { return post.is(courier); });
    parameter.courier = known != couriers_.end() ? &*known : &couriers_.emplace_back(courier);
    parameter.owner = nb::cast<int>(held.local.attr("owner"));
  }
}

void Adapter::release() {
  parameters_.clear();
  shards_.clear();
  couriers_.clear();
  held_.clear();
  host_.reset();
  state_.reset();
}

nb::list Adapter::originals() const {
  nb::list tensors;
  for (const Parameter& parameter : parameters_) tensors.append(held_[parameter.id.value_or(0)].parameter);
  return tensors;
}

nb::handle Adapter::key(const char* name) {
  for (const auto& [known, text] : keys_) {
    if (known == name) return text;
  }
  return keys_.emplace_back(name, nb::steal(PyUnicode_InternFromString(name))).second;
}

std::string Adapter::describe(std::size_t id) const {
  const nb::object& name = held_[id].name;
  return "parameter " + (name ? "\"" + std::string(nb::str(name).c_str()) + "\"" : std::to_string(id));
}

std::optional<TensorView> Adapter::find(std::size_t parameter, const char* name) {
  Held& held = held_[parameter];
  nb::object tensor;
  if (held.local) {
    tensor = held.local.attr("find")(name);
  } else if (held.state) {
    tensor = item(held.state, key(name));
  }
  if (!tensor || tensor.is_none()) return std::nullopt;
  const std::optional<TensorView> found = try_view(tensor);
  if (found && (held.local || found->device == held.device)) return found;
  if (!held.local) tensor = host_.attr("adopt")(held.parameter, name);
  return view(tensor, "the state '" + std::string(name) + "' of " + describe(parameter));
}

TensorView Adapter::create(std::size_t parameter, const StateSpec& spec, Device /*device*/) {
  Held& held = held_[parameter];
  const nb::object tensor =
      held.local ? held.local.attr("create")(spec) : host_.attr("create")(held.parameter, spec);
  return view(tensor, "the new state of " + describe(parameter));
}

void Adapter::convert(std::size_t parameter, const StateSpec& spec) {
  const Held& held = held_[parameter];
  const nb::object stand_in =
      held.local ? held.local
                 : host_.attr("stand_in")(held.parameter, nb::none(), held.options, describe(parameter));
  stand_in.attr("convert")(spec.name, describe(parameter));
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

Post::Post(nb::object courier)
    : courier_(std::move(courier)),
      size_(nb::cast<int>(courier_.attr("size"))),
      rank_(nb::cast<int>(courier_.attr("rank"))) {}

void Post::send(const char* method, std::span<const Parcel> parcels) const {
  const nb::gil_scoped_acquire gil;
  nb::list tuples;
  for (const auto& [id, part, whole] : parcels) {
    tuples.append(nb::make_tuple(id, to_tensor(part), whole ? to_tensor(*whole) : nb::none()));
  }
  courier_.attr(method)(tuples);
}

void Ranks::all_gather(const TensorView& own, const TensorView& all) {
  const nb::gil_scoped_acquire gil;
  ranks_.attr("all_gather")(to_tensor(own), to_tensor(all));
}

}  // namespace schuss::python
