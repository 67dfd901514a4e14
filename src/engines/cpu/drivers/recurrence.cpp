// Recurrence and its gradient. At each step a task multiplies for a block of the streams and units,
// and takes that block through the cells while its sums are in the cache.
#include "engines/cpu/drivers/drivers.h"

#include "engines/cpu/simd/cells.h"
#include "engines/cpu/simd/product.h"

namespace doppio::cpu {
namespace {

// The weights as `count` packed matrices with a column for each unit. Forward there is one for each
// gate, and backward one that is as deep as all of them.
struct PackedMatrices {
  int count, depth, units;

  int64_t floats_each() const { return int64_t{RoundUp(units, Lanes())} * depth; }
};

// T without its w.
template <class T>
struct PackedSteps {
  static constexpr bool kForward = std::is_same_v<T, Recurrence>;
  static constexpr const char* kKind = kForward ? "PackedRecurrence" : "PackedRecurrenceGrad";
  T steps;
  PackedMatrices matrices;
  Value packed = nullptr;

  void Declare(Operands& operands) {
    steps.Declare(operands);
    operands.Read(packed, Role::kOwn);
  }
};

template <class T>
void PackAhead(Graph& graph, Op& op, T steps) {
  constexpr bool kForward = PackedSteps<T>::kForward;
  if (steps.streams() == 0) return;
  const PackedMatrices m{kForward ? GateCount(steps.cell) : 1,
                         kForward ? steps.units : steps.width(), steps.units};
  const auto pack = [=](const float* w, float* packed) {
    const Partition strips = Partition::AtMost(m.units, 4 * PanelWidth(), PanelWidth());
    ParallelRanges(m.count * strips.parts(), 0.5 * m.depth * strips.longest(), [&](Range tasks) {
      for (int task = tasks.first; task < tasks.end(); ++task) {
        const int64_t gate = task / strips.parts();
        const Range units = strips[task % strips.parts()];
        const ConstMatrix whole{w, m.units};
        Pack{.depth = m.depth,
             .columns = units.count,
             .from = kForward ? whole.From(gate * m.units + units.first, 0)
                              : whole.From(0, units.first),
             .transposed = kForward,
             .to = packed + gate * m.floats_each() + int64_t{units.first} * m.depth}
            .Run();
      }
    });
  };
  graph.InsertBefore(op);
  Value packed = Packed(graph, std::exchange(steps.w, nullptr), m.count * m.floats_each(), pack,
                        {'R', m.count, m.depth, kForward});
  graph.Replace(op, PackedSteps<T>{steps, m, packed});
}

// The product of one step, cut into tasks.
class StepProduct {
 public:
  StepProduct(int streams, const PackedMatrices& matrices, Value packed)
      : m_(matrices),
        packed_(packed),
        grid_(GridFor(streams, matrices)),
        offsets_(Multiples(grid_.rows.longest(), matrices.depth)) {}

  // Multiplies the rows of `a`, and calls finish(stream, units, sums) with a row of sums for each
  // matrix. Odd steps take the matrices in reverse, and so start with those that are in the cache.
  template <class Finish>
  void Run(int step, const float* a, const Finish& finish) const {
    ParallelTasks(grid_.blocks(), [&](int64_t task, int /*thread*/) {
      const auto [streams, units] = grid_[task];
      const int64_t width = RoundUp(units.count, Lanes()), pitch = OddLines(m_.count * width);
      const Matrix<float> sums{ThreadScratch(streams.count * pitch)[0], pitch};
      for (int i = 0; i < m_.count; ++i) {
        const int matrix = step % 2 == 0 ? i : m_.count - 1 - i;
        Multiply(a + int64_t{streams.first} * m_.depth, streams.count,
                 packed_->As() + matrix * m_.floats_each() + int64_t{units.first} * m_.depth,
                 Int(width), sums.From(0, matrix * width));
      }
      for (int i = 0; i < streams.count; ++i)
        finish(streams.first + i, units, ConstMatrix{sums[i], width});
    });
  }

 private:
  // Threads share out the units first, so that each keeps its part of the weights in its cache.
  static Grid GridFor(int streams, const PackedMatrices& m) {
    constexpr int kMostStreams = 96;
    const double cycles = m.count * ProductCycles(Max(streams, 3), m.units, m.depth);
    const int tasks = Min(TaskCount(cycles), ThreadCount());
    const Partition units(m.units, tasks,
                          streams == 1 ? PackedRowProduct::Columns() : PanelWidth());
    return {{streams, Max(tasks / units.parts(), CeilDiv(streams, kMostStreams))}, units};
  }

