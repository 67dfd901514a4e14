// Softmax, its loss and gradient, and Rank, where each pixel has scores of its own.
//
// A few neighbouring threads share a pixel. They pass over its scores up to three times: for their
// maximum, for the sum of their exponentials, and for the results. Only the first pass reads
// memory, as L1 then has them. Channels-last scores are read in vectors, and plain ones singly.
#include <cfloat>

#include "engines/cuda/image_ops.h"
#include "engines/cuda/primitives/packet.cuh"
#include "engines/cuda/primitives/staging.h"

namespace doppio::cuda {
namespace {

constexpr int kThreads = 256;

struct ScoresProblem : Direction {
  ImageView x;
  Divisor pixels;  // Of an item.
  int rows;        // The pixels of all items.
  const float* labels = nullptr;
  IndexRule rule;
  Clock* clock = nullptr;
  ImageView y;                 // The probabilities, the gradient or the ranks.
  float2* partials = nullptr;  // Each block's loss, and its number of labels.
  const float *dy = nullptr, *divisor = nullptr;

  ScoresProblem(Value scores, Value result)
      : x(scores), pixels(scores->pixels()), rows(RowsOf(scores)), y(result) {}
  template <class T>
  ScoresProblem(Value scores, Value result, const T& op) : ScoresProblem(scores, result) {
    labels = DataOf(op.labels);
    rule = op.rule;
    clock = DataOf<Clock>(op.clock);
  }
};

template <class T, int V>
struct alignas(V * sizeof(T)) Run {
  T of[V];
};

// A thread's share of one pixel: V classes at a time, in turn with the other threads along x.
template <class T, int V>
class Scores {
 public:
  // A thread beyond the last pixel has no scores, but takes part in its warp's shuffles.
  __device__ Scores(const ScoresProblem& p, unsigned index)
      : is_real(index < p.rows), p_(p), classes_(is_real ? p.x.channels : 0) {
    item_ = row_ = is_real ? p.Nth(index, p.rows) : 0;
    pixel_ = p.pixels.Split(item_);
  }

  __device__ Position At(int c) const { return {item_, c, pixel_}; }
  __device__ float operator[](int c) const { return *Address<T>(p_.x, c); }

  // Negative if there is none to count.
  __device__ int Label() const {
    if (!is_real || p_.labels == nullptr) return -1;
    return p_.rule.Read(p_.labels[row_], classes_, *p_.clock);
  }

  // Calls visit(class, score).
  template <class Visit>
  __device__ void ForEach(const Visit& visit) const {
    for (int c = threadIdx.x * V; c < classes_; c += blockDim.x * V) {
      const Run<T, V> run = *Address<Run<T, V>>(p_.x, c);
      Each<V, 1>([&](int i, int) {
        if (c + i < classes_) visit(c + i, static_cast<float>(run.of[i]));
      });
    }
  }

  // y = make(class, score), where y is laid out like the scores.
  template <class Make>
  __device__ void Transform(const Make& make) const {
    for (int c = threadIdx.x * V; c < classes_; c += blockDim.x * V) {
      Run<T, V> run = *Address<Run<T, V>>(p_.x, c);
      Each<V, 1>([&](int i, int) { run.of[i] = make(c + i, static_cast<float>(run.of[i])); });
      *Address<Run<T, V>>(p_.y, c) = run;
    }
  }

  // Returns the function from a score to its probability.
  __device__ auto Softmax() const {
    float largest = -INFINITY, sum = 0;
    ForEach([&](int /*c*/, float score) { largest = Max(largest, score); });
    for (int distance = blockDim.x / 2; distance > 0; distance /= 2)
      largest = Max(largest, __shfl_xor_sync(kAllLanes, largest, distance));
    ForEach([&](int /*c*/, float score) { sum += Power(score - largest); });
    const float inverse = 1 / SumAcross(sum, blockDim.x);
    return [=](float score) { return Power(score - largest) * inverse; };
  }

  const bool is_real;

 private:
  // e^x. The GPU's quicker form errs by far less than a 16-bit score does.
  __device__ static float Power(float x) { return sizeof(T) == 2 ? __expf(x) : Exp(x); }

