/// The matrix rules on an emulated GPU, whose linear algebra is the CPU's, run in stream order.
#include <cmath>

#include "../cpp/lapack.h"
#include "training.h"

namespace emulated {
namespace {

/// Counts a wait wherever the torch calls of bindings/algebra.cpp have one.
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
    if (out.device != kCpu) wait();  // torch uploads the order from pageable memory.
    on(out.device,
       [=, kept = std::vector(order.begin(), order.end())] { cpu().select(out, x, dimension, kept); });
  }
  void take_largest_rows(const Array& out, const Array& positions, const Array& x) override {
    on(out.device, [=] { cpu().take_largest_rows(out, positions, x); });
  }
  void put_rows(const Array& out, const Array& positions, const Array& x) override {
    on(out.device, [=] { cpu().put_rows(out, positions, x); });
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

/// The waits of the engine and of the algebra in a step of three rounds.
int waits_of_step(Training& t, Queued& algebra, unsigned seed) {
  t.backward(seed);
  machine().counts = {};
  algebra.waits = 0;
  t.optimizer.begin(t.groups, t.parameters, {.algebra = &algebra});
  for (const std::size_t id : {0, 1}) t.optimizer.update({&id, 1});
  t.optimizer.finish();
  EXPECT_EQ(t.optimizer.take_warning(), std::nullopt);
  EXPECT_EQ(machine().counts.device_waits, 0);
  return machine().counts.waits + algebra.waits;
}

TEST_P(EveryMatrixCase, AStepWithoutARefreshWaitsAtMostOnceAndOnlyForItsStream) {
  if (test::lapack() == nullptr) GTEST_SKIP() << "there is no LAPACK";
  const std::string name = GetParam().name;
  Training t(GetParam(), {{{9, 9}, {8, 9}, {9, 9}, {9, 7}}});
  Queued algebra;
  // SOAP does not count its first step, so its refreshes come one later than Shampoo's.
  const unsigned warm_up = name == "soap" ? 3 : 2;
  t.train(1, warm_up, {.algebra = &algebra});
  EXPECT_EQ(waits_of_step(t, algebra, 4), name.ends_with("muon") ? 0 : 1);
}

class Matrices : public Emulated {
 protected:
  void SetUp() override {
    if (test::lapack() == nullptr) GTEST_SKIP() << "there is no LAPACK";
    Emulated::SetUp();
  }

  Queued algebra_;
};

TEST_F(Matrices, ReplaysOfMuonAndNorMuonEqualEagerStepsAlsoAfterASkip) {
  for (Case c : matrix_cases()) {
    if (!std::string_view(c.name).ends_with("muon")) continue;
    c.options["capturable"] = true;
    const std::vector<Shape> shapes = {{9, 9}, {12, 5}, {9, 9}};
    Training cpu(c, {shapes, {kCpu}});
    Training gpu(c, {shapes});
    for (Training* t : {&cpu, &gpu}) {
      const Work step = [&] { t->step({.algebra = &algebra_}); };
      t->train(1, 1, {.algebra = &algebra_});
      const std::deque<Work> graph = t == &gpu ? capture(step) : std::deque<Work>{step};
      for (unsigned seed = 2; seed <= 5; ++seed) {
        t->backward(seed);
        if (seed == 3) Training::set(*t->parameters[1].grad, 0, NAN);
        for (const Work& work : graph) on(t->parameters[0].weight.device, work);
        if (seed == 4) t->train(9, 9, {.algebra = &algebra_});
      }
    }
    expect_same_tensors(cpu, gpu);
  }
}

TEST_F(Matrices, DionKeepsQAndTheWeightWhileItsMomentumIsZeroOrNotFinite) {
  for (const float value : {0.0F, NAN, INFINITY}) {
    Training t({"dion", {{"rule", "dion"}, {"weight_decay", 0}, {"max_grad_norm", Value()}}}, {{{3, 2}}});
    t.parameters[0].name = "head";
    t.train(1, 1, {.algebra = &algebra_});
    const auto weight_and_q = [&] {
      wait_for_gpus();
      const auto* weight = static_cast<const float*>(t.parameters[0].weight.data);
      const auto* q = static_cast<const float*>(t.memory.tensors.at({0, "Q"}).data);
      return std::pair(std::vector(weight, weight + 6), std::vector(q, q + 4));
    };
    const auto before = weight_and_q();
    algebra_.fill(Array::of(t.memory.tensors.at({0, "momentum"})), 0);
    algebra_.fill(Array::of(t.memory.tensors.at({0, "grad"})), value);
    t.step({.algebra = &algebra_});
    EXPECT_EQ(weight_and_q(), before) << value;
    const std::string warning = t.optimizer.take_warning().value_or("");
    EXPECT_EQ(warning.starts_with("could not decompose a matrix of parameter \"head\""), value != 0)
        << warning;
  }
}

}  // namespace
}  // namespace emulated
