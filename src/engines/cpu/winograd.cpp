#include "engines/cpu/winograd.h"

#include "engines/cpu/product.h"
#include "engines/cpu/tiles.h"

namespace doppio::cpu {
namespace {

// A Correlation restated with stride 1 and cut into tiles. A stride becomes blocks of pixels moved
// to channels, and a dilation becomes the step between a tile's pixels.
struct Tiling {
  Correlation c;
  TileShape shape;

  int block() const { return c.y.stride; }
  int step() const { return c.y.dilation; }
  int inputs() const { return c.inputs * block() * block(); }
  int channels() const { return c.groups * inputs(); }

  // The first result of each tile along an axis.
  std::vector<int> Starts(const Correlation::Axis& axis) const {
    std::vector<int> starts;
    for (int base = 0; base < axis.out; base += shape.m * step()) {
      for (int at = base; at < Min(base + step(), axis.out); ++at) starts.push_back(at);
    }
    return starts;
  }
  int count() const { return Int(c.items * std::ssize(Starts(c.y)) * std::ssize(Starts(c.x))); }

  std::vector<Tile> Tiles() const {
    std::vector<Tile> tiles;
    const std::vector<int> ys = Starts(c.y), xs = Starts(c.x);
    for (int item = 0; item < c.items; ++item) {
      for (const int y : ys) {
        for (const int x : xs) tiles.push_back({item, y, x});
      }
    }
    return tiles;
  }

  // For FilterTransform, in the order of Correlation::StageFilter.
  std::vector<int> FilterRows() const {
    std::vector<int> rows;
    for (int input = 0; input < inputs(); ++input) {
      const int cell = input / c.inputs;
      for (int tap = 0; tap < shape.r * shape.r; ++tap) {
        const int y = tap / shape.r * block() + cell / block();
        const int x = tap % shape.r * block() + cell % block();
        const int index = c.backward ? c.taps() - 1 - tap : y * c.x.kernel + x;
        rows.push_back(y < c.y.kernel && x < c.x.kernel ? input % c.inputs * c.taps() + index : -1);
      }
    }
    return rows;
  }

  Value Restated(Graph& graph, Value x) const {
    if (block() == 1) return x;
    return Framed(graph, {c.y.pad, c.x.pad, block(), x}, c.y.out + shape.r - 1,
                  c.x.out + shape.r - 1);
  }

  // Transforms tiles of the restated source.
  void Transform(Value x, const Tile* tiles, int count, const Spectrum& to) const {
    const auto pad = [&](const Correlation::Axis& axis) {
      if (block() > 1) return 0;
      return c.backward ? (axis.kernel - 1) * step() - axis.pad : axis.pad;
    };
    TileTransform{
        .kind = TileTransform::kSource,
        .shape = shape,
        .tiles = tiles,
        .count = count,
        .channels = channels(),
        .image = {c.items, Int(x->shape[2]), Int(x->shape[3]), pad(c.y), pad(c.x), step()},
        .source = SourceOf(x),
        .spectrum = to}
        .Run();
  }

  void TransformAll(Value x, const std::vector<Tile>& tiles, const Spectrum& to) const {
    Spread(std::ssize(tiles), TransformCycles(channels()), [&](Range range) {
      Transform(x, &tiles[range.first], range.count, to.From(range.first));
    });
  }

  TiledImage ResultImage() const { return {c.items, c.y.out, c.x.out, 0, 0, step()}; }

