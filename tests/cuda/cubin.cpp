#include "cubin.h"

#include <elf.h>

#include <algorithm>
#include <cstdint>
#include <cstring>

namespace emulated {
namespace {

template <class T>
T read(const char* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

/// The section ".nv.info.<kernel>" is a row of these. One of format kSized is followed by `size` bytes.
struct Attribute {
  static constexpr std::uint8_t kSized = 4, kMostThreads = 0x05, kParameter = 0x17;
  std::uint8_t format, name;
  std::uint16_t size;
};

struct Parameter {
  std::uint32_t index;
  std::uint16_t ordinal, offset;
  std::uint32_t : 18, size : 14;
};

Signature read_attributes(const char* at, const char* end) {
  Signature signature;
  while (at < end) {
    const auto attribute = read<Attribute>(at);
    at += sizeof attribute;
    if (attribute.format != Attribute::kSized) continue;
    if (attribute.name == Attribute::kMostThreads) signature.most_threads = read<std::uint32_t>(at);
    if (attribute.name == Attribute::kParameter) {
      const auto parameter = read<Parameter>(at);
      std::vector<std::size_t>& sizes = signature.parameter_sizes;
      sizes.resize(std::max<std::size_t>(sizes.size(), parameter.ordinal + 1));
      sizes[parameter.ordinal] = parameter.size;
    }
    at += attribute.size;
  }
  return signature;
}

}  // namespace

std::string copy_cubin(const void* image) {
  const auto* bytes = static_cast<const char*>(image);
  const auto file = read<Elf64_Ehdr>(bytes);
  if (std::memcmp(file.e_ident, ELFMAG, SELFMAG) != 0 || file.e_machine != EM_CUDA) return {};
  return {bytes, std::max(file.e_shoff + file.e_shnum * sizeof(Elf64_Shdr),
                          file.e_phoff + file.e_phnum * sizeof(Elf64_Phdr))};
}

std::optional<Signature> signature_of(const std::string& cubin, const std::string& kernel) {
  const auto file = read<Elf64_Ehdr>(cubin.data());
  const auto section = [&](int i) { return read<Elf64_Shdr>(&cubin[file.e_shoff + i * sizeof(Elf64_Shdr)]); };
  const char* names = &cubin[section(file.e_shstrndx).sh_offset];
  for (int i = 0; i < file.e_shnum; ++i) {
    if (names + section(i).sh_name != ".nv.info." + kernel) continue;
    const char* start = &cubin[section(i).sh_offset];
    return read_attributes(start, start + section(i).sh_size);
  }
  return std::nullopt;
}

}  // namespace emulated
