/// Loops over arrays of any strides and floating-point types.
#pragma once

#include <array>

#include "formats/floats.h"
#include "schuss/algebra.h"

namespace schuss::blas {

inline double load(const Array& x, i64 offset) {
  if (x.dtype == DType::float32) return static_cast<const float*>(x.data)[offset];
  if (x.dtype == DType::float64) return static_cast<const double*>(x.data)[offset];
  const formats::Coded<float> coded = {static_cast<const u16*>(x.data)[offset]};
  return x.dtype == DType::bfloat16 ? formats::Bf16::decode(coded, 0) : formats::Fp16::decode(coded, 0);
}

inline void store(const Array& x, i64 offset, double value) {
  const auto narrow = float(value);
  if (x.dtype == DType::float32) {
    static_cast<float*>(x.data)[offset] = narrow;
  } else if (x.dtype == DType::float64) {
    static_cast<double*>(x.data)[offset] = value;
  } else {
    const auto coded =
        x.dtype == DType::bfloat16 ? formats::Bf16::encode(narrow, 0U) : formats::Fp16::encode(narrow, 0U);
    static_cast<u16*>(x.data)[offset] = u16(coded.word);
  }
}

/// Calls `visit` with each array's offset, for every position in `shape`. An extent of 1 is repeated.
template <std::size_t kArrays, class Visit>
void for_each(const Shape& shape, const std::array<const Array*, kArrays>& arrays, Visit visit,
              std::size_t dimension = 0, std::array<i64, kArrays> offsets = {}) {
  if (shape.empty()) return std::apply(visit, offsets);
  std::array<i64, kArrays> steps;
  for (std::size_t k = 0; k < kArrays; ++k) {
    steps[k] = arrays[k]->shape[dimension] > 1 ? arrays[k]->strides[dimension] : 0;
  }
  for (i64 i = 0; i < shape[dimension]; ++i) {
    if (dimension + 1 == shape.size()) {
      std::apply(visit, offsets);
    } else {
      for_each(shape, arrays, visit, dimension + 1, offsets);
    }
    for (std::size_t k = 0; k < kArrays; ++k) offsets[k] += steps[k];
  }
}

}  // namespace schuss::blas
