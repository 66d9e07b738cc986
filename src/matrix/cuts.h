/// Which matrices a parameter consists of.
#pragma once

#include <optional>
#include <vector>

#include "matrix/view.h"
#include "options/option_reader.h"

namespace schuss::matrix {

/// Matrices of one shape. The first two dimensions count them: by the parameter's leading ones, and by head.
struct MatrixStack : View {
  [[nodiscard]] i64 count() const { return shape[0] * shape[1]; }
  [[nodiscard]] View matrix(i64 number) const { return (*this)[number / shape[1]][number % shape[1]]; }
};

class Cuts {
 public:
  /// A rule that `takes_tensors` has a meaning for any number of dimensions.
  Cuts(OptionReader& option, bool takes_tensors);

  /// Throws Error, with a predicate to be put after the parameter's name, if its shape does not fit.
  [[nodiscard]] std::vector<MatrixStack> parts(const View& whole) const;

 private:
  bool takes_tensors_;
  std::optional<bool> flatten_;
  bool transposed_ = false;
  std::vector<i64> split_sizes_;
  i64 num_heads_ = 1;
};

}  // namespace schuss::matrix
