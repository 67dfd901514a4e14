// Decodes and resizes one baseline JPEG in a few stages. One block of threads reads its codes, and
// several share each later stage. The same code runs on the host, one index after another, which is
// how it is tested without a GPU.
//
// A Huffman code has no known starting points, but a decoder that starts anywhere soon falls into
// step with the true symbols. So each thread decodes a segment from a guess, and again from where
// the segment before it ended, until no start changes (Weissenberger and Schmidt, 2021). The
// integer arithmetic after that has the precision and rounding of libjpeg's defaults.
#pragma once

#include <cstddef>
#include <type_traits>

#include "core/jpeg_decoder.h"

namespace doppio::cuda {

// A JpegJob as the kernel takes it. Its arrays are at offsets in bytes.
struct JpegTask {
  struct Axis {
    int start, length;    // Of the part, in pixels.
    int first_mcu, mcus;  // Those that its pixels and their neighbours are in.
    int outputs, taps;
    size_t first, weights;  // In the input.
  };
  JpegFrame frame;
  Axis down, across;
  int channels, bits;
  bool is_bicubic;
  size_t scan;                     // In the input, followed by four words of zeros.
  size_t blocks, samples, colors;  // In the scratch memory.
  size_t planes;  // In the output, after one byte for each task: 1 if it has succeeded.
};

class JpegBlock {
 public:
  enum Stage { kCodes, kColumns, kRows, kColors, kPixels };
  static constexpr int kSegments = 512, kMostRounds = 48;
  // Short codes are looked up by their first ten bits. Long ones nearly always start with six 1s,
  // and are then looked up by the ten bits after those.
  static constexpr int kHalfLookup = 1 << 10, kFirstLong = 0xFC00;

  // Where a decoder is between two symbols.
  struct Place {
    int bit;
    int16_t block, index;  // Within the MCU; and within the block, in zigzag order.
  };
  // The blocks that have ended, and the sum of each component's DC differences.
  struct Tally {
    int blocks;
    uint32_t dc[3];
  };
  struct Shared {
    uint16_t lookup[6][2 * kHalfLookup];  // FindCode(), or 0 where those bits do not tell.
    uint8_t unzigzag[64];
    Place starts[kSegments], ends[kSegments];
    Tally tallies[kSegments];
    // Those whose start has changed, side by side so that few warps work.
    int16_t stale[kSegments];
    int stale_counts[kMostRounds + 1];
    bool has_ended;
  };

  DOPPIO_INLINE JpegBlock(const std::byte* input, std::byte* scratch, uint8_t* output, int index,
                          Shared& shared)
      : task_(reinterpret_cast<const JpegTask*>(input)[index]),
        frame_(task_.frame),
        shared_(shared),
        input_(input),
        blocks_(reinterpret_cast<int16_t*>(scratch + task_.blocks)),
        samples_(reinterpret_cast<uint8_t*>(scratch + task_.samples)),
        colors_(reinterpret_cast<Color*>(scratch + task_.colors)),
        output_(output),
        succeeded_(output[index]),
        lumas_(frame_.down * frame_.across),
        mcu_blocks_(lumas_ + frame_.components - 1) {}

  // Only the first stage uses the shared memory.
  template <Stage kStage>
  DOPPIO_INLINE void Run() const {
    const int blocks = task_.down.mcus * task_.across.mcus * mcu_blocks_;
    if constexpr (kStage == kCodes) {
      ForEach(blocks * 8, [&](int i) { reinterpret_cast<Eight<int16_t>*>(blocks_)[i] = {}; });
      Prepare();
      if (FindStarts()) ForEach(kSegments, [&](int i) { Scan<true>(i, shared_.tallies[i]); });
      ForEach(1, [&](int) { succeeded_ = shared_.has_ended ? succeeded_ : 0; });
    } else if constexpr (kStage == kColumns) {
      ForEach(blocks * 8, [&](int i) { TransformColumn(blocks_ + (i / 8 * 64 + i % 8)); });
    } else if constexpr (kStage == kRows) {
      TransformRows(blocks);
    } else if constexpr (kStage == kColors) {
      StoreColors();
    } else {
      task_.is_bicubic ? Resample<true>() : Resample<false>();
    }
  }

