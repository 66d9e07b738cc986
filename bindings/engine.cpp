/// schuss::Optimizer for _step/driver.py.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <mutex>

#include "adapter.h"
#include "groups.h"
#include "module.h"
#include "schuss/runtime.h"
#include "values.h"

namespace schuss::python {
namespace {

using namespace nb::literals;
using Ids = std::vector<std::size_t>;

class Engine {
 public:
  explicit Engine(std::string rule) : groups_(std::move(rule)) {}

  /// Returns the parameters that take part. Other threads wait until this one calls `release`.
  nb::list begin(const nb::list& groups, const nb::dict& state, nb::handle driver, int threads,
                 std::string_view operation, bool needs_grad, nb::handle loss,
                 std::optional<std::int64_t> tokens, int part,
                 const std::optional<std::vector<Adapter::ParameterIndex>>& only, nb::handle grad_scale,
                 nb::handle found_inf) {
    const auto scalar = [](nb::handle tensor, const char* what) {
      return tensor.is_none() ? std::nullopt : std::optional(view(tensor, what));
    };
    stepping_ = exclusive();
    adapter_.read(groups, state, driver, needs_grad, only);
    std::vector<Collective*> axes;
    for (const nb::handle axis : driver.attr(interned("axes"))) axes.push_back(&ranks_.emplace_back(axis));
    const nb::object norm_group = driver.attr(interned("norm_group"));
    optimizer_.begin(groups_.read(groups), adapter_.parameters(),
                     {.threads = threads,
                      .loss = scalar(loss, "'loss'"),
                      .tokens = tokens,
                      .algebra = &torch_algebra(),
                      .axes = axes,
                      .norm_group = norm_group.is_none() ? nullptr : &ranks_.emplace_back(norm_group),
                      .part = static_cast<StepInputs::Part>(part),
                      .parameter_count = adapter_.parameter_count(),
                      .operation = operation,
                      .grad_scale = scalar(grad_scale, "'grad_scale'"),
                      .found_inf = scalar(found_inf, "'found_inf'")});
    return adapter_.originals();
  }

  void allocate(const nb::list& groups, const nb::dict& state, nb::handle driver) {
    stepping_ = exclusive();
    adapter_.read(groups, state, driver, true, {});
    optimizer_.allocate(groups_.read(groups), adapter_.parameters());
  }

  void release() {
    const auto lock = exclusive();
    adapter_.release();
    ranks_.clear();
    stepping_ = {};
  }

  /// Calls a method of the optimizer without the GIL.
  template <class Method, class... Arguments>
  auto run(Method method, const Arguments&... arguments) {
    const nb::gil_scoped_release no_gil;
    const std::lock_guard lock(mutex_);
    return (optimizer_.*method)(arguments...);
  }

  template <class Method, class... Arguments>
  auto run_on_groups(Method method, const nb::list& groups, const Arguments&... arguments) {
    const auto lock = exclusive();
    return run(method, groups_.read(groups), arguments...);
  }

  std::optional<std::string> take_warning() {
    const auto lock = exclusive();
    return optimizer_.take_warning();
  }

 private:
  /// Its holder may need the GIL, so the lock is never waited for with the GIL held.
  std::unique_lock<std::recursive_mutex> exclusive() {
    std::unique_lock lock(mutex_, std::try_to_lock);
    if (lock) return lock;
    const nb::gil_scoped_release no_gil;
    lock.lock();
    return lock;
  }

