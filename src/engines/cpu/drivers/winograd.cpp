// Convolution and its data gradient with fewer multiplications, by Winograd's method.
#include "engines/cpu/drivers/drivers.h"
#include "engines/cpu/drivers/shifts.h"
#include "engines/cpu/drivers/tile_choice.h"

namespace doppio::cpu {
namespace {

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
      if (s.transforms_filter) TransformFilter(s, op.filter->As(), overall, staged, transformed);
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
  Value filter = s.transforms_filter ? w : Packed(graph, w, chunks * s.ChunkFloats(), pack, form);
  graph.Replace(op, WinogradConv{s, s.tiling.Restated(graph, x), filter, y, epilogue});
  return true;
}

Implementations WinogradImplementations() {
  return {Implement<StackShifts>("stack shifts", StackShiftsKernel),
          Implement<WinogradConv>("winograd", ConvKernel)};
}

}  // namespace doppio::cpu
