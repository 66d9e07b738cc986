#include "training.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <random>

#include "lane/lane.h"
#include "toolkit.h"

namespace emulated {
namespace {

std::size_t bytes_of(const TensorView& tensor) { return tensor.shape.elements() * size_of(tensor.dtype); }

/// Of either sign, over four binades, and with some zeros.
void fill(const TensorView& tensor, unsigned seed) {
  on(tensor.device, [=] {
    std::mt19937 random(seed);
    for (std::int64_t i = 0; i < tensor.shape.elements(); ++i) {
      const u32 draw = random();
      const u32 bits = draw % 61 == 0 ? 0 : (draw & 0x81ffffffU) | 0x3e000000U;
      const u32 word = tensor.dtype == DType::float32 ? bits
                       : tensor.dtype == DType::bfloat16
                           ? bits >> 16
                           : lane::Traits<float>::to_half(std::bit_cast<float>(bits));
      std::memcpy(static_cast<char*>(tensor.data) + i * size_of(tensor.dtype), &word, size_of(tensor.dtype));
    }
  });
}

void expect_close(std::span<const float> expected, std::span<const float> actual) {
  float largest = 0;
  for (const float x : expected) largest = std::max(largest, std::abs(x));
  // Both back ends add a few hundred terms in fp32 before they go on in double.
  for (std::size_t i = 0; i < expected.size(); ++i)
    ASSERT_NEAR(actual[i], expected[i], 1e-6 * largest) << "element " << i;
}

}  // namespace

Machine& machine() {
  static Machine& loaded =
      *reinterpret_cast<decltype(&emulated_machine)>(dlsym(load(DRIVER_LIBRARY), "emulated_machine"))();
  return loaded;
}

void Emulated::SetUp() {
  load_nvrtc();
  machine().faults.clear();
}

void Emulated::TearDown() {
  for (Gpu& gpu : machine().gpus) gpu.graph = nullptr;
  wait_for_gpus();
  EXPECT_EQ(machine().faults, std::vector<std::string>());
  EXPECT_EQ(machine().pushed, 0);
  EXPECT_FALSE(machine().relaxed);
}

void on(Device device, Work work) {
  device.kind == Device::cpu ? work() : machine().gpus[device.index].submit(std::move(work));
}

void wait_for_gpus() {
  for (Gpu& gpu : machine().gpus) gpu.run();
}

std::deque<Work> capture(const Work& work) {
  std::deque<Work> graph;
  Gpu& gpu = machine().gpus[0];
  gpu.graph = &graph;
  void* const before = std::exchange(gpu.stream, &graph);
  work();
  gpu.stream = before;
  gpu.graph = nullptr;
  return graph;
}

std::optional<TensorView> Memory::find(std::size_t parameter, const char* name) {
  const auto found = tensors.find({parameter, name});
  return found != tensors.end() ? std::optional(found->second) : std::nullopt;
}

TensorView Memory::create(std::size_t parameter, const StateSpec& spec, Device device) {
  return make(parameter, spec.name, spec.shape, spec.dtype, device);
}

std::shared_ptr<void> Memory::scratch(std::size_t bytes, Device device) {
  // All ones are NaN, so that reading what nobody wrote spoils the result.
  return {std::memset(new char[bytes], 0xff, bytes), [device](void* data) {
            const Work free = [data] { delete[] static_cast<char*>(data); };
            device.kind == Device::cpu ? free() : machine().gpus[device.index].queue.push_back(free);
          }};
}

void* Memory::stream(Device device) {
  return device.kind == Device::cpu ? nullptr : machine().gpus[device.index].stream;
}

TensorView Memory::make(std::size_t parameter, const std::string& name, const Shape& shape, DType dtype,
                        Device device) {
  TensorView& tensor = tensors[{parameter, name}] = {nullptr, shape, dtype, device};
  if (shape.elements() == 0) return tensor;
  const std::size_t offset = misaligned(name) ? size_of(dtype) : 0;
  tensor.data =
      static_cast<char*>(owned_.emplace_back(scratch(offset + bytes_of(tensor), device)).get()) + offset;
  on(device, [tensor] { std::memset(tensor.data, 0, bytes_of(tensor)); });
  return tensor;
}

Training::Training(const Case& c, const Model& model, const Options& more) {
  Options options = {{"lr", 0.01}, {"weight_decay", 0.1}, {"max_grad_norm", 1.0}};
  options.update(c.options);
  options.update(more);
  groups = {{options}};
  memory.misaligned = model.misaligned;
  for (std::size_t i = 0; i < model.shapes.size(); ++i) {
    const Device device = model.devices[i % model.devices.size()];
    parameters.push_back({.weight = memory.make(i, "weight", model.shapes[i], c.weight, device),
                          .grad = memory.make(i, "grad", model.shapes[i], c.grad, device)});
    fill(parameters.back().weight, i);
  }
}

void Training::backward(unsigned seed) {
  for (std::size_t i = 0; i < parameters.size(); ++i) fill(memory.tensors.at({i, "grad"}), 1000 * seed + i);
}

void Training::set(const TensorView& tensor, std::int64_t index, float value) {
  on(tensor.device, [=] { static_cast<float*>(tensor.data)[index] = value; });
}

void Training::train(unsigned first, unsigned last, const StepInputs& inputs) {
  for (unsigned seed = first; seed <= last; ++seed) {
    backward(seed);
    step(inputs);
  }
}

void expect_same_tensors(const Training& expected, const Training& actual, bool rounding) {
  wait_for_gpus();
  ASSERT_EQ(expected.memory.tensors.size(), actual.memory.tensors.size());
  for (const auto& [key, tensor] : expected.memory.tensors) {
    SCOPED_TRACE(key.second + " of shape " + tensor.shape.repr() + ", parameter " +
                 std::to_string(key.first));
    const void* other = actual.memory.tensors.at(key).data;
    const std::size_t count = tensor.shape.elements();
    if (rounding) {
      ASSERT_EQ(tensor.dtype, DType::float32);
      expect_close({static_cast<const float*>(tensor.data), count},
                   {static_cast<const float*>(other), count});
      continue;
    }
    const std::span bytes(static_cast<const char*>(tensor.data), bytes_of(tensor));
    const auto differing = std::mismatch(bytes.begin(), bytes.end(), static_cast<const char*>(other)).first;
    EXPECT_EQ((differing - bytes.begin()) / size_of(tensor.dtype), count) << "is the first element to differ";
  }
}

void expect_same_metrics(Training& expected, Training& actual) {
  const Metrics wanted = expected.optimizer.metrics();
  const Metrics got = actual.optimizer.metrics();
  ASSERT_FALSE(wanted.empty());
  ASSERT_EQ(wanted.size(), got.size());
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    const auto& [key, value] = wanted[i];
    ASSERT_EQ(got[i].first, key);
    if (got[i].second == value || (std::isnan(value) && std::isnan(got[i].second))) continue;
    // The sums are in double, and differ in their order alone.
    EXPECT_NEAR(got[i].second, value, 1e-9 * std::abs(value)) << key;
  }
}

}  // namespace emulated
