#include "schuss/tensor.h"

#include "schuss/algebra.h"
#include "schuss/value.h"

namespace schuss {
namespace {

constexpr struct {
  const char* name;
  std::size_t size;
} kTypes[] = {{"float32", 4}, {"bfloat16", 2}, {"float16", 2}, {"float64", 8},
              {"int32", 4},   {"int16", 2},    {"int8", 1},    {"uint8", 1}};

}  // namespace

std::size_t size_of(DType dtype) { return kTypes[static_cast<int>(dtype)].size; }
const char* name_of(DType dtype) { return kTypes[static_cast<int>(dtype)].name; }

std::string Device::name() const { return kind == cpu ? "cpu" : "cuda:" + std::to_string(index); }

Shape::Shape(std::span<const std::int64_t> extents) : size_(extents.size()) {
  if (size_ > kMaxDimensions) {
    throw Error("a tensor has " + std::to_string(size_) + " dimensions, but the limit is 8. Reshape it.");
  }
  for (std::size_t i = 0; i < size_; ++i) {
    if (extents[i] < 0)
      throw Error("a shape has the extent " + std::to_string(extents[i]) + ". Use 0 or more.");
    extents_[i] = extents[i];
  }
}

std::string Shape::repr() const {
  std::string text;
  for (const std::int64_t extent : *this) text += (text.empty() ? "" : ", ") + std::to_string(extent);
  return "(" + text + (size_ == 1 ? ",)" : ")");
}

Array Array::of(const TensorView& dense) {
  Array array = {dense.data, dense.shape, dense.shape, dense.dtype, dense.device};
  std::int64_t stride = 1;
  for (std::size_t i = dense.shape.size(); i-- > 0; stride *= dense.shape[i]) array.strides[i] = stride;
  return array;
}

}  // namespace schuss