 private:
  // Each of these is one load or store.
  template <class T>
  struct alignas(8 * sizeof(T)) Eight {
    T at[8];
  };
  struct alignas(4) Color {
    uint8_t at[4];
  };

  template <class Work>
  DOPPIO_INLINE static void ForEach(int count, const Work& work) {
#ifdef __CUDA_ARCH__
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
      work(i);
    __syncthreads();
#else
    for (int i = 0; i < count; ++i) work(i);
#endif
  }

  DOPPIO_INLINE static int Increment(int& count) {
#ifdef __CUDA_ARCH__
    return atomicAdd(&count, 1);
#else
    return count++;
#endif
  }

  template <class T>
  DOPPIO_INLINE const T* Input(size_t offset) const {
    return reinterpret_cast<const T*>(input_ + offset);
  }
  DOPPIO_INLINE int segment_bits() const { return Max(CeilDiv(task_.bits, kSegments), 512); }

  // A symbol gives the zeros to skip and the size of the value after it. This packs the bits of
  // both (5 bits), that size (4), and the step along the zigzag, which is 64 at the end of a block.
  DOPPIO_INLINE static int Meaning(int length, int symbol, bool is_dc) {
    const int zeros = symbol >> 4, size = symbol & 15;
    return (length + size) | size << 5 | (!is_dc && size == 0 && zeros < 15 ? 64 : zeros + 1) << 9;
  }

  // The Meaning() of the code that these 16 bits start with, or 0.
  DOPPIO_INLINE int FindCode(int table, int bits, int longest) const {
    const JpegFrame::HuffmanTable& codes = frame_.tables[table];
    for (int length = 1, first = 0, before = 0; length <= longest; ++length) {
      const int count = codes.counts[length - 1], rank = (bits >> (16 - length)) - first;
      if (rank < count) return Meaning(length, codes.symbols[before + rank], table % 2 == 0);
      first = (first + count) * 2;
      before += count;
    }
    return 0;
  }

  DOPPIO_INLINE void Prepare() const {
    ForEach(2 * frame_.components * 2 * kHalfLookup, [&](int i) {
      const int table = i / (2 * kHalfLookup), entry = i % (2 * kHalfLookup);
      const bool is_long = entry >= kHalfLookup;
      shared_.lookup[table][entry] = FindCode(
          table, is_long ? kFirstLong + entry - kHalfLookup : entry << 6, is_long ? 16 : 10);
    });
    ForEach(32 + 4, [&](int i) {  // The zigzag is the same when it is turned upside down.
      int diagonal = 0, along = i;
      while (along > diagonal) along -= ++diagonal;
      const int row = diagonal % 2 == 1 ? along : diagonal - along;
      shared_.unzigzag[i] = 8 * row + diagonal - row;
      if (diagonal < 7) shared_.unzigzag[63 - i] = 63 - shared_.unzigzag[i];
    });
    ForEach(kSegments, [&](int i) {
      shared_.starts[i] = {i * segment_bits(), 0, 0};
      shared_.stale[i] = static_cast<int16_t>(i);
      if (i <= kMostRounds) shared_.stale_counts[i] = i == 0 ? kSegments : 0;
      if (i > 0) return;
      shared_.has_ended = false;
      succeeded_ = 1;
    });
  }

  // Leaves each segment its true start, and the tally of all before it. It gives up on a file that
  // is slow to fall into step.
  DOPPIO_INLINE bool FindStarts() const {
    for (int round = 0; shared_.stale_counts[round] > 0; ++round) {
      if (round == kMostRounds) return false;
      // Unused, the tally is compiled away.
      ForEach(shared_.stale_counts[round], [&](int n) { Scan<false>(shared_.stale[n], {}); });
      ForEach(kSegments, [&](int i) {
        const Place old = shared_.starts[i], next = i > 0 ? shared_.ends[i - 1] : old;
        shared_.starts[i] = next;
        if (i * segment_bits() < task_.bits &&
            (next.bit != old.bit || next.block != old.block || next.index != old.index))
          shared_.stale[Increment(shared_.stale_counts[round + 1])] = static_cast<int16_t>(i);
      });
    }
    ForEach(kSegments, [&](int i) { shared_.tallies[i] = Scan<false>(i, {}); });
    ForEach(1, [&](int) {
      Tally sum{};
      for (Tally& tally : shared_.tallies) {
        const Tally own = tally;
        tally = sum;
        sum.blocks += own.blocks;
        for (int c = 0; c < 3; ++c) sum.dc[c] += own.dc[c];
      }
    });
    return true;
  }

