#include "compile/cache.h"

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <random>
#include <sstream>

namespace schuss::compile {

namespace fs = std::filesystem;

u64 digest(std::string_view text, u64 state) {
  for (const char byte : text) state = (state ^ static_cast<unsigned char>(byte)) * 0x100000001b3;
  return state;
}

u64 headers_digest() {
  static const u64 all = [] {
    u64 state = digest("");
    for (const Header& header : embedded_headers()) state = digest(header.text, state);
    return state;
  }();
  return all;
}

std::string hex(u64 number) {
  std::ostringstream text;
  text.fill('0');
  text.width(16);
  text << std::hex << number;
  return text.str();
}

fs::path cache_directory() {
  constexpr std::pair<const char*, const char*> kPlaces[] = {
      {"SCHUSS_CACHE_DIR", ""}, {"XDG_CACHE_HOME", "schuss"}, {"HOME", ".cache/schuss"}};
  for (const auto& [variable, below] : kPlaces) {
    const char* value = std::getenv(variable);
    if (value != nullptr && *value != 0) return fs::path(value) / below;
  }
  return {};
}

std::string read_file(const fs::path& file) {
  std::ostringstream content;
  content << std::ifstream(file, std::ios::binary).rdbuf();
  return content.str();
}

bool write_file(const fs::path& file, std::string_view content) {
  std::error_code failure;
  fs::create_directories(file.parent_path(), failure);
  if (failure) return false;
  std::random_device random;
  const fs::path draft = file.string() + "." + hex(u64{random()} << 32 | random());
  std::ofstream out(draft, std::ios::binary);
  out << content;
  out.close();
  if (out) fs::rename(draft, file, failure);
  const bool written = out && !failure;
  fs::remove(draft, failure);
  return written;
}

std::string read_cached(const fs::path& file) {
  const std::string all = read_file(file);
  const std::size_t size = all.size() - std::min<std::size_t>(all.size(), 16);
  const std::string code = all.substr(0, size);
  return all.substr(size) == hex(digest(code)) ? code : "";
}

bool write_cached(const fs::path& file, const std::string& code) {
  return write_file(file, code + hex(digest(code)));
}

}  // namespace schuss::compile
