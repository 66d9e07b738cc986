#include "options/fields.h"

#include <algorithm>
#include <cmath>

#include "schuss/detail/missing_key.h"

namespace schuss {

Names operator+(Names left, const Names& right) {
  left.insert(left.end(), right.begin(), right.end());
  return left;
}

bool contains(const Names& names, std::string_view name) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

Names keys_of(const Dict& dict) {
  Names keys;
  for (const auto& entry : dict) keys.push_back(entry.first);
  return keys;
}

Value tidy_number(double number) {
  const bool whole = number == std::floor(number) && std::abs(number) < 0x1p53;
  return whole ? Value(static_cast<std::int64_t>(number)) : Value(number);
}

Fields::Fields(std::string path, const Value& dictionary)
    : path_(std::move(path)), given_(dictionary.get_if<Dict>()) {
  if (given_ == nullptr) refuse("must be a dictionary, but is " + dictionary.repr() + ".");
}

void Fields::allow_only(const Names& known) const {
  for (const auto& [key, value] : *given_) {
    if (!contains(known, key)) refuse("has the unknown key '" + key + "'. " + suggestion(key, known));
  }
}

const Value* Fields::find(std::string_view key) const {
  const Value* value = given_->find(key);
  return value != nullptr && !value->is_none() ? value : nullptr;
}

std::string Fields::name(std::string_view key) const {
  return (path_.empty() ? "" : path_ + ".") + std::string(key);
}

std::string Fields::name(std::string_view key, std::size_t item) const {
  return name(key) + "[" + std::to_string(item) + "]";
}

void Fields::refuse(const std::string& why, const char* missing_key) const {
  const std::string message = (path_.empty() ? "The recipe " : "'" + path_ + "' ") + why;
  if (missing_key != nullptr) throw detail::MissingKey(message, missing_key);
  throw Error(message);
}

std::optional<double> Fields::number(std::string_view key, Range range) {
  if (!has(key)) return std::nullopt;
  const double number = read_number(name(key), *find(key), range);
  keep(key, tidy_number(number));
  return number;
}

std::optional<std::int64_t> Fields::count(std::string_view key, Range range) {
  if (!has(key)) return std::nullopt;
  const std::int64_t count = read_count(name(key), *find(key), range);
  keep(key, count);
  return count;
}

bool Fields::flag(std::string_view key, bool otherwise) {
  if (!has(key)) return otherwise;
  const bool flag = read_flag(name(key), *find(key));
  keep(key, flag);
  return flag;
}

int Fields::choice(std::string_view key, const Names& names) {
  if (!has(key)) return 0;
  const int position = read_choice(name(key), *find(key), names);
  keep(key, std::string(names[position]));
  return position;
}

std::vector<std::string> Fields::texts(std::string_view key) {
  std::vector<std::string> texts;
  each(key, [&](const std::string& path, const Value& item) {
    const auto* text = item.get_if<std::string>();
    if (text == nullptr) throw Error("'" + path + "' must be text, but is " + item.repr() + ". Quote it.");
    texts.push_back(*text);
    return item;
  });
  return texts;
}

Dict Fields::checked() const {
  Dict ordered;
  for (const auto& entry : *given_) {
    if (const Value* value = checked_.find(entry.first)) ordered[entry.first] = *value;
  }
  return ordered;
}

}  // namespace schuss
