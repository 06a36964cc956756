// What oversub needs of CPython beyond the stable ABI. It is found while the program runs, so one
// binary serves every release, and touches nothing that it has not found. All of it needs the GIL.
#pragma once

#include <dlfcn.h>
#include <nanobind/nanobind.h>

#include <cstddef>

namespace oversub::python {

// A member of a struct whose layout is not known when compiling.
template <class Value>
struct Field {
  Value& of(void* object) const {
    return *reinterpret_cast<Value*>(static_cast<char*>(object) + offset);
  }

  std::ptrdiff_t offset;
};

// Each is found by making an object that holds a known value there. They raise ImportError unless
// exactly one word of it has that value.
Field<PyMethodDef*> function_definition();    // PyCFunctionObject::m_ml
Field<vectorcallfunc> function_vectorcall();  // PyCFunctionObject::vectorcall
Field<PyMethodDef*> method_definition();      // PyMethodDescrObject::d_method
Field<void*> wrapped_slot();                  // PyWrapperDescrObject::d_wrapped
Field<PyObject*> first_tuple_item();          // PyTupleObject::ob_item
Field<unsigned long> type_flags();            // PyTypeObject::tp_flags
Field<ternaryfunc> type_call();               // PyTypeObject::tp_call

// A function of the public C API, which a release may drop but does not change. Null if it has.
template <class Function>
Function* api_function(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
}

// Raises ImportError, which says that this Python lacks `name`.
[[noreturn]] void throw_unsupported(const char* name);

}  // namespace oversub::python
