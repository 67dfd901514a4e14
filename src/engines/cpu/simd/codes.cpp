#include "engines/cpu/simd/targets.h"
// The rest is compiled for each target.
#include <utility>

#include "engines/cpu/simd/codes.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engines/cpu/simd/codes.cpp"
#include <hwy/foreach_target.h>

#include "engines/cpu/simd/narrow-inl.h"

HWY_BEFORE_NAMESPACE();
namespace doppio::cpu::HWY_NAMESPACE {
namespace {

template <class From, class To>
void Recode(const RecodeRows r) {
  const Coder coder{std::is_same_v<To, float> ? r.from.levels : r.to.levels};
  for (int row = 0; row < r.rows; ++row) {
    const From* from = r.from.As<From>()[row];
    To* to = r.to.As<To>()[row];
    if constexpr (std::is_same_v<From, To>) {
      memcpy(to, from, r.columns * sizeof(To));
    } else if constexpr (std::is_same_v<From, uint8_t> && std::is_same_v<To, int16_t>) {
      DOPPIO_INDEPENDENT
      for (int i = 0; i < r.columns; ++i) to[i] = static_cast<To>(from[i] - coder.levels.zero);
    } else if constexpr (std::is_same_v<To, float>) {
      ForVectors(0, r.columns, [&](auto part, int i) DOPPIO_BODY {
        part.Store(hn::Mul(coder.Steps(from + i, part), Splat(coder.levels.step)), to + i);
      });
    } else if constexpr (std::is_same_v<From, float>) {
      ForVectors(0, r.columns, [&](auto part, int i) DOPPIO_BODY {
        part.Store(coder.Rounded<To>(part.Load(from + i)), to + i);
      });
    }
  }
}

template <class To>
void Interleave(const RecodeRows r) {
  const Coder coder{r.to.levels};
  const ConstMatrix planes{r.from.As<float>().data, r.plane_stride};
  for (int next = 0; next < r.rows; next += kLanes) {
    const int row = Min(next, r.rows - kLanes);
    const auto codes = [&](int c) DOPPIO_BODY { return coder.Rounded<To>(Load(planes[c] + row)); };
    hn::StoreInterleaved3(codes(0), codes(1), codes(2), hn::Rebind<To, Floats>(),
                          r.to.As<To>()[row]);
  }
}

}  // namespace

void RunRecodeRows(const RecodeRows& rows) {
  RecodeRows r = rows;
  const auto is_dense = [&](const Codes& m) {
    return m.pitch == int64_t{r.columns} * SizeOf(m.type);
  };
  if (is_dense(r.from) && is_dense(r.to)) r.columns *= std::exchange(r.rows, 1);
  WithType(r.to.type, [&](auto to) DOPPIO_BODY {
    using To = decltype(to);
    if (r.plane_stride != 0) return Interleave<To>(rows);
    WithType(r.from.type, [&](auto from) DOPPIO_BODY { Recode<decltype(from), To>(r); });
  });
}

}  // namespace doppio::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace doppio::cpu {
DOPPIO_EXPORT(RecodeRows)
}  // namespace doppio::cpu
#endif
