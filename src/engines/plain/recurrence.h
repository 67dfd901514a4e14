// Plain kernels for Recurrence and its gradient: a product and then the cells, for each step.
#pragma once

#include <functional>

#include "engines/plain/products.h"
#include "ops/recurrence.h"

namespace doppio::plain {

// The product of one step: sums = operand * w^T forward, and operand * w backward.
struct StepProduct {
  Elements operand;
  float* sums;
  std::function<void()> run;
};

template <class Cell, class Backend>
void RunSteps(const Backend& backend, const KernelContext& context, const Recurrence& op,
              const StepProduct& product) {
  const int units = op.units, streams = op.streams(), bias_pitch = op.bias_pitch();
  const int64_t count = int64_t{streams} * units;
  const Elements operand = product.operand, x(op.x), y(op.y), recalled(op.recalled);
  const float *sums = product.sums, *conts = DataOf(op.cont), *bias = DataOf(op.bias);
  const float *first_h = DataOf(op.first[0]), *first_c = DataOf(op.first[1]);
  float *h = DataOf(op.last[0]), *memory = DataOf(op.last[1]), *all_slopes = DataOf(op.slopes);
  backend.ForEach(
      context, count, DOPPIO_LAMBDA(int i) {
        operand.Set(i, h[i] = first_h[i]);
        if (Cell::kHasMemory) memory[i] = first_c[i];
      });
  for (int step = 0; step < op.steps(); ++step) {
    product.run();
    backend.ForEach(
        context, count, DOPPIO_LAMBDA(int i) {
          const int stream = i / units, unit = i % units, row = step * streams + stream;
          const float cont = conts[row];
          float z[Cell::kGates], slopes[Cell::kSlopes];
          for (int k = 0; k < Cell::kGates; ++k) {
            z[k] = x.Get((row * Cell::kGates + k) * units + unit) +
                   bias[stream * bias_pitch + k * units + unit] +
                   cont * sums[(stream * Cell::kGates + k) * units + unit];
          }
          if (recalled.data != nullptr) recalled.Set(row * units + unit, cont * h[i]);
          float c = Cell::kHasMemory ? memory[i] : 0;
          const float next = h[i] = Cell::Forward(z, cont, c, slopes);
          if (Cell::kHasMemory) memory[i] = c;
          operand.Set(i, next);
          y.Set(row * units + unit, next);
          for (int k = 0; all_slopes != nullptr && k < Cell::kSlopes; ++k)
            all_slopes[(int64_t{row} * Cell::kSlopes + k) * units + unit] = slopes[k];
        });
  }
}

// `dc` has room for a state.
template <class Cell, class Backend>
void RunSteps(const Backend& backend, const KernelContext& context, const RecurrenceGrad& op,
              const StepProduct& product, float* dc) {
  const int units = op.units, streams = op.streams();
  const Elements operand = product.operand, dy(op.dy), all_dz(op.dz);
  const float *sums = product.sums, *conts = DataOf(op.cont), *all_slopes = DataOf(op.slopes);
  float* dbias = DataOf(op.dbias);
  for (int step = op.steps() - 1; step >= 0; --step) {
    const bool is_last = step == op.steps() - 1;
    if (!is_last) product.run();
    backend.ForEach(
        context, int64_t{streams} * units, DOPPIO_LAMBDA(int i) {
          const int stream = i / units, unit = i % units, row = step * streams + stream;
          float slopes[Cell::kSlopes], dz[Cell::kGates];
          for (int k = 0; k < Cell::kSlopes; ++k)
            slopes[k] = all_slopes[(int64_t{row} * Cell::kSlopes + k) * units + unit];
          const float later = is_last ? 0 : conts[row + streams] * sums[i];
          if (is_last) dc[i] = 0;
          Cell::Backward(slopes, dy.Get(row * units + unit) + later, dc[i], dz);
          for (int k = 0; k < Cell::kGates; ++k) {
            const int at = (stream * Cell::kGates + k) * units + unit;
            dbias[at] = dz[k] + (is_last ? 0 : dbias[at]);
            operand.Set(at, dz[k]);
            all_dz.Set((row * Cell::kGates + k) * units + unit, dz[k]);
          }
        });
  }
}

// The floats that the steps work in. Weights that are floats are used where they are.
struct StepScratch {
  float *operand, *sums, *dc, *w;
  size_t bytes;

  StepScratch(const Sequences& op, void* scratch, bool widens_weights = true) {
    BumpAllocator allocator(scratch);
    operand = allocator.Take(int64_t{op.streams()} * op.width());
    sums = allocator.Take(int64_t{op.streams()} * op.width());
    dc = allocator.Take(int64_t{op.streams()} * op.units);
    const bool is_copied = widens_weights && op.w->type != DType::kFloat;
    w = is_copied ? allocator.Take(op.w->count()) : DataOf(op.w);
    bytes = allocator.bytes();
  }
};

// Runs either op in `scratch`, where multiply() makes the sums of an operand of this type.
template <class Backend, class T>
void RunSteps(const Backend& backend, const KernelContext& context, const T& op,
              const StepScratch& scratch, DType operand_type, std::function<void()> multiply) {
  StepProduct product{{}, scratch.sums, std::move(multiply)};
  product.operand.data = scratch.operand;
  product.operand.type = operand_type;
  WithCell(op.cell, [&]<class Cell>(Cell) {
    if constexpr (std::is_same_v<T, Recurrence>) {
      RunSteps<Cell>(backend, context, op, product);
    } else {
      RunSteps<Cell>(backend, context, op, product, scratch.dc);
    }
  });
}

inline size_t ScratchBytes(const Sequences& op) { return StepScratch(op, nullptr).bytes; }

template <class Backend, std::derived_from<Sequences> T>
void Run(const Backend& backend, const KernelContext& context, const T& op) {
  constexpr bool kForward = std::is_same_v<T, Recurrence>;
  const StepScratch scratch(op, context.scratch);
  if (op.w->type != DType::kFloat) LoadRows(backend, context, op.w, 0, op.width(), scratch.w);
  const int columns = kForward ? op.width() : op.units, depth = kForward ? op.units : op.width();
  RunSteps(backend, context, op, scratch, DType::kFloat, [&] {
    backend.Gemm(context, {op.streams(),
                           columns,
                           depth,
                           {scratch.operand, depth},
                           {scratch.w, op.units, kForward},
                           {scratch.sums, columns}});
  });
}

}  // namespace doppio::plain
