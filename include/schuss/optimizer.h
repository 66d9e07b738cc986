/// The step: everything between the backward pass and the next forward pass.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "schuss/algebra.h"
#include "schuss/host.h"

namespace schuss {

struct Group {
  Options options;
  /// One element that takes the place of the option "lr". On the GPU the host never reads it.
  std::optional<TensorView> lr = {};
};

struct Parameter {
  /// For messages and metrics. If empty, the id serves.
  std::string_view name = {};
  /// Weights that share memory are updated one after the other. Their shards must do so on every rank.
  TensorView weight = {};
  /// Without one the parameter is left alone. It is never written.
  std::optional<TensorView> grad = {};
  std::size_t group = 0;
  /// What the Allocator knows it by. If not given, its position in the list.
  std::optional<std::size_t> id = {};

  /// If `weight` is one rank's part of a tensor: where it lies, and one bit for each of StepInputs::axes
  /// along which the tensor is cut. Every rank passes such a parameter, with a gradient or without.
  const Shard* shard = nullptr;
  std::uint32_t sharded_over = 0;
  /// False for a copy that another rank of StepInputs::norm_group counts in the global norm.
  bool counted = true;
  /// Under a matrix rule, the ranks that share the work, and the one among them that does this parameter's
  /// and keeps its owned state. A sharded parameter needs them. The owner must stay the same from step to
  /// step.
  Courier* courier = nullptr;
  int owner = 0;
};

struct StepInputs {
  /// CPU threads; 0 is OpenMP's default. Results do not depend on it.
  int threads = 0;
  /// One element, for `skip_sigma`. It has to be the same on every rank.
  std::optional<TensorView> loss = {};
  /// Tokens in this step's batch, for schedules that count them.
  std::optional<std::int64_t> tokens = {};

  /// For matrix rules.
  LinearAlgebra* algebra = nullptr;

  /// The groups of ranks over which tensors are sharded.
  std::span<Collective* const> axes = {};
  /// Ranks that hold other tensors of the same model, such as pipeline stages. They share the global norm
  /// and the decision to skip.
  Collective* norm_group = nullptr;

  /// A step may come in parts, each with some of the parameters, as their gradients become ready. Nothing
  /// that needs all gradients first is then allowed.
  enum Part : std::uint8_t { whole, first, next } part = whole;
  /// One more than the largest id, if some parameters are not passed.
  std::size_t parameter_count = 0;

  /// "step", or another operation of the groups' rules: "update_hessian", "train" or "eval". Groups that do
  /// not have it are left alone.
  std::string_view operation = "step";

  /// From a loss scaler outside the engine, such as torch's GradScaler; one element each, and the same on
  /// every rank. Gradients are divided by `grad_scale`. If `found_inf` is not 0 the step is skipped, and
  /// neither schedules nor `loss_scale` count it. On the GPU the host reads neither.
  std::optional<TensorView> grad_scale = {}, found_inf = {};
};

using Metrics = std::vector<std::pair<std::string, double>>;

/// What a step has left on its device, as one element each.
struct StepReport {
  /// float64: the sum of the gradients' squares, before unscaling and clipping, if an option needed it.
  std::optional<TensorView> grad_squares;
  TensorView skipped;  ///< uint8, and 0 if the step was taken.
  bool has_tensor_metrics = false;
};

/// Options and tensors are passed, and checked, anew at every step, so the caller may change them freely.
/// Any Error is thrown before a weight or a state value changes. One thread at a time may use an Optimizer.
class Optimizer {
 public:
  /// `allocator` must outlive the optimizer.
  explicit Optimizer(Allocator& allocator);
  Optimizer(Optimizer&&) noexcept;
  Optimizer& operator=(Optimizer&&) noexcept;
  ~Optimizer();

  /// `begin`, then `finish`.
  void step(std::span<const Group> groups, std::span<const Parameter> parameters,
            const StepInputs& inputs = {});

  /// Checks everything and creates missing state. The tensors and collectives must stay valid until the last
  /// stage. A step that goes no further has changed nothing.
  void begin(std::span<const Group> groups, std::span<const Parameter> parameters,
             const StepInputs& inputs = {});
  /// Whether the step that has begun reads every gradient before its first update.
  [[nodiscard]] bool needs_measuring() const;
  /// Sweep 1, over the parameters with these ids. It does nothing if no option needs it.
  void measure(std::span<const std::size_t> ids);
  /// Measures what is left, and adds up over devices and ranks.
  void reduce();
  /// Reduces if that is still to do, then works out skip, clip factors, schedules and loss scale.
  void decide();
  /// Sweep 2, over the parameters with these ids, after deciding if that is still to do. The first call
  /// also reads all weights and gradients of a rule that adds up over all its tensors, as Prodigy does.
  void update(std::span<const std::size_t> ids);
  /// Runs every stage that is left, for every parameter that is left.
  void finish();

  /// Creates the state that a step would, and does nothing else.
  void allocate(std::span<const Group> groups, std::span<const Parameter> parameters);

  /// Of the last step; none while one has begun and not finished. It waits for the device.
  [[nodiscard]] Metrics metrics();
  /// Of the last step, for work queued behind it. It never waits, and is valid until the next `begin`.
  [[nodiscard]] std::optional<StepReport> report();
  /// Describes the latest skipped step or a failed decomposition, once. It never waits, so on a GPU it may
  /// know of a skip a step late.
  [[nodiscard]] std::optional<std::string> take_warning();
  /// One float32 element to multiply the loss by, valid until the next call of any method.
  [[nodiscard]] TensorView loss_scale(std::span<const Group> groups);

  /// What a checkpoint needs beside the state tensors: the schedules' clock, the loss scale, the history of
  /// `skip_sigma`, and under "groups" each group's counters. Only what these groups use is there.
  [[nodiscard]] Dict progress(std::span<const Group> groups);
  /// Replaces the progress. What is missing starts afresh.
  void restore(std::span<const Group> groups, const Dict& progress);

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace schuss
