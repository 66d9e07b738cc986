/// From the caller's parameters to checked records.
#pragma once

#include <deque>
#include <span>
#include <string>
#include <vector>

#include "decide/kernel_key.h"
#include "recipe/storage_layout.h"
#include "schuss/optimizer.h"

namespace schuss {

/// The sweeps of one operation, in order.
using Sweeps = std::vector<KernelKey>;

/// What is the same for tensors that share their kernels.
struct SweepKind {
  const RuleInfo* rule;
  u32 unused, stored, scratch;
  bool factored;
  formats::Format grad;
  formats::Format planes[kPlanes];

  static SweepKind of(const StorageLayout& layout, DType grad);
  bool operator==(const SweepKind&) const = default;

  [[nodiscard]] KernelKey measure(bool metrics) const;
  [[nodiscard]] Sweeps sweeps(std::string_view operation, bool metrics) const;
};

/// What a parameter of a matrix rule has beyond its record.
struct BoundMatrix {
  Shape local, whole;
  Courier* courier;
  int owner;
  bool owned, sharded;
  std::vector<TensorView> state;  ///< The owned state, if this is the owner.
};

/// A parameter that takes part in the step.
struct Bound {
  TensorRecord record;
  Device device;
  std::size_t kind;
  BoundMatrix* matrix;
};

struct Binding {
  std::vector<Bound> tensors;
  std::vector<SweepKind> kinds;
  std::deque<BoundMatrix> matrices;
};

struct BindRequest {
  std::span<const Settings* const> groups;
  std::span<const Parameter> parameters;
  const std::vector<bool>& group_takes_part;
  bool needs_grad;
  std::size_t axes;
};

/// Checks the parameters' own tensors.
void check_parameters(const BindRequest& request);
/// Finds and checks their state, and creates what is missing if `may_create`.
void bind(const BindRequest& request, Allocator& allocator, bool may_create, Binding& out);

/// Whether the parameter has anything to do in this operation.
bool takes_part(const BindRequest& request, const Parameter& parameter);
/// The parameter as messages name it.
std::string describe_parameter(std::string_view name, std::size_t id);

}  // namespace schuss
