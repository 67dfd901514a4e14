// Map, Copy and Random on their own, and the epilogue of a product by cuBLAS. Memory bounds them
// all, so a thread takes a run of neighbouring elements, which it can load or store at once.
// Element-wise ops that follow one another are run by chain.cu instead.
#include "engines/cuda/primitives/packet.cuh"

namespace doppio::cuda {
namespace {

constexpr int kLongRun = 8;  // Only copies are compiled for shorter runs too.

template <int V>
__device__ void LoadRun(const Elements& from, int64_t offset, float (&v)[V]) {
  const auto load = [&]<class T>(T) {
    const auto packet = Packet<T, V>::Load(static_cast<const T*>(from.data) + offset);
#pragma unroll
    for (int i = 0; i < V; ++i) v[i] = packet[i];
  };
  if (from.type == DType::kFloat) return load(float{});
  return from.type == DType::kHalf ? load(__half{}) : load(__nv_bfloat16{});
}

template <int V>
__device__ void StoreRun(const Elements& to, int64_t offset, const float (&v)[V]) {
  const auto store = [&]<class T>(T) {
    Packet<T, V>::Of(v).Store(static_cast<T*>(to.data) + offset);
  };
  if (to.type == DType::kFloat) return store(float{});
  return to.type == DType::kHalf ? store(__half{}) : store(__nv_bfloat16{});
}

// A Map over a LoopNest of up to three axes. Along the last, which is counted in runs, each tensor
// is contiguous or broadcast.
template <int kRun>
struct RunMap {
  static constexpr int kRank = 3;
  Function f;
  Elements tensors[LoopNest::kTensors];  // The result, then the operands.
  Divisor size[kRank];
  int64_t stride[LoopNest::kTensors][kRank];

