// Direct convolution, as one Product whose rows are the windows. The Product finds them through
// tables of offsets, so there is no im2col; an image that needs padding is first copied into a
// border of zeros.
#include "engines/cpu/drivers/direct.h"

#include "engines/cpu/drivers/drivers.h"
#include "engines/cpu/simd/product.h"
#include "ops/conv.h"
#include "ops/shapes.h"

namespace doppio::cpu {
namespace {

Bordered WithBorder(Graph& graph, const Correlation& c, Value x) {
  const auto reach = [&](const Correlation::Axis& axis) {
    int first = 0, end = axis.in;
    for (const AxisRun& phase : c.Phases(axis)) {
      for (const AxisRun::Tap& tap : phase.taps) {
        first = Min(first, tap.source);
        end = Max(end, tap.source + (phase.count - 1) * phase.source_step + 1);
      }
    }
    return Range{first, end - first};
  };
  const Range rows = reach(c.y), columns = reach(c.x);
  if (rows.count == c.y.in && columns.count == c.x.in) return {x};
  const SpaceToDepth border{
      .top = -rows.first, .left = -columns.first, .x = x, .keeps_layout = x->channels() < kThin};
  return {AddSpaceToDepth(graph, border, rows.count, columns.count), border.top, border.left};
}

// The results that use the same taps, as the rows of a matrix whose depth is (tap, input).
struct Phase {
  AxisRun down, across;

  int depth(const Correlation& c) const {
    return Int(std::ssize(down.taps) * std::ssize(across.taps)) * c.inputs;
  }

  // The table of at(item, i, j) for its results.
  template <class At>
  std::vector<int> ByResult(const Correlation& c, const At& at) const {
    std::vector<int> table;
    table.reserve(int64_t{c.items} * down.count * across.count);
    for (int64_t item = 0; item < c.items; ++item) {
      for (int i = 0; i < down.count; ++i) {
        for (int j = 0; j < across.count; ++j) table.push_back(Int(at(item, i, j)));
      }
    }
    return table;
  }

  // The table of at(y tap, x tap, input) for its depth.
  template <class At>
  std::vector<int> ByDepth(const Correlation& c, const At& at) const {
    std::vector<int> table;
    for (const AxisRun::Tap& y : down.taps) {
      for (const AxisRun::Tap& x : across.taps) {
        for (int input = 0; input < c.inputs; ++input) table.push_back(Int(at(y, x, input)));
      }
    }
    return table;
  }

