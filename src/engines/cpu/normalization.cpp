// BatchNorm, Scale, LRN, Softmax and the sums of channels.
#include "engines/cpu/drivers.h"

#include <cfloat>

#include "engines/cpu/product.h"
#include "engines/cpu/rows.h"

namespace doppio::cpu {
namespace {

int RowsOf(Value image) { return Int(image->items() * image->pixels()); }

// A pass that memory bounds moves about two floats a cycle.
double RowCycles(Value image) { return 0.5 * static_cast<double>(image->channels()) + 4; }

// The arrays of a ChannelRows, in scratch: mean, gain and shift, then some for each part of the
// rows.
class ChannelArrays {
 public:
  // Floats sum at most so many rows; beyond that, doubles take over.
  static constexpr int kMaxSummed = 2048;

  ChannelArrays(Value x, bool sums)
      : x_(x),
        channels_(Int(x->channels())),
        pitch_(RoundUp(channels_, 16)),
        parts_(RowsOf(x), Max(TaskCount(RowsOf(x) * RowCycles(x)),
                              sums ? CeilDiv(RowsOf(x), kMaxSummed) : 1)) {}

  size_t bytes() const { return sizeof(float) * pitch_ * (3 + 2 * parts_.parts()); }
  const Cut& parts() const { return parts_; }
  float* First(const Context& context, int64_t part) const { return Array(context, 3 + 2 * part); }
  float* Second(const Context& context, int64_t part) const { return Array(context, 4 + 2 * part); }

  ChannelRows Rows(ChannelRows::Kind kind) const {
    return {.kind = kind, .channels = channels_, .x = SourceOf(x_)};
  }

