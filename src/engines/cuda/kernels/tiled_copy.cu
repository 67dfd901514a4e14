// A Copy between any strides, as for a change of layout, a Permute or a shuffle of channels. A
// block moves a box of three axes through shared memory, so that both its reads and its writes are
// contiguous. The axes are y's innermost, x's innermost, and one more in case those are short.
#include <algorithm>

#include "engines/cuda/primitives/runs.cuh"

namespace doppio::cuda {
namespace {

constexpr int kThreads = 256, kBoxBits = 11, kBoxRank = 3;

struct CopyAxis {
  int64_t x_stride, y_stride;
  int size = 1, bits = 0;  // A box is 2^bits long.
  Divisor boxes;
};

struct CopyProblem {
  CopyAxis axes[LoopNest::kMaxRank];  // Those of a box come first.
  int rank;
};

template <class From, class To>
__global__ void __launch_bounds__(kThreads)
    TiledCopyKernel(const __grid_constant__ CopyProblem p, const From* x, To* y) {
  constexpr int kBox = 1 << kBoxBits;
  __shared__ float cells[kBox + kBox / kWarp];
  int left[kBoxRank], block = blockIdx.x;
  Each<LoopNest::kMaxRank, 1>([&](int n, int) {
    if (n >= kBoxRank && n >= p.rank) return;
    const int start = p.axes[n].boxes.Split(block) << p.axes[n].bits;
    x += start * p.axes[n].x_stride;
    y += start * p.axes[n].y_stride;
    if (n < kBoxRank) left[n] = p.axes[n].size - start;
  });
  // Axis `inner` varies fastest among neighbouring threads. It is 0 or 1.
  const auto visit = [&](int inner, int64_t CopyAxis::*stride, const auto& use) {
    Each<kBox / kThreads, 1>([&](int i, int) {
      int at[kBoxRank], rest = i * kThreads + threadIdx.x;
      for (const int n : {inner, 1 - inner}) {
        at[n] = rest & ((1 << p.axes[n].bits) - 1);
        rest >>= p.axes[n].bits;
      }
      at[2] = rest;
      if (at[0] >= left[0] || at[1] >= left[1] || at[2] >= left[2]) return;
      const int cell = (((at[2] << p.axes[1].bits) + at[1]) << p.axes[0].bits) + at[0];
      use(at[0] * (p.axes[0].*stride) + at[1] * (p.axes[1].*stride) + at[2] * (p.axes[2].*stride),
          i, cell + (cell >> Max(p.axes[0].bits, 5)));
    });
  };
  AwaitEarlierKernels();
  From values[kBox / kThreads];
  visit(1, &CopyAxis::x_stride, [&](int64_t offset, int i, int) { values[i] = x[offset]; });
  visit(1, &CopyAxis::x_stride,
        [&](int64_t, int i, int cell) { cells[cell] = static_cast<float>(values[i]); });
  __syncthreads();
  visit(0, &CopyAxis::y_stride,
        [&](int64_t offset, int, int cell) { y[offset] = static_cast<To>(cells[cell]); });
}

CopyProblem ProblemOf(const Copy& op) {
  const LoopNest nest(op.y->shape, {op.y, op.x});
  CopyProblem p{.rank = Max(nest.rank, kBoxRank)};
  for (int n = 0; n < nest.rank; ++n) {
    const int axis = nest.rank - 1 - n;
    p.axes[n] = {nest.stride[1][axis], nest.stride[0][axis], nest.size[axis]};
  }
  // If both have the same innermost axis, that becomes axis 1, and axis 0 is empty.
  CopyAxis* innermost =
      std::ranges::min_element(p.axes, p.axes + nest.rank, {}, &CopyAxis::x_stride);
  if (innermost > p.axes) {
    std::rotate(p.axes + 1, innermost, innermost + 1);
  } else if (nest.rank < LoopNest::kMaxRank) {
    p.rank = Max(p.rank, nest.rank + 1);
    std::rotate(p.axes, p.axes + nest.rank, p.axes + nest.rank + 1);
  }
  // The first two axes take turns to grow, for as long as they can.
  const auto can_grow = [&](int n) { return 1 << p.axes[n].bits < p.axes[n].size; };
  for (int bit = 0; bit < kBoxBits; ++bit) {
    const int own = bit % 2, other = 1 - own;
    ++p.axes[can_grow(own) ? own : (can_grow(other) ? other : 2)].bits;
  }
  for (CopyAxis& axis : p.axes) axis.boxes = Divisor(CeilDiv(axis.size, 1 << axis.bits));
  return p;
}

}  // namespace

std::optional<Kernel> TiledCopy(const Copy& op) {
  constexpr int kLeastShare = 64;  // Of values for a block. With fewer the plain kernel is faster.
  if (!IsFloating(op.x) || !IsFloating(op.y)) return std::nullopt;
  const CopyProblem p = ProblemOf(op);
  int64_t blocks = 1;
  for (const CopyAxis& axis : p.axes) blocks *= axis.boxes.value;
  if (op.y->count() < kLeastShare * blocks) return std::nullopt;
  return Kernel{[=](const KernelContext& context) {
    WithType(op.x->type, [&]<class From>(From) {
      WithType(op.y->type, [&]<class To>(To) {
        Launch(TiledCopyKernel<From, To>, {dim3(blocks), kThreads}, context, p, op.x->As<From>(),
               op.y->As<To>());
      });
    });
  }};
}

}  // namespace doppio::cuda
