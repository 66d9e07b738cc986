#pragma once

#include <deque>
#include <string>
#include <vector>

#include "step/device_queue.h"
#include "step/group_table.h"
#include "step/sweep_kind.h"

namespace schuss {

/// What a parameter of a matrix rule has beyond its record.
struct BoundMatrix {
  Shape local, whole;
  bool owned;
  std::vector<TensorView> state;  ///< The owned state, if this rank is the owner.
  Courier* courier = nullptr;
  int owner = 0;
  bool sharded = false;
  std::size_t round = 0;
};

/// The compiled sweeps for one kind of tensor in one kind of step.
struct Kernels {
  DeviceQueue* queue;
  SweepKind kind;
  std::string operation;
  bool measured, metrics;
  std::vector<KernelKey> sweeps;

  [[nodiscard]] std::size_t passes() const { return sweeps.size() - (sweeps.back().is_dry_run() ? 2 : 1); }
};

/// What the table keeps of a parameter. No address in it is used unless the step in progress has set it.
struct BoundParameter {
  /// As messages name it.
  [[nodiscard]] std::string describe() const;
  [[noreturn]] void refuse(const std::string& predicate) const;

  std::string name;

  // Last seen.
  u64 structure = 0;
  TensorView weight;
  std::optional<Shard> shard;

  // Derived from that.
  std::vector<std::pair<StateSpec, StateRole>> state;
  SweepKind kind = {};
  TensorRecord record = {};
  std::unique_ptr<BoundMatrix> matrix;
  const Kernels* kernels = nullptr;
  TensorJobs jobs;
  /// How many earlier parameters share its memory. Their updates come before its own.
  int wave = 0;

  // Stamps: the last call of `select` that saw it, that chose it, and that looked for overlaps with it.
  u64 passed = 0, chosen = 0, searched = 0;

  // In the step in progress.
  const void* grad = nullptr;
  i32 index = 0;  ///< Among its queue's records.
  bool measured = false, updated = false;
};

using BoundParameters = std::vector<BoundParameter*>;

/// What is derived from each parameter, by id. A step compares the parameters that it is passed with their
/// entries, and derives again only those that differ by more than an address.
class ParameterTable {
 public:
  explicit ParameterTable(Allocator& allocator) : allocator_(allocator) {}

  /// Checks weights and gradients, and returns the parameters that take part in the step.
  BoundParameters select(const GroupTable& groups, const StepOutline& step,
                         std::span<const Parameter> parameters, std::size_t axes);
  /// Finds and checks their state. Then, if `may_create`, creates what is missing.
  void attach_state(const BoundParameters& parameters, bool may_create);
  /// Compiles the parameter's sweeps and cuts it into chunks, unless that is done.
  void choose_kernels(BoundParameter& p, DeviceQueue& queue, std::string_view operation,
                      const StepRecord& step);

  [[nodiscard]] std::size_t size() const { return entries_.size(); }
  [[nodiscard]] const BoundParameter& operator[](std::size_t id) const { return entries_[id]; }
  /// Null unless the last `select` returned it.
  [[nodiscard]] BoundParameter* chosen(std::size_t id) {
    return id < size() && entries_[id].chosen == calls_ ? &entries_[id] : nullptr;
  }

 private:
  void order_overlaps(const BoundParameters& parameters);
  /// Returns whether the parameter has all of its state.
  bool find_state(BoundParameter& p, bool may_convert);

  Allocator& allocator_;
  std::vector<BoundParameter> entries_;
  std::deque<Kernels> kernels_;
  u64 calls_ = 0, last_search_ = 0;
};

}  // namespace schuss
