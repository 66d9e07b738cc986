find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB glue CONFIGURE_DEPENDS *.cpp)
nanobind_add_module(_engine NOMINSIZE NB_SUPPRESS_WARNINGS ${glue})
target_link_libraries(_engine PRIVATE schuss OpenMP::OpenMP_CXX)

if(SKBUILD)
  # torch's OpenMP runtime is there. So the process has that one alone, even if schuss is imported first.
  set_target_properties(_engine PROPERTIES INSTALL_RPATH "$ORIGIN/../torch/lib")
  install(TARGETS _engine DESTINATION schuss)
else()
  # A development build runs from the source tree, with python/ on PYTHONPATH.
  set_target_properties(_engine PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_SOURCE_DIR}/python/schuss)
endif()
