#include "options/checks.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <numeric>
#include <optional>

namespace schuss {
namespace {

[[noreturn]] void refuse(std::string_view key, const Value& value, const std::string& wanted) {
  throw Error("'" + std::string(key) + "' must be " + wanted + ", but is " + value.repr() + ".");
}

std::optional<double> as_number(const Value& value) {
  if (const auto* number = value.get_if<double>()) return *number;
  if (const auto* integer = value.get_if<std::int64_t>()) return static_cast<double>(*integer);
  const auto* text = value.get_if<std::string>();
  if (text == nullptr) return std::nullopt;
  std::string digits = *text;
  std::erase(digits, '_');
  digits.erase(digits.find_last_not_of(" \t") + 1);
  digits.erase(0, digits.find_first_not_of(" \t+"));
  double number = 0;
  const char* last = digits.data() + digits.size();
  const auto [end, status] = std::from_chars(digits.data(), last, number);
  return status == std::errc() && end == last ? std::optional(number) : std::nullopt;
}

bool holds(const Range& range, double x) {
  return (range.open_low ? x > range.low : x >= range.low) &&
         (range.open_high ? x < range.high : x <= range.high);
}

std::string describe(const Range& range) {
  std::string text;
  if (range.low != Range().low) text += (range.open_low ? " > " : " >= ") + Value(range.low).repr();
  if (range.high != Range().high) {
    text += text.empty() ? "" : " and";
    text += (range.open_high ? " < " : " <= ") + Value(range.high).repr();
  }
  return text;
}

std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 1; j <= b.size(); ++j) {
      const std::size_t replaced = diagonal + (letter == b[j - 1] ? 0 : 1);
      diagonal = row[j];
      row[j] = std::min({replaced, row[j] + 1, row[j - 1] + 1});
    }
  }
  return row.back();
}

}  // namespace

double read_number(std::string_view key, const Value& value, Range range) {
  const std::optional<double> number = as_number(value);
  if (!number || !holds(range, *number)) refuse(key, value, "a finite number" + describe(range));
  return *number;
}

std::int64_t read_count(std::string_view key, const Value& value, Range range) {
  const std::optional<double> number = as_number(value);
  if (!number || !holds(range, *number) || *number != std::floor(*number) || std::abs(*number) >= 0x1p63) {
    refuse(key, value, "a whole number" + describe(range));
  }
  const auto* exact = value.get_if<std::int64_t>();
  return exact != nullptr ? *exact : static_cast<std::int64_t>(*number);
}

bool read_flag(std::string_view key, const Value& value) {
  if (const auto* flag = value.get_if<bool>()) return *flag;
  const auto* text = value.get_if<std::string>();
  // NumPy's bools and integers arrive as doubles.
  const std::optional<double> number = text == nullptr ? as_number(value) : std::nullopt;
  if (number == 0.0 || number == 1.0) return number == 1.0;
  const std::string word = text != nullptr ? lowercase(*text) : "";
  if (word != "true" && word != "false") refuse(key, value, "true or false");
  return word == "true";
}

int read_choice(std::string_view key, const Value& value, std::span<const std::string_view> names) {
  const auto* text = value.get_if<std::string>();
  const std::string word = text != nullptr ? lowercase(*text) : "";
  const auto found = std::find(names.begin(), names.end(), word);
  if (found != names.end()) return static_cast<int>(found - names.begin());
  throw Error("'" + std::string(key) + "' cannot be " + value.repr() + ". " + suggestion(word, names));
}

std::string lowercase(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return lower;
}

std::vector<std::string> near_misses(std::string_view word, std::span<const std::string_view> candidates) {
  const std::string lower = lowercase(word);
  const std::size_t limit = std::max<std::size_t>(1, (word.size() + 1) / 3);
  std::vector<std::pair<std::size_t, std::string_view>> near;
  for (const std::string_view candidate : candidates) {
    if (word.size() > candidate.size() + limit) continue;
    const std::size_t distance = edit_distance(lower, lowercase(candidate));
    if (distance <= limit) near.emplace_back(distance, candidate);
  }
  std::sort(near.begin(), near.end());
  std::vector<std::string> words;
  words.reserve(near.size());
  for (const auto& entry : near) words.emplace_back(entry.second);
  return words;
}

std::string suggestion(std::string_view word, std::span<const std::string_view> candidates) {
  const std::vector<std::string> near = near_misses(word, candidates);
  if (!near.empty()) return "Did you mean '" + near.front() + "'?";
  std::string list;
  for (const std::string_view name : candidates) list.append(list.empty() ? "" : ", ").append(name);
  return "Choose from: " + list + ".";
}

}  // namespace schuss
