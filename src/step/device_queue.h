#pragma once

#include <memory>
#include <span>
#include <vector>

#include "schuss/host.h"
#include "step/backend.h"

namespace schuss {

/// The host's description of a step, the same for every device.
struct StepTables {
  StepRecord step;
  std::vector<GroupRecord> groups;
  std::vector<ScheduleNode> schedules;
  std::size_t ids = 0;
};

/// What a device has kept from the last step, copied to the host.
struct Results {
  Report report;
  std::vector<GroupStep> groups;
  std::vector<TensorStep> tensors;
  std::vector<double> sums;

  [[nodiscard]] double sum(int column, std::size_t id) const { return sums[column * tensors.size() + id]; }
};

/// What outlives a step, copied to or from the host.
struct Ledger {
  Progress progress = {};
  std::vector<Counters> counters;
};

/// One device's share of the optimizer: its memory, and the commands queued for it. Nothing reaches the
/// device before `submit`, which costs one upload however many tensors there are.
class DeviceQueue {
 public:
  /// Jobs that lie together in the table.
  struct Jobs {
    std::size_t first, count;
    i64 chunks, line_partials;
  };

  DeviceQueue(Device device, Allocator& allocator);

  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] Backend& backend() { return *backend_; }

  /// Starts a step over `records`, and drops whatever an abandoned one left queued.
  void begin(const StepTables& tables, std::vector<TensorRecord> records);
  [[nodiscard]] const std::vector<TensorRecord>& records() const { return records_; }
  /// A change reaches the commands that have not been submitted.
  [[nodiscard]] TensorRecord& record(i32 index) { return records_[index]; }

  /// Queues a sweep over these records, and the folding of its sums.
  Jobs sweep(const KernelKey& variant, std::span<const i32> tensors, bool line_sums);
  /// Jobs without chunks, for a stage that only needs to know the tensors.
  Jobs list(std::span<const i32> tensors);
  /// Queues a stage over `jobs`, or over the whole step if there are none.
  Launch& stage(Stage stage, const Jobs& jobs = {});
  /// Gathers the given columns, and with `line_sums` those of sharded tensors, for kCombine to read.
  void gather_sums(Collective& ranks, u32 columns, bool line_sums);
  /// Gathers the totals, for kDecide to read.
  void gather_totals(Collective& ranks);
  void submit();

  [[nodiscard]] Totals totals();
  void set_totals(const Totals& totals);
  [[nodiscard]] Results results();
  [[nodiscard]] std::vector<TensorStep> tensor_steps();
  [[nodiscard]] TensorStep* tensor_steps_on_device() const { return workspaces_[0].tensor_steps(); }
  [[nodiscard]] Ledger ledger();
  void set_ledger(const Ledger& ledger);
  [[nodiscard]] std::size_t ledger_groups() const { return ledger_groups_; }
  [[nodiscard]] float* loss_scale() const;

 private:
  struct Buffer {
    std::shared_ptr<void> memory;
    std::size_t bytes = 0;

    [[nodiscard]] char* data() const { return static_cast<char*>(memory.get()); }
  };

  /// Where each part of a step's results lies.
  struct Workspace {
    Buffer buffer;
    std::size_t groups = 0, ids = 0;

    [[nodiscard]] Report* report() const { return reinterpret_cast<Report*>(buffer.data()); }
    [[nodiscard]] GroupStep* group_steps() const { return reinterpret_cast<GroupStep*>(report() + 1); }
    [[nodiscard]] TensorStep* tensor_steps() const {
      return reinterpret_cast<TensorStep*>(group_steps() + groups);
    }
    [[nodiscard]] double* sums() const { return reinterpret_cast<double*>(tensor_steps() + ids); }
  };

  void reserve(Buffer& buffer, std::size_t bytes);
  void gather(Collective& ranks, void* own, i64 count);
  [[nodiscard]] Workspace& workspace() {
    return workspaces_[tables_.step.kind == StepRecord::kOperation ? 1 : 0];
  }

  Device device_;
  Allocator& allocator_;
  std::unique_ptr<Backend> backend_;

  StepTables tables_;
  std::vector<TensorRecord> records_;
  i64 sharded_lines_ = 0;
  std::vector<Job> jobs_;
  std::vector<Command> commands_;
  std::vector<std::size_t> first_jobs_;  ///< Of each command.
  std::size_t partial_bytes_ = 0, line_partial_bytes_ = 0;
  std::vector<char> image_;

  Buffer ledger_, table_, partials_, line_partials_, line_factors_, gathered_;
  std::size_t ledger_groups_ = 0;
  i64 gathered_first_ = 0, gathered_count_ = 0;
  /// The second is for operations, which must not disturb the metrics of the last step.
  Workspace workspaces_[2];
  /// Memory that a captured graph points into.
  std::vector<std::shared_ptr<void>> captured_;
};

}  // namespace schuss
