#include "options/option_reader.h"

#include <cmath>

namespace schuss {
namespace {

Range range_of(rules::Bound bound) {
  using rules::Bound;
  switch (bound) {
    case Bound::kNonNegative:
      return {.low = 0};
    case Bound::kPositive:
      return {.low = 0, .open_low = true};
    case Bound::kNonPositive:
      return {.high = 0};
    case Bound::kBelowOne:
      return {.low = 0, .high = 1, .open_high = true};
    case Bound::kUpToOne:
      return {.low = 0, .high = 1};
    case Bound::kInsideOne:
      return {.low = 0, .high = 1, .open_low = true, .open_high = true};
    default:
      return {};
  }
}

}  // namespace

const Value* OptionReader::find(std::string_view key) const {
  const Value* value = given_.find(key);
  return value != nullptr ? value : preset_.find(key);
}

void OptionReader::keep(std::string_view key, const Value& value) {
  if (record_ != nullptr) (*record_)[key] = value;
}

void OptionReader::number(std::string_view key, double& value, rules::Bound bound) {
  number(key, value, range_of(bound));
}

void OptionReader::number(std::string_view key, double& value, Range range) {
  if (const Value* given = find(key)) value = read_number(key, *given, range);
  keep(key, value);
}

void OptionReader::optional(std::string_view key, double& value, rules::Bound bound) {
  optional(key, value, range_of(bound));
}

void OptionReader::optional(std::string_view key, double& value, Range range) {
  if (const Value* given = find(key)) value = given->is_none() ? kUnset : read_number(key, *given, range);
  keep(key, value == kUnset ? Value() : Value(value));
}

void OptionReader::limit(std::string_view key, double& value) {
  if (const Value* given = find(key))
    value = *given == Value(HUGE_VAL) ? kHuge : read_number(key, *given, {.low = 1});
  keep(key, value == kHuge ? HUGE_VAL : value);
}

void OptionReader::numbers(std::string_view key, std::span<double> values, rules::Bound bound) {
  if (const Value* given = find(key)) {
    const auto* list = given->get_if<List>();
    if (list == nullptr || list->size() != values.size()) {
      throw Error("'" + std::string(key) + "' must be a list of " + (values.size() == 2 ? "two" : "three") +
                  " numbers, but is " + given->repr() + ".");
    }
    for (std::size_t i = 0; i < values.size(); ++i) values[i] = read_number(key, (*list)[i], range_of(bound));
  }
  if (record_ != nullptr) keep(key, List(values.begin(), values.end()));
}

void OptionReader::count(std::string_view key, i64& value, Range range) {
  if (const Value* given = find(key)) value = read_count(key, *given, range);
  keep(key, value);
}

void OptionReader::flag(std::string_view key, bool& value) {
  if (const Value* given = find(key)) value = read_flag(key, *given);
  keep(key, value);
}

}  // namespace schuss
