#include "engines/cpu/simd/targets.h"
// The rest is compiled for each target.
#include "engines/cpu/simd/tiles.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engines/cpu/simd/tiles.cpp"
#include <hwy/foreach_target.h>

#include "engines/cpu/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace doppio::cpu::HWY_NAMESPACE {
namespace {

// Toom-Cook on the points +p and -p for each p below, then infinity, then 0 if the size is even.
// They come from a search for the least growth of rounding errors. A pair of points shares the sums
// of its even and of its odd powers.
template <int kSize>
struct Points {
  static constexpr int kPairs = (kSize - 1) / 2;
  static constexpr int kInfinity = 2 * kPairs, kZero = kInfinity + 1;
  static constexpr int kShift = kSize % 2 == 0 ? 1 : 0;  // The factor x, if 0 is a point.

  static constexpr double At(int pair) {
    constexpr double kBySize[][4] = {
        {1}, {}, {0.5, 2}, {0.3125, 0.875, 1.625}, {0.5, 1, 2}, {0.28125, 0.75, 1.0625, 2.125}};
    return kBySize[kSize - 4][pair];
  }

  struct Tables {
    float power[kPairs][kSize];
    // The coefficients, in y = x^2, of the product of y - p^2 over all pairs but one; and over all.
    float others[kPairs + 1][kPairs + 1];
    float scale[kSize];  // The reciprocal of each point's Lagrange denominator.
  };

  static constexpr Tables kTables = [] {
    Tables t{};
    for (int pair = 0; pair <= kPairs; ++pair) {
      const double p = pair < kPairs ? At(pair) : 0;
      double product[kPairs + 1] = {1};
      double at_p = 1;
      for (int other = 0; other < kPairs; ++other) {
        if (other == pair) continue;
        const double square = At(other) * At(other);
        for (int i = kPairs; i >= 0; --i)
          product[i] = (i > 0 ? product[i - 1] : 0) - square * product[i];
        at_p *= p * p - square;
      }
      for (int i = 0; i <= kPairs; ++i) t.others[pair][i] = static_cast<float>(product[i]);
      if (pair == kPairs) {
        t.scale[kInfinity] = 1;
        if constexpr (kShift == 1) t.scale[kZero] = static_cast<float>(1 / at_p);
        break;
      }
      t.scale[2 * pair] = static_cast<float>(1 / (2 * p * (kShift == 1 ? p : 1) * at_p));
      t.scale[2 * pair + 1] = kShift == 1 ? t.scale[2 * pair] : -t.scale[2 * pair];
      double power = 1;
      for (int i = 0; i < kSize; ++i, power *= p) t.power[pair][i] = static_cast<float>(power);
    }
    return t;
  }();
};

// sum + factor * x, where the factor is known at compile time.
HWY_INLINE Vector Plus(Vector sum, float factor, Vector x) {
  if (factor == 1) return hn::Add(sum, x);
  return factor == -1 ? hn::Sub(sum, x) : hn::MulAdd(Splat(factor), x, sum);
}

HWY_INLINE Vector Times(float factor, Vector x) {
  return factor == 1 ? x : hn::Mul(Splat(factor), x);
}

// B^T, for a tile of the source.
template <int kSize>
struct Interpolate : Points<kSize> {
  using P = Points<kSize>;
  static constexpr int kIn = kSize, kOut = kSize;

  // The polynomial of kTables.others[pair], whose leading coefficient is 1, on every other value.
  static HWY_INLINE Vector Polynomial(int pair, int degree, const Vector* in) {
    Vector sum = in[2 * degree];
    DOPPIO_UNROLL for (int i = 0; i < degree; ++i) {
      sum = Plus(sum, P::kTables.others[pair][i], in[2 * i]);
    }
    return sum;
  }

  static HWY_INLINE void Apply(const Vector* in, Vector* out) {
    DOPPIO_UNROLL for (int pair = 0; pair < P::kPairs; ++pair) {
      const Vector low = Polynomial(pair, P::kPairs - 1, in + P::kShift);
      const Vector high = Polynomial(pair, P::kPairs - 1, in + P::kShift + 1);
      out[2 * pair] = Plus(high, P::kTables.power[pair][1], low);
      out[2 * pair + 1] = Plus(high, -P::kTables.power[pair][1], low);
    }
    out[P::kInfinity] = Polynomial(P::kPairs, P::kPairs, in + P::kShift);
    if constexpr (P::kShift == 1) out[P::kZero] = Polynomial(P::kPairs, P::kPairs, in);
  }
};

// A polynomial of kTerms terms at the points: A for a gradient's tile or, scaled, G for a filter.
template <int kSize, int kTerms, bool kScaled>
struct Evaluate {
  using P = Points<kSize>;
  static constexpr int kIn = kTerms, kOut = kSize;

