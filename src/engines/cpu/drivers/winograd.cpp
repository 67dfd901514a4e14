// Convolution and its data gradient with fewer multiplications, by Winograd's method.
#include <cmath>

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
      if (s.transforms_filter) TransformFilter(s, op.w->As(), overall, staged, transformed);
      Product{
          .rows = count,
          .columns = RoundUp(columns.count, Lanes()),
          .depth = t.inputs(),
          .a = source.data,
          .row_offsets = offsets.data(),
          .b = s.transforms_filter ? transformed : op.packed->As() + overall * s.ChunkFloats(),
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
      for (const Tile& tile : tiles) {
        if (tile.infinite != 0) ConvolveInfinities(op, tile, group, columns);
      }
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

}  // namespace

bool ConvolveByWinograd(Graph& graph, Op& op, const ConvPass& pass, bool is_small_net) {
  const auto& [c, x, w, y, epilogue] = pass;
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
