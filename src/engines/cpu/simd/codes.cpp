#include "engines/cpu/simd/targets.h"
// The rest is compiled for each target.
#include <utility>

#include "engines/cpu/simd/codes.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engines/cpu/simd/codes.cpp"
#include <hwy/foreach_target.h>

#include "engines/cpu/simd/integers-inl.h"

HWY_BEFORE_NAMESPACE();
namespace doppio::cpu::HWY_NAMESPACE {
namespace {

template <class From, class To>
void Recode(const RecodeRows r) {
  const Coder coder{std::is_same_v<To, float> ? r.from.levels : r.to.levels};
  for (int row = 0; row < r.rows; ++row) {
    const auto* from = reinterpret_cast<const From*>(r.from[row]);
    auto* to = reinterpret_cast<To*>(r.to[row]);
    if constexpr (std::is_same_v<From, To>) {
      memcpy(to, from, r.columns);
    } else if constexpr (sizeof(From) == 1 && sizeof(To) == 2) {
      DOPPIO_INDEPENDENT
      for (int i = 0; i < r.columns; ++i) to[i] = static_cast<To>(from[i] - coder.levels.zero);
    } else {
      ForVectors(0, r.columns, [&](auto part, int i) DOPPIO_BODY {
        if constexpr (sizeof(From) == 1) {
          part.Store(coder.Value(coder.Steps(from + i, part)), to + i);
        } else if constexpr (sizeof(To) == 1) {
          coder.Store(coder.Steps(part.Load(from + i)), to + i, part);
        } else {
          part.Store(hn::DemoteTo(hn::Rebind<To, Floats>(), coder.Steps(part.Load(from + i))),
                     to + i);
        }
      });
    }
  }
}

}  // namespace

void RunRecodeRows(const RecodeRows& rows) {
  RecodeRows r = rows;
  const auto is_dense = [&](const Codes& m) {
    return m.pitch == int64_t{r.columns} * SizeOf(m.type);
  };
  if (is_dense(r.from) && is_dense(r.to)) r.columns *= std::exchange(r.rows, 1);
  const bool is_float = r.from.type == DType::kFloat;
  if (r.to.type == DType::kFloat) return Recode<uint8_t, float>(r);
  if (r.to.type == DType::kByte)
    return is_float ? Recode<float, uint8_t>(r) : Recode<uint8_t, uint8_t>(r);
  is_float ? Recode<float, int16_t>(r) : Recode<uint8_t, int16_t>(r);
}

}  // namespace doppio::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace doppio::cpu {
DOPPIO_EXPORT(RecodeRows)
}  // namespace doppio::cpu
#endif
