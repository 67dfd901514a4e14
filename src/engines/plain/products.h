// Plain kernels for MatMul, and for convolution as im2col and a product.
#pragma once

#include <algorithm>

#include "engines/plain/backend.h"
#include "engines/plain/window_view.h"
#include "ops/conv.h"
#include "ops/matmul.h"

namespace doppio::plain {

// Copies pixels [first, first + rows) of all items to a float matrix with a row for each.
template <class Backend>
void LoadRows(const Backend& backend, const KernelContext& context, Value tensor, int64_t first,
              int64_t rows, float* matrix) {
  const ImageView from(tensor);
  const auto start = static_cast<int>(first * from.channels);
  backend.ForEach(
      context, rows * from.channels,
      DOPPIO_LAMBDA(int i) { matrix[i] = from.Get(from.ChannelsLastAt(start + i)); });
}

// The reverse, through an epilogue.
template <class Backend>
void StoreRows(const Backend& backend, const KernelContext& context, const float* matrix,
               int64_t first, int64_t rows, const Epilogue& finish, Value tensor) {
  const ImageView to(tensor);
  const EpilogueView epilogue(finish);
  const auto start = static_cast<int>(first * to.channels);
  backend.ForEach(
      context, rows * to.channels, DOPPIO_LAMBDA(int i) {
        const Position at = to.ChannelsLastAt(start + i);
        to.Set(at, epilogue.Apply(matrix[i], at));
      });
}

// Float operands are used where they are; others go through scratch memory.
struct MatMulScratch {
  float *a, *b, *y;
  size_t bytes;

  MatMulScratch(const MatMul& op, void* scratch) {
    BumpAllocator allocator(scratch);
    const auto place = [&](Value value) {
      return value->type == DType::kFloat ? DataOf(value) : allocator.Take(value->count());
    };
    a = place(op.a);
    b = place(op.b);
    y = place(op.y);
    bytes = allocator.bytes();
  }
};

inline size_t ScratchBytes(const MatMul& op) { return MatMulScratch(op, nullptr).bytes; }

template <class Backend>
void Run(const Backend& backend, const KernelContext& context, const MatMul& op) {
  const MatMulScratch floats(op, context.scratch);
  if (op.a->type != DType::kFloat) LoadRows(backend, context, op.a, 0, RowsOf(op.a), floats.a);
  if (op.b->type != DType::kFloat) LoadRows(backend, context, op.b, 0, RowsOf(op.b), floats.b);
  const int64_t m = op.y->shape[0], n = op.y->shape[1];
  backend.Gemm(context, {m,
                         n,
                         op.depth(),
                         {floats.a, op.a->shape[1], op.transpose_a},
                         {floats.b, op.b->shape[1], op.transpose_b},
                         {floats.y, n}});
  if (op.y->type != DType::kFloat || !op.epilogue.empty()) {
    StoreRows(backend, context, floats.y, 0, m, op.epilogue, op.y);
  }
}

// A convolution as products of three float matrices, for a block of output pixels at a time:
//   columns[pixel][group][tap][channel], filters[group][output][tap][channel],
//   outputs[pixel][group][output]
struct ConvMatrices {
  static constexpr int kRun = 16;  // The channels that share one piece of index arithmetic.

  WindowView window;
  int groups, taps, group_inputs, group_outputs, runs, output_pixels;
  int64_t depth, rows, block_rows;
  float *columns, *filters, *outputs;
  float* inputs;  // [pixel][channel] for all pixels, where the data gradient adds up.
  size_t bytes;

  ConvMatrices(const Window& geometry, int groups, Value x, Value y, bool sums_inputs,
               void* scratch)
      : window(geometry, x, y),
        groups(groups),
        taps(static_cast<int>(geometry.taps())),
        group_inputs(static_cast<int>(x->channels() / groups)),
        group_outputs(static_cast<int>(y->channels() / groups)),
        runs(CeilDiv(group_inputs, kRun)),
        output_pixels(static_cast<int>(y->pixels())),
        depth(int64_t{taps} * group_inputs),
        rows(RowsOf(y)) {
    constexpr int64_t kBlockFloats = 1 << 23;
    const int64_t row_floats = groups * depth + y->channels();
    block_rows = std::max<int64_t>(1, std::min(kBlockFloats / row_floats, rows));
    BumpAllocator allocator(scratch);
    columns = allocator.Take(block_rows * groups * depth);
    filters = allocator.Take(y->channels() * depth);
    outputs = allocator.Take(block_rows * y->channels());
    inputs = allocator.Take(sums_inputs ? x->count() : 0);
    bytes = allocator.bytes();
  }

