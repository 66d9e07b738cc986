#include "matrix/rate_factor.h"

#include <cmath>

namespace schuss::matrix {

RateFactor::RateFactor(OptionReader& option, std::string_view key, Kind if_absent, Kind if_none)
    : kind_(option.find(key) != nullptr ? if_none : if_absent) {
  constexpr std::string_view kNames[] = {"original", "match_rms_adamw", "spectral_unclamped",
                                         "none",     "rms_norm",        "spectral_norm"};
  option.custom(
      key,
      [&](const Value& value) {
        kind_ = Kind(read_choice(key, value, kNames));
        return Value(std::string(kNames[kind_]));
      },
      kind_ == if_none ? Value() : Value(std::string(kNames[kind_])));
}

double RateFactor::of(i64 rows, i64 columns) const {
  const auto m = double(rows);
  const auto n = double(columns);
  switch (kind_) {
    case kOriginal:
      return std::sqrt(greater(1.0, m / n));
    case kMatchRmsAdamW:
    case kRmsNorm:
      return 0.2 * std::sqrt(greater(m, n));
    case kSpectral:
    case kSpectralNorm:
      return std::sqrt(m / n);
    default:
      return 1;
  }
}

}  // namespace schuss::matrix
