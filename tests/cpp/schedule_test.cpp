#include "recipe/schedule.h"

#include <gtest/gtest.h>

#include <array>
#include <cmath>

#include "schuss/schedule.h"

namespace schuss {
namespace {

Dict with(Dict base, const Dict& more) {
  base.update(more);
  return base;
}

Dict named(const char* name, const Dict& more = {}) {
  return with({{"name", name}, {"warmup_steps", 4}, {"total_steps", 12}}, more);
}

Dict shape(const char* name, double start, double end, double length, const Dict& more = {}) {
  return with({{"shape", name}, {"start", start}, {"end", end}, {"length", length}}, more);
}

Dict sequence(const List& stages, const Dict& more = {}) { return with({{"sequence", stages}}, more); }

std::string error_of(const Value& definition) {
  try {
    compile_schedule("schedule", definition);
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

TEST(Schedule, ReproducesWhatOtherTrainersPrint) {
  struct Case {
    const char* source;
    Dict definition;
    std::array<double, 8> values;
  };
  const Dict floor{{"final_ratio", 0.1}};
  const Dict olmo = with(floor, {{"initial_ratio", 0.1}});
  const Dict olmo_root = named("inverse_sqrt", {{"initial_ratio", 0.1}});
  const Dict warmup = shape("linear", 0, 1, 4);
  const Dict root = shape("power", 0, 1, 4, {{"exponent", -0.5}, {"offset", 4}, {"hold", false}});
  const Dict plateau{{"shape", "constant"}, {"value", 0.5}, {"length", 2}};
  const Dict tail = shape("exponential", 0.5, 0.1, 2);
  const double drop = 0.5 / (1 - 1 / std::sqrt(11.0));
  const Dict root_fall = with(root, {{"start", 1 - drop}, {"length", 0.4}, {"offset", 0.4}});
  const Case cases[] = {
      {"OLMo cosine", named("cosine", olmo), {.1, .325, 1, .868198, .55, .134254, .1, .1}},
      {"OLMo linear", named("linear", olmo), {.1, .325, 1, .775, .55, .2125, .1, .1}},
      {"OLMo inverse sqrt", olmo_root, {.1, .325, 1, .816497, .707107, .603023, .57735, .534522}},
      {"OLMo max",
       {{"max", List{named("cosine", olmo), olmo_root}}},
       {.1, .325, 1, .868198, .707107, .603023, .57735, .534522}},
      {"OLMo bolt-on warm-up",
       sequence({0, shape("linear", 0, 0.55, 4), with(named("cosine", olmo), {{"offset", 8}})},
                {{"milestones", List{4, 8}}}),
       {0, 0, 0, .275, .55, .134254, .1, .1}},
      {"OLMo-core inverse sqrt",
       named("inverse_sqrt", floor),
       {0, .25, 1, .834847, .736396, .64272, .619615, .58107}},
      {"OLMo-core half cosine",
       sequence({shape("linear", 0, 0.55, 4), shape("cosine", 1, 0.1, 16, {{"offset", 8}})}),
       {0, .1375, .55, .377792, .231802, .108647, .1, .1}},
      {"OLMo-core wsd", named("wsd", {{"decay_steps", 4}}), {0, .25, 1, 1, 1, .25, 0, 0}},
      {"OLMo-core power",
       sequence({warmup, root, shape("linear", std::sqrt(0.5), 0, 4)}, {{"milestones", List{4, 8}}}),
       {0, .25, 1, .816497, .707107, .176777, 0, 0}},
      {"OLMo-core wsds",
       sequence({named("wsd", {{"total_steps", 8}, {"decay_steps", 2}}),
                 Dict{{"name", "wsd"}, {"total_steps", 4}, {"decay_fraction", 0.5}}},
                {{"boundary", "earlier"}}),
       {0, .25, 1, 1, 0, .5, 0, 0}},
      {"OLMo-core sequential",
       sequence({named("linear", {{"total_steps", 8}, {"final_ratio", 0.5}}),
                 named("cosine", with(floor, {{"warmup_steps", 0}, {"total_steps", 4}, {"scale", 0.5}}))}),
       {0, .25, 1, .75, .5, .115901, .05, .05}},
      {"Megatron inverse sqrt",
       sequence({named("inverse_sqrt"), 0.1}, {{"boundary", "earlier"}}),
       {0, .25, 1, .816497, .707107, .603023, .57735, .1}},
      {"Megatron cooldown",
       named("wsd", with(floor, {{"decay_steps", 4}, {"decay_shape", "1-sqrt"}})),
       {0, .25, 1, 1, 1, .220577, .1, .1}},
      {"Megatron infinite cosine",
       sequence({warmup, shape("cosine", 1, 0.5, 4), plateau, tail}),
       {0, .25, 1, .75, .5, .223607, .1, .1}},
      {"Megatron infinite inverse sqrt",
       sequence({warmup, root_fall, plateau, tail}, {{"milestones", List{4, 8, 10}}}),
       {0, .25, 1, .576406, .5, .223607, .1, .1}},
      {"Megatron weight decay",
       shape("cosine", 0, 0.1, 12),
       {0, .00170371, .025, .05, .075, .0982963, .1, .1}},
      {"transformers cosine with a floor",
       sequence({warmup, shape("cosine", 1, 0.1, 8, {{"hold", false}})}),
       {0, .25, 1, .868198, .55, .134254, .1, .231802}},
      {"transformers warmup_stable_decay",
       named("wsd", with(olmo, {{"decay_steps", 4}, {"decay_shape", "cosine"}})),
       {.1, .325, 1, 1, 1, .231802, .1, .1}},
  };
  const int positions[] = {0, 1, 4, 6, 8, 11, 12, 14};
  for (const Case& test : cases) {
    const Schedule schedule(test.definition);
    const Schedule reread(checked_schedule("schedule", test.definition));
    for (std::size_t i = 0; i < test.values.size(); ++i) {
      // The figures have six digits.
      EXPECT_NEAR(schedule.at(positions[i]), test.values[i], 5e-7) << test.source << " at " << positions[i];
      EXPECT_EQ(reread.at(positions[i]), schedule.at(positions[i]));
    }
  }
}

TEST(Schedule, StairsCyclesAndCompositionsFollowTheirFormulas) {
  const Dict halving = shape("exponential", 1, 0.5, 4, {{"hold", false}});
  EXPECT_DOUBLE_EQ(Schedule(halving).at(6), std::pow(0.5, 1.5));
  EXPECT_EQ(Schedule(with(halving, {{"stair", 4}})).at(6), 0.5);

  // 1 / (1 + x^2 / 8)
  const Dict reciprocal = shape("power", 0, 1, 8, {{"exponent", -1}, {"offset", 8}, {"hold", false}});
  const Dict square = shape("power", 0, 1, 1, {{"exponent", 2}, {"hold", false}});
  EXPECT_DOUBLE_EQ(Schedule(Dict{{"compose", List{reciprocal, square}}}).at(6), 2.0 / 11);

  // A triangle from 0.1 to 1 whose height halves with each cycle.
  const Dict triangle = sequence({shape("linear", 0, 0.9, 4), shape("linear", 0.9, 0, 4)}, {{"repeat", 8}});
  const Dict shrinking{{"product", List{triangle, with(halving, {{"length", 8}, {"stair", 8}})}}};
  EXPECT_DOUBLE_EQ(Schedule(Dict{{"sum", List{0.1, shrinking}}}).at(11), 0.4375);

  EXPECT_DOUBLE_EQ(Schedule(shape("log", 0, 1, 99)).at(9), 0.5);
  EXPECT_EQ(Schedule(shape("linear", 1, 0, 4, {{"hold", false}})).at(8), 0);
}

TEST(Schedule, TheDefinitionChoosesTheClock) {
  const Clock clock{
      .updates = 3, .attempts = 5, .update_tokens = 30, .attempt_tokens = 70, .batch_tokens = 11};
  const auto position = [&](const Dict& keys) {
    const auto nodes = compile_schedule("schedule", shape("linear", 0, 1, 1, with(keys, {{"hold", false}})));
    EXPECT_EQ(counts_tokens(nodes.data()), keys.find("unit") && !keys.find("tokens_per_step"));
    return evaluate_schedule(nodes.data(), clock);
  };
  EXPECT_EQ(position({}), 3);
  EXPECT_EQ(position({{"first_step", 1}, {"count_skipped", true}}), 6);
  EXPECT_EQ(position({{"unit", "tokens"}}), 30);
  EXPECT_EQ(position({{"unit", "tokens"}, {"first_step", 1}, {"count_skipped", true}}), 81);
  EXPECT_EQ(position({{"unit", "tokens"}, {"tokens_per_step", 1e12}, {"first_step", 1}}), 4e12);
  EXPECT_EQ(position({{"unit", "tokens"}, {"tokens_per_step", List{List{1, 10}, List{1, 100}, 1000}}}), 1110);
}

TEST(Schedule, LengthsInStepsAndTokensMix) {
  const Schedule schedule(Dict{{"name", "linear"},
                               {"unit", "tokens"},
                               {"tokens_per_step", List{List{2, 5}, 10}},
                               {"warmup_steps", 3},
                               {"total_tokens", 115}});
  EXPECT_EQ(schedule.at(1), 0.25);
  EXPECT_EQ(schedule.at(3), 1);
  EXPECT_EQ(schedule.horizon(), 13);
  EXPECT_EQ(Schedule(Value()).horizon(), std::nullopt);
}

TEST(Schedule, ValuesAreReadAsPeopleTypeThem) {
  const Dict typed{{"name", "Cosine"}, {"total_steps", "1e3"}, {"final_ratio", "1e-1"}, {"cycles", Value()}};
  const Dict clean{{"name", "cosine"}, {"total_steps", 1000}, {"final_ratio", 0.1}};
  EXPECT_EQ(checked_schedule("schedule", typed), Value(clean));
}

TEST(Schedule, ABadDefinitionIsRefusedByName) {
  const std::pair<Value, const char*> cases[] = {
      {Dict{{"name", "cosine"}}, "total_steps"},
      {Dict{{"name", "cosin"}}, "Did you mean 'cosine'?"},
      {"cosine", "{name: cosine"},
      {named("cosine", {{"final_ration", 0.1}}), "Did you mean 'final_ratio'?"},
      {named("cosine", {{"warmup_fraction", 0.1}}), "more than one unit"},
      {named("cosine", {{"unit", "tokens"}}), "warmup_tokens"},
      {named("inverse_sqrt", {{"warmup_steps", 0}}), "timescale_steps"},
      {sequence({1, shape("linear", 0, 1, -1)}, {{"milestones", 1}}), "'schedule.sequence[1].length'"},
      {sequence({1, 2}), "where stage 0 ends"},
      {sequence({1, 2, 3}, {{"milestones", List{5, 4}}}), "'schedule.milestones[1]'"},
      {sequence({1, 2, 3}, {{"milestones", List{5}}}), "needs 2 'milestones'"},
      {shape("power", 0, 1, 4, {{"exponent", -1}}), "'offset'"},
      {shape("exponential", 0, 1, 4), "above 0"},
      {Dict{{"max", List{}}}, "list of schedules"},
      {Dict{{"sum", List(10'001, 1)}}, "10,000 parts"},
      {Dict{}, "needs one of"},
  };
  for (const auto& [definition, words] : cases) {
    EXPECT_NE(error_of(definition).find(words), std::string::npos) << error_of(definition);
  }
}

TEST(Schedule, NestingWorksUpToItsLimit) {
  Value nested = named("cosine", {{"cycles", 2}});
  for (int depth = 2; depth <= 12; ++depth) nested = Dict{{"sum", List{1, nested}}};
  EXPECT_EQ(Schedule(nested).at(8), 12);
  EXPECT_NE(error_of(Dict{{"max", List{nested}}}).find("12 levels"), std::string::npos);
}

}  // namespace
}  // namespace schuss