  static HWY_INLINE void Apply(const Vector* in, Vector* out) {
    DOPPIO_UNROLL for (int pair = 0; pair < P::kPairs; ++pair) {
      const float scale = kScaled ? P::kTables.scale[2 * pair] : 1;
      Vector sums[2];
      DOPPIO_UNROLL for (int i = 0; i < kTerms; ++i) {
        const float factor = scale * P::kTables.power[pair][i];
        sums[i % 2] = i < 2 ? Times(factor, in[i]) : Plus(sums[i % 2], factor, in[i]);
      }
      const bool flips = kScaled && P::kShift == 0;
      out[2 * pair] = hn::Add(sums[0], sums[1]);
      out[2 * pair + 1] = flips ? hn::Sub(sums[1], sums[0]) : hn::Sub(sums[0], sums[1]);
    }
    out[P::kInfinity] = in[kTerms - 1];
    if constexpr (P::kShift == 1)
      out[P::kZero] = Times(kScaled ? P::kTables.scale[P::kZero] : 1, in[0]);
  }
};

// The transpose of Evaluate: A^T for a tile of the result or, scaled, G^T for a filter's gradient.
template <int kSize, int kTerms, bool kScaled>
struct Collect {
  using P = Points<kSize>;
  static constexpr int kIn = kSize, kOut = kTerms;

