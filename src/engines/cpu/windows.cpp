#include "engines/cpu/windows.h"

#include "engines/cpu/drivers.h"
#include "engines/cpu/product.h"

namespace doppio::cpu {
namespace {

// Cuts the phases wherever a tap enters or leaves the source, or an average's divisor changes.
std::vector<Span> SpansWithin(const Correlation& c, const Correlation::Axis& axis) {
  const auto weight = [&](int window) {
    const int padded = (c.backward ? axis.out : axis.in) + 2 * axis.pad;
    return 1 / static_cast<float>(std::clamp(padded - window * axis.stride, 1, axis.kernel));
  };
  const auto same = [](const Span::Tap& a, const Span::Tap& b) {
    return a.index == b.index && a.weight == b.weight;
  };
  std::vector<Span> spans;
  std::vector<Span::Tap> taps;
  for (const Span& phase : c.Phases(axis)) {
    for (int i = 0; i < phase.count; ++i) {
      taps.clear();
      for (const Span::Tap& tap : phase.taps) {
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

bool Is3x3(const Correlation& c) {
  return c.y.kernel == 3 && c.y.pad == 1 && c.y.dilation == 1 && c.y.stride == c.x.stride &&
         c.x.kernel == 3 && c.x.pad == 1 && c.x.dilation == 1 && c.x.stride <= (c.backward ? 1 : 2);
}

Stencil::Rows3x3 Rows3x3Of(const Correlation& c, const Span& down) {
  Stencil::Rows3x3 rows{c.x.stride, c.x.in, down.source_step * c.x.in};
  const int count = Int(std::ssize(down.taps));
  for (int i = 0; i < 3; ++i) {
    rows.pixel[i] =
        down.taps[c.backward ? Max(count - 1 - i, 0) : Min(i, count - 1)].source * c.x.in;
    for (int j = 0; j < 3; ++j) {
      rows.tap[i][j] = i >= count   ? -1
                       : c.backward ? down.taps[count - 1 - i].index * 3 + 2 - j
                                    : down.taps[i].index * 3 + j;
    }
  }
  return rows;
}

int64_t TapCount(const std::vector<Span>& spans) {
  int64_t count = 0;
  for (const Span& span : spans) count += std::ssize(span.taps);
  return count;
}

}  // namespace

std::shared_ptr<const Windows> Windows::Of(const Correlation& c) {
  constexpr int64_t kMaxEntries = 1 << 20;
  const std::vector<Span> downs = SpansWithin(c, c.y);
  const std::vector<Span> acrosses = SpansWithin(c, c.x);
  const int64_t taps = TapCount(downs) * TapCount(acrosses);
  if (taps + std::ssize(downs) * std::ssize(acrosses) > kMaxEntries) return nullptr;

  auto windows = std::make_shared<Windows>();
  windows->c_ = c;
  const int per_result = CeilDiv(c.taps(), c.backward ? c.y.stride * c.x.stride : 1);
  windows->cycles_per_row_ = (per_result + 4.0) * c.x.out * CeilDiv(c.groups, Lanes());
  windows->runs_per_row_ = Int(std::ssize(acrosses));
  windows->rows_.resize(c.y.out);
  windows->taps_.reserve(taps);  // The runs point into it.
  for (const Span& down : downs) {
    for (int i = 0; i < down.count; ++i) {
      windows->rows_[down.first + i * down.step] = {
          Int(std::ssize(windows->runs_)), i * down.source_step, Int(&down - downs.data())};
    }
    if (Is3x3(c)) windows->rows3x3_.push_back(Rows3x3Of(c, down));
    for (const Span& across : acrosses) {
      windows->runs_.push_back({across.first, across.step, across.count, across.source_step,
                                windows->taps_.data() + windows->taps_.size(),
                                Int(std::ssize(down.taps) * std::ssize(across.taps))});
      for (const Span::Tap& y : down.taps) {
        for (const Span::Tap& x : across.taps) {
          windows->taps_.push_back(
              {y.source * c.x.in + x.source, y.index * c.x.kernel + x.index, y.weight * x.weight});
        }
      }
    }
  }
  return windows;
}

void Windows::Apply(Stencil stencil, Range rows, int origin) const {
  stencil.channels = c_.groups;
  stencil.run_count = runs_per_row_;
  for (int index = rows.first; index < rows.end(); ++index) {
    const Row& row = rows_[index % c_.y.out];
    stencil.runs = &runs_[row.first_run];
    if (stencil.kind == Stencil::kFilter && !rows3x3_.empty())
      stencil.rows3x3 = &rows3x3_[row.span];
    stencil.source_pixel = (int64_t{index / c_.y.out} * c_.y.in + row.source) * c_.x.in;
    stencil.result_pixel = int64_t{index - origin} * c_.x.out;
    stencil.Run();
  }
}

void Windows::ApplyToAll(const Stencil& stencil) const {
  Spread(rows(), cycles_per_row_, [&](Range range) { Apply(stencil, range); });
}

Stencil DepthwiseFilter::To(const Matrix<float>& y) const {
  return {.kind = Stencil::kFilter,
          .x = SourceOf(x),
          .filter = {packed->As(), OddLines(x->channels())},
          .sink = SinkOf(y, epilogue)};
}

bool ConvolveDepthwise(Graph& graph, Op& op, const ConvPass& pass) {
  const Correlation& c = pass.c;
  const std::shared_ptr<const Windows> windows = Windows::Of(c);
  if (!windows) return false;
  const int64_t pitch = OddLines(c.groups);
  Value packed = Packed(graph, pass.w, pitch * c.taps(), [c, pitch](const float* from, float* to) {
    Transpose{.rows = c.groups,
              .columns = c.taps(),
              .from = {from, c.taps()},
              .to = {to, pitch},
              .pads = true}
        .Run();
  });
  graph.Replace(op, DepthwiseConv{{windows, pass.x, packed, pass.epilogue}, pass.y});
  return true;
}

namespace {

Kernel DepthwiseKernel(const DepthwiseConv& op) {
  return {[&op](const Context& /*context*/) {
    op.filter.windows->ApplyToAll(op.filter.To(MatrixOf(op.y)));
  }};
}

std::optional<Kernel> DepthwiseWeightGradKernel(const ConvWeightGrad& op) {
  const auto c = Correlation::Of(op.window, op.groups, op.x, op.dy, false);
  if (!c || !c->IsDepthwise() || !AreImages({op.x, op.dy})) return std::nullopt;
  const std::shared_ptr<const Windows> windows = Windows::Of(*c);
  if (!windows) return std::nullopt;
  const Cut cut(windows->rows(), TaskCount(windows->rows() * windows->cycles_per_row()));
  Correlation as_one_group = *c;
  std::swap(as_one_group.groups, as_one_group.outputs);
  const PartialFilters partials(as_one_group, cut.parts());
  const auto run = [=, &op, taps = c->taps()](const Context& context) {
    ParallelTasks(cut.parts(), [&](int64_t part, int /*thread*/) {
      const Matrix<float> sums = partials.At(context.scratch, Int(part), 0);
      std::fill(sums[0], sums[taps], 0.0F);
      windows->Apply({.kind = Stencil::kFilterGrad,
                      .x = SourceOf(op.x),
                      .dy = SourceOf(op.dy),
                      .sink = {sums}},
                     cut[part]);
    });
    partials.Finish(context.scratch, op.dw->As());
  };
  return Kernel{run, partials.bytes()};
}

template <class PoolOp>
std::optional<Kernel> PoolKernel(const PoolOp& op, Value source, Value result, bool backward) {
  const auto c = Correlation::Of(op.window, Int(source->channels()), source, result, backward);
  if (!c || !AreImages({source, result}, op.epilogue)) return std::nullopt;
  if (op.argmax != nullptr && op.argmax->type != DType::kByte) return std::nullopt;
  const std::shared_ptr<const Windows> windows = Windows::Of(*c);
  if (!windows) return std::nullopt;
  const Stencil::Kind of_maximum = backward ? Stencil::kUnpool : Stencil::kMax;
  const auto run = [=, &op](const Context& /*context*/) {
    windows->ApplyToAll({.kind = op.method == PoolMethod::kMax ? of_maximum : Stencil::kAverage,
                         .x = SourceOf(source),
                         .argmax = {DataOf<uint8_t>(op.argmax), source->channels()},
                         .sink = SinkOf(MatrixOf(result), op.epilogue)});
  };
  return Kernel{run, 0, op.epilogue.residual};
}

}  // namespace

Implementations WindowImplementations() {
  return {
      Implement<DepthwiseConv>("depthwise", DepthwiseKernel),
      Implement<ConvWeightGrad>("depthwise weight gradient", DepthwiseWeightGradKernel),
      Implement<Pool>("pool", [](const Pool& op) { return PoolKernel(op, op.x, op.y, false); }),
      Implement<PoolGrad>("pool gradient",
                          [](const PoolGrad& op) { return PoolKernel(op, op.dy, op.dx, true); }),
  };
}

}  // namespace doppio::cpu