  // Estimates for one core, fitted to the convolutions of the benchmark nets on AVX2.
  double TransformCycles(int width) const {
    return (1.5 + 0.45 * shape.size()) * shape.points() * CeilDiv(width, Lanes());
  }
  double FilterVectors() const {
    return 1.0 * shape.points() * channels() * CeilDiv(c.outputs, Lanes());
  }
  double Cycles() const {
    const int tiles = count();
    return shape.points() * c.groups * ProductCycles(Max(tiles, 4), c.outputs, inputs()) +
           tiles * (TransformCycles(channels()) + c.groups * TransformCycles(c.outputs));
  }
};

// Where the weights come from at each run.
enum class Weights : uint8_t { kCache, kMemory, kChanging };

std::optional<Tiling> FastestTiling(const Correlation& c, Weights weights) {
  if (c.y.kernel != c.x.kernel || c.y.stride != c.x.stride || c.y.dilation != c.x.dilation) {
    return std::nullopt;
  }
  if (c.y.stride > 1 && (c.backward || c.groups > 1 || c.y.dilation > 1)) return std::nullopt;
  // Loading weights overlaps with multiplying, but transforming them does not.
  const auto with_weights = [&](double cycles, double vectors) {
    if (weights == Weights::kChanging) return cycles + 3.5 * vectors;
    const double loading = vectors * Lanes() * (weights == Weights::kCache ? 0.25 : 0.8);
    return Max(cycles, loading) + 0.3 * Min(cycles, loading);
  };
  const int depth = c.inputs * c.taps();
  double least = with_weights(c.groups * ProductCycles(c.pixels(), c.outputs, depth),
                              1.0 * c.groups * depth * CeilDiv(c.outputs, Lanes()));
  std::optional<Tiling> fastest;
  for (const TileShape shape : kTileShapes) {
    if (shape.r != CeilDiv(c.y.kernel, c.y.stride)) continue;
    const Tiling tiling{c, shape};
    if (1.0 * tiling.count() * (tiling.channels() + 2 * Spectrum::kBlock) > kMaxCount) continue;
    // A larger tile has to earn its larger error.
    const double cycles = with_weights(tiling.Cycles(), tiling.FilterVectors());
    if (cycles < 0.97 * least) {
      least = cycles;
      fastest = tiling;
    }
  }
  return fastest;
}

// For each point, a matrix of `rows` by `channels`.
Spectrum MatrixSpectrum(float* data, int rows, int channels) {
  const int64_t pitch = OddLines(channels);
  return {data, OddLines(rows * pitch), pitch};
}

int64_t FloatsOf(const Spectrum& spectrum, TileShape shape) {
  return shape.points() * spectrum.point_stride;
}

// For each point, a packed matrix of `depth` by `columns`. Calls fill(columns, spectrum) by panel.
template <class Fill>
void ForPanels(float* data, int depth, Range columns, const Fill& fill) {
  const int64_t point_stride = OddLines(int64_t{depth} * RoundUp(columns.count, Lanes()));
  for (int first = 0; first < columns.count; first += PanelWidth()) {
    const int count = Min(PanelWidth(), columns.count - first);
    fill(Range{columns.first + first, count},
         Spectrum{data + int64_t{first} * depth, point_stride, RoundUp(count, Lanes())});
  }
}

int64_t PackedFloats(int depth, int columns) {
  return OddLines(int64_t{depth} * RoundUp(columns, Lanes()));
}

// How a convolution is cut into tasks. With many tiles, a task transforms a block of its own and
// takes it through all the outputs. With few, all are transformed first and are shared, and a task
// takes them through one chunk of the outputs, so that each weight is loaded or transformed once.
struct Schedule {
  Tiling tiling;
  bool shares_source = false, transforms_filter = false;
  Cut blocks{0, 1}, chunks{0, 1};
  std::vector<int> filter_rows = tiling.FilterRows();

  Schedule(const Tiling& t, Weights weights) : tiling(t) {
    const int tiles = t.count(), threads = ThreadCount();
    const double filter_bytes = t.FilterVectors() * Lanes() * sizeof(float);
    const int block = filter_bytes < 3e5 ? 6 : (filter_bytes < 3e6 ? 12 : 36);
    shares_source = tiles < threads * block || (filter_bytes > 3e6 && tiles < 2 * t.c.outputs);
    transforms_filter = shares_source && weights == Weights::kChanging;
    const int tasks = TaskCount(t.Cycles());
    if (shares_source) {
      const int widest = transforms_filter ? PanelWidth() : Max(32, PanelWidth());
      const int parts = Max(CeilDiv(t.c.outputs, widest), CeilDiv(threads, t.c.groups));
      chunks = Cut(t.c.outputs, parts, t.c.outputs / parts < PanelWidth() ? Lanes() : PanelWidth());
      blocks =
          Cut(tiles, CeilDiv(Min(tasks, threads), chunks.parts() * t.c.groups), Product::kTileRows);
    } else {
      chunks = Cut::AtMost(t.c.outputs, 64, PanelWidth());
      const int fitting = (96 << 10) / t.shape.points() / (t.channels() + chunks.longest());
      const int parts = CeilDiv(tiles, RoundUp(std::clamp(fitting, block, 48), Product::kTileRows));
      blocks = Cut(tiles, RoundUp(parts, Min(tasks, threads)),
                   parts > 4 * threads ? Product::kTileRows : 1);
    }
  }

