/// What the matrix rules work with: the host's linear algebra, working memory, and the pointwise rules.
#pragma once

#include <map>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "matrix/view.h"
#include "schuss/optimizer.h"

namespace schuss::matrix {

/// One matrix's state.
struct State {
  std::vector<std::pair<std::string_view, View>> entries;

  [[nodiscard]] const View& operator[](std::string_view name) const;
};

class MatrixContext final : private Allocator {
 public:
  using Operation = LinearAlgebra::Operation;

  explicit MatrixContext(Allocator& host) : host_(host) {}

  /// For the work that follows.
  void use(LinearAlgebra& algebra, Device device, int threads);
  [[nodiscard]] LinearAlgebra& algebra() const { return *algebra_; }

  [[nodiscard]] Allocator& host() const { return host_; }
  [[nodiscard]] Device device() const { return device_; }

  /// In floats, what each piece of working memory is rounded up to.
  static constexpr i64 kAlignment = 128;
  /// Takes from the host the block that `make` hands out, until `release`.
  std::shared_ptr<void> reserve(i64 floats);
  void release() { block_ = nullptr; }
  /// Dense working memory with any content. It lasts as long as a view of it.
  [[nodiscard]] View make(const Shape& shape, DType dtype = DType::float32);
  void copy(const View& out, const View& x) { algebra_->mix(out, 0, x, 1); }
  [[nodiscard]] View copy_of(const View& x, DType dtype = DType::float32);
  /// `x` itself if it is dense.
  [[nodiscard]] View dense(const View& x) { return x.is_dense() ? x : copy_of(x); }
  void make_identity(const View& out);
  /// x = x (operation) y
  void apply(const View& x, Operation operation, const std::variant<Array, double>& y) {
    algebra_->apply(operation, x, x, y);
  }
  /// Along the dimensions from `first` on, or with `only`, along that one.
  [[nodiscard]] View norm(const View& x, std::size_t first = 0, bool only = false);

  [[nodiscard]] View product(const View& a, const View& b, double take = 1);
  /// LinearAlgebra::multiply for a result that is symmetric, of which little over half is computed.
  void multiply_symmetric(const View& out, double keep, const View& a, const View& b, double take);
  /// The same for x x', where the dense `x` is unfolded with `dimension` as its rows.
  void add_gram(const View& out, double keep, const View& x, std::size_t dimension, double take);
  /// The dense `x` with `matrix` applied to each of its vectors along `dimension`.
  [[nodiscard]] View along(const View& x, std::size_t dimension, const View& matrix);

  // These wait for the device.
  [[nodiscard]] std::vector<double> download(const View& x);
  [[nodiscard]] View upload(std::vector<double> values, const Shape& shape);
  [[nodiscard]] double size(const View& x) { return download(norm(x))[0]; }
  struct Spectrum {
    std::vector<double> values;  ///< Falling.
    View vectors;                ///< As columns.
  };
  /// Of a symmetric matrix, in float64 where float32 fails. Nothing if both do, or if it is not finite.
  [[nodiscard]] std::optional<Spectrum> spectrum(const View& a);
  /// In floats: the working memory of `spectrum`, and about what the host's solver takes for itself.
  static i64 spectrum_memory(i64 side) { return 6 * side * (side + 1); }
  static i64 solver_memory(i64 side) { return 4 * side * side; }

  /// What step number `count` of a pointwise rule adds to a weight of zero. It moves the rule's state on.
  [[nodiscard]] View pointwise(const Group& group, const View& grad, const State& state, i64 count);
  /// Compiles its kernels and allocates its tables ahead of the step.
  void prepare_pointwise(const Options& options, const Shape& shape);

 private:
  std::optional<TensorView> find(std::size_t parameter, const char* name) override;
  TensorView create(std::size_t parameter, const StateSpec& spec, Device device) override;
  std::shared_ptr<void> scratch(std::size_t bytes, Device device) override {
    return host_.scratch(bytes, device);
  }
  void* stream(Device device) override { return host_.stream(device); }

  Allocator& host_;
  LinearAlgebra* algebra_ = nullptr;
  Device device_;
  int threads_ = 0;
  std::shared_ptr<void> block_;
  i64 block_bytes_ = 0;
  std::map<i64, i64> in_use_;  ///< The start and the end of each piece of the block.
  Optimizer pointwise_{*this};
  State pointwise_state_;
};

}  // namespace schuss::matrix
