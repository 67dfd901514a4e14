// The convolution kernel for problems too small to fill the GPU, as at batch 1. Their time is the
// latency of a long chain of loads, so this kernel shortens the chain. A block has one small tile,
// and its warps split the depth between them. Each loads both operands straight to registers, with
// all of its loads in flight at once. The warps' sums are then added in shared memory.
#include "engines/cuda/conv/conv_tile.cuh"
#include "engines/cuda/primitives/staging.h"

namespace doppio::cuda {
namespace {

constexpr int kMostWarps = 16, V = 4;

// A slice is four chunks of the depth, one for each lane of a row. Registers hold this many.
DOPPIO_INLINE constexpr int SlicesAtOnce(int rows, int columns) { return 128 / (rows + columns); }

template <class T, int kRows, int kColumns>
class SmallProduct {
 public:
  static constexpr int kSlices = SlicesAtOnce(kRows, kColumns);

  __device__ SmallProduct(const ConvProblem& p, const TilePlace& place)
      : p_(p),
        x_(p.x.At<T>(0, place.group * p.group_inputs)),
        chunk_(threadIdx.y * 4 + threadIdx.x % 4) {
    const int g = threadIdx.x / 4;
    Each<kRows / 8, 1>([&](int r, int) {
      const Pixel at = p.results.At(Min(place.row_block * kRows + 8 * r + g, p.pixels - 1));
      down_[r] = at.down * p.down.stride + p.down.start;
      across_[r] = at.across * p.across.stride + p.across.start;
      origin_[r] = p.input.Row(at.item, down_[r], across_[r]);
    });
    Each<kColumns / 8, 1>(
        [&](int j, int) { filters_[j] = Min(place.first + 8 * j + g, place.end - 1); });
  }

  __device__ bool has_more() const {
    return chunk_ - static_cast<int>(threadIdx.x % 4) < p_.chunks;
  }

  __device__ void LoadFilters() {
    Each<kSlices, kColumns / 8>([&](int s, int j) {
      w_[s][j] = {};
      if (Chunk(s) < p_.chunks) w_[s][j] = p_.w.Load<T>(filters_[j], Chunk(s) * kLanes<T>);
    });
  }

  __device__ void Multiply(float (&d)[kRows / 16][kColumns / 2]) {
    Packet<T> x[kSlices][kRows / 8] = {};
    Each<kSlices, 1>([&](int s, int) {
      int tap = Chunk(s);
      const int vector = p_.tap_chunks.Split(tap), across = p_.row_taps.Split(tap) * p_.across.step;
      const int down = Chunk(s) < p_.chunks ? tap * p_.down.step : INT32_MIN / 2;
      const int shift = tap * p_.down.step * p_.input.width.value + across;
      Each<kRows / 8, 1>([&](int r, int) {
        const std::byte* from =
            OffsetBy(x_ + vector * kVectorBytes, origin_[r] + shift, p_.x.pitch);
        if (p_.input.Has(down_[r] + down, across_[r] + across)) x[s][r] = Packet<T>::Load(from);
      });
    });
    Each<2 * kSlices, kRows / 16>([&](int n, int m) {
      const int s = n / 2, k = n % 2 * 2;
      uint32_t a[4];
      Each<4, 1>([&](int i, int) {
        a[i] = x[s][2 * m + i % 2].word[k + i / 2];
        if (std::is_same_v<T, float>) a[i] = RoundToTf32(a[i]);
      });
      Each<kColumns / 8, 1>(
          [&](int j, int) { Mma<T>(d[m] + 4 * j, a, w_[s][j].word[k], w_[s][j].word[k + 1]); });
    });
    chunk_ = Chunk(kSlices);
  }

 private:
  __device__ int Chunk(int slice) const { return chunk_ + slice * 4 * blockDim.y; }

