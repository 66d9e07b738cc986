#include "tensors.h"

#include <nanobind/ndarray.h>

#include <structmember.h>

#include <algorithm>
#include <unordered_map>

#include "schuss/value.h"

namespace schuss::python {
namespace {

using nb::dlpack::dltensor;
using Code = nb::dlpack::dtype_code;

/// DLManagedTensorVersioned.
struct Managed {
  std::uint32_t major, minor;
  void* context;
  void (*deleter)(Managed*);
  std::uint64_t flags;
  dltensor tensor;
};

/// DLPackExchangeAPI, version 1.
struct Exchange {
  std::uint32_t major, minor;
  void *previous, *allocate, *export_owned;
  int (*import_owned)(Managed* tensor, void** object);
  int (*export_view)(void* object, dltensor* out);
  int (*current_stream)(std::int32_t device_type, std::int32_t device, void** out);
};

struct TorchTypes {
  PyTypeObject *tensor, *parameter;
  const Exchange* exchange;
  bool has_known_layout;  ///< Whether `impl_of` is right. Only prefetching relies on it.
};

/// torch keeps a pointer to a tensor's TensorImpl right after the object's header.
void** impl_of(nb::handle tensor) { return *reinterpret_cast<void***>(tensor.ptr() + 1); }

const TorchTypes& torch() {
  // Not a guarded static: importing may release the GIL, and another thread would then wait holding it.
  static TorchTypes known = {};
  if (known.exchange != nullptr) return known;
  const nb::module_ module = nb::module_::import_("torch");
  const nb::object tensor = module.attr("Tensor");
  const nb::object parameter = module.attr("nn").attr("Parameter");
  const nb::object capsule = nb::getattr(tensor, "__dlpack_c_exchange_api__", nb::none());
  const auto* exchange =
      static_cast<const Exchange*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (exchange == nullptr || exchange->major != 1) {
    PyErr_Clear();
    throw Error(
        "this torch does not offer version 1 of DLPack's exchange table. Install torch 2.11 or later.");
  }
  const nb::object sample = tensor();
  const bool has_known_layout = PyLong_AsVoidPtr(sample.attr("_cdata").ptr()) == impl_of(sample);
  return known = {reinterpret_cast<PyTypeObject*>(tensor.ptr()),
                  reinterpret_cast<PyTypeObject*>(parameter.ptr()), exchange, has_known_layout};
}

/// In the order of DType.
constexpr std::pair<Code, std::uint8_t> kTypes[] = {{Code::Float, 32}, {Code::Bfloat, 16}, {Code::Float, 16},
                                                    {Code::Float, 64}, {Code::Int, 32},    {Code::Int, 16},
                                                    {Code::Int, 8},    {Code::UInt, 8}};

bool is_tensor_or_parameter(nb::handle object) {
  return Py_TYPE(object.ptr()) == torch().tensor || Py_TYPE(object.ptr()) == torch().parameter;
}

/// Reads one of DTensor's `__slots__`, without touching the object in it. Null if there is none.
class Slot {
 public:
  explicit Slot(const char* name) : name_(name) {}

  nb::handle operator()(nb::handle object) {
    if (!object.type().is(type_)) {
      if (is_tensor_or_parameter(object) || object.is_none()) return {};
      const nb::object member = nb::getattr(object.type(), interned(name_), nb::none());
      if (Py_TYPE(member.ptr()) != &PyMemberDescr_Type) return {};
      offset_ = reinterpret_cast<PyMemberDescrObject*>(member.ptr())->d_member->offset;
      type_ = object.type().inc_ref();
    }
    return *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(object.ptr()) + offset_);
  }

 private:
  const char* name_;
  nb::handle type_;
  Py_ssize_t offset_ = 0;
};

void prefetch_lines(const void* start, int lines) {
  for (int line = 0; line < lines; ++line) __builtin_prefetch(static_cast<const char*>(start) + 64 * line);
}

}  // namespace

nb::handle local_tensor(nb::handle tensor) {
  static Slot slot("_local_tensor");
  const nb::handle local = slot(tensor);
  return local ? local : tensor;
}

nb::handle dtensor_spec(nb::handle tensor) {
  static Slot slot("_spec");
  return slot(tensor);
}

bool is_plain(nb::handle object) {
  if (is_tensor_or_parameter(object)) return true;
  if (PyObject_TypeCheck(object.ptr(), torch().tensor) == 0) return false;
  const nb::object own = object.type().attr("__torch_dispatch__");
  return own.is(nb::getattr(nb::handle(torch().tensor), "__torch_dispatch__"));
}

