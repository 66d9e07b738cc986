#pragma once

#include <functional>
#include <map>

#include "step/parameter_table.h"

namespace schuss {

/// Updates the parameters of matrix rules: a sweep, the trip to each matrix's owner, the rule, the trip back,
/// and a sweep. Only one round of them is under way at a time, since each needs an fp32 copy.
class MatrixRounds {
 public:
  /// Runs for each parameter the sweep that is `left` from the end of its rule's.
  using RunSweeps = std::function<void(const BoundParameters&, std::size_t left)>;

  MatrixRounds(Allocator& allocator, const GroupTable& groups) : allocator_(allocator), groups_(groups) {}

  /// Forms the rounds, and takes one block of working memory per device, for its largest round.
  void begin(BoundParameters matrices, const StepInputs& inputs);
  void update(const BoundParameters& matrices, const RunSweeps& run_sweeps);

 private:
  /// What the matrix rules have on one device.
  struct Work {
    explicit Work(Allocator& allocator) : context(allocator) {}

    matrix::MatrixContext context;
    std::vector<TensorStep> steps;                ///< Empty until this step has read them from the device.
    std::size_t left = 0;                         ///< Parameters that this step has yet to update.
    std::vector<std::shared_ptr<void>> captured;  ///< Memory that a captured graph points into.
  };

  void update_round(const BoundParameters& round, const RunSweeps& run_sweeps);
  void run_rules(const BoundParameters& round, std::span<const Courier::Parcel> parcels,
                 std::span<const Courier::Parcel> weights);

  Allocator& allocator_;
  const GroupTable& groups_;
  std::map<DeviceQueue*, Work> work_;
};

}  // namespace schuss
