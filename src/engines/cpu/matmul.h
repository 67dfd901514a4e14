// InnerProduct and its gradients.
#pragma once

#include "engines/cpu/support.h"

namespace doppio::cpu {

// Packs constant weights ahead of time, and has a large weight gradient update its weights itself.
void RewriteMatMuls(Graph& graph);

Implementations MatMulImplementations();

}  // namespace doppio::cpu
