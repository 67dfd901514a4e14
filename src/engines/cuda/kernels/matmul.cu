// The products that cuBLAS does slowly: small ones, which a launch bounds, and those of one row.
#include <algorithm>

#include "engines/cuda/image_ops.h"
#include "engines/cuda/primitives/tiles.cuh"

namespace doppio::cuda {
namespace {

struct ProductProblem {
  const void *a, *b;
  int rows, columns, depth;
  int a_row, a_step, b_column, b_step;  // Strides.
  ImageView y;
  EpilogueView epilogue;
  bool reads_early;

  explicit ProductProblem(const MatMul& op)
      : a(op.a->data),
        b(op.b->data),
        rows(static_cast<int>(op.y->shape[0])),
        columns(static_cast<int>(op.y->shape[1])),
        depth(static_cast<int>(op.depth())),
        a_row(op.transpose_a ? 1 : depth),
        a_step(op.transpose_a ? rows : 1),
        b_column(op.transpose_b ? depth : 1),
        b_step(op.transpose_b ? 1 : columns),
        y(op.y),
        epilogue(op.epilogue),
        reads_early(ReadsEarly(op.a, {op.b})) {}

  __device__ void Store(int row, int column, float value) const {
    if (row >= rows || column >= columns) return;
    y.Set({row, column, 0}, epilogue.Apply(value, {row, column, 0}));
  }
};

constexpr int kSide = 16, kSlice = 32, kMostWarps = 32;

template <class T>
struct alignas(4 * sizeof(T)) Four {
  T of[4];
};

// A lane's elements of one slice of a row: four neighbours of every 16, as any order will do.
template <class T>
__device__ void LoadSlice(const T* row, int step, int first, int depth, Four<T> (&to)[2]) {
  if (step == 1 && depth % 4 == 0 && reinterpret_cast<uintptr_t>(row) % sizeof(Four<T>) == 0) {
    Each<2, 1>([&](int i, int) {
      if (first + 16 * i < depth) to[i] = *reinterpret_cast<const Four<T>*>(row + first + 16 * i);
    });
  } else {
    Each<2, 4>([&](int i, int j) {
      if (const int k = first + 16 * i + j; k < depth) to[i].of[j] = row[k * step];
    });
  }
}

using Parts = float[kMostWarps][kSide * kSide];

// The sum of the warps' parts, for a place in the block's results.
__device__ float Total(const ProductProblem& p, const Parts& parts, int row, int column) {
  float total = 0;
  for (int warp = 0; warp * kSlice < p.depth && warp < blockDim.y; ++warp)
    total += parts[column / kSide * blockDim.y + warp][row * kSide + column % kSide];
  return total;
}

// A warp takes the softmax of one of the block's rows.
__device__ void StoreSoftmax(const ProductProblem& p, const Parts& parts, int own_row) {
  constexpr int kOwn = ProductSoftmax::kMostClasses / kWarp;
  const int row = blockIdx.y * kSide + own_row;
  if (row >= p.rows) return;
  float v[kOwn], largest = -INFINITY, sum = 0;
  Each<kOwn, 1>([&](int i, int) {
    const int c = i * kWarp + threadIdx.x;
    v[i] = c < p.columns ? p.epilogue.Apply(Total(p, parts, own_row, c), {row, c, 0}) : -INFINITY;
    largest = Max(largest, v[i]);
  });
  for (int distance = kWarp / 2; distance > 0; distance /= 2)
    largest = Max(largest, __shfl_xor_sync(kAllLanes, largest, distance));
  Each<kOwn, 1>([&](int i, int) {
    v[i] = i * kWarp + threadIdx.x < p.columns ? Exp(v[i] - largest) : 0;
    sum += v[i];
  });
  sum = SumAcross(sum);
  Each<kOwn, 1>([&](int i, int) {
    if (const int c = i * kWarp + threadIdx.x; c < p.columns) p.y.Set({row, c, 0}, v[i] / sum);
  });
}

// The warps along y share the depth of 16 by 16 results, and load operands straight to registers.
// For a softmax a block needs whole rows, so it has more such squares along z.
template <class T, bool kSoftmax>
__global__ void __launch_bounds__(kMostWarps* kWarp)
    SmallProductKernel(const __grid_constant__ ProductProblem p) {
  __shared__ Parts parts;
  const int g = threadIdx.x / 4, t = threadIdx.x % 4;
  const int first_column = (blockIdx.x + threadIdx.z) * kSide;
  const T *a[2], *b[2];
  for (int half = 0; half < 2; ++half) {
    a[half] = static_cast<const T*>(p.a) +
              Min<int>(blockIdx.y * kSide + 8 * half + g, p.rows - 1) * p.a_row;
    b[half] =
        static_cast<const T*>(p.b) + Min(first_column + 8 * half + g, p.columns - 1) * p.b_column;
  }
  Four<T> x[2][2], w[2][2];
  const auto load = [&](const T* const(&rows)[2], int step, int first, Four<T>(&to)[2][2]) {
    Each<2, 2>([&](int half, int i) { to[half][i] = {}; });
    Each<2, 1>(
        [&](int half, int) { LoadSlice(rows[half], step, first + 4 * t, p.depth, to[half]); });
  };
  if (!p.reads_early) AwaitEarlierKernels();
  load(b, p.b_step, threadIdx.y * kSlice, w);
  if (p.reads_early) AwaitEarlierKernels();
  if (p.epilogue.bias != nullptr) {  // Brings it to L1 while the operands are on their way.
    const float* bias = p.epilogue.bias + Min(first_column + 2 * g, p.columns - 1);
    asm volatile("prefetch.global.L1 [%0];" ::"l"(bias));
  }
  float d[8] = {};
  for (int first = threadIdx.y * kSlice; first < p.depth; first += blockDim.y * kSlice) {
    load(a, p.a_step, first, x);
    if (first >= blockDim.y * kSlice) load(b, p.b_step, first, w);
    Each<kSlice / 8, 2>([&](int i, int half) {
      const auto bits = [&](const Four<T>* from, int j) {
        const uint32_t word = __float_as_uint(static_cast<float>(from[i / 2].of[i % 2 * 2 + j]));
        return sizeof(T) == 4 ? RoundToTf32(word) : word;
      };
      Mma<float>(d + 4 * half, {bits(x[0], 0), bits(x[1], 0), bits(x[0], 1), bits(x[1], 1)},
                 bits(w[half], 0), bits(w[half], 1));
    });
  }
  const int warp = threadIdx.z * blockDim.y + threadIdx.y, warps = blockDim.z * blockDim.y;
#pragma unroll
  for (int i = 0; i < 8; ++i)
    parts[warp][(g + i % 4 / 2 * 8) * kSide + i / 4 * 8 + 2 * t + i % 2] = d[i];
  __syncthreads();
  if constexpr (kSoftmax) {
    for (int row = warp; row < kSide; row += warps) StoreSoftmax(p, parts, row);
  } else {
    for (int i = warp * kWarp + threadIdx.x; i < kSide * kSide; i += warps * kWarp) {
      p.Store(blockIdx.y * kSide + i / kSide, first_column + i % kSide,
              Total(p, parts, i / kSide, i % kSide));
    }
  }
}

template <bool kSoftmax>
Kernel SmallProduct(const MatMul& op) {
  const auto kernel =
      WithType(op.a->type, []<class T>(T) { return SmallProductKernel<T, kSoftmax>; });
  const int64_t across = CeilDiv(op.y->shape[1], kSide), squares = kSoftmax ? across : 1;
  // There are enough warps to finish all the results at once.
  const int64_t least_warps = CeilDiv(kSoftmax ? kSide : kSide / 4, squares);
  const int64_t sharers =
      std::clamp(CeilDiv(op.depth(), kSlice), least_warps, kMostWarps / squares);
  const Grid grid{dim3(across / squares, CeilDiv(op.y->shape[0], kSide)),
                  dim3(kWarp, sharers, squares)};
  return {[=, &op](const KernelContext& context) {
    Launch(kernel, grid, context, ProductProblem(op));
  }};
}

constexpr int kRowThreads = 256;

// One row times a transposed matrix. Threads along x share a result.
template <class T>
__global__ void __launch_bounds__(kRowThreads)
    RowProductKernel(const __grid_constant__ ProductProblem p) {
  __shared__ float parts[kRowThreads / kWarp];
  const int column = blockIdx.x * blockDim.y + threadIdx.y;
  const T* w = static_cast<const T*>(p.b) + int64_t{Min(column, p.columns - 1)} * p.depth;
  AwaitEarlierKernels();
  float total = 0;
#pragma unroll 8
  for (int k = threadIdx.x * kLanes<T>; k < p.depth; k += blockDim.x * kLanes<T>) {
    const auto left = Packet<T>::Load(static_cast<const T*>(p.a) + k),
               right = Packet<T>::Load(w + k);
#pragma unroll
    for (int i = 0; i < kLanes<T>; ++i) total += left[i] * right[i];
  }
  const int warps = blockDim.x / kWarp;
  float* own = parts + threadIdx.y * warps;
  total = SumAcross(total);
  if (threadIdx.x % kWarp == 0) own[threadIdx.x / kWarp] = total;
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (int warp = 1; warp < warps; ++warp) total += own[warp];
  p.Store(0, column, total);
}

std::optional<Kernel> MakeRowProduct(const MatMul& op) {
  const int lanes = VectorLanes(op.a->type);
  if (op.y->shape[0] != 1 || !op.transpose_b ||
      (op.depth() | op.a->RootOffset() | op.b->RootOffset()) % lanes != 0) {
    return std::nullopt;
  }
  const auto kernel = WithType(op.a->type, []<class T>(T) { return RowProductKernel<T>; });
  const auto sharers =
      std::clamp<unsigned>(std::bit_floor<unsigned>(op.depth() / (4 * lanes)), kWarp, kRowThreads);
  const unsigned results = kRowThreads / sharers;
  const Grid grid{dim3(CeilDiv(op.y->shape[1], results)), {sharers, results}};
  return Kernel{[=, &op](const KernelContext& context) {
    Launch(kernel, grid, context, ProductProblem(op));
  }};
}

}  // namespace

bool IsSmallProduct(const MatMul& op, Precision precision) {
  const int64_t rows = op.y->shape[0];
  const int64_t multiplies =
      RoundUp(rows, kSide) * RoundUp(op.y->shape[1], kSide) * RoundUp(op.depth(), kSlice);
  return precision != Precision::kFp32 && TargetDevice().version >= 80 && multiplies > 0 &&
         multiplies <= kMostSmallProduct;
}

Implementations MatMulKernels(Precision precision) {
  Implementations all{Implement<MatMul>("cuda row product", MakeRowProduct)};
  if (precision == Precision::kFp32 || TargetDevice().version < 80) return all;
  all.push_back(Implement<MatMul>("cuda small product", [precision](const MatMul& op) {
    return IsSmallProduct(op, precision) ? std::optional(SmallProduct<false>(op)) : std::nullopt;
  }));
  all.push_back(Implement<ProductSoftmax>("cuda product and softmax", [](const ProductSoftmax& op) {
    return SmallProduct<true>(op.product);
  }));
  return all;
}

}  // namespace doppio::cuda