std::optional<TensorView> try_view(nb::handle tensor) {
  dltensor t;
  if (!is_plain(tensor)) return std::nullopt;
  if (torch().exchange->export_view(tensor.ptr(), &t) != 0) {
    PyErr_Clear();
    return std::nullopt;
  }
  const auto* type =
      std::find(std::begin(kTypes), std::end(kTypes), std::pair(Code(t.dtype.code), t.dtype.bits));
  const bool on_gpu = t.device.device_type == nb::device::cuda::value;
  const bool on_cpu =
      t.device.device_type == nb::device::cpu::value || t.device.device_type == nb::device::cuda_host::value;
  if (type == std::end(kTypes) || !(on_gpu || on_cpu) || std::size_t(t.ndim) > Shape::kMaxDimensions) {
    return std::nullopt;
  }
  TensorView result = {t.data != nullptr ? static_cast<char*>(t.data) + t.byte_offset : nullptr,
                       Shape(std::span<const std::int64_t>(t.shape, t.ndim)), DType(type - kTypes),
                       on_gpu ? Device{Device::cuda, t.device.device_id} : Device{}};
  std::int64_t stride = 1;
  for (int i = t.ndim - 1; i >= 0; stride *= t.shape[i--]) {
    if (t.shape[i] > 1 && t.strides[i] != stride && result.shape.elements() > 0) return std::nullopt;
  }
  return result;
}

void prefetch(std::vector<nb::handle>& objects) {
  // Each loop follows one more pointer, for all objects, so that the waits for memory overlap.
  for (const nb::handle object : objects) prefetch_lines(object.ptr(), 1);
  for (const nb::handle object : objects) {
    if (PyDict_Check(object.ptr())) prefetch_lines(reinterpret_cast<PyDictObject*>(object.ptr())->ma_keys, 3);
  }
  for (std::size_t i = 0, given = objects.size(); i < given; ++i) {
    PyObject* entry = nullptr;
    for (Py_ssize_t at = 0; PyDict_Next(objects[i].ptr(), &at, nullptr, &entry) != 0;)
      prefetch_lines(objects.emplace_back(entry).ptr(), 2);
  }
  for (nb::handle& object : objects) {
    if (!PyDict_Check(object.ptr())) prefetch_lines((object = local_tensor(object)).ptr(), 1);
  }
  std::erase_if(objects, [](nb::handle object) { return !is_tensor_or_parameter(object); });
  for (const nb::handle object : objects) prefetch_lines(impl_of(object), 4);
  // The storage and autograd's record.
  for (std::size_t i = 0; i < objects.size() && torch().has_known_layout; ++i) {
    for (const int word : {2, 3}) prefetch_lines(impl_of(objects[i])[word], 2);
  }
  objects.clear();
}

TensorView view(nb::handle tensor, const std::string& what) {
  if (const std::optional<TensorView> result = try_view(tensor)) return *result;
  throw Error(what +
              " must be a plain, contiguous tensor on the CPU or a CUDA device, of a type that the "
              "engine has. Replace it with one.");
}

nb::object to_tensor(const Array& array) {
  struct Record {
    Managed managed;
    Array array;
  };
  auto* record = new Record{{.major = 1}, array};
  record->managed.context = record;
  record->managed.deleter = [](Managed* managed) { delete static_cast<Record*>(managed->context); };
  const auto [code, bits] = kTypes[static_cast<int>(array.dtype)];
  const bool on_cpu = array.device.kind == Device::cpu;
  record->managed.tensor = {
      .data = array.data,
      .device = {on_cpu ? nb::device::cpu::value : nb::device::cuda::value, array.device.index},
      .ndim = int(array.shape.size()),
      .dtype = {static_cast<std::uint8_t>(code), bits, 1},
      .shape = &record->array.shape[0],
      .strides = &record->array.strides[0]};
  void* object = nullptr;
  if (torch().exchange->import_owned(&record->managed, &object) != 0) throw nb::python_error();
  return nb::steal(static_cast<PyObject*>(object));
}

nb::object to_tensor(const TensorView& view) { return to_tensor(Array::of(view)); }

void* current_stream(Device device) {
  void* stream = nullptr;
  if (device.kind == Device::cuda &&
      torch().exchange->current_stream(nb::device::cuda::value, device.index, &stream) != 0) {
    throw nb::python_error();
  }
  return stream;
}

nb::handle interned(const char* text) {
  static std::unordered_map<const char*, PyObject*> known;
  PyObject*& string = known[text];
  if (string == nullptr) string = PyUnicode_InternFromString(text);
  return string;
}

nb::object item(nb::handle dict, nb::handle key) {
  PyObject* value = PyDict_GetItemWithError(dict.ptr(), key.ptr());
  if (value == nullptr && PyErr_Occurred() != nullptr) throw nb::python_error();
  return nb::borrow(value);
}

}  // namespace schuss::python
