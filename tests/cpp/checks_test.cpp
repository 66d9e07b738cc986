#include "options/checks.h"

#include <gtest/gtest.h>

namespace schuss {
namespace {

TEST(Checks, ANumberMayBeSpelledAsText) {
  EXPECT_EQ(read_number("lr", "1e-4"), 1e-4);
  EXPECT_EQ(read_count("steps", "739_328"), 739328);
  EXPECT_EQ(read_count("tokens", 2e12), 2'000'000'000'000);
}

TEST(Checks, WhatIsNotQuiteANumberIsRefused) {
  for (const Value& value : List{true, "1,5", "1 5", "", "nan", "inf", Value(), List{1.0}}) {
    EXPECT_THROW(read_number("lr", value), Error) << value.repr();
  }
  EXPECT_THROW(read_count("steps", 1.5), Error);
  EXPECT_THROW(read_count("steps", 1e30), Error);
}

TEST(Checks, ATypoGetsASuggestion) {
  const std::string_view names[] = {"weight_decay", "lr"};
  EXPECT_EQ(suggestion("wieght_decay", names), "Did you mean 'weight_decay'?");
  EXPECT_EQ(suggestion("momentum", names), "Choose from: weight_decay, lr.");
}

}  // namespace
}  // namespace schuss