  static HWY_INLINE void Apply(const Vector* in, Vector* out) {
    DOPPIO_UNROLL for (int pair = 0; pair < P::kPairs; ++pair) {
      const float scale = kScaled ? P::kTables.scale[2 * pair] : 1;
      const int flip = kScaled && P::kShift == 0 ? 1 : 0;
      const Vector sums[] = {hn::Add(in[2 * pair], in[2 * pair + 1]),
                             hn::Sub(in[2 * pair], in[2 * pair + 1])};
      DOPPIO_UNROLL for (int i = 0; i < kTerms; ++i) {
        const float factor = scale * P::kTables.power[pair][i];
        const Vector term = sums[(i + flip) % 2];
        out[i] = pair == 0 ? Times(factor, term) : Plus(out[i], factor, term);
      }
    }
    out[kTerms - 1] = hn::Add(out[kTerms - 1], in[P::kInfinity]);
    if constexpr (P::kShift == 1) {
      out[0] = Plus(out[0], kScaled ? P::kTables.scale[P::kZero] : 1, in[P::kZero]);
    }
  }
};

// Applies T along both axes: to the rows that load(i, row) gives, and then to the columns, which go
// to store(j, column). A flat tile has one row, which is stored as column 0.
template <class T, bool kFlat, class LoadRow, class StoreColumn>
HWY_INLINE void Transform(const LoadRow& load, const StoreColumn& store) {
  if constexpr (kFlat) {
    Vector in[T::kIn], out[T::kOut];
    load(0, in);
    T::Apply(in, out);
    return store(0, out);
  }
  Vector middle[T::kOut][T::kIn];
#pragma GCC unroll 1
  for (int i = 0; i < T::kIn; ++i) {
    Vector in[T::kIn], out[T::kOut];
    load(i, in);
    T::Apply(in, out);
    DOPPIO_UNROLL for (int j = 0; j < T::kOut; ++j) middle[j][i] = out[j];
  }
#pragma GCC unroll 1
  for (int j = 0; j < T::kOut; ++j) {
    Vector out[T::kOut];
    T::Apply(middle[j], out);
    store(j, out);
  }
}

// A spectrum's points go column by column, so the way back is by columns and then rows.
template <int kSize>
HWY_INLINE auto Writer(float* to, int64_t stride) {
  return [=](int64_t j, const Vector* column) DOPPIO_BODY {
    float* at = to + j * kSize * stride;
    DOPPIO_UNROLL for (int i = 0; i < kSize; ++i, at += stride) Store(column[i], at);
  };
}

template <int kSize>
HWY_INLINE auto Reader(const float* from, int64_t stride) {
  return [=](int64_t j, Vector* column) DOPPIO_BODY {
    const float* at = from + j * kSize * stride;
    DOPPIO_UNROLL for (int i = 0; i < kSize; ++i, at += stride) column[i] = Load(at);
  };
}

// Which of a tile's `size` pixels along an axis are in [0, limit), as bits.
HWY_INLINE unsigned Inside(int first, int step, int size, int limit) {
  unsigned bits = 0;
  for (int i = 0; i < size; ++i, first += step)
    bits |= (first >= 0 && first < limit ? 1U : 0U) << i;
  return bits;
}

// Transforms tiles of the source, or else of dy, of which it reads only the tiles' `results`.
template <class T, int kM, bool kFlat, bool kIsSource>
HWY_NOINLINE void FromImage(const TileTransform t) {
  const hn::RebindToSigned<Floats> ints;
  constexpr unsigned kAll = (1U << T::kIn) - 1;
  const TiledImage& image = t.image;
  const int64_t across = image.step * t.source.pitch, down = across * image.width;
  const int64_t pixels = int64_t{image.items} * image.height * image.width;
  for (int index = 0; index < t.count; ++index) {
    const Tile tile = t.tiles[index];
    const int y = tile.y - image.top, x = tile.x - image.left;
    const unsigned rows = Inside(y, image.step, kFlat ? 1 : T::kIn, image.height);
    const unsigned columns = Inside(x, image.step, T::kIn, image.width);
    const int64_t corner = (int64_t{tile.item} * image.height + y) * image.width + x;
    // Reading on into the next pixels is harmless, and faster than reading part of a vector.
    const int64_t last = corner + int64_t{T::kIn - 1} * image.step * (kFlat ? 1 : image.width + 1);
    const int channels = last + kLanes < pixels ? RoundUp(t.channels, kLanes) : t.channels;
    const float* next = t.source.data + kM * across;
    auto peak = hn::Zero(ints);
    ForVectors(0, channels, [&](auto part, int c) DOPPIO_BODY {
      // It clears the signs, and the lanes beyond the channels.
      const auto sizes =
          hn::IfThenElseZero(hn::FirstN(ints, t.channels - c), hn::Set(ints, INT32_MAX));
      const auto load = [&](int i, Vector* row) DOPPIO_BODY {
        unsigned present = (rows >> i & 1) != 0 ? columns : 0;
        if constexpr (!kIsSource) present &= Tile::InRow(tile.results, i);
        int64_t at = corner * t.source.pitch + i * down + c;
        if (std::is_same_v<decltype(part), Whole> && present == kAll) {
          DOPPIO_UNROLL for (int j = 0; j < T::kIn; ++j, at += across) {
            if (j >= T::kIn - kM) Prefetch(next + at);
            row[j] = Load(t.source.data + at);
          }
        } else {
          DOPPIO_UNROLL for (int j = 0; j < T::kIn; ++j, at += across) {
            row[j] = (present >> j & 1) != 0 ? part.Load(t.source.data + at) : Zeros();
          }
        }
        if constexpr (kIsSource) {
          DOPPIO_UNROLL for (int j = 0; j < T::kIn; ++j) {
            peak = hn::Max(peak, hn::And(hn::BitCast(ints, row[j]), sizes));
          }
        } else if (tile.scale != 1) {
          DOPPIO_UNROLL for (int j = 0; j < T::kIn; ++j) row[j] =
              hn::Mul(row[j], Splat(tile.scale));
        }
      };
      float* to = t.spectrum.From(index).data + t.spectrum.ChannelOffset(c);
      Transform<T, kFlat>(load, Writer<T::kOut>(to, t.spectrum.point_stride));
    });
    if (t.peaks != nullptr) t.peaks[index] = hn::GetLane(hn::MaxOfLanes(ints, peak));
  }
}

// For a row of a tile of which only some columns are wanted, or only part of a vector. Those not in
// `computed` get a sum of 0.
HWY_NOINLINE void StoreRagged(const Sink& sink, const Vector* row, float scale, unsigned columns,
                              unsigned computed, int64_t pixel, int channel, int channels) {
  ForVectors(channel, Min(channel + kLanes, channels), [&](auto part, int c) DOPPIO_BODY {
    for (; columns != 0; columns &= columns - 1) {
      const int j = std::countr_zero(columns);
      const Vector sum = (computed >> j & 1) != 0 ? hn::Mul(row[j], Splat(scale)) : Zeros();
      ApplyEpilogue(sink, sum, pixel + j, c, part);
    }
  });
}

template <class T, bool kFlat>
HWY_NOINLINE void ToImage(const TileTransform t) {
  const TiledImage& image = t.image;
  for (int index = 0; index < t.count; ++index) {
    const Tile tile = t.tiles[index];
    const int rows = CeilDiv(image.height - tile.y, image.step);
    const unsigned inside = Inside(tile.x, image.step, T::kOut, image.width);
    Sink sink = t.sink.From((int64_t{tile.item} * image.height + tile.y) * image.width + tile.x, 0);
    for (int64_t* pitch : {&sink.y.pitch, &sink.residual.pitch, &sink.gate.pitch})
      *pitch *= image.step;
    for (int c = 0; c < t.channels; c += kLanes) {
      const auto store = [&](int64_t i, const Vector* row) DOPPIO_BODY {
        if (i >= rows) return;
        const int64_t pixel = i * image.width;
        const unsigned columns = inside & Tile::InRow(tile.results, i);
        Vector v[T::kOut][1];
        if (columns == (1U << T::kOut) - 1 && c + kLanes <= t.channels && tile.scale == 1) {
          const auto fetch_next_tile = [&](auto matrix) DOPPIO_BODY {
            if (!matrix) return;
            const float* next = matrix[pixel + T::kOut] + c;
            DOPPIO_UNROLL for (int j = 0; j < T::kOut; ++j, next += matrix.pitch) Prefetch(next);
          };
          if (c % kLine == 0) {
            fetch_next_tile(sink.y);
            fetch_next_tile(sink.residual);
            fetch_next_tile(sink.gate);
          }
          DOPPIO_UNROLL for (int j = 0; j < T::kOut; ++j) v[j][0] = row[j];
          ApplyEpilogue(sink, v, pixel, c);
        } else {
          Vector spilled[T::kOut];
          DOPPIO_UNROLL for (int j = 0; j < T::kOut; ++j) spilled[j] = row[j];
          StoreRagged(sink, spilled, tile.scale, columns | (inside & Tile::InRow(tile.zeros, i)),
                      columns, pixel, c, t.channels);
        }
      };
      const float* from = t.spectrum.From(index).data + t.spectrum.ChannelOffset(c);
      Transform<T, kFlat>(Reader<T::kIn>(from, t.spectrum.point_stride), store);
    }
  }
}

template <int kSize, int kTaps, bool kFlat>
HWY_NOINLINE void TransformFilter(const FilterTransform t) {
  for (int input = 0; input < t.inputs; ++input) {
    const int* rows = t.filter_rows + input * kTaps * (kFlat ? 1 : kTaps);
    for (int c = 0; c < t.outputs; c += kLanes) {
      float* spectrum = t.spectrum.From(input).data + t.spectrum.ChannelOffset(c);
      const auto load = [&](int i, Vector* taps) DOPPIO_BODY {
        DOPPIO_UNROLL for (int j = 0; j < kTaps; ++j) {
          const int row = rows[i * kTaps + j];
          taps[j] = row >= 0 ? Load(t.filter[row] + c) : Zeros();
        }
      };
      const auto store = [&](int i, const Vector* taps) DOPPIO_BODY {
        DOPPIO_UNROLL for (int j = 0; j < kTaps; ++j) {
          if (const int row = rows[i * kTaps + j]; row >= 0) Store(taps[j], t.filter[row] + c);
        }
      };
      const int64_t stride = t.spectrum.point_stride;
      if (t.to_filter) {
        Transform<Collect<kSize, kTaps, true>, kFlat>(Reader<kSize>(spectrum, stride), store);
      } else {
        Transform<Evaluate<kSize, kTaps, true>, kFlat>(load, Writer<kSize>(spectrum, stride));
      }
    }
  }
}

}  // namespace

