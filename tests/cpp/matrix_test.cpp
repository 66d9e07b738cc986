/// The matrix rules as a C++ host runs them, over BLAS and LAPACK.
#include <gtest/gtest.h>

#include <cmath>

#include "lapack.h"
#include "trainee.h"

namespace schuss::test {
namespace {

class MatrixRules : public testing::Test {
 protected:
  void SetUp() override {
    if (lapack() == nullptr) GTEST_SKIP() << "there is no LAPACK";
  }
};

std::span<float> gradient(Trainee& t, std::size_t parameter = 0) {
  return floats(t.parameters[parameter].grad.value_or(TensorView{}));
}

/// Twelve steps from a weight of ones, against what each rule's reference code gives.
void expect_answer(Options options, const Shape& shape, const std::vector<float>& answer,
                   double bound = 5e-5) {
  SCOPED_TRACE(Value(options).repr());
  options.update({{"lr", 0.1}, {"weight_decay", 0.01}});
  Trainee t(options, {shape});
  std::ranges::fill(floats(t.parameters[0].weight), 1);
  t.optimizer.allocate(t.groups, t.parameters);
  if (const auto q = t.allocator.find(0, "Q")) {
    for (std::int64_t i = 0; i < q->shape[1]; ++i) floats(*q)[i * q->shape[1] + i] = 1;
  }
  for (std::int64_t step = 1; step <= 12; ++step) {
    for (std::int64_t k = 0; k < shape.elements(); ++k) {
      const auto [i, j] = std::div(k, shape[1]);
      const std::int64_t mixed =
          7 * i * i + 3 * j * j + 5 * i * j + 11 * step * (i + 1) + 13 * step * step * (j + 1);
      gradient(t)[k] = float(mixed % 17 - 8) / 8;
    }
    t.step({.algebra = lapack()});
  }
  for (std::size_t k = 0; k < answer.size(); ++k)
    EXPECT_NEAR(floats(t.parameters[0].weight)[k], answer[k], bound);
}

TEST_F(MatrixRules, GiveTheAnswersOfTheirReferences) {
  const auto shampoo = [](int block) {
    return Options{{"rule", "shampoo"},
                   {"betas", List{0.9, 0.999}},
                   {"precondition_frequency", 4},
                   {"start_preconditioning_step", 8},
                   {"max_preconditioner_dim", block}};
  };
  expect_answer(shampoo(3), {2, 3}, {1.020434, 0.938834, 1.351678, 1.253299, 0.234061, 1.594706});
  expect_answer(shampoo(2), {2, 3}, {1.018269, 0.927855, 1.340156, 1.240935, 0.221032, 1.597901});
  expect_answer(shampoo(8), {2, 3}, {1.049064, 0.930453, 1.351061, 1.224340, 0.312667, 1.594024});
  const Options half = {{"rule", "dion"}, {"rank_fraction", 0.5}};
  expect_answer(half, {2, 3}, {1.072042, 0.758513, 1.304429, 1.116786, 0.532192, 1.549134});
  expect_answer(half, {3, 2}, {0.948486, 0.837924, 1.413938, 0.216195, 1.018051, 0.504316});
  expect_answer({{"rule", "dion"}}, {2, 3}, {0.764443, 0.984451, 1.541508, 1.398491, 0.310761, 1.424198});
  expect_answer({{"rule", "soap"}, {"precondition_frequency", 4}}, {2, 3},
                {0.835907, 0.641626, 1.780764, 1.552271, 0.736899, 1.123637});
  // The reference rounds the momentum to bf16.
  const std::vector<float> normuon = {0.921958, 0.888851, 1.104857, 0.741716, 0.935656, 0.817921};
  expect_answer({{"rule", "normuon"}}, {3, 2}, normuon, 1e-3);
  expect_answer({{"rule", "normuon"}, {"ns_dtype", "bf16"}}, {3, 2}, normuon, 8e-3);
}

TEST_F(MatrixRules, MuonPutsEachSingularValueThroughItsPolynomial) {
  for (const Shape& shape : {Shape{260, 260}, Shape{260, 400}, Shape{400, 260}}) {
    Trainee t({{"rule", "muon"}, {"lr", 1}, {"adjust_lr_fn", "none"}}, {shape});
    std::ranges::fill(floats(t.parameters[0].weight), 0);
    // Two rectangles that share no row or column: the singular values are as 3 to 4.
    const auto unit = [&](std::int64_t k, double first, double second) {
      const auto [i, j] = std::div(k, shape[1]);
      return (i % 2 != j % 2 ? 0 : i % 2 == 0 ? first : second) * 2 / std::sqrt(shape.elements());
    };
    for (std::int64_t k = 0; k < shape.elements(); ++k) gradient(t)[k] = float(unit(k, 3, 4));
    t.step({.algebra = lapack()});
    double squares = 0;
    for (std::int64_t k = 0; k < shape.elements(); ++k) {
      squares += std::pow(floats(t.parameters[0].weight)[k] + unit(k, 0.722876, 1.119204), 2);
    }
    // The polynomial has a slope of 485 at zero, where it meets the rounding errors.
    EXPECT_LT(std::sqrt(squares), 1e-3) << shape.repr();
  }
}

TEST_F(MatrixRules, GaLoreMovesAWeightOnlyWithinItsRank) {
  for (const char* side : {"std", "reverse_std", "full"}) {
    Trainee t({{"rule", "galore_adamw"}, {"rank", 1}, {"proj_type", side}}, {{5, 9}});
    const std::span<float> w = floats(t.parameters[0].weight);
    std::ranges::fill(w, 0);
    t.step({.algebra = lapack()});
    EXPECT_NE(w[0], 0);
    for (int k = 0; k < 45; ++k) EXPECT_NEAR(w[k] * w[0], w[k - k % 9] * w[k % 9], 1e-12) << side;
  }
}

TEST_F(MatrixRules, Dion2MovesTheColumnsOfATallMatrixThatHaveTheLargestL1Norms) {
  Trainee t({{"rule", "dion2"}, {"fraction", 0.5}, {"ef_decay", 0.5}, {"weight_decay", 0}}, {{5, 4}});
  std::ranges::fill(floats(t.parameters[0].weight), 0);
  const std::vector<float> grad = {4, 1, -1, 2, 0, -1, 1, 2, 0, 1, 1, -2, 0, 1, 1, 2, 0, 1, 1, 2};
  std::ranges::copy(grad, gradient(t).begin());
  t.step({.algebra = lapack()});
  const std::span<float> momentum = floats(t.allocator.find(0, "momentum").value_or(TensorView{}));
  for (std::size_t k = 0; k < grad.size(); ++k) {
    const bool is_chosen = k % 2 == 1;  // Of the two equal columns, the earlier one.
    EXPECT_EQ(floats(t.parameters[0].weight)[k] != 0, is_chosen) << k;
    EXPECT_EQ(momentum[k], is_chosen ? grad[k] / 2 : grad[k]) << k;
  }
}

TEST_F(MatrixRules, EachMatrixOfAStackHasTheStepThatItWouldHaveAlone) {
  for (const char* rule : {"muon", "normuon", "dion2", "shampoo", "soap", "galore_adafactor"}) {
    Options options = {{"rule", rule}, {"flatten", false}, {"transposed", true}, {"split_sizes", List{4, 3}}};
    if (is_option(rule, "rank")) options.update({{"rank", 2}, {"scale_parameter", false}});
    Trainee stack(options, {{2, 4, 7}});
    Trainee alone(options, {{4, 7}, {4, 7}});
    for (int step = 0; step < 3; ++step) {
      for (Trainee* t : {&stack, &alone}) {
        for (int k = 0; k < 56; ++k) {
          const int parameter = t == &stack ? 0 : k / 28;
          if (step == 0) floats(t->parameters[parameter].weight)[k - 28 * parameter] = 1;
          gradient(*t, parameter)[k - 28 * parameter] = float(std::sin(k * k + step));
        }
        t->step({.algebra = lapack()});
      }
    }
    for (int k = 0; k < 56; ++k) {
      EXPECT_NE(floats(stack.parameters[0].weight)[k], 1) << rule;
      EXPECT_NEAR(floats(stack.parameters[0].weight)[k], floats(alone.parameters[k / 28].weight)[k % 28],
                  1e-6)
          << rule;
    }
  }
}

/// Fails once it has handed out `left` pieces of working memory.
class Scarce final : public Allocator {
 public:
  explicit Scarce(Allocator& plenty) : plenty_(plenty) {}

