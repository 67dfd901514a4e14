// BatchNorm, Scale, LRN and the sums of channels.
#include "engines/cpu/drivers/drivers.h"
#include "engines/cpu/drivers/pooled.h"

#include "engines/cpu/simd/rows.h"
#include "ops/elementwise.h"

namespace doppio::cpu {
namespace {

// A pass that memory bounds moves about two floats a cycle.
double RowCycles(Value image) { return 0.5 * static_cast<double>(image->channels()) + 4; }

// The arrays of a ChannelRows, in scratch: mean, gain and shift, then some for each part of the
// rows.
class ChannelArrays {
 public:
  ChannelArrays(Value x, bool sums)
      : x_(x),
        channels_(Int(x->channels())),
        pitch_(RoundUp(channels_, 16)),
        parts_(RowsOf(x), Max(TaskCount(RowsOf(x) * RowCycles(x)),
                              sums ? CeilDiv(RowsOf(x), ChannelRows::kMaxSummed) : 1)) {}

  size_t bytes() const { return sizeof(float) * pitch_ * (3 + 2 * parts_.parts()); }
  const Partition& parts() const { return parts_; }
  float* First(const KernelContext& context, int64_t part) const {
    return Array(context, 3 + 2 * part);
  }
  float* Second(const KernelContext& context, int64_t part) const {
    return Array(context, 4 + 2 * part);
  }

  ChannelRows Rows(ChannelRows::Kind kind) const {
    return {.kind = kind, .channels = channels_, .x = ConstMatrixOf(x_)};
  }

  ChannelRows Rows(ChannelRows::Kind kind, const KernelContext& context,
                   const Normalization& norm) const {
    float *mean = Array(context, 0), *gain = Array(context, 1), *shift = Array(context, 2);
    const NormalizationView view(norm);
    for (int c = 0; c < channels_; ++c) {
      const ChannelNorm channel = view.Channel(c);
      mean[c] = channel.mean;
      gain[c] = channel.gain;
      shift[c] = channel.shift;
    }
    ChannelRows rows = Rows(kind);
    rows.mean = mean;
    rows.gain = gain;
    rows.shift = shift;
    return rows;
  }

  // Calls run(rows, part) with each part's share of `all`.
  template <class Run>
  void ForParts(const ChannelRows& all, const Run& run) const {
    ParallelTasks(parts_.parts(), [&](int64_t part, int /*thread*/) {
      const Range range = parts_[part];
      ChannelRows rows = all;
      rows.rows = range.count;
      rows.x = all.x.From(range.first, 0);
      rows.dy = all.dy.From(range.first, 0);
      rows.sink = all.sink.From(range.first, 0);
      run(rows, part);
    });
  }

  void Apply(const ChannelRows& all) const {
    ForParts(all, [](const ChannelRows& rows, int64_t /*part*/) { rows.Run(); });
  }

  // Each part's sums for moments are about its first row, so that a large mean does no harm.
  void Sum(const KernelContext& context, const ChannelRows& all) const {
    ForParts(all, [&](ChannelRows& rows, int64_t part) {
      rows.first = First(context, part);
      rows.second = Second(context, part);
      std::fill_n(rows.first, 2 * pitch_, 0.0F);
      if (rows.kind == ChannelRows::kMomentSums) {
        const auto [pivot] = ThreadScratch(pitch_);
        std::copy_n(rows.x[0], channels_, pivot);
        rows.mean = pivot;
      }
      rows.Run();
    });
  }

  // Calls finish(channel, the total of first, that of second), where
  // adjust(a part's rows)(channel, first, second) gives that part's two terms.
  template <class Adjust, class Finish>
  void Total(const KernelContext& context, const Adjust& adjust, const Finish& finish) const {
    constexpr int kAtOnce = 64;
    const auto total = [&](Range range) {
      for (int start = range.first; start < range.end(); start += kAtOnce) {
        const int count = Min(kAtOnce, range.end() - start);
        double firsts[kAtOnce] = {}, seconds[kAtOnce] = {};
        for (int part = 0; part < parts_.parts(); ++part) {
          const float *first = First(context, part) + start,
                      *second = Second(context, part) + start;
          const auto terms = adjust(parts_[part]);
          for (int i = 0; i < count; ++i) {
            const auto [a, b] = terms(start + i, first[i], second[i]);
            firsts[i] += a;
            seconds[i] += b;
          }
        }
        for (int i = 0; i < count; ++i) finish(start + i, firsts[i], seconds[i]);
      }
    };
    ParallelRanges(channels_, 2.0 * parts_.parts() + 8, total, 16);
  }

