include(FetchContent)
set(INSTALL_GTEST OFF)
FetchContent_Declare(googletest
  URL https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz
  FIND_PACKAGE_ARGS NAMES GTest)
FetchContent_MakeAvailable(googletest)

file(GLOB tests CONFIGURE_DEPENDS *_test.cpp)
add_executable(schuss_tests ${tests})
target_compile_options(schuss_tests PRIVATE -O0)
set_source_files_properties(formats_test.cpp PROPERTIES COMPILE_OPTIONS -O1)
target_compile_definitions(schuss_tests PRIVATE ${lapack_definition})
target_include_directories(schuss_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(schuss_tests PRIVATE schuss GTest::gtest_main)
add_test(NAME engine COMMAND schuss_tests)

foreach(kernels schuss_baseline schuss_avx2 schuss_avx512)
  if(TARGET ${kernels})
    add_test(NAME symbols_of_${kernels} COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM}
      -DOBJECT=$<TARGET_OBJECTS:${kernels}> -P ${CMAKE_CURRENT_SOURCE_DIR}/symbols.cmake)
  endif()
endforeach()

# The example is built as a user would build it: on its own, against the installed package.
if(NOT CMAKE_CROSSCOMPILING)
  set(prefix ${CMAKE_CURRENT_BINARY_DIR}/prefix)
  get_directory_property(link_options LINK_OPTIONS)
  list(JOIN link_options " " link_options)
  add_test(NAME install COMMAND ${CMAKE_COMMAND} --install ${PROJECT_BINARY_DIR} --prefix ${prefix})
  add_test(NAME example COMMAND ${CMAKE_CTEST_COMMAND}
    --build-and-test ${PROJECT_SOURCE_DIR}/examples/cpp ${CMAKE_CURRENT_BINARY_DIR}/example
    --build-generator ${CMAKE_GENERATOR}
    --build-options -DCMAKE_PREFIX_PATH=${prefix} -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER}
      -DCMAKE_EXE_LINKER_FLAGS=${link_options}
    --test-command train)
  add_test(NAME own_rule COMMAND ${CMAKE_CURRENT_BINARY_DIR}/example/own_rule)
  set_tests_properties(install PROPERTIES FIXTURES_SETUP package)
  set_tests_properties(own_rule PROPERTIES FIXTURES_REQUIRED examples)
  set_tests_properties(example PROPERTIES FIXTURES_REQUIRED package FIXTURES_SETUP examples
    PASS_REGULAR_EXPRESSION "It writes: point the skis straight down the hill and let the slope do the work"
    FAIL_REGULAR_EXPRESSION "Sanitizer|runtime error")
endif()
