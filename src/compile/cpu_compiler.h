/// Compiles shared libraries with the machine's C++ compiler, and keeps them on disk.
#pragma once

#include <string>

namespace schuss::compile {

/// The address of `symbol` in the library that `source` and `flags` give. It may include the embedded
/// headers. The compiler is $CXX, or else c++, g++ or clang++; without any, a cached library from any
/// compiler serves.
const void* load_symbol(const std::string& source, const std::string& flags, const char* symbol);

}  // namespace schuss::compile
