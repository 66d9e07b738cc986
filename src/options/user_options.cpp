#include "options/user_options.h"

#include <algorithm>
#include <cmath>

namespace schuss {
namespace {

Value read_any_number(std::string_view key, const Value& value) {
  const auto* number = value.get_if<double>();
  return number != nullptr && std::isinf(*number) ? *number : read_number(key, value);
}

Value read_value(const detail::UserOption& option, const Value& value) {
  const auto refuse = [&](const std::string& wanted) {
    return Error("'" + option.name + "' must be " + wanted + ", but is " + value.repr() + ".");
  };
  if (value.is_none() && option.takes_none) return value;
  if (!option.choices.empty()) {
    if (std::ranges::count(option.choices, value) == 0)
      throw refuse("one of " + Value(option.choices).repr());
    return value;
  }
  if (option.default_value.get_if<bool>() != nullptr) return read_flag(option.name, value);
  const auto* defaults = option.default_value.get_if<List>();
  if (defaults == nullptr) return read_any_number(option.name, value);
  const auto* given = value.get_if<List>();
  if (given == nullptr || given->size() != defaults->size())
    throw refuse("a list of " + std::to_string(defaults->size()) + " numbers");
  List numbers;
  for (const Value& item : *given) numbers.push_back(read_any_number(option.name, item));
  return numbers;
}

}  // namespace

Value read_user_option(OptionReader& reader, const detail::UserOption& option) {
  const Value* given = reader.find(option.name);
  Value clean = read_value(option, given != nullptr ? *given : option.default_value);
  reader.custom(
      option.name, [&](const Value&) { return clean; }, clean);
  return clean;
}

}  // namespace schuss
