#include "schuss/value.h"

#include <algorithm>
#include <charconv>

namespace schuss {

// Copying or destroying a recursive variant is much code, which every file would otherwise compile anew.
Value::Value(const char* value) : data_(std::string(value)) {}
Value::Value(std::string value) : data_(std::move(value)) {}
Value::Value(List value) : data_(std::move(value)) {}
Value::Value(Dict value) : data_(std::move(value)) {}
Value::Value(const Value&) = default;
Value::Value(Value&&) noexcept = default;
Value& Value::operator=(const Value&) = default;
Value& Value::operator=(Value&&) noexcept = default;
Value::~Value() = default;

Dict::Dict() = default;
Dict::Dict(const Dict&) = default;
Dict::Dict(Dict&&) noexcept = default;
Dict& Dict::operator=(const Dict&) = default;
Dict& Dict::operator=(Dict&&) noexcept = default;
Dict::~Dict() = default;

Dict::Dict(std::initializer_list<Entry> entries) {
  for (const auto& [key, value] : entries) (*this)[key] = value;
}

const Value* Dict::find(std::string_view key) const {
  for (const auto& [name, value] : entries_) {
    if (name == key) return &value;
  }
  return nullptr;
}

const Value& Dict::at(std::string_view key) const {
  if (const Value* value = find(key)) return *value;
  throw Error("'" + std::string(key) + "' is required. Give it a value.");
}

Value& Dict::operator[](std::string_view key) {
  for (auto& [name, value] : entries_) {
    if (name == key) return value;
  }
  return entries_.emplace_back(key, Value()).second;
}

void Dict::erase(std::string_view key) {
  std::erase_if(entries_, [&](const Entry& entry) { return entry.first == key; });
}

void Dict::update(const Dict& other) {
  for (const auto& [key, value] : other) (*this)[key] = value;
}

bool Dict::empty() const { return entries_.empty(); }
std::vector<Dict::Entry>::const_iterator Dict::begin() const { return entries_.begin(); }
std::vector<Dict::Entry>::const_iterator Dict::end() const { return entries_.end(); }

bool Dict::operator==(const Dict& other) const {
  return entries_.size() == other.entries_.size() &&
         std::all_of(entries_.begin(), entries_.end(), [&](const Entry& entry) {
           const Value* value = other.find(entry.first);
           return value != nullptr && *value == entry.second;
         });
}

bool Value::operator==(const Value& other) const { return data_ == other.data_; }

std::string Value::repr() const {
  if (const auto* flag = get_if<bool>()) return *flag ? "True" : "False";
  if (const auto* integer = get_if<std::int64_t>()) return std::to_string(*integer);
  if (const auto* text = get_if<std::string>()) return "'" + *text + "'";
  if (const auto* number = get_if<double>()) {
    char digits[32];
    return {digits, std::to_chars(digits, std::end(digits), *number).ptr};
  }
  std::string items;
  const auto add = [&](const std::string& item) { items += (items.empty() ? "" : ", ") + item; };
  if (const auto* list = get_if<List>()) {
    for (const Value& item : *list) add(item.repr());
    return "[" + items + "]";
  }
  if (const auto* dict = get_if<Dict>()) {
    for (const auto& [key, item] : *dict) add("'" + key + "': " + item.repr());
    return "{" + items + "}";
  }
  return "None";
}

}  // namespace schuss
