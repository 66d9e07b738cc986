#include "values.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

namespace schuss::python {
namespace {

/// Converts one tree. Python's containers may be cyclic or shared, so depth and size are bounded.
class Converter {
 public:
  Value convert(nb::handle object, std::string_view key, int depth) {
    if (depth > kMaxDepth) refuse(key, "is nested more than 64 levels deep. Flatten it.");
    if (++values_ > kMaxValues) refuse(key, "holds more than 1,000,000 values. Shorten it.");
    PyObject* raw = object.ptr();
    if (object.is_none()) return {};
    if (PyBool_Check(raw)) return raw == Py_True;
    if (PyFloat_Check(raw)) return PyFloat_AsDouble(raw);
    if (std::int64_t integer = 0; PyLong_Check(raw) && nb::try_cast(object, integer)) return integer;
    if (std::string text; PyUnicode_Check(raw) && nb::try_cast(object, text)) return text;
    if (nb::hasattr(object, "items")) {
      Dict dict;
      std::size_t keys = 0;
      for (const nb::handle item : object.attr("items")()) {
        std::string name;
        if (!nb::try_cast(item[0], name)) {
          refuse(key, "has the key " + std::string(nb::repr(item[0]).c_str()) + ". Keys must be text.");
        }
        if (++keys > kMaxKeys) refuse(key, "has more than 1,000 keys. Remove some.");
        dict[name] = convert(item[1], name, depth + 1);
      }
      return dict;
    }
    if (PyNumber_Check(raw)) {
      const double number = PyFloat_AsDouble(raw);
      if (PyErr_Occurred() == nullptr) return number;
      PyErr_Clear();
    }
    if (PyAnySet_Check(raw) || (PySequence_Check(raw) != 0 && !PyUnicode_Check(raw) && !PyBytes_Check(raw))) {
      List list;
      for (const nb::handle item : object) list.push_back(convert(item, key, depth + 1));
      return list;
    }
    refuse(key, "cannot hold this " + std::string(nb::inst_name(object).c_str()) +
                    ". Use numbers, text, lists and dictionaries.");
  }

 private:
  static constexpr int kMaxDepth = 64;
  static constexpr std::size_t kMaxValues = 1'000'000;
  static constexpr std::size_t kMaxKeys = 1'000;

  [[noreturn]] static void refuse(std::string_view key, const std::string& why) {
    throw Error("'" + std::string(key) + "' " + why);
  }

  std::size_t values_ = 0;
};

}  // namespace

Value to_value(nb::handle object, std::string_view key) { return Converter().convert(object, key, 0); }

Dict to_dict(nb::handle mapping) {
  const Value value = to_value(mapping, "options");
  if (const auto* dict = value.get_if<Dict>()) return *dict;
  throw Error("options must be a dictionary, but are " + value.repr() + ".");
}

nb::object to_python(const Value& value) {
  if (const auto* flag = value.get_if<bool>()) return nb::bool_(*flag);
  if (const auto* integer = value.get_if<std::int64_t>()) return nb::int_(*integer);
  if (const auto* number = value.get_if<double>()) return nb::float_(*number);
  if (const auto* text = value.get_if<std::string>()) return nb::cast(*text);
  if (const auto* items = value.get_if<List>()) {
    nb::list list;
    for (const Value& item : *items) list.append(to_python(item));
    return list;
  }
  if (const auto* entries = value.get_if<Dict>()) {
    nb::dict dict;
    for (const auto& [key, item] : *entries) dict[nb::cast(key)] = to_python(item);
    return dict;
  }
  return nb::none();
}

}  // namespace schuss::python
