#include "recipe/modifier_options.h"

#include <algorithm>
#include <cmath>

namespace schuss {
namespace {

using namespace modifiers;

constexpr std::pair<const char*, u32> kFlags[] = {
    {"caution", kCaution}, {"cautious_wd", kCautiousDecay}, {"hyperball", kHyperball}};

/// Exact for a schedule that only joins shapes. Arithmetic on their values can only be sampled.
double largest_value(const std::vector<ScheduleNode>& nodes) {
  const bool has_arithmetic = std::ranges::any_of(nodes, [](const ScheduleNode& node) {
    return node.op == ScheduleNode::product || node.op == ScheduleNode::sum || node.op == ScheduleNode::scale;
  });
  double largest = 0;
  const auto sample = [&](double position) {
    const auto at = i64(lesser(position, 0x1p62));
    largest = greater(largest, evaluate_schedule(nodes.data(), {at, at, at, at}));
  };
  for (const ScheduleNode& node : nodes) {
    const bool is_shape = node.op >= ScheduleNode::constant && node.op <= ScheduleNode::logarithm;
    // Under 'compose', the inner shape gives the position at which the next node goes on.
    if (!has_arithmetic && is_shape && (&node + 1)->op > ScheduleNode::shift)
      largest = std::max({largest, node.op == ScheduleNode::constant ? 0 : node.start, node.end});
    for (const double shift : {-1, 0, 1}) sample(greater(std::abs(node.length) + shift, 0.0));
  }
  for (int i = 0; i < 8 * 48; ++i) sample(std::exp2(i / 8.0) - 1);
  return largest;
}

void check_schedule(Settings& s, GroupRecord::Schedule which, const char* what) {
  if (s.schedules[which].empty()) return;
  const std::string key(kScheduleKeys[which]);
  // The value is any that makes the rule keep the state that goes with it.
  if (!s.rule->set_scheduled(s.record.options, which, 0.5)) {
    throw Error("'" + key + "' is set, but the rule '" + std::string(s.named->name) + "' has no " + what +
                " that can follow a schedule. Leave it out for this rule.");
  }
  if (const double largest = largest_value(s.schedules[which]); largest >= 1) {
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

void check_modifiers(Settings& s) {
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
  check_schedule(s, GroupRecord::kMomentum, "momentum");
  check_schedule(s, GroupRecord::kBeta2, "second beta");
}

}  // namespace schuss
