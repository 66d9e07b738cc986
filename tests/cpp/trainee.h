/// Tensors of random values and an optimizer over them, for tests of the public API.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <deque>
#include <map>
#include <random>
#include <span>
#include <string>
#include <vector>

#include "schuss/optimizer.h"

namespace schuss::test {

inline std::span<float> floats(const TensorView& tensor) {
  return {static_cast<float*>(tensor.data), std::size_t(tensor.shape.elements())};
}

/// Bytes by name: equal exactly if every bit is.
using Snapshot = std::map<std::string, std::string>;

/// The names under which two snapshots differ, which is all that a failure can usefully print.
inline std::string differences(const Snapshot& a, const Snapshot& b) {
  std::string names = a.size() == b.size() ? "" : "(the number of entries) ";
  for (const auto& [name, bytes] : a) {
    if (!b.contains(name) || b.at(name) != bytes) names += name + " ";
  }
  return names;
}

class Trainee {
 public:
  Trainee(const Options& options, const std::vector<Shape>& shapes, DType dtype = DType::float32)
      : groups({{options}}) {
    for (const Shape& shape : shapes) {
      parameters.push_back({.weight = random_tensor(shape, dtype), .grad = random_tensor(shape, dtype)});
    }
  }

  void step(const StepInputs& inputs = {}) { optimizer.step(groups, parameters, inputs); }

  [[nodiscard]] Snapshot tensors() const {
    Snapshot all;
    const auto add = [&](std::size_t id, const std::string& name, const TensorView& tensor) {
      const auto* bytes = static_cast<const char*>(tensor.data);
      all[std::to_string(id) + "." + name].assign(bytes, tensor.shape.elements() * size_of(tensor.dtype));
    };
    for (std::size_t id = 0; id < parameters.size(); ++id) add(id, "weight", parameters[id].weight);
    for (const auto& [key, tensor] : allocator.tensors()) add(key.first, key.second, tensor);
    return all;
  }

  /// The tensors and the metrics.
  [[nodiscard]] Snapshot outcome() {
    Snapshot all = tensors();
    for (const auto& [name, value] : optimizer.metrics()) {
      all[name] = std::to_string(std::bit_cast<std::uint64_t>(value));
    }
    return all;
  }

  std::vector<Group> groups;
  std::vector<Parameter> parameters;
  HeapAllocator allocator;
  Optimizer optimizer{allocator};

 private:
  /// Magnitudes from 1/4 to 1, made of bits so that every platform gets the same. A tensor ends where its
  /// allocation does, so that the sanitizer sees any overrun, and starts one element off any alignment.
  TensorView random_tensor(const Shape& shape, DType dtype) {
    const std::size_t size = size_of(dtype);
    char* data = memory_.emplace_back((shape.elements() + 1) * size).data() + size;
    for (std::int64_t i = 0; i < shape.elements(); ++i) {
      const auto noise = static_cast<std::uint32_t>(random_());
      std::uint32_t bits = (noise & 0x80ffffffU) + 0x3e800000U;
      if (dtype == DType::bfloat16) bits >>= 16;
      if (dtype == DType::float16) bits = (noise & 0x87ffU) + 0x3400U;
      std::memcpy(data + i * size, &bits, size);
    }
    return {data, shape, dtype};
  }

  std::mt19937 random_;
  std::deque<std::vector<char>> memory_;
};

}  // namespace schuss::test
