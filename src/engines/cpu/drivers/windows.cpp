#include "engines/cpu/drivers/windows.h"

#include "engines/cpu/drivers/drivers.h"
#include "engines/cpu/simd/product.h"
#include "engines/cpu/simd/rows.h"
#include "engines/plain/regions.h"
#include "ops/resample.h"
#include "ops/shapes.h"

namespace doppio::cpu {
namespace {

// Cuts the phases wherever a tap enters or leaves the source, or an average's divisor changes.
std::vector<AxisRun> RunsWithin(const Correlation& c, const Correlation::Axis& axis) {
  const auto weight = [&](int window) {
    const int padded = (c.backward ? axis.out : axis.in) + 2 * axis.pad;
    return 1 / static_cast<float>(std::clamp(padded - window * axis.stride, 1, axis.kernel));
  };
  const auto same = [](const AxisRun::Tap& a, const AxisRun::Tap& b) {
    return a.index == b.index && a.weight == b.weight;
  };
  std::vector<AxisRun> spans;
  std::vector<AxisRun::Tap> taps;
  for (const AxisRun& phase : c.Phases(axis)) {
    for (int i = 0; i < phase.count; ++i) {
      taps.clear();
      for (const AxisRun::Tap& tap : phase.taps) {
        const int source = tap.source + i * phase.source_step;
        if (source < 0 || source >= axis.in) continue;
        taps.push_back({tap.index, source, weight(c.backward ? source : i)});
      }
      if (i > 0 && std::ranges::equal(taps, spans.back().taps, same)) {
        ++spans.back().count;
      } else {
        spans.push_back({phase.first + i * phase.step, phase.step, 1, phase.source_step, taps});
      }
    }
  }
  return spans;
}

// The padding before a row. Backward, the taps go the other way.
int LeftPad(const Correlation& c) {
  return c.backward ? (c.x.kernel - 1) * c.x.dilation - c.x.pad : c.x.pad;
}

bool TakesWholeRows(const Correlation& c) {
  const Correlation::Axis& x = c.x;
  const int left = LeftPad(c), half = x.kernel / 2 * x.dilation;
  const int right = (x.out - 1) * x.stride + 2 * half + 1 - left - x.in;
  return x.kernel % 2 == 1 && x.kernel >= 3 && Max(x.kernel, c.y.kernel) <= 7 &&
         x.stride <= (c.backward || x.dilation > 1 ? 1 : 2) && left >= 0 && left <= half &&
         left % x.dilation == 0 && right <= half + x.dilation &&
         x.out >= Stencil::WholeRows::kMinResults * x.dilation;
}

Stencil::WholeRows WholeRowsOf(const Correlation& c, const AxisRun& down) {
  Stencil::WholeRows rows{.kernel = c.x.kernel,
                          .stride = c.x.stride,
                          .pad = LeftPad(c),
                          .dilation = c.x.dilation,
                          .inputs = c.x.in,
                          .results = c.x.out,
                          .tap_step = c.backward ? -1 : 1};
  for (const AxisRun::Tap& tap : down.taps) {
    rows.pixel[rows.count] = tap.source * c.x.in;
    rows.tap[rows.count++] = tap.index * c.x.kernel + (c.backward ? c.x.kernel - 1 : 0);
  }
  return rows;
}

int64_t TapCount(const std::vector<AxisRun>& spans) {
  int64_t count = 0;
  for (const AxisRun& span : spans) count += std::ssize(span.taps);
  return count;
}

}  // namespace

std::shared_ptr<const Windows> Windows::Of(const Correlation& c) {
  constexpr int64_t kMaxEntries = 1 << 20;
  const std::vector<AxisRun> downs = RunsWithin(c, c.y);
  const std::vector<AxisRun> acrosses = RunsWithin(c, c.x);
  const int64_t taps = TapCount(downs) * TapCount(acrosses);
  if (taps + std::ssize(downs) * std::ssize(acrosses) > kMaxEntries) return nullptr;

  auto windows = std::make_shared<Windows>();
  windows->c_ = c;
  const int per_result = CeilDiv(c.taps(), c.backward ? c.y.stride * c.x.stride : 1);
  windows->cycles_per_row_ = (per_result + 4.0) * c.x.out * CeilDiv(c.groups, Lanes());
  windows->runs_per_row_ = Int(std::ssize(acrosses));
  windows->rows_.resize(c.y.out);
  windows->taps_.reserve(taps);  // The runs point into it.
  for (const AxisRun& down : downs) {
    for (int i = 0; i < down.count; ++i) {
      windows->rows_[down.first + i * down.step] = {
          Int(std::ssize(windows->runs_)), i * down.source_step, Int(&down - downs.data())};
    }
    if (TakesWholeRows(c)) windows->whole_rows_.push_back(WholeRowsOf(c, down));
    for (const AxisRun& across : acrosses) {
      windows->runs_.push_back({across.first, across.step, across.count, across.source_step,
                                windows->taps_.data() + windows->taps_.size(),
                                Int(std::ssize(down.taps) * std::ssize(across.taps))});
      for (const AxisRun::Tap& y : down.taps) {
        for (const AxisRun::Tap& x : across.taps) {
          windows->taps_.push_back(
              {y.source * c.x.in + x.source, y.index * c.x.kernel + x.index, y.weight * x.weight});
        }
      }
    }
  }
  return windows;
}

Range Windows::SourcePixels(Range rows) const {
  const auto edge = [&](int row, int taps) {
    const int within = row % c_.y.out * c_.y.stride - c_.y.pad + taps;
    return (row / c_.y.out * c_.y.in + std::clamp(within, 0, c_.y.in)) * c_.x.in;
  };
  const int first = edge(rows.first, 0);
  return {first, edge(rows.end() - 1, c_.y.kernel) - first};
}

void Windows::Apply(Stencil stencil, Range rows, int origin, int source_origin) const {
  stencil.channels = c_.groups;
  stencil.run_count = runs_per_row_;
  for (int index = rows.first; index < rows.end(); ++index) {
    const Row& row = rows_[index % c_.y.out];
    stencil.runs = &runs_[row.first_run];
    if (stencil.kind == Stencil::kFilter && !whole_rows_.empty())
      stencil.whole_rows = &whole_rows_[row.span];
    stencil.source_pixel =
        (int64_t{index / c_.y.out} * c_.y.in + row.source) * c_.x.in - source_origin;
    stencil.result_pixel = int64_t{index - origin} * c_.x.out;
    stencil.Run();
  }
}

void Windows::ApplyToAll(const Stencil& stencil) const {
  ParallelRanges(rows(), cycles_per_row_, [&](Range range) { Apply(stencil, range); });
}

Stencil DepthwiseFilter::To(const Codes& y) const {
  return {.kind = Stencil::kFilter,
          .x = ConstMatrixOf(x),
          .filter = {packed->As(), OddLines(windows->correlation().groups)},
          .sink = SinkOf(y.As<float>(), epilogue),
          .narrow_x = x != nullptr && x->levels ? CodesOf(x) : Codes{},
          .narrow_y = y.levels ? y : Codes{}};
}

bool ConvolveDepthwise(Graph& graph, Op& op, ConvPass pass) {
  const Correlation& c = pass.c;
  const std::shared_ptr<const Windows> windows = Windows::Of(c);
  if (!windows) return false;
  const int64_t pitch = OddLines(c.groups);
  Value packed = Packed(graph, pass.w, pitch * c.taps(),
                        [c, pitch](const float* from, float* to) {
                          Transpose{.rows = c.groups,
                                    .columns = c.taps(),
                                    .from = {from, c.taps()},
                                    .to = {to, pitch},
                                    .pads = true}
                              .Run();
                        },
                        {'S'});
  if (Value codes = BytesOf(pass.x)) pass.x = codes;
  const std::vector<Op*> absorbed = TakeRounding(op, pass);
  graph.Replace(op, DepthwiseConv{{windows, pass.x, packed, pass.epilogue}, pass.y}, absorbed);
  return true;
}

const DepthwiseFilter* FusibleDepthwise(const Op& op, const Correlation& c, Value x) {
  const auto* conv = FusibleProducer<DepthwiseConv>(op, x);
  if (conv == nullptr || !IsPrivate(x) || c.groups != 1 || !IsPointwise({2, {c.y, c.x}}))
    return nullptr;
  const WideEpilogue& epilogue = conv->filter.epilogue;
  return epilogue.residual == nullptr && epilogue.gate == nullptr ? &conv->filter : nullptr;
}

namespace {

Kernel DepthwiseKernel(const DepthwiseConv& op) {
  return {[&op](const KernelContext& /*context*/) {
    const Windows& windows = *op.filter.windows;
    const Stencil stencil = op.filter.To(CodesOf(op.y));
    const int width = windows.width();
    ParallelRanges(windows.rows(), windows.cycles_per_row(), [&](Range rows) {
      for (int row = rows.first; row < rows.end(); ++row) {
        windows.Apply(stencil, {row, 1});
        op.filter.epilogue.Finish(stencil.sink.y.From(int64_t{row} * width, 0), width,
                                  Int(op.y->channels()));
      }
    });
  }};
}

std::optional<Kernel> DepthwiseWeightGradKernel(const ConvWeightGrad& op) {
  const auto c = Correlation::Of(op.window, op.groups, op.x, op.dy, false);
  if (!c || !c->IsDepthwise() || !AreImages({op.x, op.dy})) return std::nullopt;
  const std::shared_ptr<const Windows> windows = Windows::Of(*c);
  if (!windows) return std::nullopt;
  const Partition cut(windows->rows(), TaskCount(windows->rows() * windows->cycles_per_row()));
  Correlation as_one_group = *c;
  std::swap(as_one_group.groups, as_one_group.outputs);
  const PartialFilters partials(as_one_group, cut.parts());
  const auto run = [=, &op, taps = c->taps()](const KernelContext& context) {
    ParallelTasks(cut.parts(), [&](int64_t part, int /*thread*/) {
      const Matrix<float> sums = partials.At(context.scratch, Int(part), 0);
      std::fill(sums[0], sums[taps], 0.0F);
      windows->Apply({.kind = Stencil::kFilterGrad,
                      .x = ConstMatrixOf(op.x),
                      .dy = ConstMatrixOf(op.dy),
                      .sink = {sums}},
                     cut[part]);
    });
    partials.Sum(context.scratch, op.dw->As());
  };
  return Kernel{run, partials.bytes()};
}

template <class PoolOp>
std::optional<Kernel> PoolKernel(const PoolOp& op, Value source, Value result) {
  const std::shared_ptr<const Windows> windows = PoolWindows(op, source, result);
  if (!windows || !(source->levels || AreImages({source, result}, op.epilogue)))
    return std::nullopt;
  const auto run = [=, &op](const KernelContext& /*context*/) {
    windows->ApplyToAll(PoolStencil(op, CodesOf(source).As<const float>(), result));
  };
  return Kernel{run, 0, op.epilogue.residual};
}

// Maxima with no argmax: each bin's channels in a row, and then a region's bins turned over.
std::optional<Kernel> RegionKernel(const RegionPool& op) {
  if (op.rule.is_positional || op.argmax != nullptr || !AreImages({op.x})) return std::nullopt;
  return Kernel{[&op](const KernelContext& /*context*/) {
    const plain::Bins bins(op, op.x, op.y);
    const int channels = Int(op.y->channels()), count = Int(op.y->pixels());
    ParallelRanges(op.y->items(), 2.0 * channels * count, [&](Range regions) {
      const Matrix<float> maxima{ThreadScratch(count * OddLines(channels))[0], OddLines(channels)};
      for (int region = regions.first; region < regions.end(); ++region) {
        for (int i = 0; i < count; ++i) {
          const plain::Bins::Bin bin = bins.At(region, i);
          float* __restrict best = maxima[i];
          std::fill_n(best, channels, bin.area() > 0 ? -INFINITY : 0);
          bins.ForEachPixel(bin, [&](int pixel) {
            const float* x = ConstMatrixOf(op.x)[bin.item * op.x->pixels() + pixel];
            for (int c = 0; c < channels; ++c) best[c] = Max(best[c], x[c]);
          });
        }
        Transpose{.rows = count,
                  .columns = channels,
                  .from = {maxima.data, maxima.pitch},
                  .to = {op.y->As() + int64_t{region} * channels * count, count}}
            .Run();
      }
    });
  }};
}

// An image is summed in parts, each by the thread that has likely just made it.
std::optional<Kernel> GlobalAverageKernel(const Pool& op) {
  if (op.method == PoolMethod::kMax || !AreImages({op.x, op.y}, op.epilogue)) return std::nullopt;
  for (int i = 0; i < op.window.rank; ++i) {
    const WindowAxis& axis = op.window.axis[i];
    if (axis.kernel != op.x->shape[i + 2] || axis.pad != 0) return std::nullopt;
  }
  const int channels = Int(op.x->channels()), pixels = Int(op.x->pixels());
  const int tasks = Min(ThreadCount(), TaskCount(0.5 * static_cast<double>(op.x->count())));
  const Partition cut(pixels, Max<int64_t>(CeilDiv(tasks, op.x->items()),
                                           CeilDiv(pixels, ChannelRows::kMaxSummed)));
  if (op.y->pixels() != 1) return std::nullopt;
  std::vector<PixelRun::Tap> taps(cut.parts());
  for (int i = 0; i < cut.parts(); ++i) taps[i] = {i, 0, 1 / static_cast<float>(pixels)};
  const int64_t parts = cut.parts() * op.x->items(), pitch = OddLines(channels);
  const auto run = [=, &op](const KernelContext& context) {
    const Matrix<float> sums{static_cast<float*>(context.scratch), pitch};
    ParallelTasks(parts, [&](int64_t part, int /*thread*/) {
      const Range rows = cut[part % cut.parts()];
      std::fill_n(sums[part], pitch, 0.0F);
      ChannelRows{.kind = ChannelRows::kSum,
                  .rows = rows.count,
                  .channels = channels,
                  .x = ConstMatrixOf(op.x).From(part / cut.parts() * pixels + rows.first, 0),
                  .first = sums[part]}
          .Run();
    });
    const PixelRun items{0, 1, Int(op.x->items()), cut.parts(), taps.data(), cut.parts()};
    Stencil stencil = PoolStencil(op, {sums.data, pitch}, op.y);
    std::tie(stencil.channels, stencil.runs, stencil.run_count) = std::tuple(channels, &items, 1);
    stencil.Run();
  };
  return Kernel{run, parts * pitch * sizeof(float)};
}

// Each cell of the axis is a run of the pixels that have it, or one long pixel if they have no
// gaps.
std::optional<Kernel> ResampleKernel(const Resample& op) {
  if (!AreImages({op.x, op.y})) return std::nullopt;
  const int pixels = Int(op.x->shape.Count(op.axis + 1)), cells = Int(op.y->shape[op.axis]);
  const bool are_dense = Max(op.x->pitch(), op.y->pitch()) == op.y->channels();
  const int joined = are_dense ? pixels : 1, inner = pixels / joined;
  const auto taps = std::make_shared<std::vector<PixelRun::Tap>>();
  for (const Resample::Term& term : op.terms) taps->push_back({term.from * inner, 0, term.weight});
  std::vector<PixelRun> runs;
  for (int cell = 0; cell < cells; ++cell) {
    const auto start = [&](int to) {
      return std::ranges::lower_bound(op.terms, to, {}, &Resample::Term::to) - op.terms.begin();
    };
    runs.push_back({cell * inner, 1, inner, 1, taps->data() + start(cell),
                    Int(start(cell + 1) - start(cell))});
  }
  return Kernel{[=, &op, kept = taps](const KernelContext& /*context*/) {
    const int channels = Int(op.y->channels()) * joined;
    ParallelRanges(RowsOf(op.y) / pixels, inner * (20 + channels / 2.0), [&](Range range) {
      for (int i = range.first, count = 0; i < range.end(); i += count) {
        count = Min(cells - i % cells, range.end() - i);
        Stencil{.kind = Stencil::kAverage,
                .channels = channels,
                .x = {op.x->As(), op.x->pitch() * joined},
                .sink = {{op.y->As(), op.y->pitch() * joined}},
                .runs = &runs[i % cells],
                .run_count = count,
                .source_pixel = i / cells * op.x->shape[op.axis] * inner,
                .result_pixel = int64_t{i / cells} * cells * inner}
            .Run();
      }
    });
  }};
}

}  // namespace

Implementations WindowImplementations() {
  return {
      Implement<DepthwiseConv>("depthwise", DepthwiseKernel),
      Implement<ConvWeightGrad>("depthwise weight gradient", DepthwiseWeightGradKernel),
      Implement<RegionPool>("region maxima", RegionKernel),
      Implement<Resample>("resample", ResampleKernel),
      Implement<Pool>("global average", GlobalAverageKernel),
      Implement<Pool>("pool", [](const Pool& op) { return PoolKernel(op, op.x, op.y); }),
      Implement<PoolGrad>("pool gradient",
                          [](const PoolGrad& op) { return PoolKernel(op, op.dy, op.dx); }),
  };
}

}  // namespace doppio::cpu
