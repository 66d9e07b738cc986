#include "matrix/view.h"

namespace schuss::matrix {
namespace {

Shape inserted(const Shape& shape, std::size_t position, i64 extent) {
  std::vector<i64> extents(shape.begin(), shape.end());
  extents.insert(extents.begin() + std::ptrdiff_t(position), extent);
  return shape_of(extents);
}

void* advanced(const Array& array, i64 elements) {
  return array.data != nullptr ? static_cast<char*>(array.data) + elements * size_of(array.dtype) : nullptr;
}

}  // namespace

View::View(const TensorView& dense, std::shared_ptr<void> memory)
    : Array(Array::of(dense)), memory(std::move(memory)) {}

bool View::is_dense() const {
  const Shape dense = Array::of(tensor()).strides;
  for (std::size_t i = 0; i < dimensions(); ++i) {
    if (shape[i] > 1 && strides[i] != dense[i]) return false;
  }
  return true;
}

View View::swapped(std::size_t one, std::size_t other) const {
  View view = *this;
  std::swap(view.shape[one], view.shape[other]);
  std::swap(view.strides[one], view.strides[other]);
  return view;
}

View View::range(std::size_t dimension, i64 start, i64 length) const {
  View view = *this;
  view.data = advanced(*this, start * strides[dimension]);
  view.shape[dimension] = length;
  return view;
}

View View::operator[](i64 position) const {
  View view = range(0, position, 1);
  view.shape = Shape(std::span(shape.begin() + 1, shape.end()));
  view.strides = Shape(std::span(strides.begin() + 1, strides.end()));
  return view;
}

View View::split(std::size_t dimension, i64 pieces) const {
  View view = range(dimension, 0, shape[dimension] / pieces);
  view.strides = inserted(strides, dimension, view.shape[dimension] * strides[dimension]);
  view.shape = inserted(view.shape, dimension, pieces);
  return view;
}

View View::diagonal() const {
  View view = range(dimensions() - 1, 0, 1);
  view.strides[dimensions() - 2] += strides[dimensions() - 1];
  return view;
}

View View::as(const Shape& other, i64 start) const {
  return {{advanced(*this, start), other, dtype, device}, memory};
}

View View::around(std::size_t dimension) const {
  const i64 after = Array::of(tensor()).strides[dimension];
  return as({shape.elements() / shape[dimension] / after, shape[dimension], after});
}

Shape shape_of(const std::vector<i64>& extents) {
  return Shape(std::vector<std::int64_t>(extents.begin(), extents.end()));
}

Shape stacked(i64 count, const Shape& shape) { return inserted(shape, 0, count); }

Shape merged(const Shape& shape, i64 limit) {
  std::vector<i64> extents = {1};
  for (const i64 extent : shape) {
    if (extents.back() == 1 || extent == 1 || extents.back() * extent <= limit) {
      extents.back() *= extent;
    } else {
      extents.push_back(extent);
    }
  }
  return shape_of(extents);
}

}  // namespace schuss::matrix
