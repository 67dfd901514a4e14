// Recurrence and its gradient for any size, precision and GPU: at each step, a MatMul in
// the plan's precision, and the plain kernel for the cells.
#include "engines/cuda/kernels/recurrence.h"

#include "engines/cuda/primitives/launch.cuh"
#include "engines/plain/recurrence.h"

namespace doppio::cuda {
namespace {

struct CellBackend {
  template <class F>
  void ForEach(const KernelContext& context, int64_t count, F f) const {
    cuda::ForEach(context, count, f);
  }
};

// One step's MatMul, outside any graph. Its operand and result are in scratch memory.
struct StepMatMul {
  Tensor operand, sums;
  OpOf<MatMul> op;

  StepMatMul(const Sequences& sequences, bool forward)
      : op({.a = &operand, .b = sequences.w, .y = &sums, .transpose_b = forward}) {
    operand.shape = {sequences.streams(), forward ? sequences.units : sequences.width()};
    operand.type = sequences.w->type;
    sums.shape = {sequences.streams(), forward ? sequences.width() : sequences.units};
    for (Tensor* matrix : {&operand, &sums})
      matrix->strides = DenseStrides(matrix->shape, Layout::kPlain);
  }
};

template <class T>
std::optional<Kernel> MakeStepped(const T& op, Precision precision) {
  const auto matmul = std::make_shared<StepMatMul>(op, std::is_same_v<T, Recurrence>);
  std::optional<Kernel> product;
  for (const Implementation& one : MatMulKernels(precision)) {
    if (!product) product = one.make(matmul->op, 0);
  }
  if (!product && TargetDevice().is_present)
    product = CublasKernels(precision)[0].make(matmul->op, 0);
  if (!product) return std::nullopt;
  const auto run = [=, &op](const KernelContext& context) {
    const plain::StepScratch scratch(op, context.scratch, false);
    matmul->operand.data = scratch.operand;
    matmul->sums.data = scratch.sums;
    KernelContext with_workspace = context;
    with_workspace.scratch = static_cast<std::byte*>(context.scratch) + scratch.bytes;
    plain::RunSteps(CellBackend{}, context, op, scratch, op.w->type,
                    [&] { product->run(with_workspace); });
  };
  return Kernel{run, plain::StepScratch(op, nullptr, false).bytes + product->scratch_bytes};
}

}  // namespace

Implementations RecurrenceKernels(Precision precision) {
  const auto make = [precision](const auto& op) { return MakeStepped(op, precision); };
  Implementations all = PersistentRecurrenceKernels(precision);
  all.push_back(Implement<Recurrence>("cuda stepped recurrence", make));
  all.push_back(Implement<RecurrenceGrad>("cuda stepped recurrence gradient", make));
  return all;
}

}  // namespace doppio::cuda
