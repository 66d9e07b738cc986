/// The inside of an Optimizer. begin.cpp sets a step up, stages.cpp and matrices.cpp run it, metrics.cpp
/// reports on it, and progress.cpp saves what outlives it.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "schuss/optimizer.h"
#include "step/bind.h"
#include "step/device_queue.h"

namespace schuss {

class Optimizer::Engine {
 public:
  explicit Engine(Allocator& allocator) : allocator_(allocator) {}

  void begin(std::span<const Group> groups, std::span<const Parameter> parameters, const StepInputs& inputs);
  void allocate(std::span<const Group> groups, std::span<const Parameter> parameters);

  [[nodiscard]] bool needs_measuring() const { return step_.measured; }

  /// Without `ids`, for every tensor that has not been through the stage. They only queue; `submit` runs.
  using Ids = std::optional<std::span<const std::size_t>>;
  void measure(Ids ids);
  void reduce();
  void decide();
  void update(Ids ids);
  void submit();

  Metrics metrics();
  std::optional<std::string> take_warning();

  TensorView loss_scale(std::span<const Group> groups);
  Dict progress(std::span<const Group> groups);
  void restore(std::span<const Group> groups, const Dict& progress);

 private:
  /// A tensor of the step in progress.
  struct Member {
    std::size_t queue;  ///< In `active_`.
    i32 record;
    std::size_t kind;
    const BoundMatrix* matrix;
    bool measured = false, updated = false;
    std::size_t round = 0;  ///< Under a matrix rule.
  };

  /// The tensors of one queue that share a kernel.
  struct Batch {
    DeviceQueue* queue;
    KernelKey variant;
    bool line_sums;
    u32 columns;
    std::vector<i32> records;
    DeviceQueue::Jobs jobs = {};
    bool sharded = false;
  };

  /// A tensor that the last step gathered metrics on.
  struct Reported {
    std::size_t id;
    DeviceQueue* queue;
    const RuleInfo* rule;
    u32 planes;
    double elements;
    bool adaptive;
  };

  /// What the matrix rules have on one device.
  struct MatrixWork {
    explicit MatrixWork(Allocator& allocator) : context(allocator) {}

    matrix::MatrixContext context;
    std::vector<TensorStep> steps;                ///< Empty until this step has read them from the device.
    std::size_t left = 0;                         ///< Parameters that this step has yet to update.
    std::vector<std::shared_ptr<void>> captured;  ///< Memory that a captured graph points into.
  };

  struct CachedGroup {
    Options options;
    Settings settings;
  };

  enum class Next : u8 { kNothing, kReduce, kDecide, kUpdate };

  void read_groups(std::span<const Group> groups);
  std::vector<bool> groups_taking_part(const StepInputs& inputs, StepRecord& step);
  void describe_step(const StepInputs& inputs, const std::vector<bool>& taking_part, StepRecord& step) const;
  void choose_partitions(const BindRequest& request, const StepInputs& inputs);
  bool check_capture(std::span<const Group> groups, const StepInputs& inputs);
  void distribute(StepTables& tables, std::span<const Group> groups, const StepInputs& inputs);
  Scalar scalar(const TensorView& tensor, const char* what, DeviceQueue& reader);

  DeviceQueue& queue(Device device);
  /// The queue whose ledger is current.
  DeviceQueue& leader();
  /// All whose ledger is current, set to work on the streams that the host uses now.
  std::vector<DeviceQueue*> on_current_streams();
  /// Makes the ledger current on `queues`, with room for every group.
  void share_ledger(const std::vector<DeviceQueue*>& queues);

  std::vector<Member*> pending(Ids ids, bool Member::*done);
  void add_to_batch(std::vector<Batch>& batches, const Member& member, const KernelKey& variant,
                    bool line_sums);
  void combine_shards(const std::vector<Batch>& batches);
  /// Queues for each member the sweep that is `left` from the end of its rule's.
  void run_sweeps(const std::vector<Member*>& members, std::size_t left);
  void remember_step();

  [[nodiscard]] std::vector<std::vector<Member*>> rounds_of(std::vector<Member*> members) const;
  void begin_matrices();
  void update_matrices(const std::vector<Member*>& members);
  void update_round(const std::vector<Member*>& members);
  void run_matrix_rules(const std::vector<Member*>& members, std::span<const Courier::Parcel> parcels);
  std::optional<std::string> take_matrix_warning();

  Allocator& allocator_;
  std::deque<DeviceQueue> queues_;
  std::vector<DeviceQueue*> current_;  ///< Those whose ledger is current.

  std::vector<CachedGroup> cache_;
  std::vector<const Settings*> groups_;
  SharedSettings shared_;
  std::vector<std::string> names_;

  Next next_ = Next::kNothing;
  StepRecord step_;
  Binding binding_;
  std::vector<Sweeps> sweeps_;  ///< By kind.
  std::vector<DeviceQueue*> active_;
  std::vector<Member> members_;
  std::vector<std::ptrdiff_t> member_of_id_;
  std::vector<Collective*> axes_;
  Collective* norm_group_ = nullptr;
  int pass_ = 0;

  LinearAlgebra* algebra_ = nullptr;
  int threads_ = 0;
  std::map<DeviceQueue*, MatrixWork> matrix_work_;

  i64 attempts_ = 0;
  bool scale_started_ = false;
  float constant_scale_ = 1;
  u32 warned_skips_ = 0;

  /// What `metrics` needs to know of the last step.
  struct {
    std::vector<DeviceQueue*> queues;
    StepRecord step;
    std::size_t ids = 0;
    bool clips = false, scales_loss = false;
    std::vector<bool> has_rate;
    std::vector<Reported> tensors;
  } last_;
};

}  // namespace schuss
