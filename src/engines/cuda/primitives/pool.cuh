// The pieces of 2-D pooling that several kernels share. They work on packets of channels.
//
// An argmax holds one byte for each result: the tap of its maximum, which is its position in the
// window, counted row by row.
#pragma once

#include "engines/cuda/primitives/channel_loop.cuh"

namespace doppio::cuda {

constexpr int kPoolVectors = 16;  // Narrow blocks keep more rows of their windows in L1.

// A range along one axis: of the cells that a window covers, or of the windows that cover a cell.
struct Range {
  int origin, begin, end;
};

struct PoolAxis {
  int kernel, pad, inputs, outputs;
  Divisor stride;

  PoolAxis() = default;
  PoolAxis(const Window& window, int axis, Value x, Value y)
      : kernel(window.axis[axis].kernel),
        pad(window.axis[axis].pad),
        inputs(static_cast<int>(x->shape[axis + 2])),
        outputs(static_cast<int>(y->shape[axis + 2])),
        stride(window.axis[axis].stride) {}

  // The cells of an output's window that are inside the image. The window starts at `origin`.
  __device__ Range Cells(int output) const {
    const int origin = output * stride.value - pad;
    return {origin, Max(origin, 0), Min(origin + kernel, inputs)};
  }
  // The windows that cover a cell. In window w the cell's tap is origin - w * stride.
  __device__ Range Covering(int input) const {
    const int origin = input + pad;
    return {origin, stride.Quotient(Max(origin - kernel + stride.value, 0)),
            Min(stride.Quotient(origin) + 1, outputs)};
  }
  // A window's length, as Caffe's average counts it: with the padding, but nothing beyond that.
  __device__ int Extent(int output) const {
    return Max(Min(kernel, inputs + 2 * pad - output * stride.value), 1);
  }
};

struct PoolProblem {
  PoolAxis down, across;
  Plane input, output;
  Rows argmax;
  bool average;

  PoolProblem() = default;
  PoolProblem(PoolMethod method, const Window& window, Value x, Value y, Value argmax)
      : down(window, 0, x, y),
        across(window, 1, x, y),
        input(x),
        output(y),
        argmax(argmax),
        average(method == PoolMethod::kAverage) {}

  // The weight of each cell in a window's average.
  __device__ float Share(Pixel window) const {
    return __frcp_rn(static_cast<float>(down.Extent(window.down) * across.Extent(window.across)));
  }
};

// Whether the kernels here can serve a Pool or PoolGrad.
template <class Op>
bool IsVectorPool(const Op& op, DType type) {
  if (op.window.rank != 2) return false;
  return op.argmax == nullptr || (op.argmax->type == DType::kByte &&
                                  HasVectors(op.argmax, Access::kWrite, VectorLanes(type)));
}

// Comparisons work on whole words, which hold two values of a 16-bit type. Multiplying a tap by
// this repeats it for each value of a word.
template <class T>
constexpr uint32_t kEachValue = sizeof(T) == 4 ? 1 : 0x10001;

// The tap of each channel's maximum, a byte each.
template <class T>
struct alignas(kLanes<T>) Taps {
  uint32_t word[kLanes<T> / 4];

  __device__ static Taps Of(const uint32_t (&wide)[4]) {
    constexpr int kEvenBytes = 0x6420;
    if constexpr (sizeof(T) == 4) {
      return {{wide[0] | wide[1] << 8 | wide[2] << 16 | wide[3] << 24}};
    } else {
      return {
          {__byte_perm(wide[0], wide[1], kEvenBytes), __byte_perm(wide[2], wide[3], kEvenBytes)}};
    }
  }

  __device__ static Taps& At(const Rows& argmax, int row, int c) {
    return *reinterpret_cast<Taps*>(argmax.At<uint8_t>(row, c));
  }