  template <class Pointee>
  __device__ Pointee* Address(const ImageView& image, int c) const {
    return reinterpret_cast<Pointee*>(static_cast<T*>(image.elements.data) + image.Offset(At(c)));
  }

  const ScoresProblem& p_;
  int classes_, row_, item_, pixel_;
};

// Calls visit(scores) for each pixel that this thread has a share of.
template <class T, int V, class Visit>
__device__ void ForEachPixel(const ScoresProblem& p, const Visit& visit) {
  AwaitEarlierKernels();
  for (unsigned first = blockIdx.x * blockDim.y; first < p.rows; first += gridDim.x * blockDim.y)
    visit(Scores<T, V>(p, first + threadIdx.y));
}

// The sum of each thread's pair, in thread 0.
__device__ float2 SumOverBlock(float2 own) {
  __shared__ float2 warps[kThreads / kWarp];
  const int thread = threadIdx.y * blockDim.x + threadIdx.x;
  own = {SumAcross(own.x), SumAcross(own.y)};
  if (thread % kWarp == 0) warps[thread / kWarp] = own;
  __syncthreads();
  own = thread < kThreads / kWarp ? warps[thread] : float2{};
  return {SumAcross(own.x), SumAcross(own.y)};
}

// Stores the probabilities if there is a y, and the block's loss if there are labels.
template <class T, int V>
__global__ void __launch_bounds__(kThreads) SoftmaxKernel(const __grid_constant__ ScoresProblem p) {
  float2 loss{};
  ForEachPixel<T, V>(p, [&](const Scores<T, V>& scores) {
    const int label = scores.Label();
    const auto probability = scores.Softmax();
    if (p.y.present()) {
      float* y = static_cast<float*>(p.y.elements.data) + p.y.Offset(scores.At(0));
      scores.ForEach([&](int c, float score) { y[c * p.y.channel_stride] = probability(score); });
    }
    if (label >= 0 && threadIdx.x == 0)
      loss = {loss.x - Log(Max(probability(scores[label]), FLT_MIN)), loss.y + 1};
  });
  if (p.labels == nullptr) return;
  loss = SumOverBlock(loss);
  if (threadIdx.x == 0 && threadIdx.y == 0) p.partials[blockIdx.x] = loss;
}

// One block.
__global__ void __launch_bounds__(kThreads)
    LossKernel(const float2* partials, int count, float fixed_divisor, float* loss,
               float* divisor) {
  AwaitEarlierKernels();
  float2 total{};
  for (int i = threadIdx.x; i < count; i += kThreads)
    total = {total.x + partials[i].x, total.y + partials[i].y};
  total = SumOverBlock(total);
  if (threadIdx.x != 0) return;
  *divisor = fixed_divisor > 0 ? fixed_divisor : Max(total.y, 1.0F);
  *loss = total.x / *divisor;
}

template <class T, int V>
__global__ void __launch_bounds__(kThreads)
    LossGradKernel(const __grid_constant__ ScoresProblem p) {
  ForEachPixel<T, V>(p, [&](const Scores<T, V>& scores) {
    const int label = scores.Label();
    const float weight = *p.dy / *p.divisor;
    const auto probability = scores.Softmax();
    scores.Transform([&](int c, float score) {
      return label < 0 ? 0 : (probability(score) - (c == label ? 1.0F : 0.0F)) * weight;
    });
  });
}

// A NaN is the worst of scores.
template <class T, int V>
__global__ void __launch_bounds__(kThreads) RankKernel(const __grid_constant__ ScoresProblem p) {
  ForEachPixel<T, V>(p, [&](const Scores<T, V>& scores) {
    const int label = scores.Label();
    const float own = fmaxf(scores[Max(label, 0)], -INFINITY);
    int before = 0;
    scores.ForEach([&](int c, float score) {
      const float other = fmaxf(score, -INFINITY);
      before += other > own || (other == own && c > label) ? 1 : 0;
    });
    before = SumAcross(before, blockDim.x);
    if (scores.is_real && threadIdx.x == 0)
      p.y.Set(scores.At(0), label < 0 ? 0 : static_cast<float>(before + 1));
  });
}

template <class T, int V>
struct Reading {};

// A kernel for some scores, and its grid.
struct Launcher {
  void (*kernel)(ScoresProblem);
  Grid grid;

