/// The operations that a host's LinearAlgebra need not bring, made of those that it must.
#include "schuss/algebra.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

namespace schuss {
namespace {

Array on_cpu(std::vector<double>& values, const Shape& shape) {
  values.resize(shape.elements());
  return Array::of({values.data(), shape, DType::float64});
}

Array row_of(Array matrix, std::int64_t row) {
  matrix.data =
      static_cast<char*>(matrix.data) + row * matrix.strides[0] * std::int64_t(size_of(matrix.dtype));
  matrix.shape[0] = 1;
  return matrix;
}

}  // namespace

void LinearAlgebra::take_largest_rows(const Array& out, const Array& positions, const Array& x) {
  std::vector<double> norms;
  std::vector<double> values;
  for (std::int64_t row = 0; row < x.shape[0]; ++row) {
    mix(on_cpu(values, {1, x.shape[1]}), 0, row_of(x, row), 1);
    double norm = 0;
    for (const double value : values) norm += std::abs(value);
    norms.push_back(std::isnan(norm) ? HUGE_VAL : norm);
  }
  std::vector<std::int64_t> order(norms.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](std::int64_t row) { return norms[row]; });
  order.resize(out.shape[0]);
  select(out, x, 0, order);
  values.assign(order.begin(), order.end());
  mix(positions, 0, on_cpu(values, positions.shape), 1);
}

void LinearAlgebra::put_rows(const Array& out, const Array& positions, const Array& x) {
  std::vector<double> rows;
  mix(on_cpu(rows, positions.shape), 0, positions, 1);
  for (std::int64_t i = 0; i < x.shape[0]; ++i) mix(row_of(out, std::int64_t(rows[i])), 0, row_of(x, i), 1);
}

}  // namespace schuss
