#pragma once

#include <nanobind/nanobind.h>

namespace oversub::python {

void bind_cupy_blocks(nanobind::module_ insight);

}  // namespace oversub::python
