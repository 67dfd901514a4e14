// What the drivers share. A driver is the portable half of a kernel: it cuts an op into tasks for
// the thread pool, and each task calls the vectorised routines of ../simd.
#pragma once

#include <algorithm>
#include <functional>
#include <initializer_list>
#include <optional>
#include <vector>

#include "core/threads.h"
#include "engines/cpu/simd/sink.h"
#include "engines/views.h"
#include "plan/passes.h"

namespace doppio::cpu {

using Implementations = std::vector<Implementation>;

inline int Int(int64_t value) { return static_cast<int>(value); }

struct Range {
  int first = 0, count = 0;

  int end() const { return first + count; }
};

// Divides [0, size) into nearly equal parts that start at multiples of `unit`. No part is empty
// unless size is 0.
class Partition {
 public:
  Partition(int64_t size, int64_t parts, int unit = 1)
      : size_(size),
        unit_(unit),
        units_(CeilDiv(size, unit)),
        parts_(Max<int64_t>(Min(parts, units_), 1)) {}

  static Partition AtMost(int64_t size, int64_t longest, int unit = 1) {
    return {size, CeilDiv(CeilDiv(size, unit), Max<int64_t>(longest / unit, 1)), unit};
  }

  int parts() const { return Int(parts_); }
  int longest() const { return Int(Min(CeilDiv(units_, parts_) * unit_, size_)); }
  Range operator[](int64_t part) const { return {Start(part), Start(part + 1) - Start(part)}; }

 private:
  int Start(int64_t part) const { return Int(Min(units_ * part / parts_ * unit_, size_)); }

  int64_t size_, unit_, units_, parts_;
};

// How many tasks to make of work that would take one core so many cycles.
int TaskCount(double cycles);

// Calls body(Range) on parts of [0, count), each element of which takes about `cycles`.
template <class Body>
void ParallelRanges(int64_t count, double cycles, const Body& body, int unit = 1) {
  const Partition cut(count, TaskCount(cycles * static_cast<double>(count)), unit);
  ParallelTasks(cut.parts(), [&](int64_t part, int /*thread*/) { body(cut[part]); });
}

// A matrix cut into blocks for at least `tasks` tasks, where its size allows.
struct Grid {
  struct Side {
    int size, unit, longest;
  };
  Partition rows, columns;

  // Square blocks would load the least. But where only the rows are cut, they come from the same
  // core's part of the last op. So a row counts as several columns.
  static constexpr int kRowWeight = 4;
  static Grid For(int tasks, Side rows, Side columns, int row_weight = kRowWeight);

  // A thread gets neighbouring blocks, and so the same rows from op to op.
  int blocks() const { return rows.parts() * columns.parts(); }
  std::pair<Range, Range> operator[](int64_t block) const {
    return {rows[block / columns.parts()], columns[block % columns.parts()]};
  }
};

// The least width at which a Product skips zeros.
inline int WideColumns() { return 8 * Lanes(); }

// What one core takes for a dense Product.
double ProductCycles(int rows, int columns, int depth);

// How many times as fast as that it is for each word of depth, if its operands are narrow.
double NarrowGain(bool is_narrow);

// The blocks for the tasks of a Product, of which there are `groups` alike. With a `row_unit`, each
// block computes its own rows of a, so many at a time.
Grid ProductGrid(int rows, int columns, int depth, bool is_narrow = false, int groups = 1,
                 int row_unit = 1);

// Rounds a pitch up to an odd number of cache lines. Rows at a pitch of a power of two would all
// fall in the same few sets of the cache, and evict one another.
template <class T>
constexpr T OddLines(T floats) {
  return (CeilDiv(floats, 16) | 1) * 16;
}

void* ThreadMemory(size_t bytes);

// Aligned pieces of the calling thread's own memory, which last until its next call.
template <class... Counts>
auto ThreadScratch(Counts... floats) {
  BumpAllocator measure;
  (measure.Take(floats), ...);
  BumpAllocator allocator(ThreadMemory(measure.bytes()));
  return std::array{allocator.Take(floats)...};
}

// 0, step, 2 * step...
std::vector<int> Multiples(int count, int64_t step);

// Whether each is absent, or holds floats and is channels-last.
bool AreImages(std::initializer_list<Value> values, const Epilogue& epilogue = {});

inline ConstMatrix ConstMatrixOf(Value value) {
  return value != nullptr ? ConstMatrix{value->As(), value->pitch()} : ConstMatrix{};
}

inline Matrix<float> MatrixOf(Value value) { return {value->As(), value->pitch()}; }

inline Sink SinkOf(const Matrix<float>& y, const Epilogue& epilogue) {
  return {y, DataOf(epilogue.bias), ConstMatrixOf(epilogue.residual), ConstMatrixOf(epilogue.gate),
          epilogue.activation.slope};
}

// The convolutions' epilogue, whose activation may also be ReLU6, HardSwish, or PReLU by channel.
struct WideEpilogue : Epilogue {
  Value slopes = nullptr;
  Curve curve = Curve::kNone;
  // Any other activation, which only direct and depthwise convolutions in floats take.
  std::optional<Function> then;

  // Applies that to results that have just been stored.
  void Finish(const Matrix<float>& y, int rows, int columns) const;
  void Declare(Operands& operands) {
    Epilogue::Declare(operands);
    operands.Read(slopes, Role::kPlain);
  }
};

inline Sink SinkOf(const Matrix<float>& y, const WideEpilogue& epilogue) {
  Sink sink = SinkOf(y, static_cast<const Epilogue&>(epilogue));
  sink.slopes = DataOf(epilogue.slopes);
  sink.curve = epilogue.curve;
  return sink;
}

// Rearranges weights for a kernel. As an op, it runs only when they have changed.
struct PackWeights {
  static constexpr const char* kKind = "PackWeights";
  std::function<void(const float*, float*)> pack;
  Value w = nullptr, packed = nullptr;
  std::vector<int64_t> form{};

  std::vector<int64_t> Form() const { return form; }
  void Declare(Operands& operands) {
    operands.Read(w, Role::kPlain);
    operands.Write(packed, Role::kOwn);
  }
};

// `form` has every number that `pack` depends on, apart from the shape of w. Plans with the same
// form share the result, so it should not depend on the batch.
Value Packed(Graph& graph, Value w, int64_t floats, std::function<void(const float*, float*)> pack,
             std::vector<int64_t> form = {});

}  // namespace doppio::cpu
