// A Copy between any strides, as for a change of layout, a Permute or a shuffle of channels. A
// block moves a box of three axes through shared memory, so that both its reads and its writes are
// contiguous. The axes are y's innermost, x's innermost, and one more in case those are short.
#include <algorithm>

#include "engines/cuda/primitives/runs.cuh"

namespace doppio::cuda {
namespace {

constexpr int kThreads = 256, kBoxBits = 11, kBoxRank = 3;
constexpr int kBox = 1 << kBoxBits, kOwn = kBox / kThreads;

struct CopyAxis {
  int64_t x_stride, y_stride;
  int size = 1, bits = 0;  // A box is 2^bits long.
  Divisor boxes;
};

// A place in a box: along each axis, in a tensor, and in shared memory.
struct Spot {
  int at[kBoxRank], cell;
  int64_t offset;
};

struct CopyProblem {
  CopyAxis axes[LoopNest::kMaxRank];  // Those of a box come first.
  int rank;
  // Of each kThreads-th place, in writing and in reading. Spots add up, so a thread finds just one.
  Spot steps[2][kOwn];

  // The box's n-th place. Axis 0 varies fastest in writing, and axis 1 in reading.
  DOPPIO_INLINE Spot SpotOf(int n, bool reads) const {
    const int across = axes[0].bits, down = axes[1].bits;
    const int i = (reads ? n >> down : n) & ((1 << across) - 1);
    const int j = (reads ? n : n >> across) & ((1 << down) - 1), k = n >> (across + down);
    const int cell = (((k << down) + j) << across) + i;
    const auto stride = [&](int axis) { return reads ? axes[axis].x_stride : axes[axis].y_stride; };
    return {
        {i, j, k}, cell + (cell >> Max(across, 5)), i * stride(0) + j * stride(1) + k * stride(2)};
  }
};

template <class From, class To>
__global__ void __launch_bounds__(kThreads)
    TiledCopyKernel(const __grid_constant__ CopyProblem p, const From* x, To* y) {
  __shared__ float cells[kBox + kBox / kWarp];
  int left[kBoxRank], block = blockIdx.x;
  const auto enter = [&](const CopyAxis& axis) {
    const int start = axis.boxes.Split(block) << axis.bits;
    x += start * axis.x_stride;
    y += start * axis.y_stride;
    return axis.size - start;
  };
  Each<kBoxRank, 1>([&](int n, int) { left[n] = enter(p.axes[n]); });
  for (int n = kBoxRank; n < p.rank; ++n) enter(p.axes[n]);
  const auto has = [&](const Spot& own, const Spot& step) {
    return step.at[0] < left[0] - own.at[0] && step.at[1] < left[1] - own.at[1] &&
           step.at[2] < left[2] - own.at[2];
  };
  const Spot from = p.SpotOf(threadIdx.x, true), to = p.SpotOf(threadIdx.x, false);
  AwaitEarlierKernels();
  From values[kOwn] = {};
  Each<kOwn, 1>([&](int i, int) {
    if (has(from, p.steps[1][i])) values[i] = (x + from.offset)[p.steps[1][i].offset];
  });
  Each<kOwn, 1>(
      [&](int i, int) { cells[from.cell + p.steps[1][i].cell] = static_cast<float>(values[i]); });
  __syncthreads();
  Each<kOwn, 1>([&](int i, int) {
    const Spot& step = p.steps[0][i];
    if (has(to, step)) (y + to.offset)[step.offset] = static_cast<To>(cells[to.cell + step.cell]);
  });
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
  for (int i = 0; i < 2 * kOwn; ++i)
    p.steps[i / kOwn][i % kOwn] = p.SpotOf(i % kOwn * kThreads, i >= kOwn);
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