  __device__ void operator()(int run) const {
    const int inner = size[2].Split(run) * kRun, middle = size[1].Split(run);
    const auto offset = [&](int t) {
      return run * stride[t][0] + middle * stride[t][1] + inner * stride[t][2];
    };
    constexpr int kInputs = kRun == kLongRun ? 3 : 1;
    float x[kInputs][kRun] = {};
#pragma unroll
    for (int k = 0; k < kInputs; ++k) {
      if (tensors[k + 1].data == nullptr) continue;
      if (stride[k + 1][2] != 0) {
        LoadRun(tensors[k + 1], offset(k + 1), x[k]);
      } else {
        const float value = tensors[k + 1].Get(offset(k + 1));
        for (float& each : x[k]) each = value;
      }
    }
    if constexpr (kRun == kLongRun) {
      f.Visit([&](const auto& functor) {
#pragma unroll
        for (int i = 0; i < kRun; ++i)
          x[0][i] = f.scale * fn::Apply(functor, x[0][i], x[1][i], x[2][i]);
      });
    }
    StoreRun(tensors[0], offset(0), x[0]);
  }
};

bool IsFloating(Value value) { return value->type != DType::kByte && value->type != DType::kInt; }

template <int kRun>
std::optional<Kernel> MakeMap(const Map& op) {
  const std::array<Value, LoopNest::kTensors> tensors{op.y, op.x[0], op.x[1], op.x[2]};
  const LoopNest nest(op.y->shape, {op.y, op.x[0], op.x[1], op.x[2]});
  const int last = nest.rank - 1, missing = RunMap<kRun>::kRank - nest.rank;
  if (missing < 0 || nest.size[last] % kRun != 0) return std::nullopt;
  RunMap<kRun> map{op.f};
  for (int t = 0; t < LoopNest::kTensors; ++t) {
    if (tensors[t] == nullptr) continue;
    int64_t offsets = tensors[t]->RootOffset();
    for (int axis = 0; axis < nest.rank; ++axis) {
      map.size[missing + axis] = Divisor(nest.size[axis] / (axis == last ? kRun : 1));
      map.stride[t][missing + axis] = nest.stride[t][axis];
      if (axis < last) offsets |= nest.stride[t][axis];
    }
    const int64_t step = nest.stride[t][last];
    const bool whole = step == 1 && offsets % Min(kRun, VectorLanes(tensors[t]->type)) == 0;
    if (!IsFloating(tensors[t]) || (!whole && step != 0)) return std::nullopt;
  }
  const auto run = [=, runs = nest.count() / kRun](const KernelContext& context) {
    RunMap<kRun> placed = map;
    for (int t = 0; t < LoopNest::kTensors; ++t) placed.tensors[t] = Elements(tensors[t]);
    ForEach(context, runs, placed);
  };
  return Kernel{run};
}

constexpr int kTurnThreads = 256, kTurnBits = 11;

// Copies between plain and channels-last. A block moves 2^kTurnBits values of one item through
// shared memory, so that both its reads and its writes are contiguous. They are a rectangle of
// 2^channel_bits channels by as many pixels as that leaves.
template <class From, class To>
__global__ void __launch_bounds__(kTurnThreads)
    TransposeKernel(ImageView x, ImageView y, Plane rectangles, int channel_bits) {
  constexpr int kOwn = (1 << kTurnBits) / kTurnThreads, kMostChannels = 256;
  __shared__ float cells[(1 << kTurnBits) + kMostChannels];
  const int pixel_bits = kTurnBits - channel_bits;
  const Pixel at = rectangles.At(blockIdx.x);
  const auto visit = [&](const ImageView& image, const auto& use) {
    const bool by_channel = image.channel_stride == 1;
    const int bits = by_channel ? channel_bits : pixel_bits;
    Each<kOwn, 1>([&](int i, int) {
      const int n = i * kTurnThreads + threadIdx.x, along = n & ((1 << bits) - 1),
                other = n >> bits;
      const int c = by_channel ? along : other, pixel = by_channel ? other : along;
      const Position place{at.item, (at.down << channel_bits) + c,
                           (at.across << pixel_bits) + pixel};
      if (place.channel < x.channels && place.pixel < x.pixels)
        use(image.Offset(place), cells[(c << pixel_bits) + c + pixel]);
    });
  };
  AwaitEarlierKernels();
  visit(x, [&](int64_t offset, float& cell) {
    cell = static_cast<float>(static_cast<const From*>(x.elements.data)[offset]);
  });
  __syncthreads();
  visit(y, [&](int64_t offset, float& cell) {
    static_cast<To*>(y.elements.data)[offset] = static_cast<To>(cell);
  });
}

std::optional<Kernel> MakeTurn(const Copy& op) {
  constexpr int kLeastItem = 256, kSquareBits = 6, kLeastPixelBits = 3;
  const auto turns = [](Value from, Value to) {
    return from->IsDense(Layout::kPlain) && to->IsChannelsLast();
  };
  const int64_t channels = op.x->channels(), pixels = op.x->pixels();
  if (op.x->shape != op.y->shape || !IsFloating(op.x) || !IsFloating(op.y) ||
      channels * pixels < kLeastItem || pixels == 1 || !(turns(op.x, op.y) || turns(op.y, op.x)))
    return std::nullopt;
  const auto bits_of = [](int64_t size) {
    return static_cast<int>(std::bit_width<uint64_t>(size - 1));
  };
  const int channel_bits =
      Min(bits_of(channels), Max(kSquareBits, kTurnBits - Max(bits_of(pixels), kLeastPixelBits)));
  const Plane rectangles(CeilDiv(channels, 1 << channel_bits),
                         CeilDiv(pixels, 1 << (kTurnBits - channel_bits)));
  const dim3 blocks(op.x->items() * rectangles.height.value * rectangles.width.value);
  const auto kernel = WithType(op.x->type, [&]<class From>(From) {
    return WithType(op.y->type, []<class To>(To) { return TransposeKernel<From, To>; });
  });
  return Kernel{[=, &op](const KernelContext& context) {
    Launch(kernel, {blocks, kTurnThreads}, context, ImageView(op.x), ImageView(op.y), rectangles,
           channel_bits);
  }};
}

struct RandomRuns {
  const Clock* clock;
  Distribution distribution;
  uint32_t stream;
  Elements y;
  int64_t count;
  Divisor channels;
  int64_t pitch;
  bool has_runs;  // Whether y is dense and aligned.

