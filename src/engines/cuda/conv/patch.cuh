// What the patch kernels share. They serve convolutions of few channels, such as a net's first.
//
// An implicit GEMM copies each pixel once for each tap, which costs too much when a pixel is only a
// few bytes. Here a block copies a rectangular patch of x to shared memory once, and each lane
// reads its operands for Mma() straight from that. A lane's operand is a Unit: 8 bytes of one
// pixel. The depth of a product may be in any order, so the units of one Mma() can come from
// different taps.
//
// The products are so short that the count of instructions sets these kernels' speed. So threads go
// down columns, whose addresses and bounds take the fewest (see Columns).
#pragma once

#include "engines/cuda/conv/conv_tile.cuh"
#include "engines/cuda/primitives/pool.cuh"

namespace doppio::cuda {

using Unit = uint2;
constexpr int kUnitBytes = sizeof(Unit);
constexpr int kMostPatchDepth = 64;  // With more channels, other kernels always win.

// A pitch that is an odd multiple of 32 bytes. Half a warp can then read four units from each of
// four rows with no bank conflict.
DOPPIO_INLINE constexpr int UnitPitch(int bytes) { return (CeilDiv(bytes, 32) | 1) * 32; }

template <class T>
__device__ Unit ReadUnit(const std::byte* from) {
  const Unit unit = *reinterpret_cast<const Unit*>(from);
  if constexpr (std::is_same_v<T, float>) return {RoundToTf32(unit.x), RoundToTf32(unit.y)};
  return unit;
}

// An image, and the size of the box of it that is copied to shared memory for each tile. The copy
// is 0 outside the image.
struct InputPatch {
  const std::byte* data = nullptr;
  int64_t item_stride;
  int channel_stride, down_stride, across_stride;  // In bytes.
  int channels, size, height, width;
  Columns box;
  int pitch;  // Of the copy's pixels.

  InputPatch() = default;
  InputPatch(Value x, const Columns& box, int pitch)
      : channels(static_cast<int>(x->channels())),
        size(SizeOf(x->type)),
        height(static_cast<int>(x->shape[2])),
        width(static_cast<int>(x->shape[3])),
        box(box),
        pitch(pitch) {
    const auto stride = [&](int axis) { return x->shape[axis] > 1 ? x->strides[axis] * size : 0; };
    item_stride = stride(0);
    channel_stride = static_cast<int>(stride(1));
    down_stride = static_cast<int>(stride(2));
    across_stride = static_cast<int>(stride(3));
  }

  DOPPIO_INLINE int row_bytes() const { return box.width.value * pitch; }
  int bytes() const { return RoundUp(box.height * row_bytes(), kVectorBytes); }

  // The top of a column of the image, and its height: 0 if there is none.
  __device__ const std::byte* Top(int item, int across, unsigned& rows) const {
    rows = static_cast<unsigned>(across) < width ? height : 0;
    return OffsetBy(data + item * item_stride, across, across_stride);
  }

  // Starts to copy vectors from channel `first` on.
  __device__ void Copy(std::byte* to, Pixel corner, int first) const {
    box.ForEach([&](const Columns::Column& own) {
      const int start = first * size + own.vector * kVectorBytes;
      const int bytes = Max(0, Min(channels * size - start, kVectorBytes));
      unsigned rows = 0;
      const std::byte* top = Top(corner.item, corner.across + own.across, rows) + start;
      uint32_t cell = SharedAddress(to) + own.begin * row_bytes() + own.across * pitch +
                      own.vector * kVectorBytes;
#pragma unroll 2
      for (int down = corner.down + own.begin; down < corner.down + own.end; ++down) {
        CopyChunk(cell, OffsetBy(top, down, down_stride), down < rows ? bytes : 0);
        cell += row_bytes();
      }
    });
  }
};

// A thin image's pixel, from the bits of its channels, which are floats or else of type T.
template <class T>
__device__ Packet<T, kThinDepth> CellOf(const uint32_t (&bits)[kThinChannels], bool are_floats) {
  using Cell = Packet<T, kThinDepth>;
  if (!are_floats) return Cell{{bits[0] | bits[1] << 16, bits[2]}};
  const auto value = [&](int c) {
    return __uint_as_float(sizeof(T) == 4 ? RoundToTf32(bits[c]) : bits[c]);
  };
  return Cell::Of({value(0), value(1), value(2), 0});
}

// Loads patches of x in two halves, so that other work can overlap the wait. A thin x may be floats
// in any layout, so it goes through registers to be converted; any other goes by cp.async.
template <class T>
class PatchLoader {
 public:
  __device__ PatchLoader(const InputPatch& x, bool is_thin) : x_(x), is_thin_(is_thin) {}