  // A mask for word i of a packet: all ones in each value whose maximum was at this tap.
  __device__ uint32_t Mask(int i, uint32_t tap) const {
    if constexpr (sizeof(T) == 4) {
      return (word[0] >> 8 * i & 0xFF) == tap ? ~0U : 0;
    } else {
      // 0x3C00 is the half 1.0. As its low byte, each tap becomes a distinct half, and one
      // instruction compares both.
      const uint32_t pair = __byte_perm(word[i / 2], 0x3C, i % 2 == 0 ? 0x4140 : 0x4342);
      return __heq2_mask(BitCast<__half2>(pair), BitCast<__half2>((0x3C00 | tap) * kEachValue<T>));
    }
  }
};

template <class T>
__device__ uint32_t Larger(uint32_t a, uint32_t b) {
  if constexpr (std::is_same_v<T, float>) {
    return __uint_as_float(a) > __uint_as_float(b) ? a : b;
  } else {
    return BitCast<uint32_t>(__hmax2(BitCast<Pair<T>>(a), BitCast<Pair<T>>(b)));
  }
}

// Adds the values of two words.
template <class T>
__device__ uint32_t AddWords(uint32_t a, uint32_t b) {
  if constexpr (std::is_same_v<T, float>) {
    return __float_as_uint(__uint_as_float(a) + __uint_as_float(b));
  } else {
    return BitCast<uint32_t>(__hadd2(BitCast<Pair<T>>(a), BitCast<Pair<T>>(b)));
  }
}

// The largest values among some cells, and the tap of the first that has each.
template <class T, bool kKeepsTaps>
struct Maximum {
  Packet<T> best = {};
  uint32_t taps[4] = {};

  __device__ void Offer(const Packet<T>& cell, uint32_t tap, bool is_first) {
    Offer(Maximum{cell}, tap, is_first);
  }
  // The other's taps count from `tap`.
  __device__ void Offer(const Maximum& other, uint32_t tap, bool is_first) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t value = other.best.word[i];
      if (!kKeepsTaps) {
        best.word[i] = is_first ? value : Larger<T>(value, best.word[i]);
        continue;
      }
      const uint32_t wins = is_first ? ~0U : GreaterMask<T>(value, best.word[i]);
      best.word[i] = (value & wins) | (best.word[i] & ~wins);
      taps[i] = ((other.taps[i] + tap * kEachValue<T>)&wins) | (taps[i] & ~wins);
    }
  }
};

// 3 x 3 max pooling in which a thread goes down a column of `share` outputs. It takes the maximum
// across each row of inputs once, and keeps it for the next windows that have that row.
struct MaxColumns {
  Plane columns;
  int share, count;

  // Long columns share the most rows between their windows, but the GPU must be filled.
  explicit MaxColumns(const Pool& op) {
    constexpr int kWantedThreads = 1 << 17, kMostRows = 7;
    const Shape& shape = op.y->shape;
    const int64_t most =
        std::clamp<int64_t>(RowsOf(op.y) * VectorsOf(op.x) / kWantedThreads, 1, kMostRows);
    columns = {CeilDiv(shape[2], most), shape[3]};
    share = static_cast<int>(CeilDiv(shape[2], columns.height.value));
    count = static_cast<int>(shape[0]) * columns.height.value * columns.width.value;
  }

  // The value of a cell is convert(fetch(its row)). A cell outside the image is replaced by the
  // nearest one inside, tap and all, which cannot change the maximum.
  template <class T, int kStride, bool kKeepsTaps, class Loop, class Fetch, class Convert>
  __device__ void Walk(const Loop& loop, const PoolProblem& p, const Fetch& fetch,
                       const Convert& convert) const {
    using Row = Maximum<T, kKeepsTaps>;
    const int c = loop.channel;
    loop.Walk(count, [&](int column) {
      const Pixel at = columns.At(column);
      const int first = at.down * share, end = Min(first + share, p.down.outputs);
      const int left = at.across * kStride - p.across.pad;
      const auto down_of = [&](int down) { return Max(0, Min(down, p.down.inputs - 1)); };
      const auto across_of = [&](int j) { return Max(0, Min(left + j, p.across.inputs - 1)); };
      struct Cells {
        decltype(fetch(0)) of[3];
      };
      const auto fetch_row = [&](int down) {
        const int row = p.input.Row(at.item, down_of(down), 0);
        return Cells{
            {fetch(row + across_of(0)), fetch(row + across_of(1)), fetch(row + across_of(2))}};
      };
      const auto reduce = [&](const Cells& cells) {
        Row row;
        Each<3, 1>(
            [&](int j, int) { row.Offer(convert(cells.of[j]), across_of(j) - left, j == 0); });
        return row;
      };
      int top = first * kStride - p.down.pad;
      Cells cells[3] = {fetch_row(top), fetch_row(top + 1), fetch_row(top + 2)};
      Row rows[3];
      Each<3 - kStride, 1>([&](int i, int) { rows[i] = reduce(cells[i]); });
#pragma unroll 1
      for (int down = first; down < end; ++down, top += kStride) {
        Each<kStride, 1>([&](int i, int) { rows[2 - i] = reduce(cells[2 - i]); });
        if (down + 1 < end)
          Each<kStride, 1>([&](int i, int) { cells[2 - i] = fetch_row(top + kStride + 2 - i); });
        Row window;
        Each<3, 1>(
            [&](int i, int) { window.Offer(rows[i], 3 * (down_of(top + i) - top), i == 0); });
        Each<3 - kStride, 1>([&](int i, int) { rows[i] = rows[i + kStride]; });
        const int row = p.output.Row(at.item, down, at.across);
        if (kKeepsTaps) Taps<T>::At(p.argmax, row, c) = Taps<T>::Of(window.taps);
        float v[kLanes<T>];
        for (int i = 0; i < kLanes<T>; ++i) v[i] = window.best[i];
        loop.Apply(v, {}, row, c);
      }
    });
  }
};

