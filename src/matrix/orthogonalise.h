/// The Newton-Schulz iteration, which moves every singular value of a matrix towards 1.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "matrix/context.h"
#include "matrix/cuts.h"

namespace schuss::matrix {

///   X = D / max(|D|, eps);   for each (a, b, c):   A = X X';   X <- a X + (b A + c A A) X
///
/// With a margin, it starts from X = D / (margin |D| + eps).
class Orthogonaliser {
 public:
  /// Reads the options that start with "ns_".
  Orthogonaliser(OptionReader& option, const Value& default_coefficients);

  /// Replaces each matrix with its result times the part's factor.
  void run(MatrixContext& context, std::span<const MatrixStack> parts, std::span<const double> factors,
           double eps) const;
  [[nodiscard]] double work(const Shape& matrix) const;
  /// The working memory of `run` for each matrix, in floats.
  [[nodiscard]] i64 memory(const MatrixContext& context, const Shape& matrix) const;

 private:
  using Triple = std::array<double, 3>;
  enum Type : u8 { kAuto, kFp32, kBf16, kFp16 };

  Value read_table(const Value& value);
  [[nodiscard]] DType working_type(const MatrixContext& context) const;
  View plain(MatrixContext& context, View x) const;
  View by_gram(MatrixContext& context, View x) const;

  std::vector<Triple> table_;
  double margin_ = kUnset;
  Type type_ = kAuto;
};

}  // namespace schuss::matrix
