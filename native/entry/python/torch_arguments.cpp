// Lets every tensor that PyTorch's C++ passes to an operator reach a kernel written in Python.
//
// On the way there, PyTorch turns a tensor that stands for a number back into that number, and
// asserts that it is on the CPU. Its own kernels also make such tensors on the GPU, as for the 2 of
// `torch.pow(2, x)`. Here, a tensor that it will not convert arrives as it is.

#include "entry/python/torch_arguments.h"

#include <dlfcn.h>
#include <nanobind/nanobind.h>

#include <cstdint>
#include <exception>

#include "entry/frameworks/jump_slots.h"

namespace nb = nanobind;

namespace oversub::python {
namespace {

// c10::IValue. With the tag of a tensor, its payload is an at::Tensor.
struct IValue {
  static constexpr std::uint32_t kTensor = 1;
  void* payload;
  std::uint32_t tag;
};

constexpr const char* kLibrary = "libtorch_python.so";

// pybind11's object is passed as nanobind's is, and an IValue by its address.
nb::object (*g_to_python)(IValue&);
PyObject* (*g_wrap_tensor)(void* const&);

nb::object to_python(IValue& value) {
  if (value.tag != IValue::kTensor) return g_to_python(value);
  // First, since the conversion consumes the value.
  nb::object tensor = nb::steal(g_wrap_tensor(value.payload));
  try {
    return g_to_python(value);
  } catch (const std::exception&) {
    if (!tensor.is_valid()) throw;
    return tensor;
  }
}

}  // namespace

bool pass_all_tensors_to_python() {
  void* library = dlopen(kLibrary, RTLD_LAZY | RTLD_NOLOAD);
  if (!library) return false;
  g_wrap_tensor = reinterpret_cast<decltype(g_wrap_tensor)>(
      dlsym(library, "_Z16THPVariable_WrapRKN2at10TensorBaseE"));
  return g_wrap_tensor && redirect_import(kLibrary, "_ZN5torch3jit10toPyObjectEN3c106IValueE",
                                          reinterpret_cast<void*>(to_python),
                                          reinterpret_cast<void**>(&g_to_python));
}

}  // namespace oversub::python
