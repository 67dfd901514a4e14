// Convolution of a rounded image, with each output's weights rounded to 127ths of their largest. It
// is a direct one, whose Product takes a word of four bytes or two shorts at each step.
#include <hwy/detect_compiler_arch.h>

#include "engines/cpu/drivers/drivers.h"
#include "engines/cpu/drivers/recode.h"
#include "engines/cpu/drivers/tile_choice.h"
#include "engines/cpu/drivers/windows.h"
#include "engines/cpu/simd/codes.h"
#include "engines/cpu/simd/product.h"
#include "plan/options.h"

namespace doppio::cpu {
namespace {

constexpr int kWordBytes = 4;

// A window as words. They come from runs of neighbouring values: a tap's channels or, where those
// do not fill words, a whole row of taps. A run's last word may overlap the one before.
struct Words {
  struct Word {
    int y, x, channel;                    // Of its first value.
    std::array<int, kWordBytes> weights;  // Of each value, in an output's filter; -1 for a repeat.
  };
  DType type;
  int length = kWordBytes / SizeOf(type);
  bool joins_taps = false;
  std::vector<Word> all;  // None if the runs are too short.

  Words(const Correlation& c, DType type) : type(type) {
    joins_taps = c.inputs % length != 0 && c.groups == 1 && c.x.dilation == 1 && c.x.kernel > 1;
    const int taps = joins_taps ? c.x.kernel : 1, run = taps * c.inputs;
    for (int tap = 0; tap < c.taps() && run >= length; tap += taps) {
      for (int next = 0; next < run; next += length) {
        const int first = Min(next, run - length);
        Word word{tap / c.x.kernel, tap % c.x.kernel + first / c.inputs, first % c.inputs};
        for (int at = first; at < first + length; ++at)
          word.weights[at - first] =
              at < next ? -1 : at % c.inputs * c.taps() + tap + at / c.inputs;
        all.push_back(word);
      }
    }
  }

  int depth() const { return Int(std::ssize(all)); }
};

// A group's packed filter has its panels, and then a row of starts and a row of scales.
int64_t PaddedOutputs(const Correlation& c) { return RoundUp(c.outputs, Lanes()); }
int64_t GroupWords(const Correlation& c, int depth) { return PaddedOutputs(c) * (depth + 2); }

template <class T>
void PackOutput(const Correlation& c, const Words& words, Levels levels, const float* filter,
                int output, float* group) {
  const int64_t columns = PaddedOutputs(c), first = output - output % PanelWidth();
  const int64_t step = Min<int64_t>(PanelWidth(), columns - first) * words.length;
  const float unit = UnitOf(filter, c.inputs * c.taps());
  T* to = reinterpret_cast<T*>(group + first * words.depth() + output - first);
  int32_t total = 0;
  for (const Words::Word& word : words.all) {
    for (int i = 0; i < words.length; ++i) {
      to[i] = word.weights[i] < 0 ? 0 : InUnits(filter[word.weights[i]], unit);
      total += to[i];
    }
    to += step;
  }
  constexpr int kLost = HWY_ARCH_ARM ? 128 : 0;  // NEON takes the bytes as signed.
  float* ends = group + columns * words.depth() + output;
  ends[0] = BitCast<float>(words.type == DType::kByte ? (kLost - levels.zero) * total : 0);
  ends[columns] = levels.step * unit;
}

Value PackedFilter(Graph& graph, const Correlation& c, const Words& words, Levels levels, Value w) {
  const int64_t each = GroupWords(c, words.depth()), size = int64_t{c.inputs} * c.taps();
  const auto pack = [=](const float* from, float* packed) {
    const auto pack_output = words.type == DType::kByte ? PackOutput<int8_t> : PackOutput<int16_t>;
    std::fill_n(packed, c.groups * each, 0.0F);
    ParallelRanges(int64_t{c.groups} * c.outputs, 4.0 * static_cast<double>(size),
                   [&](Range range) {
                     for (int i = range.first; i < range.end(); ++i)
                       pack_output(c, words, levels, from + i * size, i % c.outputs,
                                   packed + i / c.outputs * each);
                   });
  };
  return Packed(
      graph, w, c.groups * each + int64_t{Product::kAmxDepth} * PanelWidth(), pack,
      {'I', c.groups, words.length, words.joins_taps, BitCast<int32_t>(levels.step), levels.zero});
}

struct IntegerConv {
  static constexpr const char* kKind = "IntegerConv";
  Correlation c;
  Words words;
  Levels levels;
  Value x = nullptr;          // With every pixel that a tap reaches;
  DepthwiseFilter depthwise;  // or else this makes it, a block at a time.
  Value packed = nullptr, residual = nullptr, y = nullptr;  // That residual is bytes, and y may be.
  WideEpilogue epilogue;