  int64_t ChunkFloats() const {
    return tiling.shape.points() * PackedFloats(tiling.inputs(), chunks.longest());
  }
  int64_t StagedFloats() const { return int64_t{tiling.c.inputs} * tiling.c.taps() * PanelWidth(); }

  // `chunk` counts through all the groups.
  void TransformFilter(const float* w, int chunk, float* staged, float* to) const {
    const Range columns = chunks[chunk % chunks.parts()];
    ForPanels(to, tiling.inputs(), columns, [&](Range panel, const Spectrum& spectrum) {
      tiling.c.StageFilter(w, chunk / chunks.parts(), panel, staged);
      FilterTransform{.shape = tiling.shape,
                      .inputs = tiling.inputs(),
                      .outputs = panel.count,
                      .filter_rows = filter_rows.data(),
                      .filter = {staged, spectrum.row_stride},
                      .spectrum = spectrum}
          .Run();
    });
  }
};

struct WinogradConv {
  static constexpr const char* kKind = "WinogradConv";
  Schedule schedule;
  Value x = nullptr, filter = nullptr, y = nullptr;  // The filter is packed, or the plain one.
  Epilogue epilogue;

  void Declare(Operands& operands) {
    operands.Read(x, Role::kImage);
    operands.Read(filter, schedule.transforms_filter ? Role::kFilter : Role::kOwn);
    epilogue.Declare(operands);
    operands.Write(y, Role::kImage);
  }
};

class ConvKernel {
 public:
  explicit ConvKernel(const WinogradConv& op) : op_(op), s_(op.schedule), t_(s_.tiling) {}

  size_t scratch_bytes() const {
    return s_.shares_source ? FloatsOf(source_, t_.shape) * sizeof(float) : 0;
  }

  void operator()(const Context& context) const {
    const int chunks = t_.c.groups * s_.chunks.parts();
    Spectrum shared = source_;
    shared.data = static_cast<float*>(context.scratch);
    if (s_.shares_source) t_.TransformAll(op_.x, tiles_, shared);
    const int per_block = s_.shares_source ? chunks : 1;
    ParallelTasks(int64_t{s_.blocks.parts()} * per_block, [&](int64_t task, int /*thread*/) {
      const Range block = s_.blocks[task % s_.blocks.parts()];
      const auto [own, products, staged, filter] =
          ThreadScratch(s_.shares_source ? 0 : FloatsOf(source_, t_.shape),
                        FloatsOf(products_, t_.shape), s_.transforms_filter ? s_.StagedFloats() : 0,
                        s_.transforms_filter ? s_.ChunkFloats() : 0);
      Spectrum source = source_;
      source.data = s_.shares_source ? shared.From(block.first).data : own;
      if (!s_.shares_source) t_.Transform(op_.x, &tiles_[block.first], block.count, source);
      for (int chunk = Int(task / s_.blocks.parts()); chunk < chunks; chunk += per_block) {
        if (s_.transforms_filter) s_.TransformFilter(op_.filter->As(), chunk, staged, filter);
        Multiply(source, block, chunk,
                 s_.transforms_filter ? filter : op_.filter->As() + chunk * s_.ChunkFloats(),
                 products);
      }
    });
  }

 private:
  void Multiply(const Spectrum& source, Range all, int chunk, const float* filter,
                float* memory) const {
    const int64_t group = chunk / s_.chunks.parts();
    const Range columns = s_.chunks[chunk % s_.chunks.parts()];
    Spectrum products = products_;
    products.data = memory;
    const Cut passes = Cut::AtMost(all.count, kMaxTiles, Product::kTileRows);
    for (int pass = 0; pass < passes.parts(); ++pass) {
      const Range tiles = passes[pass];
      Product{.rows = tiles.count,
              .columns = RoundUp(columns.count, Lanes()),
              .depth = t_.inputs(),
              .a = source.data + group * t_.inputs(),
              .row_offsets = &offsets_[tiles.first],
              .b = filter,
              .sink = {{memory, products.row_stride}},
              .batch = {t_.shape.points(), source.point_stride,
                        PackedFloats(t_.inputs(), columns.count), products.point_stride}}
          .Run();
      TileTransform{
          .kind = TileTransform::kResult,
          .shape = t_.shape,
          .tiles = &tiles_[all.first + tiles.first],
          .count = tiles.count,
          .channels = columns.count,
          .image = t_.ResultImage(),
          .sink =
              SinkOf(MatrixOf(op_.y), op_.epilogue).From(0, group * t_.c.outputs + columns.first),
          .spectrum = products}
          .Run();
    }
  }

