include(CMakeFindDependencyMacro)
find_dependency(OpenMP COMPONENTS CXX)
include(${CMAKE_CURRENT_LIST_DIR}/schuss-targets.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/add_rule.cmake)
