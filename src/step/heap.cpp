#include <cstring>
#include <new>

#include "schuss/host.h"

namespace schuss {

std::optional<TensorView> HeapAllocator::find(std::size_t parameter, const char* name) {
  const auto found = tensors_.find({parameter, name});
  return found != tensors_.end() ? std::optional(found->second) : std::nullopt;
}

TensorView HeapAllocator::create(std::size_t parameter, const StateSpec& spec, Device device) {
  const std::size_t bytes = spec.shape.elements() * size_of(spec.dtype);
  void* data = (memory_[{parameter, spec.name}] = scratch(bytes, device)).get();
  std::memset(data, 0, bytes);
  return tensors_[{parameter, spec.name}] = {data, spec.shape, spec.dtype, device};
}

std::shared_ptr<void> HeapAllocator::scratch(std::size_t bytes, Device device) {
  if (device.kind != Device::cpu) {
    throw Error("HeapAllocator has no memory on " + device.name() +
                ". Give the optimizer an Allocator that has.");
  }
  constexpr std::align_val_t kCacheLine{64};
  return {::operator new(bytes, kCacheLine), [](void* data) { ::operator delete(data, kCacheLine); }};
}

}  // namespace schuss