  __device__ void Start(std::byte* patch, Pixel corner) {
    if (!is_thin_) return x_.Copy(patch, corner, 0);
    if (threadIdx.x < x_.box.count) Fetch(corner, x_.box.At(threadIdx.x));
  }

  // The caller must then await the copies.
  __device__ void Finish(std::byte* patch, Pixel corner) {
    if (!is_thin_) return;
    bool is_fetched = true;
    x_.box.ForEach([&](Columns::Column own) {
#pragma unroll 1
      for (; own.begin < own.end; own.begin += kAhead, is_fetched = false) {
        if (!is_fetched) Fetch(corner, own);
        Put(patch + own.begin * x_.row_bytes() + own.across * sizeof(Cell), own.end - own.begin);
      }
    });
  }

 private:
  static constexpr int kAhead = 6;
  using Cell = Packet<T, kThinDepth>;

  __device__ bool IsFloat() const { return sizeof(T) == 4 || x_.size == 4; }

  // A missing channel repeats the last, and its weights are 0.
  __device__ void Fetch(Pixel corner, const Columns::Column& own) {
    unsigned rows = 0;
    const std::byte* top = x_.Top(corner.item, corner.across + own.across, rows);
    rows = Min<int>(rows, Max(corner.down + own.end, 0));
    const auto fetch = [&]<class Bits>(Bits) {
      Each<kAhead, kThinChannels>([&](int k, int c) {
        const int down = corner.down + own.begin + k;
        const std::byte* plane = OffsetBy(top, Min(c, x_.channels - 1), x_.channel_stride);
        const auto* from = reinterpret_cast<const Bits*>(OffsetBy(plane, down, x_.down_stride));
        bits_[k][c] = down < rows ? *from : 0;
      });
    };
    IsFloat() ? fetch(uint32_t{}) : fetch(uint16_t{});
  }

  __device__ void Put(std::byte* to, int count) const {
    const auto put = [&](bool are_floats) {
      Each<kAhead, 1>([&](int k, int /*j*/) {
        if (k < count) CellOf<T>(bits_[k], are_floats).Store(to + k * x_.row_bytes());
      });
    };
    IsFloat() ? put(true) : put(false);
  }

  const InputPatch& x_;
  bool is_thin_;
  uint32_t bits_[kAhead][kThinChannels] = {};
};

// How the results of a convolution are cut in tiles, and where a tile finds its inputs.
struct Patches {
  // What is to be tiled. The convolution reads x, padded to `depth` channels of `size` bytes. Its
  // results go through `next_op`, the window of a fused pooling or depthwise layer, to give the
  // outputs y.
  struct Job {
    Value x;
    bool is_thin;
    Window window;
    int depth, size;
    Window next_op;
    Value y;

    int pixel_bytes() const { return is_thin ? depth * size : UnitPitch(depth * size); }
    int Results(int axis, int outputs) const { return Reach(next_op.axis[axis], outputs); }
    int Inputs(int axis, int outputs) const {
      return Reach(window.axis[axis], Results(axis, outputs));
    }
    static int Reach(const WindowAxis& axis, int count) {
      return (count - 1) * axis.stride + (axis.kernel - 1) * axis.dilation + 1;
    }
  };

  InputPatch x;
  bool is_thin;
  WindowAxis down, across, next_down, next_across;
  Divisor tap_units, row_taps;
  int units;                      // Of one filter.
  Plane tiles, outputs, results;  // The last two of one tile.
  int count;

  // The tiling with the least work, among those whose sides are multiples of `step`, and whose
  // tiles have at most `pixels` results and `room` bytes of inputs.
  static std::optional<Patches> Best(const Job& job, int step, int pixels, int room, int threads);

