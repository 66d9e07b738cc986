/// Views of memory that the caller owns.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>

namespace schuss {

enum class DType : std::uint8_t { float32, bfloat16, float16, float64, int32, int16, int8, uint8 };

std::size_t size_of(DType dtype);
/// The name that torch gives the type.
const char* name_of(DType dtype);

struct Device {
  enum Kind : std::uint8_t { cpu, cuda };
  Kind kind = cpu;
  int index = 0;

  bool operator==(const Device&) const = default;
  [[nodiscard]] std::string name() const;
};

/// Up to eight extents.
class Shape {
 public:
  static constexpr std::size_t kMaxDimensions = 8;

  Shape() = default;
  Shape(std::initializer_list<std::int64_t> extents) : Shape(std::span(extents.begin(), extents.size())) {}
  explicit Shape(std::span<const std::int64_t> extents);

  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] bool empty() const { return size_ == 0; }
  std::int64_t& operator[](std::size_t i) { return extents_[i]; }
  std::int64_t operator[](std::size_t i) const { return extents_[i]; }
  [[nodiscard]] const std::int64_t* begin() const { return extents_.data(); }
  [[nodiscard]] const std::int64_t* end() const { return extents_.data() + size_; }
  [[nodiscard]] std::int64_t elements() const {
    std::int64_t count = 1;
    for (const std::int64_t extent : *this) count *= extent;
    return count;
  }
  bool operator==(const Shape&) const = default;
  /// As Python prints a tuple.
  [[nodiscard]] std::string repr() const;

 private:
  std::array<std::int64_t, kMaxDimensions> extents_{};
  std::size_t size_ = 0;
};

/// A dense tensor in row-major order. It needs only the alignment of one element.
struct TensorView {
  void* data = nullptr;
  Shape shape = {};
  DType dtype = DType::float32;
  Device device = {};
};

}  // namespace schuss
