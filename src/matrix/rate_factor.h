/// The factor k by which Muon and its relatives adjust the learning rate to a matrix's shape.
#pragma once

#include "options/option_reader.h"
#include "schuss/tensor.h"

namespace schuss::matrix {

class RateFactor {
 public:
  /// Dion has other names for two of them.
  enum Kind : u8 { kOriginal, kMatchRmsAdamW, kSpectral, kNone, kRmsNorm, kSpectralNorm };

  RateFactor() = default;
  RateFactor(OptionReader& option, std::string_view key, Kind if_absent, Kind if_none);

  /// For a matrix with these numbers of outputs and inputs.
  [[nodiscard]] double of(i64 rows, i64 columns) const;

 private:
  Kind kind_ = kNone;
};

}  // namespace schuss::matrix
