#pragma once

#include <string>

namespace doppio {

// Whether an optional module, such as "doppio_gpu", is beside libcaffe. It may still fail to load.
bool HasModule(const std::string& module);

}  // namespace doppio
