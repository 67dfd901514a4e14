// Convolution with fewer multiplications, in all three passes.
#include <cstring>
#include <span>

#include "engines/cpu/drivers/drivers.h"
#include "engines/cpu/drivers/outliers.h"
#include "engines/cpu/drivers/shifts.h"
#include "engines/cpu/simd/product.h"
#include "engines/cpu/simd/tiles.h"
#include "ops/conv.h"

namespace doppio::cpu {
namespace {

// A Correlation restated with stride 1 and cut into tiles. A stride becomes blocks of pixels moved
// to channels, and a dilation becomes the step between a tile's pixels.
// A filter that is larger than the tile's is cut into pieces, each of which has a shifted copy of
// the source in channels of its own.
struct Tiling {
  Correlation c;
  TileShape shape;

  int block() const { return c.y.stride; }
  int step() const { return c.x.dilation; }
  int pieces_down() const { return CeilDiv(c.y.kernel, block() * shape.filter_height()); }
  int pieces_across() const { return CeilDiv(c.x.kernel, block() * shape.r); }
  int pieces() const { return pieces_down() * pieces_across(); }
  int inputs() const { return c.inputs * block() * block() * pieces(); }
  int channels() const { return c.groups * inputs(); }

  bool IsPossible() const {
    // Beyond these, the copies of the source or the transformed filter take too much memory.
    constexpr double kMostStacked = 1 << 28, kMostTransformed = 1 << 24;
    constexpr int kMostPieces = 16, kLargestWhole = 5;
    if (c.y.stride != c.x.stride || (!shape.is_flat && c.y.dilation != c.x.dilation)) return false;
    const bool is_square = c.y.kernel == c.x.kernel;
    if (block() > 1 || (is_square && c.x.kernel <= kLargestWhole)) {
      return is_square && !shape.is_flat && shape.r == CeilDiv(c.x.kernel, block()) &&
             (block() == 1 || (!c.backward && c.groups == 1 && step() == 1));
    }
    if (pieces() == 1) return true;
    return c.groups == 1 && pieces() <= kMostPieces &&
           FilterVectors() * Lanes() <= kMostTransformed &&
           1.0 * c.items * inputs() * StackedHeight() * StackedWidth() <= kMostStacked;
  }
  int StackedHeight() const { return c.y.out + (shape.filter_height() - 1) * step(); }
  int StackedWidth() const { return c.x.out + (shape.r - 1) * step(); }

  // The zeros before the source, as a correlation with stride 1 sees them.
  int Pad(const Correlation::Axis& axis) const {
    return c.backward ? (axis.kernel - 1) * axis.dilation - axis.pad : axis.pad;
  }

