#include "recipe/glob.h"

#include <fnmatch.h>

#include <algorithm>
#include <set>
#include <utility>

#include "options/checks.h"
#include "recipe/roles.h"

namespace schuss {
namespace {

/// `pattern` with each word that no name has replaced by the nearest that one has.
std::string respelled(std::string_view pattern, std::span<const std::string> names) {
  std::set<std::string_view> distinct;
  for (const std::string& name : names) {
    for (const std::string_view word : components(name)) distinct.insert(word);
  }
  const Names words(distinct.begin(), distinct.end());
  std::string result;
  for (std::size_t begin = 0; begin < pattern.size();) {
    const std::size_t end = std::min(pattern.find_first_of(".*?", begin), pattern.size());
    const std::string_view word = pattern.substr(begin, end - begin);
    const bool known = word.empty() || distinct.contains(word);
    const std::vector<std::string> near = known ? std::vector<std::string>() : near_misses(word, words);
    result.append(near.empty() ? word : near.front()).append(pattern.substr(end, 1));
    begin = end + 1;
  }
  return result;
}

}  // namespace

Glob::Glob(std::string pattern) : pattern_(std::move(pattern)) {
  const std::string_view plain = std::string_view(pattern_).substr(0, pattern_.find('['));
  for (std::size_t begin = 0; begin < plain.size();) {
    const std::size_t end = std::min(plain.find_first_of("*?", begin), plain.size());
    if (end - begin > literal_.size()) literal_ = plain.substr(begin, end - begin);
    begin = end + 1;
  }
}

bool Glob::fits(const std::string& name) const {
  return name.find(literal_) != std::string::npos &&
         fnmatch(pattern_.c_str(), name.c_str(), FNM_NOESCAPE) == 0;
}

bool Glob::fits_any(std::span<const std::string> names) const {
  return std::ranges::any_of(names, [&](const std::string& name) { return fits(name); });
}

std::string Glob::advice(std::span<const std::string> names) const {
  for (const std::string& core : {pattern_, respelled(pattern_, names)}) {
    for (const Glob& glob : {Glob(core), Glob(core + "*"), Glob("*" + core), Glob("*" + core + "*")}) {
      const auto found =
          std::ranges::find_if(names, [&](const std::string& name) { return glob.fits(name); });
      if (found == names.end()) continue;
      const std::string example = *found == glob.pattern() ? "" : ", which fits '" + *found + "'";
      return "Did you mean '" + glob.pattern() + "'" + example + "?";
    }
  }
  constexpr std::size_t kExamples = 4;
  std::string examples = "The names include";
  for (std::size_t i = 0, count = std::min(kExamples, names.size()); i < count; ++i) {
    examples += " '" + names[i * names.size() / count] + (i + 1 < count ? "'," : "'.");
  }
  return examples;
}

}  // namespace schuss
