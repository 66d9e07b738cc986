#include <nanobind/stl/vector.h>

#include <cfloat>
#include <cmath>
#include <vector>

#include "module.h"
#include "tensors.h"

namespace schuss::python {
namespace {

using namespace nb::literals;

/// Holds the GIL, and finds torch's functions.
class Torch {
 public:
  nb::object operator[](const char* name) const { return module_.attr(name); }
  [[nodiscard]] nb::object linalg(const char* name) const { return module_.attr("linalg").attr(name); }

 private:
  nb::gil_scoped_acquire gil_;
  nb::module_ module_ = nb::module_::import_("torch");
};

/// A stack of one as a matrix, since torch's plain product takes more layouts without a copy.
Array unstacked(Array array) {
  if (array.shape.size() == 2) return array;
  array.shape = {array.shape[1], array.shape[2]};
  array.strides = {array.strides[1], array.strides[2]};
  return array;
}

/// torch refuses a number that fp32 cannot hold, which would be in the middle of a step. It takes infinity.
double in_range(double x) { return std::abs(x) > FLT_MAX ? std::copysign(HUGE_VAL, x) : x; }

class TorchAlgebra final : public LinearAlgebra {
 public:
  /// fp16 has three more bits than bf16, at the same speed. A CPU gains from 16 bits only with AMX.
  DType fastest_type(Device device) override {
    if (device.kind == Device::cuda) return DType::float16;
    const Torch torch;
    const nb::object amx = torch["cpu"].attr("get_capabilities")().attr("get")("amx_bf16");
    return nb::bool_(amx) ? DType::bfloat16 : DType::float32;
  }

  void fill(const Array& out, double value) override {
    const Torch torch;
    to_tensor(out).attr("fill_")(in_range(value));
  }

  void mix(const Array& out, double keep, const Array& x, double take) override {
    const Torch torch;
    const nb::object target = to_tensor(out);
    if (keep != 0) {
      if (keep != 1) target.attr("mul_")(keep);
      target.attr("add_")(to_tensor(x), "alpha"_a = in_range(take));
    } else if (take == 1) {
      target.attr("copy_")(to_tensor(x));
    } else {
      torch["mul"](to_tensor(x), take, "out"_a = target);
    }
  }

  void apply(Operation operation, const Array& out, const Array& x,
             const std::variant<Array, double>& y) override {
    constexpr const char* kNames[] = {"add", "mul", "div", "clamp_min", "pow"};
    const Torch torch;
    const auto* array = std::get_if<Array>(&y);
    const nb::object second =
        array != nullptr ? to_tensor(*array) : nb::float_(in_range(std::get<double>(y)));
    torch[kNames[static_cast<int>(operation)]](to_tensor(x), second, "out"_a = to_tensor(out));
  }

  void norm(const Array& out, const Array& x) override {
    const Torch torch;
    std::vector<std::size_t> along;
    for (std::size_t i = 0; i < out.shape.size(); ++i) {
      if (out.shape[i] == 1) along.push_back(i);
    }
    torch.linalg("vector_norm")(to_tensor(x), 2, along, true, "out"_a = to_tensor(out));
  }

  void select(const Array& out, const Array& x, std::size_t dimension,
              std::span<const std::int64_t> order) override {
    const Torch torch;
    const nb::object source = to_tensor(x);
    const nb::object index =
        torch["tensor"](std::vector(order.begin(), order.end()), "device"_a = source.attr("device"));
    torch["index_select"](source, dimension, index, "out"_a = to_tensor(out));
  }

  void take_largest_rows(const Array& out, const Array& positions, const Array& x) override {
    const Torch torch;
    const nb::object source = to_tensor(x);
    const nb::object norms = torch.linalg("vector_norm")(source, 1, 1);
    const nb::object order = torch["argsort"](norms, "stable"_a = true, "descending"_a = true);
    const nb::object index = order.attr("narrow")(0, 0, out.shape[0]);
    torch["index_select"](source, 0, index, "out"_a = to_tensor(out));
    to_tensor(positions).attr("copy_")(index);
  }

  void put_rows(const Array& out, const Array& positions, const Array& x) override {
    const Torch torch;
    to_tensor(out).attr("index_copy_")(0, to_tensor(positions).attr("long")(), to_tensor(x));
  }

  void multiply(const Array& out, double keep, const Array& a, const Array& b, double take) override {
    const Torch torch;
    const bool single = out.shape.size() == 2 || out.shape[0] == 1;
    const auto tensor = [&](const Array& array) {
      if (single) return to_tensor(unstacked(array));
      return to_tensor(array).attr("expand")(out.shape[0], -1, -1);
    };
    tensor(out).attr(single ? "addmm_" : "baddbmm_")(tensor(a), tensor(b), "beta"_a = in_range(keep),
                                                     "alpha"_a = in_range(take));
  }

  bool eigh(const Array& values, const Array& vectors, const Array& a) override {
    const Torch torch;
    try {
      torch.linalg("eigh")(to_tensor(a), "out"_a = nb::make_tuple(to_tensor(values), to_tensor(vectors)));
    } catch (nb::python_error& error) {
      if (!error.matches(torch.linalg("LinAlgError"))) throw;
      return false;
    }
    return true;
  }

  void qr(const Array& out, const Array& a) override {
    const Torch torch;
    to_tensor(out).attr("copy_")(torch.linalg("qr")(to_tensor(a))[0]);
  }
};

}  // namespace

LinearAlgebra& torch_algebra() {
  static TorchAlgebra algebra;
  return algebra;
}

}  // namespace schuss::python