  // The 64 values of a block, or null if its MCU is not kept.
  DOPPIO_INLINE int16_t* BlockAt(int mcu_row, int mcu_column, int block) const {
    const int row = mcu_row - task_.down.first_mcu, column = mcu_column - task_.across.first_mcu;
    if (row < 0 || row >= task_.down.mcus || column < 0 || column >= task_.across.mcus)
      return nullptr;
    return blocks_ + int64_t{64} * ((row * task_.across.mcus + column) * mcu_blocks_ + block);
  }

  // No picture gives more, and libjpeg-turbo's vector code would overflow.
  DOPPIO_INLINE int16_t Checked(int64_t value, int limit = 1 << 13) const {
    if (value > -limit && value < limit) return static_cast<int16_t>(value);
    succeeded_ = 0;
    return 0;
  }

  // Decodes the symbols that start in a segment. Once the starts are true, it stores the values.
  template <bool kStores>
  DOPPIO_INLINE Tally Scan(int segment, Tally tally) const {
    const int columns = CeilDiv(frame_.width, 8 * frame_.across);
    const int total = CeilDiv(frame_.height, 8 * frame_.down) * columns * mcu_blocks_;
    const int end = Min((segment + 1) * segment_bits(), task_.bits);
    int row = tally.blocks / mcu_blocks_ / columns, column = tally.blocks / mcu_blocks_ % columns;
    const auto* next_word = Input<uint32_t>(task_.scan);
    const auto big_endian = [](uint32_t x) {
#ifdef __CUDA_ARCH__
      return __byte_perm(x, 0, 0x0123);
#else
      return x << 24 | (x & 0xFF00) << 8 | (x >> 8 & 0xFF00) | x >> 24;
#endif
    };
    const Place start = shared_.starts[segment];
    int bit = start.bit, nth = start.block, index = start.index;
    int table = 2 * Max(nth - lumas_ + 1, 0) + (index == 0 ? 0 : 1);
    next_word += Min(bit, end) / 32;
    // The word that `bit` is in, and the next. A third is loaded early, as the slowest file's time
    // is the latency of this loop.
    uint64_t window = uint64_t{big_endian(next_word[0])} << 32 | big_endian(next_word[1]);
    uint32_t ahead = *(next_word += 2);
    int16_t* block = kStores ? BlockAt(row, column, nth) : nullptr;
    while (bit < end && (!kStores || tally.blocks < total)) {
      const auto bits = static_cast<uint32_t>(window << (bit & 31) >> 32);
      const bool is_dc = index == 0;
      const int component = table / 2;
      const auto head = static_cast<int>(bits >> 16);
      int code =
          shared_.lookup[table][head < kFirstLong ? head >> 6 : head - kFirstLong + kHalfLookup];
      if (code == 0) {
        code = FindCode(table, head, 16);
        if (kStores && code == 0) succeeded_ = 0;
        if (code == 0) code = Meaning(1, 0, is_dc);
      }
      const int length = code & 31, size = code >> 5 & 15, step = code >> 9;
      // The value is negative if it starts with a 0.
      int value = static_cast<int>(bits >> (32 - length)) & ((1 << size) - 1);
      if (2 * value < 1 << size) value -= (1 << size) - 1;
      if ((bit & 31) + length >= 32) {
        window = window << 32 | big_endian(ahead);
        ahead = *++next_word;
      }
      bit += length;
      for (int c = 0; c < 3; ++c) {
        if (is_dc && c == component) value = static_cast<int>(tally.dc[c] += value);
      }
      index += step;
      if (kStores && step < 64 && index > 64) succeeded_ = 0;
      if (block != nullptr && value != 0 && index <= 64) {
        const int place = shared_.unzigzag[index - 1];
        block[place] = Checked(int64_t{value} * frame_.quantizers[component][place]);
      }
      const bool ends = index >= 64;
      const int next = nth + 1 < mcu_blocks_ ? nth + 1 : 0;
      table = ends ? 2 * Max(next - lumas_ + 1, 0) : table | 1;
      nth = ends ? next : nth;
      index = ends ? 0 : index;
      tally.blocks += ends ? 1 : 0;
      if (!kStores || !ends) continue;
      if (nth == 0 && ++column == columns) {
        column = 0;
        ++row;
      }
      block = BlockAt(row, column, nth);
      if (tally.blocks == total) shared_.has_ended = bit <= task_.bits && task_.bits - bit < 8;
    }
    if (!kStores)
      shared_.ends[segment] = {bit, static_cast<int16_t>(nth), static_cast<int16_t>(index)};
    return tally;
  }