  std::optional<TensorView> find(std::size_t parameter, const char* name) override {
    return plenty_.find(parameter, name);
  }
  TensorView create(std::size_t parameter, const StateSpec& spec, Device device) override {
    return plenty_.create(parameter, spec, device);
  }
  std::shared_ptr<void> scratch(std::size_t bytes, Device device) override {
    if (left-- == 0) throw std::bad_alloc();
    return plenty_.scratch(bytes, device);
  }

  int left = -1;

 private:
  Allocator& plenty_;
};

TEST_F(MatrixRules, AStepThatRunsOutOfMemoryAtAnyAllocationChangesNothing) {
  const Options rules[] = {
      {{"rule", "muon"}},
      {{"rule", "normuon"}, {"ns_dtype", "fp16"}},
      {{"rule", "muon"}, {"row_equilibrate", true}, {"renormalize", true}, {"beta2", 0.9}},
      {{"rule", "dion"}},
      {{"rule", "dion2"}, {"fraction", 0.6}},
      {{"rule", "shampoo"}, {"start_preconditioning_step", 2}, {"max_preconditioner_dim", 100}},
      {{"rule", "soap"}, {"precondition_frequency", 2}, {"normalize_grads", true}},
      {{"rule", "soap"}, {"precondition_frequency", 2}, {"max_precond_dim", 100}},
      {{"rule", "galore_adamw"}, {"rank", 1000}, {"proj_type", "full"}},
      {{"rule", "galore_adafactor"}, {"rank", 3}, {"proj_type", "reverse_std"}}};
  const std::pair<Options, std::vector<Shape>> models[] = {
      {{}, {{96, 96}, {0, 3}, {5, 3}, {96, 96}}},
      {{{"transposed", true}}, {{40, 160}}},
      {{{"flatten", false}, {"split_sizes", List{130, 20}}}, {{2, 150, 64}}}};
  for (const Options& rule : rules) {
    for (auto [options, shapes] : models) {
      options.update(rule);
      options.update({{"max_grad_norm", 1}, {"metrics_every", 2}});
      SCOPED_TRACE(Value(options).repr());
      Trainee unbroken(options, shapes);
      Trainee t(options, shapes);
      Scarce scarce(t.allocator);
      t.optimizer.allocate(t.groups, t.parameters);
      Dict progress = t.optimizer.progress(t.groups);
      for (int step = 0; step < 3; ++step) {
        const Snapshot before = t.tensors();
        for (int granted = 0;; ++granted) {
          Optimizer optimizer(scarce);  // A new one has yet to allocate its tables, too.
          scarce.left = -1;
          optimizer.restore(t.groups, progress);
          scarce.left = granted;
          try {
            optimizer.step(t.groups, t.parameters, {.algebra = lapack()});
          } catch (const std::bad_alloc&) {
            ASSERT_EQ(differences(before, t.tensors()), "") << granted;
            ASSERT_EQ(optimizer.progress(t.groups), progress);
            continue;
          }
          EXPECT_GT(granted, 1);
          progress = optimizer.progress(t.groups);
          break;
        }
        unbroken.step({.algebra = lapack()});
      }
      EXPECT_EQ(differences(unbroken.tensors(), t.tensors()), "");
    }
  }
}

TEST(MatrixRuleInputs, AStepWithoutLinearAlgebraIsRefusedAndChangesNothing) {
  Trainee t({{"rule", "muon"}}, {{4, 4}});
  const Snapshot before = t.tensors();
  EXPECT_THROW(t.step(), Error);
  EXPECT_EQ(differences(before, t.tensors()), "");
}

TEST(MatrixRuleInputs, ALibraryThatIsNoLapackIsRefused) {
  EXPECT_THROW(load_blas("no-such-library.so"), Error);
  EXPECT_THROW(load_blas("libm.so.6"), Error);
}

}  // namespace
}  // namespace schuss::test
