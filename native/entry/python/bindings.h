#pragma once

#include <nanobind/nanobind.h>

namespace oversub::python {

namespace nb = nanobind;

template <class To, class From>
To function_cast(From function) {
  return reinterpret_cast<To>(reinterpret_cast<void (*)()>(function));
}

void bind_threads(nanobind::module_ native);
void bind_host(nanobind::module_ host);
void bind_ending(nanobind::module_ ending);
void bind_shared_copy(nanobind::module_ native);
void bind_gpu(nanobind::module_ gpu);
void bind_small_arrays(nanobind::module_ gpu);
void bind_gates(nanobind::module_ gates);
void bind_interception(nanobind::module_ interception);
void bind_launch_group(nanobind::module_ launch_group);
void bind_attribution(nanobind::module_ attribution);
void bind_cupy_blocks(nanobind::module_ attribution);
void bind_trace(nanobind::module_ trace);
void bind_status(nanobind::module_ status);
void bind_doctor(nanobind::module_ doctor);
void bind_notebook(nanobind::module_ notebook);

}  // namespace oversub::python