  static constexpr int kMaxTiles = 72;

  const WinogradConv& op_;
  const Schedule& s_;
  const Tiling& t_;
  std::vector<Tile> tiles_ = t_.Tiles();
  Spectrum source_ =
      MatrixSpectrum(nullptr, s_.shares_source ? t_.count() : s_.blocks.longest(), t_.channels());
  Spectrum products_ =
      MatrixSpectrum(nullptr, Min(s_.blocks.longest(), kMaxTiles), s_.chunks.longest());
  std::vector<int> offsets_ = Multiples(s_.blocks.longest(), source_.row_stride);
};

struct WinogradWeightGrad {
  static constexpr const char* kKind = "WinogradWeightGrad";
  Tiling tiling;
  Value x = nullptr, dy = nullptr, dw = nullptr;

  void Declare(Operands& operands) {
    operands.Read(x, Role::kImage);
    operands.Read(dy, Role::kImage);
    operands.Write(dw, Role::kFilterGrad);
  }
};

// At each point the Product's rows are the inputs, and its depth is the tiles. A task sums either
// its own tiles for all the outputs, or shared tiles for a chunk of them: whichever holds less.
class WeightGradKernel {
 public:
  explicit WeightGradKernel(const WinogradWeightGrad& op) : op_(op), t_(op.tiling) {
    for (int c = 0; c < t_.channels(); ++c)
      channel_offsets_.push_back(Int(source_.ChannelOffset(c)));
  }

  size_t scratch_bytes() const {
    return partials_.bytes() + (shares_source_ ? FloatsOf(source_, t_.shape) * sizeof(float) : 0);
  }

  void operator()(const Context& context) const {
    Spectrum shared = source_;
    shared.data = static_cast<float*>(context.scratch) + partials_.bytes() / sizeof(float);
    if (shares_source_) t_.TransformAll(op_.x, tiles_, shared);
    const int per_part = shares_source_ ? t_.c.groups * chunks_.parts() : 1;
    ParallelTasks(int64_t{parts_.parts()} * per_part, [&](int64_t task, int /*thread*/) {
      const int chunk = Int(task % per_part);
      const Range groups =
          shares_source_ ? Range{chunk / chunks_.parts(), 1} : Range{0, t_.c.groups};
      Sum(context, shared, Int(task / per_part), groups, chunks_[chunk % chunks_.parts()]);
    });
    partials_.Finish(context.scratch, op_.dw->As());
  }

 private:
  void Sum(const Context& context, const Spectrum& shared, int part, Range groups,
           Range columns) const {
    const Cut blocks = Cut::AtMost(parts_[part].count, block_);
    Spectrum sums = MatrixSpectrum(nullptr, groups.count * t_.inputs(), columns.count);
    const auto [own, gradients, memory] = ThreadScratch(
        shares_source_ ? 0 : FloatsOf(source_, t_.shape),
        t_.shape.points() * PackedFloats(block_, columns.count), FloatsOf(sums, t_.shape));
    sums.data = memory;
    const auto sums_of = [&](int group) {
      return sums.From(int64_t{group - groups.first} * t_.inputs());
    };
    for (int block = 0; block < blocks.parts(); ++block) {
      const Range tiles{parts_[part].first + blocks[block].first, blocks[block].count};
      Spectrum source = source_;
      source.data = shares_source_ ? shared.From(tiles.first).data : own;
      if (!shares_source_) t_.Transform(op_.x, &tiles_[tiles.first], tiles.count, source);
      for (int group = groups.first; group < groups.end(); ++group) {
        TransformGradient(tiles, group, columns, gradients);
        Product{.rows = t_.inputs(),
                .columns = RoundUp(columns.count, Lanes()),
                .depth = tiles.count,
                .a = source.data,
                .row_offsets = &channel_offsets_[int64_t{group} * t_.inputs()],
                .depth_offsets = tile_offsets_.data(),
                .b = gradients,
                .sink = Sink{{sums_of(group).data, sums.row_stride}}.Term(block == 0, false),
                .batch = {t_.shape.points(), source.point_stride,
                          PackedFloats(tiles.count, columns.count), sums.point_stride}}
            .Run();
      }
    }
    for (int group = groups.first; group < groups.end(); ++group) {
      FilterTransform{.to_filter = true,
                      .shape = t_.shape,
                      .inputs = t_.inputs(),
                      .outputs = columns.count,
                      .filter_rows = filter_rows_.data(),
                      .filter = partials_.At(context.scratch, part, group).From(0, columns.first),
                      .spectrum = sums_of(group)}
          .Run();
    }
  }