  std::vector<int> WindowOffsets(const Correlation& c, const Shape& strides) const {
    return ByResult(c, [&](int64_t item, int64_t i, int64_t j) {
      return item * strides[0] + i * down.source_step * strides[2] +
             j * across.source_step * strides[3];
    });
  }
  std::vector<int> TapOffsets(const Correlation& c, const Bordered& source) const {
    const Shape& strides = source.x->strides;
    return ByDepth(c, [&](const AxisRun::Tap& y, const AxisRun::Tap& x, int input) {
      return (y.source + source.top) * strides[2] + (x.source + source.left) * strides[3] +
             input * strides[1];
    });
  }
  std::vector<int> ResultPixels(const Correlation& c) const {
    return ByResult(c, [&](int64_t item, int64_t i, int64_t j) {
      return (item * c.y.out + down.first + i * down.step) * c.x.out + across.first +
             j * across.step;
    });
  }
  // As Correlation::StageFilter orders them.
  std::vector<int> FilterRows(const Correlation& c) const {
    return ByDepth(c, [&](const AxisRun::Tap& y, const AxisRun::Tap& x, int input) {
      return input * c.taps() + y.index * c.x.kernel + x.index;
    });
  }
};

std::vector<Phase> PhasesOf(const Correlation& c) {
  std::vector<Phase> phases;
  for (const AxisRun& down : c.Phases(c.y)) {
    for (const AxisRun& across : c.Phases(c.x)) phases.push_back({down, across});
  }
  return phases;
}

// A group's packed filter has one matrix for each phase.
int64_t GroupFloats(const Correlation& c) {
  return int64_t{RoundUp(c.outputs, Lanes())} * c.inputs * c.taps();
}

Value PackedFilter(Graph& graph, const Correlation& c, Value w) {
  std::vector<std::vector<int>> phase_rows;
  for (const Phase& phase : PhasesOf(c)) phase_rows.push_back(phase.FilterRows(c));
  const auto pack = [c, phase_rows](const float* from, float* packed) {
    const int panel = PanelWidth();
    const int depth = c.inputs * c.taps();
    // A pointwise filter is a plain matrix, which is best read in long rows.
    const Partition cut = Partition::AtMost(c.outputs, c.taps() == 1 ? 8 * panel : panel, panel);
    ParallelRanges(int64_t{c.groups} * cut.parts(), 0.5 * depth * cut.longest(), [&](Range tasks) {
      for (int task = tasks.first; task < tasks.end(); ++task) {
        const int group = task / cut.parts();
        const Range columns = cut[task % cut.parts()];
        Pack matrix{.columns = columns.count, .in_bf16 = c.in_bf16};
        if (c.taps() == 1) {
          const float* filter = from + int64_t{group} * c.inputs * c.outputs;
          matrix.transposed = !c.backward;
          matrix.from = c.backward ? ConstMatrix{filter, c.outputs}.From(0, columns.first)
                                   : ConstMatrix{filter, c.inputs}.From(columns.first, 0);
        } else {
          const auto [staged] = ThreadScratch(int64_t{depth} * panel);
          c.StageFilter(from, group, columns, staged);
          matrix.from = {staged, RoundUp(columns.count, Lanes())};
        }
        float* to = packed + group * GroupFloats(c);
        for (const std::vector<int>& rows : phase_rows) {
          matrix.depth = Int(std::ssize(rows));
          matrix.row_indices = c.taps() == 1 ? nullptr : rows.data();
          matrix.to = to + int64_t{columns.first} * matrix.depth;
          matrix.Run();
          to += int64_t{RoundUp(c.outputs, Lanes())} * matrix.depth;
        }
      }
    });
  };
  std::vector<int64_t> form{'D', c.backward, c.groups, c.in_bf16};
  for (const Phase& phase : PhasesOf(c)) {
    for (const AxisRun* run : {&phase.down, &phase.across}) {
      for (const auto& tap : run->taps) form.push_back(tap.index);
      form.push_back(-1);
    }
  }
  return Packed(graph, w, c.groups * GroupFloats(c), pack, std::move(form));
}

// Where the rows of a window are too long for the cache, as are a video's frames, the blocks go
// down the image before they go across it.
std::vector<int> BlockOrder(const Grid& grid, int width, int pixels, int64_t window_floats) {
  constexpr int64_t kCacheFloats = 256 << 10;
  std::vector<int> order = Multiples(grid.blocks(), 1);
  if (window_floats < kCacheFloats) return order;
  std::ranges::stable_sort(order, {}, [&](int block) {
    const int first = grid[block].first.first;
    return std::pair(first / pixels, first % width / grid.rows.longest());
  });
  return order;
}

Kernel DirectKernel(const DirectConv& op) {
  struct Part {
    std::vector<int> windows, taps, pixels, order;
    int64_t packed;
    Grid grid;
    int64_t end;  // Of its tasks.
  };
  const Correlation& c = op.c;
  const Shape& strides = op.source.x->strides;
  const std::vector<Phase> phases = PhasesOf(c);
  std::vector<Part> parts;
  int64_t packed = 0, tasks = 0;
  for (const Phase& phase : phases) {
    const int rows = c.items * phase.down.count * phase.across.count;
    const Grid grid = ProductGrid(rows, c.outputs, phase.depth(c), c.in_bf16, c.groups);
    tasks += int64_t{c.groups} * grid.blocks();
    parts.push_back({phase.WindowOffsets(c, strides), phase.TapOffsets(c, op.source),
                     phases.size() > 1 ? phase.ResultPixels(c) : std::vector<int>(),
                     BlockOrder(grid, phase.across.count, rows / c.items, strides[2] * c.y.kernel),
                     packed, grid, tasks});
    packed += int64_t{RoundUp(c.outputs, Lanes())} * phase.depth(c);
  }
  const bool has_runs = strides[1] == 1 && (c.taps() == 1 || c.inputs % Product::kRun == 0);
  const auto run = [&op, &c, parts = std::move(parts), has_runs](const KernelContext& /*context*/) {
    const Sink sink = SinkOf(MatrixOf(op.y), op.epilogue);
    ParallelTasks(parts.back().end, [&](int64_t task, int /*thread*/) {
      const Part& part = *std::ranges::upper_bound(parts, task, {}, &Part::end);
      task -= part.end - int64_t{c.groups} * part.grid.blocks();
      const int64_t group = task % c.groups;
      const auto [rows, columns] = part.grid[part.order[task / c.groups]];
      const int depth = Int(std::ssize(part.taps));
      const bool scatters = !part.pixels.empty();
      const Sink own = sink.From(scatters ? 0 : rows.first, group * c.outputs + columns.first);
      Product{.rows = rows.count,
              .columns = columns.count,
              .depth = depth,
              .a = op.source.x->As() + group * c.inputs * op.source.x->strides[1],
              .row_offsets = &part.windows[rows.first],
              .depth_offsets = part.taps.data(),
              .skips_zeros = has_runs,
              .b = op.packed->As() + group * GroupFloats(c) + part.packed +
                   int64_t{columns.first} * depth,
              .in_bf16 = c.in_bf16,
              .sink = own,
              .sink_rows = scatters ? &part.pixels[rows.first] : nullptr}
          .Run();
      op.epilogue.Finish(own.y, rows.count, columns.count);
    });
  };
  return {run, 0, op.epilogue.residual};
}

struct DirectWeightGrad {
  static constexpr const char* kKind = "DirectWeightGrad";
  Correlation c;
  Bordered source;
  Value dy = nullptr, dw = nullptr;

