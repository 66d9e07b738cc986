cmake_minimum_required(VERSION 3.24)
project(schuss_example LANGUAGES CXX)

find_package(schuss REQUIRED)

add_executable(train train.cpp)
target_link_libraries(train PRIVATE schuss::schuss)

add_executable(own_rule own_rule.cpp)
target_link_libraries(own_rule PRIVATE schuss::schuss)
schuss_add_rule(own_rule HEADER signum.h TYPE example::Signum)
