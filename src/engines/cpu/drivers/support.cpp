#include "engines/cpu/drivers/support.h"

#include "core/buffer.h"
#include "engines/cpu/simd/product.h"
#include "engines/cpu/simd/runs.h"

namespace doppio::cpu {

namespace {

bool HasFewThreads() { return ThreadCount() <= 4; }

// Among many threads some are much slower, such as those that share a core.
int TasksPerThread() { return HasFewThreads() ? 1 : 4; }

}  // namespace

int TaskCount(double cycles) {
  // A thread's help costs a small op about 1 microsecond, and 3 between the chiplets of an EPYC.
  // More tasks than threads make up for a slow one.
  constexpr double kWorthAThread = 8e3, kWorthSplitting = 2e5, kMaxPerThread = 8;
  const int threads = ThreadCount();
  if (cycles < kWorthAThread * threads) return Max(static_cast<int>(cycles / kWorthAThread), 1);
  if (threads == 1) return 1;
  const double each = TasksPerThread() * cycles / threads / kWorthSplitting;
  return threads * static_cast<int>(std::clamp(each, 1.0, kMaxPerThread));
}

Grid Grid::For(int tasks, Side rows, Side columns, int row_weight) {
  int down = Partition::AtMost(rows.size, rows.longest, rows.unit).parts();
  int across = Partition::AtMost(columns.size, columns.longest, columns.unit).parts();
  const int threads = Min(tasks, ThreadCount());
  const auto is_uneven = [&] {
    return down * across % threads != 0 && down * across < 8 * threads;
  };
  while (down * across < tasks || is_uneven()) {
    const bool rows_can = down < rows.size / rows.unit;
    const bool columns_can = across < columns.size / columns.unit;
    if (!rows_can && !columns_can) break;
    const bool is_wide = columns.size / across / row_weight > rows.size / down;
    ++(columns_can && (is_wide || !rows_can) ? across : down);
  }
  return {{rows.size, down, rows.unit}, {columns.size, across, columns.unit}};
}

double ProductCycles(int rows, int columns, int depth) {
  return 0.5 * rows * CeilDiv(columns, Lanes()) * (depth + 4.0);
}

double NarrowGain(bool is_narrow) { return is_narrow && HasAmx() ? 3 : 1; }

Grid ProductGrid(int rows, int columns, int depth, bool is_narrow, int groups, int row_unit) {
  const double gain = NarrowGain(is_narrow);
  const int tasks = TaskCount(groups * ProductCycles(Max(rows, 8), columns, depth) / gain);
  // A block of a stays in the second-level cache, but must be tall enough to pay for loading b.
  const int tallest = Max(static_cast<int>(128 * gain), (48 << 10) / Max(depth, 48));
  // Computing a row of a, as a depthwise filter does, costs more beside faster products.
  const int row_weight = row_unit > 1 ? static_cast<int>(6 * gain * gain) : Grid::kRowWeight;
  Grid grid = Grid::For(
      CeilDiv(Min(tasks, TasksPerThread() * ThreadCount()), groups), {rows, row_unit, tallest},
      {columns, HasFewThreads() ? WideColumns() : PanelWidth(), RoundUp(columns, WideColumns())},
      row_weight);
  // Parts of whole wide units can be uneven: 400 columns would be 256 and 144.
  if (columns % (grid.columns.parts() * WideColumns()) != 0)
    grid.columns = Partition(columns, grid.columns.parts(), PanelWidth());
  return grid;
}

void* ThreadMemory(size_t bytes) {
  thread_local Buffer memory;
  if (memory.bytes() < bytes) {
    memory = {};
    // What may fill the second-level cache gets huge pages, whose lines spread evenly over it.
    constexpr size_t kHugePage = size_t{2} << 20;
    memory = Buffer(bytes > kHugePage / 16 ? RoundUp(bytes, kHugePage) : bytes, nullptr);
  }
  return memory.data();
}

std::vector<int> Multiples(int count, int64_t step) {
  std::vector<int> multiples(count);
  for (int i = 0; i < count; ++i) multiples[i] = Int(i * step);
  return multiples;
}

bool AreImages(std::initializer_list<Value> values, const Epilogue& epilogue) {
  const auto fits = [](Value value) {
    return value == nullptr ||
           (value->type == DType::kFloat && value->count() > 0 && value->IsChannelsLast());
  };
  return std::ranges::all_of(values, fits) && fits(epilogue.residual) && fits(epilogue.gate);
}

void WideEpilogue::Finish(const Matrix<float>& y, int rows, int columns) const {
  if (!then) return;
  if (columns == y.pitch) columns *= std::exchange(rows, 1);
  MapRun{*then, columns, {y.data}, y.data, rows, {y.pitch}, y.pitch}.Run();
}

Value Packed(Graph& graph, Value w, int64_t floats, std::function<void(const float*, float*)> pack,
             std::vector<int64_t> form) {
  Value packed = graph.NewTensor({floats});
  graph.Add(PackWeights{std::move(pack), w, packed, std::move(form)});
  return packed;
}

}  // namespace doppio::cpu
