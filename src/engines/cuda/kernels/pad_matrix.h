// Makes the aligned copies of matrices that cuBLAS's fastest kernels need.
#pragma once

#include "ops/engine.h"

namespace doppio::cuda {

// Copies a dense matrix to the corner of a larger one, whose rows are whole vectors, and fills the
// rest of that with zeros.
void PadMatrix(const KernelContext& context, Value matrix, const Shape& padded, void* to);

}  // namespace doppio::cuda
