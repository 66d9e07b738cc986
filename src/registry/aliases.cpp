/// The names that configs use, each with the defaults and the decay mode of the class that it stands for.
#include "registry/rule_table.h"

namespace schuss {

std::span<const Alias> aliases() {
  static const Dict::Entry kDecoupled = {"decoupled_weight_decay", true};
  static const Dict kIpexLamb = {{"eps", 1e-8}, {"weight_decay", 0}, {"use_nvlamb", true}};
  static const Dict kGaLore8bit = {
      {"eps", 1e-8}, {"weight_decay", 0.01}, {"eps_before_correction", false}, {"state_dtype", "int8"}};
  static const Dict kGaLorePerLayer = [] {
    Dict preset = kGaLore8bit;
    preset["in_backward"] = true;
    return preset;
  }();
  static const Alias kAliases[] = {
      {"adamw", "adam", {kDecoupled, {"weight_decay", 0.01}}},
      {"apex.adam", "adam", {kDecoupled}},
      {"adam8bit", "adam", {kDecoupled, {"state_dtype", "int8"}}},
      {"skip_step_adamw", "adam", {kDecoupled, {"weight_decay", 0.01}, {"skip_sigma", 6.0}}},
      {"apex.sgd", "sgd", {}},
      {"lionw", "lion", {}},
      {"skip_step_lion", "lion", {{"skip_sigma", 6.0}}},
      {"apex.lamb", "lamb", {{"max_grad_norm", 1.0}}},
      {"ipex.lamb", "lamb", kIpexLamb},
      {"ipex.fusedlamb", "lamb", kIpexLamb},
      {"ds.fusedlamb",
       "lamb",
       {{"eps", 1e-8},
        {"weight_decay", 0},
        {"use_nvlamb", true},
        {"min_coeff", 0.01},
        {"max_coeff", 10},
        {"correction_outside", true}}},
      {"torch.adafactor", "adafactor", {{"torch_form", true}, {"lr", 0.01}, {"eps", List{0x1p-23, 1e-3}}}},
      {"galore_adamw8bit", "galore_adamw", kGaLore8bit},
      {"galore_adamw8bit_per_layer", "galore_adamw", kGaLorePerLayer},
  };
  return kAliases;
}

}  // namespace schuss
