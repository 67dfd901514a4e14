#include "engines/cpu/drivers/shifts.h"

namespace doppio::cpu {
namespace {

void FillPixel(const StackShifts& op, int pixel) {
  const int64_t channels = op.x->channels(), height = op.down.size, width = op.across.size;
  const int rows = Int(op.y->shape[2]), columns = Int(op.y->shape[3]);
  const int row = pixel / columns % rows, column = pixel % columns;
  const ConstMatrix image = ConstMatrixOf(op.x).From(pixel / columns / rows * height * width, 0);
  float* to = MatrixOf(op.y)[pixel];
  for (int64_t i = 0; i < op.down.count; ++i) {
    const int64_t y = row + i * op.down.step - op.down.pad;
    for (int64_t j = 0; j < op.across.count; ++j, to += channels) {
      const int64_t x = column + j * op.across.step - op.across.pad;
      if (y >= 0 && y < height && x >= 0 && x < width) {
        std::copy_n(image[y * width + x], channels, to);
      } else {
        std::fill_n(to, channels, 0.0F);
      }
    }
  }
}

}  // namespace

Kernel StackShiftsKernel(const StackShifts& op) {
  return {[&op](const KernelContext& /*context*/) {
    ParallelRanges(RowsOf(op.y), 0.5 * static_cast<double>(op.y->channels()), [&](Range range) {
      for (int pixel = range.first; pixel < range.end(); ++pixel) FillPixel(op, pixel);
    });
  }};
}

}  // namespace doppio::cpu
