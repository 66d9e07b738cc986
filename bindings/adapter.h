/// A torch optimizer's `param_groups` and `state`, as the engine wants to see them.
#pragma once

#include <deque>
#include <utility>
#include <vector>

#include "schuss/optimizer.h"
#include "tensors.h"

namespace schuss::python {

/// The engine's options in one of torch's groups, which may hold anything else as well. `rule` serves if the
/// group names none.
Group read_group(nb::handle group, const std::string& rule);

/// From `StandIn.shard`.
Shard to_shard(nb::handle shard);

/// A Python object with `size`, `rank`, `gather(parcels)` and `scatter(parcels)`. A parcel is a tuple of the
/// parameter's id, its part, and its whole or None.
class Post final : public Courier {
 public:
  explicit Post(nb::object courier);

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

/// Plain parameters are read here, without a Python call. The rest go to `host.localize`, which returns
/// plain stand-ins (see _step/driver.py).
class Adapter final : public Allocator {
 public:
  /// A group's number and a position in it.
  using ParameterIndex = std::pair<std::size_t, std::size_t>;

  /// Reads the parameters at `only`, or all. Those that a step would leave alone are dropped if
  /// `needs_grad`. They, `state` and `host` are held until `release`.
  void read(const nb::list& groups, const nb::dict& state, nb::handle host, bool needs_grad,
            const std::optional<std::vector<ParameterIndex>>& only);
  void release();

  [[nodiscard]] const std::vector<Parameter>& parameters() const { return parameters_; }
  [[nodiscard]] std::size_t parameter_count() const { return count_; }
  /// torch's tensors for `parameters()`.
  [[nodiscard]] nb::list originals() const;

  std::optional<TensorView> find(std::size_t parameter, const char* name) override;
  TensorView create(std::size_t parameter, const StateSpec& spec, Device device) override;
  void convert(std::size_t parameter, const StateSpec& spec) override;
  std::shared_ptr<void> scratch(std::size_t bytes, Device device) override;
  void* stream(Device device) override;

 private:
  struct Held {
    nb::object parameter, name, grad, state, local, options;
    Device device;
  };

  void add(Held held, std::size_t group, std::size_t id, nb::handle options, bool main_grad, bool needs_grad);
  void localize(Held& held, Parameter& parameter, nb::handle options);
  nb::handle key(const char* name);
  [[nodiscard]] std::string describe(std::size_t id) const;

  nb::object host_, state_;
  bool plain_ = true;
  std::size_t count_ = 0;
  std::vector<Held> held_;  ///< By id.
  std::vector<Parameter> parameters_;
  std::deque<Shard> shards_;
  std::deque<Post> couriers_;
  std::vector<std::pair<const char*, nb::object>> keys_;
};

/// A Python object with `size` and `all_gather(own, all)`.
class Ranks final : public Collective {
 public:
  explicit Ranks(nb::object ranks) : ranks_(std::move(ranks)), size_(nb::cast<int>(ranks_.attr("size"))) {}

  [[nodiscard]] int size() const override { return size_; }
  void all_gather(const TensorView& own, const TensorView& all) override;

 private:
  nb::object ranks_;
  int size_;
};

}  // namespace schuss::python