  const ConvProblem& p_;
  const std::byte* x_;
  int chunk_;
  int origin_[kRows / 8], down_[kRows / 8], across_[kRows / 8], filters_[kColumns / 8];
  Packet<T> w_[kSlices][kColumns / 8];
};

// Eight more floats in a row keep a warp's stores out of each other's banks.
DOPPIO_INLINE constexpr int PartFloats(int rows, int columns) { return rows * (columns + 8); }

template <class T, int kRows, int kColumns>
__global__ void __launch_bounds__(kMostWarps* kWarp, 1)
    SmallConvKernel(const __grid_constant__ ConvProblem p,
                    const __grid_constant__ EpilogueParams view, bool reads_early) {
  constexpr int kPart = PartFloats(kRows, kColumns), kPitch = kPart / kRows;
  extern __shared__ __align__(1024) std::byte shared[];
  float* table = reinterpret_cast<float*>(shared);
  float* parts = table + kColumns;
  const TilePlace place(p, kColumns);
  const int thread = threadIdx.y * kWarp + threadIdx.x;
  const int row = thread / (kColumns / V), column = thread % (kColumns / V) * V;
  const int pixel = place.row_block * kRows + row, c = place.first + column;
  const bool stores = row < kRows && pixel < p.pixels && c < place.end;
  const EpilogueWriter<T, V, kWithoutStats | kFunctor | kSlope> epilogue(view, table, place.first,
                                                                         kColumns);
  SmallProduct<T, kRows, kColumns> product(p, place);
  if (!reads_early) AwaitEarlierKernels();
  product.LoadFilters();
  epilogue.FillTable(thread, blockDim.y * kWarp);
  if (reads_early) AwaitEarlierKernels();
  const auto inputs = epilogue.Fetch(stores ? pixel : 0, stores ? c : place.first);
  float d[kRows / 16][kColumns / 2] = {};
#pragma unroll 1
  for (product.Multiply(d); product.has_more(); product.Multiply(d)) product.LoadFilters();

  float* own = parts + threadIdx.y * kPart + threadIdx.x / 4 * kPitch + threadIdx.x % 4 * 2;
  Each<kRows / 8, kColumns / 8>([&](int r, int j) {
    const float* pair = d[r / 2] + 4 * j + r % 2 * 2;
    *reinterpret_cast<float2*>(own + 8 * r * kPitch + 8 * j) = {pair[0], pair[1]};
  });
  __syncthreads();
  if (!stores) return;
  float v[V] = {};
#pragma unroll 4
  for (int warp = 0; warp < blockDim.y; ++warp) {
    const auto part = Packet<float>::Load(parts + warp * kPart + row * kPitch + column);
    for (int i = 0; i < V; ++i) v[i] += part[i];
  }
  epilogue.Apply(v, inputs, pixel, c);
}

struct Choice {
  void (*kernel)(ConvProblem, EpilogueParams, bool);
  int rows, columns, warps;
};

// A thread finishes at most one packet.
template <class T, int kRows, int kColumns>
void AddChoices(std::vector<Choice>& choices) {
  for (int warps = kRows * kColumns / (V * kWarp); warps <= kMostWarps; warps *= 2)
    choices.push_back({SmallConvKernel<T, kRows, kColumns>, kRows, kColumns, warps});
}

std::vector<Choice> ChoicesFor(DType type) {
  return WithType(type, []<class T>(T) {
    std::vector<Choice> choices;
    AddChoices<T, 16, 16>(choices);
    AddChoices<T, 16, 32>(choices);
    AddChoices<T, 32, 16>(choices);
    AddChoices<T, 32, 32>(choices);
    return choices;
  });
}

std::optional<Kernel> MakeSmallConv(const PackedConv& op, const Choice& choice) {
  constexpr int64_t kMostMultiplies = 1 << 29;
  ConvProblem p = PhasesOf(op)[0];
  if (!p.is_direct || op.NeedsPatches() || !op.stats.empty() ||
      p.group_inputs != op.w->channels() || op.y->count() * op.w->shape.Count(1) > kMostMultiplies)
    return std::nullopt;
  p.SetTiles(choice.rows, choice.columns, op.groups, INT32_MAX);
  const int floats = choice.columns + choice.warps * PartFloats(choice.rows, choice.columns);
  const Grid grid{p.blocks(), dim3(kWarp, choice.warps), floats * static_cast<int>(sizeof(float))};
  if (ResidentBlocks(choice.kernel, choice.warps * kWarp, grid.shared_bytes) == 0)
    return std::nullopt;
  const auto run = [=, &op](const KernelContext& context) {
    ConvProblem placed = p;
    placed.x = Rows(op.x);
    placed.w = FilterRows(op.w);
    Launch(choice.kernel, grid, context, placed, EpilogueParams(op.y, op.epilogue),
           ReadsEarly(op.x, {op.w, op.epilogue.bias}));
  };
  return Kernel{run, 0, OverwritableResidual(op.epilogue, op.x)};
}

// The untuned choice. It declines unless the other kernels' tiles would leave half the GPU idle. It
// takes the smallest tile that gives at most one block for each multiprocessor, with enough warps
// to load the whole depth at once.
std::optional<Kernel> Guess(const PackedConv& op, const std::vector<Choice>& choices) {
  constexpr int kOtherTile = 128 * 32;
  const int processors = TargetDevice().processors;
  const int64_t slices = op.w->shape.Count(1) / (4 * VectorLanes(op.w->type));
  if (op.y->count() > kOtherTile * processors / 2) return std::nullopt;
  const auto suits = [&](const Choice& choice) {
    return op.y->count() <= int64_t{choice.rows} * choice.columns * processors &&
           (choice.warps == kMostWarps ||
            choice.warps * SlicesAtOnce(choice.rows, choice.columns) >= slices);
  };
  return MakeSmallConv(op, *std::find_if(choices.begin(), choices.end() - 1, suits));
}

}  // namespace

Implementations SmallConvKernels(Precision precision) {
  if (precision == Precision::kFp32) return {};
  const DType type = NarrowType(precision);
  const std::vector<Choice> choices = ChoicesFor(type);
  const auto make = [=](const PackedConv& op, int variant) -> std::optional<Kernel> {
    if (op.x->type != type || op.pools_input) return std::nullopt;
    return variant == 0 ? Guess(op, choices) : MakeSmallConv(op, choices[variant - 1]);
  };
  return {
      ImplementStaged<PackedConv>("cuda small conv", make, 1 + static_cast<int>(choices.size()))};
}

}  // namespace doppio::cuda
