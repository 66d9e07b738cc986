/// Reads one value by the type of its key, or throws an Error that names the key and what would do.
#pragma once

#include <cstdint>
#include <limits>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "schuss/value.h"

namespace schuss {

/// The finite numbers that a key accepts.
struct Range {
  double low = std::numeric_limits<double>::lowest();
  double high = std::numeric_limits<double>::max();
  bool open_low = false;
  bool open_high = false;
};

/// A number, or text that spells one (YAML 1.1 reads 1e-4 as text). A bool is no number.
double read_number(std::string_view key, const Value& value, Range range = {});
/// A whole number, also when written as 1e4 or as text.
std::int64_t read_count(std::string_view key, const Value& value, Range range = {.low = 0});
/// A bool, 0 or 1, or "true" or "false" in any letter case.
bool read_flag(std::string_view key, const Value& value);
/// The position in `names` of a word, in any letter case.
int read_choice(std::string_view key, const Value& value, std::span<const std::string_view> names);

std::string lowercase(std::string_view text);
/// The candidates that could be what was meant by `word`, nearest first.
std::vector<std::string> near_misses(std::string_view word, std::span<const std::string_view> candidates);
/// "Did you mean 'x'?" if a candidate is near, else a sentence that lists them all.
std::string suggestion(std::string_view word, std::span<const std::string_view> candidates);

}  // namespace schuss
