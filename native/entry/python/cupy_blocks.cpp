// Tells the registry of the blocks that a CuPy pool hands out. In C, because it runs for each
// array.

#include <nanobind/stl/optional.h>

#include <algorithm>

#include "entry/python/bindings.h"
#include "entry/python/integers.h"
#include "observe/attribution/registry.h"

namespace oversub::python {
namespace {

// An attribute of the block's PooledMemory, and so dies with it.
struct Token {
  PyObject head;
  CUdeviceptr address;
  std::uint64_t ticket;
};

struct Names {
  PyObject* mem = PyUnicode_InternFromString("mem");
  PyObject* ptr = PyUnicode_InternFromString("ptr");
  PyObject* size = PyUnicode_InternFromString("size");
  PyObject* device_id = PyUnicode_InternFromString("device_id");
  PyObject* token = PyUnicode_InternFromString("_oversub_block");
};

const Names* g_names;
PyTypeObject* g_token_type;

void destroy_token(PyObject* object) {
  const auto& token = *reinterpret_cast<Token*>(object);
  if (token.ticket != 0) attribution::remove_block(token.address, token.ticket);
  PyObject_Free(object);
  Py_DECREF(g_token_type);
}

void record(nb::handle pointer) {
  const nb::object memory = nb::getattr(pointer, nb::handle(g_names->mem));
  const CUdeviceptr address = integer_attribute(memory.ptr(), g_names->ptr);
  if (address == 0) return;
  Token* token = PyObject_New(Token, g_token_type);
  if (!token) throw nb::python_error();
  token->address = address;
  token->ticket = 0;
  nb::setattr(memory, nb::handle(g_names->token), nb::steal(&token->head));
  token->ticket =
      attribution::add_block(attribution::Pool::kCupy,
                             static_cast<int>(integer_attribute(memory.ptr(), g_names->device_id)),
                             address, integer_attribute(memory.ptr(), g_names->size));
}

PyObject* allocate_watched(PyObject* allocator, PyObject* const* arguments, Py_ssize_t count,
                           PyObject* keywords) {
  PyObject* pointer;
  if (const attribution::InCupyPool scope; true)
    pointer = PyObject_Vectorcall(allocator, arguments, count, keywords);
  if (!pointer) return nullptr;
  try {
    if (attribution::records_every_block() ||
        integer_of(arguments[0]) >= attribution::kSmallestCupyBlock) {
      record(pointer);
    }
  } catch (const std::exception&) {
    // The array merely goes unlisted.
  }
  return pointer;
}

}  // namespace

void bind_cupy_blocks(nb::module_ module) {
  static PyType_Slot slots[] = {{Py_tp_dealloc, reinterpret_cast<void*>(destroy_token)}, {}};
  static PyType_Spec spec = {"oversub._native.attribution.Token", sizeof(Token), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
  g_token_type = reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&spec));
  g_names = new Names;

  module.def("records_every_block", &attribution::records_every_block);
  module.def("watched", [](nb::callable allocator) {
    static PyMethodDef definition = {
        "malloc", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(allocate_watched)),
        METH_FASTCALL | METH_KEYWORDS, nullptr};
    return nb::steal(PyCFunction_New(&definition, allocator.ptr()));
  });
  module.def("has_cupy_segments", [] {
    return std::ranges::count(attribution::holdings(), attribution::Pool::kCupy,
                              &attribution::Holding::pool) > 0;
  });
  module.def(
      "set_cupy_use",
      [](int device, std::optional<Bytes> used) {
        attribution::set_pool_use(attribution::Pool::kCupy, device, used);
      },
      nb::arg(), nb::arg().none());
}

}  // namespace oversub::python