// Blocks take one round of columns each, since a round is long and there are few.
template <class... Parameters>
Grid ColumnGrid(void (*kernel)(Parameters...), const MaxColumns& columns, Value y) {
  Grid grid = ChannelLoopGrid(kernel, columns.count, VectorsOf(y), 1, kPoolVectors);
  grid.blocks.x = CeilDiv(columns.count, grid.threads.y);
  return grid;
}

// Numbers the squares of 2 by 2 pixels of a padded image. The gradients of pooling work on these.
struct Squares {
  Plane plane;
  int count;

  Squares(Value image, const Window& window)
      : plane(CeilDiv(image->shape[2] + window.axis[0].pad, 2),
              CeilDiv(image->shape[3] + window.axis[1].pad, 2)),
        count(static_cast<int>(image->items()) * plane.height.value * plane.width.value) {}
};

__device__ inline Place<4> SquareOf(const PoolProblem& p, Pixel square, int c) {
  Place<4> place{.c = c};
  Each<2, 2>([&](int i, int j) {
    const int down = 2 * square.down + i - p.down.pad,
              across = 2 * square.across + j - p.across.pad;
    place.rows[2 * i + j] = p.input.Has(down, across) ? p.input.Row(square.item, down, across) : -1;
  });
  return place;
}

// The dy and argmax of all the windows that meet one square of 2 by 2 inputs. Every square lies the
// same way among its windows, so the taps to compare with are constants.
template <class T, int kKernel, int kStride>
struct Maxima {
  static constexpr int kBefore = (kKernel - 1) / kStride, kSpan = kBefore + 2 / kStride;
  Packet<T> values[kSpan][kSpan];  // The first is kBefore windows before the square's own.
  Taps<T> taps[kSpan][kSpan];

  __device__ static Maxima Load(const PoolProblem& p, const Rows& dy, Pixel square, int c) {
    Maxima maxima = {};
    Each<kSpan, kSpan>([&](int down, int across) {
      const int i = 2 * square.down / kStride - kBefore + down,
                j = 2 * square.across / kStride - kBefore + across;
      if (!p.output.Has(i, j)) return;
      maxima.values[down][across] = dy.Load<T>(p.output.Row(square.item, i, j), c);
      maxima.taps[down][across] = Taps<T>::At(p.argmax, p.output.Row(square.item, i, j), c);
    });
    return maxima;
  }

  // The gradient of pixel r of the square. A pixel is seldom the maximum of more than two windows,
  // so their gradients are added in type T, with no conversion to float.
  __device__ Packet<T> Gradient(int r) const {
    Packet<T> sum;
    bool is_first = true;
    Each<kSpan, kSpan>([&](int i, int j) {
      const int down = r / 2 + (kBefore - i) * kStride, across = r % 2 + (kBefore - j) * kStride;
      if (down < 0 || down >= kKernel || across < 0 || across >= kKernel) return;
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        const uint32_t own = values[i][j].word[k] & taps[i][j].Mask(k, down * kKernel + across);
        sum.word[k] = is_first ? own : AddWords<T>(sum.word[k], own);
      }
      is_first = false;
    });
    return sum;
  }
};

}  // namespace doppio::cuda
