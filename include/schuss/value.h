/// Plain data: what options, recipes and saved progress are made of.
#pragma once

#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

namespace schuss {

/// Bad input. It is thrown before anything is changed, and names the key or parameter and the fix.
class Error : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

class Value;
using List = std::vector<Value>;

/// A small map from names to values that keeps the order of insertion.
class Dict {
 public:
  using Entry = std::pair<std::string, Value>;

  Dict();
  Dict(std::initializer_list<Entry> entries);
  Dict(const Dict& other);
  Dict(Dict&& other) noexcept;
  Dict& operator=(const Dict& other);
  Dict& operator=(Dict&& other) noexcept;
  ~Dict();

  /// The value under `key`, or null if there is none.
  [[nodiscard]] const Value* find(std::string_view key) const;
  /// The value under `key`. Throws Error if there is none.
  [[nodiscard]] const Value& at(std::string_view key) const;
  /// The value under `key`, added as none if it is missing.
  Value& operator[](std::string_view key);
  void erase(std::string_view key);
  /// Copies every entry of `other` over this dictionary's.
  void update(const Dict& other);

  [[nodiscard]] bool empty() const;
  [[nodiscard]] std::vector<Entry>::const_iterator begin() const;
  [[nodiscard]] std::vector<Entry>::const_iterator end() const;
  /// Equal entries, in any order.
  bool operator==(const Dict& other) const;

 private:
  std::vector<Entry> entries_;
};

/// None, a bool, an integer, a number, a string, a list or a dictionary.
class Value {
 public:
  Value() = default;
  Value(bool value) : data_(value) {}
  template <std::integral T>
  Value(T value) : data_(static_cast<std::int64_t>(value)) {}
  Value(double value) : data_(value) {}
  Value(const char* value);
  Value(std::string value);
  Value(List value);
  Value(Dict value);
  Value(const Value& other);
  Value(Value&& other) noexcept;
  Value& operator=(const Value& other);
  Value& operator=(Value&& other) noexcept;
  ~Value();

  [[nodiscard]] bool is_none() const { return data_.index() == 0; }
  /// The content if it is a bool, std::int64_t, double, std::string, List or Dict as asked, else null.
  template <class T>
  [[nodiscard]] const T* get_if() const {
    return std::get_if<T>(&data_);
  }
  /// The value as Python would print it.
  [[nodiscard]] std::string repr() const;
  bool operator==(const Value& other) const;

 private:
  std::variant<std::monostate, bool, std::int64_t, double, std::string, List, Dict> data_;
};

}  // namespace schuss