template <size_t kIndex = 0>
void Dispatch(const TileTransform* tiles, const FilterTransform* filter) {
  constexpr TileShape kShape = kTileShapes[kIndex];
  constexpr int kSize = kShape.size();
  if constexpr (kIndex + 1 < kTileShapes.size()) {
    if ((tiles != nullptr ? tiles->shape : filter->shape) != kShape) {
      return Dispatch<kIndex + 1>(tiles, filter);
    }
  }
  if (tiles == nullptr) return TransformFilter<kSize, kShape.r, kShape.is_flat>(*filter);
  switch (tiles->kind) {
    case TileTransform::kSource:
      return FromImage<Interpolate<kSize>, kShape.m, kShape.is_flat, true>(*tiles);
    case TileTransform::kGradient:
      return FromImage<Evaluate<kSize, kShape.m, false>, kShape.m, kShape.is_flat, false>(*tiles);
    case TileTransform::kResult:
      return ToImage<Collect<kSize, kShape.m, false>, kShape.is_flat>(*tiles);
  }
}

void RunTileTransform(const TileTransform& t) { Dispatch(&t, nullptr); }
void RunFilterTransform(const FilterTransform& t) { Dispatch(nullptr, &t); }

void RunRowPeaks(const RowPeaks& p) {
  const hn::RebindToSigned<Floats> ints;
  for (int row = 0; row < p.count; ++row) {
    auto peak = hn::Zero(ints);
    ForVectors(0, p.channels, [&](auto part, int c) DOPPIO_BODY {
      peak = hn::Max(peak, hn::BitCast(ints, hn::Abs(part.Load(p.rows[row] + c))));
    });
    p.peaks[row] = hn::GetLane(hn::MaxOfLanes(ints, peak));
  }
}

}  // namespace doppio::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace doppio::cpu {
DOPPIO_EXPORT(TileTransform)
DOPPIO_EXPORT(FilterTransform)
DOPPIO_EXPORT(RowPeaks)
}  // namespace doppio::cpu
#endif