  void TransformGradient(Range tiles, int64_t group, Range columns, float* to) const {
    ForPanels(to, tiles.count, columns, [&](Range panel, const Spectrum& spectrum) {
      TileTransform{.kind = TileTransform::kGradient,
                    .shape = t_.shape,
                    .tiles = &tiles_[tiles.first],
                    .count = tiles.count,
                    .channels = panel.count,
                    .image = t_.ResultImage(),
                    .source = SourceOf(op_.dy).From(0, group * t_.c.outputs + panel.first),
                    .spectrum = spectrum}
          .Run();
    });
  }

  // Blocks of channels one after another, so that the Product reads straight through each.
  Spectrum SourceLayout() const {
    const int64_t block_stride =
        OddLines((shares_source_ ? t_.count() : block_) * int64_t{Spectrum::kBlock});
    return {nullptr, OddLines(CeilDiv(t_.channels(), Spectrum::kBlock) * block_stride),
            Spectrum::kBlock, block_stride};
  }

  const WinogradWeightGrad& op_;
  const Tiling& t_;
  std::vector<Tile> tiles_ = t_.Tiles();
  std::vector<int> filter_rows_ = t_.FilterRows();
  int threads_ = Min(TaskCount(t_.Cycles()), ThreadCount());
  bool shares_source_ = t_.count() < threads_ * t_.c.outputs || t_.FilterVectors() * Lanes() > 4e6;
  int block_ = shares_source_ ? 256 : (t_.inputs() * t_.c.outputs <= 1024 ? 16 : 48);
  Cut chunks_ = shares_source_ ? Cut::AtMost(t_.c.outputs, 32, 16) : Cut(t_.c.outputs, 1);
  Cut parts_{t_.count(),
             shares_source_ ? CeilDiv(threads_, t_.c.groups* chunks_.parts()) : threads_};
  PartialFilters partials_{t_.c, parts_.parts()};
  Spectrum source_ = SourceLayout();
  std::vector<int> tile_offsets_ = Multiples(block_, Spectrum::kBlock), channel_offsets_;
};

template <class Runner, class T>
Kernel KernelOf(const T& op) {
  const Runner runner(op);
  return {runner, runner.scratch_bytes()};
}

}  // namespace

bool ConvolveByWinograd(Graph& graph, Op& op, const Correlation& c, Value x, Value w,
                        const Epilogue& epilogue, Value y, bool is_small_net) {
  const Weights kept = is_small_net ? Weights::kCache : Weights::kMemory;
  const Weights weights = IsConstant(w) ? kept : Weights::kChanging;
  const std::optional<Tiling> tiling = FastestTiling(c, weights);
  if (!tiling) return false;
  const Schedule s(*tiling, weights);
  const int chunks = c.groups * s.chunks.parts();
  const auto pack = [s, chunks](const float* from, float* to) {
    Spread(chunks, 0.5 * static_cast<double>(s.ChunkFloats()), [&](Range range) {
      const auto [staged] = ThreadScratch(s.StagedFloats());
      for (int chunk = range.first; chunk < range.end(); ++chunk) {
        s.TransformFilter(from, chunk, staged, to + chunk * s.ChunkFloats());
      }
    });
  };
  Value filter = s.transforms_filter ? w : Packed(graph, w, chunks * s.ChunkFloats(), pack);
  graph.Replace(op, WinogradConv{s, tiling->Restated(graph, x), filter, y, epilogue});
  return true;
}

bool FindWeightGradByWinograd(Graph& graph, Op& op, const Correlation& c,
                              const ConvWeightGrad& grad) {
  const std::optional<Tiling> tiling = FastestTiling(c, Weights::kChanging);
  if (!tiling) return false;
  graph.Replace(op, WinogradWeightGrad{*tiling, tiling->Restated(graph, grad.x), grad.dy, grad.dw});
  return true;
}

Implementations WinogradImplementations() {
  return {Implement<WinogradConv>("winograd", KernelOf<ConvKernel, WinogradConv>),
          Implement<WinogradWeightGrad>("winograd weight gradient",
                                        KernelOf<WeightGradKernel, WinogradWeightGrad>)};
}

}  // namespace doppio::cpu
