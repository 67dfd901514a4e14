#include "engines/cpu/drivers/shifts.h"

namespace doppio::cpu {
namespace {

void FillRow(const StackShifts& op, int64_t item, int64_t row) {
  const int64_t channels = op.x->channels(), height = op.x->shape[2], width = op.x->shape[3];
  const int64_t columns = op.y->shape[3];
  const ConstMatrix image = ConstMatrixOf(op.x).From(item * height * width, 0);
  const Matrix<float> line = MatrixOf(op.y).From((item * op.y->shape[2] + row) * columns, 0);
  for (int64_t column = 0; column < columns; ++column) {
    float* to = line[column];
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
}

}  // namespace

Kernel StackShiftsKernel(const StackShifts& op) {
  return {[&op](const KernelContext& /*context*/) {
    const int64_t height = op.y->shape[2];
    const double cycles = 0.5 * static_cast<double>(op.y->channels() * op.y->shape[3]);
    ParallelRanges(op.y->items() * height, cycles, [&](Range range) {
      for (int i = range.first; i < range.end(); ++i) FillRow(op, i / height, i % height);
    });
  }};
}

}  // namespace doppio::cpu
