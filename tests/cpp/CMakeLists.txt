include(FetchContent)
set(INSTALL_GTEST OFF)
FetchContent_Declare(googletest
  URL https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz
  FIND_PACKAGE_ARGS NAMES GTest)
FetchContent_MakeAvailable(googletest)

file(GLOB tests CONFIGURE_DEPENDS *_test.cpp)
add_executable(schuss_tests ${tests})
target_compile_options(schuss_tests PRIVATE -O1)
target_include_directories(schuss_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(schuss_tests PRIVATE schuss GTest::gtest_main)
add_test(NAME engine COMMAND schuss_tests)
