/// What a device tells the host without being waited for, through memory that both can reach.
#pragma once

#include "lane/lane.h"

namespace schuss {

enum class Skip : u8 { kNone, kGradient, kLoss, kSpike, kScaler };

/// The figures behind a skip. One that the host's loss scaler asks for is routine, and gets no notice.
struct SkipNotice {
  static constexpr int kSuspects = 3;
  static constexpr i32 kNoRank = -1, kUnknownRank = -2;

  struct Judged {
    double value, threshold;

    [[nodiscard]] SCHUSS_INLINE bool is_spike() const { return value > threshold; }
  };

  /// A tensor whose gradient stands out.
  struct Suspect {
    i64 id;  ///< -1 if there are too few tensors.
    double norm;
    double usual_norm;  ///< 0 if it is not known.

    /// How far it stands out. Unlike a ratio, this is not led by the noise of the smallest gradients.
    [[nodiscard]] SCHUSS_INLINE double rise() const { return is_finite(norm) ? norm - usual_norm : kHuge; }
  };

  i64 step;   ///< From 1.
  i64 skips;  ///< In the whole run, with this one.
  Judged loss, norm;
  double loss_scale;
  Suspect suspects[kSuspects];  ///< Of this device, the greatest rise first.
  i32 other_rank;               ///< One that has a greater rise than these.
  u16 devices;                  ///< So many post this notice, each with its own suspects.
  Skip reason;
  bool is_operation;
};

/// It starts as zeros.
struct Notices {
  static constexpr int kWords = sizeof(SkipNotice) / sizeof(u32);
  struct Payload {
    u32 words[kWords];
  };

  u64 failed_decomposition;  ///< 1 + the id of its tensor.
  /// The latest SkipNotice. A GPU's writes arrive in any order, so each word has the notice's serial number
  /// in its upper half.
  u64 skip[kWords];

  SCHUSS_INLINE void post(u32 serial, const SkipNotice& notice) volatile {
    const auto payload = lane::bit_cast<Payload>(notice);
    for (int i = 0; i < kWords; ++i) skip[i] = u64(serial) << 32 | payload.words[i];
  }

  /// Returns the serial number, or 0 unless a whole notice newer than `known` is there.
  SCHUSS_INLINE u32 read(u32 known, SkipNotice& notice) const volatile {
    const auto serial = u32(skip[0] >> 32);
    if (serial <= known) return 0;
    Payload payload;
    for (int i = 0; i < kWords; ++i) {
      const u64 word = skip[i];
      if (word >> 32 != serial) return 0;
      payload.words[i] = u32(word);
    }
    notice = lane::bit_cast<SkipNotice>(payload);
    return serial;
  }
};

}  // namespace schuss
