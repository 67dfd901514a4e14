#include "engines/cpu/drivers/recode.h"

#include <cstring>

#include "engines/cpu/drivers/drivers.h"
#include "engines/cpu/simd/codes.h"

namespace doppio::cpu {

Codes CodesOf(Value value) {
  if (value == nullptr) return {};
  return {{value->As<uint8_t>(), value->pitch() * SizeOf(value->type)}, value->type, value->levels};
}

Kernel RecodeKernel(const Recode& op) {
  return {[op](const KernelContext& /*context*/) {
    const int64_t plane_stride = op.x->IsChannelsLast() ? 0 : op.x->pixels();
    const Codes from = CodesOf(op.x), to = CodesOf(op.y);
    const int channels = Int(op.x->channels());
    const int64_t height = op.y->shape[2], width = op.y->shape[3];
    const int64_t x_height = op.x->shape[2], x_width = op.x->shape[3];
    const int zero = to.type == DType::kByte ? to.levels.zero : 0;
    const double cycles = 60 + 0.25 * static_cast<double>(width * channels);
    ParallelRanges(op.y->items() * height, cycles, [&](Range rows) {
      for (int row = rows.first; row < rows.end(); ++row) {
        const int64_t source = row % height - op.top;
        const auto clear = [&](int64_t first, int64_t end) {
          std::memset(to[row * width + first], zero, (end - first) * to.pitch);
        };
        if (source < 0 || source >= x_height) {
          clear(0, width);
          continue;
        }
        clear(0, op.left);
        clear(op.left + x_width, width);
        const int64_t offset = row / height * op.x->strides[0] + source * x_width;
        RecodeRows{Int(x_width), channels,
                   plane_stride != 0 ? from.From(0, offset)
                                     : from.From((row / height * x_height + source) * x_width, 0),
                   to.From(row * width + op.left, 0), plane_stride}
            .Run();
      }
    });
  }};
}

std::optional<Kernel> CopyCodesKernel(const Copy& op) {
  if (!op.x->levels || !op.x->IsChannelsLast() || !op.y->IsChannelsLast()) return std::nullopt;
  return RecodeKernel({op.x, op.y});
}

std::vector<Op*> TakeRounding(const Op& op, ConvPass& pass) {
  Op* reader = IsPrivate(pass.y) ? pass.y->readers[0] : nullptr;
  if (reader == nullptr || reader->stage != op.stage || reader->As<Recode>() == nullptr) return {};
  pass.y = reader->As<Recode>()->y;
  WideEpilogue& epilogue = pass.epilogue;
  const bool starts_at_zero = pass.y->type == DType::kByte && pass.y->levels.zero == 0;
  if (starts_at_zero && epilogue.curve == Curve::kNone && epilogue.slopes == nullptr &&
      epilogue.activation.slope >= 0 && epilogue.gate == nullptr)
    epilogue.activation = {};  // Rounding then rectifies.
  return {reader};
}

}  // namespace doppio::cpu
