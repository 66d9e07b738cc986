#pragma once

#include "step/last_step.h"
#include "step/matrix_rounds.h"
#include "step/run_state.h"

namespace schuss {

/// All that an optimizer keeps from one step to the next.
struct Persistent {
  explicit Persistent(Allocator& allocator)
      : parameters(allocator), queues{allocator}, matrices(allocator, groups) {}

  GroupTable groups;
  ParameterTable parameters;
  DeviceQueues queues;
  RunState run{queues};
  MatrixRounds matrices;
  LastStep last;
};

/// A step from `begin` to `finish`. Its stages only queue commands, and `submit` runs them.
class ActiveStep {
 public:
  /// Refuses whatever can be refused, creates missing state, and takes all working memory.
  ActiveStep(Persistent& optimizer, std::span<const Group> groups, std::span<const Parameter> parameters,
             const StepInputs& inputs);

  [[nodiscard]] bool needs_measuring() const { return step_.measured; }
  [[nodiscard]] bool is_half_done() const;

  /// Without `ids`, for every tensor that has not been through the stage.
  using Ids = std::optional<std::span<const std::size_t>>;
  void measure(Ids ids);
  void reduce();
  void decide();
  void update(Ids ids);
  void submit();

 private:
  /// The tensors of one queue that share a kernel.
  struct Batch {
    DeviceQueue* queue;
    KernelKey key;
    bool line_sums;
    u32 columns;
    std::vector<const Job*> jobs = {};
    bool sharded = false;
    DeviceQueue::Jobs listed = {};
  };

  void choose_queues(const StepInputs& inputs);
  [[nodiscard]] bool check_capture(std::span<const Group> groups, const StepInputs& inputs) const;
  Scalar scalar(const TensorView& tensor, const char* what, DeviceQueue& reader);
  void fill(DeviceQueue& queue, std::span<const Group> groups, const StepInputs& inputs);

  BoundParameters take(Ids ids, bool BoundParameter::*done);
  /// By each parameter's sweep that is `left` from the end of its passes, or by one of these two.
  static constexpr std::size_t kMeasure = 0, kDryRun = SIZE_MAX;
  static std::vector<Batch> batches_of(const BoundParameters& parameters, std::size_t left);
  void combine_shards(const std::vector<Batch>& batches);
  std::vector<Batch> sweep(const BoundParameters& parameters, std::size_t left);
  static void settle(const std::vector<Batch>& batches, Stage stage);
  void run_sweeps(const BoundParameters& parameters, std::size_t left);
  /// The first pass of a rule with global sums, over all its tensors at once.
  void run_global_pass();

  Persistent& optimizer_;
  enum class Next : u8 { kReduce, kDecide, kUpdate } next_ = Next::kReduce;
  StepRecord step_;
  int pass_ = 0;
  bool has_updated_ = false;
  std::size_t ids_;
  BoundParameters parameters_;
  std::vector<DeviceQueue*> queues_;
  std::vector<Collective*> axes_;
  Collective* norm_group_;
};

}  // namespace schuss
