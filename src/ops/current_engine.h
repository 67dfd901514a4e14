// How the folders that may name no engine get one. engines/settings.cpp defines it.
#pragma once

#include "ops/engine.h"

namespace doppio {

// That of the calling thread's mode, device, engine and precision.
Engine& CurrentEngine();

}  // namespace doppio