  // The cosines have 13 bits. The results lose kShift.
  template <int kShift>
  DOPPIO_INLINE static Eight<int> InverseDct(const int16_t (&x)[8]) {
    const int sum = (x[0] + x[4]) * 8192, difference = (x[0] - x[4]) * 8192;
    const int outer = 10703 * x[2] + 4433 * x[6], inner = 4433 * x[2] - 10704 * x[6];
    const int even[]{sum + outer, difference + inner, difference - inner, sum - outer};
    const int odd[]{11363 * x[1] + 9633 * x[3] + 6437 * x[5] + 2260 * x[7],
                    9633 * x[1] - 2259 * x[3] - 11362 * x[5] - 6436 * x[7],
                    6437 * x[1] - 11362 * x[3] + 2261 * x[5] + 9633 * x[7],
                    2260 * x[1] - 6436 * x[3] + 9633 * x[5] - 11363 * x[7]};
    Eight<int> y{};
    for (int i = 0; i < 8; ++i) {
      const int scaled = i < 4 ? even[i] + odd[i] : even[7 - i] - odd[7 - i];
      y.at[i] = (scaled + (1 << (kShift - 1))) >> kShift;
    }
    return y;
  }

  // In place, with two bits of fraction.
  DOPPIO_INLINE void TransformColumn(int16_t* values) const {
    int16_t x[8];
    for (int64_t i = 0; i < 8; ++i) x[i] = values[i * 8];
    const Eight<int> y = InverseDct<11>(x);
    for (int64_t i = 0; i < 8; ++i) values[i * 8] = Checked(y.at[i]);
  }

  DOPPIO_INLINE static uint8_t Clamped(int value) { return Min(Max(value, 0), 255); }

  // The samples are planes of the MCUs that are kept: Y, and then Cb and Cr. Each step copies the
  // sizes that it needs, as they would be loaded again after every store of bytes.
  DOPPIO_INLINE void TransformRows(int blocks) const {
    const int columns = task_.across.mcus, plane = task_.down.mcus * columns * 8;
    const int down = frame_.down, across = frame_.across;
    ForEach(blocks * 8, [&](int i) {
      const Eight<int16_t> x = reinterpret_cast<const Eight<int16_t>*>(blocks_)[i];
      const Eight<int> y = InverseDct<18>(x.at);
      Eight<uint8_t> samples{};
      for (int k = 0; k < 8; ++k) samples.at[k] = Clamped(Checked(y.at[k], 512) + 128);
      const int mcu = i / 8 / mcu_blocks_, block = i / 8 % mcu_blocks_;
      const int row = mcu / columns, column = mcu % columns;
      const int luma_row = (row * down + (block >> (across - 1))) * 8 + i % 8;
      const int place = block < lumas_
                            ? (luma_row * columns + column) * across + (block & (across - 1))
                            : block * plane + (row * 8 + i % 8) * columns + column;
      reinterpret_cast<Eight<uint8_t>*>(samples_)[place] = samples;
    });
  }

