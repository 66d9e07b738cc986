/// The matrix rules on an emulated GPU, whose linear algebra is the CPU's, run in stream order.
#include <cmath>

#include "../cpp/lapack.h"
#include "training.h"

namespace emulated {
namespace {

class Queued final : public LinearAlgebra {
 public:
  void fill(const Array& out, double value) override {
    on(out.device, [=] { cpu().fill(out, value); });
  }
  void mix(const Array& out, double keep, const Array& x, double take) override {
    if (out.device != x.device) wait();
    on(out.device == x.device ? out.device : kCpu, [=] { cpu().mix(out, keep, x, take); });
  }
  void apply(Operation operation, const Array& out, const Array& x,
             const std::variant<Array, double>& y) override {
    on(out.device, [=] { cpu().apply(operation, out, x, y); });
  }
  void norm(const Array& out, const Array& x) override {
    on(out.device, [=] { cpu().norm(out, x); });
  }
  void select(const Array& out, const Array& x, std::size_t dimension,
              std::span<const std::int64_t> order) override {
    on(out.device,
       [=, kept = std::vector(order.begin(), order.end())] { cpu().select(out, x, dimension, kept); });
  }
  void multiply(const Array& out, double keep, const Array& a, const Array& b, double take) override {
    on(out.device, [=] { cpu().multiply(out, keep, a, b, take); });
  }
  bool eigh(const Array& values, const Array& vectors, const Array& a) override {
    wait();
    return cpu().eigh(values, vectors, a);
  }
  void qr(const Array& out, const Array& a) override {
    on(out.device, [=] { cpu().qr(out, a); });
  }

  int waits = 0;

 private:
  static LinearAlgebra& cpu() { return *test::lapack(); }
  void wait() {
    ++waits;
    wait_for_gpus();
  }
};

class EveryMatrixCase : public Emulated, public testing::WithParamInterface<Case> {};

TEST_P(EveryMatrixCase, StepsMatchTheCpuAlsoAfterASkip) {
  if (test::lapack() == nullptr) GTEST_SKIP() << "there is no LAPACK";
  const std::vector<Shape> shapes = {{9, 9}, {33, 32}, {0, 4}, {9, 9}};
  Training cpu(GetParam(), {shapes, {kCpu}});
  Training gpu(GetParam(), {shapes});
  Queued algebra;
  for (Training* t : {&cpu, &gpu}) {
    t->train(1, 2, {.algebra = &algebra});
    Training::set(t->memory.tensors.at({1, "grad"}), 5, NAN);
    t->step({.algebra = &algebra});
    t->train(3, 4, {.algebra = &algebra});
  }
  expect_same_tensors(cpu, gpu, GetParam().sums);
  expect_same_metrics(cpu, gpu);
}

INSTANTIATE_TEST_SUITE_P(Kernels, EveryMatrixCase, testing::ValuesIn(matrix_cases()),
                         testing::PrintToStringParamName());

using Muon = Emulated;

TEST_F(Muon, AStepLeavesAllItsWorkInTheQueue) {
  if (test::lapack() == nullptr) GTEST_SKIP() << "there is no LAPACK";
  Training gpu(matrix_cases()[0], {{{9, 9}, {33, 32}}});
  Queued algebra;
  gpu.train(1, 1, {.algebra = &algebra});
  wait_for_gpus();
  const int before = machine().counts.waits;
  gpu.train(2, 3, {.algebra = &algebra});
  EXPECT_EQ(machine().counts.waits - before + algebra.waits, 0);
}

}  // namespace
}  // namespace emulated
