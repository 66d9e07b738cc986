#include "schuss/plan.h"

#include <gtest/gtest.h>

namespace schuss {
namespace {

const std::vector<ParameterInfo> kModel{
    {.name = "embedding.weight", .shape = {10, 4}, .module_classes = {"Embedding"}},
    {.name = "blk.ln.weight", .shape = {4}, .module_classes = {"LayerNorm"}},
    {.name = "blk.ln.bias", .shape = {4}, .module_classes = {"LayerNorm"}},
    {.name = "blk.fc.weight", .shape = {4, 4}, .module_classes = {"BitLinear", "Linear"}},
    {.name = "blk.fc.bias", .shape = {4}, .module_classes = {"BitLinear", "Linear"}},
    {.name = "head.weight", .shape = {10, 4}, .module_classes = {"Linear"}},
};

using Members = std::vector<std::vector<std::size_t>>;

Members members(const Plan& plan) {
  Members all;
  for (const PlannedGroup& group : plan.groups) all.push_back(group.members);
  return all;
}

TEST(Plan, ParametersSelectedByTheSameEntriesShareAGroup) {
  const Recipe recipe({{"lr", 0.5},
                       {"weight_decay", 0.1},
                       {"groups", List{Dict{{"role", List{"norm", "bias"}}, {"weight_decay", 0}},
                                       Dict{{"match", "blk.*"}, {"lr_mult", 0.5}, {"tag", "block"}},
                                       Dict{{"tagged", "block"}, {"module", "Linear"}, {"lr_mult", 3}}}}});
  const Plan result = plan(recipe, kModel);
  EXPECT_EQ(members(result), (Members{{0, 5}, {1, 2}, {3}, {4}}));
  const PlannedGroup& bias = result.groups[3];
  EXPECT_EQ(bias.entries, (std::vector<std::size_t>{0, 1, 2}));
  EXPECT_EQ(bias.options.at("lr"), Value(0.75));
  EXPECT_EQ(bias.options.at("weight_decay"), Value(0.0));
  EXPECT_EQ(bias.labels, (Dict{{"lr_mult", 1.5}, {"tags", List{"block"}}}));
  EXPECT_EQ(result.groups[0].elements, 80);
}

TEST(Plan, AHostMayStateRolesInsteadOfModules) {
  const std::vector<ParameterInfo> model{{.name = "wte", .shape = {8, 4}, .role = Role::embedding},
                                         {.name = "qkv", .shape = {12, 4}, .role = Role::matrix}};
  const Recipe recipe({{"groups", Dict{{"role", "embedding"}, {"exclude", true}}}});
  const Plan result = plan(recipe, model);
  EXPECT_EQ(members(result), (Members{{1}}));
  ASSERT_EQ(result.left_out.size(), 1);
  EXPECT_EQ(result.left_out[0].reason, "excluded by groups[0]");
}

TEST(Plan, APredicateReplacesTheSelectorsOfItsTag) {
  const Recipe recipe({{"groups", Dict{{"ndim", 1}, {"tag", "no_decay"}, {"wd_mult", 0}}}});
  const Predicates first{{"no_decay", [](std::size_t position) { return position == 0; }}};
  EXPECT_EQ(members(plan(recipe, kModel, first)), (Members{{0}, {1, 2, 3, 4, 5}}));
}

TEST(Plan, ExpertGroupsFillUpToTheCap) {
  std::vector<ParameterInfo> model;
  for (const std::int64_t size : {6, 4, 3, 8, 11, 1}) {
    model.push_back({.name = "e" + std::to_string(size), .shape = {size}, .expert_group = "ep_size_8"});
  }
  model.push_back({.name = "other", .shape = {1}, .expert_group = "ep_size_2"});
  model.push_back({.name = "dense", .shape = {100}});
  const Plan result = plan(Recipe({{"moe_groups", 10}}), model);
  EXPECT_EQ(members(result), (Members{{7}, {6}, {0, 1}, {2}, {3}, {4}, {5}}));
  EXPECT_EQ(result.groups[1].labels, (Dict{{"moe", true}, {"name", "ep_size_2"}}));
}

TEST(Plan, AnErrorNamesTheParametersAndTheirEntries) {
  const Recipe recipe({{"groups", List{Dict{{"match", "*.bias"}, {"exclusive", true}},
                                       Dict{{"match", "*.ln.*"}, {"exclusive", true}}}}});
  try {
    plan(recipe, kModel);
    FAIL();
  } catch (const Error& error) {
    EXPECT_TRUE(std::string(error.what()).starts_with("For 'blk.ln.bias', selected by groups[0], groups[1]"));
  }
  EXPECT_THROW(plan(Recipe({{"groups", Dict{{"match", "blk"}}}}), kModel), Error);
  EXPECT_THROW(plan(Recipe(Dict{}), std::vector<ParameterInfo>{{.name = "a", .tied_to = 0}}), Error);
}

TEST(Recipe, KeywordsFillInTheSchedule) {
  const Dict data{{"lr", "2e0"}, {"schedule", Dict{{"name", "linear"}}}};
  const Recipe recipe(data, {{"total_steps", 12}, {"warmup_steps", 4}});
  EXPECT_EQ(recipe.lr_at(1), 0.5);
  EXPECT_EQ(recipe.lr_at(8), 1);
  EXPECT_EQ(horizon_of(recipe.options()), 12);
  EXPECT_THROW(Recipe{data}, Error);
}

}  // namespace
}  // namespace schuss