  void Declare(Operands& operands) {
    operands.Read(x, Role::kImage);
    depthwise.Declare(operands);
    operands.Read(packed, Role::kOwn);
    operands.Read(residual, Role::kImage);
    epilogue.Declare(operands);
    operands.Write(y, Role::kImage);
  }
};

class IntegerKernel {
 public:
  explicit IntegerKernel(const IntegerConv& op)
      : op_(op),
        grid_(ProductGrid(op.c.pixels(), op.c.outputs, op.words.depth(),
                          op.words.type == DType::kByte, op.c.groups,
                          op.x != nullptr ? 1 : op.c.x.out)) {
    const Correlation& c = op.c;
    const int bytes = SizeOf(op.words.type);
    const int64_t pitch = bytes * (op.x != nullptr ? op.x->pitch() : c.inputs);
    const int64_t width = op.x != nullptr ? op.x->shape[3] : c.x.out;
    const int64_t height = op.x != nullptr ? op.x->shape[2] : c.y.out;
    for (const Words::Word& word : op.words.all) {
      const int64_t pixel = width * word.y * c.y.dilation + int64_t{word.x} * c.x.dilation;
      taps_.push_back(Int(pixel * pitch) + word.channel * bytes);
    }
    for (int64_t row = 0; row < int64_t{c.items} * c.y.out; ++row) {
      const int64_t first = (row / c.y.out * height + row % c.y.out * c.y.stride) * width;
      for (int64_t i = 0; i < c.x.out; ++i)
        windows_.push_back(Int((first + i * c.x.stride) * pitch));
    }
  }

  void operator()(const KernelContext& /*context*/) const {
    ParallelTasks(int64_t{op_.c.groups} * grid_.blocks(), [&](int64_t task, int /*thread*/) {
      const auto [rows, columns] = grid_[task / op_.c.groups];
      Multiply(task % op_.c.groups, rows, columns);
    });
  }

 private:
  // Some rows of the depthwise convolution, rounded. Its floats stay in the first-level cache.
  const uint8_t* Filtered(Range pixels) const {
    const int channels = op_.c.inputs, width = op_.c.x.out, bytes = SizeOf(op_.words.type);
    const auto [line, block] =
        ThreadScratch(int64_t{width} * channels, int64_t{pixels.count} * channels);
    const Codes from{{reinterpret_cast<uint8_t*>(line), int64_t{channels} * kWordBytes}};
    const Codes to{
        {reinterpret_cast<uint8_t*>(block), int64_t{channels} * bytes}, op_.words.type, op_.levels};
    const Stencil stencil = op_.depthwise.To({line, channels});
    for (int done = 0; done < pixels.count; done += width) {
      const int row = (pixels.first + done) / width;
      op_.depthwise.windows->Apply(stencil, {row, 1}, row);
      RecodeRows{width, channels, from, to.From(done, 0)}.Run();
    }
    return to.data;
  }

  void Multiply(int64_t group, Range rows, Range columns) const {
    const Correlation& c = op_.c;
    const int depth = op_.words.depth();
    const int64_t column = group * c.outputs + columns.first;
    const float* filter = op_.packed->As() + group * GroupWords(c, depth);
    const float* ends = filter + PaddedOutputs(c) * depth + columns.first;
    const bool gives_bytes = op_.y->type == DType::kByte;
    const Product::Integers integers{
        op_.words.type, reinterpret_cast<const int32_t*>(ends), ends + PaddedOutputs(c),
        CodesOf(op_.residual).From(rows.first, column),
        CodesOf(gives_bytes ? op_.y : nullptr).From(rows.first, column)};
    const uint8_t* a =
        op_.x != nullptr ? CodesOf(op_.x).From(0, group * c.inputs).data : Filtered(rows);
    Product{.rows = rows.count,
            .columns = columns.count,
            .depth = depth,
            .a = reinterpret_cast<const float*>(a),
            .row_offsets = &windows_[op_.x != nullptr ? rows.first : 0],
            .depth_offsets = taps_.data(),
            .b = filter + int64_t{columns.first} * depth,
            .sink = SinkOf(gives_bytes ? Matrix<float>() : MatrixOf(op_.y), op_.epilogue)
                        .From(rows.first, column),
            .integers = &integers}
        .Run();
  }

