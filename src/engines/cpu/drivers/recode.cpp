#include "engines/cpu/drivers/recode.h"

#include <cstring>

#include "engines/cpu/simd/codes.h"

namespace doppio::cpu {

Codes CodesOf(Value value) {
  if (value == nullptr) return {};
  return {{value->As<uint8_t>(), value->pitch() * SizeOf(value->type)}, value->type, value->levels};
}

Kernel RecodeKernel(const Recode& op) {
  return {[&op](const KernelContext& /*context*/) {
    const Codes from = CodesOf(op.x), to = CodesOf(op.y);
    const int channels = Int(op.x->channels());
    const int64_t height = op.y->shape[2], width = op.y->shape[3];
    const int64_t x_height = op.x->shape[2], x_width = op.x->shape[3];
    const int zero = to.type == DType::kByte ? to.levels.zero : 0;
    const double cycles = 0.25 * static_cast<double>(width * channels);
    ParallelRanges(op.y->items() * height, cycles, [&](Range rows) {
      for (int row = rows.first; row < rows.end(); ++row) {
        const int64_t source = row % height - op.top;
        if (op.x->shape != op.y->shape) std::memset(to[row * width], zero, width * to.pitch);
        if (source < 0 || source >= x_height) continue;
        RecodeRows{Int(x_width), channels,
                   from.From((row / height * x_height + source) * x_width, 0),
                   to.From(row * width + op.left, 0)}
            .Run();
      }
    });
  }};
}

}  // namespace doppio::cpu
