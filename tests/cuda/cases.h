/// The configurations whose kernels are built for the host. Between them they have every pass of every rule
/// and every format. They are few, since each kernel slows the build.
#pragma once

#include <ostream>
#include <vector>

#include "schuss/options.h"

namespace emulated {

constexpr int kMajor = 9, kMinor = 0;

struct Case {
  const char* name;
  schuss::Options options;
  schuss::DType weight = schuss::DType::float32;
  schuss::DType grad = weight;
  /// The rule sums over its tensor, which the two back ends do in different orders.
  bool sums = false;
};

inline void PrintTo(const Case& c, std::ostream* out) { *out << c.name; }

/// The first is the one for tests that are not about a rule or a format.
inline const std::vector<Case>& cases() {
  using enum schuss::DType;
  static const std::vector<Case> kCases = {
      {"adamw", {{"rule", "adamw"}, {"metrics_every", 2}}},
      {"amsgrad_split", {{"rule", "adam"}, {"amsgrad", true}}, bfloat16},
      {"adamw_split8_int8",
       {{"rule", "adamw"}, {"master", "split8"}, {"state_dtype", "int8"}, {"metrics_every", 2}},
       bfloat16},
      {"lion_stochastic", {{"rule", "lion"}, {"master", "stochastic"}, {"state_dtype", "bf16"}}, bfloat16},
      {"nesterov_fp16_master", {{"rule", "sgd"}, {"momentum", 0.9}, {"nesterov", true}}, float16},
      {"sgd_bf16_master_fp32_grad", {{"rule", "sgd"}, {"master", "fp32"}}, bfloat16, float32},
      {"sgd_bf16", {{"rule", "sgd"}, {"master", "none"}}, bfloat16},
      {"sgd_fp16", {{"rule", "sgd"}, {"master", "none"}}, float16},
      {"sophiag", {{"rule", "sophiag"}, {"metrics_every", 2}}},
      {"adamwschedulefree", {{"rule", "adamwschedulefree"}, {"train_mode", true}}},
      {"sgdschedulefree", {{"rule", "sgdschedulefree"}, {"train_mode", true}}},
      {"cautious_wd_ema", {{"rule", "lion"}, {"caution", true}, {"cautious_wd", true}, {"ema_decay", 0.9}}},
      {.name = "hyperball", .options = {{"rule", "sgd"}, {"hyperball", true}}, .sums = true},
      {"adagrad", {{"rule", "adagrad"}, {"initial_accumulator_value", 0.1}}},
      {"rmsprop", {{"rule", "rmsprop"}, {"centered", true}, {"momentum", 0.9}}},
      {"nadam", {{"rule", "nadam"}}},
      {"radam", {{"rule", "radam"}}},
      {"adamax", {{"rule", "adamax"}}},
      {"adadelta", {{"rule", "adadelta"}}},
      {"asgd", {{"rule", "asgd"}, {"t0", 0}}},
      {"rprop", {{"rule", "rprop"}}},
      {"ademamix", {{"rule", "ademamix"}, {"t_beta3", 3}}},
      {"radamschedulefree",
       {{"rule", "radamschedulefree"}, {"train_mode", true}, {"silent_sgd_phase", false}}},
      {.name = "stableadamw", .options = {{"rule", "stableadamw"}}, .sums = true},
      {.name = "prodigy", .options = {{"rule", "prodigy"}, {"d0", 0.01}, {"d_coef", 100}}, .sums = true},
      {.name = "lamb", .options = {{"rule", "lamb"}}, .sums = true},
      {.name = "adafactor",
       .options = {{"rule", "adafactor"}, {"relative_step", false}, {"lr", 0.01}, {"beta1", 0.9}},
       .sums = true},
  };
  return kCases;
}

inline const std::vector<Case>& matrix_cases() {
  static const std::vector<Case> kCases = {
      {"muon", {{"rule", "muon"}}},
      {"normuon", {{"rule", "normuon"}}},
      {"dion", {{"rule", "dion"}, {"rank_fraction", 0.5}}},
      {"dion2", {{"rule", "dion2"}}},
      {"speedrun_muon", {{"rule", "muon"}, {"row_equilibrate", true}, {"renormalize", true}, {"beta2", 0.9}}},
      {"shampoo", {{"rule", "shampoo"}, {"precondition_frequency", 2}, {"max_preconditioner_dim", 32}}},
      {"galore_adamw", {{"rule", "galore_adamw"}, {"rank", 4}}},
      {"soap", {{"rule", "soap"}, {"precondition_frequency", 2}}},
      {.name = "galore_adafactor",
       .options = {{"rule", "galore_adafactor"},
                   {"lr", 0.01},
                   {"rank", 4},
                   {"relative_step", false},
                   {"beta1", 0.9}},
       .sums = true},
  };
  return kCases;
}

}  // namespace emulated
