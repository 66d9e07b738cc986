/// Shell-style patterns for the names of parameters and classes.
#pragma once

#include <span>
#include <string>

namespace schuss {

class Glob {
 public:
  explicit Glob(std::string pattern);

  [[nodiscard]] const std::string& pattern() const { return pattern_; }
  [[nodiscard]] bool fits(const std::string& name) const;
  [[nodiscard]] bool fits_any(std::span<const std::string> names) const;

  /// For a glob that fits none of `names`: a sentence that offers one that does, or else shows some names.
  [[nodiscard]] std::string advice(std::span<const std::string> names) const;

 private:
  std::string pattern_;
  std::string literal_;  ///< Text that every fitting name contains. Looking for it rules most names out fast.
};

}  // namespace schuss
