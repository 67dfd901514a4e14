#include "engines/cuda/primitives/staging.h"

#include <algorithm>

namespace doppio::cuda {
namespace {

// The padded image that a kernel needs in the place of an operand, unless that suits as it is.
// Beside bytes, kernels take only bf16.
std::optional<Tensor> StandInFor(const Operand& operand, const Operands& all) {
  const auto is_bytes = [](const Operand& each) { return static_cast<bool>(each.value()->levels); };
  Value image = operand.value();
  const DType type =
      std::ranges::none_of(all, is_bytes) || image->levels ? image->type : DType::kBfloat16;
  const int lanes = ReadsBytes(all) ? kVectorBytes : VectorLanes(type);
  if (operand.role != Role::kImage ||
      (type == image->type && HasVectors(image, operand.access, lanes)))
    return std::nullopt;
  return Tensor{image->shape, PaddedStrides(image->shape, lanes), type, image->levels};
}

}  // namespace

bool HasVectors(const Operands& operands) {
  return std::ranges::none_of(operands, [&](const Operand& operand) {
    return (operand.role == Role::kImage && operand.value()->count() == 0) ||
           StandInFor(operand, operands);
  });
}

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
    if (const std::optional<Tensor> padded = StandInFor(operand, operands)) {
      stand_ins_.push_back({*padded, operand.value(), operand.access});
      *operand.slot = &stand_ins_.back().tensor;
    }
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
