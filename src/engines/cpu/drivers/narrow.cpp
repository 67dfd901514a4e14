// Convolution of an image of codes. It is a direct one, whose Product takes a word of four bytes,
// two shorts or two bf16 at each step. For integers, each output's weights are rounded to 127ths of
// their largest.
#include <hwy/detect_compiler_arch.h>

#include "engines/cpu/drivers/drivers.h"
#include "engines/cpu/drivers/pooled.h"
#include "engines/cpu/drivers/tile_choice.h"
#include "engines/cpu/simd/product.h"
#include "plan/options.h"

namespace doppio::cpu {
namespace {

constexpr int kWordBytes = 4;

// A window as words. They come from runs of neighbouring values: a tap's channels or, where those
// do not fill words, a whole row of taps. A run's last word overlaps the one before, or else runs
// on into the next pixel, which is faster on AMX but would let in a NaN of bf16.
struct Words {
  struct Word {
    int y, x, channel;                    // Of its first value.
    std::array<int, kWordBytes> weights;  // Of each value, in an output's filter; or -1 for 0.
  };
  DType type;
  int length = kWordBytes / SizeOf(type);
  bool joins_taps = false, runs_on = false;
  std::vector<Word> all;  // None if the runs are too short.

  Words(const Correlation& c, DType type) : type(type) {
    joins_taps = c.inputs % length != 0 && c.groups == 1 && c.x.dilation == 1 && c.x.kernel > 1;
    runs_on = joins_taps && type != DType::kBfloat16;
    const int taps = joins_taps ? c.x.kernel : 1, run = taps * c.inputs;
    for (int tap = 0; tap < c.taps() && run >= length; tap += taps) {
      for (int next = 0; next < run; next += length) {
        const int first = runs_on ? next : Min(next, run - length);
        Word word{tap / c.x.kernel, tap % c.x.kernel + first / c.inputs, first % c.inputs};
        for (int at = first; at < first + length; ++at)
          word.weights[at - first] =
              at < next || at >= run ? -1 : at % c.inputs * c.taps() + tap + at / c.inputs;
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
  constexpr bool kIsBf16 = std::is_unsigned_v<T>;
  const float unit = kIsBf16 ? 0 : UnitOf(filter, c.inputs * c.taps());
  T* to = reinterpret_cast<T*>(group + first * words.depth() + output - first);
  int32_t total = 0;
  for (const Words::Word& word : words.all) {
    for (int i = 0; i < words.length; ++i) {
      const float weight = word.weights[i] < 0 ? 0 : filter[word.weights[i]];
      to[i] = kIsBf16 ? AsBf16(weight) : InUnits(weight, unit);
      total += kIsBf16 ? 0 : to[i];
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
  const int64_t floats = c.groups * each + int64_t{Product::kAmxDepth} * PanelWidth();
  const auto pack = [=](const float* from, float* packed) {
    auto pack_output = words.type == DType::kByte ? PackOutput<int8_t> : PackOutput<int16_t>;
    if (words.type == DType::kBfloat16) pack_output = PackOutput<uint16_t>;
    std::fill_n(packed, floats, 0.0F);
    ParallelRanges(int64_t{c.groups} * c.outputs, 4.0 * static_cast<double>(size),
                   [&](Range range) {
                     for (int i = range.first; i < range.end(); ++i)
                       pack_output(c, words, levels, from + i * size, i % c.outputs,
                                   packed + i / c.outputs * each);
                   });
  };
  return Packed(graph, w, floats, pack,
                {'N', c.groups, static_cast<int>(words.type), words.joins_taps,
                 BitCast<int32_t>(levels.step), levels.zero});
}

struct NarrowConv {
  static constexpr const char* kKind = "NarrowConv";
  Correlation c;
  Words words;
  Levels levels;
  Value x = nullptr;          // With every pixel that a tap reaches;
  DepthwiseFilter depthwise;  // or else this makes it, a block at a time.
  Value packed = nullptr, residual = nullptr, y = nullptr;  // That residual is codes, and y may be.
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

class NarrowKernel {
 public:
  explicit NarrowKernel(const NarrowConv& op)
      : op_(op),
        grid_(ProductGrid(op.c.pixels(), op.c.outputs, op.words.depth(),
                          op.words.type != DType::kShort, op.c.groups,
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
      const int64_t group = task % op_.c.groups;
      Multiply(group, rows, columns,
               CodesOf(op_.y).From(rows.first, group * op_.c.outputs + columns.first));
    });
  }

  Bands ByBands() const {
    const Correlation& c = op_.c;
    return {ProductCycles(c.pixels(), c.outputs, op_.words.depth()) / NarrowGain(true), 0,
            [*this](Range pixels, const Codes& to, float* /*work*/) {
              Multiply(0, pixels, {0, op_.c.outputs}, to);
            }};
  }

 private:
  // Some rows of the depthwise convolution, rounded.
  const uint8_t* Filtered(Range pixels) const {
    const int64_t pitch = int64_t{op_.c.inputs} * SizeOf(op_.words.type);
    auto* block = static_cast<uint8_t*>(ThreadMemory(pixels.count * pitch));
    const Range lines{pixels.first / op_.c.x.out, pixels.count / op_.c.x.out};
    op_.depthwise.windows->Apply(op_.depthwise.To({{block, pitch}, op_.words.type, op_.levels}),
                                 lines, lines.first);
    return block;
  }

  void Multiply(int64_t group, Range rows, Range columns, const Codes& y) const {
    const Correlation& c = op_.c;
    const int depth = op_.words.depth();
    const int64_t column = group * c.outputs + columns.first;
    const float* filter = op_.packed->As() + group * GroupWords(c, depth);
    const float* ends = filter + PaddedOutputs(c) * depth + columns.first;
    const Product::Narrow narrow{op_.words.type, reinterpret_cast<const int32_t*>(ends),
                                 ends + PaddedOutputs(c),
                                 CodesOf(op_.residual).From(rows.first, column), y};
    const uint8_t* a =
        op_.x != nullptr ? CodesOf(op_.x).From(0, group * c.inputs).data : Filtered(rows);
    Product{.rows = rows.count,
            .columns = columns.count,
            .depth = depth,
            .a = reinterpret_cast<const float*>(a),
            .row_offsets = &windows_[op_.x != nullptr ? rows.first : 0],
            .depth_offsets = taps_.data(),
            .b = filter + int64_t{columns.first} * depth,
            .sink = SinkOf({}, op_.epilogue).From(rows.first, column),
            .narrow = &narrow}
        .Run();
  }

  const NarrowConv& op_;
  Grid grid_;
  std::vector<int> windows_, taps_;  // In bytes.
};

// `origin` in the form that the Product reads. Convolutions of one image share that.
Value SourceOf(Graph& graph, const NarrowConv& conv, Value origin) {
  Shape framed = Framed({2, {conv.c.y, conv.c.x}}, origin, conv.y);
  if (conv.words.runs_on) framed[3] += CeilDiv(conv.words.length - 1, conv.c.inputs);
  const bool is_picture = !origin->levels && origin->channels() == 3 && origin->shape[3] >= Lanes();
  const Recode copy{origin, NewCodes(graph, framed, conv.levels, conv.words.type), conv.c.y.pad,
                    conv.c.x.pad, is_picture};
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

}  // namespace

bool GainsByCodes(const Correlation& c, DType type, bool is_small_net) {
  const int depth = Words(c, type).depth();
  // No sum may overflow, nor may an offset.
  const double framed = 1.0 * c.items * c.groups * c.inputs * (c.y.in + 2.0 * c.y.pad) *
                        (c.x.in + 2.0 * c.x.pad + kWordBytes);
  if (depth == 0 || c.backward || Min(c.y.pad, c.x.pad) < 0 ||
      int64_t{c.inputs} * c.taps() > kDeepestIntegerSum || 2 * framed > kMaxCount)
    return false;
  // Winograd in floats must also convert its input and round its result. So it took 1.2 to 1.7
  // times as long on VGG-16 with VNNI where the estimates were level.
  return ThreadPlanOptions().eager || (c.taps() == 1 && type != DType::kBfloat16) ||
         c.groups * ProductCycles(c.pixels(), c.outputs, depth) / NarrowGain(true) <
             1.4 * LeastCycles(c, is_small_net ? Weights::kCache : Weights::kMemory);
}

bool ConvolveNarrow(Graph& graph, Op& op, ConvPass pass, bool is_small_net) {
  const Correlation& c = pass.c;
  Value codes = BytesOf(pass.x);
  if (codes == nullptr || !IsConstant(pass.w)) return false;
  DType type = codes->type;
  if (type == DType::kByte) type = ThreadPlanOptions().shorts ? DType::kShort : IntegerType();
  if (!GainsByCodes(c, type, is_small_net)) return false;
  std::vector<Op*> absorbed = TakeRounding(op, pass);
  NarrowConv conv{.c = c,
                  .words = {c, type},
                  .levels = codes->levels,
                  .residual = BytesOf(pass.epilogue.residual),
                  .y = pass.y,
                  .epilogue = pass.epilogue};
  conv.packed = PackedFilter(graph, c, conv.words, conv.levels, pass.w);
  if (conv.residual != nullptr) conv.epilogue.residual = nullptr;

  const bool is_private = IsPrivate(codes) && IsPrivate(pass.x);
  const auto* rounding = is_private ? FusibleProducer<Recode>(op, codes) : nullptr;
  if (const DepthwiseFilter* depthwise = is_private ? FusibleDepthwise(op, c, codes) : nullptr) {
    conv.depthwise = *depthwise;
    absorbed.push_back(codes->producer);
  } else {
    conv.x = SourceOf(graph, conv, rounding != nullptr ? rounding->x : codes);
  }
  graph.Replace(op, conv, absorbed);
  return true;
}

void PoolWithinNarrowConvs(Graph& graph) {
  FusePools<NarrowConv>(graph, [](const NarrowConv& conv) {
    return conv.x != nullptr && conv.c.groups == 1 && conv.words.depth() <= kLightDepth;
  });
}

Implementations NarrowImplementations(bool in_bf16) {
  const auto convolve = [](const NarrowConv& op) {
    return Kernel{NarrowKernel(op), 0, op.residual != nullptr ? op.residual : op.epilogue.residual};
  };
  const auto pooled = [](const Pooled<NarrowConv>& op) {
    return PooledKernel(op, NarrowKernel(op.first).ByBands());
  };
  const std::string type = in_bf16 ? "bf16" : "int8";
  return {Implement<NarrowConv>(type + " product", convolve),
          Implement<Recode>(type + " recode", RecodeKernel),
          Implement<Copy>(type + " copy", CopyCodesKernel),
          Implement<Pooled<NarrowConv>>(type + " product and pool", pooled)};
}

}  // namespace doppio::cpu
