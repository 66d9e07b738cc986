/// A model and its optimizer, on the CPU or on emulated GPUs.
#pragma once

#include <gtest/gtest.h>

#include <map>

#include "cases.h"
#include "machine.h"
#include "schuss/optimizer.h"

namespace emulated {

using namespace schuss;

constexpr Device kCpu = {}, kGpu = {Device::cuda, 0}, kOtherGpu = {Device::cuda, 1};

/// Loads the stand-in for the driver, if that is still to do.
Machine& machine();

/// Fails a test that misuses the driver, or leaves the thread's context or capture mode changed.
class Emulated : public testing::Test {
 protected:
  void SetUp() override;
  void TearDown() override;
};

/// Like torch's allocator, it frees in stream order. Memory ends where its tensor does, for the sanitizer.
class Memory final : public Allocator {
 public:
  std::optional<TensorView> find(std::size_t parameter, const char* name) override;
  TensorView create(std::size_t parameter, const StateSpec& spec, Device device) override;
  std::shared_ptr<void> scratch(std::size_t bytes, Device device) override;
  void* stream(Device device) override;

  /// Zeros. They are aligned to one element only if `misaligned` has the name.
  TensorView make(std::size_t parameter, const std::string& name, const Shape& shape, DType dtype,
                  Device device);

  std::function<bool(const std::string& name)> misaligned = [](const std::string&) { return false; };
  /// The state, and each "weight" and "grad".
  std::map<std::pair<std::size_t, std::string>, TensorView> tensors;

 private:
  std::vector<std::shared_ptr<void>> owned_;
};

struct Model {
  std::vector<Shape> shapes;
  /// The parameters take turns.
  std::vector<Device> devices = {kGpu};
  std::function<bool(const std::string& name)> misaligned = Memory().misaligned;
};

class Training {
 public:
  /// `more` overrides the case's options.
  Training(const Case& c, const Model& model, const Options& more = {});

  /// Gives every parameter the gradient that belongs to `seed`.
  void backward(unsigned seed);
  /// Sets one element of a float32 tensor, in stream order.
  static void set(const TensorView& tensor, std::int64_t index, float value);
  void step(const StepInputs& inputs = {}) { optimizer.step(groups, parameters, inputs); }
  /// One backward pass and one step for each seed from `first` to `last`.
  void train(unsigned first, unsigned last, const StepInputs& inputs = {});

  Memory memory;
  std::vector<Group> groups;
  std::vector<Parameter> parameters;
  Optimizer optimizer{memory};
};

/// Runs `work` at once on the CPU, and in stream order on a GPU.
void on(Device device, Work work);
void wait_for_gpus();
/// The graph of what `work` queues on the first GPU. It has a stream of its own, as in torch.
std::deque<Work> capture(const Work& work);

/// Weights and state have the same bits, or with `rounding` differ by a few roundings of their largest.
void expect_same_tensors(const Training& expected, const Training& actual, bool rounding = false);
void expect_same_metrics(Training& expected, Training& actual);

}  // namespace emulated