  std::recursive_mutex mutex_;
  std::unique_lock<std::recursive_mutex> stepping_;
  GroupReader groups_;
  Adapter adapter_;
  std::deque<PythonCollective> ranks_;
  Optimizer optimizer_{adapter_};
};

DType dtype_named(std::string_view name) {
  for (int i = 0; i <= static_cast<int>(DType::uint8); ++i) {
    if (name == name_of(DType(i))) return DType(i);
  }
  throw Error("a parameter is " + std::string(name) +
              ", but must be float32, bfloat16 or float16. Convert it.");
}

void bind_options(nb::module_& module) {
  module.def("rule_defaults", [](std::string_view rule) { return to_python(rule_defaults(rule)); });
  module.def("engine_defaults", [] { return to_python(engine_defaults()); });
  module.def("is_option", &is_option);
  module.def("checked_options",
             [](nb::handle options) { return to_python(checked_options(to_dict(options))); });

  nb::class_<StateSpec>(module, "StateSpec")
      .def_prop_ro("name", [](const StateSpec& spec) { return spec.name; })
      .def_prop_ro("dtype", [](const StateSpec& spec) { return name_of(spec.dtype); })
      .def_prop_ro("shape",
                   [](const StateSpec& spec) { return std::vector(spec.shape.begin(), spec.shape.end()); })
      .def_prop_ro("extent",
                   [](const StateSpec& spec) {
                     constexpr const char* kNames[] = {"element", "block",  "row",
                                                       "column",  "scalar", "other"};
                     return kNames[spec.extent];
                   })
      .def_ro("owned", &StateSpec::owned);
  module.def("is_matrix_rule", [](nb::handle group, const std::string& rule) {
    return is_matrix_rule(read_group(group, rule));
  });
  module.def(
      "state_specs",
      [](nb::handle group, const std::string& rule, std::string_view dtype, const Extents& shape,
         nb::handle fields) {
        const Shard shard = fields.is_none() ? Shard{} : to_shard(fields);
        return state_specs(read_group(group, rule), dtype_named(dtype), Shape(shape),
                           fields.is_none() ? nullptr : &shard);
      },
      "group"_a, "rule"_a, "dtype"_a, "shape"_a, "shard"_a = nb::none());
}

}  // namespace

void bind_engine(nb::module_& module) {
  module.def("version", &version);
  module.def("is_plain", &is_plain);
  module.def("signature", &signature);
  module.def("instruction_set", &instruction_set);
  module.def("instruction_sets", &instruction_sets);
  module.def("precompile",
             [](int architecture, nb::handle group, std::string_view weight, std::string_view grad) {
               const Options options = read_group(group, "");
               const nb::gil_scoped_release no_gil;
               return precompile(architecture, options, dtype_named(weight), dtype_named(grad));
             });
  bind_options(module);

  nb::class_<Engine>(module, "Engine")
      .def(nb::init<std::string>())
      .def("begin", &Engine::begin, "groups"_a, "state"_a, "driver"_a, "threads"_a, "operation"_a = "step",
           "needs_grad"_a = true, "loss"_a = nb::none(), "tokens"_a = nb::none(), "part"_a = 0,
           "only"_a = nb::none(), "grad_scale"_a = nb::none(), "found_inf"_a = nb::none())
      .def("allocate", &Engine::allocate)
      .def("release", &Engine::release)
      .def("needs_measuring", [](Engine& e) { return e.run(&Optimizer::needs_measuring); })
      .def("measure", [](Engine& e, const Ids& ids) { e.run(&Optimizer::measure, ids); })
      .def("update", [](Engine& e, const Ids& ids) { e.run(&Optimizer::update, ids); })
      .def("finish", [](Engine& e) { e.run(&Optimizer::finish); })
      .def("metrics", [](Engine& e) { return e.run(&Optimizer::metrics); })
      .def("report",
           [](Engine& e) {
             const std::optional<StepReport> report = e.run(&Optimizer::report);
             if (!report) throw Error("there is no step to report on. Take one first.");
             return nb::make_tuple(report->grad_squares ? to_tensor(*report->grad_squares) : nb::none(),
                                   to_tensor(report->skipped), report->has_tensor_metrics);
           })
      .def("take_warning", &Engine::take_warning)
      .def("loss_scale",
           [](Engine& e, const nb::list& groups) {
             return to_tensor(e.run_on_groups(&Optimizer::loss_scale, groups)).attr("clone")();
           })
      .def("progress",
           [](Engine& e, const nb::list& groups) {
             return to_python(e.run_on_groups(&Optimizer::progress, groups));
           })
      .def("restore", [](Engine& e, const nb::list& groups, nb::handle progress) {
        e.run_on_groups(&Optimizer::restore, groups, to_dict(progress));
      });
}

}  // namespace schuss::python