  const IntegerConv& op_;
  Grid grid_;
  std::vector<int> windows_, taps_;  // In bytes.
};

// `origin` in the form that the Product reads. Convolutions of one image share that.
Value SourceOf(Graph& graph, const IntegerConv& conv, Value origin) {
  const Shape framed = Framed({2, {conv.c.y, conv.c.x}}, origin, conv.y);
  const Recode copy{origin, NewCodes(graph, framed, conv.levels, conv.words.type), conv.c.y.pad,
                    conv.c.x.pad};
  const auto is_alike = [&](Value other) {
    return other->shape == copy.y->shape && other->type == copy.y->type;
  };
  if (is_alike(origin) && !conv.words.joins_taps) return origin;
  for (const Op* reader : origin->readers) {
    const auto* other = reader->As<Recode>();
    if (other != nullptr && origin->levels && is_alike(other->y) && other->top == copy.top &&
        other->left == copy.left)
      return other->y;
  }
  graph.Add(copy);
  return copy.y;
}

// Than Winograd in floats. That must also convert its input and round its result, and so took 1.2
// to 1.7 times as long on VGG-16 with VNNI where the estimates were level.
bool IsFaster(const IntegerConv& conv, bool is_small_net) {
  const Correlation& c = conv.c;
  return c.taps() == 1 ||
         c.groups * ProductCycles(c.pixels(), c.outputs, conv.words.depth()) / NarrowGain(true) <
             1.4 * LeastCycles(c, is_small_net ? Weights::kCache : Weights::kMemory);
}

}  // namespace

bool ConvolveInIntegers(Graph& graph, Op& op, const ConvPass& pass, bool is_small_net) {
  const Correlation& c = pass.c;
  Value bytes = BytesOf(pass.x);
  if (bytes == nullptr || c.backward || !IsConstant(pass.w) || Min(c.y.pad, c.x.pad) < 0)
    return false;
  // No sum may overflow, nor may an offset.
  if (int64_t{c.inputs} * c.taps() > kDeepestIntegerSum ||
      Framed({2, {c.y, c.x}}, bytes, pass.y).Count() > kMaxCount / 2)
    return false;
  const PlanOptions& options = ThreadPlanOptions();
  IntegerConv conv{.c = c,
                   .words = {c, options.shorts ? DType::kShort : IntegerType()},
                   .levels = bytes->levels,
                   .residual = BytesOf(pass.epilogue.residual),
                   .y = pass.y,
                   .epilogue = pass.epilogue};
  if (conv.words.all.empty() || !(options.eager || IsFaster(conv, is_small_net))) return false;
  conv.packed = PackedFilter(graph, c, conv.words, conv.levels, pass.w);
  if (conv.residual != nullptr) conv.epilogue.residual = nullptr;

  std::vector<Op*> absorbed;
  const auto* rounding = FusibleProducer<Recode>(op, bytes);
  Value origin = rounding != nullptr && IsPrivate(bytes) && IsPrivate(pass.x) ? rounding->x : bytes;
  const auto* depthwise = FusibleProducer<DepthwiseConv>(op, origin);
  if (depthwise != nullptr && IsPrivate(origin) && c.groups == 1 && IsPointwise({2, {c.y, c.x}}) &&
      depthwise->filter.epilogue.residual == nullptr) {
    conv.depthwise = depthwise->filter;
    absorbed.push_back(origin->producer);
  } else {
    conv.x = SourceOf(graph, conv, origin);
  }

  Op* reader = IsPrivate(pass.y) ? pass.y->readers[0] : nullptr;
  if (reader != nullptr && reader->stage == op.stage && reader->As<Recode>() != nullptr) {
    conv.y = reader->As<Recode>()->y;
    absorbed.push_back(reader);
    WideEpilogue& epilogue = conv.epilogue;
    if (conv.y->levels.zero == 0 && epilogue.curve == Curve::kNone && epilogue.slopes == nullptr)
      epilogue.activation = {};  // The least level is 0.
  }
  graph.Replace(op, conv, absorbed);
  return true;
}

Implementations IntegerImplementations() {
  const auto convolve = [](const IntegerConv& op) {
    return Kernel{IntegerKernel(op), 0,
                  op.residual != nullptr ? op.residual : op.epilogue.residual};
  };
  return {Implement<IntegerConv>("int8 product", convolve),
          Implement<Recode>("int8 recode", RecodeKernel)};
}

}  // namespace doppio::cpu