  // choose(Reading<T, V>) gives the kernel.
  template <class Choose>
  Launcher(Value scores, Role role, const Choose& choose) {
    const bool has_vectors = role == Role::kImage;
    kernel = has_vectors ? WithType(scores->type,
                                    [&]<class T>(T) { return choose(Reading<T, kLanes<T>>{}); })
                         : choose(Reading<float, 1>{});
    // A thread has about four reads. But with enough pixels to fill the GPU a warp keeps eight,
    // since eight floats of a plain tensor are the least that memory moves.
    const int resident = ResidentBlocks(kernel, kThreads, 0);
    const int64_t reads = CeilDiv(scores->channels(), has_vectors ? VectorLanes(scores->type) : 1);
    const int64_t most = RowsOf(scores) > resident * kThreads / kWarp ? kWarp / 8 : kWarp;
    const unsigned lanes = std::bit_ceil<unsigned>(Min(CeilDiv(reads, 4), most));
    const unsigned rows = kThreads / lanes;
    grid = {Min<unsigned>(CeilDiv<unsigned>(RowsOf(scores), rows), resident), {lanes, rows}};
  }

  void operator()(const KernelContext& context, const ScoresProblem& p) const {
    Launch(kernel, grid, context, p);
  }
};

Launcher SoftmaxLauncher(Value scores, Role role) {
  return {scores, role, []<class T, int V>(Reading<T, V>) { return &SoftmaxKernel<T, V>; }};
}

Kernel MakeSoftmax(const AtEachPixel<Softmax>& each) {
  const Launcher launch = SoftmaxLauncher(each.op.x, each.role);
  return {[=, &op = each.op](const KernelContext& context) { launch(context, {op.x, op.y}); }};
}

Kernel MakeLoss(const AtEachPixel<SoftmaxLoss>& each) {
  const Launcher launch = SoftmaxLauncher(each.op.x, each.role);
  const auto blocks = static_cast<int>(launch.grid.blocks.x);
  const auto run = [=, &op = each.op](const KernelContext& context) {
    ScoresProblem p(op.x, op.p, op);
    p.partials = static_cast<float2*>(context.scratch);
    launch(context, p);
    Launch(LossKernel, {1, kThreads}, context, p.partials, blocks, op.fixed_divisor,
           DataOf(op.loss), DataOf(op.divisor));
  };
  return {run, sizeof(float2) * blocks};
}

Kernel MakeLossGrad(const AtEachPixel<SoftmaxLossGrad>& each) {
  const Launcher launch(each.op.p, each.role,
                        []<class T, int V>(Reading<T, V>) { return &LossGradKernel<T, V>; });
  const auto run = [=, &op = each.op](const KernelContext& context) {
    ScoresProblem p(op.p, op.dx, op);
    p.dy = DataOf(op.dy);
    p.divisor = DataOf(op.divisor);
    launch(context, p);
  };
  return {run, 0, each.op.p};
}

Kernel MakeRank(const AtEachPixel<Rank>& each) {
  const Launcher launch(each.op.x, each.role,
                        []<class T, int V>(Reading<T, V>) { return &RankKernel<T, V>; });
  return {[=, &op = each.op](const KernelContext& context) { launch(context, {op.x, op.y, op}); }};
}

}  // namespace

Implementations PixelScoresKernels() {
  return {ImplementStaged<AtEachPixel<Softmax>>("cuda pixel softmax", MakeSoftmax),
          ImplementStaged<AtEachPixel<SoftmaxLoss>>("cuda pixel softmax loss", MakeLoss),
          ImplementStaged<AtEachPixel<SoftmaxLossGrad>>("cuda pixel softmax loss gradient",
                                                        MakeLossGrad),
          ImplementStaged<AtEachPixel<Rank>>("cuda pixel rank", MakeRank)};
}

}  // namespace doppio::cuda
