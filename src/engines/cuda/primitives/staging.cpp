#include "engines/cuda/primitives/staging.h"

namespace doppio::cuda {

bool HasVectors(Value image, Access access, int lanes) {
  if (!image->IsChannelsLast() || image->RootOffset() % lanes != 0) return false;
  if (RowsOf(image) > 1 && image->pitch() % lanes != 0) return false;
  const bool owns_padding = image->base == nullptr && !image->storage;
  return image->channels() % lanes == 0 || access == Access::kRead || owns_padding;
}

Shape PaddedStrides(const Shape& shape, int lanes) {
  return DenseStrides(shape.With(1, RoundUp(shape[1], lanes)), Layout::kChannelsLast);
}

Value OverwritableResidual(const Epilogue& epilogue, Value input) {
  Value residual = epilogue.residual;
  if (epilogue.functor.argument != nullptr) return nullptr;  // That is then the first output.
  return residual != nullptr && residual->Root() != input->Root() ? residual : nullptr;
}

Staging::Staging(const Operands& operands) {
  for (const Operand& operand : operands) {
    Value image = operand.value();
    const int lanes = VectorLanes(image->type);
    if (operand.role != Role::kImage || HasVectors(image, operand.access, lanes)) continue;
    const Tensor padded{image->shape, PaddedStrides(image->shape, lanes), image->type};
    *operand.slot = &stand_ins_.emplace_back(StandIn{padded, image, operand.access}).tensor;
  }
}

Kernel Staging::Around(Kernel kernel, std::shared_ptr<void> owner) {
  const auto place = [this, inner_bytes = kernel.scratch_bytes](void* scratch) {
    BumpAllocator allocator(scratch);
    allocator.Take<std::byte>(static_cast<int64_t>(inner_bytes));
    for (StandIn& each : stand_ins_) {
      each.tensor.data = allocator.Take<std::byte>(static_cast<int64_t>(each.tensor.ExtentBytes()));
    }
    return allocator.bytes();
  };
  const auto run = [this, place, inner = std::move(kernel.run),
                    owner = std::move(owner)](const KernelContext& context) {
    place(context.scratch);
    for (StandIn& each : stand_ins_) {
      if (each.access == Access::kRead) CopyTensor(context, each.original, &each.tensor);
    }
    inner(context);
    for (StandIn& each : stand_ins_) {
      if (each.access != Access::kRead) CopyTensor(context, &each.tensor, each.original);
    }
  };
  return {run, place(nullptr)};
}

}  // namespace doppio::cuda