  template <class Finish>
  void Total(const KernelContext& context, const Finish& finish) const {
    const auto unchanged = [](int /*c*/, double first, double second) {
      return std::pair(first, second);
    };
    Total(
        context, [&](Range /*rows*/) { return unchanged; }, finish);
  }

 private:
  float* Array(const KernelContext& context, int64_t index) const {
    return static_cast<float*>(context.scratch) + index * pitch_;
  }

  Value x_;
  int channels_;
  int64_t pitch_;
  Partition parts_;
};

std::optional<Kernel> MomentsKernel(const Moments& op) {
  if (!AreImages({op.x})) return std::nullopt;
  const ChannelArrays arrays(op.x, true);
  const auto run = [&op, arrays](const KernelContext& context) {
    arrays.Sum(context, arrays.Rows(ChannelRows::kMomentSums));
    const ConstMatrix x = ConstMatrixOf(op.x);
    // Moves a part's sums from its own first row to the first of all.
    const auto recentre = [&](Range rows) {
      return [=, pivot = x[rows.first]](int c, double sum, double squares) {
        const double shift = double{pivot[c]} - x[0][c];
        return std::pair(sum + rows.count * shift,
                         squares + shift * (2 * sum + rows.count * shift));
      };
    };
    const MomentsOutput output(op);
    const double count = RowsOf(op.x);
    arrays.Total(context, recentre, [&](int c, double sum, double squares) {
      const double mean = sum / count;
      output.Store(c, static_cast<float>(x[0][c] + mean),
                   static_cast<float>(Max(squares / count - mean * mean, 0.0)));
    });
  };
  return Kernel{run, arrays.bytes()};
}

std::optional<Kernel> NormalizeKernel(const Normalize& op) {
  if (!AreImages({op.norm.x, op.y}, op.epilogue)) return std::nullopt;
  const ChannelArrays arrays(op.norm.x, false);
  const auto run = [&op, arrays](const KernelContext& context) {
    ChannelRows rows = arrays.Rows(ChannelRows::kNormalize, context, op.norm);
    rows.sink = SinkOf(MatrixOf(op.y), op.epilogue);
    arrays.Apply(rows);
  };
  return Kernel{run, arrays.bytes(), op.norm.x};
}

std::optional<Kernel> NormalizeSumsKernel(const NormalizeSums& op) {
  if (!AreImages({op.norm.x, op.dy})) return std::nullopt;
  const ChannelArrays arrays(op.norm.x, true);
  const auto run = [&op, arrays](const KernelContext& context) {
    ChannelRows rows = arrays.Rows(ChannelRows::kGradientSums, context, op.norm);
    rows.dy = ConstMatrixOf(op.dy);
    rows.slope = op.activation.slope;
    arrays.Sum(context, rows);
    const NormalizationView view(op.norm);
    arrays.Total(context, [&](int c, double sum, double dot) {
      op.sum->As()[c] = static_cast<float>(sum);
      op.dot->As()[c] = static_cast<float>(dot) * view.Channel(c).inverse_deviation;
    });
  };
  return Kernel{run, arrays.bytes()};
}

std::optional<Kernel> NormalizeGradKernel(const NormalizeGrad& op) {
  if (!AreImages({op.norm.x, op.dy, op.dx}, op.epilogue)) return std::nullopt;
  const ChannelArrays arrays(op.norm.x, false);
  const auto run = [&op, arrays](const KernelContext& context) {
    ChannelRows rows = arrays.Rows(ChannelRows::kGradient, context, op.norm);
    rows.dy = ConstMatrixOf(op.dy);
    rows.slope = op.activation.slope;
    rows.sink = SinkOf(MatrixOf(op.dx), op.epilogue);
    if (op.sum != nullptr) {
      rows.first = arrays.First(context, 0);
      rows.second = arrays.Second(context, 0);
      const NormalizationView view(op.norm);
      const float per_value = 1 / static_cast<float>(RowsOf(op.dx));
      for (int c = 0; c < rows.channels; ++c) {
        const ChannelNorm channel = view.Channel(c);
        rows.first[c] = channel.gain * per_value * op.sum->As()[c];
        rows.second[c] = channel.gain * per_value * op.dot->As()[c] * channel.inverse_deviation;
      }
    }
    arrays.Apply(rows);
  };
  return Kernel{run, arrays.bytes(), op.dy};
}

// The gradient of a bias.
std::optional<Kernel> ChannelSumKernel(const Reduce& op) {
  Value x = op.x[0];
  if (!op.f.Is<fn::Identity>() || x->rank() < 2 || x->shape != op.domain || !AreImages({x}) ||
      x->channels() == 1 || op.y->shape != Shape(x->rank(), 1).With(1, x->channels())) {
    return std::nullopt;
  }
  const ChannelArrays arrays(x, true);
  const auto run = [&op, arrays](const KernelContext& context) {
    arrays.Sum(context, arrays.Rows(ChannelRows::kSum));
    arrays.Total(context, [&](int c, double sum, double /*unused*/) {
      op.y->As()[c] = static_cast<float>(sum);
    });
  };
  return Kernel{run, arrays.bytes()};
}

bool HasLrnKernel(const LrnFormula& formula, Value x) { return formula.size <= 2 * x->channels(); }

// An Lrn or, with dy, its gradient.
Bands LrnBands(const LrnFormula& formula, Value x, Value dy, const Epilogue& epilogue) {
  const int channels = Int(x->channels());
  const int64_t pitch = RoundUp(channels + formula.size + Lanes(), 16);
  const auto make = [=](Range range, const Codes& to, float* work) {
    Sink sink = SinkOf({}, epilogue).From(range.first, 0);
    sink.y = to.As<float>();
    LrnRows{formula,
            range.count,
            channels,
            ConstMatrixOf(x).From(range.first, 0),
            ConstMatrixOf(dy).From(range.first, 0),
            sink,
            {work, pitch}}
        .Run();
  };
  return {6 * RowCycles(x) * RowsOf(x), (3 * LrnRows::kRowsAtOnce + 1) * pitch, make};
}

std::optional<Kernel> LrnKernel(const LrnFormula& formula, Value x, Value dy, Value result,
                                const Epilogue& epilogue) {
  if (!AreImages({x, dy, result}, epilogue) || !HasLrnKernel(formula, x)) return std::nullopt;
  const auto run = [=,
                    bands = LrnBands(formula, x, dy, epilogue)](const KernelContext& /*context*/) {
    ParallelRanges(RowsOf(x), bands.cycles / RowsOf(x), [&](Range range) {
      bands.make(range, CodesOf(result).From(range.first, 0), ThreadScratch(bands.work_floats)[0]);
    });
  };
  return Kernel{run, 0, dy != nullptr ? dy : x};
}

Kernel PooledLrnKernel(const Pooled<Lrn>& op) {
  return PooledKernel(op, LrnBands(op.first.formula, op.first.x, nullptr, {}));
}

}  // namespace

void PoolWithinLrns(Graph& graph) {
  FusePools<Lrn>(graph, [](const Lrn& lrn) { return HasLrnKernel(lrn.formula, lrn.x); });
}

Implementations NormalizationImplementations() {
  const auto lrn = [](const Lrn& op) { return LrnKernel(op.formula, op.x, nullptr, op.y, {}); };
  const auto lrn_grad = [](const LrnGrad& op) {
    return LrnKernel(op.formula, op.x, op.dy, op.dx, op.epilogue);
  };
  return {Implement<Moments>("moments", MomentsKernel),
          Implement<Normalize>("normalize", NormalizeKernel),
          Implement<NormalizeSums>("normalize sums", NormalizeSumsKernel),
          Implement<NormalizeGrad>("normalize gradient", NormalizeGradKernel),
          Implement<Reduce>("channel sum", ChannelSumKernel),
          Implement<Lrn>("lrn", lrn),
          Implement<Pooled<Lrn>>("lrn and pool", PooledLrnKernel),
          Implement<LrnGrad>("lrn gradient", lrn_grad)};
}

}  // namespace doppio::cpu
