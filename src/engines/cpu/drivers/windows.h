// Drives Stencil over whole images.
#pragma once

#include <memory>

#include "engines/cpu/drivers/correlation.h"
#include "engines/cpu/drivers/recode.h"
#include "engines/cpu/simd/stencil.h"
#include "ops/pool.h"

namespace doppio::cpu {

// The PixelRuns of every row of a result. They are worked out once, when the plan is made, so that
// the inner loops never test for an edge.
class Windows {
 public:
  // Null where the windows are so large and so often cut off that the tables would be too long.
  static std::shared_ptr<const Windows> Of(const Correlation& c);

  int rows() const { return c_.items * c_.y.out; }  // Of all the items.
  const Correlation& correlation() const { return c_; }
  int width() const { return c_.x.out; }
  double cycles_per_row() const { return cycles_per_row_; }

  // The pixels of the source that some rows of the result read, going forward.
  Range SourcePixels(Range rows) const;

  // The stencil's results start at row `origin`, and its source at pixel `source_origin`.
  void Apply(Stencil stencil, Range rows, int origin = 0, int source_origin = 0) const;
  void ApplyToAll(const Stencil& stencil) const;

 private:
  struct Row {
    int first_run, source;
    int span;
  };

  Correlation c_;
  double cycles_per_row_ = 0;
  int runs_per_row_ = 0;
  std::vector<Row> rows_;
  std::vector<Stencil::WholeRows> whole_rows_;  // By span, if the window is such.
  std::vector<PixelRun> runs_;
  std::vector<PixelRun::Tap> taps_;
};

// For a Pool or a PoolGrad. Null if Stencil cannot do it. It takes codes by whole words.
template <class T>
std::shared_ptr<const Windows> PoolWindows(const T& op, Value source, Value result) {
  const int words = Int(source->channels() * SizeOf(source->type) / 4);
  const auto c = Correlation::Of(op.window, words, source, result, std::is_same_v<T, PoolGrad>);
  return c && (op.argmax == nullptr || op.argmax->type == DType::kByte) ? Windows::Of(*c) : nullptr;
}

template <class T>
Stencil PoolStencil(const T& op, const ConstMatrix& source, Value result) {
  Stencil::Kind of_maximum = std::is_same_v<T, Pool> ? Stencil::kMax : Stencil::kUnpool;
  if (result->type == DType::kByte) of_maximum = Stencil::kMaxOfBytes;
  if (result->type == DType::kBfloat16) of_maximum = Stencil::kMaxOfBf16;
  return {.kind = op.method == PoolMethod::kMax ? of_maximum : Stencil::kAverage,
          .x = source,
          .argmax = {DataOf<uint8_t>(op.argmax), result->channels()},
          .sink = SinkOf(CodesOf(result).As<float>(),
                         result->type == DType::kByte ? Epilogue{} : op.epilogue)};
}

// A depthwise convolution or its data gradient, without its result.
struct DepthwiseFilter {
  std::shared_ptr<const Windows> windows;
  Value x = nullptr, packed = nullptr;  // That x may be codes.
  WideEpilogue epilogue;

  Stencil To(const Codes& y) const;
  void Declare(Operands& operands) {
    operands.Read(x, Role::kImage);
    operands.Read(packed, Role::kOwn);
    epilogue.Declare(operands);
  }
};

struct DepthwiseConv {
  static constexpr const char* kKind = "DepthwiseConv";
  DepthwiseFilter filter;
  Value y = nullptr;

  void Declare(Operands& operands) {
    filter.Declare(operands);
    operands.Write(y, Role::kImage);
  }
};

// That which makes x, if the convolution c can take it on.
const DepthwiseFilter* FusibleDepthwise(const Op& op, const Correlation& c, Value x);

}  // namespace doppio::cpu