  void Declare(Operands& operands) {
    source.Declare(operands);
    operands.Read(dy, Role::kImage);
    operands.Write(dw, Role::kFilterGrad);
  }
};

// The rows of the Product are (tap, input), and its depth is the pixels.
class WeightGradKernel {
 public:
  explicit WeightGradKernel(const DirectWeightGrad& op, const Phase& phase)
      : op_(op),
        windows_(phase.WindowOffsets(op.c, op.source.x->strides)),
        taps_(phase.TapOffsets(op.c, op.source)),
        filter_rows_(phase.FilterRows(op.c)),
        transposes_(op.c.inputs >= 2 * kThin),
        tasks_(Min(2 * ThreadCount(),
                   TaskCount(ProductCycles(op.c.pixels(), op.c.outputs, phase.depth(op.c)) *
                             op.c.groups))),
        grid_(Grid::For(CeilDiv(tasks_, op.c.groups * CeilDiv(op.c.pixels(), 4 * kPixels)),
                        {phase.depth(op.c), transposes_ ? 16 : Product::kTileRows, 256},
                        {op.c.outputs, WideColumns(), 384})),
        parts_(op.c.pixels(), CeilDiv(tasks_, op.c.groups * grid_.blocks()), Product::kRun),
        partials_(op.c, parts_.parts()) {}

  size_t scratch_bytes() const { return partials_.bytes(); }

  void operator()(const KernelContext& context) const {
    const int blocks = op_.c.groups * grid_.blocks();
    ParallelTasks(int64_t{parts_.parts()} * blocks, [&](int64_t task, int /*thread*/) {
      const int part = Int(task / blocks);
      const int group = Int(task % blocks / grid_.blocks());
      const auto [rows, columns] = grid_[task % grid_.blocks()];
      const Sink sink = Sink{partials_.At(context.scratch, part, group)}.From(0, columns.first);
      const Partition slices = Partition::AtMost(parts_[part].count, kPixels, Product::kRun);
      for (int slice = 0; slice < slices.parts(); ++slice) {
        const Range pixels{parts_[part].first + slices[slice].first, slices[slice].count};
        Add(group, rows, columns, pixels, sink.Term(slice == 0, false));
      }
    });
    partials_.Sum(context.scratch, op_.dw->As());
  }

 private:
  static constexpr int kPixels = 256;
  static constexpr int kPitch = OddLines(kPixels);

