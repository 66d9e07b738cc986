#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <string_view>

#include "schuss/runtime.h"
#include "trainee.h"

namespace schuss::test {
namespace {

struct Storage {
  DType dtype;
  const char *master, *state_dtype;

  [[nodiscard]] bool has_noise() const {
    return std::string_view(state_dtype) != "fp32" || std::string_view(master) == "stochastic";
  }
};

/// Between them they use every codec.
constexpr Storage kStorages[] = {{DType::float32, "auto", "fp32"},    {DType::bfloat16, "split", "bf16"},
                                 {DType::bfloat16, "split8", "int8"}, {DType::bfloat16, "stochastic", "fp32"},
                                 {DType::bfloat16, "fp32", "fp32"},   {DType::bfloat16, "none", "fp32"},
                                 {DType::float16, "fp32", "int8"},    {DType::float16, "none", "bf16"}};

std::vector<Options> every_rule() {
  return {{{"rule", "sgd"}, {"momentum", 0.9}, {"nesterov", true}},
          {{"rule", "adamw"}, {"amsgrad", true}},
          {{"rule", "lion"}},
          {{"rule", "lamb"}},
          {{"rule", "sophiag"}},
          {{"rule", "adafactor"}, {"relative_step", false}, {"beta1", 0.9}},
          {{"rule", "adamwschedulefree"}, {"train_mode", true}},
          {{"rule", "sgdschedulefree"}, {"train_mode", true}}};
}

Snapshot train(Options options, const Storage& storage, const std::string& instruction_set, int threads) {
  options.update({{"lr", 0.01},
                  {"weight_decay", 0.1},
                  {"max_grad_norm", 1.0},
                  {"metrics_every", 2},
                  {"master", storage.master},
                  {"state_dtype", storage.state_dtype}});
  // The last has two chunks, and rows that end inside a vector and inside a block.
  Trainee trainee(options, {{}, {15}, {257}, {2, 3, 33}, {131, 515}}, storage.dtype);
  setenv("SCHUSS_ISA", instruction_set.c_str(), 1);
  for (int step = 0; step < 2; ++step) {
    trainee.step({.threads = threads});
    trainee.step({.threads = threads, .operation = "update_hessian"});
  }
  unsetenv("SCHUSS_ISA");
  return trainee.outcome();
}

class SameBits : public testing::TestWithParam<const char*> {};

TEST_P(SameBits, FromEveryRuleAndFormatOnAnyNumberOfThreads) {
  const std::vector<std::string> sets = instruction_sets();
  if (std::ranges::find(sets, GetParam()) == sets.end()) GTEST_SKIP() << "this CPU cannot run " << GetParam();
  std::uint64_t digests[2] = {};
  for (const Options& rule : every_rule()) {
    for (const Storage& storage : kStorages) {
      const Snapshot outcome = train(rule, storage, GetParam(), 3);
      EXPECT_EQ(differences(outcome, train(rule, storage, sets.front(), 1)), "")
          << Value(rule).repr() << " " << name_of(storage.dtype) << " " << storage.master;
      std::uint64_t& digest = digests[storage.has_noise() ? 1 : 0];
      for (const auto& [name, bytes] : outcome) {
        if (name.starts_with("update/") || name == "skipped_steps") continue;  // Release 0.1.0 has neither.
        for (const unsigned char byte : bytes) digest = (digest ^ byte) * 0x100000001b3U;
      }
    }
  }
  // The same on every processor. The first is that of release 0.1.0; the second depends on the rounding
  // noise.
  EXPECT_EQ(digests[0], 4002149713059315374U);
  EXPECT_EQ(digests[1], 16463440725231005680U);
}

#if defined(__x86_64__)
constexpr const char* kSets[] = {"baseline", "avx2", "avx512"};
#elif defined(__aarch64__)
constexpr const char* kSets[] = {"neon"};
#else
constexpr const char* kSets[] = {"baseline"};
#endif
INSTANTIATE_TEST_SUITE_P(, SameBits, testing::ValuesIn(kSets),
                         [](const auto& test) { return std::string(test.param); });

}  // namespace
}  // namespace schuss::test