  // The first result of each tile along an axis.
  std::vector<int> Starts(const Correlation::Axis& axis) const {
    const int results = shape.is_flat && &axis == &c.y ? 1 : shape.m;
    std::vector<int> starts;
    for (int base = 0; base < axis.out; base += results * step()) {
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

  // The restated source has a slice of channels for each pixel of a block, or piece of the filter.
  // This is the row and column, in the real filter, of the first tap that a slice meets.
  std::pair<int, int> FirstTap(int slice) const {
    if (block() > 1) return {slice / block(), slice % block()};
    return {slice / pieces_across() * shape.filter_height(), slice % pieces_across() * shape.r};
  }

  std::vector<UsedTaps> Slices() const {
    std::vector<UsedTaps> slices;
    for (int slice = 0; slice < inputs() / c.inputs; ++slice) {
      const auto [top, left] = FirstTap(slice);
      slices.push_back({Min(shape.filter_height(), CeilDiv(c.y.kernel - top, block())),
                        Min(shape.r, CeilDiv(c.x.kernel - left, block()))});
    }
    return slices;
  }

  // For FilterTransform, in the order of Correlation::StageFilter.
  std::vector<int> FilterRows() const {
    std::vector<int> rows;
    for (int input = 0; input < inputs(); ++input) {
      const auto [top, left] = FirstTap(input / c.inputs);
      for (int tap = 0; tap < shape.filter_height() * shape.r; ++tap) {
        const int y = top + tap / shape.r * block(), x = left + tap % shape.r * block();
        const int index = c.backward ? c.taps() - 1 - (y * c.x.kernel + x) : y * c.x.kernel + x;
        rows.push_back(y < c.y.kernel && x < c.x.kernel ? input % c.inputs * c.taps() + index : -1);
      }
    }
    return rows;
  }

  Value Restated(Graph& graph, Value x) const {
    if (pieces() > 1) {
      Value stacked = graph.NewTensor({c.items, inputs(), StackedHeight(), StackedWidth()});
      graph.Add(StackShifts{{pieces_down(), shape.filter_height() * c.y.dilation, Pad(c.y)},
                            {pieces_across(), shape.r * step(), Pad(c.x)},
                            x,
                            stacked});
      return stacked;
    }
    if (block() == 1) return x;
    const SpaceToDepth blocks{
        .top = c.y.pad, .left = c.x.pad, .block_height = block(), .block_width = block(), .x = x};
    return AddSpaceToDepth(graph, blocks, c.y.out + shape.r - 1, c.x.out + shape.r - 1);
  }

  // Transforms tiles of the restated source, for a range of the groups. It may defer some of the
  // results of a tile to a later round: see outliers.h.
  void Transform(Value x, Range groups, Tile* tiles, int count, const Spectrum& to) const {
    const auto pad = [&](const Correlation::Axis& axis) {
      return block() > 1 || pieces() > 1 ? 0 : Pad(axis);
    };
    const TileTransform transform{
        .kind = TileTransform::kSource,
        .shape = shape,
        .count = count,
        .channels = groups.count * inputs(),
        .image = {c.items, Int(x->shape[2]), Int(x->shape[3]), pad(c.y), pad(c.x), step()},
        .source = ConstMatrixOf(x).From(0, int64_t{groups.first} * inputs()),
        .spectrum = to};
    TransformWithoutOutliers(transform, tiles, ResultImage(), Slices());
  }

  TiledImage ResultImage() const { return {c.items, c.y.out, c.x.out, 0, 0, step()}; }

  // Estimates for one core. On Zen 3, a vector of a 9 x 9 tile is transformed in about 500 cycles,
  // and weights come from memory at about 5 bytes a cycle.
  double TransformCycles(int width) const {
    return (1.5 + (shape.is_flat ? 0.25 : 0.45) * shape.size()) * shape.points() *
           CeilDiv(width, Lanes());
  }
  double FilterVectors() const {
    return 1.0 * shape.points() * channels() * CeilDiv(c.outputs, Lanes());
  }
  double Cycles() const {
    const int tiles = count();
    const double copying = pieces() > 1 ? pieces() * (20 + 0.5 * c.inputs) * c.pixels() : 0;
    return copying + shape.points() * c.groups * ProductCycles(Max(tiles, 4), c.outputs, inputs()) +
           (TransformCycles(inputs()) + TransformCycles(c.outputs)) * tiles * c.groups;
  }
};

// Where the weights come from at each run.
enum class Weights : uint8_t { kCache, kMemory, kChanging };

// To load, or to transform, a vector of them.
double CyclesPerVector(Weights weights) {
  if (weights == Weights::kChanging) return 3.5;
  return Lanes() * (weights == Weights::kCache ? 0.25 : 0.8);
}

// With no tile, convolution is direct.
using OptionalTile = std::optional<TileShape>;

double FilterVectors(const Correlation& c, OptionalTile tile) {
  return tile ? Tiling{c, *tile}.FilterVectors()
              : 1.0 * c.groups * c.inputs * c.taps() * CeilDiv(c.outputs, Lanes());
}

// Loading weights overlaps with multiplying, but transforming them does not.
double Cycles(const Correlation& c, OptionalTile tile, Weights weights) {
  double cycles = c.groups * ProductCycles(c.pixels(), c.outputs, c.inputs * c.taps());
  if (tile) {
    const Tiling tiling{c, *tile};
    if (!tiling.IsPossible() ||
        1.0 * tiling.count() * (tiling.channels() + 2 * Spectrum::kBlock) > kMaxCount)
      return INFINITY;
    cycles = tiling.Cycles();
  }
  const double more = FilterVectors(c, tile) * CyclesPerVector(weights);
  return cycles + more - (weights == Weights::kChanging ? 0 : 0.7 * Min(cycles, more));
}

// The one of the least cost(tile).
template <class Cost>
OptionalTile BestTile(const Correlation& c, const Cost& cost) {
  OptionalTile best;
  for (const TileShape shape : kTileShapes) {
    // A larger tile has to earn its larger error.
    if (Tiling{c, shape}.IsPossible() && cost(shape) < 0.97 * cost(best)) best = shape;
  }
  return best;
}

OptionalTile FastestTile(const Correlation& c, Weights weights) {
  return BestTile(c, [&](OptionalTile tile) { return Cycles(c, tile, weights); });
}

Correlation WithItems(Correlation c, int items) {
  c.items = items;
  return c;
}

// For each point, a matrix of `rows` by `channels`.
Spectrum MatrixSpectrum(float* data, int rows, int channels) {
  const int64_t pitch = OddLines(channels);
  return {data, OddLines(rows * pitch), pitch};
}

int64_t FloatsOf(const Spectrum& spectrum, TileShape shape) {
  return shape.points() * spectrum.point_stride;
}

int64_t PackedFloats(int depth, int columns) {
  return OddLines(int64_t{depth} * RoundUp(columns, Lanes()));
}

// For each point, a packed matrix of `depth` by `columns`. Calls fill(columns, spectrum) by panel.
template <class Fill>
void ForPanels(float* data, int depth, Range columns, const Fill& fill) {
  const int64_t point_stride = PackedFloats(depth, columns.count);
  for (int first = 0; first < columns.count; first += PanelWidth()) {
    const int count = Min(PanelWidth(), columns.count - first);
    fill(Range{columns.first + first, count},
         Spectrum{data + int64_t{first} * depth, point_stride, RoundUp(count, Lanes())});
  }
}

// How a convolution is cut into tasks. A task transforms a block of one group's tiles, and takes it
// through a band of the outputs, chunk by chunk. More blocks load the weights more often, and more
// bands transform the tiles more often, which costs no more than to fetch them from another core.
struct Schedule {
  Tiling tiling;
  bool transforms_filter = false;  // In each task, for a large filter that changes.
  Partition blocks{0, 1}, chunks{0, 1}, bands{0, 1};  // The bands are of chunks.
  std::vector<int> filter_rows = tiling.FilterRows();

  // With `stored_chunks`, it keeps to those of a transform that other batch sizes use too.
  Schedule(const Tiling& t, Weights weights, std::optional<Partition> stored_chunks = {})
      : tiling(t) {
    const int tiles = t.count(), groups = t.c.groups, outputs = t.c.outputs;
    const int threads = Min(TaskCount(t.Cycles()), ThreadCount());
    const double vectors = t.FilterVectors() / groups;
    const bool is_large = vectors * Lanes() > 1e6;
    const int fewest = CeilDiv(tiles, is_large ? 72 : 24);
    double least = INFINITY;
    int band_count = 1;
    const int most_bands = stored_chunks ? stored_chunks->parts() : CeilDiv(outputs, Lanes());
    for (int across = 1; across <= Min(threads, most_bands); ++across) {
      const int down = RoundUp(fewest, CeilDiv(threads, across * groups));
      const Partition cut(tiles, down, down > 4 * threads ? Product::kTileRows : 1);
      const int width = Partition(outputs, across, Lanes()).longest();
      const double cycles =
          t.shape.points() * ProductCycles(Max(cut.longest(), 4), width, t.inputs()) +
          cut.longest() * (1.5 * t.TransformCycles(t.inputs()) + t.TransformCycles(width)) +
          vectors / across * CyclesPerVector(weights);
      const double total =
          cycles * static_cast<double>(CeilDiv(int64_t{cut.parts()} * across * groups, threads));
      if (total < least) {
        least = total;
        blocks = cut;
        band_count = across;
      }
    }
    transforms_filter = weights == Weights::kChanging && (is_large || blocks.parts() == 1);
    const int widest = Max(PanelWidth(), is_large ? 32 : 64);
    const int parts = RoundUp(CeilDiv(outputs, widest), band_count);
    chunks = stored_chunks.value_or(
        Partition(outputs, parts, outputs / parts < PanelWidth() ? Lanes() : PanelWidth()));
    bands = Partition(chunks.parts(), band_count);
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
  WideEpilogue epilogue;

  void Declare(Operands& operands) {
    operands.Read(x, Role::kImage);
    operands.Read(filter, schedule.transforms_filter ? Role::kFilter : Role::kOwn);
    epilogue.Declare(operands);
    operands.Write(y, Role::kImage);
  }
};

Kernel ConvKernel(const WinogradConv& op) {
  const Schedule& s = op.schedule;
  const Tiling& t = s.tiling;
  const int points = t.shape.points();
  const Spectrum layout = MatrixSpectrum(nullptr, s.blocks.longest(), t.inputs());
  const int64_t width = RoundUp(s.chunks.longest(), Lanes());
  const auto round = [=, &op, &s, &t, offsets = Multiples(s.blocks.longest(), layout.row_stride)](
                         std::vector<Tile>& tiles, int group, Range band) {
    const int count = Int(std::ssize(tiles));
    Spectrum source = layout;
    Spectrum products{nullptr, width, OddLines(width * points)};  // Tile by tile.
    const auto [spectrum, memory, staged, transformed] = ThreadScratch(
        FloatsOf(source, t.shape), count * products.row_stride,
        s.transforms_filter ? s.StagedFloats() : 0, s.transforms_filter ? s.ChunkFloats() : 0);
    source.data = spectrum;
    products.data = memory;
    t.Transform(op.x, {group, 1}, tiles.data(), count, source);
    for (int chunk = band.first; chunk < band.end(); ++chunk) {
      const Range columns = s.chunks[chunk];
      const int overall = group * s.chunks.parts() + chunk;
      if (s.transforms_filter) s.TransformFilter(op.filter->As(), overall, staged, transformed);
      Product{
          .rows = count,
          .columns = RoundUp(columns.count, Lanes()),
          .depth = t.inputs(),
          .a = source.data,
          .row_offsets = offsets.data(),
          .b = s.transforms_filter ? transformed : op.filter->As() + overall * s.ChunkFloats(),
          .sink = {{products.data, products.row_stride}},
          .batch = {points, source.point_stride, PackedFloats(t.inputs(), columns.count), width}}
          .Run();
      TileTransform{
          .kind = TileTransform::kResult,
          .shape = t.shape,
          .tiles = tiles.data(),
          .count = count,
          .channels = columns.count,
          .image = t.ResultImage(),
          .sink = SinkOf(MatrixOf(op.y), op.epilogue).From(0, group * t.c.outputs + columns.first),
          .spectrum = products}
          .Run();
    }
  };
  const auto task = [=, &s, &t, all = t.Tiles()](int64_t index, int /*thread*/) {
    const Range block = s.blocks[index / s.bands.parts() / t.c.groups];
    const int group = Int(index / s.bands.parts() % t.c.groups);
    std::vector<Tile> tiles(all.begin() + block.first, all.begin() + block.end());
    for (; !tiles.empty(); KeepDeferred(tiles))
      round(tiles, group, s.bands[index % s.bands.parts()]);
  };
  const int64_t tasks = int64_t{s.blocks.parts()} * t.c.groups * s.bands.parts();
  return {[=](const KernelContext& /*context*/) { ParallelTasks(tasks, task); }, 0,
          op.epilogue.residual};
}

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
    for (int c = 0; c < t_.channels(); ++c) {
      channel_offsets_.push_back(Int(source_.ChannelOffset(c)));
    }
  }

  size_t scratch_bytes() const {
    return partials_.bytes() + (shares_source_ ? FloatsOf(source_, t_.shape) * sizeof(float) : 0);
  }

  void operator()(const KernelContext& context) const {
    std::vector<Tile> tiles = tiles_;
    float* dw = op_.dw->As();
    RunRound(context, tiles, dw);
    for (KeepDeferred(tiles); !tiles.empty(); KeepDeferred(tiles)) {
      std::memset(context.scratch, 0, partials_.bytes());  // Few tiles may not fill all the parts.
      std::vector<float> more(op_.dw->count());
      RunRound(context, tiles, more.data());
      std::transform(more.begin(), more.end(), dw, dw, std::plus());
    }
  }

 private:
  void RunRound(const KernelContext& context, std::vector<Tile>& tiles, float* dw) const {
    Spectrum shared = source_;
    shared.data = static_cast<float*>(context.scratch) + partials_.bytes() / sizeof(float);
    ParallelRanges(shares_source_ ? std::ssize(tiles) : 0, t_.TransformCycles(t_.channels()),
                   [&](Range range) {
                     t_.Transform(op_.x, {0, t_.c.groups}, &tiles[range.first], range.count,
                                  shared.From(range.first));
                   });
    const Partition parts(std::ssize(tiles), parts_.parts());
    const int per_part = shares_source_ ? t_.c.groups * chunks_.parts() : 1;
    ParallelTasks(int64_t{parts.parts()} * per_part, [&](int64_t task, int /*thread*/) {
      const int part = Int(task / per_part), chunk = Int(task % per_part);
      const Range groups =
          shares_source_ ? Range{chunk / chunks_.parts(), 1} : Range{0, t_.c.groups};
      const std::span<Tile> own(&tiles[parts[part].first], parts[part].count);
      Sum(context, own, shares_source_ ? shared.From(parts[part].first) : shared, part, groups,
          chunks_[chunk % chunks_.parts()]);
    });
    partials_.Sum(context.scratch, dw);
  }

  void Sum(const KernelContext& context, std::span<Tile> part_tiles, const Spectrum& shared,
           int part, Range groups, Range columns) const {
    const Partition blocks = Partition::AtMost(std::ssize(part_tiles), block_);
    Spectrum sums = MatrixSpectrum(nullptr, groups.count * t_.inputs(), columns.count);
    const auto [own, gradients, memory] = ThreadScratch(
        shares_source_ ? 0 : FloatsOf(source_, t_.shape),
        t_.shape.points() * PackedFloats(block_, columns.count), FloatsOf(sums, t_.shape));
    sums.data = memory;
    const auto sums_of = [&](int group) {
      return sums.From(int64_t{group - groups.first} * t_.inputs());
    };
    for (int block = 0; block < blocks.parts(); ++block) {
      const Range tiles = blocks[block];
      Tile* first = &part_tiles[tiles.first];
      Spectrum source = source_;
      source.data = shares_source_ ? shared.From(tiles.first).data : own;
      if (!shares_source_) t_.Transform(op_.x, groups, first, tiles.count, source);
      for (int group = groups.first; group < groups.end(); ++group) {
        TransformGradient(first, tiles.count, group, columns, gradients);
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

  void TransformGradient(const Tile* tiles, int count, int64_t group, Range columns,
                         float* to) const {
    ForPanels(to, count, columns, [&](Range panel, const Spectrum& spectrum) {
      TileTransform{.kind = TileTransform::kGradient,
                    .shape = t_.shape,
                    .tiles = tiles,
                    .count = count,
                    .channels = panel.count,
                    .image = t_.ResultImage(),
                    .source = ConstMatrixOf(op_.dy).From(0, group * t_.c.outputs + panel.first),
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
  Partition chunks_ =
      shares_source_ ? Partition::AtMost(t_.c.outputs, 32, 16) : Partition(t_.c.outputs, 1);
  Partition parts_{t_.count(),
                   shares_source_ ? CeilDiv(threads_, t_.c.groups* chunks_.parts()) : threads_};
  PartialFilters partials_{t_.c, parts_.parts()};
  Spectrum source_ = SourceLayout();
  std::vector<int> tile_offsets_ = Multiples(block_, Spectrum::kBlock), channel_offsets_;
};

// A transform is up to nine times the size of its filter. So that a wide layer's does not dwarf a
// small batch, its memory then counts as time. Such a layer follows a ReLU, and by skipping the
// zeros direct convolution of one 7 x 7 item takes 1.15 times as long as F(2, 3), from half the
// memory.
OptionalTile ThriftyTile(const Correlation& c, Weights weights) {
  constexpr double kCyclesPerVectorAndItem = 2.3, kShareNotSkipped = 0.6;
  return BestTile(c, [&](OptionalTile tile) {
    return Cycles(c, tile, weights) * (tile || c.backward || c.items > 1 ? 1 : kShareNotSkipped) +
           FilterVectors(c, tile) * c.items * kCyclesPerVectorAndItem;
  });
}

// Constant weights have at most two forms, whatever the batch, so that all its sizes share them.
// Nothing if direct convolution is the better.
std::optional<Schedule> ScheduleForConstants(const Correlation& c, Weights weights) {
  constexpr int kFewItems = 16, kManyItems = 64;
  constexpr double kWideBytes = 16 << 20, kLittleSlower = 1.25;
  const Correlation single = WithItems(c, 1), large_batch = WithItems(c, kManyItems);
  OptionalTile for_one = FastestTile(single, weights), for_many = FastestTile(large_batch, weights);
  OptionalTile for_few = for_many;
  const bool is_wide = FilterVectors(c, for_many) * Lanes() * sizeof(float) > kWideBytes;
  if (is_wide) {
    for_few = ThriftyTile(WithItems(c, kFewItems), weights);
    const bool serves_one =
        Cycles(single, for_few, weights) < kLittleSlower * Cycles(single, for_one, weights);
    for_one = serves_one ? for_few : ThriftyTile(single, weights);
    if (for_one != for_few) for_many = for_few;
  }
  const OptionalTile for_batch = c.items <= kFewItems ? for_few : for_many;
  const bool is_like_one =
      c.items == 1 || Cycles(c, for_one, weights) < Cycles(c, for_batch, weights);
  const OptionalTile tile = is_like_one ? for_one : for_batch;
  if (!tile || std::isinf(Cycles(c, tile, weights))) return std::nullopt;
  const Correlation& usual = is_like_one || (is_wide && tile == for_one) ? single : large_batch;
  return Schedule({c, *tile}, weights, Schedule({usual, *tile}, weights).chunks);
}

std::optional<Schedule> ScheduleForChanging(const Correlation& c) {
  const OptionalTile tile = FastestTile(c, Weights::kChanging);
  return tile ? std::optional(Schedule({c, *tile}, Weights::kChanging)) : std::nullopt;
}

}  // namespace

bool ConvolveByWinograd(Graph& graph, Op& op, const ConvPass& pass, bool is_small_net) {
  const auto& [c, x, w, y, epilogue] = pass;
  const std::optional<Schedule> schedule =
      IsConstant(w) ? ScheduleForConstants(c, is_small_net ? Weights::kCache : Weights::kMemory)
                    : ScheduleForChanging(c);
  if (!schedule) return false;
  const Schedule& s = *schedule;
  const int chunks = c.groups * s.chunks.parts();
  const auto pack = [s, chunks](const float* from, float* to) {
    ParallelRanges(chunks, 0.5 * static_cast<double>(s.ChunkFloats()), [&](Range range) {
      const auto [staged] = ThreadScratch(s.StagedFloats());
      for (int chunk = range.first; chunk < range.end(); ++chunk) {
        s.TransformFilter(from, chunk, staged, to + chunk * s.ChunkFloats());
      }
    });
  };
  std::vector<int64_t> form{'W',
                            c.backward,
                            c.groups,
                            c.y.stride,
                            s.tiling.shape.m,
                            s.tiling.shape.r,
                            s.tiling.shape.is_flat};
  for (int chunk = 0; chunk < s.chunks.parts(); ++chunk) form.push_back(s.chunks[chunk].count);
  Value filter = s.transforms_filter ? w : Packed(graph, w, chunks * s.ChunkFloats(), pack, form);
  graph.Replace(op, WinogradConv{s, s.tiling.Restated(graph, x), filter, y, epilogue});
  return true;
}

bool FindWeightGradByWinograd(Graph& graph, Op& op, const Correlation& c) {
  const ConvWeightGrad& grad = *op.As<ConvWeightGrad>();
  const OptionalTile tile = FastestTile(c, Weights::kChanging);
  if (!tile) return false;
  const Tiling tiling{c, *tile};
  graph.Replace(op, WinogradWeightGrad{tiling, tiling.Restated(graph, grad.x), grad.dy, grad.dw});
  return true;
}

Implementations WinogradImplementations() {
  const auto weight_grad = [](const WinogradWeightGrad& op) {
    const WeightGradKernel kernel(op);
    return Kernel{kernel, kernel.scratch_bytes()};
  };
  return {Implement<StackShifts>("stack shifts", StackShiftsKernel),
          Implement<WinogradConv>("winograd", ConvKernel),
          Implement<WinogradWeightGrad>("winograd weight gradient", weight_grad)};
}

}  // namespace doppio::cpu