  __device__ void operator()(int run) const {
    float v[kLongRun];
#pragma unroll
    for (int quad = 0; quad < kLongRun / 4; ++quad) {
      const RandomWords words =
          Random::Words(clock->seed, clock->pass, stream, run * (kLongRun / 4) + quad);
#pragma unroll
      for (int i = 0; i < 4; ++i) v[4 * quad + i] = distribution.Draw(words, i);
    }
    const int64_t first = int64_t{run} * kLongRun;
    if (has_runs && first + kLongRun <= count) return StoreRun(y, first, v);
#pragma unroll
    for (int i = 0; i < kLongRun; ++i) {
      int row = static_cast<int>(first) + i;
      const int c = channels.Split(row);
      if (first + i < count) y.Set(row * pitch + c, v[i]);
    }
  }
};

std::optional<Kernel> MakeRandom(const Random& op) {
  if (!op.y->IsChannelsLast()) return std::nullopt;
  const bool has_runs = op.y->IsDense(Layout::kChannelsLast) && op.y->RootOffset() % kLongRun == 0;
  return Kernel{[=, &op](const KernelContext& context) {
    ForEach(context, CeilDiv(op.y->count(), kLongRun),
            RandomRuns{op.clock->As<Clock>(), op.distribution, op.stream, Elements(op.y),
                       op.y->count(), Divisor(op.y->channels()), op.y->pitch(), has_runs});
  }};
}

}  // namespace

std::optional<Kernel> FastCopy(const Copy& op) {
  for (const auto make : {MakeMap<kLongRun>, MakeMap<4>, MakeMap<2>}) {
    if (std::optional<Kernel> kernel = make({fn::Identity{}, {op.x}, op.y})) return kernel;
  }
  return MakeTurn(op);
}

void ApplyEpilogue(const KernelContext& context, const float* result, int64_t pitch,
                   const Epilogue& epilogue, Value y) {
  constexpr int kRun = kLanes<float>;
  const Divisor row_runs(CeilDiv(y->channels(), kRun));
  const bool has_runs = (y->channels() | y->RootOffset()) % kRun == 0;
  const EpilogueView view(epilogue);
  const ImageView to(y);
  ForEach(context, y->items() * row_runs.value, [=] __device__(int row) {
    const int first = row_runs.Split(row) * kRun;
    const auto results = Packet<float>::Load(result + row * pitch + first);
    float v[kRun];
    Each<kRun, 1>([&](int i, int) {
      v[i] = view.Apply(results[i], {row, Min(first + i, to.channels - 1), 0});
    });
    if (has_runs) return StoreRun(to.elements, to.Offset({row, first, 0}), v);
    Each<kRun, 1>([&](int i, int) {
      if (first + i < to.channels) to.Set({row, first + i, 0}, v[i]);
    });
  });
}

void FillWithNoise(const KernelContext& context, Value tensor) {
  const Elements elements(tensor);
  ForEach(context, static_cast<int64_t>(tensor->ExtentBytes()) / SizeOf(tensor->type),
          [=] __device__(int i) { elements.Set(i, UnitInterval(i * 0x9E3779B9U) - 0.25F); });
}

Implementations ElementwiseKernels() {
  return {Implement<Map>("cuda map", MakeMap<kLongRun>), Implement<Copy>("cuda copy", FastCopy),
          Implement<Random>("cuda random", MakeRandom)};
}

}  // namespace doppio::cuda
