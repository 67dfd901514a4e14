// The pass that fuses element-wise ops. An engine with a kernel for MapChain runs it after layout.
#pragma once

#include "ops/chain.h"

namespace doppio {

// Puts MapChains in place of neighbouring element-wise ops and their sums, forward and backward,
// wherever that moves fewer bytes. It makes only the chains that the engine `accepts`.
void FuseChains(Graph& graph, const std::function<bool(const MapChain&)>& accepts);

}  // namespace doppio
