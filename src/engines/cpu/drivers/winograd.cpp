// Convolution and its data gradient with fewer multiplications, by Winograd's method.
#include <cmath>
#include <span>

#include "engines/cpu/drivers/drivers.h"
#include "engines/cpu/drivers/shifts.h"
#include "engines/cpu/drivers/tile_choice.h"

namespace doppio::cpu {
namespace {

// After its spectra, a constant filter has a byte with the sign of each weight.
int8_t* SignsIn(const Schedule& s, float* packed) {
  return reinterpret_cast<int8_t*>(packed + s.SpectraFloats());
}

// `chunk` counts through all the groups.
void TransformFilter(const Schedule& s, const float* w, int chunk, float* staged, float* to) {
  const Tiling& t = s.tiling;
  const Range columns = s.chunks[chunk % s.chunks.parts()];
  ForPanels(to, t.inputs(), columns, [&](Range panel, const Spectrum& spectrum) {
    t.c.StageFilter(w, chunk / s.chunks.parts(), panel, staged);
    FilterTransform{.shape = t.shape,
                    .inputs = t.inputs(),
                    .outputs = panel.count,
                    .filter_rows = s.filter_rows.data(),
                    .filter = {staged, spectrum.row_stride},
                    .spectrum = spectrum}
        .Run();
  });
}

struct WinogradConv {
  static constexpr const char* kKind = "WinogradConv";
  Schedule schedule;
  // A constant filter is only packed. A large one that changes is only plain.
  Value x = nullptr, w = nullptr, packed = nullptr, y = nullptr;
  WideEpilogue epilogue;

  void Declare(Operands& operands) {
    operands.Read(x, Role::kImage);
    operands.Read(w, Role::kFilter);
    operands.Read(packed, Role::kOwn);
    epilogue.Declare(operands);
    operands.Write(y, Role::kImage);
  }
};

// The results whose windows hold infinities depend only on those, and on their weights' signs.
void ConvolveInfinities(const WinogradConv& op, const Tile& tile, int group, Range columns) {
  const Schedule& s = op.schedule;
  const Correlation& c = s.tiling.c;
  const auto weight = [&](int64_t index) -> float {
    return op.w != nullptr ? op.w->As()[index] : SignsIn(s, op.packed->As())[index];
  };
  for (auto& [pixel, values] : s.tiling.InfiniteWindows(op.x, group, tile, s.filter_rows)) {
    std::erase_if(values, [](const auto& term) { return !std::isinf(term.second); });
    std::vector<float> sums(RoundUp(columns.count, Lanes()));
    for (int i = 0; i < columns.count; ++i) {
      for (const auto& [row, value] : values) {
        sums[i] += value * weight(c.FilterIndex(group, row, columns.first + i));
        if (std::isnan(sums[i])) break;
      }
    }
    const float one = 1;
    const int offset = 0;
    Product{
        .rows = 1,  // It only applies the epilogue.
        .columns = columns.count,
        .depth = 1,
        .a = &one,
        .row_offsets = &offset,
        .b = sums.data(),
        .sink = SinkOf(MatrixOf(op.y), op.epilogue).From(pixel, group * c.outputs + columns.first)}
        .Run();
  }
}

class WinogradKernel {
 public:
  explicit WinogradKernel(const WinogradConv& op)
      : op_(op),
        s_(op.schedule),
        t_(s_.tiling),
        source_(MatrixSpectrum(nullptr, s_.blocks.longest(), t_.inputs())),
        offsets_(Multiples(s_.blocks.longest(), source_.row_stride)),
        tiles_(t_.Tiles()) {}

  size_t scratch_bytes() const {
    const int64_t floats = FloatsOf(source_, t_.shape) + s_.chunks.parts() * ProductsFloats();
    return s_.is_shared ? floats * sizeof(float) : 0;
  }

  void operator()(const KernelContext& context) const {
    if (s_.is_shared) {
      for (std::vector<Tile> tiles = tiles_; !tiles.empty(); KeepDeferred(tiles))
        RunTogether(tiles, static_cast<float*>(context.scratch));
      return;
    }
    const int64_t tasks = int64_t{s_.blocks.parts()} * t_.c.groups * s_.bands.parts();
    ParallelTasks(tasks, [&](int64_t index, int /*thread*/) {
      const Range block = s_.blocks[index / s_.bands.parts() / t_.c.groups];
      const int group = Int(index / s_.bands.parts() % t_.c.groups);
      std::vector<Tile> tiles(tiles_.begin() + block.first, tiles_.begin() + block.end());
      for (; !tiles.empty(); KeepDeferred(tiles))
        RunAlone(tiles, group, s_.bands[index % s_.bands.parts()]);
    });
  }

 private:
  // Of one chunk, tile by tile.
  Spectrum Products(float* data) const {
    const int64_t width = RoundUp(s_.chunks.longest(), Lanes());
    return {data, width, OddLines(width * t_.shape.points())};
  }
  int64_t ProductsFloats() const { return s_.blocks.longest() * Products(nullptr).row_stride; }

  const float* Filter(int group, int chunk) const {
    return op_.packed->As() + (group * s_.chunks.parts() + chunk) * s_.ChunkFloats();
  }

  void Transform(std::span<Tile> tiles, Range some, int group, float* source) const {
    const Spectrum all{source, source_.point_stride, source_.row_stride};
    t_.Transform(op_.x, {group, 1}, &tiles[some.first], some.count, all.From(some.first));
  }