  void Multiply(const float* a, int rows, const float* b, int columns,
                const Matrix<float>& sums) const {
    const int wide = rows == 1 ? columns - columns % PackedRowProduct::Columns() : 0;
    if (wide > 0) PackedRowProduct{wide, m_.depth, a, b, sums.data}.Run();
    if (wide == columns) return;
    Product{.rows = rows,
            .columns = columns - wide,
            .depth = m_.depth,
            .a = a,
            .row_offsets = offsets_.data(),
            .b = b + int64_t{wide} * m_.depth,
            .sink = {sums.From(0, wide)}}
        .Run();
  }

  PackedMatrices m_;
  Value packed_;
  Grid grid_;
  std::vector<int> offsets_;
};

// Where some units start in a row of a matrix, or null if the matrix is absent.
float* At(Value matrix, int64_t row, Range units) {
  return matrix != nullptr ? matrix->As() + row * matrix->shape[1] + units.first : nullptr;
}

void RunForward(const Recurrence& op, const StepProduct& product) {
  const int streams = op.streams();
  const int64_t state = op.first[0]->count();
  if (op.last[1] != nullptr) std::copy_n(op.first[1]->As(), state, op.last[1]->As());
  const float* h = op.first[0]->As();
  for (int step = 0; step < op.steps(); ++step) {
    product.Run(step, h, [&](int64_t stream, Range units, const ConstMatrix& sums) {
      const int64_t row = int64_t{step} * streams + stream;
      const float cont = op.cont->As()[row];
      CellRun{.cell = op.cell,
              .count = units.count,
              .cont = cont,
              .x = {At(op.x, row, units), op.units},
              .bias = {op.bias->As() + stream * op.bias_pitch() + units.first, op.units},
              .sums = sums,
              .c = At(op.last[1], stream, units),
              .h = At(op.y, row, units),
              .slopes = {At(op.slopes, row, units), op.units}}
          .Run();
      if (op.recalled == nullptr) return;
      const float* earlier = h + stream * op.units + units.first;
      std::transform(earlier, earlier + units.count, At(op.recalled, row, units),
                     [cont](float value) { return cont * value; });
    });
    h = op.y->As() + step * state;
  }
  std::copy_n(h, state, op.last[0]->As());
}

void RunBackward(const RecurrenceGrad& op, const StepProduct& product, float* scratch) {
  const int streams = op.streams();
  const Matrix<float> dc{scratch, op.units};
  const float* zeros = dc[streams];
  std::fill(dc[0], dc[streams + 1], 0.0F);
  std::fill_n(op.dbias->As(), op.dbias->count(), 0.0F);
  for (int step = op.steps() - 1; step >= 0; --step) {
    const bool is_last = step == op.steps() - 1;
    const auto finish = [&](int64_t stream, Range units, const ConstMatrix& sums) {
      const int64_t row = int64_t{step} * streams + stream;
      CellGradRun{.cell = op.cell,
                  .count = units.count,
                  .cont = is_last ? 0 : op.cont->As()[row + streams],
                  .dy = At(op.dy, row, units),
                  .sums = sums.data,
                  .slopes = {At(op.slopes, row, units), op.units},
                  .dc = dc[stream] + units.first,
                  .dz = {At(op.dz, row, units), op.units},
                  .dbias = {At(op.dbias, stream, units), op.units}}
          .Run();
    };
    if (is_last) {
      for (int stream = 0; stream < streams; ++stream) finish(stream, {0, op.units}, {zeros});
    } else {
      product.Run(step, At(op.dz, int64_t{step + 1} * streams, {}), finish);
    }
  }
}

Kernel ForwardKernel(const PackedSteps<Recurrence>& op) {
  const StepProduct product(op.steps.streams(), op.matrices, op.packed);
  return {[&op, product](const KernelContext& /*context*/) { RunForward(op.steps, product); }};
}

Kernel BackwardKernel(const PackedSteps<RecurrenceGrad>& op) {
  const StepProduct product(op.steps.streams(), op.matrices, op.packed);
  const auto run = [&op, product](const KernelContext& context) {
    RunBackward(op.steps, product, static_cast<float*>(context.scratch));
  };
  return {run, sizeof(float) * (op.steps.streams() + 1) * op.steps.units};
}

}  // namespace

void RewriteRecurrences(Graph& graph) {
  graph.ForEach(PackAhead<Recurrence>);
  graph.ForEach(PackAhead<RecurrenceGrad>);
}

Implementations RecurrenceImplementations() {
  return {Implement<PackedSteps<Recurrence>>("recurrence", ForwardKernel),
          Implement<PackedSteps<RecurrenceGrad>>("recurrence gradient", BackwardKernel)};
}

}  // namespace doppio::cpu
