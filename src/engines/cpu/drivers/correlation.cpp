#include "engines/cpu/drivers/correlation.h"

#include "engines/cpu/simd/product.h"
#include "ops/shapes.h"

namespace doppio::cpu {

std::optional<Correlation> Correlation::Of(const Window& window, int groups, Value source,
                                           Value result, bool backward) {
  if (window.rank != 2 || source->count() == 0 || result->count() == 0) return std::nullopt;
  // Offsets are ints, even in a source with its border; nor may that be out of all proportion.
  double framed = static_cast<double>(source->shape.Count(0, 2));
  Axis axes[2];
  for (int i = 0; i < 2; ++i) {
    const WindowAxis& axis = window.axis[i];
    axes[i] = {axis, Int(source->shape[i + 2]), Int(result->shape[i + 2])};
    framed *= axes[i].in + 2.0 * (axis.pad + (axis.kernel - 1.0) * axis.dilation) + axis.stride - 1;
  }
  const auto needed = static_cast<double>(source->count() + result->count());
  if (framed > kMaxCount || framed > 100 * needed + 1e6) return std::nullopt;
  return Correlation{backward,
                     Int(source->items()),
                     groups,
                     Int(source->channels() / groups),
                     Int(result->channels() / groups),
                     axes[0],
                     axes[1]};
}

Correlation Correlation::AlongRows() const {
  if (x.kernel > 1 || y.kernel == 1 || x.stride > 1 || y.stride > 1 || x.pad != 0 || x.in != x.out)
    return *this;
  Correlation flat = *this;
  flat.y = {{}, 1, 1};
  flat.x = {{y.kernel, 1, y.pad * x.in, y.dilation * x.in}, y.in * x.in, y.out * x.in};
  return flat;
}

std::vector<AxisRun> Correlation::Phases(const Axis& axis) const {
  const int step = backward ? axis.stride : 1;
  std::vector<AxisRun> phases;
  for (int first = 0; first < Min(step, axis.out); ++first) {
    AxisRun phase{first, step, CeilDiv(axis.out - first, step), backward ? 1 : axis.stride};
    for (int tap = 0; tap < axis.kernel; ++tap) {
      const int reach = tap * axis.dilation - axis.pad;
      if (!backward) {
        phase.taps.push_back({tap, reach});
      } else if ((first - reach) % step == 0) {
        phase.taps.push_back({tap, (first - reach) / step});
      }
    }
    phases.push_back(std::move(phase));
  }
  return phases;
}

void Correlation::StageFilter(const float* w, int group, Range range, float* to) const {
  const int width = RoundUp(range.count, Lanes());
  const int64_t size = taps();
  w += group * size * inputs * outputs;
  Transpose block{.rows = range.count, .to = {to, width}, .pads = true};
  if (backward) {
    block.columns = taps();
    block.from = {w + range.first * size, size};
    block.repeats = inputs;
    block.repeat_stride = outputs * size;
  } else {
    block.columns = inputs * taps();
    block.from = ConstMatrix{w, inputs * size}.From(range.first, 0);
  }
  block.Run();
}

namespace {

// Fills one row of a SpaceToDepth's y.
void FillRow(const SpaceToDepth& op, int item, int row) {
  const Shape &strides = op.x->strides, &to_strides = op.y->strides;
  const int channels = Int(op.x->channels());
  const int block = op.block_width;
  const int width = Int(op.y->shape[3]);
  const int64_t step = block * strides[3], to_step = to_strides[3];
  float* const to = op.y->As() + item * to_strides[0] + row * to_strides[2];
  for (int64_t c = 0; c < (to_step == 1 ? op.y->channels() : 1); ++c) {
    std::fill_n(to + c * to_strides[1], width * to_step, 0.0F);
  }
  for (int cell = 0; cell < op.block_height * block; ++cell) {
    const int y = row * op.block_height + cell / block - op.top;
    const int shift = op.left - cell % block;
    const int first = CeilDiv(Max(shift, 0), block);
    const int count = Min(width, CeilDiv(Max(Int(op.x->shape[3]) + shift, 0), block)) - first;
    if (y < 0 || y >= op.x->shape[2] || count <= 0) continue;
    const float* from =
        op.x->As() + item * strides[0] + y * strides[2] + (first * block - shift) * strides[3];
    float* into = to + first * to_step + to_strides[1] * cell * channels;
    if (strides[1] == 1 && to_strides[1] == 1 && channels >= 8) {
      for (int i = 0; i < count; ++i) std::copy_n(from + i * step, channels, into + i * to_step);
      continue;
    }
    for (int c = 0; c < channels; ++c, from += strides[1], into += to_strides[1]) {
      if (step == 1 && to_step == 1) {
        std::copy_n(from, count, into);
      } else {
#pragma GCC unroll 4
        for (int i = 0; i < count; ++i) into[i * to_step] = from[i * step];
      }
    }
  }
}

}  // namespace

Kernel SpaceToDepthKernel(const SpaceToDepth& op) {
  return {[&op](const KernelContext& /*context*/) {
    const int height = Int(op.y->shape[2]);
    const auto cycles = static_cast<double>(op.y->channels() * op.y->shape[3]);
    ParallelRanges(op.y->items() * height, cycles, [&](Range range) {
      for (int i = range.first; i < range.end(); ++i) FillRow(op, i / height, i % height);
    });
  }};
}

PartialFilters::PartialFilters(const Correlation& c, int parts)
    : parts_(parts),
      groups_(c.groups),
      rows_(c.inputs * c.taps()),
      outputs_(c.outputs),
      pitch_(OddLines(c.outputs)),
      part_floats_(pitch_ * rows_ * groups_) {}

Matrix<float> PartialFilters::At(void* scratch, int part, int group) const {
  return {static_cast<float*>(scratch) + part * part_floats_ + pitch_ * group * rows_, pitch_};
}

void PartialFilters::Sum(void* scratch, float* dw) const {
  const Partition blocks = Partition::AtMost(rows_, 64, 16);
  const double cycles = 0.5 * parts_ * blocks.longest() * outputs_;
  ParallelRanges(int64_t{groups_} * blocks.parts(), cycles, [&](Range range) {
    for (int task = range.first; task < range.end(); ++task) {
      const int group = task / blocks.parts();
      const Range rows = blocks[task % blocks.parts()];
      float* sum = At(scratch, 0, group)[rows.first];
      for (int part = 1; part < parts_; ++part) {
        const float* term = At(scratch, part, group)[rows.first];
        for (int row = 0; row < rows.count; ++row) {
          for (int64_t i = row * pitch_; i < row * pitch_ + outputs_; ++i) sum[i] += term[i];
        }
      }
      const Matrix<float> filters{dw, rows_};
      Transpose{.rows = rows.count,
                .columns = outputs_,
                .from = {sum, pitch_},
                .to = filters.From(int64_t{group} * outputs_, rows.first)}
          .Run();
    }
  });
}

}  // namespace doppio::cpu