  void Multiply(int tiles, Range points, int chunk, const float* source, const float* filter,
                const Spectrum& to) const {
    const int columns = s_.chunks[chunk].count;
    const int64_t point_floats = PackedFloats(t_.inputs(), columns);
    Product{.rows = tiles,
            .columns = RoundUp(columns, Lanes()),
            .depth = t_.inputs(),
            .a = source + points.first * source_.point_stride,
            .row_offsets = offsets_.data(),
            .b = filter + points.first * point_floats,
            .sink = {{to.data + points.first * to.point_stride, to.row_stride}},
            .batch = {points.count, source_.point_stride, point_floats, to.point_stride}}
        .Run();
  }

  void Finish(std::span<const Tile> tiles, int group, int chunk, const Spectrum& products) const {
    const Range columns = s_.chunks[chunk];
    TileTransform{
        .kind = TileTransform::kResult,
        .shape = t_.shape,
        .tiles = tiles.data(),
        .count = Int(std::ssize(tiles)),
        .channels = columns.count,
        .image = t_.ResultImage(),
        .sink = SinkOf(MatrixOf(op_.y), op_.epilogue).From(0, group * t_.c.outputs + columns.first),
        .spectrum = products}
        .Run();
    for (const Tile& tile : tiles) {
      if (tile.infinite != 0) ConvolveInfinities(op_, tile, group, columns);
    }
  }

  void RunAlone(std::span<Tile> tiles, int group, Range band) const {
    const int count = Int(std::ssize(tiles));
    const auto [source, products, staged, transformed] = ThreadScratch(
        FloatsOf(source_, t_.shape), ProductsFloats(), s_.transforms_filter ? s_.StagedFloats() : 0,
        s_.transforms_filter ? s_.ChunkFloats() : 0);
    Transform(tiles, {0, count}, group, source);
    for (int chunk = band.first; chunk < band.end(); ++chunk) {
      if (s_.transforms_filter)
        TransformFilter(s_, op_.w->As(), group * s_.chunks.parts() + chunk, staged, transformed);
      Multiply(count, {0, t_.shape.points()}, chunk, source,
               s_.transforms_filter ? transformed : Filter(group, chunk), Products(products));
      Finish(tiles, group, chunk, Products(products));
    }
  }

  // The threads share each of the three steps, so that no tile or weight is loaded twice.
  void RunTogether(std::span<Tile> tiles, float* source) const {
    const int count = Int(std::ssize(tiles)), chunks = s_.chunks.parts();
    const auto products = [&](int64_t chunk) {
      return Products(source + FloatsOf(source_, t_.shape) + chunk * ProductsFloats());
    };
    ParallelTasks(count, [&](int64_t tile, int /*thread*/) {
      Transform(tiles, {Int(tile), 1}, 0, source);
    });
    ParallelTasks(int64_t{t_.shape.points()} * chunks, [&](int64_t task, int /*thread*/) {
      const int chunk = Int(task % chunks);
      Multiply(count, {Int(task / chunks), 1}, chunk, source, Filter(0, chunk), products(chunk));
    });
    ParallelTasks(int64_t{count} * chunks, [&](int64_t task, int /*thread*/) {
      const int64_t tile = task / chunks;
      Finish(tiles.subspan(tile, 1), 0, Int(task % chunks), products(task % chunks).From(tile));
    });
  }

  const WinogradConv& op_;
  const Schedule& s_;
  const Tiling& t_;
  Spectrum source_;  // Without its data.
  std::vector<int> offsets_;
  std::vector<Tile> tiles_;
};

Kernel ConvKernel(const WinogradConv& op) {
  const WinogradKernel kernel(op);
  return {kernel, kernel.scratch_bytes(), op.epilogue.residual};
}

}  // namespace

bool ConvolveByWinograd(Graph& graph, Op& op, const ConvPass& pass, bool is_small_net) {
  const auto& [given, x, w, y, epilogue] = pass;
  const Correlation c = given.AlongRows();
  const bool is_constant = IsConstant(w);
  const std::optional<Schedule> schedule =
      is_constant ? ScheduleForConstants(c, is_small_net ? Weights::kCache : Weights::kMemory)
                  : ScheduleForChanging(c);
  if (!schedule) return false;
  const Schedule& s = *schedule;
  const int chunks = c.groups * s.chunks.parts();
  const int64_t signs = is_constant ? w->count() : 0;
  const auto pack = [s, chunks, signs](const float* from, float* to) {
    std::transform(from, from + signs, SignsIn(s, to), [](float weight) {
      return static_cast<int8_t>(int{weight > 0} - int{weight < 0});
    });
    ParallelRanges(chunks, 0.5 * static_cast<double>(s.ChunkFloats()), [&](Range range) {
      const auto [staged] = ThreadScratch(s.StagedFloats());
      for (int chunk = range.first; chunk < range.end(); ++chunk) {
        TransformFilter(s, from, chunk, staged, to + chunk * s.ChunkFloats());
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
  const int64_t floats = s.SpectraFloats() + CeilDiv(signs, int64_t{sizeof(float)});
  Value packed = s.transforms_filter ? nullptr : Packed(graph, w, floats, pack, form);
  graph.Replace(op, WinogradConv{s, s.tiling.Restated(graph, x), is_constant ? nullptr : w, packed,
                                 y, epilogue});
  return true;
}

Implementations WinogradImplementations() {
  return {Implement<StackShifts>("stack shifts", StackShiftsKernel),
          Implement<WinogradConv>("winograd", ConvKernel)};
}

}  // namespace doppio::cpu