  GemmProblem::Matrix Columns() const { return {columns, groups * depth, false, depth}; }
  GemmProblem::Matrix Filters(bool transposed) const {
    return {filters, depth, transposed, group_outputs * depth};
  }
  GemmProblem::Matrix Outputs(bool transposed) const {
    return {outputs, int64_t{groups} * group_outputs, transposed, group_outputs};
  }
};

template <class Backend>
void Im2col(const Backend& backend, const KernelContext& context, const ConvMatrices& m,
            Value input, int64_t first, int64_t rows) {
  const ImageView x(input);
  backend.ForEach(
      context, rows * m.groups * m.taps * m.runs, DOPPIO_LAMBDA(int i) {
        const int begin = i % m.runs * ConvMatrices::kRun;
        const int cell = i / m.runs;
        const int group = cell / m.taps % m.groups;
        const int row = static_cast<int>(first) + cell / m.taps / m.groups;
        const int pixel = m.window.Input(row % m.output_pixels, cell % m.taps);
        const int64_t from = x.Offset({row / m.output_pixels, group * m.group_inputs, pixel});
        float* to = m.columns + int64_t{cell} * m.group_inputs;
        for (int c = begin; c < Min(begin + ConvMatrices::kRun, m.group_inputs); ++c) {
          to[c] = pixel >= 0 ? x.elements.Get(from + c * x.channel_stride) : 0;
        }
      });
}

// Adds the columns of rows [first, first + rows) to `inputs`.
template <class Backend>
void Col2im(const Backend& backend, const KernelContext& context, const ConvMatrices& m,
            Value input, int64_t first, int64_t rows) {
  const auto pixels = static_cast<int>(input->pixels());
  const int64_t first_item = first / m.output_pixels;
  const int64_t items = CeilDiv(first + rows, m.output_pixels) - first_item;
  backend.ForEach(
      context, items * pixels * m.groups * m.runs, DOPPIO_LAMBDA(int i) {
        const int begin = i % m.runs * ConvMatrices::kRun;
        const int end = Min(begin + ConvMatrices::kRun, m.group_inputs);
        const int group = i / m.runs % m.groups;
        const int pixel = i / m.runs / m.groups % pixels;
        const int64_t item = first_item + i / m.runs / m.groups / pixels;
        float* to = m.inputs + ((item * pixels + pixel) * m.groups + group) * m.group_inputs;
        m.window.ForEachCovering(pixel, [&](int output, int tap) {
          const int64_t row = item * m.output_pixels + output - first;
          if (row < 0 || row >= rows) return;
          const float* from =
              m.columns + ((row * m.groups + group) * m.taps + tap) * m.group_inputs;
          for (int c = begin; c < end; ++c) to[c] += from[c];
        });
      });
}

template <class Backend>
void Clear(const Backend& backend, const KernelContext& context, float* values, int64_t count) {
  backend.ForEach(
      context, count, DOPPIO_LAMBDA(int i) { values[i] = 0; });
}

inline ConvMatrices MatricesOf(const Conv& op, void* scratch) {
  return {op.window, op.groups, op.x, op.y, false, scratch};
}
inline ConvMatrices MatricesOf(const ConvDataGrad& op, void* scratch) {
  return {op.window, op.groups, op.dx, op.dy, true, scratch};
}
inline ConvMatrices MatricesOf(const ConvWeightGrad& op, void* scratch) {
  return {op.window, op.groups, op.x, op.dy, false, scratch};
}

template <class T>
auto ScratchBytes(const T& op) -> decltype(MatricesOf(op, nullptr).bytes) {
  return MatricesOf(op, nullptr).bytes;
}

template <class Backend>
void Run(const Backend& backend, const KernelContext& context, const Conv& op) {
  const ConvMatrices m = MatricesOf(op, context.scratch);
  LoadRows(backend, context, op.w, 0, RowsOf(op.w), m.filters);
  for (int64_t first = 0; first < m.rows; first += m.block_rows) {
    const int64_t rows = std::min(m.block_rows, m.rows - first);
    Im2col(backend, context, m, op.x, first, rows);
    backend.Gemm(context, {rows, m.group_outputs, m.depth, m.Columns(), m.Filters(true),
                           m.Outputs(false), false, m.groups});
    StoreRows(backend, context, m.outputs, first, rows, op.epilogue, op.y);
  }
}

template <class Backend>
void Run(const Backend& backend, const KernelContext& context, const ConvDataGrad& op) {
  const ConvMatrices m = MatricesOf(op, context.scratch);
  LoadRows(backend, context, op.w, 0, RowsOf(op.w), m.filters);
  Clear(backend, context, m.inputs, op.dx->count());
  for (int64_t first = 0; first < m.rows; first += m.block_rows) {
    const int64_t rows = std::min(m.block_rows, m.rows - first);
    LoadRows(backend, context, op.dy, first, rows, m.outputs);
    backend.Gemm(context, {rows, m.depth, m.group_outputs, m.Outputs(false), m.Filters(false),
                           m.Columns(), false, m.groups});
    Col2im(backend, context, m, op.dx, first, rows);
  }
  StoreRows(backend, context, m.inputs, 0, RowsOf(op.dx), op.epilogue, op.dx);
}

template <class Backend>
void Run(const Backend& backend, const KernelContext& context, const ConvWeightGrad& op) {
  const ConvMatrices m = MatricesOf(op, context.scratch);
  Clear(backend, context, m.filters, op.dw->count());
  for (int64_t first = 0; first < m.rows; first += m.block_rows) {
    const int64_t rows = std::min(m.block_rows, m.rows - first);
    Im2col(backend, context, m, op.x, first, rows);
    LoadRows(backend, context, op.dy, first, rows, m.outputs);
    backend.Gemm(context, {m.group_outputs, m.depth, rows, m.Outputs(true), m.Columns(),
                           m.Filters(false), true, m.groups});
  }
  StoreRows(backend, context, m.filters, 0, RowsOf(op.dw), Epilogue{}, op.dw);
}

}  // namespace doppio::plain