  void Add(int64_t group, Range rows, Range columns, Range pixels, const Sink& sink) const {
    const Correlation& c = op_.c;
    const int width = RoundUp(columns.count, Lanes());
    const auto [a, b] = ThreadScratch(int64_t{rows.count} * kPitch, int64_t{width} * kPixels);
    Pack{.depth = pixels.count,
         .columns = columns.count,
         .from = ConstMatrixOf(op_.dy).From(pixels.first, group * c.outputs + columns.first),
         .to = b,
         .in_bf16 = c.in_bf16 && transposes_}
        .Run();
    const float* x = op_.source.x->As() + group * c.inputs * op_.source.x->strides[1];
    Product product{.rows = rows.count,
                    .columns = width,
                    .depth = pixels.count,
                    .a = x,
                    .row_offsets = &taps_[rows.first],
                    .depth_offsets = &windows_[pixels.first],
                    .b = b,
                    .sink = sink,
                    .sink_rows = &filter_rows_[rows.first]};
    if (transposes_) {
      for (int row = rows.first, count = 0; row < rows.end(); row += count) {
        count = Min(rows.end() - row, c.inputs - row % c.inputs);
        Transpose{.rows = pixels.count,
                  .columns = count,
                  .from = {x + taps_[row], 1},
                  .row_indices = &windows_[pixels.first],
                  .to = Matrix<float>{a, kPitch}.From(row - rows.first, 0),
                  .pads = true}
            .Run();
      }
      product.a = a;
      product.row_offsets = transposed_rows_.data();
      product.depth_offsets = nullptr;
      product.skips_zeros = true;
      product.in_bf16 = c.in_bf16;
    }
    product.Run();
  }

  const DirectWeightGrad& op_;
  std::vector<int> windows_, taps_, filter_rows_;
  bool transposes_;  // Many channels put pixels far apart, where they would evict one another.
  int tasks_;
  Grid grid_;
  Partition parts_;
  PartialFilters partials_;
  std::vector<int> transposed_rows_ = Multiples(grid_.rows.longest(), kPitch);
};

}  // namespace

Bands DirectBands(const DirectConv& conv) {
  const Correlation& c = conv.c;
  const Phase phase = PhasesOf(c)[0];
  const auto make = [&conv, &c, windows = phase.WindowOffsets(c, conv.source.x->strides),
                     taps = phase.TapOffsets(c, conv.source)](Range pixels, const Codes& to,
                                                              float* /*work*/) {
    Sink sink = SinkOf({}, conv.epilogue).From(pixels.first, 0);
    sink.y = to.As<float>();
    Product{.rows = pixels.count,
            .columns = c.outputs,
            .depth = Int(std::ssize(taps)),
            .a = conv.source.x->As(),
            .row_offsets = windows.data() + pixels.first,
            .depth_offsets = taps.data(),
            .b = conv.packed->As(),
            .in_bf16 = c.in_bf16,
            .sink = sink}
        .Run();
    conv.epilogue.Finish(sink.y, pixels.count, Int(sink.y.pitch));
  };
  return {ProductCycles(c.pixels(), c.outputs, phase.depth(c)), 0, make};
}

void ConvolveDirectly(Graph& graph, Op& op, const ConvPass& pass) {
  const auto& [c, x, w, y, epilogue] = pass;
  Value packed = PackedFilter(graph, c, w);
  graph.Replace(op, DirectConv{c, WithBorder(graph, c, x), packed, y, epilogue});
}

void PoolWithinDirectConvs(Graph& graph) {
  FusePools<DirectConv>(graph, std::mem_fn(&DirectConv::IsLight));
}

void FindWeightGradDirectly(Graph& graph, Op& op, const Correlation& c) {
  const ConvWeightGrad& grad = *op.As<ConvWeightGrad>();
  graph.Replace(op, DirectWeightGrad{c, WithBorder(graph, c, grad.x), grad.dy, grad.dw});
}

Implementations DirectImplementations() {
  const auto weight_grad = [](const DirectWeightGrad& op) {
    const WeightGradKernel kernel(op, PhasesOf(op.c)[0]);
    return Kernel{kernel, kernel.scratch_bytes()};
  };
  const auto pooled = [](const Pooled<DirectConv>& op) {
    return PooledKernel(op, DirectBands(op.first));
  };
  return {Implement<DirectConv>("direct", DirectKernel),
          Implement<Pooled<DirectConv>>("direct and pool", pooled),
          Implement<DirectWeightGrad>("direct weight gradient", weight_grad)};
}

}  // namespace doppio::cpu
