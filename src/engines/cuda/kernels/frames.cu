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

  // Where channel 0 of a pixel is, in a frame that need not exist.
  template <class From>
  __device__ const From* Locate(Pixel at, int frame) const {
    return static_cast<const From*>(from.data) + at.item * item_stride + frame * frame_stride +
           at.across * pixel_stride;
  }
  __device__ bool Has(int frame) const { return static_cast<unsigned>(frame) < from_frames; }
};

// The elements that are read at once: a vector, or just one.
template <class T, int kRun>
struct alignas(kRun * sizeof(T)) Run {
  T of[kRun];

  __device__ static Run LoadOrZero(const T* address, bool is_there) {
    return is_there ? *reinterpret_cast<const Run*>(address) : Run{};
  }
};

template <class From, class T, int kRun>
__global__ void __launch_bounds__(kLoopThreads)
    StackKernel(const __grid_constant__ EpilogueParams view,
                const __grid_constant__ FramesProblem p) {
  constexpr int V = kLanes<T>, kRuns = V / kRun;
  const ChannelLoop<T, V, 0> loop(view);
  int shift[kRuns];       // From a window's place to the frame of each run's tap.
  int64_t offset[kRuns];  // The same in elements, and on to the run's channel.
  Each<kRuns, 1>([&](int k, int) {
    const int c = loop.channel + k, block = c / p.group_channels;
    const int channel = block / p.axis.kernel * p.group_channels + c % p.group_channels;
    shift[k] = block % p.axis.kernel * p.axis.dilation - p.axis.pad;
    offset[k] = shift[k] * p.frame_stride + channel * p.channel_stride;
    if (c >= view.channels) shift[k] = INT32_MIN;
  });
  struct Runs {
    Run<From, kRun> of[kRuns];
  };
  const auto fetch = [&](int row) {
    const Pixel at = p.frames.At(row);
    const int frame = at.down * p.axis.stride;
    const From* x = p.Locate<From>(at, frame);
    Runs runs;
    Each<kRuns, 1>([&](int k, int) {
      runs.of[k] = Run<From, kRun>::LoadOrZero(x + offset[k], p.Has(frame + shift[k]));
    });
    return runs;
  };
  loop.template Stream<4>(p.rows, fetch, [&](int row, const Runs& runs) {
    float v[V];
    Each<kRuns, kRun>([&](int k, int i) { v[k + i] = runs.of[k].of[i]; });
    Packet<T>::Of(v).Store(view.y.At<T>(row, loop.channel));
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
      const T* dy = p.Locate<T>(at, frame) + tap * p.group_channels;
      Each<kRuns, 1>([&](int k, int) {
        const auto run = Run<T, kRun>::LoadOrZero(dy + channel[k], p.Has(frame));
        Each<kRun, 1>([&](int i, int) { v[k + i] += static_cast<float>(run.of[i]); });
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
    if (stacks && moves_vectors) return StackKernel<T, T, kLanes<T>>;
    if (stacks)
      return source->type == DType::kFloat ? StackKernel<float, T, 1> : StackKernel<T, T, 1>;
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
