#pragma once

#include <string_view>
#include <vector>

#include "decide/kernel_key.h"
#include "recipe/storage_layout.h"

namespace schuss {

/// What is the same for tensors that share their kernels.
struct SweepKind {
  const RuleInfo* rule;
  u32 unused, stored, scratch, modifiers;
  bool factored;
  formats::Format grad;
  formats::Format planes[kPlanes];

  static SweepKind of(const StorageLayout& layout, DType grad);
  bool operator==(const SweepKind&) const = default;

  /// The sweep that measures the gradient, then those of the operation's passes, then any dry run of the
  /// last.
  [[nodiscard]] std::vector<KernelKey> sweeps(std::string_view operation, bool metrics) const;
};

}  // namespace schuss
