#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <functional>

#include "trainee.h"

namespace schuss::test {
namespace {

using Ids = std::vector<std::size_t>;

const std::vector<Shape> kShapes = {{5}, {3, 91}, {}, {40, 33}};

Options with_everything(const char* rule) {
  return {{"rule", rule},
          {"max_grad_norm", 1.0},
          {"metrics_every", 1},
          {"schedule", Dict{{"name", "cosine"}, {"total_steps", 10}}}};
}

TEST(Optimizer, GivesTheNumbersOfTorchAndOlmo) {
  using Values = std::array<float, 4>;
  const std::pair<Options, Values> cases[] = {
      {{{"rule", "sgd"}, {"momentum", 0.9}, {"dampening", 0.5}}, {0.797751, -1.578377, 0.48455738, -0.59808}},
      {{{"rule", "adam"}}, {0.7815044, -1.73598439, 0.35090285, -0.25354441}},
      {{{"rule", "adamw"}}, {0.78011048, -1.69202266, 0.44290857, -0.25167451}},
      {{{"rule", "lion"}}, {0.871289, -1.843588, 0.4861495, -0.29701}}};
  for (auto [options, expected] : cases) {
    options.update({{"lr", 0.1}, {"weight_decay", 0.1}});
    Trainee trainee(options, {});
    Values weight = {1, -2, 0.5, 0};
    for (Values grad : {Values{0.5, -1, 0, 2}, Values{-0.25, -1, 1, 0.5}, Values{1, 0.5, -2, 0.25}}) {
      trainee.parameters = {{.weight = {weight.data(), {2, 2}}, .grad = TensorView{grad.data(), {2, 2}}}};
      trainee.step();
    }
    for (int i = 0; i < 4; ++i) EXPECT_NEAR(weight[i], expected[i], 5e-7) << options.at("rule").repr();
  }
}

TEST(Optimizer, StagesCalledOnSubsetsEqualOneStep) {
  for (const char* rule : {"adamw", "lion", "lamb", "adafactor"}) {
    Trainee whole(with_everything(rule), kShapes, DType::bfloat16);
    Trainee staged(with_everything(rule), kShapes, DType::bfloat16);
    for (int step = 0; step < 3; ++step) {
      whole.step();
      Optimizer& optimizer = staged.optimizer;
      optimizer.begin(staged.groups, staged.parameters);
      optimizer.measure(Ids{3, 0});
      optimizer.measure(Ids{0, 2});
      optimizer.reduce();
      optimizer.decide();
      optimizer.update(Ids{1});
      optimizer.update(Ids{3, 1, 3});
      optimizer.finish();
      optimizer.finish();
      EXPECT_EQ(differences(staged.outcome(), whole.outcome()), "") << rule;
    }
  }
}

TEST(Optimizer, UpdatingASubsetLeavesTheOtherWeightsAlone) {
  Trainee trainee(with_everything("adamw"), kShapes);
  const Snapshot before = trainee.tensors();
  trainee.optimizer.begin(trainee.groups, trainee.parameters);
  trainee.optimizer.update(Ids{1});
  EXPECT_EQ(differences(before, trainee.tensors()), "(the number of entries) 1.weight ");
}

TEST(Optimizer, AStepThatIsDroppedBeforeItDecidesHasChangedNothing) {
  Trainee plain(with_everything("adamw"), kShapes);
  Trainee dropped(with_everything("adamw"), kShapes);
  for (int step = 0; step < 2; ++step) {
    dropped.optimizer.begin(dropped.groups, dropped.parameters);
    dropped.optimizer.reduce();
    dropped.step();
    plain.step();
  }
  EXPECT_EQ(differences(dropped.outcome(), plain.outcome()), "");
}

TEST(Optimizer, AStageNeedsAStepThatHasBegun) {
  Trainee trainee(with_everything("adamw"), kShapes);
  EXPECT_THROW(trainee.optimizer.finish(), Error);
}

TEST(Optimizer, ARunResumesFromItsTensorsAndItsProgress) {
  Trainee first(with_everything("adamw"), kShapes, DType::bfloat16);
  Trainee second(with_everything("adamw"), kShapes, DType::bfloat16);
  first.step();
  first.step();
  const Snapshot saved = first.tensors();
  const auto load = [&](std::size_t id, const std::string& name, const TensorView& tensor) {
    saved.at(std::to_string(id) + "." + name).copy(static_cast<char*>(tensor.data), std::string::npos);
  };
  second.optimizer.allocate(second.groups, second.parameters);
  for (const auto& [key, tensor] : second.allocator.tensors()) load(key.first, key.second, tensor);
  for (std::size_t id = 0; id < kShapes.size(); ++id) load(id, "weight", second.parameters[id].weight);
  second.optimizer.restore(second.groups, first.optimizer.progress(first.groups));
  first.step();
  second.step();
  EXPECT_EQ(differences(second.outcome(), first.outcome()), "");
}

TEST(Optimizer, ASkipChangesNothingAndIsReportedOnce) {
  Trainee trainee(with_everything("adamw"), kShapes);
  trainee.parameters[1].name = "head";
  trainee.step();
  const Snapshot before = trainee.tensors();
  floats(trainee.parameters[1].grad.value_or(TensorView()))[272] = NAN;
  trainee.step();
  EXPECT_EQ(differences(trainee.tensors(), before), "");
  const std::string warning = trainee.optimizer.take_warning().value_or("");
  EXPECT_TRUE(warning.starts_with(
      "skipped a step (1 so far): at step 2, the gradient of parameter \"head\" is not finite"))
      << warning;
  EXPECT_EQ(trainee.optimizer.take_warning(), std::nullopt);
}

TEST(Optimizer, BadInputIsNamedAndLeavesTheLastStepAsItWas) {
  const std::pair<const char*, std::function<void(Trainee&)>> cases[] = {
      {"Did you mean 'betas'", [](Trainee& t) { t.groups[0].options["beats"] = 1; }},
      {"'rule'", [](Trainee& t) { t.groups[0].options.erase("rule"); }},
      {"'lr' is float32 of shape (5,)", [](Trainee& t) { t.groups[0].lr = t.parameters[0].weight; }},
      {"parameter 3 is in group 1", [](Trainee& t) { t.parameters[3].group = 1; }},
      {"has the id of an earlier one", [](Trainee& t) { t.parameters[3].id = 0; }},
      {"parameter 3 has no memory", [](Trainee& t) { t.parameters[3].weight.data = nullptr; }},
      {"but its gradient is", [](Trainee& t) { t.parameters[3].grad = t.parameters[0].grad; }},
      {"has the state 'exp_avg'", [](Trainee& t) { std::swap(t.parameters[0], t.parameters[1]); }},
      {"'lr' is float32", [](Trainee& t) {
         t.groups.push_back({t.groups[0].options, t.parameters[0].weight});
         t.parameters[3].grad.reset();
       }}};
  for (const auto& [message, spoil] : cases) {
    Trainee trainee(with_everything("adamw"), kShapes);
    trainee.step();
    const Snapshot before = trainee.outcome();
    const std::vector<Parameter> parameters = trainee.parameters;
    spoil(trainee);
    try {
      trainee.step();
      ADD_FAILURE() << "no error with: " << message;
    } catch (const Error& error) {
      EXPECT_PRED_FORMAT2(testing::IsSubstring, message, error.what());
    }
    trainee.parameters = parameters;
    EXPECT_EQ(differences(trainee.outcome(), before), "") << message;
  }
}

TEST(Optimizer, CorrectedDecayNeedsItsPeakOnceTheLearningRateMoves) {
  Trainee trainee({{"rule", "adamw"}, {"lr", 0.5}, {"corrected_weight_decay", true}}, {});
  float weight = 1;
  float grad = 0;
  trainee.parameters = {{.weight = {&weight}, .grad = TensorView{&grad}}};
  Options& options = trainee.groups[0].options;
  options["weight_decay"] = 1;
  trainee.step();
  options["lr"] = 0.25;
  EXPECT_THROW(trainee.step(), Error);
  options["eps"] = 1e-6;
  EXPECT_THROW(trainee.step(), Error);
  options["max_lr_snapshot"] = 0.5;
  trainee.step();
  EXPECT_EQ(weight, (1 - 0.5F) * (1 - 0.25F * 0.5F));
}

TEST(Optimizer, AnUnfinishedStepHasNoMetrics) {
  Trainee trainee(with_everything("adamw"), kShapes);
  std::vector<Parameter> all = trainee.parameters;
  trainee.parameters.resize(2);
  trainee.step();
  trainee.optimizer.begin(trainee.groups, all);
  EXPECT_EQ(trainee.optimizer.metrics(), Metrics());
  trainee.optimizer.update(Ids{0, 1, 2});
  EXPECT_EQ(trainee.optimizer.metrics(), Metrics());
  trainee.optimizer.update(Ids{3});
  EXPECT_NE(trainee.optimizer.metrics(), Metrics());
}

}  // namespace
}  // namespace schuss::test
