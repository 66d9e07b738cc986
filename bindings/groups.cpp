#include "groups.h"

#include <nanobind/stl/string_view.h>

#include <algorithm>

#include "values.h"

namespace schuss::python {
namespace {

/// Options that the Python front end carries out itself.
constexpr std::string_view kFrontEnd[] = {"main_grad", "offload", "in_backward", "shard", "reduce_grads"};

bool is_immutable(nb::handle value) {
  PyObject* raw = value.ptr();
  if (PyTuple_CheckExact(raw))
    return std::ranges::all_of(std::span(&PyTuple_GET_ITEM(raw, 0), PyTuple_GET_SIZE(raw)), is_immutable);
  return raw == Py_None || PyBool_Check(raw) || PyFloat_CheckExact(raw) || PyLong_CheckExact(raw) ||
         PyUnicode_CheckExact(raw);
}

}  // namespace

bool GroupReader::refresh(const nb::dict& entries, std::vector<Item>& items, Group& group) {
  auto next = items.begin();
  for (const auto [key, value] : entries) {
    if (!PyUnicode_Check(key.ptr())) continue;
    if (next == items.end() || !next->key.is(key)) return false;
    Item& item = *next++;
    if (!item.is_option || item.value.is(value)) continue;
    const auto option = nb::cast<std::string_view>(key);
    if (option == "lr") group.lr = try_view(value);
    if (group.lr && group.lr->dtype > DType::float64) group.lr.reset();
    group.options[option] = option == "lr" && group.lr ? Value(0.0) : to_value(value, option);
    item.value = is_immutable(value) ? nb::borrow(value) : nb::object();
  }
  return next == items.end();
}

const std::vector<Group>& GroupReader::read(const nb::list& groups) {
  groups_.resize(groups.size());
  items_.resize(groups.size());
  for (std::size_t i = 0; i < groups_.size(); ++i) {
    const auto entries = nb::cast<nb::dict>(groups[i]);
    const nb::object named = item(entries, interned("rule"));
    const Value rule = named ? to_value(named, "rule") : Value(rule_);
    const Value* known = groups_[i].options.find("rule");
    if (known != nullptr && *known == rule && refresh(entries, items_[i], groups_[i])) continue;
    const std::string name =
        rule.get_if<std::string>() != nullptr ? *rule.get_if<std::string>() : rule.repr();
    items_[i].clear();
    groups_[i] = {{{"rule", rule}}};
    for (const auto [key, value] : entries) {
      if (!PyUnicode_Check(key.ptr())) continue;
      std::string_view option;
      const bool used = nb::try_cast(key, option) && is_option(name, option);
      const bool is_front_end = used && std::ranges::count(kFrontEnd, option) > 0;
      if (is_front_end) groups_[i].options[option] = false;  // An alias may preset it.
      items_[i].push_back({nb::borrow(key), used && !is_front_end});
    }
    refresh(entries, items_[i], groups_[i]);
  }
  return groups_;
}

Options read_group(nb::handle group, const std::string& rule) {
  return GroupReader(rule).read(nb::list(nb::make_tuple(group)))[0].options;
}

nb::bytes signature(const nb::list& groups) {
  const nb::handle requires_grad = interned("requires_grad");
  std::vector<std::intptr_t> words;
  for (const nb::handle group : groups) {
    words.push_back(0);
    for (const nb::handle parameter : group[interned("params")]) {
      words.push_back(reinterpret_cast<std::intptr_t>(parameter.ptr()));
      words.push_back(reinterpret_cast<std::intptr_t>(Py_TYPE(parameter.ptr())));
      words.push_back(nb::getattr(parameter, requires_grad).is(Py_True) ? 1 : 2);
    }
  }
  return nb::bytes(words.data(), std::span(words).size_bytes());
}

}  // namespace schuss::python
