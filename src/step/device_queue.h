#pragma once

#include <deque>
#include <memory>
#include <span>
#include <vector>

#include "schuss/host.h"
#include "step/backend.h"

namespace schuss {

/// The host's description of a step for one device.
struct StepTables {
  StepRecord step;
  std::vector<GroupRecord> groups;
  std::vector<ScheduleNode> schedules;
  std::size_t ids = 0;
};

/// One tensor, cut into chunks for each of its sweeps.
struct TensorJobs {
  std::vector<Job> by_sweep;
  i64 partials = 0, line_partials = 0;  ///< The most partial sums that one of them leaves.
};

/// What a device has kept from the last step, copied to the host.
struct Results {
  Report report;
  std::vector<GroupStep> groups;
  std::vector<TensorStep> tensors;
  std::vector<double> sums;

  [[nodiscard]] double sum(int column, std::size_t id) const { return sums[column * tensors.size() + id]; }
};

/// What RunState keeps on a device, copied to or from the host.
struct RunValues {
  Progress progress = {};
  std::vector<Counters> counters;
};

/// One device's share of the optimizer: its memory, and the commands queued for it. Nothing reaches the
/// device before `submit`, which uploads what has changed in the tables since the last one.
class DeviceQueue {
 public:
  /// Jobs that lie together in the table.
  struct Jobs {
    std::size_t first, count;
    i64 chunks;
  };

  DeviceQueue(Device device, Allocator& allocator);

  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] Backend& backend() { return *backend_; }
  void use_current_stream(int threads = 0) { backend_->use(allocator_.stream(device_), threads); }
  void cut(const Extents& extents, std::span<const KernelKey> sweeps, TensorJobs& out);

  /// Starts a step, and drops whatever an abandoned one left queued.
  void begin(StepTables tables);
  /// Adds a tensor to that step, and returns its index.
  i32 add(const TensorRecord& record, const void* grad, TensorJobs& jobs);
  /// Takes all the memory that the step needs, with room to gather sums and totals from so many ranks.
  void allocate(int sum_ranks, int total_ranks);
  /// A change reaches the commands that have not been submitted.
  [[nodiscard]] TensorRecord& record(i32 index) { return records_[index]; }

  /// Puts jobs into the table, for a stage to refer to.
  Jobs list(std::span<const Job* const> jobs, bool line_sums);
  /// Queues a sweep over these jobs, and the folding of its sums.
  Jobs sweep(const KernelKey& key, std::span<const Job* const> jobs, bool line_sums);
  /// Queues a stage over `jobs`, or over the whole step if there are none.
  Launch& stage(Stage stage, const Jobs& jobs = {});
  /// Gathers the given columns, and with `line_sums` those of sharded tensors, for kCombine to read.
  void gather_sums(Collective& ranks, u32 columns, bool line_sums);
  /// Gathers the totals, for kDecide to read.
  void gather_totals(Collective& ranks);
  /// Gathers the rule's global sums, for kAdvanceBySums to read.
  void gather_rule_sums(Collective& ranks);
  void submit();

  [[nodiscard]] Totals totals();
  void set_totals(const Totals& totals);
  [[nodiscard]] RuleSums rule_sums();
  void set_rule_sums(const RuleSums& sums);
  [[nodiscard]] Results results();
  [[nodiscard]] std::vector<TensorStep> tensor_steps();
  [[nodiscard]] Report* report_on_device() const { return workspaces_[0].report(); }
  [[nodiscard]] TensorStep* tensor_steps_on_device() const { return workspaces_[0].tensor_steps(); }
  [[nodiscard]] RunValues run_values();
  void set_run_values(const RunValues& values);
  [[nodiscard]] std::size_t counted_groups() const { return counted_groups_; }
  [[nodiscard]] Progress* progress() const { return reinterpret_cast<Progress*>(run_values_.data()); }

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

  /// The tables that kernels read, those that change most often first.
  using Sections = std::array<std::span<const std::byte>, 6>;
  [[nodiscard]] Sections sections() const;
  /// Brings the device's copy up to date, and points `sections` at it.
  void upload(Sections& sections);

  void reserve(Buffer& buffer, std::size_t bytes);
  /// The first and the number of the sums that cross ranks for these columns.
  [[nodiscard]] std::pair<i64, i64> sums_to_gather(u32 columns, bool line_sums) const;
  void gather(Collective& ranks, void* own, i64 count);
  [[nodiscard]] Workspace& workspace() {
    return workspaces_[tables_.step.kind == StepRecord::kOperation ? 1 : 0];
  }

  Device device_;
  Allocator& allocator_;
  std::unique_ptr<Backend> backend_;

  StepTables tables_;
  std::vector<const void*> grads_;
  std::vector<TensorRecord> records_;
  std::vector<Job> jobs_;
  std::vector<Command> commands_;
  std::vector<std::size_t> first_jobs_;  ///< Of each command.
  std::vector<std::byte> uploaded_;      ///< What `table_` is known to hold.

  /// Upper bounds for the step.
  struct {
    i64 jobs, partials, line_partials;
  } needs_ = {};
  u32 measured_columns_ = 0, swept_columns_ = 0;  ///< Of all sweeps so far.
  i64 sharded_lines_ = 0;

  Buffer run_values_, table_, partials_, line_partials_, line_factors_, gathered_, usual_norms_;
  std::size_t counted_groups_ = 0;
  i64 gathered_first_ = 0, gathered_count_ = 0;
  /// The second is for operations, which must not disturb the metrics of the last step.
  Workspace workspaces_[2];
  /// Memory that a captured graph points into.
  std::vector<std::shared_ptr<void>> captured_;
};

/// A queue for each device that the optimizer has used.
struct DeviceQueues {
  DeviceQueue& operator[](Device device);

  Allocator& allocator;
  std::deque<DeviceQueue> all = {};
};

}  // namespace schuss
