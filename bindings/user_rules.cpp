/// The registration of users' rules, and the names and traits of all rules.
#include "user_rules.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "module.h"
#include "schuss/detail/rule_traits.h"
#include "schuss/options.h"
#include "values.h"

namespace schuss::python {
namespace {

using detail::rule_traits;
using detail::RuleTraits;
using Pass = std::tuple<bool, unsigned, unsigned, int>;

void register_traced(nb::handle described, std::string type, std::string text,
                     const std::vector<Pass>& passes, int momentum, int beta2, bool reads_shape,
                     bool reads_ndim) {
  detail::TracedCode code = {std::move(type), std::move(text), {}, momentum, beta2, reads_shape, reads_ndim};
  for (const auto& [grad, reads, writes, sums] : passes) code.passes.push_back({grad, reads, writes, sums});
  detail::register_traced_rule(to_user_rule(described), code);
}

std::vector<std::string_view> names_of_rules(bool with_users) {
  std::vector<std::string_view> names = rule_names();
  if (!with_users)
    std::erase_if(names, [](std::string_view name) { return !rule_traits(name).digest.empty(); });
  return names;
}

}  // namespace

detail::UserRule to_user_rule(nb::handle described) {
  using Text = std::string;
  auto [name, origin, digest, lr, weight_decay, fields, options] =
      nb::cast<std::tuple<Text, Text, Text, double, double, std::vector<std::pair<Text, Text>>,
                          std::vector<std::tuple<Text, nb::object, bool, nb::object>>>>(described);
  detail::UserRule rule = {std::move(name), std::move(origin), std::move(digest), lr, weight_decay};
  for (const auto& [field, kind] : fields) rule.fields.push_back({field, kind});
  for (const auto& [key, otherwise, takes_none, choices] : options)
    rule.options.push_back(
        {key, to_value(otherwise, key), takes_none, *to_value(choices, key).get_if<List>()});
  return rule;
}

void bind_user_rules(nb::module_& module) {
  nb::class_<RuleTraits>(module, "RuleTraits")
      .def_ro("base", &RuleTraits::base)
      .def_ro("projected", &RuleTraits::projected)
      .def_ro("operations", &RuleTraits::operations)
      .def_ro("elementwise", &RuleTraits::elementwise)
      .def_ro("reads_ndim", &RuleTraits::reads_ndim)
      .def_ro("adam", &RuleTraits::adam)
      .def_ro("global_sums", &RuleTraits::global_sums);
  module.def("rule_traits", &rule_traits);
  module.def("register_traced_rule", &register_traced);
  module.def("precompile_stages", &detail::precompile_stages);
  module.def("rule_names", &names_of_rules, nb::arg("with_users") = false);
  module.def("rule_digest", [](std::string_view rule) { return rule_traits(rule).digest; });
}

}  // namespace schuss::python
