#include "convert.h"
#include "engine.h"
#include "interrupts.h"
#include "recipe.h"
#include "traffic.h"
#include "values.h"

NB_MODULE(_engine, module) {
  module.doc() = "The C++ engine of schuss. Not a public interface.";
  schuss::python::bind_convert(module);
  schuss::python::bind_engine(module);
  schuss::python::bind_interrupts(module);
  schuss::python::bind_recipe(module);
  schuss::python::bind_traffic(module);
}
