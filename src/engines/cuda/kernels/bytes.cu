// The kernels of int8 other than its convolutions. A thread has some channels of one pixel.
#include "plan/bytes.h"

#include "engines/cuda/primitives/bytes.cuh"
#include "engines/cuda/primitives/pool.cuh"
#include "engines/cuda/primitives/staging.h"

namespace doppio::cuda {
namespace {

// Weights are constant, so one thread for each output is fast enough.
Kernel MakePack(const PackBytes& op) {
  return {[&op](const KernelContext& context) {
    const float* w = DataOf(op.w);
    int8_t* packed = DataOf<int8_t>(op.packed);
    float* scales = DataOf(op.scales);
    ForEach(context, op.packing.rows, [=, p = op.packing, levels = op.levels] __device__(int row) {
      const int count = p.group_inputs * p.taps;
      const float unit = UnitOf(w + int64_t{row} * count, count);
      int total = 0;
      for (int i = 0; i < p.taps * p.depth; ++i) {
        const int source = p.WeightIndex(row, i / p.depth, i % p.depth);
        const int8_t weight = source < 0 ? 0 : InUnits(w[source], unit);
        packed[int64_t{row} * p.taps * p.depth + i] = weight;
        total += weight;
      }
      scales[row] = levels.step * unit;
      scales[p.rows + row] = __int_as_float(-levels.zero * total);
    });
  }};
}

template <class From, class To>
struct RecodeRun {
  static constexpr int V = sizeof(From) == sizeof(To) ? 16 : 8;
  Rows x, y;
  Plane input, output;
  int top, left;
  Divisor vectors;
  Coder coder;

  __device__ void operator()(int row) const {
    const int c = vectors.Split(row) * V;
    const Pixel at = output.At(row);
    Packet<From, V> from = {};
    if (input.Has(at.down - top, at.across - left)) {
      from = x.Load<From, V>(input.Row(at.item, at.down - top, at.across - left), c);
    } else if (sizeof(From) == 1) {
      for (uint32_t& word : from.word) word = static_cast<uint32_t>(coder.zero) * 0x01010101;
    }
    float v[V];
    if constexpr (sizeof(From) == sizeof(To)) {
      from.Store(y.At<To>(row, c));
    } else if constexpr (sizeof(From) == 1) {
      Each<V, 1>([&](int i, int) { v[i] = coder.ValueAt(from.word, i); });
      Packet<To>::Of(v).Store(y.At<To>(row, c));
    } else {
      Each<V, 1>([&](int i, int) { v[i] = from[i]; });
      coder.Store(v, y.At<To>(row, c));
    }
  }
};

template <class From, class To>
Kernel MakeRecodeOf(const Recode& op) {
  return {[&op](const KernelContext& context) {
    const Divisor vectors(CeilDiv(op.y->channels(), RecodeRun<From, To>::V));
    ForEach(context, int64_t{RowsOf(op.y)} * vectors.value,
            RecodeRun<From, To>{Rows(op.x), Rows(op.y), Plane(op.x), Plane(op.y), op.top, op.left,
                                vectors, Coder(op.x->levels ? op.x : op.y)});
  }};
}

Kernel MakeRecode(const Recode& op) {
  if (!op.x->levels) return MakeRecodeOf<__nv_bfloat16, uint8_t>(op);
  return op.y->levels ? MakeRecodeOf<uint8_t, uint8_t>(op)
                      : MakeRecodeOf<uint8_t, __nv_bfloat16>(op);
}

// It loads kSpan by kSpan cells at once, as PoolKernel does. The maximum of 16-bit halves is one
// instruction, and is right in their upper bytes. So the lower bytes are also taken shifted up.
template <int kSpan>
struct MaxOfBytes {
  PoolProblem p;
  Rows x, y;
  Divisor vectors;

  __device__ void operator()(int row) const {
    const int c = vectors.Split(row) * kVectorBytes;
    const Pixel at = p.output.At(row);
    const Range down = p.down.Cells(at.down), across = p.across.Cells(at.across);
    Packet<uint8_t> upper = {}, lower = {};
#pragma unroll 1
    for (int top = down.begin; top < down.end; top += kSpan) {
#pragma unroll 1
      for (int left = across.begin; left < across.end; left += kSpan) {
        Each<kSpan, kSpan>([&](int i, int j) {
          const auto cell = x.Load<uint8_t>(
              p.input.Row(at.item, Min(top + i, down.end - 1), Min(left + j, across.end - 1)), c);
          Each<4, 1>([&](int k, int) {
            upper.word[k] = __vmaxu2(upper.word[k], cell.word[k]);
            lower.word[k] = __vmaxu2(lower.word[k], cell.word[k] << 8);
          });
        });
      }
    }
    Each<4, 1>(
        [&](int k, int) { upper.word[k] = __byte_perm(lower.word[k], upper.word[k], 0x7351); });
    upper.Store(y.At<uint8_t>(row, c));
  }
};

template <int kSpan>
Kernel MakePoolOf(const Pool& op) {
  return {[&op](const KernelContext& context) {
    const Divisor vectors(CeilDiv(op.y->channels(), kVectorBytes));
    ForEach(context, int64_t{RowsOf(op.y)} * vectors.value,
            MaxOfBytes<kSpan>{
                {op.method, op.window, op.x, op.y, nullptr}, Rows(op.x), Rows(op.y), vectors});
  }};
}

std::optional<Kernel> MakePool(const Pool& op) {
  if (!op.x->levels) return std::nullopt;
  return op.window.taps() <= 4 ? MakePoolOf<2>(op) : MakePoolOf<3>(op);
}

}  // namespace

Implementations ByteKernels() {
  return {Implement<PackBytes>("int8 pack", MakePack),
          ImplementStaged<Recode>("int8 recode", MakeRecode),
          ImplementStaged<Pool>("int8 pool", MakePool)};
}

}  // namespace doppio::cuda
