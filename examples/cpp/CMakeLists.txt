cmake_minimum_required(VERSION 3.24)
project(schuss_example LANGUAGES CXX)

find_package(schuss REQUIRED)

add_executable(train train.cpp)
target_link_libraries(train PRIVATE schuss::schuss)
