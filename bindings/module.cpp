#include "module.h"

NB_MODULE(_engine, module) {
  module.doc() = "The C++ engine of schuss. Not a public interface.";
  // Python does not free an optimizer that a daemon thread or one of torch's own hooks still refers to at
  // exit. nanobind would report that as a leak in these bindings.
  nanobind::set_leak_warnings(false);
  schuss::python::bind_convert(module);
  schuss::python::bind_engine(module);
  schuss::python::bind_interrupts(module);
  schuss::python::bind_matrix_costs(module);
  schuss::python::bind_recipe(module);
  schuss::python::bind_traffic(module);
  schuss::python::bind_user_matrix_rules(module);
  schuss::python::bind_user_rules(module);
}
