// Lets a kernel that needs vectors run on images that lack them, such as a slice of a Concat that
// starts at an odd channel. The image is copied to or from an aligned stand-in in scratch memory.
#pragma once

#include <deque>
#include <utility>

#include "engines/cuda/kernels.h"

namespace doppio::cuda {

// Stand-ins for some operands, in scratch memory.
class Staging {
 public:
  // Points each kImage operand that lacks vectors at a stand-in.
  explicit Staging(const Operands& operands);

  // The kernel with copies to and from the stand-ins around it. It keeps `owner` alive.
  Kernel Around(Kernel kernel, std::shared_ptr<void> owner);

 private:
  struct StandIn {
    Tensor tensor;
    Value original;
    Access access;
  };
  std::deque<StandIn> stand_ins_;
};

template <class T, class Make>
std::optional<Kernel> MakeVariant(const Make& make, const T& op, int variant) {
  if constexpr (std::is_invocable_v<Make, const T&>) {
    return make(op);
  } else {
    return make(op, variant);
  }
}

// Like Implement(), for a `make` that takes HasVectors(op) for granted.
template <class T, class Make>
Implementation ImplementStaged(std::string name, Make make, int variants = 1) {
  struct Staged {
    T op;
    std::optional<Staging> staging;
  };
  const auto make_staged = [make](const T& op, int variant) -> std::optional<Kernel> {
    if (HasVectors(op)) return MakeVariant(make, op, variant);
    const auto staged = std::make_shared<Staged>(Staged{op});
    Operands operands;
    staged->op.Declare(operands);
    staged->staging.emplace(operands);
    std::optional<Kernel> kernel = MakeVariant(make, staged->op, variant);
    if (!kernel) return std::nullopt;
    return staged->staging->Around(std::move(*kernel), staged);
  };
  return Implement<T>(std::move(name), make_staged, variants);
}

}  // namespace doppio::cuda
