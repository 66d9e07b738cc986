/// Ways to look at an array without moving its values.
#pragma once

#include <memory>
#include <vector>

#include "lane/base.h"
#include "schuss/algebra.h"

namespace schuss::matrix {

struct View : Array {
  View() = default;
  View(const TensorView& dense, std::shared_ptr<void> memory = {});

  [[nodiscard]] std::size_t dimensions() const { return shape.size(); }
  /// Of the last two dimensions.
  [[nodiscard]] i64 rows() const { return shape[dimensions() - 2]; }
  [[nodiscard]] i64 columns() const { return shape[dimensions() - 1]; }
  [[nodiscard]] bool is_dense() const;

  [[nodiscard]] View swapped(std::size_t one, std::size_t other) const;
  [[nodiscard]] View t() const { return swapped(dimensions() - 2, dimensions() - 1); }
  [[nodiscard]] View range(std::size_t dimension, i64 start, i64 length) const;
  /// One position along the first dimension, which is dropped.
  [[nodiscard]] View operator[](i64 position) const;
  /// Cuts a dimension into two, of which the first has `pieces` positions.
  [[nodiscard]] View split(std::size_t dimension, i64 pieces) const;
  /// Of each matrix, as a column.
  [[nodiscard]] View diagonal() const;
  /// For a dense view: its elements from `start` on, in another shape.
  [[nodiscard]] View as(const Shape& other, i64 start = 0) const;
  /// For a dense view: the three dimensions before, at and after this one.
  [[nodiscard]] View around(std::size_t dimension) const;
  [[nodiscard]] TensorView tensor() const { return {data, shape, dtype, device}; }

  std::shared_ptr<void> memory;  ///< If it is working memory.
};

Shape shape_of(const std::vector<i64>& extents);
/// `shape` with one more dimension in front.
Shape stacked(i64 count, const Shape& shape);
/// Multiplies neighbouring extents together, from the left, while they stay within `limit`. Ones go.
Shape merged(const Shape& shape, i64 limit);

}  // namespace schuss::matrix
