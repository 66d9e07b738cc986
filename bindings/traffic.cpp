/// The benchmark's ceiling: a loop that moves a step's bytes and computes nothing.
#include <nanobind/ndarray.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <span>
#include <stdexcept>
#include <utility>
#include <vector>

#include "module.h"

namespace schuss::python {
namespace {

namespace nb = nanobind;

using HostArray = nb::ndarray<nb::c_contig, nb::device::cpu>;
/// One tensor for each parameter, such as all the gradients.
using Stream = std::vector<HostArray>;

constexpr std::size_t kLine = 64;          // bytes
constexpr std::size_t kChunk = 1U << 16U;  // elements that one thread takes
constexpr std::size_t kAhead = 512;        // elements between a prefetch and its use

using Bytes16 [[gnu::vector_size(16)]] = unsigned char;
using Bytes32 [[gnu::vector_size(32)]] = unsigned char;
using Bytes64 [[gnu::vector_size(64)]] = unsigned char;

/// Where a chunk lies in one stream.
struct Piece {
  unsigned char* data;
  std::size_t element_size;
};

struct Chunk {
  std::vector<Piece> read, rewritten;
  std::size_t elements;
};

/// Inverts every rewritten byte and returns the exclusive or of every read one, so that no access is idle.
template <class Vector>
[[gnu::always_inline]] inline unsigned move_chunk(const Chunk& chunk) {
  // The fewest elements that fill a cache line in any type, so that the streams advance together.
  constexpr std::size_t kStride = kLine;
  const std::span<const Piece> read = chunk.read, rewritten = chunk.rewritten;
  const std::size_t elements = chunk.elements, whole = elements - elements % kStride;

  Vector seen = {}, vector;
  for (std::size_t at = 0; at < whole; at += kStride) {
    for (const auto [data, size] : read) {
      for (std::size_t line = at * size; line < (at + kStride) * size; line += kLine) {
        __builtin_prefetch(data + line + kAhead * size);
        for (std::size_t i = 0; i < kLine; i += sizeof vector) {
          std::memcpy(&vector, data + line + i, sizeof vector);
          seen ^= vector;
        }
      }
    }
    for (const auto [data, size] : rewritten) {
      for (std::size_t line = at * size; line < (at + kStride) * size; line += kLine) {
        __builtin_prefetch(data + line + kAhead * size);
        for (std::size_t i = 0; i < kLine; i += sizeof vector) {
          std::memcpy(&vector, data + line + i, sizeof vector);
          vector = ~vector;
          std::memcpy(data + line + i, &vector, sizeof vector);
        }
      }
    }
  }

  unsigned checksum = 0;
  for (std::size_t i = 0; i < sizeof seen; ++i) checksum ^= seen[i];
  for (const auto [data, size] : read) {
    for (std::size_t i = whole * size; i < elements * size; ++i) checksum ^= data[i];
  }
  for (const auto [data, size] : rewritten) {
    for (std::size_t i = whole * size; i < elements * size; ++i) data[i] = ~data[i];
  }
  return checksum;
}

using Mover = unsigned (*)(const Chunk&);

unsigned move_128(const Chunk& chunk) { return move_chunk<Bytes16>(chunk); }

#ifdef __x86_64__
[[gnu::target("avx2")]] unsigned move_256(const Chunk& chunk) { return move_chunk<Bytes32>(chunk); }
[[gnu::target("avx512bw")]] unsigned move_512(const Chunk& chunk) { return move_chunk<Bytes64>(chunk); }
#endif

/// A ceiling uses all that the CPU has, whichever instruction set the engine is held to.
Mover widest_mover() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw")) return move_512;
  if (__builtin_cpu_supports("avx2")) return move_256;
#endif
  return move_128;
}

/// Cuts the tensors into chunks once, so that a timed run holds nothing but the loop.
class Traffic {
 public:
  Traffic(std::vector<Stream> read, const std::vector<Stream>& rewritten) : streams_(std::move(read)) {
    const std::size_t read_count = streams_.size();
    streams_.insert(streams_.end(), rewritten.begin(), rewritten.end());
    if (streams_.empty()) return;
    const Stream& first = streams_.front();
    for (const Stream& stream : streams_) {
      if (!std::ranges::equal(stream, first, {}, &HostArray::size, &HostArray::size)) {
        throw std::invalid_argument("Every list must hold tensors of the same sizes as the first.");
      }
    }
    for (std::size_t tensor = 0; tensor < first.size(); ++tensor) {
      for (std::size_t at = 0; at < first[tensor].size(); at += kChunk) {
        Chunk& chunk = chunks_.emplace_back(Chunk{.elements = std::min(kChunk, first[tensor].size() - at)});
        for (std::size_t i = 0; i < streams_.size(); ++i) {
          const HostArray& array = streams_[i][tensor];
          auto* data = static_cast<unsigned char*>(array.data()) + at * array.itemsize();
          (i < read_count ? chunk.read : chunk.rewritten).push_back({data, array.itemsize()});
        }
      }
    }
  }

  [[nodiscard]] unsigned run(int threads) const {
    const Mover move = widest_mover();
    unsigned checksum = 0;
#pragma omp parallel for num_threads(std::max(threads, 1)) schedule(guided) reduction(^ : checksum)
    for (const Chunk& chunk : chunks_) checksum ^= move(chunk);
    return checksum;
  }

 private:
  std::vector<Stream> streams_;  // keeps the tensors alive
  std::vector<Chunk> chunks_;
};

}  // namespace

void bind_traffic(nb::module_& module) {
  nb::class_<Traffic>(module, "Traffic")
      .def(nb::init<std::vector<Stream>, const std::vector<Stream>&>(), nb::arg("read").noconvert(),
           nb::arg("rewritten").noconvert())
      .def("run", &Traffic::run, nb::arg("threads"), nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace schuss::python
