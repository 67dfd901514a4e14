// Joins a depthwise convolution to the convolutions around it, as in a mobile net. They then take a
// few rows at a time through all their steps, so that what lies between them stays in the cache.
#include <cstring>

#include "engines/cpu/drivers/direct.h"
#include "engines/cpu/drivers/drivers.h"
#include "engines/cpu/simd/product.h"
#include "plan/options.h"

namespace doppio::cpu {
namespace {

// It has the convolution before, the pointwise one after, or both. Those that lie within it have no
// x or y.
struct SeparableConv {
  static constexpr const char* kKind = "SeparableConv";
  std::optional<DirectConv> before;
  DepthwiseFilter depthwise;
  std::optional<DirectConv> after;
  Value y = nullptr;
  int band_floats = 0;  // About how much of its result the one before makes at once.

  void Declare(Operands& operands) {
    if (before) before->Declare(operands);
    depthwise.Declare(operands);
    if (after) after->Declare(operands);
    operands.Write(y, Role::kImage);
  }
};

class SeparableKernel {
 public:
  explicit SeparableKernel(const SeparableConv& op)
      : op_(op),
        windows_(*op.depthwise.windows),
        c_(windows_.correlation()),
        pitch_(OddLines(c_.groups)),
        grid_(GridOf(op, c_)),
        height_(grid_.rows.longest() / c_.x.out) {
    if (op.before) {
      before_ = DirectBands(*op.before);
      height_ = std::clamp(op.band_floats / pitch_ / c_.x.in / c_.y.stride, 1, height_);
    }
    offsets_ = Multiples(height_ * c_.x.out, pitch_);
  }

  void operator()(const KernelContext& /*context*/) const {
    ParallelTasks(grid_.blocks(), [&](int64_t task, int /*thread*/) {
      const auto [pixels, columns] = grid_[task];
      Run({pixels.first / c_.x.out, pixels.count / c_.x.out}, columns);
    });
  }

 private:
  static Grid GridOf(const SeparableConv& op, const Correlation& c) {
    const int outputs = Int(op.y->channels());
    constexpr int kLeastRows = 28;
    const int each = std::clamp(c.items * c.y.out / (kLeastRows * ThreadCount()), 1, 8);
    if (op.before) return {{c.pixels(), int64_t{each} * ThreadCount(), c.x.out}, {outputs, 1}};
    return ProductGrid(c.pixels(), outputs, c.groups, op.after->c.in_bf16, 1, c.x.out);
  }

  void Run(Range lines, Range columns) const {
    // A band may run on into further items, and no row of results takes more than this many.
    const int64_t step = Max(c_.y.stride, c_.y.in - (c_.y.out - 1) * c_.y.stride);
    const int64_t sources = op_.before ? (height_ * step + c_.y.kernel) * c_.x.in : 0;
    const auto [source, between] = ThreadScratch(sources * pitch_, std::ssize(offsets_) * pitch_);
    Range held;
    for (int line = lines.first; line < lines.end(); line += height_) {
      const Range band{line, Min(height_, lines.end() - line)};
      const Range pixels{line * c_.x.out, band.count * c_.x.out};
      const Codes to = op_.after ? CodesAt(between) : CodesOf(op_.y).From(pixels.first, 0);
      Stencil stencil = op_.depthwise.To(to);
      if (op_.before) {
        Refill({source, pitch_}, held, windows_.SourcePixels(band));
        stencil.x = {source, pitch_};
      }
      windows_.Apply(stencil, band, line, held.first);
      op_.depthwise.epilogue.Finish(stencil.sink.y, pixels.count, op_.after ? pitch_ : c_.groups);
      if (op_.after) Multiply(between, pixels, columns);
    }
  }

  Codes CodesAt(float* rows) const {
    return {{reinterpret_cast<uint8_t*>(rows), int64_t{sizeof(float)} * pitch_}};
  }

  // The pixels that the last band shares with this one are kept.
  void Refill(const Matrix<float>& source, Range& held, Range wanted) const {
    const int kept = std::clamp(held.end() - wanted.first, 0, wanted.count);
    if (kept > 0)
      std::memmove(source[0], source[wanted.first - held.first], sizeof(float) * kept * pitch_);
    if (kept < wanted.count)
      before_.make({wanted.first + kept, wanted.count - kept}, CodesAt(source[kept]), nullptr);
    held = wanted;
  }

  void Multiply(const float* between, Range pixels, Range columns) const {
    const DirectConv& conv = *op_.after;
    const Sink sink = SinkOf(MatrixOf(op_.y), conv.epilogue).From(pixels.first, columns.first);
    Product{.rows = pixels.count,
            .columns = columns.count,
            .depth = c_.groups,
            .a = between,
            .row_offsets = offsets_.data(),
            .skips_zeros = true,
            .b = conv.packed->As() + int64_t{columns.first} * c_.groups,
            .in_bf16 = conv.c.in_bf16,
            .sink = sink}
        .Run();
    conv.epilogue.Finish(sink.y, pixels.count, columns.count);
  }

  const SeparableConv& op_;
  const Windows& windows_;
  const Correlation& c_;
  int pitch_;
  Grid grid_;
  int height_;  // Of a band, in rows of the result.
  Bands before_{};
  std::vector<int> offsets_;
};

void JoinPointwise(Graph& graph, Op& op, DirectConv conv) {
  const DepthwiseFilter* depthwise = FusibleDepthwise(op, conv.c, conv.source.x);
  if (depthwise == nullptr) return;
  Op* absorbed = std::exchange(conv.source.x, nullptr)->producer;
  Value y = std::exchange(conv.y, nullptr);
  graph.Replace(op, SeparableConv{.depthwise = *depthwise, .after = conv, .y = y}, {absorbed});
}

// The threads make the rows at their borders twice, which pays if their caches could not hold the
// image.
void JoinBefore(Graph& graph, Op& op, SeparableConv joined) {
  constexpr int kBandFloats = 48 << 10, kLeastFloatsPerThread = 32 << 10;
  const bool eager = ThreadPlanOptions().eager;
  Value x = std::exchange(joined.depthwise.x, nullptr);
  const Correlation& c = joined.depthwise.windows->correlation();
  const WideEpilogue& epilogue = joined.depthwise.epilogue;
  const auto* conv = FusibleProducer<DirectConv>(op, x);
  if (conv == nullptr || !IsPrivate(x) || x->levels || joined.y->levels || !conv->IsLight() ||
      c.backward || c.y.dilation != 1 || epilogue.residual != nullptr || epilogue.gate != nullptr ||
      (!eager && x->count() < int64_t{kLeastFloatsPerThread} * ThreadCount()))
    return;
  joined.before = *conv;
  joined.before->y = nullptr;
  joined.band_floats = eager ? kBandFloats / 32 : kBandFloats;
  graph.Replace(op, joined, {x->producer});
}

}  // namespace

void JoinSeparables(Graph& graph) {
  graph.ForEach(JoinPointwise);
  graph.ForEach(JoinBefore);
  graph.ForEach<DepthwiseConv>([&](Op& op, const DepthwiseConv& conv) {
    JoinBefore(graph, op, {.depthwise = conv.filter, .y = conv.y});
  });
}

Implementations SeparableImplementations() {
  const auto make = [](const SeparableConv& op) {
    return Kernel{SeparableKernel(op), 0, op.after ? op.after->epilogue.residual : nullptr};
  };
  return {Implement<SeparableConv>("separable", make)};
}

}  // namespace doppio::cpu
