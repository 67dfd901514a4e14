// Has an op make its result a band of rows at a time, which is pooled while it is in the cache.
#pragma once

#include "engines/cpu/drivers/windows.h"

namespace doppio::cpu {

constexpr int kLightDepth = 128;  // A deeper convolution takes too long to gain by it.

// How an op makes any range of its pixels.
struct Bands {
  double cycles;  // For them all.
  int64_t work_floats;
  std::function<void(Range pixels, const Codes& to, float* work)> make;
};

template <class T>
struct Pooled {
  static constexpr const char* kKind = "Pooled";
  T first;         // Without its y,
  Pool pool;       // and without its x,
  Tensor between;  // which would be this.
  std::shared_ptr<const Windows> windows;

  void Declare(Operands& operands) {
    first.Declare(operands);
    pool.Declare(operands);
  }
};

// Joins a Pool and the T before it, if that `is_light`. Where windows overlap, each band repeats a
// row or so.
template <class T, class IsLight>
void FusePools(Graph& graph, const IsLight& is_light) {
  graph.ForEach<Pool>([&](Op& op, const Pool& pool) {
    const T* first = FusibleProducer<T>(op, pool.x);
    if (first == nullptr || !IsPrivate(pool.x) || !is_light(*first)) return;
    const WindowAxis& down = pool.window.axis[0];
    Pooled<T> joined{*first,
                     pool,
                     {pool.x->shape, {}, pool.x->type, pool.x->levels},
                     PoolWindows(pool, pool.x, pool.y)};
    if (!joined.windows || down.kernel > Min(2 * down.stride, 4)) return;
    joined.first.y = joined.pool.x = nullptr;
    graph.Replace(op, joined, {pool.x->producer});
  });
}

template <class T>
Kernel PooledKernel(const Pooled<T>& op, const Bands& bands) {
  constexpr int kBandFloats = 96 << 10;
  const Tensor& between = op.between;
  const int64_t pitch = RoundUp(between.channels(), Lanes()) * SizeOf(between.type) / 4;
  const int64_t floats = between.items() * between.pixels() * pitch;
  const int threads =
      Min(TaskCount(bands.cycles + 0.25 * static_cast<double>(floats)), ThreadCount());
  const Partition cut(op.windows->rows(), RoundUp(CeilDiv(floats, kBandFloats), threads));
  const auto task = [=, &op](int64_t band, int /*thread*/) {
    const Range pixels = op.windows->SourcePixels(cut[band]);
    const auto [rows, work] = ThreadScratch(pixels.count * pitch, bands.work_floats);
    const Codes to{
        {reinterpret_cast<uint8_t*>(rows), 4 * pitch}, op.between.type, op.between.levels};
    if (pixels.count > 0) bands.make(pixels, to, work);
    op.windows->Apply(PoolStencil(op.pool, {rows, pitch}, op.pool.y), cut[band], 0, pixels.first);
  };
  return {[=](const KernelContext& /*context*/) { ParallelTasks(cut.parts(), task); }};
}

}  // namespace doppio::cpu
