/// Reads torch tensors through DLPack's C exchange table, which costs no Python call.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>
#include <vector>

#include "schuss/algebra.h"

namespace schuss::python {

namespace nb = nanobind;

/// A shape, as nanobind casts it.
using Extents = std::vector<std::int64_t>;

/// Whether the object is a tensor whose values lie in its own memory. A subclass that has a
/// `__torch_dispatch__`, such as DTensor, may keep them anywhere.
bool is_plain(nb::handle object);
/// The local tensor of a DTensor, and anything else as it is.
nb::handle local_tensor(nb::handle tensor);
/// Null for anything but a DTensor.
nb::handle dtensor_spec(nb::handle tensor);

/// The tensor's memory, unless that is not a dense row-major array of a known type on a known device.
std::optional<TensorView> try_view(nb::handle tensor);
/// Starts bringing into the cache what try_view will read of these tensors, DTensors and dictionaries of
/// them, and empties the list. Waiting for each of torch's records in turn would be most of a small step.
void prefetch(std::vector<nb::handle>& objects);
/// Throws Error, naming `what`, where try_view gives nothing.
TensorView view(nb::handle tensor, const std::string& what);

/// A tensor over memory that it does not own.
nb::object to_tensor(const TensorView& view);
nb::object to_tensor(const Array& array);

void* current_stream(Device device);

/// The Python string for a text that lasts as long as the program. It is found by the text's address.
nb::handle interned(const char* text);
/// Null if the dictionary lacks the key.
nb::object item(nb::handle dict, nb::handle key);

}  // namespace schuss::python
