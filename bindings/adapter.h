/// A torch optimizer's parameters and `state`, as the engine wants to see them.
#pragma once

#include <deque>
#include <utility>
#include <vector>

#include "schuss/optimizer.h"
#include "tensors.h"

namespace schuss::python {

/// From `StandIn.shard`.
Shard to_shard(nb::handle shard);

/// A Python object with `size`, `rank`, `gather(parcels)` and `scatter(parcels)`. A parcel is a tuple of the
/// parameter's id, its part, and its whole or None.
class PythonCourier final : public Courier {
 public:
  explicit PythonCourier(nb::handle courier);

  [[nodiscard]] bool is(nb::handle courier) const { return courier_.is(courier); }
  [[nodiscard]] int size() const override { return size_; }
  [[nodiscard]] int rank() const override { return rank_; }
  void gather(std::span<const Parcel> parcels) override { send("gather", parcels); }
  void scatter(std::span<const Parcel> parcels) override { send("scatter", parcels); }

 private:
  void send(const char* method, std::span<const Parcel> parcels) const;

  nb::object courier_;
  int size_, rank_;
};

/// A Python object with `size` and `all_gather(own, all)`.
class PythonCollective final : public Collective {
 public:
  explicit PythonCollective(nb::handle ranks)
      : ranks_(nb::borrow(ranks)), size_(nb::cast<int>(ranks.attr("size"))) {}

  [[nodiscard]] int size() const override { return size_; }
  void all_gather(const TensorView& own, const TensorView& all) override;

 private:
  nb::object ranks_;
  int size_;
};

/// Contiguous tensors, and the local tensors of DTensors, are read here without a Python call. For the rest
/// `driver.localize` returns plain stand-ins (see _step/driver.py).
class Adapter final : public Allocator {
 public:
  /// A group's number and a position in it.
  using ParameterIndex = std::pair<std::size_t, std::size_t>;

  /// Reads the parameters at `only`, or all, and drops those that have nothing to do. They, `state` and
  /// `driver` are held until `release`.
  void read(const nb::list& groups, const nb::dict& state, nb::handle driver, bool needs_grad,
            const std::optional<std::vector<ParameterIndex>>& only);
  void release();

  [[nodiscard]] const std::vector<Parameter>& parameters() const { return parameters_; }
  [[nodiscard]] std::size_t parameter_count() const { return count_; }
  /// torch's tensors for `parameters()`.
  [[nodiscard]] nb::list originals() const { return originals_; }

  /// `driver.method(id, parameter, group, name, *arguments)`
  void call_driver(const char* method, std::size_t id, const nb::tuple& arguments);

  std::optional<TensorView> find(std::size_t id, const char* name) override;
  TensorView create(std::size_t id, const StateSpec& spec, Device device) override;
  void convert(std::size_t id, const StateSpec& spec) override;
  std::shared_ptr<void> scratch(std::size_t bytes, Device device) override;
  void* stream(Device device) override;

 private:
  /// `Placement` of _step/driver.py.
  struct Placement {
    std::optional<Shard> shard;
    std::uint32_t sharded_over;
    bool counted;
    Courier* courier;
    int owner;
    nb::object placements;
    nb::object grad_spec = {};  ///< The last gradient's, which had those placements.
  };

  struct Held {
    std::size_t id, group_number;
    bool main_grad;
    nb::object parameter, group, name = {}, grad = nb::none(), state = {}, stand_in = {};
    bool is_dtensor = false;
    Device device = {};

    [[nodiscard]] nb::handle local(nb::handle tensor) const {
      return is_dtensor ? local_tensor(tensor) : tensor;
    }
  };

  void read_placements(const nb::object& source);
  /// The block of `held_` that starts at `first`, with this member of each on its way into the cache.
  std::span<Held> prefetched(std::size_t first, nb::object Held::*member);
  void add(Held& held, bool needs_grad);
  /// Fills in the weight and the gradient, if the engine can use them where they lie.
  bool read_in_place(const Held& held, Parameter& parameter);
  [[nodiscard]] Held& held(std::size_t id) { return held_[position_[id]]; }
  [[nodiscard]] nb::object stand_in(const Held& held) const;
  [[nodiscard]] static std::string describe(const Held& held);

  // These last as long as the driver.
  nb::object placements_source_;
  std::vector<Placement> placements_;
  std::deque<PythonCourier> couriers_;

  nb::object driver_, state_;
  bool in_place_ = true;
  std::size_t count_ = 0, prefetched_ = 0;
  std::vector<Held> held_;
  std::vector<std::size_t> position_;  ///< In `held_`, by id.
  std::vector<Parameter> parameters_;
  nb::list originals_;
  std::vector<nb::handle> objects_;
};

}  // namespace schuss::python
