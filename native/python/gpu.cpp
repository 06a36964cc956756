#include "python/bindings.h"

namespace oversub::python {

void bind_gpu(nanobind::module_) {}

}  // namespace oversub::python
