/// Conversion between storage formats, for _checkpoint/formats.py.
#include <nanobind/stl/string.h>

#include "module.h"
#include "schuss/convert.h"
#include "tensors.h"

namespace schuss::python {
namespace {

/// From the values, followed by the scales if there are any.
StoredField to_field(const nb::list& tensors, const std::string& name) {
  StoredField field = {view(tensors[0], "'" + name + "'")};
  if (tensors.size() > 1) field.scales = view(tensors[1], "'" + name + "_scale'");
  return field;
}

}  // namespace

void bind_convert(nb::module_& module) {
  module.attr("BLOCK") = kScaleBlock;
  module.def("convert_field",
             [](const std::string& rule, const std::string& name, const nb::list& from, const nb::list& to) {
               convert_field({{"rule", rule}}, name, to_field(from, name), to_field(to, name));
             });
  module.def("convert_master", [](nb::handle weight, nb::handle from, nb::handle to) {
    convert_master(view(weight, "the weight"), view(from, "the saved master"), view(to, "the new master"));
  });
}

}  // namespace schuss::python
