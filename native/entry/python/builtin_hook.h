#pragma once

#include <nanobind/nanobind.h>

#include <utility>

namespace oversub::python {

// Gives a built-in function another body. The object stays the same, so
// this also reaches `from os import fork`, and it adds no frame to tracebacks or warnings.
class BuiltinHook {
 public:
  void install(nanobind::handle function, PyCFunction body) {
    if (original_) return;
    const int flags = PyCFunction_Check(function.ptr()) ? PyCFunction_GetFlags(function.ptr()) : 0;
    if (flags != METH_NOARGS && flags != METH_VARARGS) {
      throw nanobind::type_error("expected a built-in function that takes a tuple or nothing");
    }
    auto& builtin = *reinterpret_cast<PyCFunctionObject*>(function.inc_ref().ptr());
    module_ = builtin.m_self;
    method_ = *builtin.m_ml;
    original_ = std::exchange(method_.ml_meth, body);
    builtin.m_ml = &method_;
  }

  PyObject* call_original(PyObject* arguments = nullptr) const {
    return original_(module_, arguments);
  }

 private:
  PyMethodDef method_{};
  PyObject* module_ = nullptr;
  PyCFunction original_ = nullptr;
};

}  // namespace oversub::python
