/// The linear algebra that a host lends to the matrix rules.
#pragma once

#include <cstdint>
#include <span>
#include <variant>

#include "schuss/tensor.h"

namespace schuss {

/// A tensor of a floating-point type with any strides, counted in elements. It is never empty.
struct Array {
  void* data = nullptr;
  Shape shape = {};
  Shape strides = {};
  DType dtype = DType::float32;
  Device device = {};

  static Array of(const TensorView& dense);
};

/// Each operation writes into `out`. The arrays of one call have the same number of dimensions, and an input
/// with an extent of 1 is repeated along that dimension. On CUDA the work is ordered with Allocator::stream.
class LinearAlgebra {
 public:
  enum class Operation : std::uint8_t { add, multiply, divide, maximum, power };

  virtual ~LinearAlgebra() = default;

  /// The type in which the device multiplies matrices fastest.
  [[nodiscard]] virtual DType fastest_type(Device /*device*/) { return DType::float32; }

  virtual void fill(const Array& out, double value) = 0;
  /// out = keep out + take x. With `keep` at 0, `out` is not read. With `take` at 1 as well this is a copy,
  /// between any types and devices, and a copy to or from the CPU's memory is done with it on return.
  virtual void mix(const Array& out, double keep, const Array& x, double take) = 0;
  /// Element by element. `out` may be `x`, or of a narrower type. Only a number is a maximum's second
  /// operand.
  virtual void apply(Operation operation, const Array& out, const Array& x,
                     const std::variant<Array, double>& y) = 0;
  /// The Euclidean norm along the dimensions in which `out` has an extent of 1.
  virtual void norm(const Array& out, const Array& x) = 0;
  /// Position i of `out` along `dimension` is position `order[i]` of `x`.
  virtual void select(const Array& out, const Array& x, std::size_t dimension,
                      std::span<const std::int64_t> order) = 0;
  /// `out` gets the rows of the matrix `x` that have the largest L1 norms, the earlier of two equal ones
  /// first, and the float64 vector `positions` their numbers. This and `put_rows` work on the CPU unless they
  /// are overridden, and so wait for a GPU.
  virtual void take_largest_rows(const Array& out, const Array& positions, const Array& x);
  /// Row `positions[i]` of `out` becomes row i of `x`. The other rows stay.
  virtual void put_rows(const Array& out, const Array& positions, const Array& x);

  /// out = keep out + take a b, for matrices or stacks of them, of one type. With `keep` at 0, `out` is not
  /// read. In each matrix either the rows or the columns are contiguous.
  virtual void multiply(const Array& out, double keep, const Array& a, const Array& b, double take) = 0;
  /// The eigenvalues of a symmetric float32 or float64 matrix in rising order, and the vectors as columns.
  /// Returns false if it does not converge.
  [[nodiscard]] virtual bool eigh(const Array& values, const Array& vectors, const Array& a) = 0;
  /// The orthonormal factor of the thin QR decomposition of a float32 matrix that is not wider than tall.
  virtual void qr(const Array& out, const Array& a) = 0;
};

}  // namespace schuss
