/// Compiled code on disk, for CUDA kernels and CPU modules alike, and the headers that both are built from.
#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <string_view>

#include "lane/base.h"

namespace schuss::compile {

struct Header {
  const char *name, *text;
};

/// The headers that compiled code includes, as they were when the library was built.
std::span<const Header> embedded_headers();
/// Of all their text.
u64 headers_digest();

/// FNV-1a, which unlike std::hash is the same in every build.
u64 digest(std::string_view text, u64 state = 0xcbf29ce484222325);
std::string hex(u64 number);

/// SCHUSS_CACHE_DIR, or "schuss" in the user's cache folder. Empty if there is no such folder.
std::filesystem::path cache_directory();

/// Empty if the file is missing or cannot be read.
std::string read_file(const std::filesystem::path& file);
/// Writes under a name of its own and then renames, so that any number of processes may race. Returns whether
/// that worked.
bool write_file(const std::filesystem::path& file, std::string_view content);

/// A cached file ends with the digest of the rest, as a loader would crash on one that a full disk has cut
/// short. Empty if the file is missing or damaged.
std::string read_cached(const std::filesystem::path& file);
bool write_cached(const std::filesystem::path& file, const std::string& code);

}  // namespace schuss::compile
