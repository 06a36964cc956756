#pragma once

#include <nanobind/nanobind.h>

namespace oversub::python {

void bind_host(nanobind::module_ host);
void bind_gpu(nanobind::module_ gpu);
void bind_small_arrays(nanobind::module_ gpu);
void bind_gates(nanobind::module_ gates);

}  // namespace oversub::python
