#include "recipe/modifier_options.h"

#include "recipe/schedule.h"

namespace schuss {
namespace {

using namespace modifiers;

constexpr std::pair<const char*, u32> kFlags[] = {
    {"caution", kCaution}, {"cautious_wd", kCautiousDecay}, {"hyperball", kHyperball}};

void check_schedule(const OptionReader& option, Settings& s, GroupRecord::Schedule which, const char* what) {
  if (s.schedules[which].empty()) return;
  const std::string key(kScheduleKeys[which]);
  // The value is any that makes the rule keep the state that goes with it.
  if (!s.rule->set_scheduled(s.record.options, which, 0.5)) {
    throw Error("'" + key + "' is set, but the rule '" + std::string(s.named->name) + "' has no " + what +
                " that can follow a schedule. Leave it out for this rule.");
  }
  if (const double largest = largest_value(key, *option.find(key)); largest >= 1) {
    throw Error("'" + key + "' gives the " + what + " itself, not a factor, and reaches " +
                Value(largest).repr() + ". Keep it below 1, as in {shape: linear, start: 0.85, end: 0.95, " +
                "length: 300}.");
  }
}

}  // namespace

void describe_modifiers(OptionReader& option, Settings& s) {
  for (const auto& [key, bit] : kFlags) {
    bool on = false;
    option.flag(key, on);
    s.modifiers |= on ? bit : 0;
  }
  option.number("hyperball_eps", s.record.hyperball_eps, rules::Bound::kPositive);
  option.flag("corrected_weight_decay", s.record.corrects_decay);
  option.optional("max_lr_snapshot", s.record.max_lr, rules::Bound::kPositive);
  option.optional("ema_decay", s.record.ema_decay, rules::Bound::kUpToOne);
  s.modifiers |= s.record.ema_decay != kUnset ? kAverage : 0;
}

void check_modifiers(const OptionReader& option, Settings& s) {
  const auto refuse = [&](const std::string& key, const std::string& reason) {
    throw Error("'" + key + "' cannot go with the rule '" + std::string(s.named->name) + "', " + reason);
  };
  for (const auto& [key, bit] : kFlags) {
    if ((s.modifiers & bit) != 0 && s.rule->tracks_weight)
      refuse(key, "whose state follows the weight that it has computed itself. Leave it out.");
  }
  const bool cautious_decay = (s.modifiers & kCautiousDecay) != 0;
  if (cautious_decay && !s.rule->decays_by_keep(s.record.options)) {
    refuse(
        "cautious_wd",
        "whose weight decay, with these options, is part of the gradient or of the update. Use a rule with "
        "decoupled decay, such as 'adamw'.");
  }
  if ((s.modifiers & kHyperball) != 0) {
    if (s.rule->sets_rate(s.record.options))
      refuse("hyperball", "while that picks its own learning rate. Give it 'lr' and no 'relative_step'.");
    if (cautious_decay || s.record.corrects_decay) {
      throw Error(std::string("'hyperball' takes the place of weight decay, so '") +
                  (cautious_decay ? "cautious_wd" : "corrected_weight_decay") +
                  "' has nothing to act on. Leave one out.");
    }
  }
  if (s.record.corrects_decay && s.record.max_lr == kUnset) {
    s.lr_is_peak = true;
    s.record.max_lr = s.record.lr.value;
    if (s.record.max_lr <= 0)
      throw Error(
          "'corrected_weight_decay' divides by the peak learning rate, but 'lr' is not positive. Set "
          "'max_lr_snapshot' to the peak.");
  }
  check_schedule(option, s, GroupRecord::kMomentum, "momentum");
  check_schedule(option, s, GroupRecord::kBeta2, "second beta");
}

}  // namespace schuss
