#include "options/user_options.h"

#include <algorithm>
#include <cmath>

namespace schuss {
namespace {

Value read_any_number(std::string_view key, const Value& value) {
  const auto* number = value.get_if<double>();
  return number != nullptr && std::isinf(*number) ? *number : read_number(key, value);
}

/// For `keeps_type`. A number is an integer where it can be one, unless the default or the value is a float.
Value read_typed_number(std::string_view key, const Value& value, const Value& default_value) {
  const double number = *read_any_number(key, value).get_if<double>();
  const bool is_float = (default_value.is_none() ? value : default_value).get_if<double>() != nullptr;
  if (is_float || number != std::trunc(number) || std::abs(number) > 0x1p53) return number;
  return static_cast<std::int64_t>(number);
}

/// For `keeps_type`, where a default of None says nothing of the type.
Value read_untyped(std::string_view key, const Value& value) try {
  return read_typed_number(key, value, {});
} catch (const Error&) {
  return value;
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
  if (option.keeps_type && option.default_value.is_none()) return read_untyped(option.name, value);
  if (option.keeps_type && option.default_value.get_if<std::string>() != nullptr) {
    if (value.get_if<std::string>() == nullptr) throw refuse("text");
    return value;
  }
  const auto number = [&](const Value& item, const Value& default_value) {
    return option.keeps_type ? read_typed_number(option.name, item, default_value)
                             : read_any_number(option.name, item);
  };
  const auto* defaults = option.default_value.get_if<List>();
  if (defaults == nullptr) return number(value, option.default_value);
  const auto* given = value.get_if<List>();
  if (given == nullptr || given->size() != defaults->size())
    throw refuse("a list of " + std::to_string(defaults->size()) + " numbers");
  List numbers;
  for (const Value& item : *given) numbers.push_back(number(item, (*defaults)[numbers.size()]));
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
