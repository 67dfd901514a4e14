// The matrices that the vectorised routines read and write.
#pragma once

#include <cstdint>

#include "ops/tensor.h"

namespace doppio::cpu {

// The floats in a vector of the best instruction set that this machine has.
int Lanes();

// A matrix whose rows are `pitch` apart: the pixels of a channels-last image. It may be absent.
template <class T>
struct Matrix {
  T* data = nullptr;
  int64_t pitch = 0;

  explicit operator bool() const { return data != nullptr; }
  T* operator[](int64_t row) const { return data + row * pitch; }
  Matrix From(int64_t row, int64_t column) const {
    return {data != nullptr ? (*this)[row] + column : nullptr, pitch};
  }
};
using ConstMatrix = Matrix<const float>;

// A matrix of floats, or of the bytes, shorts or bf16 that stand for them. Its pitch is in bytes.
struct Codes : Matrix<uint8_t> {
  DType type = DType::kFloat;
  Levels levels;

  Codes From(int64_t row, int64_t column) const {
    return {Matrix::From(row, column * SizeOf(type)), type, levels};
  }
  template <class T>
  Matrix<T> As() const {
    return {reinterpret_cast<T*>(data), pitch / static_cast<int64_t>(sizeof(T))};
  }
};

// Activations that an epilogue has besides the kinds of ReLU. The first is ReLU, and then a bound.
enum class Curve : uint8_t { kNone, kStopsAtSix, kHardSwish };

// Where a routine puts its results: an output y with its Epilogue. The residual may be y itself.
struct Sink {
  Matrix<float> y;
  const float* bias = nullptr;
  ConstMatrix residual, gate;
  float slope = 1;
  // See WideEpilogue. Neither counts where the slope is 1.
  const float* slopes = nullptr;
  Curve curve = Curve::kNone;

  Sink From(int64_t row, int64_t column) const {
    return {y.From(row, column),
            bias != nullptr ? bias + column : nullptr,
            residual.From(row, column),
            gate.From(row, column),
            slope,
            slopes != nullptr ? slopes + column : nullptr,
            curve};
  }

  // The sink for one term of a sum that accumulates in y. The first term brings the bias and the
  // residual, later ones add to y, and only the last applies the activation.
  Sink Term(bool first, bool last) const {
    return {y,
            first ? bias : nullptr,
            first ? residual : ConstMatrix{y.data, y.pitch},
            last ? gate : ConstMatrix{},
            last ? slope : 1,
            slopes,
            curve};
  }
};

}  // namespace doppio::cpu
