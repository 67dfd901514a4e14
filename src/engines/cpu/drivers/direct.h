// Direct convolution, for the kernels that join it to its neighbours.
#pragma once

#include "engines/cpu/drivers/pooled.h"

namespace doppio::cpu {

// With fewer channels an image is read as it lies, which spares a net's input its conversion.
constexpr int kThin = 8;

// A source that has all the pixels that the taps reach: those of the real one from (top, left).
struct Bordered {
  Value x = nullptr;
  int top = 0, left = 0;

  void Declare(Operands& operands) {
    if (x != nullptr) operands.Read(x, x->channels() < kThin ? Role::kAny : Role::kImage);
  }
};

struct DirectConv {
  static constexpr const char* kKind = "DirectConv";
  Correlation c;
  Bordered source;
  Value packed = nullptr, y = nullptr;
  WideEpilogue epilogue;

  // Whether it gains by being made in bands.
  bool IsLight() const {
    return !c.backward && c.groups == 1 && c.inputs * c.taps() <= kLightDepth;
  }
  void Declare(Operands& operands) {
    source.Declare(operands);
    operands.Read(packed, Role::kOwn);
    epilogue.Declare(operands);
    operands.Write(y, Role::kImage);
  }
};

// For one that is light.
Bands DirectBands(const DirectConv& conv);

}  // namespace doppio::cpu
