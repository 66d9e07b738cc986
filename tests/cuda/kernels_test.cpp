/// The kernels give what the CPU back end gives.
#include <cmath>
#include <cstring>
#include <set>

#include "decide/kernel_key.h"
#include "rules/rules.h"
#include "training.h"

namespace emulated {

namespace {

/// Empty ones first, between and last; less than a warp, whole tiles, a prime, and rows that end mid-tile.
const std::vector<Shape> kOddShapes = {{0},    {},     {31},        {2, 256}, {9, 512},
                                       {0, 7}, {1031}, {2, 7, 300}, {5, 0}};

/// A rank whose neighbour holds the same values.
struct Twins final : Collective {
  [[nodiscard]] int size() const override { return 2; }
  void all_gather(const TensorView& own, const TensorView& all) override {
    on(own.device, [=] {
      const std::size_t bytes = own.shape.elements() * size_of(own.dtype);
      for (int rank = 0; rank < 2; ++rank)
        std::memcpy(static_cast<char*>(all.data) + rank * bytes, own.data, bytes);
    });
  }
};

class EveryCase : public Emulated, public testing::WithParamInterface<Case> {
 protected:
  /// Does the same to the model on the GPU and to its twin on the CPU, and compares them.
  static void compare(const Model& model, const std::function<void(Training&)>& action) {
    Training cpu(GetParam(), {model.shapes, {kCpu}});
    Training gpu(GetParam(), model);
    action(cpu);
    action(gpu);
    expect_same_tensors(cpu, gpu, GetParam().sums);
    expect_same_metrics(cpu, gpu);
  }

  static void two_steps(Training& t) { t.train(1, 2); }
};

TEST_P(EveryCase, StepsAndOtherOperationsMatchTheCpu) {
  compare({kOddShapes}, [](Training& t) {
    t.train(1, 2);
    t.step({.operation = "update_hessian"});
    t.step({.operation = "eval"});
    Options& options = t.groups[0].options;
    if (options.find("train_mode") != nullptr) {
      options["train_mode"] = false;
      t.step({.operation = "train"});
      options["train_mode"] = true;
    }
    t.train(3, 4);
  });
}

TEST_P(EveryCase, MisalignedGradientsMatchTheCpu) {
  compare({.shapes = {{9, 512}}, .misaligned = [](const std::string& name) { return name == "grad"; }},
          two_steps);
}

TEST_P(EveryCase, MisalignedWeightsAndStateMatchTheCpu) {
  compare({.shapes = {{9, 512}}, .misaligned = [](const std::string& name) { return name != "grad"; }},
          two_steps);
}

TEST_P(EveryCase, TensorsOfSeveralBlocksMatchTheCpu) { compare({{{259, 270}, {3}, {2, 35'003}}}, two_steps); }

TEST_P(EveryCase, ShardsWithOffsetsMatchTheCpu) {
  const Shard shards[] = {{{18, 300}, {9, 0}}, {{9, 1024}, {0, 512}}, {{2062}, {1031}}, {{1, 40}, {1, 0}}};
  Twins twins;
  Collective* const axes[] = {&twins};
  compare({{{9, 300}, {9, 512}, {1031}, {0, 40}, {7}}}, [&](Training& t) {
    for (std::size_t i = 0; i < std::size(shards); ++i) {
      t.parameters[i].shard = &shards[i];
      t.parameters[i].sharded_over = 1;
    }
    t.train(1, 2, {.axes = axes, .norm_group = &twins});
  });
}

INSTANTIATE_TEST_SUITE_P(Kernels, EveryCase, testing::ValuesIn(cases()), testing::PrintToStringParamName());

using Kernels = Emulated;

TEST_F(Kernels, TheCasesHaveEveryPassOfEveryRuleAndWriteEveryFormat) {
#define SWEEP(name, ...) __VA_ARGS__,
  const KernelKey sweeps[] = {
#include "sweeps.inc"
  };
  std::set<std::pair<int, int>> passes;
  std::set<int> written;
  for (const KernelKey& v : sweeps) {
    if (v.measure) continue;
    passes.emplace(v.rule, v.pass);
    for (int p = 0; p < kPlanes; ++p) {
      if ((v.writes >> p & 1) != 0) written.insert(v.planes[p]);
    }
  }
  EXPECT_EQ(written.size(), formats::All::kSize);
  rules::All::each([&]<class Rule>(Rule, int rule) {
    for (int pass = 0; pass < Rule::Passes::kSize; ++pass)
      EXPECT_TRUE(passes.contains({rule, pass})) << "Add rule " << rule << " of rules::All to cases.h.";
  });
}

TEST_F(Kernels, MoreTensorsAndGroupsThanABlockHasThreadsMatchTheCpu) {
  const std::vector<Shape> shapes(300, {3});
  const Options options = {{"metrics_every", 0}, {"max_grad_norm_ratio", 1.1}};
  Training cpu(cases()[0], {shapes, {kCpu}}, options);
  Training gpu(cases()[0], {shapes}, options);
  for (Training* t : {&cpu, &gpu}) {
    t->groups.resize(shapes.size(), t->groups[0]);
    for (std::size_t i = 0; i < shapes.size(); ++i) {
      t->groups[i].options["lr"] = 1e-4 * double(i + 1);
      t->parameters[i].group = i;
    }
    t->train(1, 3);
  }
  expect_same_tensors(cpu, gpu);
  expect_same_metrics(cpu, gpu);
}

TEST_F(Kernels, ANonFiniteGradientSkipsTheStepAndIsStillReported) {
  for (const float bad : {NAN, -INFINITY}) {
    const Options options = {{"metrics_every", 1}};
    Training cpu(cases()[0], {kOddShapes, {kCpu}}, options);
    Training gpu(cases()[0], {kOddShapes}, options);
    Training untouched(cases()[0], {kOddShapes, {kCpu}}, options);
    for (Training* t : {&cpu, &gpu, &untouched}) {
      t->train(1, 1);
      t->backward(2);
      Training::set(*t->parameters[6].grad, 1030, bad);
      if (t != &untouched) t->step();
    }
    expect_same_tensors(untouched, gpu);
    expect_same_metrics(cpu, gpu);
  }
}

TEST_F(Kernels, AParameterWithoutAGradientIsLeftAlone) {
  Training cpu(cases()[0], {kOddShapes, {kCpu}});
  Training gpu(cases()[0], {kOddShapes});
  for (Training* t : {&cpu, &gpu}) {
    t->train(1, 1);
    t->parameters[3].grad.reset();
    t->train(2, 2);
  }
  expect_same_tensors(cpu, gpu);
  expect_same_metrics(cpu, gpu);
}

}  // namespace
}  // namespace emulated
