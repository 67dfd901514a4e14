// The weight gradient of a convolution by Winograd's method.
#include <cstring>
#include <span>

#include "engines/cpu/drivers/drivers.h"
#include "engines/cpu/drivers/tile_choice.h"
#include "ops/conv.h"

namespace doppio::cpu {
namespace {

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
    shared.data = reinterpret_cast<float*>(static_cast<char*>(context.scratch) + partials_.bytes());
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
    for (const Tile& tile : tiles) {
      for (int group = 0; tile.infinite != 0 && group < t_.c.groups; ++group)
        AddDirectly(tile, group, dw);
    }
  }

  // Adds the terms of the windows that hold an infinity.
  void AddDirectly(const Tile& tile, int group, float* dw) const {
    for (const auto& [pixel, values] : t_.InfiniteWindows(op_.x, group, tile, filter_rows_)) {
      const float* dy = ConstMatrixOf(op_.dy)[pixel] + int64_t{group} * t_.c.outputs;
      for (int output = 0; output < t_.c.outputs; ++output) {
        for (const auto& [row, value] : values)
          dw[t_.c.FilterIndex(group, row, output)] += value * dy[output];
      }
    }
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

}  // namespace

bool FindWeightGradByWinograd(Graph& graph, Op& op, const Correlation& c) {
  const ConvWeightGrad& grad = *op.As<ConvWeightGrad>();
  const OptionalTile tile = FastestTile(c.AlongRows(), Weights::kChanging);
  if (!tile) return false;
  const Tiling tiling{c.AlongRows(), *tile};
  graph.Replace(op, WinogradWeightGrad{tiling, tiling.Restated(graph, grad.x), grad.dy, grad.dw});
  return true;
}

Implementations WinogradWeightGradImplementations() {
  return {
      Implement<WinogradWeightGrad>("winograd weight gradient", [](const WinogradWeightGrad& op) {
        const WeightGradKernel kernel(op);
        return Kernel{kernel, kernel.scratch_bytes()};
      })};
}

}  // namespace doppio::cpu
