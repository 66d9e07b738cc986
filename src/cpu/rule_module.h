/// What the CPU's sweeps and stages need of a rule that is compiled apart from them. Nothing here depends on
/// the instruction set.
#pragma once

#include "decide/kernel_key.h"

namespace schuss::cpu {

/// One tile as a rule's pass sees it. Every array is padded to a multiple of kLanes.
struct Operands {
  float* planes[kPlanes];
  Plane weight, grad;  ///< What is read of them starts at `offset`.
  i64 offset;
  const float* columns;
  float row;
  float* terms[rules::kMaxSums];
  float* line;
  // Only for a pass that leaves the change in the place of the weight.
  float* outputs[kPlanes];
  float* keep;
};

using Runner = void (*)(const Operands&, int count, const TensorStep&);

/// Works on up to `tiles` tiles in a row, and returns how many it has done. It stops in front of one whose
/// new state is not finite, and has then written nothing of that one.
using Int8Runner = i64 (*)(const TensorRecord&, const void* grads, const TensorStep&, formats::Noise,
                           const Tile& first, i64 tiles);

/// A pass's loop over a tile in fp32, and any faster ones that suit the formats.
struct PassLoops {
  rules::Access access;
  Runner general = nullptr, direct = nullptr;
  Int8Runner int8 = nullptr;
};

/// The loops that are built beside the general one. They give the same bits, and take long to compile.
constexpr u32 kDirectLoops = 1, kInt8Loops = 2;

struct TeamOfOne {
  static constexpr int rank = 0, size = 1;
  SCHUSS_INLINE static void sync() {}
  SCHUSS_INLINE static double sum(double x) { return x; }
  SCHUSS_INLINE static double max(double x) { return x; }
};

struct RuleModule {
  PassLoops (*loops)(const KernelKey&, const TensorStep&);
  /// By RuleCall.
  void (*calls[3])(const Launch&, i32 group, const TensorRecord*);
};

}  // namespace schuss::cpu
