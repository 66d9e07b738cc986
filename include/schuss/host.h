/// What a training framework lends the engine.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "schuss/options.h"

namespace schuss {

/// Owns the optimizer's memory, so that the framework can save, move and account for it.
class Allocator {
 public:
  virtual ~Allocator() = default;

  /// The state tensor `name` of a parameter, if it exists. It is asked for anew at every step.
  virtual std::optional<TensorView> find(std::size_t parameter, const char* name) = 0;
  /// Makes that tensor, filled with zeros.
  virtual TensorView create(std::size_t parameter, const StateSpec& spec, Device device) = 0;
  /// Working memory with any content, aligned to 16 bytes. Work on `stream` may still use it when it is let
  /// go.
  virtual std::shared_ptr<void> scratch(std::size_t bytes, Device device) = 0;
  /// The CUDA stream on which work for `device` belongs at this moment.
  virtual void* stream(Device /*device*/) { return nullptr; }
  /// Called when `find` gives another type or shape than `spec`, as after a user has assigned one.
  /// The host may convert it, and its scales with it, and is then asked to find it again.
  virtual void convert(std::size_t /*parameter*/, const StateSpec& /*spec*/) {}
};

/// An Allocator for the CPU. To save a run, write out `tensors()`; to resume, `create` and fill them.
class HeapAllocator final : public Allocator {
 public:
  using Key = std::pair<std::size_t, std::string>;

  std::optional<TensorView> find(std::size_t parameter, const char* name) override;
  TensorView create(std::size_t parameter, const StateSpec& spec, Device device) override;
  std::shared_ptr<void> scratch(std::size_t bytes, Device device) override;

  /// Every state tensor, by parameter and name.
  [[nodiscard]] const std::map<Key, TensorView>& tensors() const { return tensors_; }

 private:
  std::map<Key, TensorView> tensors_;
  std::map<Key, std::shared_ptr<void>> memory_;
};

/// A group of ranks.
class Collective {
 public:
  virtual ~Collective() = default;

  [[nodiscard]] virtual int size() const = 0;
  /// Fills `all` with every rank's `own`, in rank order. On CUDA it is ordered with Allocator::stream.
  virtual void all_gather(const TensorView& own, const TensorView& all) = 0;
};

/// Ranks that hold parts or copies of the same parameters of a matrix rule. It carries each to its owner,
/// which does the work, and the result back. On CUDA both trips are ordered with Allocator::stream.
class Courier {
 public:
  /// Values for one parameter, in float32.
  struct Parcel {
    std::size_t parameter;
    TensorView part;                       ///< This rank's, in the shape of its weight.
    std::optional<TensorView> whole = {};  ///< Only on the owner. It is `part` if that is everything.
  };

  virtual ~Courier() = default;

  [[nodiscard]] virtual int size() const = 0;
  [[nodiscard]] virtual int rank() const = 0;
  /// Fills each `whole` from the ranks' parts. All ranks pass the same parameters in the same order.
  virtual void gather(std::span<const Parcel> parcels) = 0;
  /// Fills each `part` from the owner's whole.
  virtual void scatter(std::span<const Parcel> parcels) = 0;
};

}  // namespace schuss
