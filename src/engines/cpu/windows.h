// Drives Stencil over whole images.
#pragma once

#include <memory>

#include "engines/cpu/correlation.h"
#include "engines/cpu/stencil.h"

namespace doppio::cpu {

// The runs of every row of a result, worked out once, so that no kernel looks for an edge.
class Windows {
 public:
  // Null where the windows are so large and so often cut off that the tables would be too long.
  static std::shared_ptr<const Windows> Of(const Correlation& c);

  int rows() const { return c_.items * c_.y.out; }  // Of all the items.
  int width() const { return c_.x.out; }
  double cycles_per_row() const { return cycles_per_row_; }

  // The stencil's results start at row `origin`.
  void Apply(Stencil stencil, Range rows, int origin = 0) const;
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
  std::vector<Stencil::Rows3x3> rows3x3_;  // By span, if the window is such.
  std::vector<PixelRun> runs_;
  std::vector<PixelRun::Tap> taps_;
};

// A depthwise convolution or its data gradient, without its result.
struct DepthwiseFilter {
  std::shared_ptr<const Windows> windows;
  Value x = nullptr, packed = nullptr;
  Epilogue epilogue;

  Stencil To(const Matrix<float>& y) const;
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

}  // namespace doppio::cpu
