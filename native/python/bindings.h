#pragma once

#include <nanobind/nanobind.h>

namespace oversub::python {

void bind_host(nanobind::module_ host);
void bind_gpu(nanobind::module_ gpu);
void bind_small_arrays(nanobind::module_ gpu);
void bind_gates(nanobind::module_ gates);
void bind_family(nanobind::module_ family);
[[gnu::weak]] void bind_insight(nanobind::module_ insight);
[[gnu::weak]] void bind_trace(nanobind::module_ trace);
[[gnu::weak]] void bind_tune(nanobind::module_ tune);
[[gnu::weak]] void bind_status(nanobind::module_ status);
[[gnu::weak]] void bind_doctor(nanobind::module_ doctor);
[[gnu::weak]] void bind_notebook(nanobind::module_ notebook);

}  // namespace oversub::python