  DOPPIO_INLINE int pixels() const { return results.height.value * results.width.value; }

  // From a tile's place among the tiles to its first output, and on to its first result and input.
  __device__ Pixel FirstOutput(Pixel tile) const {
    return {tile.item, tile.down * outputs.height.value, tile.across * outputs.width.value};
  }
  __device__ Pixel FirstResult(Pixel tile) const {
    return Origin(FirstOutput(tile), next_down, next_across);
  }
  __device__ Pixel FirstInput(Pixel tile) const { return Origin(FirstResult(tile), down, across); }
  __device__ static Pixel Origin(Pixel at, const WindowAxis& down, const WindowAxis& across) {
    return {at.item, at.down * down.stride - down.pad, at.across * across.stride - across.pad};
  }

  // The sum of these two is the offset in the patch of one unit of one result's window. Arguments
  // that are too large are clamped, so the offset is always within the patch.
  __device__ int WindowOffset(int result) const {
    int row = Min(result, pixels() - 1);
    const int column = results.width.Split(row);
    return row * down.stride * x.row_bytes() + column * across.stride * x.pitch;
  }
  __device__ int UnitOffset(int unit) const {
    int row = Min(unit, units - 1);
    const int within = tap_units.Split(row), column = row_taps.Split(row);
    return row * down.dilation * x.row_bytes() + column * across.dilation * x.pitch +
           within * kUnitBytes;
  }
};

constexpr int kCopyStart = 5;  // For Columns.

inline std::optional<Patches> Patches::Best(const Job& job, int step, int pixels, int room,
                                            int threads) {
  const Shape& shape = job.y->shape;
  const auto evened = [&](int axis, int most) {
    return static_cast<int>(RoundUp(CeilDiv(shape[axis], CeilDiv(shape[axis], most)), step));
  };
  const auto fits = [&](int rows, int columns) {
    return job.Results(0, rows) * job.Results(1, columns) <= pixels &&
           int64_t{job.Inputs(0, rows)} * job.Inputs(1, columns) * job.pixel_bytes() +
                   kVectorBytes <=
               room;
  };
  Patches p{.is_thin = job.is_thin,
            .down = job.window.axis[0],
            .across = job.window.axis[1],
            .next_down = job.next_op.axis[0],
            .next_across = job.next_op.axis[1],
            .tap_units = Divisor(job.depth * job.size / kUnitBytes),
            .row_taps = Divisor(job.window.axis[1].kernel)};
  int64_t least = INT64_MAX;
  int most_rows = static_cast<int>(RoundUp(Min<int64_t>(shape[2], pixels), step));
  for (int columns = step; columns < shape[3] + step; columns += step) {
    while (most_rows > 0 && !fits(most_rows, columns)) most_rows -= step;
    if (most_rows == 0) break;
    const int rows = evened(2, most_rows);
    const Plane tiles(CeilDiv(shape[2], rows), CeilDiv(shape[3], columns));
    // The work is counted in results. Loading an input costs about a quarter of a result, and each
    // row of a patch wastes about 8 inputs, since memory is read in whole sectors.
    const int64_t work = int64_t{tiles.height.value} * tiles.width.value *
                         (pixels + job.Inputs(0, rows) * (job.Inputs(1, columns) + 8) / 4);
    if (work >= least) continue;
    least = work;
    p.tiles = tiles;
    p.outputs = {rows, columns};
  }
  if (least == INT64_MAX) return std::nullopt;
  const int rows = p.outputs.height.value, columns = p.outputs.width.value;
  const int vectors = job.is_thin ? 1 : job.depth * job.size / kVectorBytes;
  if (vectors > threads) return std::nullopt;
  p.x = {job.x,
         {job.Inputs(0, rows), job.Inputs(1, columns), vectors, threads, kCopyStart},
         job.pixel_bytes()};
  p.units = static_cast<int>(job.window.taps()) * p.tap_units.value;
  p.results = {job.Results(0, rows), job.Results(1, columns)};
  p.count = static_cast<int>(shape[0]) * p.tiles.height.value * p.tiles.width.value;
  return p;
}

}  // namespace doppio::cuda
