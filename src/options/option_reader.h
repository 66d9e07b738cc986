#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "options/checks.h"
#include "rules/rule.h"
#include "schuss/value.h"

namespace schuss {

/// For the learning rate and weight decay of a running optimizer. A scheduler that runs past its end takes
/// them a little below 0, and torch steps with that.
constexpr Range kScheduledRange = {.low = kUnset, .open_low = true};

/// Fills a struct of options from a dictionary. The struct's `describe` names each member once; reading,
/// checking and listing the defaults all go through that one description.
class OptionReader {
 public:
  /// A key that `given` lacks is looked up in `preset`. `record`, if any, receives every final value.
  OptionReader(const Dict& given, const Dict& preset, Dict* record = nullptr)
      : given_(given), preset_(preset), record_(record) {}

  void number(std::string_view key, double& value, rules::Bound bound);
  /// None is kUnset.
  void optional(std::string_view key, double& value, rules::Bound bound);
  void number(std::string_view key, double& value, Range range);
  void optional(std::string_view key, double& value, Range range);
  /// A factor of at least 1, or infinity, which is kHuge.
  void limit(std::string_view key, double& value);
  /// A list of two or of three.
  void numbers(std::string_view key, std::span<double> values, rules::Bound bound);
  void pair(std::string_view key, double (&values)[2], rules::Bound bound) { numbers(key, values, bound); }
  void count(std::string_view key, i64& value, Range range = {.low = 0});
  void flag(std::string_view key, bool& value);

  template <class Enum>
  void choice(std::string_view key, Enum& value, std::span<const std::string_view> names) {
    if (const Value* given = find(key)) value = static_cast<Enum>(read_choice(key, *given, names));
    if (record_ != nullptr) keep(key, std::string(names[static_cast<int>(value)]));
  }

  /// For a key with a grammar of its own: `read` takes its value and returns the clean form. It is not
  /// called for none.
  template <class Read>
  void custom(std::string_view key, Read read, const Value& otherwise = {}) {
    const Value* given = find(key);
    keep(key, given != nullptr && !given->is_none() ? read(*given) : otherwise);
  }

  [[nodiscard]] const Value* find(std::string_view key) const;

 private:
  void keep(std::string_view key, const Value& value);

  const Dict& given_;
  const Dict& preset_;
  Dict* record_;
};

}  // namespace schuss
