// The part of LSTM and RNN that goes step by step, and its gradient. There are T steps of N
// independent streams, a cell has H units, and each unit has G gates.
#pragma once

#include <array>

#include "ops/functors.h"
#include "ops/graph.h"

namespace doppio {

struct ExactActivations {
  DOPPIO_INLINE static float Sigmoid(float x) { return fn::Sigmoid{}.Value(x); }
  DOPPIO_INLINE static float TanH(float x) { return fn::TanH{}.Value(x); }
};

// A cell takes one unit through one step. Forward() returns h, updates the memory c, and leaves the
// slopes that make Backward() linear. That finds dz, and turns dc into the earlier step's.

// c = cont * sigmoid(f) * c + sigmoid(i) * tanh(g), and h = sigmoid(o) * tanh(c).
struct LstmCell {
  static constexpr bool kHasMemory = true;
  static constexpr int kGates = 4, kSlopes = 6;
  enum : uint8_t { kInput, kForget, kOutput, kCandidate, kOutputByMemory, kMemoryByMemory };

  template <class Activations = ExactActivations>
  DOPPIO_INLINE static float Forward(const float* z, float cont, float& c, float* slopes) {
    const float i = Activations::Sigmoid(z[kInput]), f = Activations::Sigmoid(z[kForget]);
    const float o = Activations::Sigmoid(z[kOutput]), g = Activations::TanH(z[kCandidate]);
    const float earlier = cont * c;
    c = f * earlier + i * g;
    const float squashed = Activations::TanH(c);
    slopes[kInput] = g * fn::Sigmoid{}.Slope(i);
    slopes[kForget] = earlier * fn::Sigmoid{}.Slope(f);
    slopes[kOutput] = squashed * fn::Sigmoid{}.Slope(o);
    slopes[kCandidate] = i * fn::TanH{}.Slope(g);
    slopes[kOutputByMemory] = o * fn::TanH{}.Slope(squashed);
    slopes[kMemoryByMemory] = cont * f;
    return o * squashed;
  }

  DOPPIO_INLINE static void Backward(const float* slopes, float dh, float& dc, float* dz) {
    dc += dh * slopes[kOutputByMemory];
    dz[kInput] = dc * slopes[kInput];
    dz[kForget] = dc * slopes[kForget];
    dz[kOutput] = dh * slopes[kOutput];
    dz[kCandidate] = dc * slopes[kCandidate];
    dc *= slopes[kMemoryByMemory];
  }
};

// h = tanh(z)
struct RnnCell {
  static constexpr bool kHasMemory = false;
  static constexpr int kGates = 1, kSlopes = 1;

  template <class Activations = ExactActivations>
  DOPPIO_INLINE static float Forward(const float* z, float /*cont*/, float& /*c*/, float* slopes) {
    const float h = Activations::TanH(z[0]);
    slopes[0] = fn::TanH{}.Slope(h);
    return h;
  }

  DOPPIO_INLINE static void Backward(const float* slopes, float dh, float& /*dc*/, float* dz) {
    dz[0] = dh * slopes[0];
  }
};

enum class CellKind : uint8_t { kLstm, kRnn };

// Returns visit(cell).
template <class Visit>
auto WithCell(CellKind kind, const Visit& visit) {
  return kind == CellKind::kLstm ? visit(LstmCell{}) : visit(RnnCell{});
}

inline int GateCount(CellKind kind) {
  return WithCell(kind, []<class Cell>(Cell) { return Cell::kGates; });
}

inline int SlopeCount(CellKind kind) {
  return WithCell(kind, []<class Cell>(Cell) { return Cell::kSlopes; });
}

// What both ops know of the sequences. A matrix of T * N rows has one step after another, and one
// of G * H columns has one gate after another.
struct Sequences {
  CellKind cell = CellKind::kLstm;
  int units = 0;
  Value cont = nullptr;  // [T, N]
  Value w = nullptr;     // [G * H, H]

  int steps() const { return static_cast<int>(cont->shape[0]); }
  int streams() const { return static_cast<int>(cont->shape[1]); }
  int width() const { return GateCount(cell) * units; }
  void Declare(Operands& operands) {
    operands.Read(cont, Role::kPlain);
    operands.Read(w, Role::kMatrix);
  }
};

// At step t, z = x[t] + bias + cont[t] * h * w^T, and the cell makes of it the next h, which is
// y[t].
struct Recurrence : Sequences {
  static constexpr const char* kKind = "Recurrence";
  Value x = nullptr;                     // [T * N, G * H]
  Value bias = nullptr;                  // [1, G * H], or with a row for each stream.
  Value y = nullptr;                     // [T * N, H]
  std::array<Value, 2> first{}, last{};  // h and, if the cell has one, c. Each is [N, H].
  // Optional, for the gradients.
  Value slopes = nullptr;    // [T * N, Cell::kSlopes * H]
  Value recalled = nullptr;  // [T * N, H]: cont[t] times the h before step t.

  int bias_pitch() const { return bias->shape[0] > 1 ? width() : 0; }
  void Declare(Operands& operands) {
    Sequences::Declare(operands);
    operands.Read(x, Role::kMatrix);
    operands.Read(bias, Role::kPlain);
    for (Value& state : first) operands.Read(state, Role::kPlain);
    operands.Write(y, Role::kMatrix);
    for (Value& state : last) operands.Write(state, Role::kPlain);
    operands.Write(slopes, Role::kPlain);
    operands.Write(recalled, Role::kMatrix);
  }
};

// From the last step to the first, the cell makes dz[t] of dh = dy[t] + cont[t + 1] * dz[t + 1] *
// w. No gradient comes from the last state or goes to the first.
struct RecurrenceGrad : Sequences {
  static constexpr const char* kKind = "RecurrenceGrad";
  Value slopes = nullptr, dy = nullptr;
  Value dz = nullptr;     // [T * N, G * H]
  Value dbias = nullptr;  // [N, G * H]: the sum of dz over the steps.

  void Declare(Operands& operands) {
    Sequences::Declare(operands);
    operands.Read(slopes, Role::kPlain);
    operands.Read(dy, Role::kMatrix);
    operands.Write(dz, Role::kMatrix);
    operands.Write(dbias, Role::kPlain);
  }
};

}  // namespace doppio
