// StackFrames and its gradient. A thread keeps one vector of the result's channels. Where a group's
// channels are whole vectors it moves them as such, and otherwise it gathers them one by one.
#include "engines/cuda/image_ops.h"
#include "engines/cuda/primitives/channel_loop.cuh"
#include "engines/cuda/primitives/staging.h"

namespace doppio::cuda {
namespace {

struct FramesProblem {
  WindowAxis axis;
  Divisor stride;
  int group_channels;  // Before they are stacked.
  // The result's pixels, as rows of frames.
  Plane frames;
  int rows;
  // What is read, with its strides in elements.
  Elements from;
  int from_frames;
  int64_t item_stride, frame_stride, pixel_stride, channel_stride;

  FramesProblem(const FrameWindow& window, Value source, Value result, bool stacks)
      : axis(window.axis),
        stride(window.axis.stride),
        group_channels(static_cast<int>((stacks ? source : result)->channels()) / window.groups),
        frames(stacks ? window.outputs : window.inputs, (stacks ? result : source)->pixels()),
        rows(RowsOf(result)),
        from(source),
        from_frames(stacks ? window.inputs : window.outputs) {
    const bool is_plain = !source->IsChannelsLast();
    pixel_stride = is_plain ? 1 : source->pitch();
    channel_stride = is_plain ? source->pixels() : 1;
    frame_stride = frames.width.value * pixel_stride;
    item_stride = from_frames * frame_stride * (is_plain ? source->channels() : 1);
  }

  // Adds kRun channels from c on, of another frame at the same pixel, unless there is no such.
  template <class T, int kRun>
  __device__ void Add(Pixel at, int frame, int c, float* v) const {
    if (static_cast<unsigned>(frame) >= from_frames) return;
    const int64_t offset = at.item * item_stride + frame * frame_stride + at.across * pixel_stride +
                           c * channel_stride;
    if constexpr (kRun == 1) {
      v[0] += from.Get(offset);
    } else {
      const auto packet = Packet<T>::Load(static_cast<const T*>(from.data) + offset);
      Each<kRun, 1>([&](int i, int) { v[i] += packet[i]; });
    }
  }
};

template <class T, int kRun>
__global__ void __launch_bounds__(kLoopThreads)
    StackKernel(const __grid_constant__ EpilogueParams view,
                const __grid_constant__ FramesProblem p) {
  constexpr int V = kLanes<T>, kRuns = V / kRun;
  const ChannelLoop<T, V, 0> loop(view);
  int shift[kRuns], channel[kRuns];  // From a window's place to its tap's frame, and x's channel.
  Each<kRuns, 1>([&](int k, int) {
    const int c = loop.channel + k, block = c / p.group_channels;
    shift[k] = block % p.axis.kernel * p.axis.dilation - p.axis.pad;
    channel[k] = block / p.axis.kernel * p.group_channels + c % p.group_channels;
    if (c >= view.channels) shift[k] = INT32_MIN;
  });
  struct Values {
    float of[V];
  };
  const auto fetch = [&](int row) {
    const Pixel at = p.frames.At(row);
    Values v = {};
    Each<kRuns, 1>([&](int k, int) {
      p.Add<T, kRun>(at, at.down * p.axis.stride + shift[k], channel[k], v.of + k);
    });
    return v;
  };
  loop.template Stream<kRun == 1 ? 2 : 4>(p.rows, fetch, [&](int row, const Values& v) {
    Packet<T>::Of(v.of).Store(view.y.At<T>(row, loop.channel));
  });
}

template <class T, int kRun>
__global__ void __launch_bounds__(kLoopThreads)
    StackGradKernel(const __grid_constant__ EpilogueParams view,
                    const __grid_constant__ FramesProblem p) {
  constexpr int V = kLanes<T>, kRuns = V / kRun;
  const ChannelLoop<T, V, 0> loop(view);
  int channel[kRuns];  // In dy, at tap 0.
  Each<kRuns, 1>([&](int k, int) {
    const int c = Min(loop.channel + k, view.channels - 1);
    channel[k] = c + c / p.group_channels * (p.axis.kernel - 1) * p.group_channels;
  });
  loop.Walk(p.rows, [&](int row) {
    const Pixel at = p.frames.At(row);
    float v[V] = {};
#pragma unroll 3
    for (int tap = 0; tap < p.axis.kernel; ++tap) {
      int frame = at.down + p.axis.pad - tap * p.axis.dilation;
      if (frame < 0 || p.stride.Split(frame) != 0) frame = -1;
      Each<kRuns, 1>([&](int k, int) {
        p.Add<T, kRun>(at, frame, channel[k] + tap * p.group_channels, v + k);
      });
    }
    Packet<T>::Of(v).Store(view.y.At<T>(row, loop.channel));
  });
}

Kernel MakeFrames(const FrameWindow& window, Value source, Value result, bool stacks) {
  const int lanes = VectorLanes(result->type);
  const bool moves_vectors = (stacks ? source : result)->channels() / window.groups % lanes == 0 &&
                             source->type == result->type &&
                             HasVectors(source, Access::kRead, lanes);
  const auto kernel = WithType(result->type, [&]<class T>(T) {
    if (stacks) return moves_vectors ? StackKernel<T, kLanes<T>> : StackKernel<T, 1>;
    return moves_vectors ? StackGradKernel<T, kLanes<T>> : StackGradKernel<T, 1>;
  });
  const Grid grid = ChannelLoopGrid(kernel, RowsOf(result), VectorsOf(result), 2);
  return {[=](const KernelContext& context) {
    Launch(kernel, grid, context, EpilogueParams(result, {}), {window, source, result, stacks});
  }};
}

}  // namespace

Implementations FramesKernels() {
  const auto stack = [](const StackFrames& op) { return MakeFrames(op.window, op.x, op.y, true); };
  const auto gradient = [](const StackFramesGrad& op) {
    return MakeFrames(op.window, op.dy, op.dx, false);
  };
  return {ImplementStaged<StackFrames>("cuda stack frames", stack),
          ImplementStaged<StackFramesGrad>("cuda stack frames gradient", gradient)};
}

}  // namespace doppio::cuda