  ChannelRows Rows(ChannelRows::Kind kind, const Context& context,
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
  void Sum(const Context& context, const ChannelRows& all) const {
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
  void Total(const Context& context, const Adjust& adjust, const Finish& finish) const {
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
    Spread(channels_, 2.0 * parts_.parts() + 8, total, 16);
  }

  template <class Finish>
  void Total(const Context& context, const Finish& finish) const {
    const auto unchanged = [](int /*c*/, double first, double second) {
      return std::pair(first, second);
    };
    Total(
        context, [&](Range /*rows*/) { return unchanged; }, finish);
  }

 private:
  float* Array(const Context& context, int64_t index) const {
    return static_cast<float*>(context.scratch) + index * pitch_;
  }

  Value x_;
  int channels_;
  int64_t pitch_;
  Cut parts_;
};

std::optional<Kernel> MomentsKernel(const Moments& op) {
  if (!AreImages({op.x})) return std::nullopt;
  const ChannelArrays arrays(op.x, true);
  const auto run = [&op, arrays](const Context& context) {
    arrays.Sum(context, arrays.Rows(ChannelRows::kMomentSums));
    const Source x = SourceOf(op.x);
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
  const auto run = [&op, arrays](const Context& context) {
    ChannelRows rows = arrays.Rows(ChannelRows::kNormalize, context, op.norm);
    rows.sink = SinkOf(MatrixOf(op.y), op.epilogue);
    arrays.Apply(rows);
  };
  return Kernel{run, arrays.bytes(), op.norm.x};
}

std::optional<Kernel> NormalizeSumsKernel(const NormalizeSums& op) {
  if (!AreImages({op.norm.x, op.dy})) return std::nullopt;
  const ChannelArrays arrays(op.norm.x, true);
  const auto run = [&op, arrays](const Context& context) {
    ChannelRows rows = arrays.Rows(ChannelRows::kGradientSums, context, op.norm);
    rows.dy = SourceOf(op.dy);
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
  const auto run = [&op, arrays](const Context& context) {
    ChannelRows rows = arrays.Rows(ChannelRows::kGradient, context, op.norm);
    rows.dy = SourceOf(op.dy);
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
  const auto run = [&op, arrays](const Context& context) {
    arrays.Sum(context, arrays.Rows(ChannelRows::kSum));
    arrays.Total(context, [&](int c, double sum, double /*unused*/) {
      op.y->As()[c] = static_cast<float>(sum);
    });
  };
  return Kernel{run, arrays.bytes()};
}

std::optional<Kernel> LrnKernel(const LrnFormula& formula, Value x, Value dy, Value result,
                                const Epilogue& epilogue) {
  if (!AreImages({x, dy, result}, epilogue) || formula.size > 2 * x->channels())
    return std::nullopt;
  const auto run = [=](const Context& /*context*/) {
    const int channels = Int(x->channels());
    const int64_t pitch = RoundUp(channels + formula.size + Lanes(), 16);
    Spread(RowsOf(x), 6 * RowCycles(x), [&](Range range) {
      const auto [work] = ThreadScratch((3 * LrnRows::kRowsAtOnce + 1) * pitch);
      LrnRows{formula,
              range.count,
              channels,
              SourceOf(x).From(range.first, 0),
              SourceOf(dy).From(range.first, 0),
              SinkOf(MatrixOf(result), epilogue).From(range.first, 0),
              {work, pitch}}
          .Run();
    });
  };
  return Kernel{run, 0, dy != nullptr ? dy : x};
}

// Rows too short to fill vectors, as a detector has for its priors, are turned into columns.
void RunSoftmaxOfShortRows(Value x, Value y) {
  constexpr int kRows = 256;
  const int classes = Int(x->channels());
  Spread(x->items(), 4.0 * classes, [&](Range range) {
    const auto [scores, shares] = ThreadScratch(kRows * classes, kRows * classes);
    for (int first = range.first; first < range.end(); first += kRows) {
      const int rows = Min(kRows, range.end() - first);
      const int64_t at = int64_t{first} * classes;
      Transpose{
          .rows = rows, .columns = classes, .from = {x->As() + at, classes}, .to = {scores, kRows}}
          .Run();
      SoftmaxRow{classes, kRows, rows, scores, shares}.Run();
      Transpose{
          .rows = classes, .columns = rows, .from = {shares, kRows}, .to = {y->As() + at, classes}}
          .Run();
    }
  });
}

void RunSoftmax(Value x, Value y) {
  const int classes = Int(x->channels()), positions = Int(x->pixels());
  if (positions == 1 && classes < Lanes() && x->items() >= Lanes())
    return RunSoftmaxOfShortRows(x, y);
  const Cut blocks = Cut::AtMost(positions, 1024, 16);
  Spread(x->items() * blocks.parts(), 4.0 * classes * blocks.longest() + 50, [&](Range range) {
    for (int task = range.first; task < range.end(); ++task) {
      const Range block = blocks[task % blocks.parts()];
      const int64_t at = int64_t{task / blocks.parts()} * classes * positions + block.first;
      SoftmaxRow{classes, positions, block.count, x->As() + at, y->As() + at}.Run();
    }
  });
}

std::optional<Kernel> SoftmaxKernel(const Softmax& op) {
  return Kernel{[&op](const Context& /*context*/) { RunSoftmax(op.x, op.y); }};
}

// Calls visit(the place of a position's first score, its label or -1) for a range of positions.
template <class LossOp, class Visit>
void ForLabels(const LossOp& op, Range range, const Visit& visit) {
  const int64_t classes = op.p->channels(), positions = op.p->pixels();
  for (int i = range.first; i < range.end(); ++i) {
    visit(i / positions * classes * positions + i % positions,
          op.rule.Read(DataOf(op.labels)[i], Int(classes), *DataOf<Clock>(op.clock)));
  }
}

std::optional<Kernel> SoftmaxLossKernel(const SoftmaxLoss& op) {
  if (op.p->count() == 0) return std::nullopt;
  return Kernel{[&op](const Context& /*context*/) {
    RunSoftmax(op.x, op.p);
    const int64_t positions = op.p->pixels();
    double loss = 0, count = 0;
    ForLabels(op, {0, RowsOf(op.p)}, [&](int64_t at, int label) {
      if (label < 0) return;
      loss -= Log(Max(op.p->As()[at + label * positions], FLT_MIN));
      ++count;
    });
    *op.divisor->As() =
        op.fixed_divisor > 0 ? op.fixed_divisor : Max(static_cast<float>(count), 1.0F);
    *op.loss->As() = static_cast<float>(loss) / *op.divisor->As();
  }};
}

std::optional<Kernel> SoftmaxLossGradKernel(const SoftmaxLossGrad& op) {
  return Kernel{[&op](const Context& /*context*/) {
    const float factor = *op.dy->As() / *op.divisor->As();
    const int64_t classes = op.p->channels(), positions = op.p->pixels();
    Spread(RowsOf(op.p), static_cast<double>(classes) + 20, [&](Range range) {
      ForLabels(op, range, [&](int64_t at, int label) {
        const float* p = op.p->As() + at;
        float* dx = op.dx->As() + at;
        for (int64_t c = 0; c < classes; ++c)
          dx[c * positions] = label < 0 ? 0 : p[c * positions] * factor;
        if (label >= 0) dx[label * positions] = (p[label * positions] - 1) * factor;
      });
    });
  }};
}

}  // namespace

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
          Implement<LrnGrad>("lrn gradient", lrn_grad),
          Implement<Softmax>("softmax", SoftmaxKernel),
          Implement<SoftmaxLoss>("softmax loss", SoftmaxLossKernel),
          Implement<SoftmaxLossGrad>("softmax loss gradient", SoftmaxLossGradKernel)};
}

}  // namespace doppio::cpu
