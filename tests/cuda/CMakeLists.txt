# The CUDA back end without a GPU: its kernels, built for the host, behind a stand-in for the driver.
# NVRTC and the toolkit's headers come from the wheels that torch installs.
file(GLOB wheels LIST_DIRECTORIES true ${Python_SITELIB}/nvidia/cu1? ${Python_SITELIB}/nvidia/cuda_*)
find_path(CUDA_HEADERS cuda.h PATHS ${wheels} PATH_SUFFIXES include NO_DEFAULT_PATH NO_CACHE)
find_path(NVRTC_HEADERS nvrtc.h PATHS ${wheels} PATH_SUFFIXES include NO_DEFAULT_PATH NO_CACHE)
file(GLOB nvrtc ${NVRTC_HEADERS}/../lib/libnvrtc.so.*)
file(GLOB nvrtc_builtins ${NVRTC_HEADERS}/../lib/libnvrtc-builtins.so.*)

if(NOT CUDA_HEADERS OR NOT NVRTC_HEADERS OR CMAKE_CROSSCOMPILING OR NOT CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  add_test(NAME cuda COMMAND ${CMAKE_COMMAND} -E echo "Skipped: this needs x86-64 and a CUDA build of torch.")
  set_tests_properties(cuda PROPERTIES SKIP_REGULAR_EXPRESSION Skipped)
  return()
endif()

include_directories(${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src ${CMAKE_CURRENT_BINARY_DIR})
include_directories(SYSTEM ${CUDA_HEADERS} ${NVRTC_HEADERS})
add_compile_definitions(NVRTC_LIBRARY="${nvrtc}" NVRTC_BUILTINS="${nvrtc_builtins}"
  KERNEL_CACHE="${PROJECT_SOURCE_DIR}/build/kernels")

add_subdirectory(runtime EXCLUDE_FROM_ALL)

add_executable(list_sweeps list_sweeps.cpp)
target_compile_options(list_sweeps PRIVATE -O0)
target_link_libraries(list_sweeps PRIVATE schuss ${CMAKE_DL_LIBS})
# The list is replaced only if it has changed, which spares building the kernels again.
add_custom_command(OUTPUT listed BYPRODUCTS sweeps.inc
  COMMAND list_sweeps listed
  COMMAND ${CMAKE_COMMAND} -E copy_if_different listed sweeps.inc
  DEPENDS list_sweeps
  COMMENT "Compiling the tests' CUDA kernels with NVRTC")
add_custom_target(sweeps DEPENDS listed)

# The sanitizers would take a jump between stacks for a return.
add_library(emulated_grid OBJECT grid.cpp)
target_compile_options(emulated_grid PRIVATE -O2 -fno-sanitize=all -fcf-protection=none)

add_library(emulated_driver SHARED driver.cpp cubin.cpp kernels.cpp)
set_target_properties(emulated_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1 UNITY_BUILD OFF)
target_compile_options(emulated_driver PRIVATE -fno-strict-aliasing)
target_link_libraries(emulated_driver PRIVATE emulated_grid)
add_dependencies(emulated_driver sweeps)

if(NOT TARGET GTest::gtest_main)
  find_package(GTest REQUIRED)
endif()
file(GLOB tests CONFIGURE_DEPENDS *_test.cpp)
add_executable(schuss_cuda_tests ${tests} training.cpp)
target_compile_definitions(schuss_cuda_tests PRIVATE ${lapack_definition} DRIVER_LIBRARY="$<TARGET_FILE:emulated_driver>"
  EXAMPLE_RULE="${PROJECT_SOURCE_DIR}/examples/cpp/signum.h")
target_link_libraries(schuss_cuda_tests PRIVATE schuss emulated_grid GTest::gtest_main ${CMAKE_DL_LIBS})
target_compile_options(schuss_cuda_tests PRIVATE -O0)
set_source_files_properties(training.cpp PROPERTIES COMPILE_OPTIONS -O1)
add_dependencies(schuss_cuda_tests emulated_driver)
add_test(NAME cuda COMMAND schuss_cuda_tests)
