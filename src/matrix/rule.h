/// What a matrix rule is made of. It is handed each whole matrix in fp32, after clipping and momentum, and
/// leaves in its place the change that a rate of 1 would make. rules/matrix.h has the sweeps on either side.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "matrix/context.h"
#include "matrix/cuts.h"
#include "matrix/moments.h"
#include "rules/matrix.h"

namespace schuss::matrix {

/// One matrix's step.
struct MatrixStep {
  std::size_t id;  ///< The parameter's.
  View x;
  View weight;  ///< Only under `sweeps.copies_weight`.
  State state;
  i64 count;        ///< Updates of this parameter, this one included. Only for a rule that `needs_count`.
  TensorView rate;  ///< On the device: Adafactor's for a rule that has its rate, else 1.
  i64 seed;
  /// This step's values of `sweeps.inner_momentum` and `sweeps.inner_beta2`. A rule without `needs_count` has
  /// no momentum here, and under a schedule finds beta2 and 1 - beta2 in `beta2_on_device`.
  double momentum, beta2;
  std::optional<View> beta2_on_device;
  double lr = 0, weight_decay = 0;  ///< Only for a rule that `needs_count`.
  /// Sets the dense `out` to `previous` if the step is skipped, or if `norm` is zero or not finite; the last
  /// counts as a failed decomposition. It does not wait. An empty View stands for zeros, or for no norm.
  std::function<void(const View& out, const View& previous, const View& norm)> undo_if_invalid;
  std::function<void(const Recoding&)> recode;  ///< It does not wait.
  bool failed = false;                          ///< Set it if a decomposition fails.
};

/// Upper bounds, in floats, for the step that needs most: the host cannot tell a refresh without waiting.
struct WorkingMemory {
  i64 batch = 0;   ///< In `update_batch`, for each matrix.
  i64 update = 0;  ///< In `update`.
  i64 host = 0;    ///< About what the host's linear algebra allocates for itself.
};

class Rule {
 public:
  /// `moments` is the state that `state_dtype` applies to. Only a rule that `needs_count` can have any.
  Rule(OptionReader& option, bool takes_tensors, std::span<const rules::Field> moments = {});
  virtual ~Rule() = default;

  /// A whole parameter's state, which only its owner keeps. Throws as Cuts::parts does.
  [[nodiscard]] std::vector<StateSpec> state_of(const Shape& parameter) const;
  /// About how many operations its step takes.
  [[nodiscard]] double work_of(const Shape& parameter) const;
  /// The factor on its weight decay. Throws a predicate, as Cuts::parts does, if its matrices differ in that.
  [[nodiscard]] double decay_factor_of(const Shape& parameter) const;
  [[nodiscard]] std::vector<MatrixStack> parts(const View& parameter) const { return cuts_.parts(parameter); }

  /// How much memory a parameter's step needs.
  [[nodiscard]] WorkingMemory memory_of(const MatrixContext& context, const Shape& parameter) const;
  /// Does what could fail ahead of that step.
  void prepare(MatrixContext& context, const Shape& parameter) const;
  /// Works on the matrices of several parameters at once, before `update` is called for any.
  virtual void update_batch(MatrixContext& /*context*/, std::span<const MatrixStack> /*parts*/) const {}
  /// Calls `update` for each matrix of a parameter. `state` is in the order of `state_of`. Returns whether
  /// all decompositions worked.
  virtual bool update_parameter(MatrixContext& context, const MatrixStep& parameter,
                                std::span<const TensorView> state) const;

  rules::MatrixOptions sweeps;
  /// It costs a wait for the GPU. A rule without it also runs on a skipped step, and has to undo that.
  bool needs_count = true;
  bool idle_first_call = false;   ///< Its first call has a count of 0, and has to leave zeros.
  bool host_keeps_state = false;  ///< The engine neither looks for what `state_of` names nor creates it.
  /// The pointwise rule that it runs, if any.
  Options inner;
  /// If not empty, these options make it this pointwise rule and nothing more.
  Options only_pointwise;

 protected:
  [[nodiscard]] virtual std::vector<StateSpec> state(const Shape& /*matrix*/) const { return {}; }
  [[nodiscard]] virtual double work(const Shape& matrix) const = 0;
  [[nodiscard]] virtual WorkingMemory memory(const MatrixContext& context, const Shape& matrix) const = 0;
  [[nodiscard]] virtual double decay_factor(const Shape& /*matrix*/) const { return 1; }
  /// The shape on which it runs `inner`.
  [[nodiscard]] virtual Shape inner_shape(const Shape& matrix) const { return matrix; }
  virtual void update(MatrixContext& /*context*/, MatrixStep& /*step*/) const {}

  static StateSpec floats(const char* name, const Shape& shape) {
    return {name, StateSpec::other, DType::float32, shape};
  }
  /// `inner` with this step's betas. The second stays as it is if `beta2` is kUnset.
  [[nodiscard]] Options inner_with(double momentum, double beta2) const;

 private:
  [[nodiscard]] const rules::Field* moment_named(std::string_view name) const;
  /// `state`, with the moments in their storage format.
  [[nodiscard]] std::vector<StateSpec> stored_state(const Shape& matrix) const;
  /// `update`, on fp32 copies of the moments that are narrow.
  void update_decoded(MatrixContext& context, MatrixStep& step) const;

  Cuts cuts_;
  std::span<const rules::Field> moments_;
  Value state_dtype_;
};

/// A rule as recipes know it.
struct Entry {
  const char* name;
  double lr, weight_decay;  ///< Without an `lr`, it has Adafactor's rate.
  std::function<std::shared_ptr<const Rule>(OptionReader&)> make;
  const char* momentum = nullptr;  ///< The name of the state in its first sweep.
  const char* inner = nullptr;     ///< The pointwise rule that it runs, if its state has formats.
  std::span<const rules::Field> moments = {};
};

std::span<const Entry> entries();
/// The options that a group holds only if they are stated. torch.distributed.checkpoint looks for each key of
/// a group in the checkpoint, and one of format 1 lacks these.
std::span<const std::string_view> opt_in_options();

std::shared_ptr<const Rule> make_muon(OptionReader& option);
std::shared_ptr<const Rule> make_normuon(OptionReader& option);
std::shared_ptr<const Rule> make_dion(OptionReader& option);
std::shared_ptr<const Rule> make_dion2(OptionReader& option);
std::shared_ptr<const Rule> make_shampoo(OptionReader& option);
std::shared_ptr<const Rule> make_soap(OptionReader& option);
std::shared_ptr<const Rule> make_galore_adamw(OptionReader& option);
std::shared_ptr<const Rule> make_galore_adafactor(OptionReader& option);

/// The name of a state without what tells the parts of 'split_sizes' apart.
std::string_view without_part(std::string_view name);
/// A copy that lasts as long as the program, as the name in a StateSpec has to.
const char* interned(const std::string& name);

}  // namespace schuss::matrix
