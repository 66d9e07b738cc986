#include "step/skip_warning.h"

#include <algorithm>
#include <charconv>
#include <cmath>

namespace schuss {
namespace {

using Suspects = std::vector<SkipNotice::Suspect>;

std::string figure(double x) {
  constexpr int kDigits = 6;
  char text[32];
  return {text, std::to_chars(text, std::end(text), std::isnan(x) ? std::fabs(x) : x,
                              std::chars_format::general, kDigits)
                    .ptr};
}

std::string describe_rank(i32 rank) {
  return rank < 0 ? "another rank" : "rank " + std::to_string(rank) + " of those that share the norm";
}

std::string describe_spike(const char* quantity, const SkipNotice::Judged& judged) {
  return quantity + (" spiked to " + figure(judged.value)) + ", above the threshold of " +
         figure(judged.threshold);
}

std::string describe_reason(const SkipNotice& notice, const Suspects& suspects, const ParameterTable& table) {
  std::string bad_loss = "the loss is " + figure(notice.loss.value);
  if (notice.reason == Skip::kLoss) return bad_loss;
  if (notice.reason == Skip::kSpike) {
    std::string loss = notice.loss.is_spike() ? describe_spike("the loss", notice.loss) : "";
    if (!notice.norm.is_spike()) return loss;
    return describe_spike("the gradient norm", notice.norm) + (loss.empty() ? "" : ", and " + loss);
  }
  const bool is_here = !suspects.empty() && !is_finite(suspects[0].norm);
  return (is_here ? "the gradient of " + table[suspects[0].id].describe()
                  : "a gradient on " + describe_rank(notice.other_rank)) +
         " is not finite" +
         (notice.loss_scale == 1 ? "" : " at a loss scale of " + figure(notice.loss_scale)) +
         (is_finite(notice.loss.value) ? "" : ", and " + bad_loss);
}

std::string describe_suspects(const SkipNotice& notice, const Suspects& suspects,
                              const ParameterTable& table) {
  const bool is_elsewhere = notice.other_rank != SkipNotice::kNoRank;
  std::string text;
  if (is_elsewhere && notice.reason != Skip::kGradient)
    text = " The gradient that stands out most is on " + describe_rank(notice.other_rank) + ".";
  for (const auto& suspect : suspects) {
    text += &suspect != suspects.data() ? ", "
            : is_elsewhere              ? " Gradient norms that stand out on this rank: "
                                        : " Gradient norms that stand out: ";
    text += table[suspect.id].describe() + " " + figure(suspect.norm);
    if (suspect.usual_norm > 0) text += " (usually " + figure(suspect.usual_norm) + ")";
  }
  return suspects.empty() ? text : text + ".";
}

}  // namespace

std::optional<std::string> SkipWarning::take(DeviceQueues& queues, const ParameterTable& table) {
  u32 latest = reported_;
  std::vector<SkipNotice> by_device;
  for (DeviceQueue& queue : queues.all) {
    SkipNotice notice;
    const u32 serial = queue.backend().notices()->read(reported_, notice);
    if (serial == 0 || serial < latest) continue;
    if (std::exchange(latest, serial) != serial) by_device.clear();
    by_device.push_back(notice);
  }
  if (by_device.empty() || by_device.size() < by_device[0].devices) return std::nullopt;

  Suspects suspects;
  for (const SkipNotice& notice : by_device)
    std::ranges::copy_if(notice.suspects, std::back_inserter(suspects), [](auto& s) { return s.id >= 0; });
  std::ranges::sort(suspects, {}, [](auto& s) { return std::pair(-s.rise(), s.id); });
  suspects.resize(std::min<std::size_t>(suspects.size(), SkipNotice::kSuspects));

  const SkipNotice& notice = by_device[0];
  const u32 count = latest - std::exchange(reported_, latest);
  // No other operation reads gradients.
  const std::string occasion = notice.is_operation
                                   ? "'update_hessian' after step " + std::to_string(notice.step - 1) + ":"
                                   : (count == 1 ? "a step" : std::to_string(count) + " steps") + " (" +
                                         std::to_string(notice.skips) + " so far): at step " +
                                         std::to_string(notice.step) + ",";
  return "skipped " + occasion + " " + describe_reason(notice, suspects, table) + "." +
         describe_suspects(notice, suspects, table);
}

}  // namespace schuss