  DOPPIO_INLINE void StoreColors() const {
    const JpegTask::Axis down = task_.down, across = task_.across;
    const int tall = frame_.down - 1, wide = frame_.across - 1;
    const int last_row = (frame_.height - 1) >> tall, last_column = (frame_.width - 1) >> wide;
    const int pitch = across.mcus * 8, plane = down.mcus * 8 * pitch;
    const int top = down.first_mcu * 8, left = across.first_mcu * 8;
    const bool has_chroma = frame_.components == 3 && task_.channels == 3;
    // Along an axis of half the samples, the nearer one counts three times.
    const auto farther = [](int at, int halved, int last) {
      return Min(Max((at >> halved) + halved * (at % 2 * 2 - 1), 0), last);
    };
    ForEach(down.length * across.length, [&](int pixel) {
      const int y = down.start + pixel / across.length, x = across.start + pixel % across.length;
      const int luma = samples_[(y - (top << tall)) * (pitch << wide) + x - (left << wide)];
      const int rows[]{((y >> tall) - top) * pitch, (farther(y, tall, last_row) - top) * pitch};
      const int columns[]{(x >> wide) - left, farther(x, wide, last_column) - left};
      const int rounding = lumas_ == 4 ? 8 - x % 2 : 4 + x % 2 * 4;  // In sixteenths.
      const auto chroma = [&](int component) {
        const auto at = [&](int i, int j) {
          return samples_[component * plane + rows[i] + columns[j]];
        };
        return ((9 * at(0, 0) + 3 * (at(0, 1) + at(1, 0)) + at(1, 1) + rounding) >> 4) - 128;
      };
      const int cb = has_chroma ? chroma(lumas_) : 0, cr = has_chroma ? chroma(lumas_ + 1) : 0;
      const int shifts[]{116130 * cb, -22554 * cb - 46802 * cr, 91881 * cr};  // JFIF's, in 16 bits.
      Color color{};
      for (int c = 0; c < 3; ++c) color.at[c] = Clamped(luma + ((shifts[c] + 32768) >> 16));
      colors_[pixel] = color;
    });
  }

  // As Resample() of data/pixels.h does it, in the same order: bicubic first across, and bilinear
  // first down.
  template <bool kBicubic>
  DOPPIO_INLINE void Resample() const {
    const JpegTask::Axis down = task_.down, across = task_.across;
    const int pixels = down.outputs * across.outputs, channels = task_.channels;
    const int lines = kBicubic ? down.taps : across.taps, taps = kBicubic ? across.taps : down.taps;
    uint8_t* const planes = output_ + task_.planes;
    ForEach(pixels, [&](int pixel) {
      const int y = pixel / across.outputs, x = pixel % across.outputs;
      const float* row_weights = Input<float>(down.weights) + int64_t{y} * down.taps;
      const float* column_weights = Input<float>(across.weights) + int64_t{x} * across.taps;
      const int corner = Input<int>(down.first)[y] * across.length + Input<int>(across.first)[x];
      float sums[3]{};
      for (int i = 0; i < lines; ++i) {
        std::conditional_t<kBicubic, float, int> line[3]{};
        for (int j = 0; j < taps; ++j) {
          const Color color =
              colors_[corner + (kBicubic ? i * across.length + j : j * across.length + i)];
          for (int c = 0; c < 3; ++c) {
            if constexpr (kBicubic) {
              line[c] += RoundedProduct(column_weights[j], color.at[c]);
            } else {
              line[c] += FixedPointTerm(color.at[c], row_weights[j]);
            }
          }
        }
        for (int c = 0; c < 3; ++c) {
          if constexpr (kBicubic) {
            sums[c] += RoundedProduct(row_weights[i], ToByte(line[c]));
          } else {
            sums[c] += RoundedProduct(column_weights[i], FromFixedPoint(line[c], taps));
          }
        }
      }
      for (int c = 0; c < 3; ++c) {
        if (c < channels)
          planes[c * pixels + pixel] = kBicubic ? ToByte(sums[c]) : static_cast<uint8_t>(sums[c]);
      }
    });
  }

  const JpegTask& task_;
  const JpegFrame& frame_;
  Shared& shared_;
  const std::byte* input_;
  int16_t* blocks_;  // Of coefficients.
  uint8_t* samples_;
  Color* colors_;
  uint8_t* output_;
  uint8_t& succeeded_;
  int lumas_, mcu_blocks_;
};

}  // namespace doppio::cuda
