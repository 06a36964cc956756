#pragma once

namespace oversub::python {

// False if PyTorch is not loaded, or its build does not allow it.
bool pass_all_tensors_to_python();

}  // namespace oversub::python
