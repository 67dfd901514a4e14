// Plain kernels for the ops of ops/regions.h.
#pragma once

#include "engines/plain/products.h"
#include "ops/regions.h"

namespace doppio::plain {

// The pixels of each bin. The edges are those of 32-bit floats, rounded step by step.
struct Bins {
  struct Interval {
    int begin, end;
  };
  struct Bin {
    int item;  // -1 if it is out of range.
    Interval rows, columns;

    DOPPIO_INLINE int area() const {
      return item < 0 ? 0 : Max(rows.end - rows.begin, 0) * Max(columns.end - columns.begin, 0);
    }
  };

  RegionRule rule;
  const float* regions;
  Clock* clock;
  int items, height, width, rows, columns;

  template <class T>
  Bins(const T& op, Value x, Value y)
      : rule(op.rule),
        regions(DataOf(op.regions)),
        clock(DataOf<Clock>(op.clock)),
        items(static_cast<int>(x->shape[0])),
        height(static_cast<int>(x->shape[2])),
        width(static_cast<int>(x->shape[3])),
        rows(static_cast<int>(y->shape[2])),
        columns(static_cast<int>(y->shape[3])) {}

  DOPPIO_INLINE int ItemOf(int region) const {
    return rule.image.Read(regions[int64_t{5} * region], items, *clock);
  }

  DOPPIO_INLINE Bin At(int region, int bin) const {
    const float* box = regions + int64_t{5} * region;
    return {ItemOf(region), Cut(box[2], box[4], bin / columns, rows, height),
            Cut(box[1], box[3], bin % columns, columns, width)};
  }

  template <class Visit>
  DOPPIO_INLINE void ForEachPixel(const Bin& bin, const Visit& visit) const {
    for (int row = bin.rows.begin; row < bin.rows.end && bin.item >= 0; ++row) {
      for (int column = bin.columns.begin; column < bin.columns.end; ++column)
        visit(row * width + column);
    }
  }

  struct Pooled {
    float value;
    int pixel;  // Of a maximum, or -1.

    DOPPIO_INLINE void Store(const ImageView& y, const ImageView& argmax, Position at) const {
      if (argmax.present()) argmax.elements.SetInt(argmax.Offset(at), pixel);
      y.Set(at, value);
    }
  };

  // The result at this place in y.
  DOPPIO_INLINE Pooled Pool(const ImageView& x, const Bin& bin, Position at) const {
    Pooled result{0, -1};
    if (rule.is_positional) {
      const int channel = at.channel * rows * columns + at.pixel;
      ForEachPixel(bin, [&](int pixel) { result.value += x.Get({bin.item, channel, pixel}); });
      return {result.value / static_cast<float>(Max(bin.area(), 1)), -1};
    }
    ForEachPixel(bin, [&](int pixel) {
      const float value = x.Get({bin.item, at.channel, pixel});
      const bool wins = result.pixel < 0 || value > result.value;
      result = {wins ? value : result.value, wins ? pixel : result.pixel};
    });
    return result;
  }

 private:
  DOPPIO_INLINE Interval Cut(float first, float last, int bin, int bins, int size) const {
    const auto clamp = [size](float at) {
      return static_cast<int>(fminf(fmaxf(at, 0), static_cast<float>(size)));
    };
    const auto i = static_cast<float>(bin), count = static_cast<float>(bins);
    if (rule.is_positional) {
      const float start = RoundedProduct(roundf(first), rule.scale);
      const float step = fmaxf(RoundedProduct(roundf(last) + 1, rule.scale) - start, 0.1F) / count;
      return {clamp(floorf(start + RoundedProduct(i, step))),
              clamp(ceilf(start + RoundedProduct(i + 1, step)))};
    }
    const float start = roundf(first * rule.scale);
    const float step = fmaxf(roundf(last * rule.scale) - start + 1, 1) / count;
    return {clamp(start + floorf(i * step)), clamp(start + ceilf((i + 1) * step))};
  }
};

template <class Backend>
void Run(const Backend& backend, const KernelContext& context, const RegionPool& op) {
  constexpr int kShared = 16;  // Channels that share the work of finding a bin.
  const Bins bins(op, op.x, op.y);
  const ImageView x(op.x), y(op.y), argmax(op.argmax);
  const int groups = CeilDiv(y.channels, kShared);
  backend.ForEach(
      context, int64_t{y.items} * y.pixels * groups, DOPPIO_LAMBDA(int i) {
        Position at{i / groups / y.pixels, i % groups * kShared, i / groups % y.pixels};
        const Bins::Bin bin = bins.At(at.item, at.pixel);
        for (const int end = Min(at.channel + kShared, y.channels); at.channel < end;
             ++at.channel) {
          bins.Pool(x, bin, at).Store(y, argmax, at);
        }
      });
}

// One channel of x at a time, so that the order of each sum is fixed.
template <class Backend>
void Run(const Backend& backend, const KernelContext& context, const RegionPoolGrad& op) {
  const Bins bins(op, op.dx, op.dy);
  const ImageView dy(op.dy), dx(op.dx), argmax(op.argmax);
  Clear(backend, context, DataOf(op.dx), dx.count());
  backend.ForEach(
      context, dx.channels, DOPPIO_LAMBDA(int channel) {
        for (int region = 0; region < dy.items; ++region) {
          const Bins::Bin bin = bins.At(region, channel % dy.pixels);
          const auto add = [&](int pixel, float share) {
            dx.Set({bin.item, channel, pixel}, dx.Get({bin.item, channel, pixel}) + share);
          };
          if (bins.rule.is_positional) {
            const float whole = dy.Get({region, channel / dy.pixels, channel % dy.pixels});
            bins.ForEachPixel(
                bin, [&](int pixel) { add(pixel, whole / static_cast<float>(bin.area())); });
            continue;
          }
          for (Position at{region, channel, 0}; at.pixel < dy.pixels; ++at.pixel) {
            const int pixel = argmax.elements.GetInt(argmax.Offset(at));
            if (pixel >= 0) add(pixel, dy.Get(at));
          }
        }
      });
}

// One plane at a time, so that the last write wins.
template <class Backend>
void Run(const Backend& backend, const KernelContext& context, const Unpool& op) {
  const ImageView x(op.x), mask(op.mask), y(op.y);
  const IndexRule rule = op.rule;
  Clock* clock = op.clock->As<Clock>();
  const bool gathers = op.gathers;
  backend.ForEach(
      context, y.count(), DOPPIO_LAMBDA(int i) {
        const Position at = y.At(i);
        const int pixel = gathers ? rule.Read(mask.Get(at), x.pixels, *clock) : -1;
        y.Set(at, pixel >= 0 ? x.Get({at.item, at.channel, pixel}) : 0);
      });
  backend.ForEach(
      context, gathers ? 0 : int64_t{x.items} * x.channels, DOPPIO_LAMBDA(int plane) {
        for (Position at{plane / x.channels, plane % x.channels, 0}; at.pixel < x.pixels;
             ++at.pixel) {
          const int pixel = rule.Read(mask.Get(at), y.pixels, *clock);
          if (pixel >= 0) y.Set({at.item, at.channel, pixel}, x.Get(at));
        }
      });
}

}  // namespace doppio::plain
