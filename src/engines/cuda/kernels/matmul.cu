// The products that cuBLAS does slowly: small ones, which a launch bounds, and those of one row.
#include <algorithm>

#include "engines/cuda/primitives/tiles.cuh"
#include "ops/matmul.h"

namespace doppio::cuda {
namespace {

struct ProductProblem {
  const void *a, *b;
  int rows, columns, depth;
  int a_row, a_step, b_column, b_step;  // Strides.
  ImageView y;
  EpilogueView epilogue;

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
        epilogue(op.epilogue) {}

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

// A block has 16 by 16 results. Its warps share the depth, and load operands straight to registers.
template <class T>
__global__ void __launch_bounds__(kMostWarps* kWarp)
    SmallProductKernel(const __grid_constant__ ProductProblem p) {
  __shared__ float parts[kMostWarps][kSide * kSide];
  const int g = threadIdx.x / 4, t = threadIdx.x % 4;
  const T *a[2], *b[2];
  for (int half = 0; half < 2; ++half) {
    a[half] = static_cast<const T*>(p.a) +
              Min<int>(blockIdx.y * kSide + 8 * half + g, p.rows - 1) * p.a_row;
    b[half] = static_cast<const T*>(p.b) +
              Min<int>(blockIdx.x * kSide + 8 * half + g, p.columns - 1) * p.b_column;
  }
  AwaitEarlierKernels();
  float d[8] = {};
  for (int first = threadIdx.y * kSlice; first < p.depth; first += blockDim.y * kSlice) {
    Four<T> x[2][2] = {}, w[2][2] = {};
    Each<2, 1>([&](int half, int) {
      LoadSlice(a[half], p.a_step, first + 4 * t, p.depth, x[half]);
      LoadSlice(b[half], p.b_step, first + 4 * t, p.depth, w[half]);
    });
    Each<kSlice / 8, 2>([&](int i, int half) {
      const auto bits = [&](const Four<T>* from, int j) {
        const uint32_t word = __float_as_uint(static_cast<float>(from[i / 2].of[i % 2 * 2 + j]));
        return sizeof(T) == 4 ? RoundToTf32(word) : word;
      };
      Mma<float>(d + 4 * half, {bits(x[0], 0), bits(x[1], 0), bits(x[0], 1), bits(x[1], 1)},
                 bits(w[half], 0), bits(w[half], 1));
    });
  }
#pragma unroll
  for (int i = 0; i < 8; ++i)
    parts[threadIdx.y][(g + i % 4 / 2 * 8) * kSide + i / 4 * 8 + 2 * t + i % 2] = d[i];
  __syncthreads();
  for (int i = threadIdx.y * kWarp + threadIdx.x; i < kSide * kSide; i += blockDim.y * kWarp) {
    float total = 0;
    for (int warp = 0; warp * kSlice < p.depth && warp < blockDim.y; ++warp)
      total += parts[warp][i];
    p.Store(blockIdx.y * kSide + i / kSide, blockIdx.x * kSide + i % kSide, total);
  }
}

std::optional<Kernel> MakeSmallProduct(const MatMul& op) {
  const int64_t rows = op.y->shape[0], columns = op.y->shape[1];
  const int64_t multiplies =
      RoundUp(rows, kSide) * RoundUp(columns, kSide) * RoundUp(op.depth(), kSlice);
  if (multiplies == 0 || multiplies > kMostSmallProduct) return std::nullopt;
  const auto kernel = WithType(op.a->type, []<class T>(T) { return SmallProductKernel<T>; });
  const Grid grid{dim3(CeilDiv(columns, kSide), CeilDiv(rows, kSide)),
                  dim3(kWarp, std::clamp<int64_t>(CeilDiv(op.depth(), kSlice), 4, kMostWarps))};
  return Kernel{[=, &op](const KernelContext& context) {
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

Implementations MatMulKernels(Precision precision) {
  Implementations all{Implement<MatMul>("cuda row product", MakeRowProduct)};
  if (precision != Precision::kFp32 && TargetDevice().version >= 80) {
    all.push_back(Implement<MatMul>("cuda small product", MakeSmallProduct));
  }
  return all;
}

}  // namespace doppio::cuda
