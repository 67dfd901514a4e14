#include "engines/cpu/drivers/frames.h"

namespace doppio::cpu {
namespace {

// Calls visit(item, frame, pixels) on blocks of `frames` frames for each item. A block of the stack
// fits the first-level cache, and a task has the same pixels of successive frames, which share
// data.
template <class T, class Visit>
void ForBlocks(const T& op, int frames, const Visit& visit) {
  constexpr int kBlockFloats = 4096;
  const int64_t channels = op.stacked->channels();
  const Partition blocks = Partition::AtMost(op.stacked->pixels(), kBlockFloats / channels);
  const int64_t count = op.volume->items() * blocks.parts() * frames;
  ParallelRanges(count, static_cast<double>(channels * blocks.longest()), [&](Range tasks) {
    for (int task = tasks.first; task < tasks.end(); ++task) {
      const int block = task / frames;
      visit(block / blocks.parts(), task % frames, blocks[block % blocks.parts()]);
    }
  });
}

// Calls visit(the number of taps), as a constant if it is 2 or 3, so that loops unroll.
template <class Visit>
void WithTaps(int taps, const Visit& visit) {
  if (taps == 2) return visit(std::integral_constant<int, 2>());
  taps == 3 ? visit(std::integral_constant<int, 3>()) : visit(taps);
}

Kernel StackKernel(const StackFrames& op) {
  return {[&op](const KernelContext& /*context*/) {
    const ImageView x(op.volume);
    const int inputs = Int(op.volume->shape[2]), pixels = Int(op.stacked->pixels());
    const int outputs = Int(op.stacked->items()) / x.items;
    const WindowAxis axis = op.axis;
    ForBlocks(op, outputs, [&](int item, int output, Range block) {
      const Matrix<float> to =
          MatrixOf(op.stacked).From((int64_t{item} * outputs + output) * pixels + block.first, 0);
      // The taps [first, end) meet real frames.
      const int start = output * axis.stride - axis.pad;
      const int first = CeilDiv(Max(-start, 0), axis.dilation);
      const int end = Min(CeilDiv(Max(inputs - start, 0), axis.dilation), axis.kernel);
      for (int i = 0; end - first < axis.kernel && i < block.count; ++i)
        std::fill_n(to[i], op.stacked->channels(), 0.0F);
      if (first >= end) return;
      const int frame = start + first * axis.dilation;
      const float* from = op.volume->As() + x.Offset({item, 0, frame * pixels + block.first});
      const int64_t tap_stride = x.pixel_stride * pixels * axis.dilation;
      WithTaps(end - first, [=](auto taps) {
        for (int i = 0; i < block.count; ++i) {
          const float* source = from + i * x.pixel_stride;
          float* target = to[i] + first;
          for (int c = 0; c < x.channels; ++c, source += x.channel_stride, target += axis.kernel) {
            for (int tap = 0; tap < taps; ++tap) target[tap] = source[tap * tap_stride];
          }
        }
      });
    });
  }};
}

Kernel UnstackKernel(const UnstackFrames& op) {
  return {[&op](const KernelContext& /*context*/) {
    const int inputs = Int(op.volume->shape[2]), pixels = Int(op.stacked->pixels());
    const int outputs = Int(op.stacked->items() / op.volume->items());
    const int64_t channels = op.volume->channels();
    const WindowAxis axis = op.axis;
    ForBlocks(op, inputs, [&](int64_t item, int frame, Range block) {
      const Matrix<float> to =
          MatrixOf(op.volume).From((item * inputs + frame) * pixels + block.first, 0);
      for (int i = 0; i < block.count; ++i) std::fill_n(to[i], channels, 0.0F);
      for (int tap = 0; tap < axis.kernel; ++tap) {
        const int reach = frame + axis.pad - tap * axis.dilation, output = reach / axis.stride;
        if (reach < 0 || reach % axis.stride != 0 || output >= outputs) continue;
        const ConstMatrix from =
            ConstMatrixOf(op.stacked).From((item * outputs + output) * pixels + block.first, tap);
        WithTaps(axis.kernel, [&](auto taps) {
          for (int i = 0; i < block.count; ++i) {
            for (int64_t c = 0; c < channels; ++c) to[i][c] += from[i][c * taps];
          }
        });
      }
    });
  }};
}

}  // namespace

Implementations FrameImplementations() {
  return {Implement<StackFrames>("stack frames", StackKernel),
          Implement<UnstackFrames>("unstack frames", UnstackKernel)};
}

}  // namespace doppio::cpu
