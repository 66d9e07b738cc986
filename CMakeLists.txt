cmake_minimum_required(VERSION 3.24)
project(schuss VERSION 0.2.0 LANGUAGES CXX)

option(SCHUSS_PYTHON "Build the Python extension" OFF)
option(SCHUSS_TESTS "Build the C++ tests" OFF)
option(SCHUSS_CUDA_TESTS "With those, test the CUDA back end on an emulated GPU" OFF)
option(SCHUSS_SANITIZE "Build with the address and undefined-behaviour sanitizers" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
if(PROJECT_IS_TOP_LEVEL)
  # A folder's files instantiate the same templates, so together they compile in half the time.
  option(CMAKE_UNITY_BUILD "Compile the files of a folder as one" ON)
  set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

include(cmake/instruction_sets.cmake)
add_compile_options(${schuss_arithmetic_flags} -Wall -Wextra -Wno-missing-field-initializers)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  # GCC 12 raises these inside its own std::string and std::vector.
  add_compile_options(-Wno-restrict -Wno-array-bounds -Wno-stringop-overflow)
endif()
if(SCHUSS_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=address,undefined)
endif()

find_package(OpenMP REQUIRED COMPONENTS CXX)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
list(FILTER sources EXCLUDE REGEX "src/cpu/kernels.cpp$")
add_library(schuss STATIC ${sources})
add_library(schuss::schuss ALIAS schuss)
target_compile_features(schuss PUBLIC cxx_std_20)
target_compile_definitions(schuss PRIVATE SCHUSS_VERSION="${PROJECT_VERSION}")
target_include_directories(schuss
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>
  PRIVATE src)
target_link_libraries(schuss PRIVATE OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})
set_target_properties(schuss PROPERTIES UNITY_BUILD_MODE GROUP)
foreach(source IN LISTS sources)
  cmake_path(GET source PARENT_PATH folder)
  cmake_path(GET folder FILENAME folder)
  set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${folder})
endforeach()
if(SCHUSS_SANITIZE)
  # The tests spend their time in the sweeps, and optimizing the rest takes longer than it saves.
  target_compile_options(schuss PRIVATE -O0)
endif()

foreach(name IN LISTS schuss_instruction_sets)
  add_library(schuss_${name} OBJECT src/cpu/kernels.cpp)
  target_include_directories(schuss_${name} PRIVATE src)
  target_compile_definitions(schuss_${name} PRIVATE SCHUSS_SWEEP=sweep_${name})
  # These let GCC take the tests of a rule's options out of its loop, and keep it from reordering integer
  # reductions until they spill. None changes a result.
  target_compile_options(schuss_${name} PRIVATE ${schuss_flags_${name}}
    $<$<AND:$<CXX_COMPILER_ID:GNU>,$<CONFIG:Release>>:--param=max-unswitch-insns=600 -fno-tree-reassoc>)
  target_sources(schuss PRIVATE $<TARGET_OBJECTS:schuss_${name}>)
  list(JOIN schuss_flags_${name} " " flags)
  set_property(SOURCE src/cpu/instruction_sets.cpp APPEND PROPERTY
    COMPILE_DEFINITIONS SCHUSS_FLAGS_${name}="${flags}")
endforeach()
if(TARGET schuss_avx512 AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  # GCC 12 warns about the deliberately undefined values inside its own AVX-512 intrinsics.
  target_compile_options(schuss_avx512 PRIVATE -Wno-maybe-uninitialized -Wno-uninitialized)
endif()

# What NVRTC and the CPU's compiler may include at run time.
file(GLOB device_headers CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/src
  src/lane/*.h src/formats/*.h src/rules/*.h src/modifiers/*.h src/decide/*.h)
list(APPEND device_headers cuda/shape.h cuda/block.h cuda/half2.h cuda/fragment.h cuda/kernels.h
  cpu/blocks.h cpu/streams.h cpu/passes.h cpu/int8_pass.h cpu/rule_module.h cpu/rule_loops.h)
list(TRANSFORM device_headers PREPEND ${PROJECT_SOURCE_DIR}/src/ OUTPUT_VARIABLE device_header_paths)
add_custom_command(OUTPUT embedded_headers.cpp
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR}/src "-DHEADERS=${device_headers}"
    -DOUTPUT=embedded_headers.cpp -P ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
  DEPENDS ${device_header_paths} cmake/embed.cmake
  VERBATIM)
target_sources(schuss PRIVATE ${PROJECT_BINARY_DIR}/embedded_headers.cpp)

if(NOT SKBUILD)
  include(cmake/package.cmake)
endif()
if(SCHUSS_PYTHON)
  add_subdirectory(bindings)
endif()
if(SCHUSS_TESTS)
  enable_testing()
  if(NOT CMAKE_CROSSCOMPILING)
    find_package(Python COMPONENTS Interpreter)
    file(GLOB openblas ${Python_SITELIB}/scipy_openblas32/lib/libscipy_openblas.*)
  endif()
  set(lapack_definition OPENBLAS_WHEEL="${openblas}")
  add_subdirectory(tests/cpp)
  if(SCHUSS_CUDA_TESTS)
    add_subdirectory(tests/cuda)
  endif()
endif()
