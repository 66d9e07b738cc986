#include "recipe/selector.h"

#include <algorithm>

#include "recipe/roles.h"

namespace schuss {
namespace {

template <class Item, class Test>
bool empty_or_any(const std::vector<Item>& items, Test test) {
  return items.empty() || std::ranges::any_of(items, test);
}

std::vector<Selector> read_nested(Fields& fields, std::string_view key,
                                  const std::vector<std::string>& tags) {
  std::vector<Selector> selectors;
  fields.each(key, [&](const std::string& path, const Value& item) {
    Fields nested(path, item);
    nested.allow_only(Selector::keys());
    selectors.push_back(Selector::read(nested, tags));
    if (nested.checked().empty()) nested.refuse("is empty. Give it a selector, or remove it.");
    return nested.checked();
  });
  return selectors;
}

}  // namespace

const Names& Selector::keys() {
  static const Names names{"match", "role", "module", "ndim", "max_side", "tagged", "any", "not"};
  return names;
}

Selector Selector::read(Fields& fields, const std::vector<std::string>& known_tags) {
  for (const std::string_view key : keys()) {
    const Value* value = fields.given().find(key);
    // Taking these as absent would select every parameter.
    if (value != nullptr && key != "not" && (value->is_none() || *value == Value(List{}))) {
      throw Error("'" + fields.name(key) + "' is empty. Give it a value, or remove it.");
    }
  }
  Selector selector;
  for (const std::string& pattern : fields.texts("match")) selector.match.emplace_back(pattern);
  for (const std::string& pattern : fields.texts("module")) selector.module.emplace_back(pattern);
  fields.each("role", [&](const std::string& path, const Value& item) {
    selector.roles.push_back(static_cast<Role>(read_choice(path, item, role_names())));
    return std::string(name_of(selector.roles.back()));
  });
  fields.each("ndim", [&](const std::string& path, const Value& item) {
    return selector.ndims.emplace_back(read_count(path, item));
  });
  selector.max_side = fields.count("max_side");
  selector.tagged = fields.texts("tagged");
  const Names tags(known_tags.begin(), known_tags.end());
  for (const std::string& tag : selector.tagged) {
    if (contains(tags, tag)) continue;
    fields.refuse("selects the tag '" + tag + "', which no earlier entry gives. " +
                  (tags.empty() ? "Add one with 'tag' before it." : suggestion(tag, tags)));
  }
  selector.any = read_nested(fields, "any", known_tags);
  selector.none = read_nested(fields, "not", known_tags);
  return selector;
}

bool Selector::holds(const Candidate& candidate) const {
  const ParameterInfo& info = candidate.info;
  if (info.module_classes.empty() && (!module.empty() || (!roles.empty() && !info.role))) {
    throw Error("The recipe selects by 'role' or 'module', but the module that owns '" + info.name +
                "' is not known. Pass the model itself, not its parameters.");
  }
  const auto nested = [&](const Selector& selector) { return selector.holds(candidate); };
  return empty_or_any(roles, [&](Role role) { return role == candidate.role; }) &&
         empty_or_any(ndims, [&](std::int64_t ndim) { return std::cmp_equal(ndim, info.shape.size()); }) &&
         (!max_side || std::ranges::all_of(info.shape, [&](std::int64_t n) { return n <= max_side; })) &&
         empty_or_any(tagged, [&](const auto& tag) { return std::ranges::count(candidate.tags, tag) > 0; }) &&
         empty_or_any(match, [&](const Glob& glob) { return glob.fits(info.name); }) &&
         empty_or_any(module, [&](const Glob& glob) { return glob.fits_any(info.module_classes); }) &&
         empty_or_any(any, nested) && std::ranges::none_of(none, nested);
}

}  // namespace schuss
