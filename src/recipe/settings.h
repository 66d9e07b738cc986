/// Options, read and checked.
#pragma once

#include <span>
#include <vector>

#include "options/fields.h"
#include "registry/rule_table.h"
#include "schuss/options.h"

namespace schuss {

/// In the order of Settings::schedules.
inline constexpr std::string_view kScheduleKeys[] = {"schedule", "weight_decay_schedule", "clip_schedule",
                                                     "momentum_schedule", "beta2_schedule"};

/// `rule_defaults`, and the options that a group holds only if they are stated.
const Options& rule_options(std::string_view rule);
/// The rule's own options, then the engine's.
Names option_names(std::string_view rule);
/// Whether the key means the same under every rule.
bool is_engine_option(std::string_view key);

/// The options that hold for a whole optimizer. Groups that state one have to agree on it.
struct SharedSettings {
  bool skip_stated = false, skip_nonfinite = false;
  double skip_sigma = kUnset;
  i64 skip_window = 128;
  bool scales_loss = false;
  LossScaleOptions loss_scale;
  i64 metrics_every = 0;
  bool capturable = false;

  void describe(OptionReader& option);
};

/// One group's options.
struct Settings {
  enum Master : u8 { kAuto, kSplit, kSplit8, kFp32Master, kStochastic, kNoMaster };
  enum StateType : u8 { kFp32State, kBf16State, kInt8State };

  Settings() = default;
  /// Throws Error for a bad value or an unknown key. `values`, if any,
  /// receives the clean value of every option, given or not.
  explicit Settings(const Options& options, Dict* values = nullptr);

  [[nodiscard]] bool clips_by_norm() const {
    return record.max_grad_norm != kUnset || record.max_grad_norm_ratio != kUnset;
  }

  /// GaLore without a rank is its inner rule. That suits some groups of an optimizer, but not all.
  [[nodiscard]] bool lacks_rank() const { return rule != named->rule; }
  [[noreturn]] void ask_for_rank() const;

  const NamedRule* named = nullptr;
  const RuleInfo* rule = nullptr;
  std::shared_ptr<const matrix::Rule> matrix;
  GroupRecord record;
  std::vector<ScheduleNode> schedules[GroupRecord::kSchedules];
  u32 modifiers = 0;
  bool lr_is_peak = false;  ///< `corrected_weight_decay` has no `max_lr_snapshot`, and divides by `lr`.
  Master master = kAuto;
  StateType state_dtype = kFp32State;
  Dict shared;                        ///< What the group states of SharedSettings.
  const char* host_option = nullptr;  ///< One that is on, of those that the Python front end carries out.
};

/// Throws Error if two groups disagree.
SharedSettings shared_settings(std::span<const Settings* const> groups);

}  // namespace schuss
