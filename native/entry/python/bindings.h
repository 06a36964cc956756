#pragma once

#include <nanobind/nanobind.h>

namespace oversub::python {

void bind_threads(nanobind::module_ native);
void bind_host(nanobind::module_ host);
void bind_gpu(nanobind::module_ gpu);
void bind_small_arrays(nanobind::module_ gpu);
void bind_gates(nanobind::module_ gates);
void bind_family(nanobind::module_ family);
void bind_insight(nanobind::module_ insight);
void bind_trace(nanobind::module_ trace);
void bind_status(nanobind::module_ status);
void bind_doctor(nanobind::module_ doctor);
void bind_notebook(nanobind::module_ notebook);

}  // namespace oversub::python
