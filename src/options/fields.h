/// Reads one dictionary of a recipe key by key, and keeps a clean copy of what it has read. Nothing is filled
/// in: options, which have defaults, go through OptionReader.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "options/checks.h"
#include "schuss/value.h"

namespace schuss {

using Names = std::vector<std::string_view>;

Names operator+(Names left, const Names& right);
bool contains(const Names& names, std::string_view name);
Names keys_of(const Dict& dict);

/// A number as it would be typed: 2000, not 2000.0.
Value tidy_number(double number);

/// A key whose value is none counts as absent, since configs spell "not set" that way.
class Fields {
 public:
  /// `path` names the dictionary in errors; it is empty for the outermost one.
  Fields(std::string path, const Value& dictionary);

  /// Throws for the first key that is not one of `known`.
  void allow_only(const Names& known) const;

  [[nodiscard]] const Value* find(std::string_view key) const;
  [[nodiscard]] bool has(std::string_view key) const { return find(key) != nullptr; }
  /// The full name of `key`, or of an item in the list there.
  [[nodiscard]] std::string name(std::string_view key) const;
  [[nodiscard]] std::string name(std::string_view key, std::size_t item) const;
  /// Throws an Error that starts with this dictionary's name. Adding `missing_key`, if any, would mend it.
  [[noreturn]] void refuse(const std::string& why, const char* missing_key = nullptr) const;

  std::optional<double> number(std::string_view key, Range range = {});
  std::optional<std::int64_t> count(std::string_view key, Range range = {.low = 0});
  bool flag(std::string_view key, bool otherwise);
  /// The position of the value in `names`; 0 if it is absent.
  int choice(std::string_view key, const Names& names);
  /// One text or a list of them.
  std::vector<std::string> texts(std::string_view key);

  /// Passes one value, or each of a list, to `read(full name, value)`, and keeps what that returns.
  template <class Read>
  void each(std::string_view key, Read read) {
    const Value* value = find(key);
    if (value == nullptr) return;
    const auto* items = value->get_if<List>();
    if (items == nullptr) return keep(key, read(name(key), *value));
    List clean;
    for (const Value& item : *items) clean.push_back(read(name(key, clean.size()), item));
    keep(key, std::move(clean));
  }

  /// Puts `value` into the clean copy.
  void keep(std::string_view key, Value value) { checked_[key] = std::move(value); }
  /// The clean copy, in the original's order.
  [[nodiscard]] Dict checked() const;
  [[nodiscard]] const Dict& given() const { return *given_; }

 private:
  std::string path_;
  const Dict* given_;
  Dict checked_;
};

}  // namespace schuss
